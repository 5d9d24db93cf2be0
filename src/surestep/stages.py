"""The three stages of an update: measure, decide, apply. Every way into surestep composes these."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import compress, repeat
from operator import is_not
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from surestep.distributed import refuse_shards
from surestep.errors import positive
from surestep.kernels.backend import Backend, Partials
from surestep.kernels.choice import REFERENCE, shapes
from surestep.kernels.records import HALF, Clip, Decision, Reason
from surestep.kernels.reference import FP32_MAX, scale_
from surestep.kernels.table import Table
from surestep.optim.base import Keeper, Order, parameters
from surestep.optim.fused import Fused
from surestep.optim.masters import MasterWeights
from surestep.sums import Held, gradients_of
from surestep.torch_private import mark_stepped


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

    present: list[bool]
    tables: list[tuple[list[int], Partials]]  # members count only the gradients that are present
    factor: float | Tensor
    clip: Clip
    decider: Backend

    def culprits(self, decision: Decision) -> list[int]:
        """The positions of the gradients that are not finite, as held or once unscaled. This waits."""
        if decision.reason not in (Reason.GRADIENT, Reason.LOSS):
            return []
        root = 1 if self.clip.norm_type == math.inf else 1 / self.clip.norm_type
        growth = decision.multiplier if 1 < decision.multiplier < math.inf else 0.0
        rows: set[int] = set()
        for members, (sums, owners) in self.tables:
            with np.errstate(all="ignore"):
                norms = sums.numpy(force=True)[:, 0] ** root
                bad = ~np.isfinite(norms) | (norms * growth > FP32_MAX)
            rows.update(members[owner] for owner in np.unique(owners[bad]))
        positions = list(compress(range(len(self.present)), self.present))
        return [positions[row] for row in sorted(rows)]


@torch.no_grad()
def measure(found: list[Tensor | None], factor: float | Tensor, clip: Clip) -> Measurement:
    """Read gradients once. Times `factor` they are the true gradients."""
    present = list(map(is_not, found, repeat(None)))
    gradients = cast(list[Tensor], list(compress(found, present)))
    tables, decider = [], REFERENCE
    for shape in shapes(gradients):
        column = shape.pick(gradients)
        if shape.backend is REFERENCE:
            refuse_shards(column)
        tables.append((shape.members, shape.backend.measure(Table(shape, [column]), factor, clip)))
        decider = shape.backend if shape.backend.defers else decider
    return Measurement(present, tables, factor, clip, decider)


def decide(measurement: Measurement, veto: int | Tensor = Reason.NONE) -> Tensor:
    """Apply or skip, and the one multiplier that unscales, averages and clips: a `Decision`, as a tensor."""
    sums = [partials.sums for _, partials in measurement.tables]
    return measurement.decider.decide(sums, measurement.factor, veto, measurement.clip)


def apply(optimizers: Sequence[Optimizer], held: Held, decision: Tensor, deferred: bool) -> None:
    """Step every optimizer, or none. With `deferred`, ours leave it to the device to obey the decision."""
    ours = [optimizer for optimizer in optimizers if isinstance(optimizer, Fused)]
    foreign = [optimizer for optimizer in optimizers if not isinstance(optimizer, Fused)]
    if (foreign or not deferred) and Decision.read(decision).reason:
        for optimizer in optimizers:
            mark_stepped(optimizer)
            mark_stepped(optimizer.optimizer if isinstance(optimizer, MasterWeights) else optimizer)
        return
    if len(optimizers) > 1:  # one of them must not refuse after another has stepped
        for optimizer in ours:
            with torch.no_grad():
                optimizer._prepare(held)
    for optimizer in foreign:
        _step(optimizer, Order(decision, _finished(optimizer, held, Decision.read(decision))))
    for optimizer in ours:
        _step(optimizer, Order(decision, held))
    torch.clear_autocast_cache()


def _step(optimizer: Optimizer, order: Order) -> None:
    if not isinstance(optimizer, Keeper):
        optimizer.step()
        return
    optimizer._order = order
    try:
        optimizer.step()
    finally:
        del optimizer._order


@torch.no_grad()
def _finished(optimizer: Optimizer, held: Held, decision: Decision) -> Held:
    """Unscale and clip for a foreign optimizer: into `.grad`, or into what is returned for masters."""
    if isinstance(optimizer, MasterWeights):
        held = optimizer._widened(held)
    params = parameters(optimizer)
    for param in params:
        if id(param) in held and param.dtype not in HALF:
            param.grad = held[id(param)]
        elif param.grad is not None and param.grad.is_sparse:
            param.grad = param.grad.coalesce()
    scale_([g for g in gradients_of(params, held) if g is not None], decision.multiplier, decision.limit)
    return held
