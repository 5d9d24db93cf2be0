"""The recorder, which writes a stepper's reports to a file and to sinks such as TensorBoard."""

from __future__ import annotations

import os
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from torch import Tensor

from surestep.common.scalars import divide
from surestep.errors import count
from surestep.parallel.shards import any_sharded
from surestep.recording.logfile import Appender
from surestep.recording.sampling import Sample
from surestep.recording.sinks import Sink, Sinks
from surestep.recording.writer import Writer
from surestep.stepper import Stepper, core_of
from surestep.training.metrics import checked_values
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
            With sinks, it may be None.
        every: Each parameter is sampled at the first update, and at each multiple of this.
        sinks: TensorBoard writers, or functions that are called as `fn(values, step=updates)`. On rank 0,
            they get the numbers of each applied update, and those of `log`.
    """

    def __init__(
        self,
        stepper: Stepper,
        path: str | os.PathLike[str] | None,
        every: int = 50,
        *,
        sinks: Sequence[Sink] = (),
    ) -> None:
        core = core_of(stepper)
        first = core.engine.ranks.rank == 0
        outlets = Sinks(sinks if first else ())  # the other ranks may have None in a writer's place
        if not (isinstance(path, str | os.PathLike) or (path is None and (outlets or not first))):
            raise ValueError(f"path={path!r}: must be the name of a file, or None if there are sinks")
        self._every = count("every", every)
        place = None if path is None else Path(path).resolve()
        if place and (earlier := _latest.get(place)):  # as when a notebook's cell is run again
            earlier.close()
        # Only parts of it, so that the stepper can still be dropped.
        self._progress, self._mean, self._deferred = core.progress, core.mean, core.index.defers
        fp16 = core.uses_fp16 or core.scaler.rule is not None  # the user may autocast by themselves
        file = Appender(Path(path)) if first and path is not None else None
        self._writer, self._has_file = Writer(file, outlets, fp16) if first else None, file is not None
        self._finish = weakref.finalize(self, self._writer.close if self._writer else lambda: None)
        self._handle = core.watchers.register(self._watch)
        if place:
            _latest[place] = self

    def log(self, /, **values: float | Tensor) -> None:
        """Record numbers or 0-dim tensors at the current update, such as a validation loss.

        Only rank 0's are recorded, and the other ranks need not call this.
        """
        checked = checked_values(values)
        if not self._finish.alive:
            raise RuntimeError("the recorder is closed; call log inside its with block, or before close()")
        if self._writer and checked:
            self._writer.add_values(checked, self._progress.updates_later())
            if not self._deferred:
                self._writer.write()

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
            self._has_file or any_sharded(update.parameters.optimized)
        ):
            gain = update.loss_scale if self._mean else divide(update.loss_scale, update.weight)
            sample = Sample(update, gain)
        self._deferred = update.deferred
        if self._writer:
            self._writer.write()  # a GPU has finished the last update by now
            self._writer.add_update(update, sample)
            if not update.deferred:
                self._writer.write()
