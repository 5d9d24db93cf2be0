"""The three stages of an update: measure, decide, apply. Every way into surestep composes these."""

from __future__ import annotations

import math
from collections.abc import Sequence
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from surestep.common.transfer import fetch
from surestep.errors import positive
from surestep.kernels.backend import Backend, Partials
from surestep.kernels.choice import REFERENCE, backend_for
from surestep.kernels.records import NO_LIMIT, Clip, Decision, Reason, SpikeLimit
from surestep.kernels.reference import FP32_MAX
from surestep.kernels.table import Integers
from surestep.optim.adapters import Adapter, GradientTables
from surestep.optim.gradients import Held
from surestep.parallel import norms

# Every step reads these of each optimizer's gradients, and a comprehension would be a Python call.
_present, _sharded, _fused, _prepared = map(attrgetter, ("present", "sharded", "fused", "prepared"))


def clipping(clip_norm: float | None, norm_type: float | str, clip_value: float | None) -> Clip:
    """The public arguments, checked."""
    off = "use None not to clip"
    return Clip(
        math.inf if clip_norm is None else positive("clip_norm", clip_norm, off, infinite=True),
        math.inf if norm_type == "inf" else positive("norm_type", norm_type, infinite=True),
        math.inf if clip_value is None else positive("clip_value", clip_value, off, infinite=True),
    )


class Measurement(NamedTuple):
    """The partial sums of some gradients. It does not keep the gradients alive."""

    present: list[list[bool]]  # of each optimizer
    tables: list[tuple[int, list[int], Partials]]  # the optimizer's number, the members, and what was found
    factor: float | Tensor
    clip: Clip
    decider: Backend

    def culprits(self, decision: Decision) -> list[int]:
        """For a decision that was read: the parameters whose gradient is not finite, held or unscaled.

        After a spike they are the three with the largest norms, the largest first. They are counted
        through all the optimizers.
        """
        if decision.reason == Reason.SPIKE:
            shares = self.relative_norms()
            return [at for at in np.argsort(-shares, kind="stable")[:3].tolist() if shares[at]]
        if decision.reason not in (Reason.GRADIENT, Reason.LOSS):
            return []
        root = 1 if self.clip.norm_type == math.inf else 1 / self.clip.norm_type
        growth = decision.multiplier if 1 < decision.multiplier < math.inf else 0.0
        positions: set[int] = set()
        for optimizer, members, (sums, owners) in self.tables:
            with np.errstate(all="ignore"):
                norms = fetch(sums)[:, 0] ** root
                bad = ~np.isfinite(norms) | (norms * growth > FP32_MAX)
            positions.update(self.places(optimizer, members)[owners[bad]].tolist())
        return sorted(positions)

    def relative_norms(self) -> NDArray[np.float64]:
        """For a decision that was read: each parameter's gradient norm, over the norm of them all."""
        largest = self.clip.norm_type == math.inf
        combine, powers = np.maximum if largest else np.add, np.zeros(sum(map(len, self.present)))
        for optimizer, members, (sums, owners) in self.tables:
            combine.at(powers, self.places(optimizer, members)[owners], fetch(sums)[:, 0])
        return np.asarray((powers / combine.reduce(powers)) ** (1 if largest else 1 / self.clip.norm_type))

    def by_parameter(self) -> Tensor:
        """The partial sums, combined into one row for each parameter. It stays on their device."""
        parts = [(self.places(optimizer, members), partials) for optimizer, members, partials in self.tables]
        return norms.by_parameter(sum(map(len, self.present)), parts, self.clip.norm_type == math.inf)

    def places(self, optimizer: int, members: list[int]) -> Integers:
        """Where the rows of a table stand among the parameters of all the optimizers."""
        return sum(map(len, self.present[:optimizer])) + np.flatnonzero(self.present[optimizer])[members]


def measure(
    gradients: Sequence[GradientTables], factor: float | Tensor, clip: Clip, veto: int | Tensor = Reason.NONE
) -> Measurement:
    """Read the gradients once. Times `factor` they are the true gradients.

    A device decides if it holds a gradient; or, where there is none to measure, the veto or the factor.
    """
    tables, decider = [], REFERENCE
    for number, each in enumerate(gradients):
        for table in each.columns:
            backend = table.shape.backend
            tables.append((number, table.shape.members, backend.measure(table, factor, clip)))
            decider = backend if backend.defers else decider
    if not tables and (numbers := [each for each in (veto, factor) if isinstance(each, Tensor)]):
        decider = backend_for(numbers[0].device)
    measurement = Measurement(list(map(_present, gradients)), tables, factor, clip, decider)
    if any(map(_sharded, gradients)):
        params = [param for each in gradients for param in each.adapter.parameters()]
        return _across_shards(measurement, params)
    return measurement


def _across_shards(own: Measurement, params: list[Tensor]) -> Measurement:
    """The same on every rank, with one chunk for each parameter, so that culprits need no collective."""
    sums = norms.across_shards(params, own.by_parameter(), largest=own.clip.norm_type == math.inf)
    rows = np.arange(len(params), dtype=np.int64)
    return own._replace(present=[[True] * len(params)], tables=[(0, rows.tolist(), Partials(sums, rows))])


def decide(
    measurement: Measurement, veto: int | Tensor = Reason.NONE, spike: SpikeLimit = NO_LIMIT
) -> Tensor:
    """Apply or skip, and the one multiplier that unscales, averages and clips: a `Decision`, as a tensor."""
    sums = [partials.sums for _, _, partials in measurement.tables]
    return measurement.decider.decide(sums, measurement.factor, veto, measurement.clip, spike)


class Verdict(NamedTuple):
    """The result of the first two stages."""

    gradients: list[GradientTables]
    measurement: Measurement
    decision: Tensor


def judge(
    adapters: Sequence[Adapter],
    held: Held,
    factor: float | Tensor,
    clip: Clip,
    veto: int | Tensor = Reason.NONE,
    spike: SpikeLimit = NO_LIMIT,
) -> Verdict:
    """Measure and decide, on the gradients in `held` or else in `.grad`."""
    for adapter in adapters:
        if adapter.second_order:
            adapter.check_graphs(held, factor)
        if adapter.per_sample:
            adapter.check_unedited(factor, clip)
    gradients = [adapter.gather(held) for adapter in adapters]
    measurement = measure(gradients, factor, clip, veto)
    return Verdict(gradients, measurement, decide(measurement, veto, spike))


def apply(gradients: Sequence[GradientTables], decision: Tensor, deferred: bool) -> None:
    """Step every optimizer, or none. With `deferred`, ours leave it to the device to obey the decision.

    No code of the user's may have run since the gradients were gathered.
    """
    for each in gradients:
        each.adapter.mark_stepped()
    on_device = deferred and all(map(_fused, gradients))
    skipped = not on_device and bool(Decision.read(decision).reason)
    if not skipped:
        _step(gradients, decision)
    for each in gradients:
        if wrapper := each.adapter.wrapper:
            wrapper.stepped(decision[0] != Reason.NONE if on_device else skipped)


def mark_stepped(gradients: Sequence[GradientTables], skipped: bool | Tensor) -> None:
    """Tell schedulers and trainers' wrappers of an update that did not go through `apply`."""
    for each in gradients:
        each.adapter.mark_stepped()
        if wrapper := each.adapter.wrapper:
            wrapper.stepped(skipped)


def _step(gradients: Sequence[GradientTables], decision: Tensor) -> None:
    if not all(map(_prepared, gradients)):
        # Other people's code is going to run. It may move a tensor, and goes first since it may raise.
        gradients = sorted((each._replace(prepared=None) for each in gradients), key=_fused)
    for each in gradients:
        each.adapter.apply(each, decision)
    torch.clear_autocast_cache()
