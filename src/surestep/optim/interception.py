"""Methods that an integration replaces on one optimizer, and that surestep itself has to get past."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from types import MethodType
from typing import Any

from torch.optim import Optimizer

from surestep.common.torch_private import has_own_mark, step_is_replaced

_TRANSPARENT = "surestep_transparent"


class Intercepted:
    def __init__(self, own: Callable[..., Any], replacement: Callable[..., Any]) -> None:
        self.own, self._replacement = own, replacement

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._replacement(*args, **kwargs)


def own_method(optimizer: Optimizer, name: str) -> Callable[..., Any]:
    """The method as it was before `intercept`."""
    method: Callable[..., Any] = getattr(optimizer, name)
    return method.own if isinstance(method, Intercepted) else method


def intercept(optimizer: Optimizer, name: str, replacement: Callable[..., Any]) -> Callable[..., Any]:
    """Replace a method for everyone but surestep, and drop any earlier replacement. Returns the old one."""
    own = own_method(optimizer, name)
    vars(optimizer)[name] = Intercepted(own, replacement)
    return own


def method_around(
    optimizer: Optimizer,
    old: Callable[..., Any],
    replacement: Callable[..., Any],
    transparent: Callable[[], bool] = lambda: False,
) -> Callable[..., Any]:
    """A method to assign in place of `old`, which calls `replacement`. Unlike `intercept`, surestep calls it.

    A replaced `step` costs a guarded update an extra pass, and a GPU a wait. It does not while
    `transparent()` is true, which promises that `replacement` leaves `.grad` alone and passes all its keyword
    arguments to `old`.
    """

    @wraps(old)  # with the mark that a scheduler leaves on `step`
    def method(_: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
        return replacement(*args, **kwargs)

    setattr(method, _TRANSPARENT, transparent)
    return MethodType(method, optimizer)  # a scheduler needs its `__func__`


def arguments_reach(optimizer: Optimizer, own_step: Callable[..., Any]) -> bool:
    """Whether the keyword arguments of `optimizer.step` are sure to reach `own_step`."""
    return not step_is_replaced(optimizer, own_step, _is_transparent)


def _is_transparent(patch: Any) -> bool:
    return has_own_mark(patch, _TRANSPARENT) and bool(getattr(patch, _TRANSPARENT)())


def hand_on(inner: Optimizer, outer: Optimizer) -> None:
    """Make what `intercept` has replaced on an optimizer hold for a new one around it too."""
    for name, method in vars(inner).items():
        if type(method) is Intercepted:
            intercept(outer, name, method)
