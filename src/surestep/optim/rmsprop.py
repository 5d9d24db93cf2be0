"""RMSprop."""

from __future__ import annotations

from torch import Tensor

from surestep.kernels.records import Moments, Options
from surestep.kernels.rules.decay import with_l2
from surestep.optim.custom import CustomOptimizer
from surestep.optim.fused import Group, check_range


class RMSprop(CustomOptimizer):
    """`torch.optim.RMSprop` in one pass over memory, with fp32 masters and moments for half parameters.

    `foreach` and `capturable` choose among torch's implementations, and change nothing here.
    """

    options = {
        "lr": 1e-2,
        "alpha": 0.99,
        "eps": 1e-8,
        "weight_decay": 0,
        "momentum": 0,
        "centered": False,
        "capturable": False,
        "foreach": None,
        "maximize": False,
        "differentiable": False,
    }
    moment_kinds = {"square_avg": "positive", "momentum_buffer": "signed", "grad_avg": "signed"}

    _signature_option = "alpha"

    @staticmethod
    def update(weight: Tensor, gradient: Tensor, state: Moments, group: Options, step: float) -> Tensor:
        lr: float = group["lr"]
        alpha: float = group["alpha"]
        gradient = with_l2(-gradient if group["maximize"] else gradient, weight, group["weight_decay"])
        variance = state["square_avg"] = state["square_avg"] * alpha + gradient * (1 - alpha) * gradient
        if group["centered"]:
            state["grad_avg"] = state["grad_avg"].lerp(gradient, 1 - alpha)
            variance = variance - state["grad_avg"].square()
        change: Tensor = gradient / (variance.sqrt() + group["eps"])
        if group["momentum"]:
            change = state["momentum_buffer"] = state["momentum_buffer"] * group["momentum"] + change
        return weight - change * lr

    def _check(self, group: Group) -> None:
        super()._check(group)
        for option in "alpha", "eps", "momentum":
            check_range(option, group[option])
        if group["centered"] and group["moments"] != "fp32":
            raise ValueError(
                f"centered=True with moments={group['moments']!r}: the variance is the difference of two "
                "moments, which their rounding can make negative; use moments='fp32'"
            )
