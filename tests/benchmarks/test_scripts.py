"""The scripts behind the docs' evidence, at sizes that need no download."""

import importlib
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


def output(script, *arguments, cwd):
    command = [sys.executable, ROOT / "benchmarks" / script, *arguments]
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture
def finetune(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    yield SimpleNamespace(**runpy.run_path(str(ROOT / "benchmarks" / "finetune.py")))
    del sys.modules["memory"]


def test_every_peer_gets_the_plain_case_right_and_surestep_gets_all(tmp_path):
    table, versions = output("peers.py", cwd=tmp_path).strip().split("\n\n")
    rows, page = table.splitlines()[2:], (ROOT / "docs" / "evidence.md").read_text(encoding="utf-8")
    assert rows[0].count("right") == 7
    assert [row.endswith("| right |") for row in rows] == [True] * 10
    if all(version in page.lower() for version in versions.split(", ")):  # others may answer otherwise
        assert table in page


@linux
def test_a_short_soak_meets_every_event_and_ends_exactly(tmp_path):
    printed = output("soak.py", "--updates", "100", "--rate", "0.05", cwd=tmp_path)
    for event in "NaN batches", "overflows", "loads in place", "into a new model", "inside a window":
        assert event in printed
    assert "| 100 |" in printed


@linux
def test_the_fine_tunes_follow_stock_torch(finetune, tmp_path):
    import transformers

    def task(name):
        torch.manual_seed(0)
        if name == "ResNet-18":
            made = finetune.Digits(pretrained=False)
        else:
            sizes = {"vocab_size": 256, "n_embd": 16, "n_layer": 1, "n_head": 2}
            config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
            made = finetune.Text(transformers.GPT2LMHeadModel(config), str.encode)
        made.updates, made.cuts, made.held_out = 2, [3, 1], made.held_out[:4]
        return made

    runs = {
        (name, contender): finetune.train(task(name), precision)
        for name in finetune.TASKS
        for contender, precision in finetune.CONTENDERS.items()
    }
    for (name, contender), run in runs.items():
        stock, tolerance = runs[name, finetune.STOCK], 2**-7 if "bf16" in contender else 1e-5
        assert [*run["loss"], run["after"]] == pytest.approx([*stock["loss"], stock["after"]], rel=tolerance)
        assert run["after"] != run["before"]
    assert len(finetune.table(runs).splitlines()) == 2 + 6
    finetune.draw(runs, tmp_path / "curves.svg")
    assert "surestep, bf16 weights" in (tmp_path / "curves.svg").read_text()


def test_emulated_products_are_the_exact_ones_rounded_once(finetune):
    a, b = torch.randint(-100, 100, (2, 32, 32)).bfloat16()
    with finetune.WideProducts():
        product = a @ b
    assert torch.equal(product, (a.double() @ b.double()).bfloat16())


def test_the_study_of_spikes_gives_each_contender_the_same_training(monkeypatch):
    """No rule is past its warm-up here, so only the control differs."""
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    study = vars(importlib.import_module("spikes"))
    del sys.modules["spikes"], sys.modules["quality"]
    study.update(WINDOWS=3, PLANTED=1, FIRST_PLANTED=1, UPDATES=2, WIDTH=8)
    runs = {name: [train(0)] for name, train in (study["TRAINED"] | study["CLEAN"]).items()}
    losses = {name: runs[name][0]["held out"] for name in study["TRAINED"]}
    for name in "OLMo's rule", "ZClip", "the guard", "the guard and quarantine":
        assert losses[name] == pytest.approx(losses["only the clip"], abs=1e-5)
    assert losses["the corrupt micro-batches left out"] != pytest.approx(losses["only the clip"], abs=1e-4)
    assert "| 0 of 1 | 0 |" in study["losses_table"](runs)
    assert "| GAN | 4 | 0 | 0 | 0 |" in study["alarms_table"](runs)
    for rule in study["MeanAndSigma"](), study["ZClipAlarms"]():
        assert [rule.alarms(1.0, norm) for norm in [1.0, 1.5] * 32 + [9.0]] == [False] * 64 + [True]


def test_products_in_blocks_are_the_exact_ones_rounded_once(finetune):
    a, b = (torch.randint(-9, 9, shape).bfloat16() for shape in ((3, 1100), (1100, 1030)))
    with finetune.BlockProducts():
        product = a @ b
    assert torch.equal(product, (a.double() @ b.double()).bfloat16())
