"""Sums of gradients, kept beside `.grad`, which has to have its parameter's dtype."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from surestep.common.dtypes import HALF, wide
from surestep.kernels.batched import widened
from surestep.kernels.choice import Recent, partition, shapes
from surestep.kernels.records import SEED_MASK, SEED_STRIDE
from surestep.kernels.table import Table
from surestep.parallel import shards


class Sums:
    """In at least fp32."""

    def __init__(self) -> None:
        self.held: dict[int, Tensor] = {}
        self._buffers: dict[int, Tensor] = {}  # they outlive `clear`: fresh pages cost more than the update

    def add(self, params: Iterable[Tensor], factor: float | Tensor = 1.0) -> None:
        """Add `factor` times `.grad` to each parameter's sum. A factor of 0 masks what is not finite."""
        self.add_pairs([(param, param.grad) for param in params], factor)

    def add_pairs(
        self,
        pairs: Iterable[tuple[Tensor, Tensor | None]],
        factor: float | Tensor = 1.0,
        recent: Recent | None = None,
    ) -> None:
        """The same, for parameters paired with gradients that are not in `.grad`."""
        params, gradients, totals, fresh = [], [], [], []
        for param, gradient in shards.placed_pairs(list(pairs)):
            if gradient is None:
                continue
            total = self.held.get(id(param))
            if gradient.is_sparse and (total is None or total.is_sparse):
                part = widened(gradient) * float(factor) if factor else widened(torch.zeros_like(gradient))
                self.held[id(param)] = part if total is None else (total + part).coalesce()
                continue
            fresh.append(total is None)
            total = self._buffer(param) if total is None else total.to_dense() if total.is_sparse else total
            self.held[id(param)] = total
            params.append(param)
            gradients.append(gradient)
            totals.append(total)
        self._add(params, gradients, totals, fresh, factor, recent)

    def _add(
        self,
        params: list[Tensor],
        gradients: list[Tensor],
        totals: list[Tensor],
        tags: Sequence[int],
        factor: float | Tensor,
        recent: Recent | None,
    ) -> None:
        if shards.any_sharded(totals):
            gradients, totals = list(map(shards.local, gradients)), list(map(shards.local, totals))
        for shape in shapes(gradients, totals, recent=recent):
            shape.backend.add(
                Table(shape, [shape.pick(gradients), shape.pick(totals)], shape.pick(tags)), factor
            )

    def put(self, param: Tensor, total: Tensor) -> None:
        """Take a copy of `total` as the parameter's sum."""
        self.held[id(param)] = (
            total.to(param.device, wide(param.dtype), copy=True)
            if total.is_sparse
            else self._buffer(param).copy_(total)
        )

    def adopt(self, param: Tensor, total: Tensor) -> list[Tensor | None]:
        """Take `total` itself as the parameter's sum and the memory of later ones. Returns the old ones."""
        replaced = [self.held.get(id(param)), self._buffers.get(id(param))]
        self.held[id(param)] = self._buffers[id(param)] = total
        return replaced

    def clear(self) -> None:
        self.held.clear()

    def reserve(self, params: Iterable[Tensor]) -> None:
        """Allocate their sums now. In the middle of a backward pass that would fragment the heap."""
        for param in params:
            self._buffer(param)

    def trim(self) -> None:
        """Free the memory that holds no sum."""
        self._buffers = {key: each for key, each in self._buffers.items() if self.held.get(key) is each}

    def widen(self) -> None:
        """Make every sum at least fp32, until they are cleared."""

    def _dtype(self, param: Tensor) -> torch.dtype:
        return wide(param.dtype)

    def _buffer(self, param: Tensor) -> Tensor:
        buffer, dtype = self._buffers.get(id(param)), self._dtype(param)
        wanted = param.shape, param.stride(), param.device, dtype
        if buffer is None or (buffer.shape, buffer.stride(), buffer.device, buffer.dtype) != wanted:
            buffer = self._buffers[id(param)] = torch.empty_like(param, dtype=dtype)
        return buffer


class NarrowSums(Sums):
    """Those of half parameters in bf16, rounded stochastically, so that a small gradient counts on average.

    The noise depends on `turn` and on the parameter's place alone. So a resumed run draws the same, and
    ranks that `put` equal sums keep equal ones.
    """

    def __init__(self) -> None:
        super().__init__()
        self.places: Mapping[int, int] = {}  # by the `id` of the parameter
        self.turn = 0  # another for each backward pass

    def _dtype(self, param: Tensor) -> torch.dtype:
        return torch.bfloat16 if param.dtype in HALF else wide(param.dtype)

    def _tags(self, params: list[Tensor], fresh: Sequence[int], putting: bool) -> list[int]:
        """A sum that is put may have been added to in the same turn, and must not meet that noise again."""
        base, places = (2 * self.turn + putting) * SEED_STRIDE, self.places
        seeds = ((base + places.get(id(param), 0)) & SEED_MASK for param in params)
        return [2 * seed + first for seed, first in zip(seeds, fresh, strict=True)]

    def _add(
        self,
        params: list[Tensor],
        gradients: list[Tensor],
        totals: list[Tensor],
        tags: Sequence[int],
        factor: float | Tensor,
        recent: Recent | None,
    ) -> None:
        seeded = self._tags(params, tags, putting=False)
        for dtype, rows in partition(total.dtype for total in totals):
            own, added, sums = ([column[row] for row in rows] for column in (params, gradients, totals))
            chosen = seeded if dtype == torch.bfloat16 else tags
            super()._add(own, added, sums, [chosen[row] for row in rows], factor, recent)

    def put(self, param: Tensor, total: Tensor) -> None:
        if total.is_sparse or param.dtype not in HALF or total.dtype == torch.bfloat16:
            super().put(param, total)
        else:
            self.put_all([param], [torch.empty_like(param, dtype=torch.float32).copy_(total)])

    def put_all(self, params: list[Tensor], totals: list[Tensor]) -> None:
        """`put`, for half parameters and fp32 sums that are laid out as they are."""
        buffers, tags = list(map(self._buffer, params)), self._tags(params, [1] * len(params), putting=True)
        super()._add(params, totals, buffers, tags, 1.0, None)
        self.held.update(zip(map(id, params), buffers, strict=True))

    def widen(self) -> None:
        self.held.update({key: widened(total) for key, total in self.held.items()})
