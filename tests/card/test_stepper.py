import math
from functools import partial

import pytest
import torch
from torch import nn

import surestep
from tests.support.card import (
    adamw,
    batches,
    card,
    compare,
    feed,
    loss_of,
    network,
    result,
    stepper_for,
    trained,
    vector,
)


@pytest.mark.parametrize("tensor_weights", [False, True])
@pytest.mark.parametrize("precision", ["fp32", "bf16-mixed", "fp16-mixed", "bf16-weights", "fp16-true"])
def test_precisions_with_metrics_and_a_skip(precision, tensor_weights):
    compare(partial(trained, precision=precision, tensor_weights=tensor_weights), rough=precision != "fp32")


@pytest.mark.parametrize("layout", [{"master": "split"}, {"master": "none", "moments": "int8"}], ids=str)
def test_lean_layouts(layout):
    compare(partial(trained, optimizer=partial(adamw, **layout), precision="bf16-true"), rough=True)


@pytest.mark.parametrize("precision", ["fp32", "bf16-true"])
def test_ema(precision):
    compare(partial(trained, ema=0.5, precision=precision), rough=precision != "fp32")


def test_batch_norm_after_a_skip():
    def scenario(device):
        model, data = network(device, nn.BatchNorm1d), batches(6, device)
        data[2][0].fill_(math.nan)
        reports = feed(stepper_for(model), model, data)
        assert model[3].num_batches_tracked == 4
        return result(vector([model[3].running_mean, model[3].running_var - 1]), reports)

    compare(scenario)


def test_replay_of_an_overflow():
    with card() as device:
        model = network(device)
        stepper = stepper_for(model, precision="fp16-mixed", loss_scale=surestep.DynamicLossScale(2.0**24))
        reports = list(stepper.run(batches(4, device), partial(loss_of, model)))
    assert [report.applied for report in reports] == [True, True]
    assert reports[0].replays


@pytest.mark.parametrize("quarantine", [False, True])
def test_spikes_and_quarantine(quarantine):
    def scenario(device):
        model, data, guilty = network(device), batches(16, device, spoilt={12: 1e4}), []
        stepper = stepper_for(model, spikes=surestep.SpikeGuard(warmup=4))
        start = vector(model.parameters())
        reports = list(
            stepper.run(data, partial(loss_of, model), quarantine=guilty.append if quarantine else None)
        )
        assert [factor for *_, factor in guilty] == [1e4] * quarantine
        assert [report.reason for report in reports if report.reason] == ["spike"] * (not quarantine)
        return result(vector(model.parameters()) - start, reports)

    compare(scenario)


def test_a_side_stream():
    def scenario(device):
        if device.type == "cpu":
            return trained(device)
        with torch.cuda.stream(torch.cuda.Stream()):
            return trained(device)

    compare(scenario)


@pytest.mark.parametrize("sums", ["fp32", "bf16"])
def test_sums_during_backward(sums):
    compare(partial(trained, sums=sums, precision="bf16-true", ema=0.5), rough=True)


@pytest.mark.parametrize("precision", ["fp32", "bf16-true"])
@pytest.mark.parametrize(("release", "clip_norm"), [("exact", 1.0), ("fast", None)])
def test_release(release, clip_norm, precision):
    options = {
        "release": release,
        "clip_norm": clip_norm,
        "precision": precision,
        "accumulate": 1,
        "ema": 0.5,
    }
    compare(partial(trained, **options), rough=precision != "fp32")
