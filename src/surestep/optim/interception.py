"""Methods that an integration replaces on one optimizer, and that surestep itself has to get past."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer


class _Intercepted:
    def __init__(self, own: Callable[..., Any], replacement: Callable[..., Any]) -> None:
        self.own, self._replacement = own, replacement

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._replacement(*args, **kwargs)


def own_method(optimizer: Optimizer, name: str) -> Callable[..., Any]:
    """The method as it was before `intercept`."""
    method: Callable[..., Any] = getattr(optimizer, name)
    return method.own if isinstance(method, _Intercepted) else method


def intercept(optimizer: Optimizer, name: str, replacement: Callable[..., Any]) -> Callable[..., Any]:
    """Replace a method for everyone but surestep, and drop any earlier replacement. Returns the old one."""
    own = own_method(optimizer, name)
    vars(optimizer)[name] = _Intercepted(own, replacement)
    return own
