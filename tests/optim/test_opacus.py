"""Opacus ignores `.grad`. It works where nothing is done to that, and is refused elsewhere."""

import math

import opacus
import pytest
import torch
from torch import nn

import surestep
from surestep.integrations.apex import amp

pytestmark = pytest.mark.filterwarnings("ignore:Full backward hook")

X = torch.tensor([[1.0], [3.0]])


def private():
    """Without noise, the gradients 1 and 3 are clipped to 1 and 2. So an update is -1.5."""
    layer = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(layer.weight)
    inner = torch.optim.SGD(layer.parameters(), lr=1)
    options = {"noise_multiplier": 0, "max_grad_norm": 2, "expected_batch_size": 2}
    return layer.weight, opacus.GradSampleModule(layer), opacus.optimizers.DPOptimizer(inner, **options)


@pytest.mark.parametrize("way", ["stepper", "guarded_step"])
def test_a_plain_loop_updates_and_skips(way):
    weight, model, optimizer = private()
    stepper = surestep.Stepper(model, optimizer)
    for factor in 1, math.inf, 1:
        loss = model(X * factor).mean()
        if way == "stepper":
            outcome = stepper.step(loss, weight=3)
        else:
            loss.backward()
            outcome = surestep.guarded_step(optimizer)
        optimizer.zero_grad()
        assert outcome.applied == (factor == 1)
    assert weight.item() == pytest.approx(-3)


@pytest.mark.parametrize(
    "options",
    [
        {"loss_scale": 8},
        {"clip_norm": 1},
        {"clip_value": 1},
        {"accumulate": 2},
        {"precision": "bf16-true"},
        {"spikes": True},
    ],
    ids=min,
)
def test_a_stepper_refuses_what_would_be_lost(options):
    weight, model, optimizer = private()
    with pytest.raises(ValueError, match="DPOptimizer"):
        surestep.Stepper(model, optimizer, **options)
    assert weight.dtype == torch.float32


LATER = {
    "accumulate": lambda stepper: setattr(stepper, "accumulate", 2),
    "clip_norm": lambda stepper: setattr(stepper, "clip_norm", 1),
    "hook": lambda stepper: stepper.register_gradient_hook(print),
}


@pytest.mark.parametrize("change", LATER.values(), ids=LATER)
def test_also_if_that_comes_later(change):
    weight, model, optimizer = private()
    stepper = surestep.Stepper(model, optimizer)
    change(stepper)
    with pytest.raises(ValueError, match="DPOptimizer"):
        for _ in range(2):
            stepper.step(model(X).mean())
    assert weight.item() == 0


def test_so_do_the_other_ways_in():
    weight, model, optimizer = private()
    model(X).mean().backward()
    for attempt in (
        lambda: surestep.guarded_step(optimizer, loss_scale=8),
        lambda: surestep.guarded_step(optimizer, clip_norm=1),
        lambda: surestep.Stepper(model, optimizer).run([X], model, quarantine=print),
        lambda: surestep.cast(model, optimizer, "bf16-true"),
        lambda: amp.initialize(model, optimizer, opt_level="O1"),
    ):
        with pytest.raises(ValueError, match="DPOptimizer"):
            attempt()
    assert weight.item() == 0
