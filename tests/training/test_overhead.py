"""A stepper's own arithmetic is on Python floats on the CPU, and takes few launches on a GPU."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import surestep
from tests.support import fake_gpu
from tests.support.steppers import batches, mlp, mse


class Counting(TorchDispatchMode):
    count = launches = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += 1
        self.launches += not (func.is_view or func.overloadpacket is torch.ops.aten.empty)
        return func(*args, **kwargs or {})


cases = pytest.mark.parametrize(
    ("loss_scale", "weight", "most"),
    [(None, 1, 6), (surestep.DynamicLossScale(), torch.tensor(3), 8)],
    ids=["plain", "dynamic scale and tensor weight"],
)


@cases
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


@cases
def test_on_a_gpu_it_adds_as_few_launches_to_those_of_the_update(loss_scale, weight, most):
    with fake_gpu.recording_launches("cpu") as launched:
        model, (batch,), seed = mlp(), batches(1), torch.ones(())
        stepper = surestep.Stepper(
            model, surestep.AdamW(model.parameters()), clip_norm=1, loss_scale=loss_scale
        )
        stepper.backward(mse(model, batch))
        stepper.optimizers[0].step()  # makes the state. No decision can be read, since no kernel runs
        stepper.discard()
        launched.clear()
        with Counting() as ours:
            stepper.step(mse(model, batch), weight)
    with Counting() as passes:
        mse(model, batch).backward(seed)
    names = [kernel.program.__name__ for kernel, _ in launched]
    assert ours.launches - passes.launches + names.count("compute") <= most
