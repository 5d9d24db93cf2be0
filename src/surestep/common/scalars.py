"""Single numbers, which are Python floats unless only a GPU knows them. Then they are 0-dim float64 tensors.

Arithmetic that is written with these functions serves both. On floats it costs no torch operation, and
`kernels/scalars.py` traces it into one launch for a GPU.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

Number = float | Tensor
Arithmetic = Callable[..., tuple[Any, ...]]  # from numbers to numbers

_PLAIN = int, float  # anything else is a tensor, or a tracer's stand-in for one


def where(condition: bool | Tensor, chosen: Number, otherwise: Number) -> Any:
    if isinstance(condition, _PLAIN):
        return chosen if condition else otherwise
    return torch.where(condition, chosen, otherwise)


def weighted(value: Number, weight: Number) -> Any:
    """Their product. Weight 0 drops a value even if it is NaN."""
    return where(weight == 0, 0.0, weight * value)


def divide(numerator: Number, denominator: Number) -> Number:
    """Not finite where the denominator is 0. Python would raise."""
    return math.nan if isinstance(denominator, _PLAIN) and not denominator else numerator / denominator


def is_finite(value: Number) -> bool | Tensor:
    return (-math.inf < value) & (value < math.inf)


def clamp(value: Number, low: float, high: float) -> Number:
    return min(max(value, low), high) if isinstance(value, _PLAIN) else value.clamp(low, high)


def on_device(value: Number, device: torch.device) -> Tensor:
    """As a tensor. A float is filled in, since a copy would wait for the device."""
    if isinstance(value, Tensor):
        return value.to(device)
    return torch.full((), value, dtype=torch.float64, device=device)


def filled_like(tensor: Tensor, value: Number) -> Tensor:
    """`value` in the shape, dtype and device of a one-element tensor. It is infinite if it does not fit."""
    if isinstance(value, Tensor):
        return value.to(tensor.dtype).to(tensor.device).view(tensor.shape)
    value = math.inf if value > _largest(tensor.dtype) else value
    return torch.full(tensor.shape, value, dtype=tensor.dtype, device=tensor.device)


@cache
def _largest(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).max
