"""Turns what a recorder has seen into the lines of its file, and the calls of its sinks."""

from __future__ import annotations

import math
import statistics
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from surestep.common.transfer import Readback
from surestep.recording.logfile import Appender
from surestep.recording.sampling import Sample
from surestep.recording.sinks import Sinks
from surestep.report import Report, strict
from surestep.training.watchers import Update
from surestep.update.stages import Measurement

# A gradient norm of JUMP times the median of the RECENT ones is stored with its LARGEST parts. That is well
# below what the page calls a spike, since the page takes its median over other updates.
JUMP, RECENT, LARGEST = 3, 50, 3


class Writer:
    """Holds entries back until `write`, by which time a GPU should have finished their numbers."""

    def __init__(self, file: Appender | None, sinks: Sinks, fp16: bool) -> None:
        self._file, self._sinks, self._fp16 = file, sinks, fp16
        self._waiting: deque[Callable[[], None]] = deque()
        self._names: list[str] | None = None  # as the file has them
        self._norms: deque[float] = deque(maxlen=RECENT)

    def add_update(self, update: Update, sample: Sample | None) -> None:
        """Only parts of `update` are kept, so that its gradients can be freed."""
        parts = update.report, update.measurement, update.parameters.names
        self._waiting.append(partial(self._write_update, *parts, sample))

    def add_values(self, values: Mapping[str, float | Tensor], updates: Callable[[], int]) -> None:
        copies = {name: Readback(v.view(1)) if isinstance(v, Tensor) else v for name, v in values.items()}
        self._waiting.append(partial(self._write_values, copies, updates))

    def write(self) -> None:
        while self._waiting:
            self._waiting.popleft()()

    def close(self) -> None:
        try:
            self.write()
            self._sinks.flush()
        finally:
            if self._file:
                self._file.close()

    def _write_update(
        self, report: Report, measurement: Measurement, names: Sequence[str], sample: Sample | None
    ) -> None:
        clip = measurement.clip.norm
        line = {"kind": "update", **report.as_dict(), "clip_norm": clip if clip < math.inf else None}
        if self._file and report.applied and not report.culprits and self._is_jump(report.grad_norm):
            norms = measurement.relative_norms() * report.grad_norm
            largest = [at for at in np.argsort(-norms, kind="stable")[:LARGEST] if norms[at] > 0]
            line["largest"] = {names[at]: strict(float(f"{norms[at]:.4g}")) for at in largest}
        lines = [line]
        if self._file and sample and report.applied:
            if sample.names != self._names:
                self._names = sample.names
                lines.append({"kind": "parameters", "names": sample.names, "fp16": self._fp16})
            lines.append({"kind": "sample", "updates": report.updates, **sample.read()})
        self._append(lines)
        if self._sinks and report.applied:
            lr = max(filter(math.isfinite, report.lr), default=math.nan)
            values = {"loss": report.loss, "grad_norm": report.grad_norm, "lr": lr, **report.metrics}
            self._sinks.send(values, report.updates)

    def _write_values(self, copies: Mapping[str, float | Readback], updates: Callable[[], int]) -> None:
        values = {name: float(v.wait()[0]) if isinstance(v, Readback) else v for name, v in copies.items()}
        self._append([{"kind": "values", "updates": updates(), "values": strict(values)}])
        self._sinks.send(values, updates())

    def _append(self, lines: list[dict[str, Any]]) -> None:
        if self._file and not self._file.write(lines):
            self._names = None

    def _is_jump(self, norm: float) -> bool:
        jump = bool(self._norms) and norm > JUMP * statistics.median(self._norms)
        if norm > 0:
            self._norms.append(norm)
        return jump
