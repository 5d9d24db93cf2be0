"""Lightning steps its step schedulers after a skip too, so the stepper takes them over."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities.types import LRSchedulerConfig

from surestep.host_api import snapshot_schedulers


@dataclass
class _TakenOver(LRSchedulerConfig):
    """Still the Trainer's to save and to monitor, but with a `frequency` that never comes round."""

    every: int = 1


class StepSchedulers:
    """The Trainer's step schedulers, as one scheduler for a stepper. Checkpoints hold this class's name."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    def take_over(self) -> None:
        """Before each batch, since the rate finder and weight averaging swap the schedulers."""
        configs = self._trainer.lr_scheduler_configs
        for at, config in enumerate(configs):
            if config.interval == "step" and not (config.reduce_on_plateau or isinstance(config, _TakenOver)):
                configs[at] = _TakenOver(**vars(config) | {"frequency": sys.maxsize}, every=config.frequency)

    def step(self) -> None:
        loop = self._trainer.fit_loop.epoch_loop
        steps = loop.automatic_optimization.optim_progress.optimizer.step.total
        steps.completed += 1  # a hook that reads `global_step` expects this update to be counted already
        try:
            for config in self._configs():
                if (loop.batch_idx + 1) % config.every == 0:
                    self._trainer.lightning_module.lr_scheduler_step(config.scheduler, None)
        finally:
            steps.completed -= 1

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

    def _configs(self) -> list[_TakenOver]:
        return [config for config in self._trainer.lr_scheduler_configs if isinstance(config, _TakenOver)]
