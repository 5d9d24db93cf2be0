"""What hosts need of a stepper beyond its public members. Its state is the matter of `_state`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from surestep.kernels.records import Clip
from surestep.loss_scale import Scaler
from surestep.optim.gradients import show_as_grad
from surestep.stepper import Stepper, core_of


def scaler_of(stepper: Stepper) -> Scaler:
    return core_of(stepper).scaler


def rank_count(stepper: Stepper) -> int:
    return core_of(stepper).engine.ranks.size


def set_clip(stepper: Stepper, clip: Clip) -> None:
    """For a host that reads its limit anew at each update."""
    core_of(stepper).clip = clip


def settle(stepper: Stepper) -> None:
    """Wait for the last update, so that a skip on a GPU is logged and its schedulers go back."""
    core_of(stepper).progress.settle()


def put_back(stepper: Stepper) -> None:
    """Undo the `zero_grad()` with which Lightning begins a run, after it has loaded an open window."""
    core_of(stepper).window.put_back()


@contextmanager
def in_grad(stepper: Stepper) -> Iterator[None]:
    """Inside a gradient hook: show the window's fp32 sums as `.grad`, and take back what is done to them."""
    held = core_of(stepper).window.sums.held
    params = [param for param in core_of(stepper).index.optimized if id(param) in held]
    for param in params:
        show_as_grad(param, held[id(param)])
    yield
    for param in params:
        if param.grad is None:
            del held[id(param)]
        else:
            held[id(param)].copy_(param.grad)  # nothing is copied if it is still the same memory
        param.grad = None
