"""What an opt level stands for, and the arguments that override it. Scripts pass those as strings too."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from surestep import DynamicLossScale
from surestep.host_api import HALF, positive


class Options(NamedTuple):
    """The fields have Apex's names, since scripts read them from `_amp_state.opt_properties`."""

    opt_level: str
    cast_model_type: torch.dtype | None
    patch_torch_functions: bool
    keep_batchnorm_fp32: bool
    master_weights: bool
    loss_scale: float | str
    enabled: bool = True


_LEVELS = {
    "O0": Options("O0", torch.float32, False, True, False, 1.0),
    "O1": Options("O1", None, True, True, False, "dynamic"),
    "O2": Options("O2", torch.float16, False, True, True, "dynamic"),
    "O3": Options("O3", torch.float16, False, False, False, 1.0),
}
DISABLED = Options("O0", None, False, True, False, 1.0, enabled=False)

# Ascend's additions: those that shape the dynamic scale, and those that only say how to lay out memory.
_ASCEND_SCALE = {
    "dynamic_init_scale": "init_scale",
    "scale_growth_factor": "growth_factor",
    "scale_backoff_factor": "backoff_factor",
    "scale_window": "growth_interval",
}
_ASCEND_HINTS = "ddp_replica_count", "check_combined_tensors", "user_cast_preferred"


def flag(name: str, value: Any) -> bool:
    if value not in (True, False, "True", "False"):
        raise ValueError(f"{name}={value!r}: must be True or False, or one of those as a string")
    return value in (True, "True")


def float_dtype(name: str, value: Any) -> torch.dtype:
    if not (isinstance(value, torch.dtype) and value in (*HALF, torch.float32)):
        raise ValueError(f"{name}={value!r}: must be torch.float16, torch.bfloat16 or torch.float32")
    return value


def _number(name: str, value: Any, advice: str = "") -> float:
    try:
        number = float(value) if isinstance(value, str) else value
    except ValueError:
        number = value
    return positive(name, number, advice)


def _override(name: str, value: Any) -> Any:
    if name == "cast_model_type":
        return None if value is False else float_dtype(name, value)
    if name == "loss_scale":
        return value if value == "dynamic" else _number(name, value, 'or use "dynamic"')
    return flag(name, value)


def options_for(opt_level: Any, **overrides: Any) -> Options:
    """A level's options, but for the overrides that are not None."""
    if not (isinstance(opt_level, str) and opt_level in _LEVELS):
        raise ValueError(
            f"opt_level={opt_level!r}: unknown; use 'O0', 'O1', 'O2' or 'O3', "
            "which begin with the capital letter O and not with a zero"
        )
    given = {name: _override(name, value) for name, value in overrides.items() if value is not None}
    return _LEVELS[opt_level]._replace(**given)


def scale_rule(options: Options, low: Any, high: Any, ascend: Mapping[str, Any]) -> float | DynamicLossScale:
    """The loss scale in surestep's terms. `ascend` holds the keywords that NVIDIA's Apex does not have."""
    for name in ascend:
        if not (name.startswith("combine_") or name in _ASCEND_HINTS or name in _ASCEND_SCALE):
            raise TypeError(f"amp.initialize() got an unexpected keyword argument {name!r}")
    if not isinstance(options.loss_scale, str):
        return options.loss_scale
    rule = DynamicLossScale()
    low = _number("min_loss_scale", low) if low else rule.min_scale
    high = _number("max_loss_scale", high)
    if low > high:
        raise ValueError(f"min_loss_scale={low!r}: must not be above max_loss_scale={high!r}")
    given = {ours: ascend[theirs] for theirs, ours in _ASCEND_SCALE.items() if theirs in ascend}
    start = _number("dynamic_init_scale", given.pop("init_scale", rule.init_scale))
    return replace(rule, init_scale=min(max(start, low), high), min_scale=low, max_scale=high, **given)
