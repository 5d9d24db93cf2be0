"""What a stepper is in the middle of, and the calls that it refuses meanwhile."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any

from surestep.errors import log

# The status of the stepper whose model a diagnosis is running, if there is one.
diagnosed: ContextVar[Status | None] = ContextVar("diagnosed", default=None)


class Status:
    """A state is *torn* if an update or a load has changed one part of it, and failed before the rest."""

    def __init__(self) -> None:
        self.busy = False  # in a backward pass or an update
        self.holds_average = False  # inside `use_ema()`
        self.torn: str | None = None  # what was stopped half-way, if something was

    def __getstate__(self) -> dict[str, Any]:
        if self.holds_average:
            self.refuse_reentry()
        return vars(self)

    def mutes_metrics(self) -> bool:
        return self.busy or self.holds_average or diagnosed.get() is not None

    def refuse_reentry(self) -> None:
        if diagnosed.get() is not None:  # of any stepper: no sandbox can take a GAN's other update back
            raise RuntimeError(
                "loss_fn: it steps a stepper, but a diagnosis changes nothing; only return the loss"
            )
        if self.busy:
            raise RuntimeError(
                "the stepper was called from inside one of its own hooks; call it from the loop"
            )
        if self.holds_average:
            raise RuntimeError(
                "inside use_ema() the model holds the average, so it cannot be trained, saved or loaded; do "
                "that after the block. To save the average, call surestep.export(path, stepper, ema=True)"
            )

    def tear(self, what: str, error: BaseException) -> str:
        """Note and log that `what` was stopped half-way. Returns the message."""
        self.torn = (
            f"{what} was stopped half-way by {error!r}, so the state is torn: some weights or moments may "
            "have changed and others not, and it cannot be saved"
        )
        log.error("%s", self.torn)
        return self.torn

    def refuse_if_torn(self) -> None:
        if self.torn:
            raise RuntimeError(f"{self.torn}. Load the last checkpoint, or train on to accept it")
