"""The checks on what a micro-batch brings: its loss and its weight."""

from __future__ import annotations

import math
from collections.abc import Callable
from numbers import Real
from typing import Any, TypeVar

from torch import Tensor

from surestep.parallel.shards import whole
from surestep.training import tallies
from surestep.training.parameter_index import ParameterIndex

Batch = TypeVar("Batch")
LossFunction = Callable[[Batch], Tensor | tuple[Tensor, float | Tensor]]


def loss_and_weight(result: Any) -> tuple[Tensor, float | Tensor]:
    """What a loss function returned, as a loss and its sample weight."""
    return result if isinstance(result, tuple) and len(result) == 2 else (result, 1.0)


def checked_weight(weight: object, index: ParameterIndex) -> float | Tensor:
    """The weight as a float; or as a float64 tensor, if reading it would mean waiting for the device."""
    if isinstance(weight, Tensor) and weight.ndim == 0 and not weight.is_complex():
        weight = whole(weight)
        if weight.requires_grad:
            raise ValueError(
                "weight: it requires grad, so it looks like a second loss; add several losses up first, "
                "or detach it if it does count samples"
            )
        if index.defers and weight.device.type == index.home.type:
            return tallies.usable(weight.to(index.home))[0]
        weight = weight.item()
    if not (isinstance(weight, (float, int, Real)) and 0 <= float(weight) < math.inf):
        given = f"a tensor of shape {tuple(weight.shape)}" if isinstance(weight, Tensor) else repr(weight)
        raise ValueError(
            f"weight={given}: must be one finite number, not negative: the samples or tokens of the loss"
        )
    return float(weight)


def check_loss(loss: object) -> None:
    if not isinstance(loss, Tensor):
        raise ValueError(
            f"loss: got a {type(loss).__name__}; give one tensor, and add several losses up first"
        )
    if loss.numel() != 1 or not loss.is_floating_point():
        raise ValueError(
            f"loss: got a {loss.dtype} tensor of shape {tuple(loss.shape)}; give the micro-batch's mean, "
            "as one floating-point element"
        )
