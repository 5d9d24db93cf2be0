"""Format 1 loads for good. `data/format-1.pt` is what `write` gave when it was new: never remake it."""

import random
from pathlib import Path

import numpy as np
import torch
from torch import nn
from typer.testing import CliRunner

import surestep
from surestep.cli import app
from tests.support.tensors import assert_same

FIXTURE = Path(__file__).parents[1] / "data" / "format-1.pt"

# A gradient and a weight for each micro-batch. With windows of three, the file was saved after the fifth.
BATCHES = [(1, 1), (2, 2), (3, 1), (4, 2), (-2, 1), (1, 1)]
STOP = 5


def parts(library, start):
    model = nn.ModuleDict({"a": nn.Linear(2, 1), "norm": nn.BatchNorm1d(1, momentum=0.5)})
    for param in model.parameters():
        nn.init.constant_(param, start)
    optimizers = [
        library.AdamW([model.a.weight, *model.norm.parameters()], lr=0.1),
        torch.optim.SGD([model.a.bias], lr=0.1, momentum=0.5),
    ]
    return model, optimizers, torch.optim.lr_scheduler.StepLR(optimizers[0], 1, 0.5)


def build(start=9.0):
    model, optimizers, scheduler = parts(surestep, start)
    scale = surestep.DynamicLossScale(2**10 if start == 1 else 2**4)
    return model, surestep.Stepper(
        model, optimizers, precision="fp16-true", accumulate=3, scheduler=scheduler, loss_scale=scale
    )


def loss(model, gradient):
    model.norm(torch.full((2, 1), float(gradient)))
    return sum(param.float().sum() for param in model.parameters()) * gradient


def train(model, stepper, batches):
    for gradient, weight in batches:
        with stepper.forward():
            value = loss(model, gradient)
        report = stepper.step(value, weight)
    return report


def write(path):
    model, stepper = build(start=1.0)
    train(model, stepper, BATCHES[:STOP])
    random.seed(1), np.random.seed(2), torch.manual_seed(3)
    surestep.save(path, stepper, {"next": STOP})


def test_format_1_goes_on_to_where_stock_torch_ends():
    expected, optimizers, scheduler = parts(torch.optim, 1.0)
    for window in (BATCHES[:3], BATCHES[3:]):
        expected.zero_grad()
        (sum(loss(expected, gradient) * weight for gradient, weight in window) / 4).backward()
        for each in (*optimizers, scheduler):
            each.step()

    model, stepper = build()
    extra = surestep.load(FIXTURE, stepper)
    report = train(model, stepper, BATCHES[extra["next"] :])
    torch.testing.assert_close(stepper.fp32_weights(), dict(expected.state_dict()))
    assert (report.updates, report.micro_batches, report.weight, report.loss_scale) == (2, 3, 4, 1024)


def test_format_1_has_the_random_state_and_the_statistics_from_before_its_window():
    model, stepper = build()
    surestep.load(FIXTURE, stepper)
    assert random.random() == random.Random(1).random()
    assert np.random.rand() == np.random.RandomState(2).rand()
    assert torch.rand(1) == torch.rand(1, generator=torch.Generator().manual_seed(3))
    stepper.discard()
    assert model.norm.running_mean.item() == 1 / 8 + 2 / 4 + 3 / 2


def test_what_is_written_as_format_1_has_every_key_that_it_had(tmp_path):
    def assert_covers(new, old):
        if isinstance(old, dict):
            for key in old.keys() - {"options", "state"}:  # those are torch's, and change with it
                assert_covers(new[key], old[key])
        elif isinstance(old, list):
            for pair in zip(new, old, strict=True):
                assert_covers(*pair)
        else:
            assert type(new) is type(old)

    write(tmp_path / "new.pt")
    assert_covers(*(torch.load(path, weights_only=True) for path in (tmp_path / "new.pt", FIXTURE)))


def test_keys_that_a_later_version_adds_are_ignored(tmp_path):
    content = torch.load(FIXTURE, weights_only=True)
    state = content["trained"][0]["stepper"]
    for record in (content, state, state["window"], state["optimizers"][0], state["loss_scale"]):
        record["later"] = 1
    torch.save(content, tmp_path / "later.pt")
    (_, first), (_, second) = build(), build()
    surestep.load(FIXTURE, first), surestep.load(tmp_path / "later.pt", second)
    assert_same(second.state_dict(), first.state_dict())


def inspect(path):
    result = CliRunner().invoke(app, ["inspect", str(path)])
    return result.exit_code, [" ".join(line.split()) for line in result.output.splitlines()]


def test_inspect_prints_what_a_checkpoint_holds():
    code, lines = inspect(FIXTURE)
    assert code == 0
    assert lines[1:] == [
        "format 1",
        "extra next",
        "updates 1",
        "open window 2 micro-batches of weight 3",
        "loss scale 1024, dynamic, 1 update towards growth",
        "optimizer AdamW",
        "group 0 3 tensors, 4 elements, lr 0.05, weight_decay 0.01",
        "optimizer SGD",
        "group 0 1 tensor, 1 element, lr 0.1, weight_decay 0",
        "scheduler StepLR",
        "model 7 tensors, 16 B of float32, 8 B of int64, 6 B of float16",
        "masters 2 tensors, 12 B of float32",
        "state 10 tensors, 48 B of float32",
        "gradients 4 tensors, 8 B of float32, 6 B of float16",
        "sums 2 tensors, 12 B of float32",
        "statistics 3 tensors, 8 B of float32, 8 B of int64",
        "not finite nothing",
    ]


def test_inspect_names_the_tensors_that_are_not_finite(tmp_path):
    (_, sound), (model, stepper) = build(), build()
    train(model, stepper, BATCHES[:3])
    stepper.optimizers[0].state[model.a.weight]["exp_avg"][0, 1] = torch.nan
    model.norm.bias.data.fill_(torch.inf)
    surestep.save(tmp_path / "run.pt", [sound, stepper])
    assert [line for line in inspect(tmp_path / "run.pt")[1] if line.startswith(("stepper", "not"))] == [
        "stepper 0",
        "not finite nothing",
        "stepper 1",
        "not finite model: norm.bias, 1 of 1 element",
        "not finite state: a.weight exp_avg, 1 of 2 elements",
    ]


def test_inspect_fails_in_one_line_on_a_damaged_or_missing_file(tmp_path):
    (tmp_path / "cut.pt").write_bytes(FIXTURE.read_bytes()[:-100])
    for name in ("cut.pt", "missing.pt", ""):
        code, (line,) = inspect(tmp_path / name)
        assert code == 1 and line.startswith("error:") and str(tmp_path / name) in line
