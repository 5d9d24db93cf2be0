"""Runs a scenario on the device under test and on the cpu back end, and compares what they end with."""

import math
import os
from contextlib import contextmanager, nullcontext

import pytest
import torch
from torch import nn

import surestep
from tests.support import stand_in

CPU = torch.device("cpu")
DEVICE = torch.device(os.environ.get("SURESTEP_TEST_DEVICE", "cpu"))
REAL = DEVICE.type == "cuda"


@contextmanager
def card():
    """Yields the device under test. A fallback to the reference back end must not pass for the real thing."""
    with pytest.MonkeyPatch.context() as patch, nullcontext() if REAL else stand_in.accelerator():
        if REAL:
            patch.setenv("SURESTEP_BACKEND", "gpu")
        yield torch.device("cuda", 0) if REAL else CPU


def compare(scenario, *, rough=False):
    """`scenario(device)` returns a `result`. `rough`: it has half products, which a GPU rounds otherwise."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("SURESTEP_BACKEND", raising=False)
        wanted = scenario(CPU)
    with card() as device:
        found = scenario(device)
    tolerance = (0.1 if rough else 1e-3) if REAL else 0.01 if rough else 1e-5
    assert found["exact"] == wanted["exact"]
    assert found["numbers"] == pytest.approx(wanted["numbers"], rel=tolerance, nan_ok=True)
    assert (found["moved"] - wanted["moved"]).norm() < tolerance * wanted["moved"].norm()
    return found


def vector(tensors):
    """Of this rank's shards, on the CPU."""
    own = (each.to_local() if hasattr(each, "to_local") else each for each in tensors)
    return torch.cat([each.detach().cpu().double().flatten() for each in own])


def result(moved, reports=(), numbers=()):
    """`moved` is how far the weights have come, so that an error is measured against the updates."""
    applied = [report for report in reports if report.applied]
    own = [number for each in applied for number in (each.loss, each.grad_norm, *each.metrics.values())]
    exact = [(r.updates, r.reason, r.weight, r.micro_batches, r.lr, r.dropped, r.loss_scale) for r in reports]
    return {"moved": moved, "exact": exact, "numbers": [*own, *numbers]}


def network(device, middle=nn.LayerNorm):
    """Its widest matrix spans two chunks of the norm, and ends in a part of a block."""
    torch.manual_seed(0)
    layers = nn.Linear(8, 132), nn.Tanh(), nn.Linear(132, 130), middle(130), nn.Tanh(), nn.Linear(130, 2)
    return nn.Sequential(*layers).to(device)


def batches(count, device, seed=0, spoilt=None):
    """Of unequal sizes. `spoilt` has a factor on the loss for some positions."""
    generator, found = torch.Generator().manual_seed(seed), []
    for at in range(count):
        x = torch.randn(4 + (at + seed) % 3, 8, generator=generator)
        found.append((x.to(device), (x[:, :2] + 1).to(device), (spoilt or {}).get(at, 1.0)))
    return found


def loss_of(model, batch, dtype=torch.float32):
    x, y, factor = batch
    return nn.functional.mse_loss(model(x.to(dtype)).float(), y) * factor


def adamw(model, **options):
    return surestep.AdamW(model.parameters(), lr=0.003, eps=1e-3, **options)


def stepper_for(model, optimizer=adamw, **options):
    optimizer = optimizer(model)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.875)
    if options.get("precision", "").startswith("fp16"):
        options = {"loss_scale": surestep.DynamicLossScale(64.0, growth_interval=3)} | options
    return surestep.Stepper(
        model, optimizer, **{"accumulate": 2, "clip_norm": 1.0} | options, scheduler=scheduler
    )


def feed(stepper, model, data, precision="", weigh=int):
    """A plain loop that logs a metric. Returns the reports, unread."""
    dtype = {"bf16-true": torch.bfloat16, "fp16-true": torch.float16}.get(precision, torch.float32)
    reports = []
    for batch in data:
        with stepper.forward():
            loss = loss_of(model, batch, dtype)
        stepper.log(size=len(batch[0]), twice=2 * loss.detach())
        reports.append(stepper.step(loss, weigh(len(batch[0]))))
    return [report for report in reports if report is not None]


def trained(device, optimizer=adamw, *, wrap=lambda model: model, seed=0, tensor_weights=True, **options):
    """The `result` of ten micro-batches, of which the fifth is NaN."""
    model = wrap(network(device))
    stepper = stepper_for(model, optimizer, **options)
    start, data = vector(stepper.fp32_weights().values()), batches(10, device, seed, {4: math.nan})
    weigh = (lambda size: torch.full((), size, device=device)) if tensor_weights else int
    reports = feed(stepper, model, data, options.get("precision", ""), weigh)
    assert sum(not report.applied for report in reports) == 1
    moved = vector(stepper.fp32_weights().values()) - start
    if options.get("ema"):
        moved = torch.cat([moved, vector(stepper.fp32_weights(ema=True).values()) - start])
    return result(moved, reports)
