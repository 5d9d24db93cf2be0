"""What `amp.initialize` does to an optimizer.

Scripts keep the object that they made, in schedulers and in variables that they never assign again. So, as
in Apex, its methods are replaced in place. The core calls those same methods, and then gets the old ones.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial, wraps
from types import MethodType
from typing import Any
from weakref import WeakSet

import torch
from torch import nn
from torch.optim import Optimizer

from surestep.common.dtypes import HALF
from surestep.common.names import group_names, parameter_names
from surestep.common.torch_private import eager, mark_stepped
from surestep.errors import DivergenceError, log
from surestep.integrations.apex._gradients import Gradients
from surestep.integrations.apex._options import Options
from surestep.integrations.apex._ranks import unsynced
from surestep.integrations.apex._state import LossScaler, amp_state
from surestep.kernels.records import Clip, Decision
from surestep.optim.adapters import adapt
from surestep.optim.base import MASTER, parameters
from surestep.optim.fused import Fused
from surestep.optim.masters import MasterWeights
from surestep.report import Outcome, cause
from surestep.training.running_stats import RunningStats
from surestep.update import stages
from surestep.update.guard import findings, guarded_step

MAX_SKIPS = 50

drivers: WeakSet[Driver] = WeakSet()


def driver_of(optimizer: Any) -> Driver | None:
    driver = getattr(optimizer, "_amp_stash", None)  # Apex's name, which libraries probe for
    return driver if isinstance(driver, Driver) else None


def stepper_arguments(optimizer: Optimizer) -> dict[str, Any]:
    """The arguments with which a `Stepper` goes on from `amp.initialize`. The model does its own casting."""
    if (driver := driver_of(optimizer)) is None and not hasattr(optimizer, "_amp_disabled"):
        raise RuntimeError(
            f"this {type(optimizer).__name__} has not been through amp.initialize; call "
            "`model, optimizer = amp.initialize(model, optimizer, opt_level=...)` first"
        )
    return {"precision": None, "loss_scale": driver.scalers[0].onward() if driver else "auto"}


class Driver:
    options: Options
    scalers: list[LossScaler]

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = self._keeper = optimizer
        self.gradients = Gradients(optimizer)
        self.open = False  # inside `scale_loss`
        self.unsynced = False  # the last backward pass was under DDP's `no_sync`
        self.unchecked: LossScaler | None = None  # of gradients whose check was put off
        self._culprits: list[str] | None = None  # of an overflow since the last step
        self._pending = False  # `scale_loss` has run since the last step
        self._old: dict[str, Callable[..., Any]] = {}
        self._outcome: Outcome | None = None
        self._skips = 0
        self._replace("step", self._step)
        for name in "state_dict", "load_state_dict":
            self._replace(name, partial(self._through_keeper, name))
        vars(optimizer)["_amp_stash"] = self
        drivers.add(self)

    def configure(self, model: nn.Module, options: Options, scalers: list[LossScaler]) -> None:
        self.options, self.scalers, self._names = options, scalers, parameter_names(model)
        self._model, self._stats, self._watched = model, RunningStats(), 0
        self._watch()
        own = getattr(adapter := adapt(self.optimizer), "inner", adapter).optimizer
        narrows = options.cast_model_type in HALF
        self._keeps_masters = keeps = options.master_weights or getattr(own, "master_weights", not narrows)
        if isinstance(own, Fused) and narrows:
            for group in (own.defaults, *own.param_groups, *self.optimizer.param_groups):
                if not keeps or group.get("master") == "none":
                    group["master"] = "fp32" if keeps else "none"
        if isinstance(keeper := self.keeper(), MasterWeights):
            for param in parameters(keeper):
                loaded = keeper.state.get(param, {}).pop(MASTER, None)  # from a checkpoint, before the cast
                if param.dtype not in HALF or loaded is not None:
                    keeper._set_master(param, loaded if param.dtype in HALF else None)

    def _watch(self) -> None:
        if self._watched != (count := len(parameters(self.optimizer))):  # a group may have been added
            self._stats.watch(_own_layers(self._model, self.optimizer))
            self._watched = count

    def keeper(self) -> Optimizer:
        """The optimizer, inside `MasterWeights` from the time that a foreign one has half parameters."""
        self._keeper = adapt(self._keeper).with_masters({}).optimizer
        return self._keeper

    def names(self) -> list[str]:
        positions = group_names(self.optimizer.param_groups)
        return [
            self._names.get(p, name) for p, name in zip(parameters(self.optimizer), positions, strict=True)
        ]

    def before_backward(self, scaler: LossScaler, delayed: bool) -> None:
        self._watch()
        self.gradients.drop_spent()
        if self._culprits is not None:
            self.gradients.hide_overflow()
        self.gradients.scale(scaler.loss_scale(), whole=delayed or self.unsynced)
        self._stats.before_backward()
        self.open, self._pending, self.unchecked = True, True, scaler

    def after_backward(self, delayed: bool) -> None:
        self.open, self.unsynced = False, unsynced(self.optimizer)
        self._stats.after_pass()
        if not delayed:
            self.gradients.unscale()

    def doom(self, culprits: list[str]) -> None:
        self._culprits = self._culprits or culprits

    def _replace(self, name: str, method: Callable[..., Any]) -> None:
        self._old[name] = getattr(self.optimizer, name)

        @wraps(self._old[name])  # with the mark that a scheduler leaves on `step`
        def new(_: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
            return method(*args, **kwargs)

        setattr(self.optimizer, name, MethodType(new, self.optimizer))

    @contextmanager
    def _in_core(self, **calls: Callable[[], Any]) -> Iterator[Optimizer]:
        """Puts the old methods back for a while, past ours and any that were wrapped around ours."""
        current = {name: getattr(self.optimizer, name) for name in self._old}
        vars(self.optimizer).update(self._old | calls)
        try:
            yield self.keeper()
        finally:
            vars(self.optimizer).update(current)

    def _through_keeper(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        with self._in_core() as keeper:
            return getattr(keeper, name)(*args, **kwargs)

    @eager
    def _step(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.open:
            raise RuntimeError(
                "step() was called inside amp.scale_loss, on scaled gradients; call it afterwards"
            )
        closure = kwargs.pop("closure", None)
        if args and callable(args[0]):
            closure, args = args[0], args[1:]
        with torch.enable_grad():
            results = [] if closure is None else [closure()]
        call = partial(self._old["step"], *args, **kwargs)
        with self._in_core(step=lambda: results.append(call())) as keeper:
            if self._pending:
                self._update(keeper)
            else:  # the gradients are not amp's: a `Stepper` may be at work, which has made its own checks
                keeper.step()
        if isinstance(keeper, MasterWeights) and not self._keeps_masters:
            for param in parameters(keeper):  # they served only to keep the arithmetic and the state in fp32
                keeper._set_master(param, None)
        return results[0] if results else None

    def _update(self, keeper: Optimizer) -> None:
        self.gradients.unscale()
        if (scaler := self.unchecked) is not None:
            check([self], scaler)
        earlier, culprits = self._outcome, self._culprits
        self._outcome, self._culprits, self._pending, self.unsynced = None, None, False, False
        self.gradients.spend()
        if earlier is not None:  # read one update late, so that nothing waits for a GPU
            self._count(None if earlier.applied else earlier.culprits)
        if culprits is None:
            self._outcome = guarded_step(keeper)  # it checks again, since `.grad` may have been edited
            self._stats.keep()
            return
        mark_stepped(self.optimizer)
        self._stats.undo()
        scales = ", ".join(f"{each.loss_scale():g}" for each in self.scalers)
        level = logging.WARNING if amp_state.verbosity else logging.DEBUG
        log.log(level, "update skipped: %s; the loss scale is now %s", cause("gradient", culprits), scales)
        self._count(culprits)

    def _count(self, culprits: list[str] | None) -> None:
        self._skips = 0 if culprits is None else self._skips + 1
        if culprits is not None and self._skips >= MAX_SKIPS:
            self._skips = 0
            raise DivergenceError(
                f"{MAX_SKIPS} updates in a row were skipped: {cause('gradient', culprits)}. The weights are "
                "the last good ones; look for a loss that is not finite, or lower a static loss_scale",
                "gradient",
                culprits,
            )


def check(sharing: Sequence[Driver], scaler: LossScaler) -> None:
    """Look for an overflow, which moves the scale and costs all these optimizers their next step."""
    measurement = stages.measure([adapt(each.keeper()).gather({}) for each in sharing], 1.0, Clip())
    decision = stages.decide(measurement).cpu()
    scaler.follow(decision[0])
    found = findings(Decision.read(decision), measurement, lambda: [n for d in sharing for n in d.names()])
    for driver in sharing:
        driver.unchecked = None
        driver.gradients.show_overflow()
        if not found["applied"]:
            driver.doom(found["culprits"])


def _own_layers(model: nn.Module, optimizer: Optimizer) -> nn.Module:
    """The largest parts of the model that this optimizer alone trains, whose statistics its skip undoes."""
    own, parts, queue = set(parameters(optimizer)), nn.ModuleList(), [model]
    for module in queue:
        trained = [param in own for param in module.parameters() if param.requires_grad]
        if trained and all(trained):
            parts.append(module)
        elif any(trained):
            queue.extend(module.children())
    return parts
