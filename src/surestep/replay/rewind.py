"""What it takes to run a window's forward passes again: its batches, the random state and the buffers."""

from __future__ import annotations

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import ModuleType
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from surestep.common import rng
from surestep.common.containers import members, with_members
from surestep.common.torch_private import own_buffers, version

Batch = TypeVar("Batch")


class Kept(Generic[Batch]):
    """A batch as it was before the user's code had it, with the random state of that moment.

    Containers are always copied, and so are arrays, whose edits leave no trace. Tensors are if `deep`.
    """

    def __init__(self, batch: Batch, deep: bool) -> None:
        self.random, self._deep = rng.state(), deep
        self._tensors: list[tuple[Tensor, int, Tensor]] = []  # the original, its version, and what is kept
        self.contents = rebuilt(batch, self._keep)

    def _keep(self, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor) or leaf.is_inference():
            return _copied(leaf)
        kept = _copied(leaf) if self._deep else leaf
        self._tensors.append((leaf, version(leaf), kept))
        return kept

    @property
    def edited(self) -> bool:
        """Whether a tensor of the original has been written to since."""
        return any(version(tensor) != was or _differ(tensor, kept) for tensor, was, kept in self._tensors)

    @property
    def intact(self) -> bool:
        """Whether it can be run again. The graph behind a tensor is freed by the first backward pass."""
        return (self._deep or not self.edited) and all(tensor.is_leaf for tensor, _, _ in self._tensors)

    def batch(self) -> Batch:
        """A copy, which may be edited in its turn."""
        return rebuilt(self.contents, _copied)


def _copied(leaf: Any) -> Any:
    if isinstance(leaf, Tensor) and not leaf.requires_grad:
        return leaf.clone()
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf


def _differ(tensor: Tensor, kept: Tensor) -> bool:
    """A write through NumPy does not move the version."""
    dense = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested
    return kept is not tensor and dense and tensor.is_cpu and not torch.equal(tensor, kept)


def rebuilt(batch: Batch, leaf: Callable[[Any], Any] = lambda value: value) -> Batch:
    """`batch` in new containers, with `leaf` of whatever they hold. What it holds twice stays one thing."""
    return _rebuilt(batch, leaf, {})  # type: ignore[no-any-return]


def _rebuilt(value: Any, leaf: Callable[[Any], Any], done: dict[int, tuple[Any, Any]]) -> Any:
    """`done` holds each original beside its copy, so that no id is used twice."""
    if id(value) in done:
        return done[id(value)][1]
    result = value
    if isinstance(value, Tensor | np.ndarray):
        result = leaf(value)
        done[id(value)] = value, result
    elif type(value) in (list, tuple) or (isinstance(value, tuple) and hasattr(value, "_make")):
        result = with_members(value, {at: _rebuilt(item, leaf, done) for at, item in enumerate(value)})
    elif isinstance(value, dict | UserDict):
        result = copy.copy(value)
        done[id(value)] = value, result
        for key, item in value.items():
            result[key] = _rebuilt(item, leaf, done)
    elif (attributes := _attributes(value)) and (result := _twin(value)) is not value:
        done[id(value)] = value, result
        for name, item in attributes.items():
            object.__setattr__(result, name, _rebuilt(item, leaf, done))
    return result


def _attributes(value: Any) -> Mapping[str, Any]:
    """Those of a dataclass, or of any plain object with tensors in them."""
    if callable(value) or isinstance(value, ModuleType) or hasattr(type(value), "__del__"):
        return {}
    if dataclasses.is_dataclass(value):
        return members(value) or {}
    own: dict[str, Any] = getattr(value, "__dict__", {})
    for item in own.values():
        parts = (
            item.values() if isinstance(item, Mapping) else item if type(item) in (list, tuple) else [item]
        )
        if any(isinstance(part, Tensor) for part in parts):
            return own
    return {}


def _twin(value: Any) -> Any:
    try:
        return copy.copy(value)
    except Exception:  # as with a wrapper whose `__getattr__` recurses
        return value


class Buffers:
    """A copy of all of a model's buffers. A write through `.data` leaves no trace, so none is left out.

    The plain attributes of their modules go with them, since one may hold the length of a cached table.
    """

    @torch.no_grad()
    def __init__(self, model: nn.Module) -> None:
        owners = [module for module in model.modules() if own_buffers(module)]
        self._owners = [(module, dict(vars(module)), set(own_buffers(module))) for module in owners]
        self._saved = [
            (module, name, buffer, None if buffer is None else buffer.clone())
            for module in owners
            for name, buffer in own_buffers(module).items()
            if buffer is None or (type(buffer) is Tensor and buffer.layout == torch.strided)
        ]

    @torch.no_grad()
    def restore(self) -> None:
        for module, attributes, names in self._owners:
            for name in own_buffers(module).keys() - names:
                delattr(module, name)
            vars(module).clear()
            vars(module).update(attributes)
        for module, name, buffer, saved in self._saved:
            if own_buffers(module).get(name) is not buffer:
                setattr(module, name, buffer)
            if buffer is None or saved is None or buffer.is_meta:
                continue
            if (buffer.shape, buffer.dtype, buffer.device) != (saved.shape, saved.dtype, saved.device):
                buffer.data = saved.clone()
            elif not torch.equal(buffer, saved):  # a constant one may be expanded, and refuse a write
                buffer.copy_(saved)


@contextmanager
def random_state_kept() -> Iterator[None]:
    state = rng.state()
    try:
        yield
    finally:
        rng.load(state)
