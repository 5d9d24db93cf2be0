"""Patches of `step` that only pass it on must cost no extra pass over the gradients, and a GPU no wait."""

from functools import wraps

import pytest
import torch
from torch import nn

import surestep
from surestep.integrations.apex import amp, optimizers
from surestep.optim.adapters import base
from tests.support.apex import backward, fresh_amp, point, update  # noqa: F401
from tests.support.fake_gpu import unreadable
from tests.support.steppers import Point

kinds = pytest.mark.parametrize("kind", [optimizers.FusedAdam, optimizers.FusedSGD, surestep.AdamW])


@pytest.fixture
def extra_passes(monkeypatch):
    """Gets an entry whenever the gradients are unscaled and clipped outside the fused kernel."""
    passes, multiply = [], base.multiply_gradients
    monkeypatch.setattr(base, "multiply_gradients", lambda *given: passes.append(multiply(*given)))
    return passes


def under_amp(kind, scheduled, device="cpu"):
    model = nn.Linear(1, 1, bias=False, device=device)
    optimizer = kind(model.parameters(), lr=0.25)
    if scheduled == "before":
        torch.optim.lr_scheduler.StepLR(optimizer, 1)
    amp.initialize(model, optimizer, opt_level="O2", loss_scale=8)
    if scheduled == "after":
        torch.optim.lr_scheduler.StepLR(optimizer, 1)
    return model, optimizer


@kinds
@pytest.mark.parametrize("scheduled", [None, "before", "after"])
def test_amp_and_a_stepper_after_it_update_in_one_pass(kind, scheduled, extra_passes):
    model, optimizer = under_amp(kind, scheduled)
    nn.init.zeros_(model.weight)
    update(model(torch.ones(1)).sum(), optimizer)
    assert model.weight.item() == -0.25
    surestep.Stepper(model, optimizer, loss_scale=8, clip_norm=1).step(model(torch.full((1,), 4.0)).sum())
    assert model.weight.item() == pytest.approx(-0.5, abs=1e-3)
    assert not extra_passes


@kinds
@pytest.mark.parametrize("scheduled", [None, "before", "after"])
def test_a_stepper_after_amp_never_reads_the_device(kind, scheduled):
    with unreadable() as device:
        model, optimizer = under_amp(kind, scheduled, device)
        stepper = surestep.Stepper(model, optimizer, loss_scale=8, clip_norm=1)
        assert stepper.step(model(torch.ones(1, device=device)).sum()) is not None


def test_amps_step_does_not_wait(gpu, no_waiting):
    model, optimizer = under_amp(optimizers.FusedSGD, None, gpu)
    nn.init.zeros_(model.weight)
    for _ in range(2):
        optimizer.zero_grad()
        backward(model(torch.ones(1, device=gpu)).sum(), optimizer)
        with no_waiting():
            optimizer.step()
    assert model.weight.item() == -0.5


@pytest.mark.parametrize("kind", [optimizers.FusedAdam, surestep.AdamW])
def test_a_stepper_after_amp_saves_lean_moments_as_they_are_stored(kind):
    model = nn.Linear(64, 64, bias=False)
    optimizer = kind([{"params": [model.weight], "moments": "int8"}])
    amp.initialize(model, optimizer, opt_level="O2")
    stepper = surestep.Stepper(model, optimizer, loss_scale=8)
    stepper.step(model(torch.ones(64)).sum())
    assert stepper.state_dict()["optimizers"][0]["state"]["weight"]["exp_avg"].dtype == torch.int8
    assert optimizer.state_dict()["state"][0]["exp_avg"].dtype == torch.float32


@pytest.mark.slow
@pytest.mark.filterwarnings("error:Detected call")
def test_mmengines_schedulers_count_the_steps_of_a_fused_update(extra_passes):
    schedulers = pytest.importorskip("mmengine.optim")
    model = Point()
    optimizer = surestep.SGD(model.parameters(), lr=1)
    scheduler = schedulers.ExponentialLR(optimizer, gamma=0.5)
    stepper = surestep.Stepper(model, optimizer, clip_norm=1, scheduler=scheduler)
    for _ in range(2):
        stepper.step(model(4))
    assert model.w.item() == pytest.approx(-1.5)
    assert optimizer._global_step == 1  # it starts at -1
    assert not extra_passes


@pytest.mark.parametrize("inner", ["scheduler", "amp"])
def test_a_users_wrapper_is_not_taken_for_the_patch_whose_marks_it_copied(inner):
    model, seen = Point(), []
    optimizer = surestep.SGD(model.parameters(), lr=1)
    if inner == "amp":
        amp.initialize(model, optimizer, opt_level="O0")
    else:
        torch.optim.lr_scheduler.StepLR(optimizer, 1)
    step = optimizer.step
    optimizer.step = wraps(step)(lambda: seen.append(model.w.grad.item()) or step())
    surestep.Stepper(model, optimizer, loss_scale=8).step(model(2))
    assert (seen, model.w.item()) == ([2], -2)
