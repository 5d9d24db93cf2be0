"""A run saved with torch's optimizer goes on with ours, and the reverse. Stock torch is the reference."""

import copy

import pytest
import torch
from torch import nn

import surestep

OPTIONS = {
    "AdamW": {"lr": 0.05, "weight_decay": 0.1},
    "Adam": {"lr": 0.05, "weight_decay": 0.1, "amsgrad": True},
    "SGD": {"lr": 0.05, "momentum": 0.9, "dampening": 0.2},
}

pytestmark = [
    pytest.mark.parametrize("name", OPTIONS),
    pytest.mark.parametrize(
        ("first", "second"), [(torch.optim, surestep), (surestep, torch.optim)], ids=["to-ours", "to-torch"]
    ),
]


def build(library, name, saved=True):
    """The run that resumes starts from other weights and default options."""
    torch.manual_seed(saved)
    model = nn.Linear(3, 2)
    return model, getattr(library, name)(model.parameters(), **(OPTIONS[name] if saved else {}))


def loss(model, at):
    return model(torch.arange(3.0).add(at).sin()).square().sum()


def train(model, optimizer, steps):
    for at in steps:
        optimizer.zero_grad()
        loss(model, at).backward()
        optimizer.step()


def assert_ends_as_stock_torch(model, name):
    expected, optimizer = build(torch.optim, name)
    train(expected, optimizer, range(6))
    torch.testing.assert_close(model.state_dict(), expected.state_dict())


def test_through_the_optimizers_state_dict(first, second, name):
    old, new = build(first, name), build(second, name, saved=False)
    train(*old, range(3))
    for part, saved in zip(new, old, strict=True):
        part.load_state_dict(copy.deepcopy(saved.state_dict()))
    train(*new, range(3, 6))
    assert_ends_as_stock_torch(new[0], name)


def test_through_save_and_load(first, second, name, tmp_path):
    model, optimizer = build(first, name)
    stepper = surestep.Stepper(model, optimizer)
    for at in range(6):
        if at == 3:
            surestep.save(tmp_path / "run.pt", stepper)
            model, optimizer = build(second, name, saved=False)
            stepper = surestep.Stepper(model, optimizer)
            surestep.load(tmp_path / "run.pt", stepper)
        stepper.step(loss(model, at))
    assert_ends_as_stock_torch(model, name)


@pytest.mark.slow
def test_through_accelerates_save_state(first, second, name, tmp_path):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    train(*accelerator.prepare(*build(first, name)), range(3))
    accelerator.save_state(tmp_path)

    accelerator = Accelerator(cpu=True)
    model, optimizer = accelerator.prepare(*build(second, name, saved=False))
    accelerator.load_state(tmp_path)
    train(model, optimizer, range(3, 6))
    assert_ends_as_stock_torch(model, name)
