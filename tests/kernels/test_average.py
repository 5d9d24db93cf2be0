"""The average's arithmetic, as a stream of the update and as a pass of its own."""

import math

import pytest
import torch

import surestep
from surestep.kernels.records import Decision, Reason
from surestep.optim.adapters import adapt
from surestep.optim.averaging import Average, Averaging
from surestep.update import stages
from tests.support.steppers import assert_identical

INF, NAN = math.inf, math.nan
APPLY, SKIP = (torch.tensor(Decision(why), dtype=torch.float64) for why in (Reason.NONE, Reason.GRADIENT))
STORAGE = [
    (torch.float32, "fp32", "fp32"),
    (torch.float16, "fp32", "fp32"),
    (torch.float16, "none", "fp32"),
    (torch.bfloat16, "split", "int8"),
    (torch.bfloat16, "none", "bf16"),
]


@pytest.mark.parametrize(("dtype", "master", "moments"), STORAGE, ids=str)
def test_both_passes_follow_the_stored_weight_and_leave_the_update_as_it_was(backend, dtype, master, moments):
    start, gradients = torch.randn(1100).to(dtype), torch.randn(3, 1100).to(dtype)
    ends = []
    for joined in True, False:
        param, average = torch.nn.Parameter(start.clone()), Average(start.float().clone())
        adapter, expected = (
            adapt(surestep.AdamW([param], 0.01, master=master, moments=moments)),
            start.float(),
        )
        for gradient, decision in zip(gradients, (APPLY, SKIP, APPLY), strict=True):
            param.grad, averaging = gradient, Averaging([param], [average], 0.3)
            tables = adapter.gather({})._replace(averaging=averaging if joined else None)
            stages.apply([tables], decision, deferred=True)
            if not joined:
                averaging.finish(adapter.stored, decision)
            if decision is APPLY:
                expected = expected + (adapter.full_value(param).float() - expected) * 0.3
            assert_identical(average.value, expected)
        ends.append(adapter.optimizer.state_dict()["state"] | {"weight": param})
    assert_identical(*ends)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_equal_elements_stay_and_what_is_not_finite_starts_again(backend, dtype):
    weight = torch.tensor([0.1, INF, -INF, 2, 2, 1e-9, 4], dtype=dtype)
    average = Average(torch.tensor([0.1, INF, -INF, NAN, INF, 1e9, 8], dtype=dtype))
    Averaging([weight], [average], 0.25).finish(lambda _: None, APPLY)
    assert_identical(average.value, torch.tensor([0.1, INF, -INF, 2, 2, 7.5e8, 7], dtype=dtype))
    Averaging([weight], [average], 1.0).finish(lambda _: None, APPLY)
    assert_identical(average.value, weight)
