"""On the CPU, a stepper keeps its books in Python floats."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import surestep
from tests.support.steppers import batches, mlp, mse


class Counting(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += 1
        return func(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("loss_scale", "weight", "most"),
    [(None, 1, 6), (surestep.DynamicLossScale(), torch.tensor(3), 8)],
    ids=["plain", "dynamic scale and tensor weight"],
)
def test_a_step_adds_few_torch_operations_to_the_passes(monkeypatch, loss_scale, weight, most):
    monkeypatch.setenv("SURESTEP_BACKEND", "cpu")
    model, (batch,), seed = mlp(), batches(1), torch.ones(())
    stepper = surestep.Stepper(model, surestep.AdamW(model.parameters()), clip_norm=1, loss_scale=loss_scale)
    stepper.step(mse(model, batch), weight)
    with Counting() as ours:
        with stepper.forward():
            loss = mse(model, batch)
        assert stepper.step(loss, weight).applied
    with Counting() as passes:
        mse(model, batch).backward(seed)
    assert ours.count - passes.count <= most
