"""A run saved with torch's optimizer goes on with ours, and the reverse. Stock torch is the reference."""

import copy

import pytest
import torch
from torch import nn

import surestep
from tests.support.optimizers import every_optimizer

pytestmark = [
    every_optimizer,
    pytest.mark.parametrize(
        ("first", "second"), [("stock", "ours"), ("ours", "stock")], ids=["to-ours", "to-torch"]
    ),
]


def build(whose, kind, saved=True):
    """The run that resumes starts from other weights and default options."""
    torch.manual_seed(saved)
    model = nn.Linear(3, 2)
    return model, getattr(kind, whose)(model.parameters(), **({"lr": 0.05, **kind.options} if saved else {}))


def loss(model, at):
    return model(torch.arange(3.0).add(at).sin()).square().sum()


def train(model, optimizer, steps):
    for at in steps:
        optimizer.zero_grad()
        loss(model, at).backward()
        optimizer.step()


def assert_ends_as_stock_torch(model, kind):
    expected, optimizer = build("stock", kind)
    train(expected, optimizer, range(6))
    torch.testing.assert_close(model.state_dict(), expected.state_dict())


def test_through_the_optimizers_state_dict(first, second, kind):
    old, new = build(first, kind), build(second, kind, saved=False)
    train(*old, range(3))
    for part, saved in zip(new, old, strict=True):
        part.load_state_dict(copy.deepcopy(saved.state_dict()))
    train(*new, range(3, 6))
    assert_ends_as_stock_torch(new[0], kind)


def test_through_save_and_load(first, second, kind, tmp_path):
    model, optimizer = build(first, kind)
    stepper = surestep.Stepper(model, optimizer)
    for at in range(6):
        if at == 3:
            surestep.save(tmp_path / "run.pt", stepper)
            model, optimizer = build(second, kind, saved=False)
            stepper = surestep.Stepper(model, optimizer)
            surestep.load(tmp_path / "run.pt", stepper)
        stepper.step(loss(model, at))
    assert_ends_as_stock_torch(model, kind)


@pytest.mark.slow
def test_through_accelerates_save_state(first, second, kind, tmp_path):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    train(*accelerator.prepare(*build(first, kind)), range(3))
    accelerator.save_state(tmp_path)

    accelerator = Accelerator(cpu=True)
    model, optimizer = accelerator.prepare(*build(second, kind, saved=False))
    accelerator.load_state(tmp_path)
    train(model, optimizer, range(3, 6))
    assert_ends_as_stock_torch(model, kind)
