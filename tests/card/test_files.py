import json
import math

import pytest
import torch
from torch import nn

import surestep
from tests.support.card import (
    CPU,
    batches,
    card,
    compare,
    feed,
    loss_of,
    network,
    result,
    stepper_for,
    vector,
)


def with_dropout(device):
    model = network(device, lambda _: nn.Dropout(0.5))
    return model, stepper_for(model, precision="bf16-weights", ema=0.5)


@pytest.mark.parametrize("cut", [2, 3], ids=["between windows", "inside one"])
def test_exact_resume_with_the_devices_generator(tmp_path, cut):
    with card() as device:
        data, (model, stepper) = batches(8, device), with_dropout(device)
        feed(stepper, model, data[:cut])
        surestep.save(tmp_path / "run.pt", stepper)
        feed(stepper, model, data[cut:])
        again, resumed = with_dropout(device)  # which also sets every generator back
        surestep.load(tmp_path / "run.pt", resumed)
        feed(resumed, again, data[cut:])
        for ema in False, True:
            torch.testing.assert_close(
                resumed.fp32_weights(ema=ema), stepper.fp32_weights(ema=ema), rtol=0, atol=0
            )
    _, elsewhere = with_dropout(CPU)
    surestep.load(tmp_path / "run.pt", elsewhere)
    assert elsewhere.updates == 1
    elsewhere.discard()


@pytest.mark.parametrize("ema", [False, True])
def test_export(tmp_path, ema):
    files = pytest.importorskip("safetensors.torch")
    with card() as device:
        model, stepper = with_dropout(device)
        feed(stepper, model, batches(4, device))
        surestep.export(tmp_path / "model.safetensors", stepper, ema=ema)
        wanted = stepper.fp32_weights(ema=ema)
    found = files.load_file(tmp_path / "model.safetensors")
    torch.testing.assert_close(found, wanted, rtol=0, atol=0, check_device=False)


def test_the_recorder(tmp_path):
    paths = iter([tmp_path / "cpu.jsonl", tmp_path / "card.jsonl"])

    def numbers(value):
        if isinstance(value, dict):
            value = [each for key, each in value.items() if key in ("loss", "grad_norm", "weight_norm", "lr")]
        return [n for each in value for n in numbers(each)] if isinstance(value, list) else [value or 0]

    def scenario(device):
        model, path = network(device), next(paths)
        stepper, start = stepper_for(model), vector(model.parameters())
        with surestep.Recorder(stepper, path, every=1):
            reports = feed(stepper, model, batches(8, device, spoilt={4: math.nan}))
        found = numbers([json.loads(line) for line in path.read_text().splitlines()])
        assert len(found) > 4 * len(reports)
        return result(vector(model.parameters()) - start, reports, found)

    compare(scenario)


class Root(nn.Module):
    def forward(self, x):
        return (x * 0).sqrt()


class Blast(nn.Module):
    def forward(self, x):
        return (x * 1000 * 1000).sin()


@pytest.mark.parametrize(
    ("layer", "verdict"), [(Root, ("undefined", "backward", "3")), (Blast, ("overflow", "forward", "3"))]
)
def test_diagnose(layer, verdict):
    with card() as device:
        model = network(device, lambda _: layer()).half()
        stepper = stepper_for(model, precision="fp16-true")
        (batch,) = batches(1, device)
        finding = surestep.diagnose(stepper, lambda batch: loss_of(model, batch, torch.float16), batch)
    assert (finding.cause, finding.phase, finding.module) == verdict
