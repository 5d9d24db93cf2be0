"""The decision's limit on the norm, on every back end, against numbers worked out by hand."""

import math

import pytest
import torch

from surestep.kernels.choice import backend_for
from surestep.kernels.records import Clip, Decision, Reason, SpikeLimit


def decided(limit, squares=36.0, veto=Reason.NONE):
    """The true norm is half the root of `squares`: 3, unless given. Clipping by value leaves it 0.5."""
    sums = torch.tensor([[squares, 1.0]], dtype=torch.float64)
    return Decision.read(backend_for(sums.device).decide([sums], 0.5, veto, Clip(0.1, 2.0, 1.0), limit))


@pytest.mark.parametrize(
    "number", [float, lambda x: torch.tensor(x, dtype=torch.float64)], ids=["host", "device"]
)
@pytest.mark.parametrize(
    ("at_the_limit", "full", "counted", "weight"),
    [(3.0, 4.0, 4, 1), (1.5, 4.0, 1, 1), (3.0, 4.0, 16, 1), (0.375, 4.0, 4, 8), (6.0, 16.0, 4, 0.25)],
    ids=["full", "short", "long", "sum", "short-sum"],
)
def test_a_norm_above_the_limit_is_a_spike(backend, number, at_the_limit, full, counted, weight):
    limit = SpikeLimit(at_the_limit, full, number(counted), number(weight))
    assert decided(limit).reason == Reason.NONE
    spike = decided(limit._replace(norm=at_the_limit * (1 - 1e-12)))
    assert (spike.reason, spike.norm) == (Reason.SPIKE, 3.0)


def test_every_other_reason_comes_before_a_spike(backend):
    low = SpikeLimit(1e-3)
    assert decided(low, math.inf).reason == decided(low, math.nan).reason == Reason.GRADIENT
    assert decided(low, veto=Reason.LOSS).reason == Reason.LOSS
    assert decided(SpikeLimit(1e-3, 4.0, 0.0, 0.0), veto=Reason.EMPTY).reason == Reason.EMPTY
    assert decided(SpikeLimit(), 1e60).reason == Reason.NONE
