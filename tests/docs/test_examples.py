import re
import runpy
import signal
import subprocess
import sys

import pytest
import torch

from tests.support.processes import ROOT
from tests.support.tensors import assert_same


@pytest.mark.slow
def test_the_yolov5_recipe_prints_its_groups_and_learns_the_digits(capsys):
    runpy.run_path(str(ROOT / "examples/yolov5_recipe.py"), run_name="__main__")
    output = capsys.readouterr().out
    assert [line.split()[0] for line in output.splitlines()[1:4]] == ["weights", "norms", "biases"]
    assert re.findall(r"accumulate (\d)", output)[:4] == ["2", "3", "4", "4"]
    assert float(re.search(r"test accuracy: ([\d.]+)%", output)[1]) > 95


def test_the_example_finds_each_fault_that_it_plants(capsys):
    runpy.run_path(str(ROOT / "examples/find_the_layer.py"), run_name="__main__")
    assert [line for line in capsys.readouterr().out.splitlines() if " pass of " in line] == [
        "NaN starts in the forward pass of blocks.0 (Block)",
        "inf starts in the backward pass of the loss function",
        "inf starts in the forward pass of blocks.2 (Block)",
    ]


def test_the_example_finds_the_rows_that_it_plants(capsys, caplog):
    caplog.set_level("WARNING", "surestep")  # which puts back the level that the example sets
    runpy.run_path(str(ROOT / "examples/find_the_bad_rows.py"), run_name="__main__")
    assert re.findall(r"^row (\d+)", capsys.readouterr().out, re.MULTILINE) == [
        "77",
        "123",
        "451",
        "600",
        "908",
    ]


# Dies in the middle of a window, some updates after its third checkpoint.
KILLED = """
import itertools, os, runpy, signal, sys, surestep
calls, log = itertools.count(), surestep.Stepper.log
def dying(self, **values):
    if next(calls) == 350:
        os.kill(os.getpid(), signal.SIGKILL)
    log(self, **values)
surestep.Stepper.log = dying
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""


@pytest.mark.slow
def test_the_training_script_survives_a_kill_bit_for_bit(tmp_path, capsys):
    script, whole, cut = ROOT / "examples/train.py", tmp_path / "whole", tmp_path / "cut"
    main = runpy.run_path(str(script))["main"]
    main(whole)
    assert float(capsys.readouterr().out.split()[-1]) < 0.3
    assert subprocess.run([sys.executable, "-c", KILLED, script, cut]).returncode == -signal.SIGKILL
    main(cut)
    assert capsys.readouterr().out.startswith("resumed after update 75")
    assert_same(*(torch.load(each / "checkpoint.pt")["trained"] for each in (cut, whole)))
    assert (cut / "model.safetensors").read_bytes() == (whole / "model.safetensors").read_bytes()
