"""What hosts need of a stepper beyond its public members. Its state is the matter of `_state`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from surestep.kernels.records import Clip
from surestep.loss_scale import Scaler
from surestep.stepper import Stepper


def scaler_of(stepper: Stepper) -> Scaler:
    return stepper._scaler


def rank_count(stepper: Stepper) -> int:
    return stepper._engine.ranks.size


def set_clip(stepper: Stepper, clip: Clip) -> None:
    """For a host that reads its limit anew at each update."""
    stepper._clip = clip


def settle(stepper: Stepper) -> None:
    """Wait for the last update, so that a skip on a GPU is logged and its schedulers go back."""
    stepper._progress.settle()


def put_back(stepper: Stepper) -> None:
    """Undo the `zero_grad()` with which Lightning begins a run, after it has loaded an open window."""
    window = stepper._window
    for param, gradient in zip(window.params, window._seen, strict=False):
        if param.grad is None:
            param.grad = gradient


@contextmanager
def in_grad(stepper: Stepper) -> Iterator[None]:
    """Inside a gradient hook: show the window's fp32 sums as `.grad`, and take back what is done to them."""
    held = stepper._window.sums.held
    params = [param for param in stepper._index.optimized if id(param) in held]
    for param in params:
        total = held[id(param)]
        param.grad = total.to(param.dtype, copy=True) if total.is_sparse else torch.empty_like(param)
        param.grad.data = total  # assigning it directly is refused for its dtype
    yield
    for param in params:
        if param.grad is None:
            del held[id(param)]
        else:
            held[id(param)].copy_(param.grad)  # nothing is copied if it is still the same memory
        param.grad = None
