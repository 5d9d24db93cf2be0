"""Resume is exact. Run as a script, this file is the new process that resumes."""

import math
import random
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.optim import lr_scheduler

import surestep
from surestep.optim.precision import PRECISIONS
from tests.support import stand_in
from tests.support.processes import python
from tests.support.tensors import assert_same

MICRO_BATCHES = 13  # four windows of three, and a short one
OVERFLOW = 4  # in the middle of the second window
WEIGHTS = [3, 1, 7, 2, 5, 1, 0, 4096, 1, 2, 2, 2, 9]


def muon_beside(kind):
    def make(model):
        matrices, rest = ([p for p in model.parameters() if (p.ndim == 2) == two] for two in (True, False))
        return [torch.optim.Muon(matrices, lr=0.02), kind(rest, lr=0.01)]

    return make


OPTIMIZERS = {
    "adamw": lambda model: [surestep.AdamW(surestep.groups.no_decay(model, 0.1), lr=0.01)],
    "sgd": lambda model: [surestep.SGD(model.parameters(), lr=0.01, momentum=0.9, dampening=0.1)],
    "muon+adamw": muon_beside(surestep.AdamW),
    "foreign": muon_beside(torch.optim.AdamW),
}
RUNS = [
    *((precision, optimizer) for precision in PRECISIONS for optimizer in ("adamw", "foreign")),
    ("fp16-weights", "muon+adamw"),
    ("bf16-true", "sgd"),
]


class Run:
    """Dropout, schedulers, batch norm, an overflow, and data from each of the three global generators."""

    def __init__(self, precision, optimizer, seed, accumulate=3, context=True):
        random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)
        self.model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(0.3), nn.Linear(6, 2))
        optimizers = OPTIMIZERS[optimizer](self.model)
        scale = surestep.DynamicLossScale(init_scale=256, growth_interval=2)
        self.stepper = surestep.Stepper(
            self.model,
            optimizers,
            precision=precision,
            accumulate=accumulate,
            clip_norm=1.0,
            scheduler=[lr_scheduler.OneCycleLR(each, 0.05, 20, cycle_momentum=False) for each in optimizers],
            loss_scale=scale if "fp16" in str(precision) else None,
        )
        self.context = context
        self.reports = []

    def loss(self):
        data = torch.randn(5, 4) * random.uniform(1, 2) + np.random.normal()
        return self.model(data.to(self.model[0].weight.dtype)).float().square().mean()

    def micro_batch(self, at, weight=None):
        if self.context:
            with self.stepper.forward():
                loss = self.loss()
        else:
            loss = self.loss()
        if at == OVERFLOW:
            loss.register_hook(lambda gradient: gradient * math.inf)
        self.record(self.stepper.step(loss, WEIGHTS[at] if weight is None else weight))

    def record(self, report):
        self.reports.append(report and report.as_dict())

    def finish(self, start):
        for at in range(start, MICRO_BATCHES):
            self.micro_batch(at)
        self.record(self.stepper.flush())
        return {"model": self.model.state_dict(), "stepper": self.stepper.state_dict()}


def resume_all(folder):
    results = {}
    for number, settings in enumerate(RUNS):
        for stop in range(MICRO_BATCHES + 1):
            run = Run(*settings, seed=1)
            extra = surestep.load(folder / f"{number}-{stop}.pt", run.stepper)
            results[number, stop] = run.finish(extra["next"]), run.reports
    torch.save(results, folder / "results.pt")


@pytest.mark.slow
def test_a_new_process_resumes_bit_for_bit_after_every_micro_batch(tmp_path):
    for number, settings in enumerate(RUNS):
        run = Run(*settings, seed=0)
        for stop in range(MICRO_BATCHES + 1):
            if stop:
                run.micro_batch(stop - 1)
            surestep.save(tmp_path / f"{number}-{stop}.pt", run.stepper, {"next": stop})
    python("-m", __name__, tmp_path)

    results = torch.load(tmp_path / "results.pt")
    for number, settings in enumerate(RUNS):
        never_saved = Run(*settings, seed=0)
        end = never_saved.finish(0)
        assert [r["reason"] for r in never_saved.reports if r] == [None, "gradient", None, None, None]
        for stop in range(MICRO_BATCHES + 1):
            assert_same(results[number, stop], (end, never_saved.reports[stop:]))


@pytest.mark.parametrize("precision", ["fp32", "fp16-true"])
def test_saving_does_not_disturb_the_run(precision, backend, tmp_path):
    expected = Run(precision, "muon+adamw", seed=0).finish(0)
    run = Run(precision, "muon+adamw", seed=0)
    for at in range(MICRO_BATCHES):
        run.micro_batch(at)
        surestep.save(tmp_path / "run.pt", run.stepper)
    assert_same(run.finish(MICRO_BATCHES), expected)


@pytest.mark.parametrize("context", [True, False], ids=["forward", "no-forward"])
@pytest.mark.parametrize("model_first", [True, False], ids=["model-first", "stepper-first"])
@pytest.mark.parametrize("stop", [3, 4, 5])
def test_a_skip_after_a_resume_restores_the_right_statistics(stop, model_first, context, backend):
    old = Run("bf16-true", "adamw", seed=0, context=context)
    for at in range(stop):
        old.micro_batch(at)
        if at == 2:
            before_the_window = {name: value.clone() for name, value in old.model.named_buffers()}
    new = Run("bf16-true", "adamw", seed=1, context=context)
    for part in ("model", "stepper") if model_first else ("stepper", "model"):
        getattr(new, part).load_state_dict(getattr(old, part).state_dict())
    for at in range(stop, 6):
        new.micro_batch(at)
    assert new.reports[-1]["reason"] == "gradient"
    assert_same(dict(new.model.named_buffers()), before_the_window)
    assert_same(new.stepper.fp32_weights()["0.weight"], old.stepper.fp32_weights()["0.weight"])


@pytest.mark.parametrize("optimizer", ["adamw", "foreign"])
def test_a_run_can_go_back_to_its_own_checkpoint(optimizer, backend, tmp_path):
    run = Run("fp16-weights", optimizer, seed=0)
    for at in range(MICRO_BATCHES):
        run.micro_batch(at)
        if at == 7:
            surestep.save(tmp_path / "run.pt", run.stepper)
    surestep.load(tmp_path / "run.pt", run.stepper)
    assert_same(run.finish(8), Run("fp16-weights", optimizer, seed=0).finish(0))


@pytest.mark.parametrize("precision", ["fp32", "fp16-true"])
@stand_in.accelerator()
def test_resume_is_exact_where_the_device_decides(precision, monkeypatch, tmp_path):
    """As on a GPU: a skip is settled late, and a weight that is a tensor is never read."""
    monkeypatch.setitem(globals(), "WEIGHTS", list(torch.tensor(WEIGHTS)))
    expected = Run(precision, "adamw", seed=0).finish(0)
    for stop in range(1, MICRO_BATCHES):
        old = Run(precision, "adamw", seed=0)
        for at in range(stop):
            old.micro_batch(at)
        surestep.save(tmp_path / "run.pt", old.stepper)
        new = Run(precision, "adamw", seed=1)
        surestep.load(tmp_path / "run.pt", new.stepper)
        assert_same(new.finish(stop), expected)


@given(
    precision=st.sampled_from(["fp32", "fp16-mixed", "bf16-true", "fp16-weights"]),
    accumulate=st.integers(1, 6),
    weights=st.lists(st.sampled_from([0, 1e-9, 0.3, 1, 5, 1e6, 1e15]), min_size=2, max_size=8),
    data=st.data(),
)
def test_resume_is_exact_for_any_weights_and_window(precision, accumulate, weights, data, tmp_path):
    stop = data.draw(st.integers(1, len(weights) - 1))
    old = Run(precision, "sgd", seed=0, accumulate=accumulate)
    for at, weight in enumerate(weights):
        if at == stop:
            surestep.save(tmp_path / "run.pt", old.stepper)
        old.micro_batch(at, weight)
    expected = old.finish(MICRO_BATCHES)
    new = Run(precision, "sgd", seed=1, accumulate=accumulate)
    surestep.load(tmp_path / "run.pt", new.stepper)
    for at in range(stop, len(weights)):
        new.micro_batch(at, weights[at])
    assert_same(new.finish(MICRO_BATCHES), expected)


if __name__ == "__main__":
    resume_all(Path(sys.argv[1]))
