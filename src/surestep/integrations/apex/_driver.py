"""What `amp.initialize` does to an optimizer.

Scripts keep the object that they made, in schedulers and in variables that they never assign again. So, as
in Apex, its methods are replaced in place. surestep calls those same methods, and then gets the old ones.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from surestep import DivergenceError, Outcome, guarded_step
from surestep.host_api import (
    HALF,
    Adapter,
    RunningStats,
    ScaledGradients,
    adapter_for,
    cause,
    eager,
    find_overflow,
    log,
    method_around,
)
from surestep.integrations.apex._amp_state import LossScaler, amp_state
from surestep.integrations.apex._casts import thread_autocast
from surestep.integrations.apex._combined import Combined
from surestep.integrations.apex._ddp import unsynced
from surestep.integrations.apex._options import Options

MAX_SKIPS = 50

# Methods that Apex gives an optimizer and scripts call. Masters are made, and weights written, without them.
_NO_OPS = "_amp_lazy_init", "_lazy_init_maybe_master_weights", "_master_params_to_model_params"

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
    """Follows one optimizer through `scale_loss` and `step`."""

    options: Options
    scalers: list[LossScaler]
    alone = False  # it has not been through `amp.initialize`, and shares no scale with those that have
    lazy_init_called = True  # Apex makes its masters late, and scripts hurry that before they load

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer, self._adapter = optimizer, adapter_for(optimizer)
        self._adapter.refuse_edits("amp.initialize")
        self.gradients = ScaledGradients(optimizer)
        self.open = False  # inside `scale_loss`
        self.unsynced = False  # the last backward pass was under DDP's `no_sync`
        self.unchecked: LossScaler | None = None  # of gradients whose check was put off
        self._culprits: list[str] | None = None  # of an overflow since the last step
        self.pending = 0  # how often `scale_loss` has run since the last step
        self._outcome: Outcome | None = None
        self._skips = 0
        self._old: dict[str, Callable[..., Any]] = {}
        self._replace("step", self._step, transparent=lambda: not self.pending)
        if not self._adapter.keeps_masters:  # its own state dict would lack them
            for name in "state_dict", "load_state_dict":
                self._replace(name, partial(self._with_masters, name))
        self._combined = Combined(self.adapter, self._settle)
        added = self._combined.methods() | dict.fromkeys(_NO_OPS, lambda: None)
        vars(optimizer).update({name: call for name, call in added.items() if not hasattr(optimizer, name)})
        vars(optimizer)["_amp_stash"] = self
        drivers.add(self)

    def configure(
        self, model: nn.Module, options: Options, scalers: list[LossScaler], alone: bool = False
    ) -> None:
        self.options, self.scalers, self.alone = options, scalers, alone
        self._model, self._stats, self._watched = model, RunningStats(), 0
        self._watch()
        given, narrows = adapter_for(self.optimizer), options.cast_model_type in HALF
        self._keeps_masters = options.master_weights or given.attribute("master_weights", not narrows)
        if narrows:
            given.store_masters(self._keeps_masters)
        self.adapter().adopt_loaded_masters()

    def _watch(self) -> None:
        if self._watched != (count := len(self.parameters())):  # a group may have been added
            self._stats.watch(_own_layers(self._model, set(self.parameters())))
            self._watched = count

    def adapter(self) -> Adapter:
        """Of the optimizer, which is given masters from the time that it has half parameters."""
        self._adapter = self._adapter.with_masters({})
        return self._adapter

    def parameters(self) -> list[Tensor]:
        return self._adapter.parameters()

    def names(self) -> list[str]:
        return self._adapter.names(self._model)

    def before_backward(self, scaler: LossScaler, delayed: bool) -> None:
        self._watch()
        self.gradients.drop_spent()
        if self._culprits is not None:
            self.gradients.hide_overflow()
        self.gradients.scale(scaler.loss_scale(), whole=delayed or self.unsynced)
        self._stats.before_backward()
        self.open, self.unchecked, scaler.checked = True, scaler, False
        self.pending += 1

    def assume_scaled(self, scaler: LossScaler) -> None:
        """In place of `scale_loss`, for a backward pass that the script has scaled."""
        self.gradients.assume(scaler.loss_scale())
        self.unchecked, self.pending, self._culprits = scaler, 1, None

    def after_backward(self, delayed: bool) -> None:
        self.open, self.unsynced = False, unsynced(self.parameters())
        self._stats.after_pass()
        if not delayed:
            self.gradients.unscale()
            self._combined.after_backward()

    def _settle(self) -> None:
        if self.open:
            raise RuntimeError(
                "inside amp.scale_loss the gradients are scaled; combine or clip them afterwards"
            )
        self.gradients.unscale()

    @property
    def skipping(self) -> bool:
        return self._culprits is not None

    def forget_overflow(self) -> None:
        self._culprits = None

    @property
    def all_fp32_from_fp16_params(self) -> list[Tensor]:
        """Apex's name for the masters, whose `.grad` scripts clear. Here the half parameters have that."""
        return [param for param in self.parameters() if param.dtype in HALF and param.requires_grad]

    def skip_next_step(self, culprits: list[str]) -> None:
        self._culprits = self._culprits or culprits

    def _replace(self, name: str, method: Callable[..., Any], **options: Any) -> None:
        self._old[name] = old = getattr(self.optimizer, name)
        setattr(self.optimizer, name, method_around(self.optimizer, old, method, **options))

    @contextmanager
    def _old_methods(self, **calls: Callable[..., Any]) -> Iterator[Adapter]:
        """Puts the old methods back for a while, past ours and any that were wrapped around ours."""
        current = {name: getattr(self.optimizer, name) for name in self._old}
        vars(self.optimizer).update(self._old | calls)
        try:
            yield self.adapter()
        finally:
            vars(self.optimizer).update(current)

    def _with_masters(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        with self._old_methods() as adapter:
            return getattr(adapter.optimizer, name)(*args, **kwargs)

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
        old = self._old["step"]

        def call(**more: Any) -> None:
            """The old `step`, with the script's arguments."""
            results.append(old(*args, **kwargs, **more))

        step = method_around(self.optimizer, old, call, lambda: True)
        with self._old_methods(step=step) as adapter, thread_autocast.paused():
            if self.pending:
                self._update(adapter)
            else:  # the gradients are not amp's: a `Stepper` may be at work, which has made its own checks
                adapter.optimizer.step()
        if not self._keeps_masters:
            adapter.drop_working_masters()  # they served only to keep the arithmetic and the state in fp32
        return results[0] if results else None

    def _update(self, adapter: Adapter) -> None:
        self.gradients.unscale()
        if (scaler := self.unchecked) is not None and not scaler.checked:
            check([self], scaler)
        self.unchecked = None
        earlier, culprits = self._outcome, self._culprits
        self._outcome, self._culprits, self.pending, self.unsynced = None, None, 0, False
        self.gradients.spend()
        if earlier is not None:  # read one update late, so that nothing waits for a GPU
            self._count(None if earlier.applied else earlier.culprits)
        if culprits is None:
            self._outcome = guarded_step(adapter.optimizer)  # it checks again: `.grad` may have been edited
            self._stats.keep()
            return
        adapter.mark_stepped()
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
    adapters = [driver.adapter() for driver in sharing]
    culprits = find_overflow(adapters, scaler.scaler, lambda: [n for each in sharing for n in each.names()])
    for driver in sharing:
        driver.unchecked = None
        driver.gradients.show_overflow()
        if culprits is not None:
            driver.skip_next_step(culprits)


def _own_layers(model: nn.Module, own: set[Tensor]) -> nn.Module:
    """The largest parts of the model that one optimizer alone trains, whose statistics its skip undoes."""
    parts, queue = nn.ModuleList(), [model]
    for module in queue:
        trained = [param in own for param in module.parameters() if param.requires_grad]
        if trained and all(trained):
            parts.append(module)
        elif any(trained):
            queue.extend(module.children())
    return parts
