"""Where tensors lie in memory, and which of them overlap."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from surestep.kernels.choice import PLAIN_TYPES
from surestep.kernels.table import address_of
from surestep.parallel.shards import any_sharded, local


def is_plain(tensor: Tensor) -> bool:
    return type(tensor) in PLAIN_TYPES and tensor.layout == torch.strided


def start_addresses(tensors: Sequence[Tensor]) -> list[Any]:
    """None for a tensor that has no storage. No kernel will touch that."""
    try:
        return list(map(address_of, tensors))
    except RuntimeError:
        return [tensor.data_ptr() if is_plain(tensor) else None for tensor in tensors]


def overlapping(tensors: list[Tensor]) -> set[int]:
    """The positions of the tensors that share memory with another."""
    tensors = list(map(local, tensors)) if any_sharded(tensors) else tensors
    starts = start_addresses(tensors)
    spans = sorted((start, start + tensors[row].nbytes, row) for row, start in enumerate(starts) if start)
    rows: set[int] = set()
    reach, owner = 0, -1
    for start, stop, row in spans:
        if start < min(reach, stop):
            rows |= {row, owner}
        if stop > reach:
            reach, owner = stop, row
    return rows
