"""The three stages of an update: measure, decide, apply. Every way into surestep composes these."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from surestep.common.dtypes import HALF
from surestep.common.torch_private import mark_stepped, step_is_watched
from surestep.common.transfer import fetch
from surestep.errors import positive
from surestep.kernels.backend import Backend, Partials
from surestep.kernels.batched import scale_
from surestep.kernels.choice import REFERENCE, backend_for, shapes
from surestep.kernels.records import Clip, Decision, Reason
from surestep.kernels.reference import FP32_MAX
from surestep.kernels.table import Integers, Table
from surestep.optim.base import MasterOptimizer, Order, parameters
from surestep.optim.fused import Fused
from surestep.optim.masters import MasterWeights
from surestep.optim.plan import Prepared, overlapping
from surestep.optim.sums import Held, gradients_of
from surestep.parallel import norms, shards
from surestep.parallel.ranks import own_part


def clipping(clip_norm: float | None, norm_type: float | str, clip_value: float | None) -> Clip:
    """The public arguments, checked."""
    off = "use None not to clip"
    return Clip(
        math.inf if clip_norm is None else positive("clip_norm", clip_norm, off, infinite=True),
        math.inf if norm_type == "inf" else positive("norm_type", norm_type, infinite=True),
        math.inf if clip_value is None else positive("clip_value", clip_value, off, infinite=True),
    )


class Source(NamedTuple):
    """An optimizer with its gradients, sorted into tables. Ours sort them as their update will need them."""

    optimizer: Optimizer
    held: Held
    present: list[bool]  # which parameters have a gradient; the tables' members count only those
    columns: list[Table]
    prepared: Prepared | None
    sharded: bool


def gather(optimizers: Sequence[Optimizer], held: Held) -> list[Source]:
    """Find each gradient, in `held` or else in `.grad`. What one of ours refuses, it refuses here."""
    sources = []
    for optimizer in optimizers:
        params = parameters(optimizer)
        if sharded := shards.any_sharded(params):
            shards.place_gradients(params)
        if isinstance(optimizer, Fused):
            prepared = optimizer._prepare(held)
            present, columns = prepared.present, [table.first_column() for table, _ in prepared.tables]
        else:
            found = gradients_of(params, held)
            gradients = [shards.local(gradient) for gradient in found if gradient is not None]
            prepared, present = None, [each is not None for each in found]
            columns = [Table(shape, [shape.pick(gradients)]) for shape in shapes(gradients)]
        sources.append(Source(optimizer, held, present, columns, prepared, sharded))
    return sources


class Measurement(NamedTuple):
    """The partial sums of some gradients. It does not keep the gradients alive."""

    present: list[list[bool]]  # of each source
    tables: list[tuple[int, list[int], Partials]]  # the source, the members, and what was found
    factor: float | Tensor
    clip: Clip
    decider: Backend

    def culprits(self, decision: Decision) -> list[int]:
        """For a decision that was read: the parameters whose gradient is not finite, held or unscaled.

        They are counted through all the optimizers.
        """
        if decision.reason not in (Reason.GRADIENT, Reason.LOSS):
            return []
        root = 1 if self.clip.norm_type == math.inf else 1 / self.clip.norm_type
        growth = decision.multiplier if 1 < decision.multiplier < math.inf else 0.0
        positions: set[int] = set()
        for source, members, (sums, owners) in self.tables:
            with np.errstate(all="ignore"):
                norms = fetch(sums)[:, 0] ** root
                bad = ~np.isfinite(norms) | (norms * growth > FP32_MAX)
            positions.update(self.places(source, members)[owners[bad]].tolist())
        return sorted(positions)

    def by_parameter(self) -> Tensor:
        """The partial sums, combined into one row for each parameter. It stays on their device."""
        parts = [(self.places(source, members), partials) for source, members, partials in self.tables]
        return norms.by_parameter(sum(map(len, self.present)), parts, self.clip.norm_type == math.inf)

    def places(self, source: int, members: list[int]) -> Integers:
        """Where the rows of a table stand among the parameters of all the optimizers."""
        return sum(map(len, self.present[:source])) + np.flatnonzero(self.present[source])[members]


def measure(sources: Sequence[Source], factor: float | Tensor, clip: Clip) -> Measurement:
    """Read the gradients once. Times `factor` they are the true gradients."""
    tables, decider = [], REFERENCE
    if isinstance(factor, Tensor) and not any(source.columns for source in sources):
        decider = backend_for(factor.device)  # nothing to measure is no reason to wait
    for number, source in enumerate(sources):
        for table in source.columns:
            backend = table.shape.backend
            tables.append((number, table.shape.members, backend.measure(table, factor, clip)))
            decider = backend if backend.defers else decider
    measurement = Measurement([source.present for source in sources], tables, factor, clip, decider)
    if any(source.sharded for source in sources):
        return _across_shards(
            measurement, [param for each in sources for param in parameters(each.optimizer)]
        )
    return measurement


def _across_shards(own: Measurement, params: list[Tensor]) -> Measurement:
    """The same on every rank, with one chunk for each parameter, so that culprits need no collective."""
    sums = norms.across_shards(params, own.by_parameter(), largest=own.clip.norm_type == math.inf)
    rows = np.arange(len(params), dtype=np.int64)
    return own._replace(present=[[True] * len(params)], tables=[(0, rows.tolist(), Partials(sums, rows))])


def decide(measurement: Measurement, veto: int | Tensor = Reason.NONE) -> Tensor:
    """Apply or skip, and the one multiplier that unscales, averages and clips: a `Decision`, as a tensor."""
    sums = [partials.sums for _, _, partials in measurement.tables]
    return measurement.decider.decide(sums, measurement.factor, veto, measurement.clip)


def apply(sources: Sequence[Source], decision: Tensor, deferred: bool) -> None:
    """Step every optimizer, or none. With `deferred`, ours leave it to the device to obey the decision.

    No code of the user's may have run since `gather`.
    """
    foreign = [source for source in sources if not isinstance(own_part(source.optimizer), Fused)]
    for optimizer, *_ in sources:
        mark_stepped(optimizer)
        mark_stepped(optimizer.optimizer if isinstance(optimizer, MasterWeights) else optimizer)
    if (foreign or not deferred) and Decision.read(decision).reason:
        return
    # Other code could move a tensor, so if any is going to run, `step` looks for them all again.
    direct = not any(
        s.prepared is None or step_is_watched(s.optimizer, MasterOptimizer.step) for s in sources
    )
    for optimizer, held, *_ in foreign:  # first, since they may still raise
        _step(optimizer, Order(decision, _finished(optimizer, held, Decision.read(decision))))
    for optimizer, held, _, _, prepared, _ in sources:
        if direct and isinstance(optimizer, Fused) and prepared is not None:
            optimizer._apply(prepared, decision)
        elif isinstance(own_part(optimizer), Fused):
            _step(optimizer, Order(decision, held, optimizer))
    torch.clear_autocast_cache()


def _step(optimizer: Optimizer, order: Order) -> None:
    if not isinstance(keeper := own_part(optimizer), MasterOptimizer):
        optimizer.step()
        return
    keeper._order = order
    try:
        optimizer.step()
    finally:
        del keeper._order


@torch.no_grad()
def _finished(optimizer: Optimizer, held: Held, decision: Decision) -> Held:
    """Unscale and clip for a foreign optimizer: into `.grad`, or into what is returned for masters."""
    if isinstance(optimizer, MasterWeights):
        held = optimizer._widened(held)
    held = {key: total.coalesce() if total.is_sparse else total for key, total in held.items()}
    params = parameters(optimizer)
    for param in params:
        if id(param) in held and param.dtype not in HALF:
            param.grad = held[id(param)]
        elif param.grad is not None and param.grad.is_sparse:
            param.grad = param.grad.coalesce()
    # Autograd may hand two parameters views of one tensor, which would be scaled twice.
    owners = [(param, param.grad) for param in params if param.grad is not None and id(param) not in held]
    for row in overlapping([gradient for _, gradient in owners]):
        param, gradient = owners[row]
        param.grad = gradient.clone()
    gradients = [shards.local(g) for g in gradients_of(params, held) if g is not None]
    scale_(gradients, decision.multiplier, decision.limit)
    return held
