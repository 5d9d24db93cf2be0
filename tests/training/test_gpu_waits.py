"""On the gpu back end, the host never waits for the update that it has just queued."""

import math

import pytest
import torch
from torch import nn

import surestep
from surestep.common import transfer
from surestep.loss_scale import Scaler
from tests.support import fake_gpu


class Net(nn.Module):
    """A loss whose gradient is the batch itself, so that no device's matrix product blurs a comparison."""

    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.ones(3))
        self.norm = nn.BatchNorm1d(3, momentum=0.5)

    def forward(self, x, boost):
        return (self.w.float() * x[0] * boost).sum() + (self.norm(x) * 0).sum() + self.norm.bias[0]


# Of each micro-batch: a factor on its loss, and its weight. Two make a window.
WINDOWS = [
    [(1, 3), (1, 5)],
    [(1, 2), (math.nan, 0)],
    [(1e9, 4), (1, 4)],  # overflows in fp16
    [(1, 1), (1, 7)],
    [(math.inf, 1), (1, 1)],
    [(1, 0), (1, 0)],
    [(1, 6), (1, 2)],
]


def train(device, context, *, tensor_weights=True, tensor_lr=False, precision="fp16-true"):
    torch.manual_seed(0)
    model = Net().to(device)
    optimizer = surestep.AdamW(
        model.parameters(), lr=torch.tensor(0.125, device=device) if tensor_lr else 0.125
    )
    stepper = surestep.Stepper(
        model,
        optimizer,
        precision=precision,
        accumulate=2,
        clip_norm=0.5,
        clip_value=0.75,
        scheduler=torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5),
        loss_scale=surestep.DynamicLossScale(256.0, growth_interval=2),
    )
    reports = []
    for window in WINDOWS:
        batches = [(torch.randint(-4, 5, (2, 3)) / 4).to(device) for _ in window]
        weights = [torch.tensor(weight, device=device) if tensor_weights else weight for _, weight in window]
        with context():
            for x, (boost, _), weight in zip(batches, window, weights, strict=True):
                with stepper.forward():
                    loss = model(x, boost)
                report = stepper.step(loss, weight)
            with stepper.forward():
                model(x, 1)
            stepper.discard()
        reports.append(report)
    return stepper, reports


@pytest.mark.parametrize("options", [{}, {"tensor_lr": True}, {"tensor_weights": False}], ids=str)
def test_a_stepper_never_waits_and_ends_where_the_cpu_does(gpu, no_waiting, monkeypatch, options):
    stepper, reports = train(gpu, no_waiting, **options)
    assert [report.reason for report in reports] == [None, None, "gradient", None, "loss", "empty", None]
    assert [report.lr for report in reports] == [[0.125 / 2**k] for k in (0, 1, 2, 2, 3, 3, 3)]
    assert [report.loss_scale for report in reports] == [256, 256, 512, 256, 256, 256, 256]
    assert (reports[2].culprits, stepper.updates) == (["w"], 4)

    monkeypatch.setenv("SURESTEP_BACKEND", "reference")
    twin, expected = train(torch.device("cpu"), torch.enable_grad, **options)
    torch.testing.assert_close(stepper.fp32_weights(), twin.fp32_weights(), check_device=False)
    for field in "loss", "weight", "updates":
        found = [getattr(report, field) for report in reports]
        assert found == pytest.approx([getattr(report, field) for report in expected], rel=1e-6, nan_ok=True)


def test_guarded_and_plain_steps_never_wait(gpu, no_waiting):
    params = [
        nn.Parameter(torch.zeros(1, dtype=dtype, device=gpu)) for dtype in (torch.float32, torch.bfloat16)
    ]
    optimizers = [surestep.SGD([param], lr=torch.ones((), device=gpu)) for param in params]
    for value in 1.0, math.inf, 2.0:
        with no_waiting():
            for param in params:
                param.grad = torch.full_like(param, value)
            surestep.guarded_step(optimizers, clip_norm=100.0)
    with no_waiting():
        optimizers[0].step()
    assert [param.item() for param in params] == [-5, -3]


def test_what_is_read_just_after_a_skip_is_already_right(gpu):
    model = nn.Linear(1, 1, device=gpu)
    optimizer = surestep.SGD(model.parameters(), lr=1.0)
    stepper = surestep.Stepper(
        model, optimizer, scheduler=torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    )
    stepper.step(model.bias.sum())
    for read in stepper.state_dict, lambda: stepper.updates, lambda: stepper.schedulers:
        stepper.step(model.bias.sum() * math.nan)
        read()
        assert optimizer.param_groups[0]["lr"] == 0.5
        assert (stepper.updates, stepper.schedulers[0].last_epoch) == (1, 1)


@pytest.mark.parametrize("options", [{}, {"tensor_weights": False}], ids=str)
def test_only_transfers_cross_to_a_device_that_is_not_the_cpu(options):
    with fake_gpu.unreadable() as device:
        stepper, _ = train(device, fake_gpu.Crossings, precision="bf16-true", **options)
        assert stepper.updates == len(WINDOWS)


PLANTS = {
    "item": lambda reason: reason.item(),
    "bool": bool,
    "tolist": lambda reason: reason.tolist(),
    "copy to the host": lambda reason: reason.cpu(),
    "copy to the device": lambda reason: torch.tensor([1.0], device=reason.device),
    "wait": lambda reason: transfer.Readback(reason.view(1)).wait(),
}


@pytest.mark.parametrize("plant", PLANTS.values(), ids=PLANTS)
def test_a_planted_read_is_caught(gpu, no_waiting, monkeypatch, plant):
    monkeypatch.setattr(Scaler, "follow", lambda self, decision: plant(decision[0]))
    with pytest.raises(RuntimeError, match="synchronizing"):
        train(gpu, no_waiting)
