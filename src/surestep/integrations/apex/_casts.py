"""Casts of a function's arguments, and the switch that turns O1's casts off."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import reduce, wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from surestep.host_api import HALF, leaves, map_leaves
from surestep.integrations.apex._amp_state import amp_state

Function = TypeVar("Function", bound=Callable[..., Any])


class _Switch(threading.local):  # as autocast's own is
    off = False


class _ThreadAutocast(threading.local):
    """`amp.init`'s autocast region, which lasts until its handle is deactivated."""

    region: torch.autocast | None = None

    def start(self) -> None:
        if self.region is None:
            device = torch.accelerator.current_accelerator(check_available=True)
            # Without the cache, which would serve the old weights after an update.
            self.region = torch.autocast(device.type if device else "cpu", torch.float16, cache_enabled=False)
            self.region.__enter__()

    def stop(self) -> None:
        if self.region is not None:
            self.region.__exit__(None, None, None)
            self.region = None

    def paused(self) -> AbstractContextManager[None]:
        """For a backward pass or an update, which autocast is not meant for."""
        return nullcontext() if self.region is None else _without_autocast()


switch, thread_autocast = _Switch(), _ThreadAutocast()


def widened(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype in HALF else value


def is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def floats_to(value: Any, dtype: torch.dtype) -> Any:
    return map_leaves(value, lambda leaf: leaf.to(dtype) if is_float(leaf) else leaf)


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
    dtypes: list[torch.dtype] = [leaf.dtype for leaf in leaves(arguments) if is_float(leaf)]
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
