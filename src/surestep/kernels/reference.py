"""The reference back end: torch operations on any device, and the definition of what kernels compute.

It asks nothing of a device but fp32 arithmetic, and works on batches of tensors. It reads partial sums and
step counts on the host, so on an accelerator it waits for the device.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import compress

import numpy as np
import torch
from torch import Tensor

from surestep.common.dtypes import HALF
from surestep.common.scalars import Arithmetic, Number
from surestep.common.transfer import send
from surestep.kernels import reference_wholes
from surestep.kernels.backend import Partials
from surestep.kernels.batched import (
    BATCH,
    Tensors,
    batches,
    constant,
    heal,
    pieces_of,
    powers,
    reals,
    scale_,
    scaled,
)
from surestep.kernels.formats import healed, load, noise_for, store
from surestep.kernels.records import (
    GRADIENT,
    LAST_STEP,
    MASTERED,
    NO_LIMIT,
    SEED,
    SEED_MASK,
    SEED_STRIDE,
    STEP,
    WEIGHT,
    Clip,
    Decision,
    Layout,
    Options,
    Reason,
    SpikeLimit,
)
from surestep.kernels.reference_rules import run_rule
from surestep.kernels.table import Table, doubles
from surestep.kernels.tracing.formula import Groups
from surestep.kernels.tracing.options import PlainOptions

FP32_MAX = torch.finfo(torch.float32).max
_NO_CHUNK = np.zeros((1, 2))


def _update(
    table: Table, layout: Layout, group: Options, step: float, batch: list[int], by: Decision
) -> None:
    def pick(column: int) -> Tensors:
        tensors = table.column(column)
        return [tensors[index] for index in batch]

    def loaded(name: str, column: int) -> Tensors:
        if name == "fp32" or name in MASTERED:
            return pick(column + (name in MASTERED))
        return [load(name, *pair) for pair in zip(pick(column), extras(column), strict=True)]

    def extras(column: int) -> Sequence[Tensor | None]:
        return pick(column + 1) if table.columns[column + 1] else [None] * len(batch)

    operands = [(name, WEIGHT + 2 * k) for k, name in enumerate((layout.weight, *layout.moments))]
    values = [loaded(*operand) for operand in operands]
    weights, *moments = map(reals, values)
    state = dict(zip(layout.formula.keys, moments, strict=True))
    gradients = reals(scaled(pick(GRADIENT), by.multiplier, by.limit))
    run_rule(reference_wholes.update_for(layout.formula), weights, gradients, state, group, step)

    noises: Sequence[Tensor | None] = [None] * len(batch)
    if layout.stochastic:
        noises = list(map(noise_for, pick(WEIGHT), pick(SEED), pick(STEP)))
    for (name, column), updated in zip(operands, values, strict=True):
        if name in MASTERED:
            torch._foreach_copy_(pick(column), updated)
        elif name != "fp32":
            for x, stored, extra, noise in zip(updated, pick(column), extras(column), noises, strict=True):
                store(name, x, stored, extra, noise)


def _average(table: Table, weight: str, column: int, rate: float) -> None:
    """The weights are in `column` and the next, and their averages in the last."""
    values, extras, averages = table.column(column), table.columns[column + 1], table.column(-1)
    for batch in batches(range(len(values)), values, BATCH // 4):
        if extras and weight in MASTERED:  # `load` would write to the master
            weights = [healed(extras[at], values[at]) for at in batch]
        else:
            weights = [load(weight, values[at], extras[at] if extras else None) for at in batch]
        own = [averages[at] for at in batch]
        if rate == 1:
            torch._foreach_copy_(own, weights)
            continue
        moves = torch._foreach_sub(weights, own)
        torch._foreach_mul_(moves, constant(rate, moves))
        torch._foreach_add_(own, moves)
        if not torch.stack([each.sum() for each in own]).isfinite().all():
            for average, value in zip(own, weights, strict=True):
                torch.where(average.isfinite(), average, value, out=average)


def _add_stochastically(gradient: Tensor, total: Tensor, tag: int, factor: float) -> None:
    x = torch.zeros_like(total, dtype=torch.float32) if tag & 1 else total.float()
    if factor:
        x.add_(scaled([gradient], factor)[0])
    seed = torch.full((), tag >> 1, dtype=torch.int32, device=total.device)
    store("bf16_stochastic", x, total, None, noise_for(total, seed, torch.zeros_like(seed)))


class Reference:
    name = "reference"
    defers = False

    def refuses(self, dtype: torch.dtype) -> str | None:
        return None

    def compute(
        self, function: Arithmetic, numbers: Sequence[Number], device: torch.device
    ) -> tuple[Number, ...]:
        return function(*(send(x, device).double().view(()) if isinstance(x, Tensor) else x for x in numbers))

    @torch.no_grad()
    def measure(self, table: Table, factor: float | Tensor, clip: Clip) -> Partials:
        split = [pieces_of(gradient) for gradient in table.column(GRADIENT)]
        pieces = [piece for parts in split for piece in parts]
        owners = np.repeat(np.arange(len(split), dtype=np.int64), list(map(len, split)))
        if not pieces:
            return Partials(torch.zeros(0, 2, dtype=torch.float64, device="cpu"), owners)
        limit = clip.value / float(factor) if max(clip.value, clip.norm) < math.inf else math.inf
        return Partials(powers(pieces, clip.norm_type, limit), owners)

    def decide(
        self,
        sums: Sequence[Tensor],
        factor: float | Tensor,
        veto: int | Tensor,
        clip: Clip,
        spike: SpikeLimit = NO_LIMIT,
    ) -> Tensor:
        factor = float(factor)
        combine = np.maximum if clip.norm_type == math.inf else np.add
        chunks = sums[0].numpy() if len(sums) == 1 else np.concatenate([_NO_CHUNK, *map(Tensor.numpy, sums)])
        totals = combine.reduce(chunks, initial=0).tolist()
        root = 1 if clip.norm_type == math.inf else 1 / clip.norm_type
        norm, clipped_norm = factor * totals[0] ** root, factor * totals[1] ** root
        multiplier = factor * min(1.0, clip.norm / (clipped_norm + 1e-6))
        # Under a scale below 1, a finite gradient can overflow when it is unscaled.
        finite = math.isfinite(norm) and (multiplier <= 1 or clipped_norm * multiplier / factor <= FP32_MAX)
        reason = int(veto) or (Reason.NONE if finite else Reason.GRADIENT)
        if not reason and spike.norm < math.inf and norm > spike.value():
            reason = Reason.SPIKE
        return torch.from_numpy(doubles(Decision(reason, multiplier, clip.value / factor, norm)))

    @torch.no_grad()
    def apply(
        self, table: Table, layout: Layout, groups: Groups, decision: Tensor, ema_rate: float = 0.0
    ) -> None:
        by = Decision.read(decision)
        if by.reason:
            return
        if layout.weight in MASTERED:
            heal(table.column(WEIGHT + 1), table.column(WEIGHT))
        steps = list(table.column(STEP))
        torch._foreach_add_(steps, constant(1, steps), alpha=1)
        numbers, width = list(map(float, layout.formula.rows(groups))), len(layout.formula.fields)
        rows = [tuple(numbers[start : start + width]) for start in range(0, len(numbers), width)]
        options: dict[tuple[float, ...], Options] = dict(
            zip(rows, map(PlainOptions, groups.options), strict=True)
        )
        if layout.formula.wholes:
            options = {row: {reference_wholes.ROW: row} for row in rows}
        alike = defaultdict(list)  # groups with equal rows can share a batch
        tags = np.asarray(table.tags)
        for index, (tag, step) in enumerate(zip(tags, torch.stack(steps).tolist(), strict=True)):
            alike[rows[tag], step].append(index)
            if step >= LAST_STEP and layout.stochastic:
                table.column(SEED)[index].add_(SEED_STRIDE).bitwise_and_(SEED_MASK)
        # On a CPU, staying in the cache counts for more than the number of operations.
        most = BATCH // 4 if table.shape.device.type == "cpu" else BATCH
        for (row, step), indices in alike.items():
            for batch in batches(indices, table.column(WEIGHT), most):
                _update(table, layout, options[row], step, batch, by)
        if layout.averaged:
            _average(table, layout.weight, WEIGHT, ema_rate)

    @torch.no_grad()
    def average(self, table: Table, weight: str, decision: Tensor, ema_rate: float) -> None:
        if not Decision.read(decision).reason:
            _average(table, weight, 0, ema_rate)

    def constants(self, table: Table, layout: Layout, groups: Groups) -> Tensor:
        return reference_wholes.constants(table, layout.formula, groups)

    def add_up(
        self, table: Table, layout: Layout, stage: int, constants: Tensor, decision: Tensor
    ) -> Partials:
        return reference_wholes.add_up(table, layout, stage, constants, Decision.read(decision))

    def add(self, table: Table, factor: float | Tensor) -> None:
        gradients, totals = table.column(0), table.column(1)
        if totals[0].dtype == torch.bfloat16:
            for row in zip(gradients, totals, np.asarray(table.tags).tolist(), strict=True):
                _add_stochastically(*row, float(factor))
            return
        factor, fresh = float(factor), list(compress(totals, np.broadcast_to(table.tags, len(totals))))
        if factor and len(fresh) == len(totals) and all(each.layout == torch.strided for each in gradients):
            torch._foreach_copy_(fresh, list(gradients))  # fewer passes than zeroing and adding
            scale_(fresh, factor)
            return
        if fresh:
            torch._foreach_zero_(fresh)
        for batch in batches(range(len(totals)), totals, BATCH) if factor else ():
            parts = [gradients[at] for at in batch]
            if parts[0].dtype in HALF:  # foreach operations are quick only on one dtype
                parts = scaled(parts, 1)
            torch._foreach_add_([totals[at] for at in batch], parts, alpha=factor)

    def restore(self, buffers: Sequence[Tensor], saved: Sequence[Tensor], decision: Tensor) -> None:
        if Decision.read(decision).reason:
            torch._foreach_copy_(list(buffers), list(saved))
        elif not torch.cat([buffer.flatten() for buffer in buffers]).isfinite().all():
            for buffer, before in zip(buffers, saved, strict=True):
                torch.where(buffer.isfinite(), buffer, before, out=buffer)
