"""Ascend's optimizers. Each parameter counts its own steps."""

from __future__ import annotations

from torch import Tensor
from torch.optim.optimizer import ParamsT

from surestep import SGD, Adam, AdamW, RMSprop
from surestep.host_api import Group, check_range, with_l2
from surestep.integrations.apex.optimizers._parts import (
    ADAM_MOMENTS,
    REQUIRED,
    ApexRule,
    Moments,
    Npu,
    Options,
    RatesInGroups,
    averages,
    clipped,
    trust_ratio,
)


class NpuFusedSGD(Npu, RatesInGroups, SGD):
    """Ascend's SGD. Its arithmetic is torch's."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = REQUIRED,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
    ) -> None:
        super().__init__(params, lr, momentum, dampening, weight_decay, nesterov)


class NpuFusedAdam(Npu, Adam):
    """Ascend's Adam. Its arithmetic is torch's."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad)


class NpuFusedAdamW(Npu, AdamW):
    """Ascend's AdamW. Its arithmetic is torch's."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad)


class NpuFusedRMSprop(Npu, RMSprop):
    """Ascend's RMSprop. Its arithmetic is torch's."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
    ) -> None:
        super().__init__(params, lr, alpha, eps, weight_decay, momentum, centered)


class NpuFusedRMSpropTF(Npu, RMSprop):
    """Ascend's RMSprop in TensorFlow's form: eps is under the root, and the momentum may hold the rate.

    With `decoupled_decay` the decay is not multiplied by the rate.
    """

    options = {
        "lr": 1e-2,
        "alpha": 0.9,
        "eps": 1e-10,
        "weight_decay": 0,
        "momentum": 0.0,
        "centered": False,
        "decoupled_decay": False,
        "lr_in_momentum": True,
    }

    @staticmethod
    def update(weight: Tensor, gradient: Tensor, state: Moments, group: Options, step: float) -> Tensor:
        lr: float = group["lr"]
        share = 1 - group["alpha"]
        if group["decoupled_decay"]:
            weight = weight * (1 - group["weight_decay"])
        else:
            gradient = with_l2(gradient, weight, group["weight_decay"])
        variance = state["square_avg"] = state["square_avg"].lerp(gradient.square(), share)
        if group["centered"]:
            state["grad_avg"] = state["grad_avg"].lerp(gradient, share)
            variance = variance - state["grad_avg"].square()
        change: Tensor = gradient / (variance + group["eps"]).sqrt()
        if group["momentum"]:
            if group["lr_in_momentum"]:
                change, lr = change * lr, 1.0
            change = state["momentum_buffer"] = state["momentum_buffer"] * group["momentum"] + change
        return weight - change * lr


class NpuFusedAdadelta(Npu, ApexRule):
    """Ascend's Adadelta. Its arithmetic is torch's."""

    options = {"lr": 1.0, "rho": 0.9, "eps": 1e-6, "weight_decay": 0}
    moment_kinds = {"square_avg": "positive", "acc_delta": "positive"}

    _signature_option = "rho"

    @staticmethod
    def update(weight: Tensor, gradient: Tensor, state: Moments, group: Options, step: float) -> Tensor:
        lr: float = group["lr"]
        rho, eps = group["rho"], group["eps"]
        gradient = with_l2(gradient, weight, group["weight_decay"])
        state["square_avg"] = state["square_avg"] * rho + gradient * (1 - rho) * gradient
        change: Tensor = (state["acc_delta"] + eps).sqrt() / (state["square_avg"] + eps).sqrt() * gradient
        state["acc_delta"] = state["acc_delta"] * rho + change * (1 - rho) * change
        return weight - change * lr

    def _check(self, group: Group) -> None:
        super()._check(group)
        if group["rho"] != 1:
            check_range("rho", group["rho"], below=1)


class NpuFusedLamb(Npu, ApexRule):
    """Ascend's LAMB: no bias correction, and a weight's norm counts as 10 at most.

    `adam` leaves the trust ratio out. `use_global_grad_norm` first clips all gradients to a joint norm of 1.
    """

    options = {
        "lr": 1e-3,
        "betas": (0.9, 0.999),
        "eps": 1e-6,
        "weight_decay": 0,
        "adam": False,
        "use_global_grad_norm": False,
    }
    moment_kinds = ADAM_MOMENTS

    _signature_option = "betas"

    @staticmethod
    def update(weight: Tensor, gradient: Tensor, state: Moments, group: Options, step: float) -> Tensor:
        lr = group["lr"]
        if group["use_global_grad_norm"]:
            gradient = clipped(gradient, 1.0)
        mean, square = averages(gradient, state, group["betas"])
        change = with_l2(mean / (square.sqrt() + group["eps"]), weight, group["weight_decay"])
        rate: float | Tensor = lr if group["adam"] else trust_ratio(weight.norm().clamp(max=10), change) * lr
        return weight - change * rate

    def _rule_options(self, groups: list[Group]) -> list[Group]:
        """As in Apex, the constructor decides whether every group is clipped."""
        return [group | {"use_global_grad_norm": self.defaults["use_global_grad_norm"]} for group in groups]

    def _norm_pools(self) -> list[int] | None:
        return [0] * len(self.param_groups) if self.defaults["use_global_grad_norm"] else None
