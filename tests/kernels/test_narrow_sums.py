"""Sums in bf16, which are rounded stochastically."""

import math

import pytest
import torch
from torch import nn

from surestep.optim.sums import NarrowSums


def summed(gradients, factor=1.0, dtype=torch.bfloat16):
    param, sums = nn.Parameter(torch.zeros_like(gradients[0], dtype=dtype)), NarrowSums()
    for sums.turn, gradient in enumerate(gradients):
        sums.add_pairs([(param, gradient)], factor)
    return sums.held[id(param)]


def test_gradients_that_nearest_rounding_would_lose_count_on_average(backend):
    ones = torch.ones(4096, dtype=torch.bfloat16)
    total = summed([256 * ones, *[ones / 4] * 8])
    assert total.dtype == torch.bfloat16
    # Each of 8 roundings adds 2 with a chance of 1 in 8, independently.
    variance = 8 * 4 * (1 / 8) * (7 / 8)
    assert total.double().mean().item() == pytest.approx(258, abs=4 * math.sqrt(variance / 4096))
    assert total.double().var().item() == pytest.approx(variance, rel=0.15)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_back_end_rounds_to_the_same_bits(backend, monkeypatch, dtype):
    gradients = [each.t() for each in torch.randn(3, 37, 41).to(dtype)]
    found = summed(gradients, 0.3, dtype)
    monkeypatch.setenv("SURESTEP_BACKEND", "reference")
    assert torch.equal(found, summed(gradients, 0.3, dtype))
    torch.testing.assert_close(
        found.double(), 0.3 * sum(map(torch.Tensor.double, gradients)), atol=0.03, rtol=0
    )


def test_what_is_not_finite_stays_so_unless_the_factor_is_zero(backend):
    bad = torch.tensor([math.nan, math.inf, -math.inf, 1] * 9, dtype=torch.float16)
    torch.testing.assert_close(summed([bad], dtype=bad.dtype), bad.bfloat16(), equal_nan=True)
    assert not summed([bad], 0.0, bad.dtype).any()


def test_only_half_parameters_get_narrow_sums(backend):
    half, full, sums = nn.Parameter(torch.zeros(3).bfloat16()), nn.Parameter(torch.zeros(3)), NarrowSums()
    for _ in range(2):
        sums.add_pairs([(half, torch.ones(3)), (full, torch.full((3,), 257.0))])
    torch.testing.assert_close(sums.held[id(half)], torch.full((3,), 2.0).bfloat16(), rtol=0, atol=0)
    torch.testing.assert_close(sums.held[id(full)], torch.full((3,), 514.0), rtol=0, atol=0)


def test_a_sum_that_is_put_is_rounded_without_bias(backend):
    param, sums = nn.Parameter(torch.zeros(4096).bfloat16()), NarrowSums()
    sums.put(param, torch.full((4096,), 256.5))
    assert sums.held[id(param)].double().mean().item() == pytest.approx(256.5, abs=0.06)
