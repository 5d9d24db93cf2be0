"""The arguments and the state of torch's `GradScaler`, in which trainers spell a loss scale."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import fields
from typing import Any, NoReturn

from surestep import DynamicLossScale
from surestep.host_api import Scaler, positive


def rule_for(arguments: Mapping[str, Any]) -> DynamicLossScale | None:
    """The further arguments of `DynamicLossScale` are taken too."""
    known = [*(field.name for field in fields(DynamicLossScale)), "enabled"]
    if unknown := arguments.keys() - known:
        raise ValueError(f"loss_scale: {min(unknown)!r} is not an argument; it takes {', '.join(known)}")
    start = positive("init_scale", arguments.get("init_scale", DynamicLossScale.init_scale))
    options = {"max_scale": max(start, DynamicLossScale.max_scale), **arguments}
    return DynamicLossScale(**options) if options.pop("enabled", True) else None


def load_scale(scaler: Scaler, saved: Mapping[str, Any] | None) -> None:
    """A `GradScaler` that was off saves `{}`, which changes nothing."""
    if saved:
        state = {"scale": saved["scale"], "streak": saved["_growth_tracker"], "dynamic": True, "overflows": 0}
        scaler.load(state)


def scale_state(scaler: Scaler) -> dict[str, Any]:
    state, rule = scaler.state(), scaler.rule or DynamicLossScale()
    return {
        "scale": state["scale"],
        "growth_factor": rule.growth_factor,
        "backoff_factor": rule.backoff_factor,
        "growth_interval": rule.growth_interval,
        "_growth_tracker": state["streak"],
    }


class ScalerView:
    """A stepper's loss scale, with those methods of a `GradScaler` that read, save and load it."""

    def __init__(self, scaler: Callable[[], Scaler]) -> None:
        self._scaler = scaler

    def is_enabled(self) -> bool:
        return self._scaler().rule is not None or self.get_scale() != 1

    def get_scale(self) -> float:
        return float(self._scaler().scale)

    def get_growth_factor(self) -> float:
        return float(self.state_dict()["growth_factor"])

    def get_backoff_factor(self) -> float:
        return float(self.state_dict()["backoff_factor"])

    def get_growth_interval(self) -> int:
        return int(self.state_dict()["growth_interval"])

    def state_dict(self) -> dict[str, Any]:
        return scale_state(self._scaler())

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take the scale and its count. The rule stays, and so does a static scale."""
        load_scale(self._scaler(), state_dict)

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise RuntimeError(
            "loss_scaler: the stepper scales, unscales, steps and updates, so a call of yours would do it "
            "twice; leave it out, and edit gradients in stepper.register_gradient_hook"
        )

    scale = unscale_ = step = update = _refuse
