"""Ascend's BertAdam, and its schedules, which scripts also call to log the learning rate.

The schedules are part of the rule, so they multiply by comparisons where plain code would branch.
"""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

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
)

__all__ = ["SCHEDULES", "NpuFusedBertAdam", "warmup_constant", "warmup_linear", "warmup_poly"]


def _warmed(x: float, warmup: float, later: float) -> float:
    return (x < warmup) * x / warmup + (x >= warmup) * later if warmup else later


def _left(x: float) -> float:
    return abs(1 - x) * (x < 1)


def warmup_constant(x: float, warmup: float = 0.002) -> float:
    """The rate's factor when the share `x` of the run is over: up from 0, then 1."""
    return _warmed(x, warmup, 1.0)


def warmup_linear(x: float, warmup: float = 0.002) -> float:
    """Up from 0, then straight down to 0."""
    return _warmed(x, warmup, _left(x) / (1 - warmup))


def warmup_poly(x: float, warmup: float = 0.002, degree: float = 0.5) -> float:
    """Up from 0, then a power of the share that is left."""
    return _warmed(x, warmup, _left(x) ** degree)


SCHEDULES: dict[str, Callable[..., float]] = {
    each.__name__: each for each in (warmup_constant, warmup_linear, warmup_poly)
}


class NpuFusedBertAdam(Npu, RatesInGroups, ApexRule):
    """Adam without bias correction, with decoupled decay, and with a schedule over `t_total` updates.

    As in Ascend's, any positive `max_grad_norm` clips all the gradients to a joint norm of 1.
    """

    options = {
        "lr": REQUIRED,
        "warmup": -1,
        "t_total": -1,
        "schedule": "warmup_linear",
        "b1": 0.9,
        "b2": 0.99,
        "e": 1e-6,
        "weight_decay": 0.01,
        "max_grad_norm": -1,
    }
    moment_kinds = ADAM_MOMENTS

    _signature_option = "b1"

    @staticmethod
    def update(weight: Tensor, gradient: Tensor, state: Moments, group: Options, step: float) -> Tensor:
        lr: float = group["lr"]
        if group["scheduled"]:
            lr = lr * SCHEDULES[group["schedule"]]((step - 1) / group["t_total"], group["warmup"])
        if group["clips"]:
            gradient = clipped(gradient, 1.0)
        mean, square = averages(gradient, state, (group["b1"], group["b2"]))
        return weight - with_l2(mean / (square.sqrt() + group["e"]), weight, group["weight_decay"]) * lr

    def _check(self, group: Group) -> None:
        super()._check(group)
        for option in ("b1", "b2") if group["warmup"] == -1 else ("b1", "b2", "warmup"):
            check_range(option, group[option], below=1)
        if group["t_total"] != -1 and not group["t_total"] > 0:
            raise ValueError(f"t_total={group['t_total']!r}: must be positive, or -1 for a constant rate")
        if group["schedule"] not in SCHEDULES:
            raise ValueError(f"schedule={group['schedule']!r}: must be one of {', '.join(SCHEDULES)}")

    def _rule_options(self, groups: list[Group]) -> list[Group]:
        clips = bool(self.defaults["max_grad_norm"] > 0)
        return [group | {"clips": clips, "scheduled": bool(group["t_total"] != -1)} for group in groups]

    def _norm_pools(self) -> list[int] | None:
        return [0] * len(self.param_groups) if self.defaults["max_grad_norm"] > 0 else None
