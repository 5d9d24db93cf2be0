"""Arithmetic on single numbers gives the same bits on floats, on tensors and in a GPU's launch."""

import math
import random

import pytest
import torch
from torch import Tensor

from surestep.kernels.records import Reason
from surestep.training import tallies

AWKWARD = 0.0, 0.0, 1.0, 3.0, 0.1, -2.5, 1e-300, 1e300, math.inf, math.nan


@pytest.mark.parametrize(
    ("function", "count"), [(tallies.usable, 1), (tallies.added, 7), (tallies.closed, 6)]
)
def test_any_mixture_of_tensors_and_floats_gives_what_python_does(backend, function, count):
    chance = random.Random(0)
    for _ in range(25):
        numbers = chance.choices(AWKWARD, k=count)
        numbers[2:3] = [chance.choice([0.0, 0.0, 2.0]) for _ in numbers[2:3]]  # a count of overflows
        mixed = [torch.tensor(x, dtype=torch.float64) if chance.random() < 0.7 else x for x in numbers]
        for found, expected in zip(function(*mixed), function(*numbers), strict=True):
            # Dividing by 0 has to give something that is not finite, and it does not matter what.
            assert float(found) == expected or not (math.isfinite(found) or math.isfinite(expected)), numbers


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_a_window_by_hand_and_what_the_host_knows_stays_there(backend, dtype):
    sums = tallies.added(0.0, 0.0, 0.0, 0.0, torch.tensor([1.5], dtype=dtype), 3.0, 0.0)
    assert [isinstance(each, Tensor) for each in sums] == [True, False, False, False]
    sums = tallies.added(*sums, torch.tensor(math.nan), torch.tensor(0), torch.tensor(True))
    sums = tallies.added(*sums, torch.tensor(0.5), torch.tensor(1, dtype=torch.int32), 0.0)
    assert list(map(float, tallies.closed(*sums[:3], 2.0, 8.0, True))) == [1 / 16, Reason.NONE, 1.25]
    assert float(sums[3]) == 2
