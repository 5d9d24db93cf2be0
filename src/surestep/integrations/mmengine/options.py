"""mmengine's spelling of clipping, loss scaling, weight averaging and spikes, as a stepper's arguments."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from surestep import EMA, DynamicLossScale, SpikeGuard
from surestep.host_api import LossScale, check_options
from surestep.integrations._grad_scaler import rule_for

# For each type of `clip_grad`: its keys with the stepper's names for them, the needed one first.
_CLIPS = {"norm": {"max_norm": "clip_norm", "norm_type": "norm_type"}, "value": {"clip_value": "clip_value"}}


def clipping(clip_grad: Mapping[str, Any] | None) -> dict[str, Any]:
    if clip_grad is None:
        return {}
    given = dict(clip_grad) if isinstance(clip_grad, Mapping) else {}
    names = _CLIPS.get(given.pop("type", "norm"), {})
    given.pop("foreach", None)  # how torch clips, not what
    if given.pop("error_if_nonfinite", False):
        raise ValueError(
            "clip_grad: with error_if_nonfinite=True, torch raises where surestep skips the update; "
            "leave it out, and give max_skips=1 to stop at the first"
        )
    if not names or next(iter(names)) not in given or given.keys() - names.keys():
        raise ValueError(
            f"clip_grad={clip_grad!r}: must be dict(max_norm=..., norm_type=2) or "
            "dict(type='value', clip_value=...)"
        )
    options = {"clip_norm": None, "norm_type": 2.0, "clip_value": None} | {
        names[key]: value for key, value in given.items()
    }
    check_options(**options)  # type: ignore[arg-type]
    return options


def loss_scale(given: Any) -> LossScale:
    """A stepper's forms, and `AmpOptimWrapper`'s: "dynamic", or a dict of `GradScaler`'s arguments."""
    if isinstance(given, Mapping):
        return rule_for(given)
    scale: LossScale = DynamicLossScale() if given == "dynamic" else given
    check_options(loss_scale=scale)
    return scale


def ema(given: Any) -> float | EMA | None:
    """A stepper's forms, or a dict of `EMA`'s arguments."""
    try:
        found: float | EMA | None = EMA(**given) if isinstance(given, Mapping) else given
    except TypeError as error:
        raise ValueError(f"ema={given!r}: its keys may be decay, warmup, start and buffers") from error
    check_options(ema=found)
    return found


def spikes(given: Any) -> bool | SpikeGuard | None:
    """A stepper's forms, or a dict of `SpikeGuard`'s arguments."""
    try:
        found: bool | SpikeGuard | None = SpikeGuard(**given) if isinstance(given, Mapping) else given
    except TypeError as error:
        keys = "deviations, ratio, history, warmup and patience"
        raise ValueError(f"spikes={given!r}: its keys may be {keys}") from error
    check_options(spikes=found)
    return found
