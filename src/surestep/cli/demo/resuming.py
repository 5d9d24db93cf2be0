"""`--checkpoint`: stop on a signal, after any micro-batch, and go on from there."""

from __future__ import annotations

import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

import surestep
from surestep.checkpoint import archive, spread
from surestep.checkpoint.state import about
from surestep.cli.demo.data import Corpus
from surestep.cli.demo.training import train
from surestep.parallel.ranks import Ranks


class CannotSave(ValueError):
    pass


class Stopped(Exception):
    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.status = 128 + signal_number  # as a shell reports a signal


class ResumableRun:
    """A training run that saves on a signal and resumes in a new process. With no `path` it never saves."""

    def __init__(self, path: Path | None, ranks: Ranks) -> None:
        self._path, self._ranks = path, ranks
        extra = _saved_extra(path, ranks) if path and ranks.value_of(0, path.exists()) else {}
        self.options: dict[str, Any] = extra.get("options", {})
        self.position: int = extra.get("position", 0)  # the next micro-batch
        self.seconds: float = extra.get("seconds", 0.0)
        self.reports = [surestep.Report(fields.copy) for fields in extra.get("reports", [])]

    def begin(self, stepper: surestep.Stepper, options: dict[str, Any]) -> str:
        """Load the checkpoint, if there is one. Returns the saved options that differ from `options`."""
        before, self.options = self.options, options
        if self._path and before:
            surestep.load(self._path, stepper)
        else:
            self._save(stepper)  # fail now, not after training, if the path cannot be written
        return " ".join(f"--{key} {value}" for key, value in before.items() if value != options.get(key))

    def train(
        self, model: nn.Module, stepper: surestep.Stepper, corpus: Corpus, steps: int
    ) -> Iterator[surestep.Report]:
        start = time.perf_counter() - self.seconds

        def between(position: int) -> None:
            self.position, self.seconds = position, time.perf_counter() - start
            # A signal reaches the ranks at different times, but all must save after the same micro-batch.
            if self._path and (number := self._ranks.total(torch.tensor(max(signals, default=0)), True)):
                self._save(stepper)
                raise Stopped(
                    f"saved {self._path} after update {stepper.updates}; run the same command to go on",
                    int(number),
                )

        with _catching_signals((signal.SIGINT, signal.SIGTERM) if self._path else ()) as signals:
            for report in train(model, stepper, corpus, steps, self.position, between):
                self.reports.append(report)
                yield report
            self._save(stepper)

    def _save(self, stepper: surestep.Stepper) -> None:
        if self._path is None:
            return
        reports = [report.as_dict() for report in self.reports]  # for the loss curve
        extra = {"options": self.options, "position": self.position, "seconds": self.seconds}
        try:
            surestep.save(self._path, stepper, {**extra, "reports": reports})
        except OSError as error:
            raise CannotSave(f"--checkpoint {self._path}: {error.strerror or error}") from None


def _saved_extra(path: Path, ranks: Ranks) -> dict[str, Any]:
    """Read the demo's own data from a checkpoint. Building the stepper needs it, before `surestep.load`."""
    try:
        with about(f"--checkpoint {path}"):
            extra = (spread.outline(path, ranks)[0] if path.is_dir() else archive.read(path))["extra"]
    except OSError as error:
        raise ValueError(f"--checkpoint {path}: {error.strerror or error}; give the name of a file") from None
    if not (isinstance(extra, dict) and extra.keys() >= {"options", "position", "seconds", "reports"}):
        raise ValueError(f"--checkpoint {path}: the demo did not save this one; give another path")
    return extra


@contextmanager
def _catching_signals(numbers: tuple[signal.Signals, ...]) -> Iterator[list[int]]:
    """Collect signals in a list for the loop to check, since a handler may run in the middle of an update."""
    noted: list[int] = []
    with ExitStack() as stack:
        for number in numbers:
            stack.callback(signal.signal, number, signal.signal(number, lambda got, _: noted.append(got)))
        yield noted
