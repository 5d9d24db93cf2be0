"""Casts of a function's arguments, and the switch that turns O1's casts off."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import ExitStack, contextmanager, nullcontext
from copy import copy
from dataclasses import fields, is_dataclass
from functools import reduce, wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from surestep.integrations.apex._state import amp_state

Function = TypeVar("Function", bound=Callable[..., Any])


class _Switch(threading.local):  # as autocast's own is
    off = False


switch = _Switch()


def mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    """`value` with `change` applied to its leaves. A container is copied only if one of them changes."""
    return _visited(value, change)[0]


def _visited(value: Any, change: Callable[[Any], Any]) -> tuple[Any, bool]:
    """Also says whether it changed, since `torch.compile` cannot compare containers by identity."""
    if isinstance(value, Mapping):
        items = dict(value)
    elif isinstance(value, list | tuple):
        items = dict(enumerate(value))
    elif is_dataclass(value) and not isinstance(value, type):
        items = {each.name: getattr(value, each.name, None) for each in fields(value)}
    else:
        new = change(value)
        return new, new is not value
    found = {key: _visited(item, change) for key, item in items.items()}
    if not any(changed for _, changed in found.values()):
        return value, False
    return _refilled(value, {key: item for key, (item, _) in found.items()}), True


def _refilled(container: Any, items: dict[Any, Any]) -> Any:
    """A copy of the same class, with other items."""
    kind = type(container)
    if kind is list or isinstance(container, tuple):
        values = list(items.values())
        return kind(*values) if hasattr(container, "_fields") else kind(values)
    if kind is dict or (isinstance(container, Mapping) and not isinstance(container, MutableMapping)):
        return items
    result = copy(container)
    for key, item in items.items():
        if isinstance(result, MutableMapping | list):
            result[key] = item
        else:
            object.__setattr__(result, key, item)  # the dataclass may be frozen
    return result


def tensors_in(value: Any) -> list[Tensor]:
    found = []

    def note(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            found.append(leaf)
        return leaf

    mapped(value, note)
    return found


def is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def floats_to(value: Any, dtype: torch.dtype) -> Any:
    return mapped(value, lambda leaf: leaf.to(dtype) if is_float(leaf) else leaf)


def _autocasting() -> list[str]:
    """The kinds of device that are inside an autocast region."""
    accelerator = torch.accelerator.current_accelerator()
    kinds = ["cpu"] if accelerator is None else ["cpu", accelerator.type]
    return [k for k in kinds if torch.amp.is_autocast_available(k) and torch.is_autocast_enabled(k)]


@contextmanager
def _without_autocast() -> Iterator[None]:
    with ExitStack() as stack:
        for kind in _autocasting():
            stack.enter_context(torch.autocast(kind, enabled=False))
        yield


@contextmanager
def disable_casts() -> Iterator[None]:
    """A region without O1's casts: inside a model's forward, or around a call of the model."""
    before, switch.off = switch.off, True
    try:
        with _without_autocast():
            yield
    finally:
        switch.off = before


def _widest(arguments: Any) -> torch.dtype:
    dtypes = [tensor.dtype for tensor in tensors_in(arguments) if tensor.is_floating_point()]
    return reduce(torch.promote_types, dtypes or [torch.float32])


def _casting(function: Function, dtype: torch.dtype | None) -> Function:
    @wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if switch.off or not (amp_state.opt_properties.patch_torch_functions or _autocasting()):
            return function(*args, **kwargs)
        args, kwargs = floats_to((args, kwargs), dtype or _widest((args, kwargs)))
        with nullcontext() if dtype == torch.float16 else _without_autocast():
            return function(*args, **kwargs)

    return cast(Function, wrapper)


def half_function(fn: Function) -> Function:
    """At O1, `fn` gets its float tensors in fp16."""
    return _casting(fn, torch.float16)


def float_function(fn: Function) -> Function:
    """At O1, `fn` gets its float tensors in fp32, and runs without autocast."""
    return _casting(fn, torch.float32)


def promote_function(fn: Function) -> Function:
    """At O1, `fn` gets its float tensors in the widest of their dtypes, and runs without autocast."""
    return _casting(fn, None)


def _register(module: Any, name: str, decorator: Callable[[Any], Any]) -> None:
    if not callable(getattr(module, name, None)):
        raise ValueError(f"name={name!r}: {module!r} has no such function")
    setattr(module, name, decorator(getattr(module, name)))


def register_half_function(module: Any, name: str) -> None:
    """Replace a module's function by its `half_function`."""
    _register(module, name, half_function)


def register_float_function(module: Any, name: str) -> None:
    """Replace a module's function by its `float_function`."""
    _register(module, name, float_function)


def register_promote_function(module: Any, name: str) -> None:
    """Replace a module's function by its `promote_function`."""
    _register(module, name, promote_function)
