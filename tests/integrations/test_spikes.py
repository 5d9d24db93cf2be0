"""`spikes` in the real trainers: a skip, a short last window, and a resume from their checkpoints."""

from functools import partial

import pytest

import surestep
from surestep.integrations.lightning import SurestepPrecision
from surestep.integrations.mmengine import SurestepOptimWrapper
from tests.support import lightning, mmengine, transformers
from tests.support.steppers import Point

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings(lightning.ADVICE)]

GUARD = surestep.SpikeGuard(warmup=2)
# Windows of four. The limit is 2, and 4 for the last window, which has one micro-batch.
GRADIENTS = [*[-1] * 8, *[-3] * 4, -3]


def assert_one_spike(stepper):
    assert (stepper.updates, [each.item() for each in stepper.fp32_weights().values()]) == (3, [5])


def test_lightning(tmp_path):
    path = tmp_path / "run.ckpt"
    for options in {"callbacks": [lightning.SaveAfter(8, path)]}, {"resume": path}:
        plugin = SurestepPrecision(spikes=GUARD)
        lightning.fit(lightning.Slope(), GRADIENTS, plugin, accumulate_grad_batches=4, **options)
        assert_one_spike(plugin.stepper)


def test_transformers(tmp_path):
    options = {"save_strategy": "steps", "save_steps": 2, "gradient_accumulation_steps": 4}
    for resume in None, str(tmp_path / "checkpoint-2"):
        with transformers.launched():
            model, rows = transformers.Point(), transformers.gradients(*GRADIENTS)
            trainer = transformers.on_point(model, rows, tmp_path, given={"spikes": GUARD}, **options)
            trainer.train(resume_from_checkpoint=resume)
            assert_one_spike(trainer.stepper)


def test_mmengine(tmp_path):
    wrapper = mmengine.descent(spikes={"warmup": 2}, accumulative_counts=4)
    runner = mmengine.train(tmp_path, mmengine.Slope, mmengine.slopes(*GRADIENTS), wrapper)
    assert_one_spike(runner.optim_wrapper.stepper)
    assert "the gradient norm spiked" in mmengine.log_of(runner)


def test_a_bad_argument_is_refused_before_training():
    wrapper = partial(SurestepOptimWrapper, surestep.SGD(Point().parameters()))
    for make, spikes in (SurestepPrecision, 6), (transformers.Trainer, "yes"), (wrapper, {"sigma": 6}):
        with pytest.raises(ValueError, match=r"^spikes="):
            make(spikes=spikes)
