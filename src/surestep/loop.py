"""`Stepper.run`: the whole loop. It holds a window's batches, so it can replay the window."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Generic

import torch

from surestep.common import rng
from surestep.errors import DivergenceError, log, log_once
from surestep.insight.diagnosis import explain
from surestep.replay.rewind import Buffers, Kept, random_state_kept
from surestep.replay.uneven_batches import Turn, turns
from surestep.report import Report
from surestep.training.core import Core
from surestep.training.micro_batch import Batch, LossFunction, loss_and_weight


class Loop(Generic[Batch]):
    def __init__(self, core: Core, loss_fn: LossFunction[Batch]) -> None:
        self._core, self._loss_fn = core, loss_fn
        self._window, self._scaler = core.window, core.scaler
        self._progress, self._ranks = core.progress, core.engine.ranks
        self._held: list[tuple[Kept[Batch], Turn]] = []
        self._logged: dict[Kept[Batch], dict[str, float | torch.Tensor]] = {}  # by others than `loss_fn`
        self._buffers: Buffers | None = None
        # Copying a batch can cost as much as moving it to a GPU. So it is done for the first window, which
        # is the likeliest to overflow, and after that only if batches turn out to be edited in place.
        self._deep, self._edits = True, False

    def run(self, batches: Iterable[Batch]) -> Iterator[Report]:
        core, window = self._core, self._window
        for batch, turn in turns(batches, self._ranks, lambda: core.accumulate - window.micro_batches):
            core.refuse_reentry()  # here, since an error in a pass drops the window
            self._hold(batch, turn)
            self._micro_batch(batch, turn)
            if core.window_is_full:
                yield self._finish()
        if window.micro_batches:
            yield self._finish()

    def _hold(self, batch: Batch, turn: Turn) -> None:
        """Keep what a replay needs, or a diagnosis. Where neither can come, keep nothing."""
        if not self._window.micro_batches:
            self._held, self._logged = [], {}
            self._buffers = Buffers(self._core.model) if self._scaler.rule else None
        if self._scaler.rule or self._progress.skips_left <= 2:
            self._held.append((kept := Kept(batch, self._deep), turn))
            self._logged[kept] = {**self._core.metrics.pending}

    def _micro_batch(self, batch: Batch, turn: Turn) -> None:
        try:
            with self._core.forward(turn.last):
                result = self._loss_fn(batch)
        except BaseException:
            self._core.drop_window()
            raise
        loss, weight = loss_and_weight(result)
        self._core.backward(loss, 0.0 if turn.filler else weight, {})

    def _finish(self) -> Report:
        if self._held:
            self._deep = self._edits = self._edits or any(kept.edited for kept, _ in self._held)
        try:
            report = self._update()
            if self._progress.skips_left <= 1:  # wait for a GPU, while the batches are still held
                self._progress.check()
        except DivergenceError as error:
            facts, why = str(error).partition("\n")[0], explain(self._core, self._loss_fn, self._held)
            raise DivergenceError(f"{facts}\n{why}", error.reason, error.culprits) from None
        finally:
            self._held, self._logged, self._buffers = [], {}, None
        return report

    def _update(self) -> Report:
        """End the window. If it overflows, run it again at ever lower scales."""
        core, scaler = self._core, self._scaler
        scale, streak, replays = scaler.scale, scaler.streak, 0
        if report := core.update(replays, self._wants_replay):
            return report
        after_one_skip = scaler.state()
        try:
            while report is None:
                scaler.fall_below(float(scale))
                scale, replays = scaler.scale, replays + 1
                log.info("a gradient overflowed: replaying the window at loss scale %g", float(scale))
                self._replay()
                report = core.update(replays, self._wants_replay)
            return report
        finally:
            # A scale falls at once and climbs slowly. One window that is an outlier, or that no scale cures,
            # must not leave the next thousands to underflow.
            outlier = bool(streak) and float(scale) < after_one_skip["scale"]
            if outlier or not (report and report.applied):
                scaler.load(after_one_skip)

    def _replay(self) -> None:
        assert self._buffers is not None
        self._buffers.restore()
        with random_state_kept():  # fetching the batches may have drawn numbers too
            for kept, turn in self._held:
                rng.load(kept.random)
                self._core.metrics.pending = {**self._logged[kept]}
                self._micro_batch(kept.batch(), turn)

    def _wants_replay(self, report: Report) -> bool:
        """On a GPU, this is where the host waits."""
        if self._scaler.rule is None or report.reason != "gradient":
            return False
        if report.loss_scale <= self._scaler.rule.min_scale or len(self._held) != report.micro_batches:
            return False
        spoilt = torch.tensor(sum(not kept.intact for kept, _ in self._held), device="cpu")
        if self._ranks.total(spoilt):
            log_once(
                "a window that overflowed is skipped and not replayed, since a batch of it was changed in "
                "place, or is part of an autograd graph; build such tensors inside loss_fn"
            )
            return False
        self._window.rewind()
        return True
