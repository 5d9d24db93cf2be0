"""The real fairseq and mmyolo, each in a process of its own, from the folders that `make trainers` fills."""

import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.support.steppers import assert_identical

pytestmark = pytest.mark.slow


def run(trainer, *arguments):
    folder = Path(sys.prefix) / "trainers" / trainer
    if not folder.exists():
        pytest.skip(f"needs {trainer}: run `make trainers`")
    # Last, so that PYTHONPATH can name another version.
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(folder)]))
    program = Path(__file__).parent / "programs" / f"{trainer}_train.py"
    subprocess.run([sys.executable, program, *arguments], env={**os.environ, "PYTHONPATH": path}, check=True)


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="fairseq's hydra needs an older Python")
def test_fairseq_trains_and_resumes_to_the_stock_loss_on_one_and_two_ranks(tmp_path):
    run("fairseq", tmp_path, "overflows", "legacy_ddp")
    overflows, ranks = torch.load(tmp_path / "overflows.pt"), torch.load(tmp_path / "legacy_ddp.pt")
    assert overflows["stock"]["updates"] < 50  # of 50 batches
    for ends in overflows, ranks:
        for how in "", " resumed":
            ours, stock = ends[f"ours{how}"], ends[f"stock{how}"]
            assert ours["ours"] and not stock["ours"]
            assert (ours["updates"], ours["loss_scale"]) == (stock["updates"], stock["loss_scale"])
            assert ours["loss"] == pytest.approx(stock["loss"], abs=0.005)
            assert stock["loss"] < 2  # from 4 bits, for 16 words
            # Rounding to fp16 alone is up to 5e-4.
            assert (ours["weights"] - stock["weights"]).norm() < 2e-3 * stock["weights"].norm()


def test_mmyolo_validates_averages_and_resumes_with_half_weights(tmp_path):
    run("mmyolo", tmp_path, "bf16-weights")
    result = torch.load(tmp_path / "result.pt")
    whole, resumed = result["whole"], result["resumed"]
    assert "torch.bfloat16" in whole["dtypes"]
    assert [kind.partition(".")[0] for kind in whole["kinds"]] == ["mmyolo", "surestep"]

    assert ["coco/bbox_mAP" in metrics for metrics in whole["metrics"]] == [True] * 3
    assert whole["boxes"].dtype == torch.float32
    assert not torch.equal(whole["boxes"], whole["boxes"].bfloat16().float())  # so they were decoded in fp32

    first, *later = whole["masters"]
    for name in (name for name, value in first.items() if value.is_floating_point()):
        average = first[name].double()
        for step, masters in enumerate(later, 1):
            average = average.lerp(masters[name].double(), 0.25 + 0.75 * math.exp(-(1 + step) / 2))
        torch.testing.assert_close(whole["average"][name], average.float(), rtol=1e-5, atol=1e-7)

    assert_identical(resumed["masters"][-1], whole["masters"][-1])
    assert_identical(resumed["average"], whole["average"])
