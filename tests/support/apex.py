"""What the tests of Apex's interface share."""

import sys

import pytest
import torch
from torch import nn

from surestep.integrations.apex import amp, install, optimizers
from tests.support.steppers import Point

LEVELS = ["O0", "O1", "O2", "O3"]

# Each optimizer, and stock torch's with the same arithmetic.
PAIRS = {
    "SGD": 2 * [lambda params: torch.optim.SGD(params, lr=0.05, momentum=0.9, weight_decay=1e-4)],
    "Adam": 2 * [lambda params: torch.optim.Adam(params, lr=0.01)],
    "NpuFusedAdamW": [
        lambda params: optimizers.NpuFusedAdamW(params, lr=0.01),
        lambda params: torch.optim.AdamW(params, lr=0.01),
    ],
    "FusedAdam": [
        lambda params: optimizers.FusedAdam(params, lr=0.01, weight_decay=0.1),
        lambda params: torch.optim.AdamW(params, lr=0.01, weight_decay=0.1),
    ],
    "FusedSGD": [
        lambda params: optimizers.FusedSGD(params, lr=0.05, momentum=0.9, weight_decay=1e-4),
        lambda params: torch.optim.SGD(params, lr=0.05, momentum=0.9, weight_decay=1e-4),
    ],
}


@pytest.fixture(autouse=True)
def fresh_amp(monkeypatch):
    for name, value in vars(type(amp._amp_state)()).items():
        monkeypatch.setattr(amp._amp_state, name, value)


@pytest.fixture(autouse=True)
def uncompiled(request, monkeypatch):
    """Each variant of a rule takes seconds to compile, so only the tests that ask for a back end do that."""
    if "backend" not in request.fixturenames:
        monkeypatch.setenv("SURESTEP_BACKEND", "reference")


@pytest.fixture
def installer(monkeypatch):
    """`install`, which is undone after the test."""
    monkeypatch.setattr(sys, "path", [*sys.path])
    yield install
    for name in [name for name in sys.modules if name.partition(".")[0] in ("apex", "amp_C", "apex_C")]:
        del sys.modules[name]


def point(level, kind=torch.optim.SGD, start=0, **options):
    """Plain SGD at rate 1, so that an update subtracts the gradient."""
    model = Point(w=start)
    return amp.initialize(model, kind(model.parameters(), lr=1.0), opt_level=level, **options)


def backward(loss, optimizer, **options):
    with amp.scale_loss(loss, optimizer, **options) as scaled:
        scaled.backward()


def update(loss, optimizer):
    optimizer.zero_grad()
    backward(loss, optimizer)
    optimizer.step()


def scales():
    return [entry["loss_scale"] for entry in amp.state_dict().values()]


def normed():
    return nn.Sequential(nn.Linear(4, 6, bias=False), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 2))
