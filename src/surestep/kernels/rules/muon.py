"""Muon's two passes over the elements. Between them, the directions are orthogonalized."""

from __future__ import annotations

from torch import Tensor

from surestep.kernels.records import Moments, Options

MOMENT_KINDS = {"momentum_buffer": "signed"}


def muon_direction(weight: Tensor, gradient: Tensor, state: Moments, group: Options, step: float) -> Tensor:
    """Update the momentum, and return the direction. Scratch memory takes the place of the weight."""
    momentum: float = group["momentum"]
    state["momentum_buffer"] += (gradient - state["momentum_buffer"]) * (1 - momentum)
    mean = state["momentum_buffer"]
    return gradient + (mean - gradient) * momentum if group["nesterov"] else mean


def muon_descent(weight: Tensor, direction: Tensor, state: Moments, group: Options, step: float) -> Tensor:
    """The orthogonalized direction, which includes the rate's factor, takes the place of the gradient."""
    lr: float = group["lr"]
    decay: float = group["weight_decay"]
    return weight * (1 - lr * decay) - direction * lr
