"""The top level of a config, and the order in which its parts are made."""

from __future__ import annotations

import warnings
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator
from torch import nn

from surestep.config.optimizers import OptimizerPlan
from surestep.config.schedulers import schedulers
from surestep.config.schema import (
    Count,
    Flag,
    Number,
    NumberOrInfinity,
    as_written,
    checked,
    errors_named,
    fields_of,
)
from surestep.loss_scale import DynamicLossScale
from surestep.optim.precision import PRECISIONS
from surestep.stepper import Stepper
from surestep.training.ema import EMA
from surestep.training.spikes import SpikeGuard

_Section = as_written(Any | None)  # checked by the code that builds it
_Precision: Any = Literal[tuple(filter(None, PRECISIONS))]
_Globs = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]

_FIELDS = fields_of(Stepper, without=("model",)) | {
    "optimizer": (Any, ...),
    "groups": (_Section, None),
    "scheduler": (_Section, None),
    "precision": (as_written(_Precision | None), None),
    "keep_fp32": (_Globs, ()),
    "accumulate": (Count | Literal["auto"], 1),
    "clip_norm": (as_written(NumberOrInfinity | None), None),
    "norm_type": (NumberOrInfinity, 2.0),
    "loss_scale": (as_written(Number | Literal["auto"] | dict[str, Any] | None), "auto"),
    "ema": (_Section, None),
    "spikes": (_Section, None),
    "replicas": (_Section, None),
}
_MISPLACED = {
    "lr": "put it under optimizer",
    "weight_decay": "put it under optimizer",
    "warmup": "put it under scheduler",
    "batch_size": "put it under groups, with type yolov5",
}


def stepper(model: nn.Module, config: object) -> Stepper:
    """Build the stepper. A bad config leaves the model alone, since the cast follows every check."""
    options = checked("", config, _FIELDS, _MISPLACED)
    plan = OptimizerPlan(options.pop("optimizer"), options.pop("groups", None))
    options["accumulate"] = _accumulate(options.get("accumulate", 1), plan.nominal_accumulate)
    if isinstance(options.get("loss_scale"), dict):
        arguments = checked("loss_scale", options["loss_scale"], fields_of(DynamicLossScale))
        with errors_named("loss_scale"):
            options["loss_scale"] = DynamicLossScale(**arguments)
    options["spikes"] = _spikes(options.get("spikes"))
    options["ema"] = ema(options.get("ema"))
    optimizer = plan.make(model)
    options["scheduler"] = schedulers(options.get("scheduler"), optimizer)
    return Stepper(model, optimizer, **options)


def ema(section: object) -> EMA | None:
    """An `ema` key: a decay, or the arguments of `EMA`."""
    if section is None or isinstance(section, EMA):
        return section
    arguments = checked("ema", section if isinstance(section, dict) else {"decay": section}, fields_of(EMA))
    with errors_named("ema"):
        return EMA(**arguments)


def _spikes(section: object) -> SpikeGuard | bool | None:
    """A `spikes` key: true, false, or the arguments of `SpikeGuard`."""
    if section is None or isinstance(section, SpikeGuard):
        return section
    if not isinstance(section, dict):
        return bool(checked("", {"spikes": section}, {"spikes": (Flag, ...)})["spikes"])
    arguments = checked("spikes", section, fields_of(SpikeGuard))
    with errors_named("spikes"):
        return SpikeGuard(**arguments)


def _accumulate(given: int | Literal["auto"], nominal: int | None) -> int:
    if given == "auto":
        if nominal is None:
            raise ValueError(
                "accumulate: 'auto' follows the groups' batch size, and there is none; "
                "give a number, or groups of type yolov5 with a batch_size"
            )
        return nominal
    if nominal not in (None, given):
        warnings.warn(
            f"groups.batch_size scales the weight decay for accumulate={nominal}, but accumulate is {given}; "
            "set it to 'auto' to keep the two in step",
            stacklevel=4,
        )
    return given
