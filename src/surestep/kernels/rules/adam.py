"""Adam and AdamW."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from surestep.kernels.records import Moments, Options
from surestep.kernels.rules.decay import with_l2

MOMENT_KINDS = {"exp_avg": "signed", "exp_avg_sq": "positive", "max_exp_avg_sq": "positive"}


def adam(weight: Tensor, gradient: Tensor, state: Moments, group: Options, step: float) -> Tensor:
    """torch's Adam, with two more options for other libraries' versions of it.

    `uncorrected` leaves out the bias correction, and `early_eps` adds eps before it.
    """
    lr, (beta1, beta2) = group["lr"], group["betas"]
    if group["maximize"]:
        gradient = -gradient
    if group["decoupled_weight_decay"]:
        weight = weight * (1 - lr * group["weight_decay"])
    else:
        gradient = with_l2(gradient, weight, group["weight_decay"])

    state["exp_avg"] += (gradient - state["exp_avg"]) * (1 - beta1)
    state["exp_avg_sq"] = state["exp_avg_sq"] * beta2 + gradient * (1 - beta2) * gradient
    square = state["exp_avg_sq"]
    if group["amsgrad"]:
        largest = state["max_exp_avg_sq"]  # `maximum` would also look for a NaN here, which `square` has too
        square = state["max_exp_avg_sq"] = torch.where(largest > square, largest, square)

    step_size, eps = corrected(group, step)
    return weight - state["exp_avg"] / (square.sqrt() + eps) * step_size


def corrected(group: Options, step: float) -> tuple[float, float]:
    """The learning rate and eps with the bias correction folded in, so that no element pays for it."""
    lr, eps, (beta1, beta2) = group["lr"], group["eps"], group["betas"]
    if group.get("uncorrected"):
        return lr, eps
    root = math.sqrt(1 - beta2**step)
    return lr * root / (1 - beta1**step), eps if group.get("early_eps") else eps * root
