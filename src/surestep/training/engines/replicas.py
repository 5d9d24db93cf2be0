"""Keeping replicated parameters equal: by averaging their gradients, and by checking."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from surestep.common.dtypes import HALF, wide
from surestep.common.transfer import Readback
from surestep.kernels.batched import batches
from surestep.kernels.choice import partition
from surestep.kernels.records import Decision
from surestep.optim.gradients import gradients_of, set_gradient, unalias_gradients
from surestep.optim.sums import Sums
from surestep.parallel.ranks import Ranks
from surestep.parallel.shards import BATCH, as_shard_of, is_sharded, local
from surestep.training.parameter_index import ParameterIndex

_SAMPLE = 1024  # elements of one parameter that an update compares
_PRIME = 65521  # its square, summed over a million ranks, is exact in float64
_NORM = Decision._fields.index("norm")


@torch.no_grad()
def average(ranks: Ranks, params: Sequence[Tensor], sums: Sums) -> None:
    """Average gradients over the ranks, in at least fp32. Those of half parameters must be in `sums`.

    The host waits to learn which parameters any rank has used. The others keep no gradient.
    """
    if not params:
        return
    found = gradients_of(params, sums.held)
    kinds = torch.tensor([0 if g is None else 1 if g.is_sparse else 2 for g in found], device="cpu")
    used = [
        (param, gradient, kind == 1)
        for param, gradient, kind in zip(params, found, ranks.total(kinds, True).tolist(), strict=True)
        if kind
    ]
    for batch in _batches([local(param) for param, _, _ in used]):
        parts = [_flat(*used[row][:2]) for row in batch]
        mean = ranks.total(torch.cat(parts).div_(ranks.size))
        for row, part in zip(batch, mean.split([len(part) for part in parts]), strict=True):
            param, gradient, sparse = used[row]
            part = part.view(param.shape).to_sparse(1) if sparse else part.view(local(param).shape)
            part = as_shard_of(param, part)
            if param.dtype in HALF:
                sums.put(param, part)
            elif sparse or gradient is None or gradient.is_sparse:
                param.grad = part if sparse else torch.empty_like(param).copy_(part)
            else:
                gradient.copy_(part)


@torch.no_grad()
def average_gradients(params: Sequence[Tensor], group: dist.ProcessGroup) -> None:
    """`average`, for gradients that are all in `.grad` and stay there."""
    if not params:
        return
    sums, halves = Sums(), [param for param in params if param.dtype in HALF]
    sums.add(halves)
    unalias_gradients(params)
    average(Ranks(group, params[0].device), params, sums)
    for param in halves:
        if id(param) in sums.held:
            set_gradient(param, sums.held[id(param)])


def _flat(param: Tensor, gradient: Tensor | None) -> Tensor:
    if gradient is None:
        return local(param).new_zeros(local(param).numel(), dtype=wide(param.dtype))
    # The product gives the values ordinary strides. `to_dense` drops a single one that has stride 0.
    dense = (gradient * 1).to_dense() if gradient.is_sparse else local(gradient)
    return dense.flatten().to(wide(param.dtype))


def _batches(params: Sequence[Tensor]) -> Iterator[list[int]]:
    for _, rows in partition((param.device, wide(param.dtype)) for param in params):
        yield from batches(rows, params, BATCH)


class DriftCheck:
    """Marks of what must be equal on all ranks. They travel with a window's tallies, as sums.

    Numbers are all equal exactly when their mean square is the square of their mean, so every rank comes
    to the same verdict.
    """

    def __init__(self, replicas: Ranks, counts: bool) -> None:
        """Under tensor parallelism only one set of replicas `counts`: partners may differ by rounding."""
        self._size, self._counts = replicas.size, counts
        self._turn = 0
        self._norm: Tensor | None = None
        self._subjects: list[str] = []
        self._unread: tuple[Readback, list[str]] | None = None

    def note(self, decision: Tensor) -> None:
        self._norm = decision[_NORM]

    @torch.no_grad()
    def marks(self, index: ParameterIndex, scale: Tensor) -> Tensor:
        """Of the last norm, of the scale, and of the start of one parameter: each in its turn."""
        at, self._turn = self._turn % len(index.optimized), self._turn + 1
        param = index.optimized[at]
        replicated = param.requires_grad and param.is_floating_point() and not is_sharded(param)
        sample = param.flatten()[:_SAMPLE] if replicated else scale
        values = [scale if self._norm is None else self._norm, scale, sample]
        self._subjects = ["the last gradient norm", "the loss scale", f"the values of {index.names[at]}"]
        bits = [value.float().nan_to_num().view(torch.int32).sum().to(scale.device) for value in values]
        marks = (torch.stack(bits) % (_PRIME if self._counts else 1)).double()
        return torch.cat([marks, marks.square()])

    def compare(self, totals: Tensor, deferred: bool) -> None:
        """Raise if the marks differ: now, or at the next update if reading them would mean waiting."""
        due, self._unread = self._unread, (Readback(totals), self._subjects)
        if not deferred:
            due, self._unread = self._unread, None
        if due is None:
            return
        copy, subjects = due
        sums = list(map(int, copy.wait()))
        pairs = zip(subjects, sums, sums[len(subjects) :], strict=False)
        if differing := [subject for subject, plain, squared in pairs if plain**2 != squared * self._size]:
            raise RuntimeError(
                f"the ranks have drifted apart, in {' and '.join(differing)}. Every rank must load or edit "
                "the same weights and state, and a comm hook must give every rank the same gradient"
            )
