"""Lion, from "Symbolic Discovery of Optimization Algorithms" (Chen and others, 2023)."""

from __future__ import annotations

import torch
from torch import Tensor

from surestep.kernels.records import Moments, Options
from surestep.optim.adam import check_betas
from surestep.optim.custom import CustomOptimizer
from surestep.optim.fused import Group
from surestep.optim.storage import State


class Lion(CustomOptimizer):
    """Steps by the sign of a momentum, with decoupled weight decay. It keeps half of AdamW's state."""

    options = {"lr": 1e-4, "betas": (0.9, 0.99), "weight_decay": 0.0}
    moment_kinds = {"exp_avg": "signed"}

    _signature_option = "betas"

    @staticmethod
    def update(weight: Tensor, gradient: Tensor, state: Moments, group: Options, step: float) -> Tensor:
        lr: float = group["lr"]
        decay: float = group["weight_decay"]
        beta1, beta2 = group["betas"]
        direction = torch.sign(beta1 * state["exp_avg"] + (1 - beta1) * gradient)
        state["exp_avg"] = beta2 * state["exp_avg"] + (1 - beta2) * gradient
        return weight * (1 - lr * decay) - lr * direction

    def _check(self, group: Group) -> None:
        super()._check(group)
        check_betas("betas", group["betas"])

    def _imported(self, name: str, param: Tensor, group: Group, saved: State, was_split: bool) -> State:
        """Other libraries' Lion keeps no step count, which the rule does not need."""
        saved = {"step": 1, **saved} if "exp_avg" in saved else saved
        return super()._imported(name, param, group, saved, was_split)
