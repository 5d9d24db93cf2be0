"""Tensor parallelism: the ranks that split a model, and run it on one batch.

Nothing in torch makes sure that it is one batch, and a mistake gives gradients that are finite and wrong. So
each update compares the partners. It allows for rounding, since a kernel may not be deterministic.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from surestep.common.torch_private import sparse_values
from surestep.common.transfer import Readback, send
from surestep.errors import listing
from surestep.optim.gradients import Held, gradients_of
from surestep.optim.sums import Sums
from surestep.parallel.checksums import checksum
from surestep.parallel.meshes import tensor_dims
from surestep.parallel.shards import is_misplaced, is_sharded, local
from surestep.training.engines.base import Engine
from surestep.training.parameter_index import ParameterIndex

_ROUNDING = 0.01  # of a loss, or of a gradient's largest element
_NOISE = 1e-4  # of the largest gradient. A key's bias, whose true gradient is 0, gets only rounding errors


@contextmanager
def summing_partials(params: Sequence[Tensor], sums: Sums) -> Iterator[None]:
    """A backward pass, after which the gradients that are partial sums are added up and moved to `sums`.

    Whatever a window holds is then cut as its parameter is. Left in `.grad`, such a gradient would cost a
    collective of its own when the next pass adds to it.
    """
    yield
    moved = [param for param in params if is_misplaced(param, param.grad) or id(param) in sums.held]
    with torch.no_grad():
        sums.add(moved)
    for param in moved:
        param.grad = None


class NoPartners:
    """What a window asks of the check, with the answers where each rank has batches of its own."""

    def marks(self, index: ParameterIndex, held: Held, loss: Tensor, weight: Tensor) -> Tensor:
        """A vector for the window to sum over all the ranks."""
        return loss.new_empty(0)

    def compare(self, totals: Tensor, overflows: Tensor, deferred: bool) -> Tensor:
        """Given that sum, raise if partners differ: now, or at the next update if it would mean waiting.

        Returns the window's `overflows`, and one more if only one rank may know of one.
        """
        return overflows


class PartnerCheck(NoPartners):
    """Compares the sample weight, the loss, and the gradients of the parameters that each partner has whole.

    Each number is summed twice: over all ranks, and over those that lead.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._index: ParameterIndex | None = None
        self._params: list[Tensor] = []
        self._names: list[str] = []
        self._unread: tuple[Readback, list[str]] | None = None

    @torch.no_grad()
    def marks(self, index: ParameterIndex, held: Held, loss: Tensor, weight: Tensor) -> Tensor:
        if index is not self._index:
            self._reindex(index)
        sizes = _largest(gradients_of(self._params, held), loss)
        own = torch.cat([torch.stack([weight, loss]), sizes])
        return torch.cat([own, own if self._engine.leads else torch.zeros_like(own)])

    def _reindex(self, index: ParameterIndex) -> None:
        group = self._engine.replicas.group
        replicas = [dist.get_rank()] if group is None else dist.get_process_group_ranks(group)
        meshes = {param.device_mesh for param in index.everything if is_sharded(param)}
        dims = {mesh: tensor_dims(mesh, replicas) for mesh in meshes}
        whole = {
            param: name
            for param, name in index.name_of.items()
            if not is_sharded(param)
            or all(param.placements[at].is_replicate() for at in dims[param.device_mesh])
        }
        if self._index is None:  # not in the constructor, since the weights may be loaded after that
            self._refuse_unequal(whole)
        self._params = [param for param in index.optimized if param in whole and param.requires_grad]
        self._index, self._names = index, [whole[param] for param in self._params]

    def _refuse_unequal(self, whole: dict[Tensor, str]) -> None:
        found = self._engine.ranks.values({name: checksum(local(param)) for param, name in whole.items()})
        pairs = zip(found, self._engine.leaders, strict=True)
        unequal = {name for own, leader in pairs for name, _ in own.items() ^ found[leader].items()}
        if unequal:
            raise RuntimeError(
                f"{listing(sorted(unequal))}: tensor parallelism does not split these, but they differ "
                "between its ranks; build the model from one seed on every rank, or load the same weights. "
                "If each rank holds a part of them, make them DTensors"
            )

    def compare(self, totals: Tensor, overflows: Tensor, deferred: bool) -> Tensor:
        due, self._unread = self._unread, (Readback(totals), self._names)
        if not deferred:
            due, self._unread = self._unread, None
        if due is not None:
            self._refuse_differences(due[0].wait(), due[1])
        # The norm's own collective spans the partners only if some parameter that is trained is split.
        return overflows + (totals[:2].isfinite().all() & ~totals.isfinite().all())

    def _refuse_differences(self, totals: Sequence[float], names: list[str]) -> None:
        if not all(map(math.isfinite, totals)):
            return  # the update is a skip
        everyones, leaders = np.reshape(totals, (2, -1))
        gaps, sizes = abs(everyones / len(self._engine.partners) - leaders), abs(leaders)
        if gaps[0] > 1e-9 * sizes[0] or gaps[1] > _ROUNDING * sizes[1]:
            raise RuntimeError(
                "ranks that differ only in a tensor-parallel dimension gave different "
                f"{'sample weights' if gaps[0] > 1e-9 * sizes[0] else 'losses'}. Give them the same batches "
                "and the same seed, and compute the loss of the whole batch: from a gathered output, or as "
                "a DTensor"
            )
        allowed = _ROUNDING * sizes[2:] + _NOISE * sizes[2:].max(initial=0)
        if differing := [
            name for name, gap, most in zip(names, gaps[2:], allowed, strict=True) if gap > most
        ]:
            raise RuntimeError(
                f"{listing(differing)}: every tensor-parallel rank has these whole, but their gradients "
                "differ, so each has seen only a part of the activations, or another batch; put such a layer "
                "in the plan, as SequenceParallel does, so that its gradient is summed"
            )


def _largest(gradients: Sequence[Tensor | None], like: Tensor) -> Tensor:
    """The largest magnitude in each, or 0. Unlike a norm, that is finite whenever the gradient is."""
    parts = [
        like.new_empty(0) if each is None else sparse_values(each) if each.is_sparse else local(each)
        for each in gradients
    ]
    present = [part for part in parts if part.numel()]
    if not present:
        return like.new_zeros(len(parts))
    found, zero = iter(torch._foreach_norm(present, math.inf)), like.new_zeros(())
    return torch.stack([send(next(found), like.device) if part.numel() else zero for part in parts]).double()
