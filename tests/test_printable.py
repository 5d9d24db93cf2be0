"""Names come from files and other people's models. Wherever they are printed, they stay text."""

import math

import pytest
import torch
from torch import nn
from typer.testing import CliRunner

import surestep
from surestep.cli import app
from surestep.errors import log, printable

NAME = "w\x1b]0;title\x07\x9b\u202e\r\nforged"
SHOWN = "w?]0;title?????forged"


def assert_harmless(text):
    assert SHOWN in text
    assert all(line.isprintable() and not line.startswith("forged") for line in text.split("\n"))


def build(name=NAME, **options):
    model = nn.ModuleDict({name: nn.Linear(1, 1)})
    optimizer = surestep.AdamW([{"params": list(model.named_parameters()), "name": name}])
    return model[name], optimizer, surestep.Stepper(model, optimizer, **options)


def test_any_script_is_printed_as_it_is():
    assert printable("één\u00a0語 ×") == "één\u00a0語 ×"
    assert printable("é語\ud800", "cp1252") == "é??"


def test_a_skip_prints_its_culprits_as_text_and_keeps_their_names(caplog):
    layer, _, stepper = build(max_skips=2)
    report = stepper.step((layer.weight * 0).sqrt().sum())
    assert report.culprits == [f"{NAME}.weight"]
    with pytest.raises(surestep.DivergenceError) as error:
        stepper.step((layer.weight * 0).sqrt().sum())
        stepper.step(layer.weight.sum())
    for text in str(report), caplog.text, str(error.value):
        assert_harmless(text)


def test_the_log(caplog):
    log.warning("%s: 100%% full", NAME)
    assert caplog.messages == [f"{SHOWN}: 100% full"]


def test_describe():
    assert_harmless(surestep.groups.describe(build()[1]))


def test_a_diagnosis():
    layer, _, stepper = build()
    assert_harmless(str(surestep.diagnose(stepper, lambda x: layer(x).sum(), torch.tensor([math.nan]))))


def test_a_config():
    with pytest.raises(ValueError) as error:
        surestep.build(nn.Linear(1, 1), {"optimizer": {"type": "AdamW", NAME: 1}})
    assert_harmless(str(error.value))


def test_inspect_and_a_load_that_is_refused(tmp_path):
    layer, _, stepper = build()
    nn.init.constant_(layer.weight, math.nan)
    surestep.save(path := tmp_path / "run.pt", stepper, extra={NAME: 1})
    assert_harmless(CliRunner().invoke(app, ["inspect", str(path)], color=True).output)
    with pytest.raises(surestep.CheckpointError) as error:
        surestep.load(path, build("other")[2])
    assert_harmless(str(error.value))

    torch.save({"kind": "other"}, path := tmp_path / NAME)
    assert_harmless(CliRunner().invoke(app, ["inspect", str(path)], color=True).output)
