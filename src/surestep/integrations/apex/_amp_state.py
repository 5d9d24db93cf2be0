"""What Apex's interface makes global: `amp.state_dict()` and the cast decorators name no optimizer."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from surestep import DynamicLossScale
from surestep.host_api import Scaler, positive
from surestep.integrations.apex._options import DISABLED, Options

__all__ = ["LossScaler"]


class LossScaler:
    """The scale of one loss. Scripts read `loss_scale()`, and write `_loss_scale` to start elsewhere."""

    checked = False  # the script has called `update_scale` since the last backward pass
    _overflow_buf: Tensor | None = None

    def __init__(self, rule: float | DynamicLossScale) -> None:
        self.rule = rule
        self.dynamic = isinstance(rule, DynamicLossScale)
        self.scaler = Scaler(rule, fp16=True)

    def loss_scale(self) -> float:
        return float(self.scaler.scale)

    @property
    def _loss_scale(self) -> float:
        return self.loss_scale()

    @_loss_scale.setter
    def _loss_scale(self, value: float) -> None:
        self.scaler.set_scale(positive("loss_scale", value))

    @property
    def _unskipped(self) -> int:
        return int(self.scaler.streak)

    def update_scale(self) -> bool:
        """For a script that checks for itself: follow the flag in `_overflow_buf`, and return it."""
        overflow, self.checked = self._overflow_buf is not None and bool(self._overflow_buf), True
        self.scaler.record(overflow)
        return overflow

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Apex's own scaler is in the checkpoints of its `FP16_Optimizer`, and is unpickled as this."""
        if "scaler" in state:
            vars(self).update(state)
            return
        LossScaler.__init__(self, DynamicLossScale() if state["dynamic"] else state["_loss_scale"])
        self.load({"loss_scale": state["_loss_scale"], "unskipped": state["_unskipped"]})

    def onward(self) -> float | DynamicLossScale:
        """The rule, starting from the scale as it is now."""
        rule, scale = self.rule, self.loss_scale()
        if not isinstance(rule, DynamicLossScale):
            return scale
        return replace(rule, init_scale=min(max(scale, rule.min_scale), rule.max_scale))

    def state(self) -> dict[str, Any]:
        return {"loss_scale": self.loss_scale(), "unskipped": self._unskipped}

    def load(self, saved: Mapping[str, Any]) -> None:
        """A static scale is an argument, and stays."""
        scale, streak = saved["loss_scale"], saved["unskipped"]
        self.scaler.load({"scale": scale, "dynamic": True, "streak": streak, "overflows": 0})


@dataclass
class AmpState:
    """What the last call of `amp.initialize` chose. One without optimizers replaces no scales."""

    opt_properties: Options = DISABLED
    loss_scalers: list[LossScaler] = field(default_factory=list)
    verbosity: int = 1


amp_state = AmpState()
