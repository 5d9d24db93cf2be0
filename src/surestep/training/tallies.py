"""The arithmetic on a window's loss and sample weight. On a GPU each function is one launch."""

from __future__ import annotations

import math

from torch import Tensor

from surestep.common.scalars import Number, divide, is_finite, weighted, where
from surestep.kernels.records import Reason
from surestep.kernels.scalars import one_launch


@one_launch
def usable(weight: Number) -> tuple[Number]:
    """NaN, which makes the update a skip, for a weight that the host would have refused."""
    return (where((weight >= 0) & is_finite(weight), weight, math.nan),)


@one_launch
def added(
    losses: Number,
    weights: Number,
    overflows: Number,
    weighty: Number,
    loss: Number,
    weight: Number,
    overflow: Number,
) -> tuple[Number, Number, Number, Number]:
    """A window's four sums, with one more micro-batch in them. The last counts those of positive weight."""
    overflows = overflows + ((overflow != 0) & (weight != 0))
    return losses + weighted(loss, weight), weights + weight, overflows, weighty + (weight > 0)


@one_launch
def closed(
    losses: Number, weights: Number, overflows: Number, divisor: Number, scale: Number, mean: Number
) -> tuple[Number, int | Tensor, Number]:
    """The factor that makes the held gradients true, the `Reason` to skip or 0, and the mean loss."""
    empty = weights == 0
    factor = where(empty, 1.0, divide(divisor, where(mean != 0, scale * weights, scale)))
    veto = where(is_finite(losses), empty * Reason.EMPTY, Reason.LOSS)
    return factor, where(overflows > 0, Reason.GRADIENT, veto), divide(losses, weights)
