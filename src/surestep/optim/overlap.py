"""Where tensors lie in memory, and which of them overlap."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from surestep.common.torch_private import is_zero_tensor
from surestep.kernels.memory import is_plain
from surestep.kernels.table import address_of
from surestep.parallel.shards import any_sharded, local


def start_addresses(tensors: Sequence[Tensor]) -> list[Any]:
    """None for a tensor that has no storage. No kernel will touch that."""
    try:
        return list(map(address_of, tensors))
    except RuntimeError:
        return [tensor.data_ptr() if is_plain(tensor) else None for tensor in tensors]


def overlapping(tensors: list[Tensor]) -> set[int]:
    """The positions of the tensors that have no memory of their own: it is shared, or they are bare zeros."""
    tensors = list(map(local, tensors)) if any_sharded(tensors) else tensors
    rows = _overlapping(tensors, start_addresses(tensors))
    if rows and not all(tensor.is_cpu or tensor.is_cuda for tensor in tensors):
        return _overlapping(tensors, _places(tensors))
    return rows


def _places(tensors: Sequence[Tensor]) -> list[int | None]:
    """Made-up addresses, with the storages far apart. On MPS `data_ptr()` is a handle plus an offset."""
    places: list[int | None] = []
    for tensor, start in zip(tensors, start_addresses(tensors), strict=True):
        offset = start and int(tensor.storage_offset()) * tensor.itemsize
        places.append(start and ((start - offset) << 64) + offset)
    return places


def _overlapping(tensors: Sequence[Tensor], starts: Sequence[Any]) -> set[int]:
    spans = sorted((start, start + tensors[row].nbytes, row) for row, start in enumerate(starts) if start)
    rows: set[int] = set()
    if len(spans) < len(starts):
        rows.update(row for row, start in enumerate(starts) if not start and is_zero_tensor(tensors[row]))
    reach, owner = 0, -1
    for start, stop, row in spans:
        if start < min(reach, stop):
            rows |= {row, owner}
        if stop > reach:
            reach, owner = stop, row
    return rows
