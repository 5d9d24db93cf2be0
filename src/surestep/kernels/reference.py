"""The reference back end: torch operations on any device, and the definition of what kernels compute.

It reads the decision and the step counts on the host, so on an accelerator it waits for the device.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from surestep.kernels.backend import Partials
from surestep.kernels.formats import load, noise_for, store
from surestep.kernels.records import (
    GRADIENT,
    SEED,
    STEP,
    WEIGHT,
    AdamRow,
    Clip,
    Decision,
    Layout,
    Reason,
    SGDRow,
    wide,
)
from surestep.kernels.table import Table

Tensors = list[Tensor]

FP32_MAX = torch.finfo(torch.float32).max
BATCH = 1 << 22  # elements in one round of foreach operations, which bounds the temporaries
_NO_CHUNK = np.zeros((1, 2))
_WITH_FLOAT64 = ("cpu", "cuda")


def adam(w: Tensors, g: Tensors, moments: list[Tensors], row: Sequence[float], step: float) -> None:
    c = AdamRow(*row)
    m, v, *largest = moments
    torch._foreach_lerp_(m, g, 1 - c.beta1)
    torch._foreach_mul_(v, c.beta2)
    torch._foreach_addcmul_(v, g, g, 1 - c.beta2)
    if largest:
        torch._foreach_maximum_(largest[0], v)
    root = math.sqrt(1 - c.bias2**step)
    d = torch._foreach_sqrt(largest[0] if largest else v)
    torch._foreach_div_(d, root)
    torch._foreach_add_(d, c.eps + c.early_eps / root)
    torch._foreach_addcdiv_(w, m, d, -c.lr / (1 - c.bias1**step))


def sgd(w: Tensors, g: Tensors, moments: list[Tensors], row: Sequence[float], step: float) -> None:
    c = SGDRow(*row)
    intake = c.first_intake if step == 1 else c.intake
    if not moments:
        torch._foreach_add_(w, g, alpha=-c.lr * (c.of_gradient + c.of_momentum * intake))
        return
    torch._foreach_mul_(moments[0], c.momentum)
    torch._foreach_add_(moments[0], g, alpha=intake)
    torch._foreach_mul_(g, c.of_gradient)
    torch._foreach_add_(g, moments[0], alpha=c.of_momentum)
    torch._foreach_add_(w, g, alpha=-c.lr)


RULES: dict[str, Callable[[Tensors, Tensors, list[Tensors], Sequence[float], float], None]] = {
    "adam": adam,
    "sgd": sgd,
}


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _entries(gradient: Tensor) -> Tensor:
    """The stored numbers of a gradient, as a view that may be written."""
    return gradient if gradient.layout == torch.strided else gradient.values()


def widened(gradient: Tensor, copy: bool = False) -> Tensor:
    """A gradient in at least fp32, with no index twice if it is sparse."""
    gradient = gradient.to(wide(gradient.dtype), copy=copy)
    return gradient.coalesce() if gradient.is_sparse else gradient


def scale_(gradients: Sequence[Tensor], multiplier: float, limit: float = math.inf) -> None:
    """Clamp gradients to `limit` and multiply them, in place. Sparse ones must be coalesced."""
    # A lazy conjugate has no real view. Its memory has, and both operations commute with conjugation.
    entries = [_real(each.conj() if each.is_conj() else each) for each in map(_entries, gradients)]
    if limit < math.inf:
        for tensor in entries:
            bound = min(limit, torch.finfo(tensor.dtype).max)
            tensor.clamp_(-bound, bound)
    if entries and multiplier != 1:
        torch._foreach_mul_(entries, multiplier)


def batches(rows: Iterable[int], tensors: Sequence[Tensor], most: int) -> Iterator[list[int]]:
    """Runs of rows with at most so many elements, unless one tensor alone has more."""
    batch: list[int] = []
    size = 0
    for row in rows:
        if batch and size + tensors[row].numel() > most:
            yield batch
            batch, size = [], 0
        batch.append(row)
        size += tensors[row].numel()
    yield batch


def _powers(pieces: Tensors, norm_type: float) -> Tensor:
    """The sum of |x|**norm_type over each piece. torch's fp32 norm is off by percents on large tensors."""
    pieces = [piece.abs() if piece.is_complex() else piece for piece in pieces]
    dtype = torch.float64 if pieces[0].device.type in _WITH_FLOAT64 else torch.float32
    norms = torch.stack(torch._foreach_norm(pieces, norm_type, dtype=dtype)).cpu().double()
    return norms if norm_type == math.inf else norms**norm_type


def _pieces(gradient: Tensor) -> Sequence[Tensor]:
    entries = gradient if gradient.layout == torch.strided else _entries(widened(gradient))
    if entries.numel() <= BATCH:
        return [entries] if entries.numel() else []
    return list(entries.reshape(-1).split(BATCH))


def _update(
    table: Table, layout: Layout, row: Sequence[float], step: float, batch: list[int], by: Decision
) -> None:
    def pick(column: int) -> Tensors:
        return [table.column(column)[index] for index in batch]

    def stored(column: int) -> list[tuple[Tensor, Tensor | None]]:
        extras = table.columns[column + 1]
        return [(table.column(column)[index], extras[index] if extras else None) for index in batch]

    _, sign, l2, decay = row[:4]  # every rule's row starts with lr and these
    formats = layout.weight, *layout.moments
    operands = [stored(WEIGHT + 2 * k) for k in range(len(formats))]
    loaded = [[load(name, *pair) for pair in pairs] for name, pairs in zip(formats, operands, strict=True)]
    w, *moments = (list(map(_real, values)) for values in loaded)

    gradients = [widened(gradient, copy=True) for gradient in pick(GRADIENT)]
    scale_(gradients, sign * by.multiplier, by.limit)
    if moments or l2:
        gradients = [gradient.to_dense() for gradient in gradients]
    g = list(map(_real, gradients))
    if l2:
        torch._foreach_add_(g, w, alpha=l2)
    if decay:
        torch._foreach_mul_(w, 1 - row[0] * decay)
    RULES[layout.rule](w, g, moments, row, step)

    for at, index in enumerate(batch):
        noises: list[Tensor | None] = [None] * len(formats)
        if layout.stochastic:  # the moments share the top bits, and the weight takes the others
            noise = noise_for(*(table.column(column)[index] for column in (WEIGHT, SEED, STEP)))
            noises = [noise << 16, *[noise] * len(moments)]
        for name, values, pairs, own in zip(formats, loaded, operands, noises, strict=True):
            store(name, values[at], *pairs[at], own)


class Reference:
    name = "reference"
    defers = False

    def refuses(self, dtype: torch.dtype) -> str | None:
        return None

    @torch.no_grad()
    def measure(self, table: Table, factor: float | Tensor, clip: Clip) -> Partials:
        split = [_pieces(gradient) for gradient in table.column(GRADIENT)]
        pieces = [piece for parts in split for piece in parts]
        owners = np.repeat(np.arange(len(split), dtype=np.int64), list(map(len, split)))
        if not pieces:
            return Partials(torch.zeros(0, 2, dtype=torch.float64, device="cpu"), owners)
        whole = clipped = _powers(pieces, clip.norm_type)
        if clip.value < math.inf and clip.norm < math.inf:
            sums = []
            for batch in batches(range(len(pieces)), pieces, BATCH):
                copies = [widened(pieces[index], copy=True) for index in batch]
                scale_(copies, 1, clip.value / float(factor))
                sums.append(_powers(copies, clip.norm_type))
            clipped = torch.cat(sums)
        return Partials(torch.stack([whole, clipped], dim=1), owners)

    def decide(
        self, sums: Sequence[Tensor], factor: float | Tensor, veto: int | Tensor, clip: Clip
    ) -> Tensor:
        factor = float(factor)
        combine = np.maximum if clip.norm_type == math.inf else np.add
        totals = combine.reduce(np.concatenate([_NO_CHUNK, *map(Tensor.numpy, sums)])).tolist()
        root = 1 if clip.norm_type == math.inf else 1 / clip.norm_type
        norm, clipped_norm = factor * totals[0] ** root, factor * totals[1] ** root
        multiplier = factor * min(1.0, clip.norm / (clipped_norm + 1e-6))
        # Under a scale below 1, a finite gradient can overflow when it is unscaled.
        finite = math.isfinite(norm) and (multiplier <= 1 or clipped_norm * multiplier / factor <= FP32_MAX)
        reason = int(veto) or (Reason.NONE if finite else Reason.GRADIENT)
        return torch.from_numpy(np.array(Decision(reason, multiplier, clip.value / factor, norm), np.float64))

    @torch.no_grad()
    def apply(self, table: Table, layout: Layout, rows: Sequence[Sequence[float]], decision: Tensor) -> None:
        by = Decision.read(decision)
        if by.reason:
            return
        steps = list(table.column(STEP))
        torch._foreach_add_(steps, 1)
        coefficients = [tuple(map(float, row)) for row in rows]
        alike = defaultdict(list)
        for index, (tag, step) in enumerate(
            zip(np.asarray(table.tags), torch.stack(steps).tolist(), strict=True)
        ):
            alike[coefficients[tag], step].append(index)
        for (row, step), indices in alike.items():
            for batch in batches(indices, table.column(WEIGHT), BATCH):
                _update(table, layout, row, step, batch, by)

    def add(self, table: Table, factor: float | Tensor) -> None:
        factor = float(factor)
        fresh = np.broadcast_to(table.tags, len(table.shape.members))
        for gradient, total, overwrite in zip(table.column(0), table.column(1), fresh, strict=True):
            if overwrite:
                total.zero_()
            if factor:
                total.add_(widened(gradient), alpha=factor)

    def restore(self, buffers: Sequence[Tensor], saved: Sequence[Tensor], decision: Tensor) -> None:
        if Decision.read(decision).reason:
            torch._foreach_copy_(list(buffers), list(saved))
        elif not torch.cat([buffer.flatten() for buffer in buffers]).isfinite().all():
            for buffer, before in zip(buffers, saved, strict=True):
                torch.where(buffer.isfinite(), buffer, before, out=buffer)
