"""Our optimizers when other code stands between a guarded update and their `step` or `state_dict`."""

import copy

import pytest
import torch
from torch import nn

import surestep
from tests.support.steppers import Point, assert_identical, batches, mlp, mse, value


def reading(base, seen):
    """A subclass whose `step` notes the gradient, and then doubles it."""

    class Reading(base):
        def step(self, closure=None):
            (param,) = self.param_groups[0]["params"]
            seen.append((param.grad.dtype, param.grad.item()))
            param.grad.mul_(2)
            return super().step(closure)

    return Reading


@pytest.mark.parametrize("precision", ["fp32", "bf16-true", "fp16-true"])
@pytest.mark.parametrize("accumulate", [1, 3])
@pytest.mark.parametrize("kind", ["ours", "foreign in MasterWeights"])
def test_a_replaced_step_reads_and_edits_the_true_gradient(backend, kind, precision, accumulate):
    model, seen = Point(), []
    if kind == "ours":
        optimizer = reading(surestep.SGD, seen)(model.parameters(), lr=1)
    else:
        optimizer = reading(surestep.MasterWeights, seen)(torch.optim.SGD(model.parameters(), lr=1))
    stepper = surestep.Stepper(
        model, optimizer, precision=precision, accumulate=accumulate, loss_scale=64, clip_value=3
    )
    for gradient in 8, torch.inf, 0.5:
        for _ in range(accumulate):
            stepper.step(model(gradient))
    assert seen == [(torch.float32, pytest.approx(3)), (torch.float32, pytest.approx(0.5))]
    assert value(stepper) == pytest.approx(-7)


def test_a_replaced_step_leaves_a_half_gradient_half(backend):
    param = nn.Parameter(torch.zeros(1, dtype=torch.bfloat16))
    optimizer = reading(surestep.SGD, [])([param], lr=1)
    for _ in range(2):
        optimizer.zero_grad(set_to_none=False)
        param.sum().backward()
        surestep.guarded_step(optimizer)
        assert param.grad.dtype == torch.bfloat16
    assert param.item() == -4


@pytest.mark.parametrize("moments", ["bf16", "int8"])
def test_a_replaced_state_dict_is_called_and_resumes_exactly(backend, moments):
    class Noted(surestep.AdamW):
        note = "unset"

        def state_dict(self):
            return super().state_dict() | {"note": self.note}

        def load_state_dict(self, state_dict):
            self.note = state_dict["note"]
            super().load_state_dict(state_dict)

    def build(model):
        optimizer = Noted(model.parameters(), lr=0.1, master="split", moments=moments)
        return surestep.Stepper(model, optimizer, precision="bf16-true")

    def train(stepper, model, data):
        for batch in data:
            stepper.step(mse(model, batch, "bf16-true"))
        return stepper.fp32_weights()

    model, data = mlp(), batches(6)
    stepper = build(model)
    train(stepper, model, data[:3])
    stepper.optimizers[0].note = "saved"
    twin = copy.deepcopy(model)
    resumed = build(twin)
    resumed.load_state_dict(stepper.state_dict())
    assert resumed.optimizers[0].note == "saved"
    assert_identical(train(resumed, twin, data[3:]), train(stepper, model, data[3:]))


def test_a_parameter_that_changes_groups_gets_the_new_groups_master():
    model = Point(a=1.001, b=1.001)
    optimizer = surestep.SGD([{"params": [model.a]}, {"params": [model.b], "master": "none"}])
    surestep.cast(model, optimizer, "bf16-true")
    surestep.cast(model, optimizer, "fp32")
    first, second = optimizer.param_groups
    first["params"], second["params"] = second["params"], first["params"]
    surestep.cast(model, optimizer, "bf16-true")
    assert ["master" in optimizer.state.get(param, {}) for param in (model.a, model.b)] == [False, True]


@pytest.mark.parametrize(
    ("kind", "option"), [(surestep.RMSprop, {"momentum": 0.5}), (surestep.AdamW, {"amsgrad": True})]
)
def test_a_state_saved_just_after_an_option_adds_a_moment_resumes_exactly(monkeypatch, kind, option):
    monkeypatch.setenv("SURESTEP_BACKEND", "reference")
    model, data = mlp(), batches(4)
    stepper = surestep.Stepper(model, kind(model.parameters()))
    stepper.step(mse(model, data[0]))
    stepper.optimizers[0].param_groups[0].update(option)
    twin = copy.deepcopy(model)
    resumed = surestep.Stepper(twin, kind(twin.parameters()))
    resumed.load_state_dict(stepper.state_dict())
    for batch in data[1:]:
        stepper.step(mse(model, batch))
        resumed.step(mse(twin, batch))
    assert_identical(resumed.fp32_weights(), stepper.fp32_weights())
