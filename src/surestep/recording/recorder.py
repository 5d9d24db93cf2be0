"""The recorder, which writes a stepper's reports to a file."""

from __future__ import annotations

import math
import os
import weakref
from pathlib import Path
from typing import TYPE_CHECKING, Any

from surestep.errors import count
from surestep.parallel.shards import any_sharded
from surestep.recording.logfile import Appender
from surestep.recording.sampling import Sample
from surestep.report import Report
from surestep.stepper import Stepper, core_of
from surestep.training.watchers import Update

if TYPE_CHECKING:
    from typing_extensions import Self

_latest: weakref.WeakValueDictionary[Path, Recorder] = weakref.WeakValueDictionary()  # of each file


class Recorder:
    """Appends each of a stepper's reports to a JSON Lines file, for `surestep report`.

    It works until it is closed or another takes its file, and need not be kept. Build it on every rank.

    Args:
        stepper: The stepper to record.
        path: A new file, or a recording to go on with. Any other file is refused, and left as it is.
        every: Each parameter is sampled at the first update, and at each multiple of this.
    """

    def __init__(self, stepper: Stepper, path: str | os.PathLike[str], every: int = 50) -> None:
        core = core_of(stepper)
        if not isinstance(path, str | os.PathLike):
            raise ValueError(f"path={path!r}: must be the name of a file")
        self._every = count("every", every)
        if earlier := _latest.get(place := Path(path).resolve()):  # as when a notebook's cell is run again
            earlier.close()
        # Only parts of it, so that the stepper can still be dropped.
        self._progress, self._mean = core.progress, core.mean
        fp16 = core.uses_fp16 or core.scaler.rule is not None  # the user may autocast by themselves
        self._writer = _Writer(Appender(Path(path)), fp16) if core.engine.ranks.rank == 0 else None
        self._finish = weakref.finalize(self, self._writer.close if self._writer else lambda: None)
        self._handle = core.watchers.register(self._watch)
        _latest[place] = self

    def close(self) -> None:
        """Write what is still on its way from a GPU, and stop. The end of the process does this too."""
        self._handle.remove()
        self._finish()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _watch(self, update: Update) -> None:
        number, sample = self._progress.updates + 1, None  # a skip leaves its sample to the next attempt
        if (number == 1 or number % self._every == 0) and (
            self._writer or any_sharded(update.parameters.optimized)
        ):
            gain = update.loss_scale if self._mean else update.loss_scale / update.weight
            sample = Sample(update, gain)
        if self._writer:
            self._writer.note(update.report, update.measurement.clip.norm, sample)
            if not update.deferred:
                self._writer.write()


class _Writer:
    """Holds one update back, which a device has finished by the time that the next is noted."""

    def __init__(self, file: Appender, fp16: bool) -> None:
        self._file, self._fp16 = file, fp16
        self._noted: tuple[Report, float, Sample | None] | None = None
        self._names: list[str] | None = None  # as the file has them

    def note(self, report: Report, clip_norm: float, sample: Sample | None) -> None:
        self.write()
        self._noted = report, clip_norm, sample

    def write(self) -> None:
        if self._noted is None:
            return
        (report, clip_norm, sample), self._noted, names = self._noted, None, self._names
        clip = clip_norm if clip_norm < math.inf else None
        lines: list[dict[str, Any]] = [{"kind": "update", **report.as_dict(), "clip_norm": clip}]
        if sample and report.applied:
            if (names := sample.names) != self._names:
                lines.append({"kind": "parameters", "names": names, "fp16": self._fp16})
            lines.append({"kind": "sample", "updates": report.updates, **sample.read()})
        self._names = names if self._file.write(lines) else None

    def close(self) -> None:
        try:
            self.write()
        finally:
            self._file.close()
