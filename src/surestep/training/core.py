"""The core of a stepper: its parts, and the order in which a backward pass and an update use them."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from operator import attrgetter
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from surestep.common.contexts import Context, together
from surestep.common.fabric import backward_allowed
from surestep.common.quantized import quantized
from surestep.common.scalars import on_device
from surestep.common.signals import uninterrupted
from surestep.common.torch_private import eager
from surestep.common.transfer import refuse_capture
from surestep.kernels.records import NO_LIMIT, Clip, Decision, Reason
from surestep.loss_scale import LossScale, Scaler
from surestep.optim.adapters import Adapter
from surestep.optim.precision import cast_with, precision_named
from surestep.report import Report
from surestep.training.average import NoAverage, WeightAverage
from surestep.training.ema import EMA
from surestep.training.engines import engine_for
from surestep.training.hooks import GradientHooks
from surestep.training.intake import Intake
from surestep.training.metrics import Metrics
from surestep.training.micro_batch import check_loss, checked_weight
from surestep.training.parameter_index import ParameterIndex
from surestep.training.penalty import scaled_grad
from surestep.training.pending_masters import PendingMasters
from surestep.training.progress import Progress
from surestep.training.running_stats import RunningStats
from surestep.training.schedule import Schedule
from surestep.training.spikes import NoSpikes, SpikeGuard, Spikes
from surestep.training.status import Status, diagnosed
from surestep.training.watchers import Update, Watchers
from surestep.training.window import Totals

Result = TypeVar("Result")


class Core:
    """`Stepper` is the public face of this. The loop, checkpoints and the diagnosis work on it directly."""

    stepping = False  # a backward pass that fills the window is followed at once by the update

    def __init__(
        self,
        model: nn.Module,
        adapters: list[Adapter],
        *,
        precision: str | None,
        keep_fp32: Sequence[str],
        accumulate: int,
        mean: bool,
        clip: Clip,
        scheduler: Any,
        loss_scale: LossScale,
        max_skips: int,
        ema: EMA | None,
        spikes: SpikeGuard | None,
        intake: Intake,
        replicas: Any,
    ) -> None:
        self.model, self.accumulate, self.mean, self.clip = model, accumulate, mean, clip
        self.engine = engine_for(model, adapters, replicas)
        self.precision = precision_named(precision)
        self.spikes = Spikes(spikes, mean, self.engine.replicas.size) if spikes else NoSpikes()
        schedule = Schedule(scheduler, [each.optimizer for each in adapters], model)
        self.progress = Progress(schedule, max_skips, self.spikes)
        self.index = ParameterIndex(model, adapters)
        self.engine.admit(self.index)
        self.engine.check_replicas(self.index)
        self.scaler = Scaler(loss_scale, self.uses_fp16)
        for adapter in filter(attrgetter("per_sample"), adapters):
            adapter.check_unedited(self.scaler.scale * accumulate, clip)
            if spikes:
                adapter.refuse_edits("spikes")
        self.average = WeightAverage(ema, model, adapters, self.progress) if ema else NoAverage()
        self.adapters, self.hooks, self.intake = adapters, GradientHooks(), intake
        intake.check(self)
        # Last, so that a refused argument leaves the model as it was.
        self.adapters = cast_with(model, adapters, precision, keep_fp32)
        self.engine.align(self.index, self.adapters)

        self.window = self.engine.window()
        self.stats = RunningStats()
        self.metrics = Metrics(self.engine.ranks)
        self.watchers = Watchers()
        self.pending_masters = PendingMasters()
        self.status = Status()
        self._indexed = False  # by `forward`, so that the backward pass need not look again
        self._rebuild_index()
        intake.attach(self)
        weakref.finalize(self, self.window.warn_if_open)

    @property
    def uses_fp16(self) -> bool:
        return self.engine.uses_fp16 or self.precision.uses_fp16(self.index.everything)

    @property
    def window_is_full(self) -> bool:
        return self.window.micro_batches >= self.accumulate

    # A micro-batch

    @contextmanager
    def forward(self, last: bool = False) -> Iterator[None]:
        if not self._before_forward():
            yield
            return
        dtype = self.precision.autocast
        casts = [torch.autocast(kind, dtype) for kind in self.index.device_types] if dtype else []
        if not torch.is_grad_enabled() or self.status.holds_average:
            with together(casts):
                yield
            return
        outer, self.metrics.in_forward, finished = self.metrics.in_forward, True, False
        try:
            last = last or self.window.micro_batches + 1 >= self.accumulate
            with together([*self.engine.forward(last), *casts]):
                yield
            finished = True
        finally:
            self.metrics.in_forward = outer
            self._after_forward(finished)

    @eager
    def _before_forward(self) -> bool:
        """Returns False in a diagnosis, which sets up its own forward pass."""
        if diagnosed.get() is self.status:
            return False
        if self.status.holds_average:
            return True
        self.pending_masters.finish()
        if not self.window.micro_batches:
            self.reindex()
        if torch.is_grad_enabled():
            self.stats.before_forward()
            self._indexed = True
        return True

    @eager
    def _after_forward(self, finished: bool) -> None:
        self.stats.after_pass()
        if not (finished or self.window.micro_batches):
            self.stats.undo()

    def log(self, values: dict[str, Any]) -> None:
        self.metrics.log(values, muted=self.status.mutes_metrics)

    @eager
    def backward(self, loss: Tensor, weight: float | Tensor, options: dict[str, Any]) -> None:
        self.status.refuse_reentry()
        check_loss(loss)
        if unknown := options.keys() - {"inputs", "retain_graph", "create_graph"}:
            raise ValueError(f"{min(unknown)}=: not an option of backward; it takes inputs and retain_graph")
        if not (self.window.micro_batches or self._indexed):
            self.reindex()
        self._indexed = False
        self.intake.admit(self, options)
        self._or_drop_window(self._add, loss, checked_weight(weight, self.index), options)

    def _add(self, loss: Tensor, weight: float | Tensor, options: dict[str, Any]) -> None:
        logged = {**self.metrics.pending}
        self.stats.before_backward()
        self.stats.others.may_overflow |= isinstance(weight, Tensor) or not weight
        if self.window.micro_batches:
            self.window.verify(self.index)
        else:
            self.window.open(self.index, self.accumulate)
        try:
            self.intake.add(self, loss, weight, options)
        finally:
            self.stats.after_pass()  # activation checkpointing runs the layers again
        if self.index.graphable and not (self.stepping and self.window_is_full):
            self.window.own_gradients()
        self.metrics.count(logged, weight, self.index)

    @eager
    def grad(
        self, outputs: Tensor | Sequence[Tensor], inputs: Any, options: dict[str, Any]
    ) -> tuple[Any, ...]:
        scale = on_device(self.scaler.scale, self.index.home)
        outer, self.window.seed = self.window.seed, scale
        try:
            with self.without_autocast():
                gradients, overflow = scaled_grad(outputs, inputs, scale, options)
        finally:
            self.window.seed = outer
        self.window.note_overflow(overflow)
        return gradients

    # The end of a window

    @eager
    def update(
        self, replays: int = 0, replay: Callable[[Update], bool] | None = None, judged: Update | None = None
    ) -> Report | None:
        """End the window. A skip that the caller wants to `replay` counts for nothing, and has no report.

        It counts after all if the caller gives it back as `judged`, when no window is open.
        """
        report: Report | None = uninterrupted(self._update, replays, replay, judged)
        return report

    def _update(
        self, replays: int, replay: Callable[[Update], bool] | None, judged: Update | None
    ) -> Report | None:
        def end_window() -> Update | None:
            self.progress.check()
            self._catch_up()
            self.pending_masters.finish()
            if judged:
                update = judged._replace(gradients=[adapter.gather({}) for adapter in self.adapters])
            else:
                update = self.judge(replays)
            if replay and replay(update):
                self._close(update)
                return None
            return self.commit(update)

        if (update := self._or_drop_window(end_window)) is None:
            return None
        self.progress.record(update.report, update.deferred)
        return update.report

    def judge(self, replays: int) -> Update:
        """Close the window, measure its gradients, and decide whether to apply them. No weight moves."""
        self.window.verify(self.index)
        hooked = bool(self.hooks)
        if self.window.passes > 1 or hooked:
            for adapter in self.adapters:
                adapter.refuse_edits("accumulation or a gradient hook")
        self.intake.before_close(self)
        scale, judge, sums = self.scaler.scale, self.window.updater.judge, self.window.sums
        totals = self.window.close(scale, self.mean, self.metrics.outgoing(self.index))
        metrics = self.metrics.means(totals.extra, self.index)
        limit = self.spikes.limit(totals, self.accumulate)
        verdict = judge(self.adapters, sums.held, totals.factor, self.clip, totals.veto, limit)
        if hooked and not (first := Decision.read(verdict.decision)).reason:
            self.spikes.before_hooks(first.norm)
            self.hooks.run(self.index, sums, float(totals.factor))
            verdict = judge(self.adapters, sums.held, 1.0, self.clip, totals.veto, NO_LIMIT)
        report = self.progress.report(totals, verdict, scale, self.index.names, replays, metrics)
        return Update(report, self.index, *verdict, scale, totals.weight)

    @eager
    def reason_to_skip(self, totals: Totals, micro_batches: int) -> Reason:
        """Judge a window that was closed for its mean, of so many. This runs no hook, and waits."""
        held, limit = self.window.sums.held, self.spikes.limit_for(micro_batches, self.accumulate)
        verdict = self._or_drop_window(
            self.window.updater.judge, self.adapters, held, totals.factor, self.clip, totals.veto, limit
        )
        return Reason(int(Decision.read(verdict.decision).reason))

    def commit(self, update: Update) -> Update:
        """Apply the update, or skip it, as was decided. Returns it with its final report."""
        updater = self.window.updater
        updater.announce(update, self.watchers)
        gradients, self.index.updated = self.average.join(update, self.stats), True
        try:
            update = updater.apply(update, gradients, self.watchers)
            self._close(update)
            self.average.finish(update.decision)
        except BaseException as error:
            if updater.moved:
                updater.explain_tear(self.status.tear(f"update {self.progress.updates + 1}", error), error)
            else:
                self.average.cancel()
            raise
        self.status.torn = None
        return update

    def _close(self, update: Update) -> None:
        skipped = bool(
            self.progress.skips + self.spikes.streak if update.deferred else not update.report.applied
        )
        self.scaler.follow(update.decision)
        self.stats.close(update.decision, suspect=skipped)
        self.metrics.close()
        self.window.decided(update.decision)
        self.window.clear()

    def discard(self) -> None:
        """Forward passes that no backward pass followed are no window: they may be a recalibration."""
        self.status.refuse_reentry()
        self.drop_window(undo_buffers=bool(self.window.micro_batches))

    def drop_window(self, undo_buffers: bool = True) -> None:
        def drop() -> None:
            self._indexed = False
            self.window.clear()
            self.metrics.discard()
            self.stats.undo() if undo_buffers else self.stats.keep(applied=False)

        uninterrupted(drop)

    # Between passes

    def rest(self) -> None:
        """Bring every part up to date, for code that is about to read or replace them from outside."""
        self.status.refuse_reentry()
        self.progress.settle()
        self._catch_up()

    def _catch_up(self) -> None:
        self.engine.rest()
        self.reindex()
        self.pending_masters.apply()

    def verify_window(self, average: bool = False) -> None:
        """Check an open window before it is saved. With `average`, make it the same on every rank."""

        def verify() -> None:
            self.window.verify(self.index)
            if average:
                self.window.average()
            self.window.remember()

        if self.window.micro_batches:
            self._or_drop_window(verify)

    def reindex(self) -> None:
        """Catch up with a model that has moved, or gained or lost parameters."""
        if self.engine.at_rest() and not self.index.is_current(self.adapters):
            self._rebuild_index()

    @torch.inference_mode(False)  # an evaluation may come first, and what is made here is written later
    def _rebuild_index(self) -> None:
        index = ParameterIndex(self.model, self.adapters, self.index)
        unscaled = self.scaler.automatic and not self.scaler.rule
        fp16 = {param for param in index.everything if param.dtype == torch.float16}
        if unscaled and fp16 and not fp16 <= quantized(self.model):
            raise RuntimeError(
                "the model became fp16 after its stepper chose not to scale the loss; cast it first"
            )
        self.engine.admit(index)
        self.index = index
        self.adapters = [adapter.with_masters({}) for adapter in self.adapters]
        self.scaler.move(index.home if index.defers else None)
        self.stats.watch(self.model)

    # Around the passes

    def _or_drop_window(self, work: Callable[..., Result], *arguments: Any) -> Result:
        """Call `work`, which is a backward pass or an update. If it fails, the window is dropped."""
        self.status.refuse_reentry()
        refuse_capture()
        try:
            self.status.busy = True
            with self.without_autocast():
                return work(*arguments)
        except BaseException:
            self.status.busy = False
            self.drop_window()
            self.engine.recover()
            raise
        finally:
            self.status.busy = False

    @contextmanager
    def in_diagnosis(self, scale: float) -> Iterator[None]:
        """A loss function may call `forward` and `grad`, at this loss scale, and they leave no trace."""
        before = self.scaler.scale, self.window.overflow, self.window.seed
        self.scaler.set_scale(scale)
        token = diagnosed.set(self.status)
        try:
            yield
        finally:
            diagnosed.reset(token)
            self.scaler.scale, self.window.overflow, self.window.seed = before

    def without_autocast(self) -> Context:
        """An enclosing region would change the dtypes of a backward pass, or of Muon's products."""
        contexts = backward_allowed()  # every backward pass of ours runs in here
        for kind in filter(torch.is_autocast_enabled, self.index.autocast_types):
            contexts.append(torch.autocast(kind, enabled=False))
        return together(contexts)
