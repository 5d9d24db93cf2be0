"""The `optimizer` and `groups` sections."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from surestep import groups
from surestep.config.files import join
from surestep.config.schema import Fields, checked, chosen, errors_named, fields_of
from surestep.groups.builders import Group
from surestep.optim.custom import CustomOptimizer
from surestep.optim.namesakes import NAMESAKES, OPTIMIZER_TYPES

_OPTIMIZERS: dict[str, Callable[..., Optimizer]] = {
    name: NAMESAKES.get(kind, kind)
    for name, kind in vars(torch.optim).items()
    if isinstance(kind, type) and issubclass(kind, Optimizer) and kind is not Optimizer
}
_OPTIMIZERS |= OPTIMIZER_TYPES

_BUILDERS: dict[str, Callable[..., list[Group]]] = {
    "no_decay": groups.no_decay,
    "yolov5": groups.yolov5,
    "layer_decay": groups.layer_decay,
    "muon": groups.muon,
}
_SHARED = ("lr", "weight_decay")


def _chosen(section: object) -> tuple[Callable[..., Optimizer], dict[str, Any]]:
    """In a mapping, `type` may be an optimizer of the user's own. A file cannot name one."""
    if (
        isinstance(section, dict)
        and isinstance(kind := section.get("type"), type)
        and issubclass(kind, CustomOptimizer)
    ):
        return kind, {key: value for key, value in section.items() if key != "type"}
    return chosen("optimizer", section, _OPTIMIZERS)


class OptimizerPlan:
    """The two sections, checked, and ready to be applied to a model."""

    def __init__(self, optimizer: object, grouping: object) -> None:
        if isinstance(optimizer, list):
            raise ValueError("optimizer: a config holds one; for several, pass them to Stepper yourself")
        self._kind, rest = _chosen(optimizer)
        if self._kind is torch.optim.LBFGS:
            raise ValueError("optimizer.type: LBFGS needs a closure, which a stepper lacks; choose another")
        self._fields = fields_of(self._kind, without=("params",))
        self._options = checked("optimizer", rest, self._fields)
        self._check_options("optimizer", {})
        self._builder, self._arguments = self._grouping(grouping)

    @property
    def nominal_accumulate(self) -> int | None:
        """The `accumulate` that the groups' weight decay was scaled for, if it was scaled."""
        sizes = {name: value for name, value in self._arguments.items() if name.endswith("batch_size")}
        with errors_named("groups"):
            return None if sizes.get("batch_size") is None else groups.nominal_accumulate(**sizes)

    def make(self, model: nn.Module) -> Optimizer:
        # Some optimizers, such as Rprop, have no decay.
        values = (
            {"weight_decay": 0.0} | {name: field[1] for name, field in self._fields.items()} | self._options
        )
        shared = {
            name: values[name] for name in _SHARED if name in inspect.signature(self._builder).parameters
        }
        with errors_named("groups"):
            made = self._builder(model, **shared, **self._arguments)
        with errors_named("optimizer"):
            return self._kind(made, **self._options)

    def _grouping(self, section: object) -> tuple[Callable[..., list[Group]], dict[str, Any]]:
        if section is None or isinstance(section, list):
            rules = [self._rule(join("groups", index), item) for index, item in enumerate(section or [])]
            return groups.from_rules, {"rules": rules}
        builder, rest = chosen("groups", section, _BUILDERS)
        if builder is groups.muon and "use_muon" not in self._fields:
            raise ValueError(
                "groups: muon makes groups that only one optimizer reads; set optimizer.type to surestep.Muon"
            )
        fields = fields_of(builder, without=("model", *_SHARED))
        if "adamw" in fields:
            fields["adamw"] = (str | list[str], ())
        if "layers" in fields:
            fields["layers"] = (str | list[str], ...)
        return builder, checked("groups", rest, fields, {name: f"set optimizer.{name}" for name in _SHARED})

    def _rule(self, key: str, section: object) -> groups.Rule:
        multipliers = {"lr": "use lr_mult", "weight_decay": "use decay_mult"}
        per_group: Fields = {name: field for name, field in self._fields.items() if name not in _SHARED}
        misplaced = dict.fromkeys([*per_group, "name"], "put it under options")
        arguments = checked(key, section, fields_of(groups.Rule), multipliers | misplaced)
        if arguments.get("options"):
            fields = per_group | {"name": (str, None)}
            options = checked(f"{key}.options", arguments["options"], fields, multipliers)
            self._check_options(
                f"{key}.options", {name: options[name] for name in options.keys() & per_group}
            )
            arguments["options"] = options
        with errors_named(key):
            return groups.Rule(**arguments)

    def _check_options(self, key: str, options: dict[str, Any]) -> None:
        """Build an optimizer to check the options. torch checks arguments, but not a group's keys."""
        with errors_named(key):
            self._kind([{"params": []}], **self._options | options)
