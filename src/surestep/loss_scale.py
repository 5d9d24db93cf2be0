"""The loss scale, which lifts small gradients into fp16's range."""

from __future__ import annotations

from dataclasses import dataclass
from operator import attrgetter
from typing import Any, Literal

import torch
from torch import Tensor

from surestep.common.scalars import Number, clamp, on_device, where
from surestep.errors import count, positive
from surestep.kernels.records import Decision, Reason
from surestep.kernels.scalars import one_launch


@dataclass(frozen=True)
class DynamicLossScale:
    """A loss scale that backs off when gradients overflow, and grows while they do not.

    It grows after `growth_interval` applied updates with no overflow between them. It backs off at the
    `hysteresis`-th overflow since it last grew, and at every later one.
    """

    init_scale: float = 2.0**16
    growth_factor: float = 2.0
    backoff_factor: float = 0.5
    growth_interval: int = 2000
    hysteresis: int = 1
    min_scale: float = 2.0**-14
    max_scale: float = 2.0**24

    def __post_init__(self) -> None:
        for name in ("init_scale", "growth_factor", "backoff_factor", "min_scale", "max_scale"):
            positive(name, getattr(self, name))
        count("growth_interval", self.growth_interval)
        count("hysteresis", self.hysteresis)
        if self.growth_factor <= 1:
            raise ValueError(
                f"growth_factor={self.growth_factor!r}: must be above 1, or the scale cannot grow"
            )
        if self.backoff_factor >= 1:
            raise ValueError(
                f"backoff_factor={self.backoff_factor!r}: must be below 1, or the scale cannot fall"
            )
        if not self.min_scale <= self.init_scale <= self.max_scale:
            raise ValueError(
                f"init_scale={self.init_scale!r}: must lie between min_scale={self.min_scale!r} "
                f"and max_scale={self.max_scale!r}"
            )


def rule_of(scaler: torch.amp.GradScaler) -> DynamicLossScale:
    """The rule of a trainer's scaler, from the scale that it has now, which it may have loaded."""
    scale = min(max(scaler.get_scale(), DynamicLossScale.min_scale), DynamicLossScale.max_scale)
    return DynamicLossScale(
        scale, scaler.get_growth_factor(), scaler.get_backoff_factor(), scaler.get_growth_interval()
    )


LossScale = Literal["auto"] | float | DynamicLossScale | None


class Scaler:
    """The current scale. Where a GPU decides, a dynamic one lives there, and follows without being read."""

    def __init__(self, loss_scale: LossScale, fp16: bool) -> None:
        self.automatic = isinstance(loss_scale, str) and loss_scale == "auto"
        if self.automatic:
            loss_scale = DynamicLossScale() if fp16 else None
        self.rule = loss_scale if isinstance(loss_scale, DynamicLossScale) else None
        advice = 'use "auto", None, a number or a DynamicLossScale'
        start = self.rule.init_scale if self.rule else 1.0 if loss_scale is None else loss_scale
        self._device: torch.device | None = None
        self._set(positive("loss_scale", start, advice), 0, 0)

    def _set(self, *values: Number) -> None:
        """They are replaced, never written: a report that has not been read holds the scale that it used."""
        device = self._device
        self.scale, self.streak, self.overflows = (
            on_device(x, device) if device else float(x) for x in values
        )

    def set_scale(self, scale: Number) -> None:
        self._set(scale, self.streak, self.overflows)

    def move(self, device: torch.device | None) -> None:
        """To the device that decides, or None if that is the host."""
        self._device = device if self.rule else None
        self.set_scale(self.scale)

    def state(self) -> dict[str, Any]:
        return {
            "scale": float(self.scale),
            "dynamic": self.rule is not None,
            "streak": int(self.streak),
            "overflows": int(self.overflows),
        }

    def load(self, saved: dict[str, Any]) -> None:
        """A static scale is an argument, and stays. A dynamic one starts afresh if the saved run had none."""
        if (rule := self.rule) is None:
            return
        scale = saved["scale"] if saved["dynamic"] or saved["scale"] != 1 else rule.init_scale
        self._set(clamp(scale, rule.min_scale, rule.max_scale), saved["streak"], saved["overflows"])

    def fall_below(self, scale: float) -> None:
        """Use up the hysteresis: the same window at the same scale would only overflow again."""
        while self.rule and self.rule.min_scale < scale <= float(self.scale):
            self._follow(self.rule, Reason.GRADIENT)

    def follow(self, decision: Tensor) -> None:
        if self.rule is not None:
            reason = decision[0].to(self._device) if self._device else Decision.read(decision).reason
            self._follow(self.rule, reason)

    def record(self, overflow: bool) -> None:
        """`follow`, for a check that someone else has made."""
        if self.rule is not None:
            self._follow(self.rule, Reason.GRADIENT if overflow else Reason.NONE)

    def _follow(self, rule: DynamicLossScale, reason: Number) -> None:
        self._set(*_following(reason, self.scale, self.streak, self.overflows, *_numbers_of(rule)))


_numbers_of = attrgetter(
    "growth_factor", "backoff_factor", "growth_interval", "hysteresis", "min_scale", "max_scale"
)


@one_launch
def _following(
    reason: Number, scale: Number, streak: Number, overflows: Number, *rule: float
) -> tuple[Number, Number, Number]:
    """Only an overflow of the gradients lowers the scale: none cures a loss that is already not finite."""
    growth, backoff, interval, hysteresis, lowest, highest = rule
    overflow = reason == Reason.GRADIENT
    streak, overflows = where(overflow, 0.0, streak + (reason == Reason.NONE)), overflows + overflow
    grow, back_off = streak >= interval, overflow & (overflows >= hysteresis)
    scale = where(grow, scale * growth, scale)
    scale = clamp(where(back_off, scale * backoff, scale), lowest, highest)
    return scale, where(grow, 0.0, streak), where(grow, 0.0, overflows)
