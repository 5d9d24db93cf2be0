"""`ema` in the real trainers: a skip, validation with the average, and a resume from their checkpoints."""

from functools import partial

import pytest
import torch
from safetensors.torch import load_file

import surestep
from surestep.integrations.lightning import SurestepPrecision
from surestep.integrations.mmengine import SurestepOptimWrapper
from tests.docs.test_pages import ROOT, examples
from tests.support import lightning, mmengine, transformers
from tests.support.steppers import NAN, Point

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings(lightning.ADVICE)]

# The weight goes to 4, 8 and 16, and an average with a decay of 0.5 to 2, 5 and 10.5.
GRADIENTS = [-4, NAN, -4, -8]


def ends(stepper):
    return [[each.item() for each in stepper.fp32_weights(ema=ema).values()] for ema in (False, True)]


def test_lightning(tmp_path):
    class Validated(lightning.Slope):
        def validation_step(self, batch):
            with self.trainer.precision_plugin.stepper.use_ema():
                self.log("w", self.point.w.item(), batch_size=1)

    path = tmp_path / "run.ckpt"
    for options in {"callbacks": [lightning.SaveAfter(3, path)]}, {"resume": path}:
        plugin = SurestepPrecision("bf16-true", ema=0.5)
        found = lightning.fit(Validated(), GRADIENTS, plugin, validation=[0], **options)
        assert (ends(plugin.stepper), found.callback_metrics["w"]) == ([[16], [10.5]], 10.5)


def test_transformers(tmp_path):
    rows = transformers.gradients(*GRADIENTS)
    for resume in None, str(tmp_path / "checkpoint-3"):
        with transformers.launched():
            model, options = (
                transformers.Point(dtype=torch.bfloat16),
                {"save_strategy": "steps", "save_steps": 3},
            )
            trainer = transformers.on_point(model, rows, tmp_path, given={"ema": 0.5}, **options)
            trainer.train(resume_from_checkpoint=resume)
            assert ends(trainer.stepper) == [[16], [10.5]]


def test_mmengine_with_the_hook_of_the_manual(tmp_path):
    page, seen = examples(ROOT / "docs/trainers/mmengine.md"), []
    exec(page[page.index("from contextlib import") :], manual := {"__name__": "manual"})

    class Validated(mmengine.Slope):
        def val_step(self, data):
            seen.append(self.point.w.item())
            return [True]

    def run(**options):
        validation = {
            "val_dataloader": mmengine.loader([0]),
            "val_cfg": {},
            "val_evaluator": [mmengine.Accuracy()],
        }
        arguments = Validated, mmengine.slopes(*GRADIENTS), mmengine.descent(ema={"decay": 0.5})
        return mmengine.train(tmp_path, *arguments, hooks=[manual["UseAverage"]()], **validation, **options)

    assert (ends(run(save_every=3).optim_wrapper.stepper), seen) == ([[16], [10.5]], [5, 10.5])
    assert load_file(tmp_path / "average.safetensors") == {"point.w": 10.5}
    stepper = run(resume=tmp_path / "iter_3.pth").optim_wrapper.stepper
    (weight,), (average,) = ends(stepper)
    assert (stepper.updates, average) == (3, (5 + weight) / 2)


def test_a_bad_argument_is_refused_before_training():
    wrapper = partial(SurestepOptimWrapper, surestep.SGD(Point().parameters()))
    for make, ema in (SurestepPrecision, 2), (transformers.Trainer, True), (wrapper, {"momentum": 0.1}):
        with pytest.raises(ValueError, match=r"^ema="):
            make(ema=ema)
