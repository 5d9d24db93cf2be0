"""Finding the tensors in a batch, and the values in a tensor that are not finite."""

from __future__ import annotations

import enum
import math
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from surestep.common.containers import members
from surestep.common.torch_private import sparse_values
from surestep.parallel.shards import local


class Bad(enum.Flag):
    NONE = 0
    NAN = enum.auto()
    INF = enum.auto()
    MINUS_INF = enum.auto()

    def __str__(self) -> str:
        return "NaN" if self & Bad.NAN else "inf" if self & Bad.INF else "-inf"


def tensors_in(value: Any, path: str = "batch", seen: set[int] | None = None) -> Iterator[tuple[str, Tensor]]:
    """Each tensor in some containers, with the expression that reaches it."""
    if isinstance(value, Tensor):
        yield path, value
        return
    seen = set() if seen is None else seen
    if id(value) in seen or callable(value) or isinstance(value, ModuleType):
        return
    seen.add(id(value))
    parts = members(value)
    for key, part in (getattr(value, "__dict__", {}) if parts is None else parts).items():
        step = f"[{key!r}]" if isinstance(value, Mapping) or isinstance(key, int) else f".{key}"
        yield from tensors_in(part, path + step, seen)


def operands(*values: Any) -> list[Tensor]:
    """The tensors among an operation's arguments or results, where lists do not nest."""
    flat = (each for value in values for each in (value if isinstance(value, list | tuple) else [value]))
    return [each for each in flat if isinstance(each, Tensor)]


def plain(tensor: Tensor) -> Tensor | None:
    """The dense tensor that holds its values on this rank. None for a kind that hides them."""
    tensor = local(tensor)
    if tensor.is_sparse or tensor.is_nested or tensor.layout == torch.sparse_csr:
        tensor = sparse_values(tensor) if tensor.is_sparse else tensor.values()
    wraps = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return None if wraps or tensor.layout != torch.strided or tensor.is_meta else tensor


def memory(tensor: Tensor) -> torch.UntypedStorage | None:
    """What it shares with its views."""
    values = plain(tensor)
    return None if values is None else values.untyped_storage()


def extremes(tensor: Tensor) -> tuple[float, float]:
    values = plain(tensor)
    if values is None or not (values.is_floating_point() or values.is_complex()):
        return 0.0, 0.0
    if not (values.numel() and values.untyped_storage().size()):  # FSDP2 frees the weights that it gathered
        return 0.0, 0.0
    values = values.detach()
    values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
    low, high = torch.stack(torch.aminmax(values.float() if values.itemsize == 1 else values)).tolist()
    return low, high


def bad_in(tensor: Tensor) -> Bad:
    """A NaN hides any infinity beside it."""
    low, high = extremes(tensor)
    if math.isnan(low):
        return Bad.NAN
    return (Bad.INF if high == math.inf else Bad.NONE) | (Bad.MINUS_INF if low == -math.inf else Bad.NONE)
