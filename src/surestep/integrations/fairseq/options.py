"""fairseq's options, and fairseq itself where it can be imported."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from torch import Tensor

from surestep.host_api import log_once

_DEFAULTS = {  # those of fairseq's command line
    "adam_betas": "(0.9, 0.999)",
    "adam_eps": 1e-8,
    "momentum": 0.99,
    "weight_decay": 0.0,
    "fp16_init_scale": 2**7,
    "fp16_scale_window": None,
    "fp16_scale_tolerance": 0.0,
    "threshold_loss_scale": None,
    "min_loss_scale": 1e-4,
    "update_freq": [1],
    "distributed_world_size": 1,
}
# Where a nested config has them. Under an older optimizer, `cfg.optimizer` is the whole command line, whose
# other options may be out of date: the world size is one.
_OF_THE_OPTIMIZER = {"lr", "adam_betas", "adam_eps", "momentum", "weight_decay", "fp16_adam_stats"}
_SECTIONS = "optimization", "common", "distributed_training"

# Each with the test of a value that asks for it, and the reason.
_UNSUPPORTED: dict[str, tuple[Callable[[Any], bool], str]] = {
    "use_bmuf": (bool, "its backward pass leaves out the loss scale"),
    "fp16_adam_stats": (bool, "the moments are fp32"),
    "tpu": (bool, "an update reads the gradient norm on the host"),
    "pipeline_model_parallel": (bool, "the masters are one tensor on one device"),
    "model_parallel_size": (lambda size: size > 1, "every rank must have the same parameters"),
    "zero_sharding": (lambda kind: str(kind) != "none", "every rank keeps the whole state"),
    "ddp_backend": (lambda kind: str(kind) in ("slowmo", "slow_mo"), "its ranks keep different weights"),
}


def is_nested(args: Any) -> bool:
    """Whether it is the config of the releases after 0.10, with sections, or else a flat `Namespace`."""
    return getattr(args, "common", None) is not None


def is_modern(args: Any) -> bool:
    """Whether it is of 0.10 or later, whose trainers expect norms as tensors, and no scaler under bf16."""
    return is_nested(args) or hasattr(args, "model_parallel_size")


def given(args: Any, name: str) -> Any:
    """An option from wherever this kind of config has it, or None."""
    if not is_nested(args):
        return getattr(args, name, None)
    if name == "optimizer":
        own = getattr(args, name, None)
        return own if isinstance(own, str) else getattr(own, "_name", None) or getattr(own, name, None)
    sections = ("optimizer", *_SECTIONS) if name in _OF_THE_OPTIMIZER else _SECTIONS
    values = (getattr(getattr(args, section, None), name, None) for section in sections)
    return next((value for value in values if value is not None), None)


def option(args: Any, name: str) -> Any:
    if (value := given(args, name)) is not None:
        return value
    if name not in _DEFAULTS:
        raise ValueError(f"args has no {name}; give at least Namespace(optimizer='adam', lr=[1e-3])")
    if name == "momentum" and is_modern(args) and given(args, "optimizer") == "sgd":
        return 0.0
    return _DEFAULTS[name]


def listed(args: Any, name: str) -> list[Any]:
    """An option that has a value for each epoch. A nested config may have one number for all."""
    values = option(args, name)
    if is_nested(args) and isinstance(values, int | float):
        return [values]
    if not isinstance(values, Sequence) or isinstance(values, str) or not values:
        raise ValueError(f"{name}={values!r}: must be a list, with a value for the first epoch at least")
    return list(values)


def refuse_unsupported(args: Any, params: list[Tensor]) -> None:
    way_out = "unset it, or use fairseq's own FP16Optimizer"
    for name, (asks, why) in _UNSUPPORTED.items():
        if (value := given(args, name)) is not None and asks(value):
            raise ValueError(f"{name}={value!r}: not supported, as {why}; {way_out}")
    if given(args, "optimizer") == "composite":
        raise ValueError(
            "optimizer='composite': not supported, as the parameters form one group; name one optimizer, or "
            "use fairseq's own FP16Optimizer"
        )
    if given(args, "debug_param_names") and given(args, "fp16_no_flatten_grads"):
        raise ValueError(
            "debug_param_names=True: not supported, as an overflow drops the gradients that it would read; "
            "unset it, since the overflow's message numbers the parameters"
        )
    experts = [at for at, param in enumerate(params) if hasattr(param, "expert")]
    if experts and option(args, "distributed_world_size") != 1:
        raise ValueError(
            f"params: parameter {experts[0]} is an expert, which differs between the ranks, and every rank "
            "must have the same parameters; use fairseq's own FP16Optimizer"
        )


def _optim() -> ModuleType | None:
    try:
        return import_module("fairseq.optim") if find_spec("fairseq") else None
    except Exception as error:  # on a current Python, its releases fail in several ways
        log_once(f"surestep goes on without fairseq, which cannot be imported: {error}")
        return None


optim = _optim()

# fairseq's schedulers take only its own kind of optimizer.
Base: Any = optim.FairseqOptimizer if optim else object
