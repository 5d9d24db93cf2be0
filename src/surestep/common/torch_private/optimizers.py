"""Optimizers, and what schedulers, hooks, the profiler and `GradScaler` keep on them."""

from __future__ import annotations

from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

Hooks = list[Callable[..., Any]]

# What schedulers write on the function with which they count calls of `step`: torch's, mmengine's, and those
# that were copied from an older torch.
_COUNTER_MARKS = "_wrapped_by_lr_sched", "_with_counter", "with_counter"


def has_own_mark(wrapper: Any, mark: str) -> bool:
    """Whether a wrapper has an attribute that `functools.wraps` did not copy from the function inside."""
    return hasattr(wrapper, mark) and not hasattr(getattr(wrapper, "__wrapped__", wrapper), mark)


def step_is_replaced(
    optimizer: torch.optim.Optimizer,
    own_step: Callable[..., Any],
    transparent: Callable[[Any], bool] = lambda _: False,
) -> bool:
    """Whether a subclass or a patch stands between `optimizer.step` and `own_step`.

    A scheduler's call counter does not count, and neither does a patch that is `transparent`.
    """
    step = type(optimizer).step
    if getattr(step, "__wrapped__", None) is not own_step:  # torch wraps it once, to run the hooks
        return True
    patch = vars(optimizer).get("step", step)
    while patch is not step:
        if isinstance(patch, MethodType) and patch.__self__ is optimizer:
            patch = patch.__func__
        elif transparent(patch) or any(has_own_mark(patch, mark) for mark in _COUNTER_MARKS):
            patch = patch.__wrapped__
        else:
            return True
    return False


def step_is_hooked(optimizer: torch.optim.Optimizer) -> bool:
    """Whether step hooks, a profiler or a patch wait for a call of `optimizer.step`.

    The patch of torch's schedulers does not: `mark_stepped` does all that it would.
    """
    patch = vars(optimizer).get("step")
    by_torch = hasattr(patch, "_wrapped_by_lr_sched") and (
        getattr(patch, "__wrapped__", None) is type(optimizer).step
    )
    return bool(
        (patch is not None and not by_torch)
        or optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or _global_optimizer_pre_hooks
        or _global_optimizer_post_hooks
        or torch.autograd.profiler._is_profiler_enabled
    )


def is_profiling() -> bool:
    return bool(torch.autograd.profiler._is_profiler_enabled)


def mark_stepped(optimizer: torch.optim.Optimizer) -> None:
    """Keep a scheduler from warning that `optimizer.step()` was forgotten."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def has_load_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """False for a wrapper that has skipped `Optimizer.__init__`."""
    return "_optimizer_load_state_dict_post_hooks" in vars(optimizer)


def is_unscaled(scaler: torch.amp.GradScaler, optimizer: torch.optim.Optimizer) -> bool:
    """Whether `scaler.unscale_(optimizer)` has been called since the scaler's last update."""
    return bool(scaler._per_optimizer_states[id(optimizer)]["stage"].name != "READY")


def state_dict_hooks(optimizer: torch.optim.Optimizer) -> tuple[Hooks, Hooks]:
    """The hooks to run before and after `state_dict`."""
    before, after = optimizer._optimizer_state_dict_pre_hooks, optimizer._optimizer_state_dict_post_hooks
    return list(before.values()), list(after.values())


def load_state_dict_hooks(optimizer: torch.optim.Optimizer) -> tuple[Hooks, Hooks]:
    """The hooks to run before and after `load_state_dict`."""
    before, after = (
        optimizer._optimizer_load_state_dict_pre_hooks,
        optimizer._optimizer_load_state_dict_post_hooks,
    )
    return list(before.values()), list(after.values())
