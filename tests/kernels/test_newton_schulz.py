import pytest
import torch

from surestep.kernels.newton_schulz import Workspace, orthogonalize_
from surestep.optim.muon.options import POLAR_EXPRESS
from tests.support.muon import DEFAULT, error, orthogonalized

STEPS = {"default": DEFAULT, "polar express": POLAR_EXPRESS, "seven": DEFAULT[:1] * 7, "one": DEFAULT[:1]}


def spread(rows, columns, decades):
    side = min(rows, columns)
    u, v = (torch.linalg.qr(torch.randn(size, side))[0] for size in (rows, columns))
    return u * torch.logspace(0, -decades, side) @ v.T


def iterated(matrix, steps=DEFAULT, dtype=torch.float32):
    stack = torch.stack([matrix, -3 * matrix])
    orthogonalize_(stack, steps, 1e-7, dtype, 2.0, Workspace())
    return torch.stack([stack[0], -stack[1]]) / 2


@pytest.mark.parametrize("decades", [1, 4, 8])
@pytest.mark.parametrize("steps", STEPS.values(), ids=STEPS)
@pytest.mark.parametrize("shape", [(1, 7), (24, 24), (40, 30), (32, 128), (389, 389), (620, 385)], ids=str)
def test_fp32_is_within_a_thousandth_of_float64(shape, steps, decades):
    matrix = spread(*shape, decades)
    assert error(iterated(matrix, steps), orthogonalized(matrix, steps)) < 1e-3


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("size", [1e-5, 1e8])
def test_half_precision_stays_near_at_any_scale(dtype, size):
    matrix = spread(16, 64, 2) * size
    assert error(iterated(matrix, dtype=dtype), orthogonalized(matrix)) < 0.1


def test_zeros_stay_zeros_and_rank_one_stays_bounded():
    assert not iterated(torch.zeros(8, 32)).any()
    matrix = torch.outer(torch.randn(32), torch.randn(256))
    for steps in STEPS.values():
        assert error(iterated(matrix, steps), orthogonalized(matrix, steps)) < 0.05


def test_polar_express_brings_every_singular_value_near_one():
    values = torch.logspace(-2.7, 0, 1000, dtype=torch.float64)
    for a, b, c in POLAR_EXPRESS:
        values = a * values + b * values**3 + c * values**5
    assert (values - 1).abs().max() < 0.15


def test_autocast_changes_nothing():
    matrix = spread(16, 64, 2)
    with torch.autocast("cpu", torch.bfloat16):
        inside = iterated(matrix)
    assert torch.equal(inside, iterated(matrix))
