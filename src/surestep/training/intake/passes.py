"""The backward passes of an update that keeps no gradient. They judge and apply in place of `Updater`."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from surestep.common.graphs import leaves_of
from surestep.common.transfer import Readback
from surestep.errors import listing, printable
from surestep.kernels.choice import REFERENCE, backend_for, partition, shapes
from surestep.kernels.records import Clip, Decision, SpikeLimit
from surestep.kernels.table import Table
from surestep.optim.adapters import Adapter, GradientTables
from surestep.optim.averaging import Averaging
from surestep.optim.gradients import Held
from surestep.report import Report
from surestep.training.intake.arrivals import Bucket, Take
from surestep.training.updater import Updater
from surestep.training.watchers import Update, Watchers
from surestep.update import stages
from surestep.update.stages import Measurement, Verdict

if TYPE_CHECKING:
    from surestep.training.core import Core
    from surestep.training.intake.release import Release

# How far a second pass may be from the first: this share of a parameter's norm, and that of the whole norm.
# Atomic additions in half precision stay well inside.
_OWN_SLACK, _WHOLE_SLACK = 0.05, 0.002


class Passes(Updater):
    """One micro-batch whose graph has yet to be run."""

    def __init__(
        self, release: Release, core: Core, loss: Tensor, seed: Tensor, options: dict[str, Any]
    ) -> None:
        self._release, self._core, self._loss, self._seed, self._options = release, core, loss, seed, options
        self.moved = False  # whether an optimizer has been given a bucket

    def judge(
        self,
        adapters: Sequence[Adapter],
        held: Held,
        factor: float | Tensor,
        clip: Clip,
        veto: int | Tensor,
        spike: SpikeLimit,
    ) -> Verdict:
        index = self._index = self._core.index
        self._places = {id(param): place for place, param in enumerate(index.optimized)}
        self._owners = [number for number, each in enumerate(adapters) for _ in each.parameters()]
        self._trainable = [param for param in index.optimized if param.requires_grad]
        decider = backend_for(index.home) if index.defers else REFERENCE
        self._unmeasured = Measurement([[True] * len(index.optimized)], [], factor, clip, decider)
        self._veto = veto
        measurement, expected = self._measure_first()
        # Made in the middle of a pass, the state would fragment the heap. This also refuses in good time.
        gradients = [
            each.gather(expected)._replace(held={}, columns=[], prepared=None, freed=True)
            for each in adapters
        ]
        return Verdict(gradients, measurement, stages.decide(measurement, veto, spike))

    def _measure_first(self) -> tuple[Measurement, Held]:
        """Measure what can be before the update. Also returns a tensor laid out like each gradient."""
        raise NotImplementedError

    def announce(self, update: Update, watchers: Watchers) -> None:
        """Not yet: the pass that updates may fail with nothing moved, or add to the report."""

    def apply(self, update: Update, gradients: list[GradientTables], watchers: Watchers) -> Update:
        self._averaging = gradients[0].averaging
        skipped = not update.deferred and not update.report.applied
        update = self._run_update(update, skipped)
        stages.mark_stepped(gradients, update.decision[0] != 0 if update.deferred else skipped)
        torch.clear_autocast_cache()
        watchers.tell(update)
        return update

    def explain_tear(self, message: str, error: BaseException) -> None:
        if isinstance(error, Exception):
            raise RuntimeError(message) from error

    def _run_update(self, update: Update, skipped: bool) -> Update:
        """Run the pass that updates. Even a skip does, which frees the activations behind the loss."""
        raise NotImplementedError

    def _run(self, take: Take, singly: bool = False, **options: Any) -> None:
        core, seen = self._core, set[int]()

        def take_once(bucket: Bucket, gradients: list[Tensor]) -> None:
            if twice := [self._name(param) for param in bucket.params if id(param) in seen]:
                raise RuntimeError(
                    f"release={self._release.mode!r}: the gradient of {listing(twice)} arrived twice, so it "
                    "was not whole the first time. Reentrant checkpointing does that to a parameter that is "
                    "also used outside its segment; pass use_reentrant=False"
                )
            seen.update(map(id, bucket.params))
            take(bucket, gradients)

        core.window.seed, logged = self._seed, {**core.metrics.pending}
        try:
            with self._release.arrivals.taking(self._trainable, take_once, singly):
                torch.autograd.backward(self._loss, self._seed, **self._options | options)
        finally:
            core.window.seed, core.metrics.pending = None, logged  # a compiled block logs when recomputed
            core.stats.after_pass()  # activation checkpointing runs the layers again

    def _name(self, param: Tensor) -> str:
        return self._index.name_of[param]

    def _measure(self, bucket: Bucket, gradients: list[Tensor]) -> Measurement:
        empty, tables = self._unmeasured, []
        for shape in shapes(gradients, recent=bucket.recent):
            found = shape.backend.measure(Table(shape, [shape.pick(gradients)]), empty.factor, empty.clip)
            tables.append((0, [self._places[id(param)] for param in shape.pick(bucket.params)], found))
        return empty._replace(tables=tables)

    def _update(
        self,
        bucket: Bucket,
        gradients: list[Tensor],
        decision: Tensor,
        averaging: Averaging | None,
        without: Collection[int] = (),
    ) -> None:
        """Update the bucket's parameters, but for those whose places are in `without`."""
        places = [self._places[id(param)] for param in bucket.params]
        held = {
            id(p): g for p, g, at in zip(bucket.params, gradients, places, strict=True) if at not in without
        }
        for number, rows in partition(map(self._owners.__getitem__, places)):
            adapter, named = self._core.adapters[number], [bucket.params[row] for row in rows]
            if number not in bucket.parts:
                bucket.parts[number] = adapter.part()
            part = bucket.parts[number]
            prepared = part.prepare(named, [self._index.names[places[row]] for row in rows], held)
            self.moved = True
            part.apply(prepared, decision, averaging)


class TwoPasses(Passes):
    """`release="exact"`: the first pass measures, and the second applies the decision."""

    def _measure_first(self) -> tuple[Measurement, Held]:
        tables, expected = [], {}

        def take(bucket: Bucket, gradients: list[Tensor]) -> None:
            tables.extend(self._measure(bucket, gradients).tables)
            for param, each in zip(bucket.params, gradients, strict=True):
                expected[id(param)] = torch.zeros_like(each) if each.is_sparse else param.detach()

        self._rewind_buffers = self._core.stats.snapshot()  # activation checkpointing runs the layers again
        try:
            self._run(take, retain_graph=True)
        except RuntimeError as error:
            if "donated" not in str(error):
                raise
            raise RuntimeError(
                "release='exact' runs the backward pass twice, but torch.compile has built this one to be "
                "run once; set torch._functorch.config.donated_buffer = False before the first forward pass"
            ) from error
        self._expected = set(expected)
        return self._unmeasured._replace(tables=tables), expected

    def _run_update(self, update: Update, skipped: bool) -> Update:
        compare = self._comparison(update)

        def take(bucket: Bucket, gradients: list[Tensor]) -> None:
            if new := [self._name(param) for param in bucket.params if id(param) not in self._expected]:
                raise RuntimeError(f"it gave {listing(new)} a gradient, and the first did not")
            self._expected.difference_update(map(id, bucket.params))
            if compare:
                compare(bucket, gradients)
            if not skipped:
                self._update(bucket, gradients, update.decision, self._averaging)

        try:
            with self._counted_once():
                self._run(take)
            if lost := [self._name(param) for param in self._trainable if id(param) in self._expected]:
                raise RuntimeError(f"it gave {listing(lost)} no gradient, and the first did")
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            why = printable(str(error).partition("\n")[0])
            raise RuntimeError(
                f"release='exact': the second backward pass failed ({why}). It needs a graph that can be run "
                "twice, and that reads no weight through detach() or .data; otherwise leave release out"
            ) from error
        self._release.passes_agree |= compare is not None
        return update

    @contextmanager
    def _counted_once(self) -> Iterator[None]:
        """Start the second pass from the buffers that the first found, and keep it out of others' `.grad`."""
        others = [(leaf, leaf.grad) for leaf in leaves_of(self._loss) if id(leaf) not in self._places]
        self._rewind_buffers()
        try:
            for leaf, _ in others:
                leaf.grad = None
            yield
        finally:
            for leaf, gradient in others:
                leaf.grad = gradient

    def _comparison(self, update: Update) -> Take | None:
        """Until an update has been applied: a check that the passes agree. It waits for a GPU.

        A backward function that writes to what it saved, as fused losses do, would be wrong in silence.
        """
        if self._release.passes_agree or not update.report.applied:
            return None
        first = _norms(update.measurement)
        slack = _OWN_SLACK * first + _WHOLE_SLACK * np.linalg.norm(first)

        def compare(bucket: Bucket, gradients: list[Tensor]) -> None:
            near = abs(_norms(self._measure(bucket, gradients)) - first) <= slack
            if far := [self._name(param) for param in bucket.params if not near[self._places[id(param)]]]:
                raise RuntimeError(f"it gave {listing(far)} another gradient than the first")

        return compare


def _norms(measurement: Measurement) -> NDArray[np.float64]:
    order = measurement.clip.norm_type
    powers = np.array(Readback(measurement.by_parameter()[:, 0]).wait())
    return powers if order == math.inf else powers ** (1 / order)


class OnePass(Passes):
    """`release="fast"`: only the loss is judged beforehand, and each gradient when it arrives."""

    def _measure_first(self) -> tuple[Measurement, Held]:
        return self._unmeasured, {id(param): param.detach() for param in self._trainable}

    def _run_update(self, update: Update, skipped: bool) -> Update:
        tables = []

        def take(bucket: Bucket, gradients: list[Tensor]) -> None:
            own = self._measure(bucket, gradients)
            tables.extend(own.tables)
            decision = stages.decide(own, self._veto)
            if update.deferred:  # an average must move even if its weight is left alone, so it comes later
                self._update(bucket, gradients, decision, None)
            elif not skipped:
                bad = own.culprits(Decision.read(decision))
                self._update(bucket, gradients, update.decision, self._averaging, without=bad)

        try:
            self._run(take, singly=update.deferred)  # a launch obeys one decision, which the host cannot read
        except RuntimeError as error:
            if not (self.moved and "modified by an inplace operation" in str(error)):
                raise
            raise RuntimeError(
                "release='fast': the backward pass needed a tensor that was modified by an inplace "
                "operation, most likely a weight that was already updated. Read none through detach(), and "
                "give checkpointing use_reentrant=False"
            ) from error
        measurement = self._unmeasured._replace(tables=tables)
        found = Readback(stages.decide(measurement, self._veto))
        report = Report(_completed(update.report, found, measurement, self._index.names))
        return update._replace(report=report, measurement=measurement)


def _completed(
    report: Report, found: Readback, measurement: Measurement, names: Sequence[str]
) -> Callable[[], dict[str, Any]]:
    def read() -> dict[str, Any]:
        decision = Decision(*found.wait())
        culprits = [names[at] for at in measurement.culprits(decision)]
        return report.__getstate__() | {"grad_norm": decision.norm, "culprits": culprits}

    return read
