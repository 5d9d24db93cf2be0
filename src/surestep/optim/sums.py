"""fp32 sums of gradients, kept beside `.grad`, which has to have its parameter's dtype."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

from surestep.common.dtypes import wide
from surestep.kernels.batched import widened
from surestep.kernels.choice import shapes
from surestep.kernels.table import Table


class Sums:
    def __init__(self) -> None:
        self.held: dict[int, Tensor] = {}
        self._buffers: dict[int, Tensor] = {}  # they outlive `clear`: fresh pages cost more than the update

    def add(self, params: Iterable[Tensor], factor: float | Tensor = 1.0) -> None:
        """Add `factor` times `.grad` to each parameter's sum. A factor of 0 masks what is not finite."""
        gradients, totals, fresh = [], [], []
        for param in params:
            if (gradient := param.grad) is None:
                continue
            total = self.held.get(id(param))
            if gradient.is_sparse and (total is None or total.is_sparse):
                part = widened(gradient) * float(factor) if factor else widened(torch.zeros_like(gradient))
                self.held[id(param)] = part if total is None else (total + part).coalesce()
                continue
            fresh.append(total is None)
            total = self._buffer(param) if total is None else total.to_dense() if total.is_sparse else total
            self.held[id(param)] = total
            gradients.append(gradient)
            totals.append(total)
        for shape in shapes(gradients, totals):
            shape.backend.add(
                Table(shape, [shape.pick(gradients), shape.pick(totals)], shape.pick(fresh)), factor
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

    def _buffer(self, param: Tensor) -> Tensor:
        buffer, dtype = self._buffers.get(id(param)), wide(param.dtype)
        wanted = param.shape, param.stride(), param.device, dtype
        if buffer is None or (buffer.shape, buffer.stride(), buffer.device, buffer.dtype) != wanted:
            buffer = self._buffers[id(param)] = torch.empty_like(param, dtype=dtype)
        return buffer
