"""The `scheduler` section: torch's schedulers by name, with an optional warm-up."""

from __future__ import annotations

from typing import Any

from torch.optim import Optimizer, lr_scheduler
from torch.optim.lr_scheduler import LRScheduler

from surestep.config.files import join
from surestep.config.schema import Count, Fields, Whole, checked, chosen, errors_named, fields_of

_SCHEDULERS = {
    name: kind
    for name, kind in vars(lr_scheduler).items()
    if isinstance(kind, type) and issubclass(kind, LRScheduler) and not name.endswith("LRScheduler")
}
_REFUSED = {
    lr_scheduler.ReduceLROnPlateau: "needs a metric; make it on stepper.optimizers[0] and step it yourself",
    lr_scheduler.ChainedScheduler: "is written as a list of schedulers",
}
# These replace the groups' learning rates with their own, from the keys given here.
_CYCLES = {lr_scheduler.OneCycleLR: ["max_lr"], lr_scheduler.CyclicLR: ["base_lr", "max_lr"]}
# torch accepts 0 for these and divides by it, in some cases not before the first update.
_LENGTHS = ("T_max", "step_size", "step_size_up", "total_iters")
_WARMUP: Fields = {"warmup": (Whole, 0)}


def schedulers(section: object, optimizer: Optimizer) -> list[LRScheduler]:
    """No scheduler, one, or a list of them that all advance at each update."""
    if not isinstance(section, list):
        return [] if section is None else [_scheduler("scheduler", section, optimizer, alone=True)]
    return [
        _scheduler(join("scheduler", index), item, optimizer, alone=len(section) == 1)
        for index, item in enumerate(section)
    ]


def _scheduler(key: str, section: object, optimizer: Optimizer, *, alone: bool) -> LRScheduler:
    if isinstance(section, dict) and section and all(name.startswith("warm") for name in section):
        return _ramp(optimizer, checked(key, section, _WARMUP)["warmup"])
    kind, rest = chosen(key, section, _SCHEDULERS)
    if kind in _REFUSED:
        raise ValueError(f"{key}.type: {kind.__name__} {_REFUSED[kind]}")
    fields = fields_of(kind, without=("optimizer", "last_epoch")) | _WARMUP
    fields |= {name: (Count, fields[name][1]) for name in _LENGTHS if name in fields}
    if kind is lr_scheduler.SequentialLR:
        fields["schedulers"] = (list[Any], ...)
    options = checked(key, rest, fields, {"last_epoch": "a checkpoint restores the place in the schedule"})
    for name, value in options.items():
        if isinstance(value, float) and value < 0:  # torch would go on to a negative learning rate
            raise ValueError(f"{key}.{name}: got {value}; should be 0 or above")

    warmup = options.pop("warmup", 0)
    if warmup and kind in _CYCLES:
        raise ValueError(f"{key}.warmup: {kind.__name__} has a warm-up of its own; remove this one")
    if warmup and (not alone or kind is lr_scheduler.SequentialLR):
        raise ValueError(f"{key}.warmup: among several schedulers, make it an entry: {{warmup: {warmup}}}")
    for name in _CYCLES.get(kind, ()):
        rates = [group["lr"] for group in optimizer.param_groups]
        if len(set(rates)) > 1 and not isinstance(options[name], list):
            raise ValueError(
                f"{key}.{name}: one number would erase the groups' different rates; "
                f"give a list of {len(rates)}, one for each group"
            )
    if kind is lr_scheduler.SequentialLR:
        options["schedulers"] = [
            _scheduler(join(f"{key}.schedulers", index), item, optimizer, alone=False)
            for index, item in enumerate(options["schedulers"])
        ]
    with errors_named(key):
        scheduler = kind(optimizer, **options)
        if not warmup:
            return scheduler
        return lr_scheduler.SequentialLR(optimizer, [_ramp(optimizer, warmup), scheduler], [warmup])


def _ramp(optimizer: Optimizer, updates: int) -> LRScheduler:
    """A linear warm-up. It starts above zero, so no update is wasted, and reaches 1 just after `updates`."""
    return lr_scheduler.LinearLR(optimizer, start_factor=1 / (updates + 1), total_iters=updates)
