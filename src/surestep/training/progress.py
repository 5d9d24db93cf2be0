"""Counts the updates and the skips, advances the schedule, and stops a run that only skips."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from surestep.common.scalars import Number
from surestep.common.transfer import Readback
from surestep.errors import DivergenceError, count, log
from surestep.kernels.records import Decision, Reason
from surestep.report import Report, cause
from surestep.training.schedule import Schedule
from surestep.training.spikes import NoSpikes
from surestep.training.window import Totals
from surestep.update.guard import findings
from surestep.update.stages import Verdict

_ADVICE = {
    "loss": "Look for bad data, a forward pass that overflows, or too high a rate",
    "gradient": "Look for an infinite slope, such as sqrt's at 0, or a loss scale that is held too high",
}


class Progress:
    """Where the device decides, an update is settled only when the next one starts, or on being asked."""

    trainer_advances = False  # a trainer calls `advance_schedule` itself, at its own moment
    _unscheduled: Report | None = None  # the update that the schedule has yet to follow

    def __init__(self, schedule: Schedule, max_skips: int, spikes: NoSpikes) -> None:
        self.schedule, self.spikes = schedule, spikes
        self.max_skips = count("max_skips", max_skips)
        self.updates = 0
        self.skips = 0  # in a row, and not finite: an empty window or a spike is no divergence
        self._pending: tuple[Report, Callable[[], None] | None] | None = None  # and the schedule's undo
        self._diverged: Report | None = None

    def report(
        self,
        totals: Totals,
        verdict: Verdict,
        scale: Number,
        names: Sequence[str],
        replays: int,
        metrics: Callable[[], dict[str, float]],
    ) -> Report:
        """The report of the next update, which is read from the device when it is first needed."""
        rates = [math.nan if rate is None else rate for rate in self.schedule.rates()]
        copy, updates = Readback(verdict.decision, totals.loss, totals.weight, scale, *rates), self.updates
        measurement = verdict.measurement  # the report must not keep the gradients alive

        def read() -> dict[str, Any]:
            numbers, fields = copy.wait(), len(Decision._fields)
            decision, (loss, weight, scale, *lr) = Decision(*numbers[:fields]), numbers[fields:]
            return findings(decision, measurement, lambda: names) | {
                "updates": updates + (not decision.reason),
                "reason": Reason(int(decision.reason)).name.lower() if decision.reason else None,
                "loss": loss,
                "weight": weight,
                "micro_batches": totals.micro_batches,
                "loss_scale": scale,
                "lr": lr,
                "replays": replays,
                "metrics": metrics(),
            }

        return Report(read)

    def record(self, report: Report, deferred: bool) -> None:
        if deferred:
            self._pending = report, None  # it counts even if a scheduler raises
        else:
            self._count(report)
        self._unscheduled = report
        if not self.trainer_advances:
            self.advance_schedule()
        if not deferred:
            self.check()

    def advance_schedule(self) -> None:
        """Advance, unless the update that was made since the last call is a skip."""
        report, self._unscheduled = self._unscheduled, None
        if report is not None and self._pending is not None:
            self._pending = report, self.schedule.advance_undoably(self.updates + 1)
        elif report is None or report.applied:
            self.settle()
            self.schedule.advance(self.updates)

    def settle(self) -> None:
        if self._pending is not None:
            (report, take_back), self._pending = self._pending, None
            self._count(report)
            if take_back and not report.applied:
                take_back()

    def check(self) -> None:
        """Settle, and raise if the last update was one skip too many."""
        self.settle()
        report, self._diverged = self._diverged, None
        if report is not None and report.reason is None:
            raise DivergenceError(
                f"{self.skips} updates in a row were skipped or left parameters alone, the last because "
                f"{cause('gradient', report.culprits)}. The others have had {self.updates} updates.\n"
                f"{_ADVICE['gradient']}; surestep.diagnose finds the layer.",
                "gradient",
                report.culprits,
            )
        if report is not None and report.reason is not None:
            raise DivergenceError(
                f"{self.skips} updates in a row were skipped, the last because "
                f"{cause(report.reason, report.culprits)}, at loss scale {report.loss_scale:g}. The weights "
                f"are still those of update {self.updates}.\n"
                f"{_ADVICE[report.reason]}; surestep.diagnose finds the layer.",
                report.reason,
                report.culprits,
            )

    def updates_later(self) -> Callable[[], int]:
        """A function that returns the applied updates as of now. Only calling it waits for a device."""
        report, updates = self._pending[0] if self._pending else None, self.updates
        return lambda: updates if report is None else report.updates

    @property
    def skips_left(self) -> int:
        """Until the run is stopped. It does not wait, so an update that is pending may yet take one."""
        return self.max_skips - self.skips

    def state(self) -> dict[str, int]:
        self.settle()
        return {"updates": self.updates, "skips": self.skips}

    def load(self, saved: dict[str, Any]) -> None:
        self.updates, self.skips = saved["updates"], saved["skips"]
        self._pending = self._diverged = self._unscheduled = None

    def _count(self, report: Report) -> None:
        self.updates = report.updates
        self.spikes.count(report)
        whole = report.applied and not report.culprits  # under release="fast" it may have both
        if report.dropped or not whole:
            log.warning("%s", report)
        if whole:
            self.skips = 0
        elif report.applied or report.reason in _ADVICE:
            self.skips += 1
            self._diverged = report if self.skips >= self.max_skips else None
