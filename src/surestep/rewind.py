"""What it takes to run a window's forward passes again: its batches, the random state and the buffers."""

from __future__ import annotations

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from surestep import rng
from surestep.torch_private import own_buffers, version

Batch = TypeVar("Batch")


class Kept(Generic[Batch]):
    """A batch as it was before the user's code had it, with the random state of that moment.

    Containers are always copied, and so are arrays, whose edits leave no trace. Tensors are if `deep`.
    """

    def __init__(self, batch: Batch, deep: bool) -> None:
        self.random, self._deep = rng.state(), deep
        self._tensors: list[Tensor] = []
        self._batch = _rebuilt(batch, self._keep)
        self._versions = list(map(version, self._tensors))

    def _keep(self, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor) or leaf.is_inference():
            return _copied(leaf)
        self._tensors.append(leaf)
        return _copied(leaf) if self._deep else leaf

    @property
    def edited(self) -> bool:
        """Whether a tensor of the original has been written to since."""
        return list(map(version, self._tensors)) != self._versions

    @property
    def intact(self) -> bool:
        """Whether it can be run again. The graph behind a tensor is freed by the first backward pass."""
        return (self._deep or not self.edited) and all(tensor.is_leaf for tensor in self._tensors)

    def batch(self) -> Batch:
        """A copy, which may be edited in its turn."""
        return _rebuilt(self._batch, _copied)


def _copied(leaf: Any) -> Any:
    if isinstance(leaf, Tensor) and not leaf.requires_grad:
        return leaf.clone()
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf


def _rebuilt(value: Batch, leaf: Callable[[Any], Any]) -> Batch:
    """`value` in new containers, with `leaf` of whatever they hold."""
    result: Any
    if type(value) in (list, tuple):
        result = type(value)(_rebuilt(item, leaf) for item in value)  # type: ignore[call-arg, attr-defined]
    elif isinstance(value, tuple) and hasattr(value, "_make"):
        result = value._make(_rebuilt(item, leaf) for item in value)
    elif isinstance(value, (dict, UserDict)):
        result = copy.copy(value)
        for key, item in value.items():
            result[key] = _rebuilt(item, leaf)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        result = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(result, field.name, _rebuilt(getattr(value, field.name, None), leaf))
    else:
        result = leaf(value)
    return result  # type: ignore[no-any-return]


class Buffers:
    """A copy of all of a model's buffers. A write through `.data` leaves no trace, so none is left out."""

    @torch.no_grad()
    def __init__(self, model: nn.Module) -> None:
        self._saved = [
            (module, name, buffer, None if buffer is None else buffer.clone())
            for module in model.modules()
            for name, buffer in own_buffers(module).items()
            if buffer is None or (type(buffer) is Tensor and buffer.layout == torch.strided)
        ]

    @torch.no_grad()
    def restore(self) -> None:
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
