"""The arguments and the state of torch's `GradScaler`, in which trainers spell a loss scale."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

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
