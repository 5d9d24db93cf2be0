"""A run that a release saved goes on to where the unbroken run ended in that release."""

import json

import pytest
import released_checkpoints as checkpoints
import torch
from released_runs import assert_kept, stored

from tests.support import ranks


def expected(path):
    return json.loads(path.with_suffix(".json").read_text())


@pytest.fixture
def on_cpu_kernels(monkeypatch):
    monkeypatch.setenv("SURESTEP_BACKEND", "cpu")


@pytest.mark.parametrize("path", stored("steppers/*.pt"))
def test_a_state_fits_the_same_kinds_of_optimizer_and_scheduler(path, on_cpu_kernels):
    assert_kept(checkpoints.resume_stepper(path.stem, torch.load(path, weights_only=True)), expected(path))


@pytest.mark.parametrize("path", stored("fairseq/*.pt"))
def test_a_fairseq_state_fits_the_same_kind_of_optimizer(path, on_cpu_kernels):
    assert_kept(checkpoints.resume_fairseq(path.stem, torch.load(path, weights_only=True)), expected(path))


@pytest.mark.slow
@pytest.mark.parametrize("path", stored("lightning.ckpt"))
def test_lightning_resumes_with_its_step_scheduler(path, on_cpu_kernels):
    pytest.importorskip("lightning")
    assert_kept(checkpoints.lightning_run(path), expected(path))


@pytest.mark.slow
@pytest.mark.parametrize("path", stored("ranks/*.json"))
def test_two_ranks_resume_from_a_folder(path):
    assert_kept(ranks.call(2, checkpoints.resume_folder, path=path.with_suffix("")), expected(path))
