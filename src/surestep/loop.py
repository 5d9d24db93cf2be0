"""`Stepper.run`: the whole loop. It holds a window's batches, so it can replay the window."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, NamedTuple

from surestep.errors import DivergenceError, log
from surestep.insight.diagnosis import explain
from surestep.replay.held import HeldWindow
from surestep.replay.quarantine import Inquiry
from surestep.replay.uneven_batches import Turn, turns
from surestep.report import Report
from surestep.training.core import Core
from surestep.training.micro_batch import Batch, LossFunction
from surestep.training.watchers import Update


class _Postponed(NamedTuple):
    """A skip that does not count yet, since its window is going to be run again."""

    update: Update
    scaler: dict[str, Any]  # its state before the window


class Loop(Generic[Batch]):
    def __init__(
        self, core: Core, loss_fn: LossFunction[Batch], quarantine: Callable[[Batch], object] | None
    ) -> None:
        if quarantine is not None:
            if not callable(quarantine):
                raise ValueError(
                    f"quarantine: got a {type(quarantine).__name__}; give a function that takes a batch, "
                    "such as a list's append"
                )
            for adapter in core.adapters:
                adapter.refuse_edits("quarantine")
        self._core, self._loss_fn, self._quarantine = core, loss_fn, quarantine
        self._window, self._scaler, self._progress = core.window, core.scaler, core.progress
        self._held = HeldWindow(core, loss_fn)
        # Copying a batch can cost as much as moving it to a GPU. So it is done for the first window, which
        # is the likeliest to overflow, and after that only if batches turn out to be edited in place.
        self._deep, self._edits = True, False

    def run(self, batches: Iterable[Batch]) -> Iterator[Report]:
        core, window = self._core, self._window
        for batch, turn in turns(batches, core.engine.ranks, lambda: core.accumulate - window.micro_batches):
            core.status.refuse_reentry()  # here, since an error in a pass drops the window
            self._hold(batch, turn)
            self._held.run(batch, turn)
            if core.window_is_full:
                yield self._finish()
        if window.micro_batches:
            yield self._finish()

    def _hold(self, batch: Batch, turn: Turn) -> None:
        """Keep what a replay needs, or a diagnosis. Where neither can come, keep nothing."""
        replayable = self._scaler.rule is not None or self._quarantine is not None
        if not self._window.micro_batches:
            self._held.start(replayable)
        if replayable or self._progress.skips_left <= 2:
            self._held.hold(batch, turn, self._deep)

    def _finish(self) -> Report:
        if held := self._held.micro_batches:
            self._deep = self._edits = self._edits or any(each.kept.edited for each in held)
        try:
            end = self._update()
            report = end if isinstance(end, Report) else self._without_the_guilty(end)
            # Wait for a GPU while the batches are still held, or log a drop now that it has been waited for.
            if self._progress.skips_left <= 1 or report.dropped:
                self._progress.check()
        except DivergenceError as error:
            why = explain(self._core, self._loss_fn, [(m.kept, m.turn) for m in self._held.micro_batches])
            facts = str(error).partition("\n")[0]
            raise DivergenceError(f"{facts}\n{why}", error.reason, error.culprits) from None
        finally:
            self._held.start(replayable=False)
        return report

    def _update(self, replays: int = 0, dropped: int = 0) -> Report | _Postponed:
        """End the window. If it overflows, run it again at ever lower scales."""
        scaler, end = self._scaler, self._attempt(replays, dropped)
        if isinstance(end, Report) or not self._overflowed(report := end.update.report):
            return end
        before, after_one_skip = end.scaler, scaler.state()
        try:
            while isinstance(end, _Postponed) and self._overflowed(report):
                scaler.fall_below(report.loss_scale)
                log.info("a gradient overflowed: replaying the window at loss scale %g", float(scaler.scale))
                self._held.replay()
                end = self._attempt(report.replays + 1, dropped)
                report = end if isinstance(end, Report) else end.update.report
            return end if isinstance(end, Report) else end._replace(scaler=before)
        finally:
            # A scale falls at once and climbs slowly. One window that is an outlier, or that no scale cures,
            # must not leave the next thousands to underflow.
            outlier = bool(before["streak"]) and report.loss_scale < after_one_skip["scale"]
            if outlier or not report.applied:
                scaler.load(before if report.reason == "spike" else after_one_skip)

    def _attempt(self, replays: int, dropped: int) -> Report | _Postponed:
        """End the window, unless it is a skip that a lower scale or quarantine may cure."""
        postponed: list[_Postponed] = []
        searching = self._quarantine is not None and not dropped

        def wants_replay(update: Update) -> bool:
            """On a GPU, this is where the host waits."""
            report = update.report
            if dropped:
                report.dropped = dropped
            curable = self._overflowed(report) or (searching and report.reason not in (None, "empty"))
            if curable and self._held.can_replay(report.micro_batches):
                self._window.rewind()
                postponed.append(_Postponed(update._replace(gradients=[]), self._scaler.state()))
            return bool(postponed)

        return self._core.update(replays, wants_replay) or postponed[0]

    def _overflowed(self, report: Report) -> bool:
        """Whether a lower scale is left to try."""
        rule = self._scaler.rule
        return rule is not None and report.reason == "gradient" and report.loss_scale > rule.min_scale

    def _without_the_guilty(self, skip: _Postponed) -> Report:
        """Find the micro-batches that are to blame, and make the update from the others."""
        assert self._quarantine is not None
        self._scaler.load(skip.scaler)
        inquiry, report = Inquiry(self._core, self._held), skip.update.report
        for micro_batch in inquiry.guilty():
            self._quarantine(micro_batch.kept.batch())
        if not inquiry.salvageable:
            report.dropped = inquiry.dropped
            self._core.update(judged=skip.update)
            return report
        self._held.micro_batches = inquiry.rest()
        self._held.replay()
        end = self._update(report.replays, inquiry.dropped)
        assert isinstance(end, Report)
        return end
