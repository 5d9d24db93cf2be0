"""On SLURM's signal, Lightning saves a checkpoint at once. That may be in the middle of an update."""

from __future__ import annotations

from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.trainer.states import TrainerFn

_HANDLER = "_slurm_sigusr_handler_fn"


class Requeue:
    """Has the signal wait for the start of the next batch.

    Attributes:
        saving: The handler is running. The ranks hear a signal at different times, so they may be apart.
    """

    def __init__(self) -> None:
        self.saving = False
        self._signal: int | None = None

    def intercept(self, trainer: Trainer) -> None:
        """Before each run, since the Trainer then installs its handler."""
        self._connector: Any = trainer._signal_connector
        self._signal = None
        vars(self._connector).pop(_HANDLER, None)
        if trainer.state.fn == TrainerFn.FITTING:
            vars(self._connector)[_HANDLER] = self._note

    def attend(self) -> None:
        if self._signal is None:
            return
        number, self._signal, self.saving = self._signal, None, True
        try:
            getattr(type(self._connector), _HANDLER)(self._connector, number, None)
        finally:
            self.saving = False

    def _note(self, number: int, _: object) -> None:
        self._signal = number
