"""A model with dropout and batch norm, batches that carry their own faults, and what should come of them."""

import copy
from typing import NamedTuple

import torch
from torch import nn

import surestep
from tests.support.steppers import INF, NAN, flat

GUARD = surestep.SpikeGuard(deviations=0, ratio=8, warmup=2)
FAULTS = "loss", "gradient", "spike"


class Batch(NamedTuple):
    number: int
    inputs: torch.Tensor
    targets: torch.Tensor
    fault: str | None = None


def net(norm=True):
    middle = [nn.BatchNorm1d(6), nn.Dropout(0.3)] if norm else [nn.Dropout(0.3)]
    return nn.Sequential(nn.Linear(4, 6, bias=False), *middle, nn.Tanh(), nn.Linear(6, 2))


def data(count, faults, first=0):
    """Micro-batches of unequal sizes. `faults` has one of `FAULTS` for some of their numbers."""
    found = []
    for number in range(first, first + count):
        inputs, targets = torch.randn(4 + number % 5, 6).split([4, 2], dim=1)
        fault = faults.get(number)
        found.append(Batch(number, inputs * NAN if fault == "loss" else inputs, targets, fault))
    return found


def seeded(batches):
    """Each batch brings its random state, so that leaving one out does not change the others' dropout."""
    for batch in batches:
        torch.manual_seed(batch.number)
        yield batch


def loss_of(model, batch, dtype=torch.float32):
    outputs = model(batch.inputs.to(dtype))
    if batch.fault == "gradient":
        outputs.register_hook(lambda gradient: gradient * INF)
    outputs = outputs.to(torch.promote_types(dtype, torch.float32))
    return (outputs - batch.targets * (3000 if batch.fault == "spike" else 1)).square().mean()


def descent(model):
    return surestep.SGD(model.parameters(), lr=0.01, momentum=0.9)


def big_batch(model, windows, reduction="mean"):
    """Stock torch in float64 on the innocent batches of each window: the model, and each loss and weight."""
    model, seen = copy.deepcopy(model).double(), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    for window in windows:
        innocent = [batch for batch in window if not batch.fault]
        total = sum(loss_of(model, batch, torch.float64) * len(batch.inputs) for batch in seeded(innocent))
        weight = sum(len(batch.inputs) for batch in innocent)
        optimizer.zero_grad()
        (total / weight if reduction == "mean" else total).backward()
        optimizer.step()
        seen += [total.item() / weight, weight]
    return model, seen


def assert_near(found, wanted, tolerance=1e-5):
    found, wanted = flat(found), flat(wanted)
    assert (found - wanted).abs().max() < tolerance
