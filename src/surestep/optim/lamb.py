"""LAMB, from "Large Batch Optimization for Deep Learning" (You and others, 2020)."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from surestep.kernels.records import Moments, Options
from surestep.optim.adam import check_betas
from surestep.optim.custom import CustomOptimizer
from surestep.optim.fused import Group, check_range


class LAMB(CustomOptimizer):
    """Adam's step and the decay, scaled for each tensor to `lr` times the weight's norm.

    It is timm's `Lamb(max_grad_norm=None)`: a group without decay is not scaled, and it does not clip.
    """

    options = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-6, "weight_decay": 0.01}
    moment_kinds = {"exp_avg": "signed", "exp_avg_sq": "positive"}

    _signature_option = "betas"

    @staticmethod
    def update(weight: Tensor, gradient: Tensor, state: Moments, group: Options, step: float) -> Tensor:
        lr: float = group["lr"]
        beta1, beta2 = group["betas"]
        state["exp_avg"] += (gradient - state["exp_avg"]) * (1 - beta1)
        state["exp_avg_sq"] = state["exp_avg_sq"] * beta2 + gradient * (1 - beta2) * gradient
        root = math.sqrt(1 - beta2**step)  # the bias correction is folded into numbers, which saves divisions
        change: Tensor = (
            state["exp_avg"] / (state["exp_avg_sq"].sqrt() + group["eps"] * root) * (root / (1 - beta1**step))
        )
        if not group["weight_decay"]:
            return weight - change * lr
        change += weight * group["weight_decay"]
        size, length = weight.norm(), change.norm()
        trust: Tensor = torch.where((size > 0) & (length > 0), size / length, 1.0)
        return weight - change * (trust * lr)

    def _check(self, group: Group) -> None:
        super()._check(group)
        check_betas("betas", group["betas"])
        check_range("eps", group["eps"])
