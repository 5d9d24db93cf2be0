"""fairseq's options, and fairseq itself where it can be imported."""

from __future__ import annotations

from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from surestep.host_api import log_once

_DEFAULTS = {  # those of fairseq's command line
    "adam_betas": "(0.9, 0.999)",
    "adam_eps": 1e-8,
    "momentum": 0.99,
    "weight_decay": 0.0,
    "fp16_init_scale": 2**7,
    "fp16_scale_window": None,
    "min_loss_scale": 1e-4,
    "update_freq": [1],
    "distributed_world_size": 1,
}
_UNSUPPORTED = {
    "fp16_scale_tolerance": "every overflow halves the scale",
    "threshold_loss_scale": "every overflow halves the scale",
    "use_bmuf": "its backward pass leaves out the loss scale",
}


def refuse_unsupported(args: Any) -> None:
    for name, why in _UNSUPPORTED.items():
        if value := getattr(args, name, None):
            raise ValueError(f"{name}={value!r}: not supported, as {why}; unset it")


def option(args: Any, name: str) -> Any:
    if not hasattr(args, name) and name not in _DEFAULTS:
        raise ValueError(f"args has no {name}; give at least Namespace(optimizer='adam', lr=[1e-3])")
    return getattr(args, name, _DEFAULTS.get(name))


def listed(args: Any, name: str) -> list[Any]:
    """An option that has a value for each epoch."""
    values = option(args, name)
    if not isinstance(values, list | tuple) or not values:
        raise ValueError(f"{name}={values!r}: must be a list, with a value for the first epoch at least")
    return list(values)


def _optim() -> ModuleType | None:
    try:
        return import_module("fairseq.optim") if find_spec("fairseq") else None
    except Exception as error:  # on a current Python, its releases fail in several ways
        log_once(f"surestep goes on without fairseq, which cannot be imported: {error}")
        return None


optim = _optim()

# fairseq's schedulers take only its own kind of optimizer.
Base: Any = optim.FairseqOptimizer if optim else object
