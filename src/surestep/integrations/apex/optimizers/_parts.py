"""What several of Apex's optimizers share: pieces of their rules, and of their interfaces."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import optimizer as torch_optimizer

from surestep import CustomOptimizer
from surestep.host_api import Fused, Group, adapter_for, check_betas, check_range

Moments = dict[str, Tensor]
Options = Mapping[str, Any]

REQUIRED: Any = vars(torch_optimizer)["required"]  # torch's default for an option that each group must have
ADAM_MOMENTS = {"exp_avg": "signed", "exp_avg_sq": "positive"}


def clipped(gradient: Tensor, limit: float, eps: float = 0.0) -> Tensor:
    """Cut down, if the norm of all the gradients in the optimizer's `_norm_pools` is above the limit."""
    norm = gradient.norm() + eps
    return gradient * torch.where(norm > limit, limit / norm, 1.0)


def averages(gradient: Tensor, state: Moments, betas: Any, damped: bool = True) -> tuple[Tensor, Tensor]:
    """Move Adam's two moments, and return them. Unless `damped`, the first takes the whole gradient."""
    beta1, beta2 = betas
    state["exp_avg"] = state["exp_avg"] * beta1 + (gradient * (1 - beta1) if damped else gradient)
    state["exp_avg_sq"] = state["exp_avg_sq"] * beta2 + gradient * (1 - beta2) * gradient
    return state["exp_avg"], state["exp_avg_sq"]


def corrections(group: Options, step: float) -> tuple[float, float]:
    """What the bias correction divides the first moment by, and the root of the second."""
    beta1, beta2 = group["betas"]
    return (1 - beta1**step, (1 - beta2**step) ** 0.5) if group["bias_correction"] else (1.0, 1.0)


def trust_ratio(size: Tensor, change: Tensor) -> Tensor:
    """What scales `change` to the norm `size`. It is 1 if either is zero."""
    length = change.norm()
    return torch.where((size > 0) & (length > 0), size / length, 1.0)


class ApexRule(CustomOptimizer):
    """Checks the options that mean the same in each of Apex's rules."""

    def _check(self, group: Group) -> None:
        super()._check(group)
        if "betas" in self.options:
            check_betas("betas", group["betas"])
        for option in self.options.keys() & {"eps", "e"}:
            check_range(option, group[option])
        if group.get("amsgrad"):
            raise ValueError(f"amsgrad=True: {type(self).__name__} has no such form, in Apex or here")


class RatesInGroups(Fused):
    """The constructor needs no `lr` if each group has one."""

    def _check(self, group: Group) -> None:
        super()._check(group | {"lr": 0} if isinstance(group["lr"], type(REQUIRED)) else group)

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict) and isinstance((self.defaults | param_group)["lr"], type(REQUIRED)):
            raise ValueError(
                f"lr: group {len(self.param_groups)} has none; give {type(self).__name__} one, or each group"
            )
        super().add_param_group(param_group)


class Npu(Fused):
    """What Ascend's have even before `amp.initialize`."""

    is_npu_fused_optimizer = True

    def clip_optimizer_grad_norm_fused(self, max_norm: float, norm_type: float = 2) -> Tensor:
        """Clip the gradients by their joint norm, and return it."""
        return torch.nn.utils.clip_grad_norm_(adapter_for(self).parameters(), max_norm, norm_type)
