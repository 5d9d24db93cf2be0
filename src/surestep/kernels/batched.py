"""What the reference back end does to many tensors at once, with few operations and small temporaries."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from surestep.common.dtypes import wide
from surestep.kernels.formats import healed, order_of

Tensors = list[Tensor]

BATCH = 1 << 22  # elements in one round of foreach operations, which bounds the temporaries
_JOINED = 1 << 18  # elements up to which small tensors are copied into one, to share an operation
_ROW = 512  # elements in one fp32 norm. torch's is off by percents on a whole large tensor
_TINY = 1e-20  # in a sum above this, the terms that underflowed in fp32 are negligible


def batches(rows: Iterable[int], tensors: Sequence[Tensor], most: int) -> Iterator[list[int]]:
    """Runs of rows with at most so many elements, unless one tensor alone has more."""
    batch: list[int] = []
    size = 0
    for row in rows:
        more = tensors[row].numel()
        if batch and size + more > most:
            yield batch
            batch, size = [], 0
        batch.append(row)
        size += more
    yield batch


def reals(tensors: Tensors) -> Tensors:
    """Complex tensors as pairs of real numbers. The tensors must be all complex, or all real."""
    if not tensors[0].is_complex():
        return tensors
    return [torch.view_as_real(each if each.layout == torch.strided else each.to_dense()) for each in tensors]


def constant(value: float, beside: Sequence[Tensor]) -> Tensor:
    """A number for a foreach operation, which may otherwise convert it once for each tensor."""
    return torch.full((), value, dtype=beside[0].dtype, device=beside[0].device)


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
    entries = [reals([each.conj() if each.is_conj() else each])[0] for each in map(_entries, gradients)]
    if entries and limit < math.inf:
        bounds = [min(limit, torch.finfo(tensor.dtype).max) for tensor in entries]
        torch._foreach_clamp_min_(entries, [-bound for bound in bounds])
        torch._foreach_clamp_max_(entries, bounds)
    if entries and multiplier != 1:
        torch._foreach_mul_(entries, multiplier)


def scaled(gradients: Tensors, multiplier: float, limit: float = math.inf) -> Tensors:
    """Copies of gradients of one dtype, in at least fp32, clamped and multiplied."""
    dtype = gradients[0].dtype
    if limit < math.inf or dtype.is_complex or any(each.layout != torch.strided for each in gradients):
        copies = [widened(gradient, copy=True) for gradient in gradients]
        scale_(copies, multiplier, limit)
        return copies
    if dtype == wide(dtype):
        return list(torch._foreach_mul(gradients, constant(multiplier, gradients)))
    copies = [torch.empty_like(gradient, dtype=wide(dtype)) for gradient in gradients]
    torch._foreach_copy_(copies, gradients)
    if multiplier != 1:
        torch._foreach_mul_(copies, constant(multiplier, copies))
    return copies


def _flat(tensor: Tensor) -> Tensor:
    """The elements as they lie in memory: a view, unless they have gaps."""
    return (tensor if tensor.is_contiguous() else tensor.permute(order_of(tensor))).flatten()


def _joined(parts: Tensors) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def pieces_of(gradient: Tensor) -> Sequence[Tensor]:
    """The stored numbers of a gradient, as vectors that are neither empty nor larger than a batch."""
    entries = _flat(gradient if gradient.layout == torch.strided else _entries(widened(gradient)))
    size = entries.numel()
    return entries.split(BATCH) if size > BATCH else [entries] if size else []


def _matrices(pieces: Tensors) -> Iterator[Tensor]:
    """The pieces as rows, the last row of each filled up with zeros."""
    zeros = pieces[0].new_zeros(_ROW)
    fillers = {gap: [zeros[:gap]] if gap else [] for gap in {-piece.numel() % _ROW for piece in pieces}}
    for batch in batches(range(len(pieces)), pieces, _JOINED):
        parts = [part for at in batch for part in (pieces[at], *fillers[-pieces[at].numel() % _ROW])]
        yield _joined(parts).reshape(-1, _ROW)


def powers(pieces: Tensors, norm_type: float, limit: float) -> Tensor:
    """For each piece: the sum of |x|**norm_type, and the same after clamping to `limit`.

    The device takes the norms of short rows, and the host adds them up in float64.
    """
    starts = np.cumsum([0, *(-(-piece.numel() // _ROW) for piece in pieces[:-1])])
    combine, power = (np.maximum, 1.0) if norm_type == math.inf else (np.add, norm_type)

    def sums(matrices: Iterable[Tensor], bound: float) -> NDArray[np.float64]:
        clamped = (widened(rows) if bound == math.inf else scaled([rows], 1, bound)[0] for rows in matrices)
        norms = torch.cat([torch.linalg.vector_norm(rows, norm_type, dim=1) for rows in clamped])
        with np.errstate(all="ignore"):
            return combine.reduceat(norms.cpu().double().numpy() ** power, starts)

    def column(bound: float) -> NDArray[np.float64]:
        found = sums(_matrices(pieces), bound)
        if _TINY < found.max() < math.inf:
            return found
        dtype = torch.promote_types(pieces[0].dtype, torch.float64)  # the squares may just exceed fp32
        return sums((rows.cpu().to(dtype) for rows in _matrices(pieces)), bound)

    whole = column(math.inf)
    return torch.from_numpy(np.stack([whole, whole if limit == math.inf else column(limit)], axis=1))


def heal(masters: Sequence[Tensor], weights: Sequence[Tensor]) -> None:
    """`healed`, in place. Weights are seldom edited, so it first looks for edits, which is quicker."""
    if not (rows := [row for row, weight in enumerate(weights) if weight.numel()]):
        return
    runs = list(batches(rows, weights, _JOINED))
    bounds: Tensors = []
    for batch in runs:
        stored = _joined([_flat(weights[row]) for row in batch])
        rounded = _joined([_flat(masters[row]) for row in batch]).to(stored.dtype)
        bounds += rounded.view(torch.int16).sub_(stored.view(torch.int16)).aminmax()
    for batch, differences in zip(runs, torch.stack(bounds).view(-1, 2).tolist(), strict=True):
        for row in batch if any(differences) else ():
            healed(masters[row], weights[row], out=masters[row])
