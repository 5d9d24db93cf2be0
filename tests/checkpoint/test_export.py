"""`surestep.export`, read back by safetensors."""

import os
import signal

import pytest
import torch
from torch import nn

import surestep
from surestep.checkpoint import export
from tests.support.steppers import Point, assert_identical, descend, point

safetensors = pytest.importorskip("safetensors.torch")


def network():
    model = nn.Sequential(nn.Conv2d(3, 4, 2), nn.BatchNorm2d(4), nn.Linear(3, 3), nn.Linear(3, 3))
    model[3].weight = model[2].weight
    model[0].bias.requires_grad_(False)
    model.register_buffer("flags", torch.tensor([True, False, True]))
    model.register_buffer("nothing", torch.zeros(0, 2))
    model.register_buffer("größe", torch.tensor([1 + 2j]))
    return model


@pytest.mark.parametrize("ema", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_file_loads_into_a_model_with_ties_and_has_the_masters(ema, dtype, tmp_path, monkeypatch):
    monkeypatch.setenv("SURESTEP_BACKEND", "reference")
    model, path = network().to(memory_format=torch.channels_last), tmp_path / "new" / "model.safetensors"
    stepper = descend(model, precision="bf16-true", ema=0.5)
    stepper.step(model(torch.randn(2, 3, 4, 4).bfloat16()).square().mean())
    surestep.export(path, stepper, ema=ema, dtype=dtype)
    expected = {
        k: v.to(dtype) if v.is_floating_point() else v for k, v in stepper.fp32_weights(ema=ema).items()
    }
    safetensors.load_model(fresh := network(), path)
    torch.testing.assert_close(fresh.state_dict(), expected, rtol=0, atol=0, check_dtype=False)
    del expected["3.weight"]
    assert_identical(safetensors.load_file(path), expected)
    surestep.export(path, stepper, frozen=False)
    assert expected.keys() - safetensors.load_file(path).keys() == {"0.bias"}


def test_every_dtype_keeps_its_bytes(tmp_path):
    model, stepper = point()
    for name in export._CODES.keys() - {"float16", "bfloat16", "float64"}:
        model.register_buffer(f"a_{name}", torch.tensor([1, 0, 3]).to(getattr(torch, name)))
    surestep.export(tmp_path / "file", stepper)
    assert_identical(safetensors.load_file(tmp_path / "file"), dict(model.state_dict()))


@pytest.mark.parametrize("kind", [surestep.SGD, torch.optim.SGD], ids=["ours", "without state"])
def test_a_parameter_that_was_trained_and_then_frozen_is_not_left_out(kind):
    model = Point(w=0, early=0, never=0)
    stepper = descend(model, kind)
    model.never.requires_grad_(False)
    stepper.step(model(w=1, early=1))
    model.early.requires_grad_(False)
    stepper.step(model(w=1))
    assert stepper.fp32_weights(frozen=False).keys() == {"w", "early"}


def test_in_fp16_a_mask_may_become_infinite_but_a_variance_may_not(tmp_path):
    model, stepper = point()
    model.register_buffer("mask", torch.tensor([0, -1e9]))
    surestep.export(tmp_path / "file", stepper, dtype=torch.float16)
    model.register_buffer("running_var", torch.tensor([1, 1e5]))
    with pytest.raises(ValueError, match=r"running_var: .*65504"):
        surestep.export(tmp_path / "file", stepper, dtype=torch.float16)


def test_what_the_file_cannot_hold_is_refused_and_the_old_file_stays(tmp_path):
    (model, stepper), path = point(start=1e5), tmp_path / "file"
    path.write_bytes(b"old")
    for options, message in ({"dtype": torch.float16}, "w: .*65504"), ({"dtype": torch.int8}, "dtype="):
        with pytest.raises(ValueError, match=message):
            surestep.export(path, stepper, **options)
    model.register_buffer("adjacency", torch.eye(2).to_sparse())
    with pytest.raises(ValueError, match=r"adjacency: .* dense"):
        surestep.export(path, stepper)
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], b"old")


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_kill_leaves_the_old_file_and_the_next_export_cleans_up(tmp_path):
    stepper, path = descend(Point(a=1, b=2)), tmp_path / "file"
    path.write_bytes(b"old")
    if not (child := os.fork()):
        try:
            export._bytes = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
            surestep.export(path, stepper)
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    assert (len(list(tmp_path.iterdir())), path.read_bytes()) == (2, b"old")
    surestep.export(path, stepper)
    assert (list(tmp_path.iterdir()), safetensors.load_file(path)["b"]) == ([path], 2)
