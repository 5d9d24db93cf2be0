"""Lightning steps its step schedulers after a skip too, so the stepper says whether it does."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities.types import LRSchedulerConfig

from surestep.host_api import snapshot_schedulers


class StepSchedulers:
    """The Trainer's step schedulers, as one scheduler for a stepper. Checkpoints hold this class's name."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    def intercept(self, advance: Callable[[], None]) -> None:
        """Have the Trainer call `advance` at the moment when it would step them."""
        self._advance = advance
        vars(self._trainer.fit_loop.epoch_loop)["update_lr_schedulers"] = self._update

    def step(self) -> None:
        self._stock("step", False)

    def _update(self, interval: str, update_plateau_schedulers: bool) -> None:
        if interval != "step" or update_plateau_schedulers:
            self._stock(interval, update_plateau_schedulers)
        elif not self._trainer.fit_loop._should_accumulate():
            self._advance()

    def _stock(self, interval: str, plateau: bool) -> None:
        loop = self._trainer.fit_loop.epoch_loop
        type(loop).update_lr_schedulers(loop, interval, plateau)

    def state_dict(self) -> dict[str, Any]:
        """The way back from a step, for a skip that a GPU reports late.

        It is code, which a stepper's checkpoint leaves out: the Trainer saves the schedulers itself.
        """
        trainer, schedulers = self._trainer, [config.scheduler for config in self._configs()]
        return {
            "undo": snapshot_schedulers(schedulers, [trainer, trainer.lightning_module, *trainer.optimizers])
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if "undo" in state:
            state["undo"]()

    def _configs(self) -> list[LRSchedulerConfig]:
        configs = self._trainer.lr_scheduler_configs
        return [config for config in configs if config.interval == "step" and not config.reduce_on_plateau]
