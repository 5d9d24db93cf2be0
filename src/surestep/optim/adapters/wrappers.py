"""The wrappers that Accelerate and Fabric put around an optimizer. Neither library is imported here.

A wrapper's `step` gates, unscales and steps in its own way, so surestep steps the optimizer inside it, and
tells the wrapper afterwards.
"""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from surestep.common.fabric import FABRIC_MODULES
from surestep.optim.foreign import family
from surestep.optim.interception import hand_on

_ACCELERATE_ENGINES = {"DEEPSPEED": "DeepSpeed", "MEGATRON_LM": "Megatron-LM", "XLA": "XLA"}
_FABRIC_ENGINES = {
    "DeepSpeedStrategy": "DeepSpeed",
    "FSDPStrategy": "FullyShardedDataParallel",
    "XLAPrecision": "XLA",
}


class Wrapper:
    """A trainer's wrapper, as `outer`."""

    trainer: str
    scaler: torch.amp.GradScaler | None  # the trainer's own

    def __init__(self, outer: Any) -> None:
        self.outer = outer
        if engine := self._engine():
            raise ValueError(
                f"optimizer: {self.trainer} runs it under {engine}, which makes the update in its own way, "
                "so it cannot be guarded; use one device, DDP or fully_shard"
            )

    def _engine(self) -> str | None:
        raise NotImplementedError

    @property
    def inner(self) -> Optimizer:
        optimizer: Optimizer = self.outer.optimizer
        return optimizer

    def hold(self, optimizer: Optimizer) -> None:
        """Wrap `optimizer`, which has given masters to the present one, so that the trainer saves those."""
        hand_on(self.inner, optimizer)
        self._hold(optimizer)

    def _hold(self, optimizer: Optimizer) -> None:
        raise NotImplementedError

    def check_for_stepper(self) -> None:
        """Raise if the trainer does something that a stepper has to do."""

    def check_for_guarded_step(self) -> None:
        """Raise if the trainer would not step now."""

    def stepped(self, skipped: bool | Tensor) -> None:
        """Do what the wrapper's own `step` does afterwards. A tensor makes only its reader wait for a GPU."""


class _Accelerate(Wrapper):
    trainer = "Accelerate"

    def __init__(self, outer: Any) -> None:
        super().__init__(outer)
        self.scaler = outer.scaler

    def _engine(self) -> str | None:
        return _ACCELERATE_ENGINES.get(self.outer.accelerator_state.distributed_type.name)

    def _hold(self, optimizer: Optimizer) -> None:
        self.outer.__setstate__({"optimizer": optimizer})  # which also renews its copies of `step`

    def check_for_stepper(self) -> None:
        if (steps := self.outer.gradient_state.num_steps) != 1:
            raise ValueError(
                f"Accelerator(gradient_accumulation_steps={steps}): the stepper cuts the windows itself; "
                f"move the number to Stepper(accumulate={steps}), and leave accelerator.accumulate() out"
            )

    def check_for_guarded_step(self) -> None:
        if not self.outer.gradient_state.sync_gradients:
            raise RuntimeError(
                "guarded_step was called while accelerator.accumulate() is still adding gradients up; "
                "call it under `if accelerator.sync_gradients:`"
            )

    def stepped(self, skipped: bool | Tensor) -> None:
        vars(self.outer)["_is_overflow"] = skipped  # its schedulers then stand still


class _Fabric(Wrapper):
    trainer = "Fabric"

    def __init__(self, outer: Any) -> None:
        super().__init__(outer)
        self.scaler = getattr(outer._strategy.precision, "scaler", None)

    def _engine(self) -> str | None:
        strategy = self.outer._strategy
        kinds = [kind.__name__ for each in (strategy, strategy.precision) for kind in type(each).__mro__]
        return next((_FABRIC_ENGINES[kind] for kind in kinds if kind in _FABRIC_ENGINES), None)

    def _hold(self, optimizer: Optimizer) -> None:
        """The wrapper is a subclass of what it holds, and would run that class's methods on itself."""
        outer = self.outer
        outer.__class__ = type(outer).__bases__[0]
        outer.__init__(optimizer, outer._strategy, outer._callbacks)

    def stepped(self, skipped: bool | Tensor) -> None:
        for callback in self.outer._callbacks:
            if callable(hook := getattr(callback, "on_after_optimizer_step", None)):
                hook(strategy=self.outer._strategy, optimizer=self.inner)


_CLASSES: list[tuple[str, str, type[Wrapper]]] = [
    ("accelerate.optimizer", "AcceleratedOptimizer", _Accelerate),
    *((module, "_FabricOptimizer", _Fabric) for module in FABRIC_MODULES),
]


def wrapper_of(optimizer: Optimizer) -> Wrapper | None:
    """None for an optimizer that is in no trainer's wrapper. A library that is not loaded is not in use."""
    for module, name, kind in _CLASSES:
        if module in sys.modules and isinstance(optimizer, getattr(sys.modules[module], name, ())):
            return kind(optimizer)
    return None


def refuse_buried(optimizer: Optimizer) -> None:
    """Raise if an optimizer would be stepped through a trainer's wrapper that gates or unscales."""
    for each in family(optimizer):
        if wrapper := wrapper_of(each):
            name = type(optimizer).__name__
            raise ValueError(
                f"optimizer: this {name} holds {wrapper.trainer}'s wrapper, whose step cannot be guarded; "
                f"build the {name} first, and give that to {wrapper.trainer}"
            )
        strategy = vars(each).get("_strategy")  # of a `LightningOptimizer`
        if getattr(getattr(strategy, "precision_plugin", None), "scaler", None) is not None:
            raise ValueError(
                f"optimizer: {type(each).__name__} unscales inside its step, after any check and clip; "
                'use precision="bf16-mixed", or automatic optimization with SurestepPrecision'
            )
