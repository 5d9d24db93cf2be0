"""Validation and `EMAHook` with half weights, in mmengine's real Runner."""

import pytest
import torch
from mmengine import hooks
from mmengine.model import BaseModel
from mmengine.structures import BaseDataElement, InstanceData
from torch import nn

from tests.support.mmengine import Accuracy, Net, adamw, images, loader, runner, train
from tests.support.steppers import assert_identical

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Environment variable TORCH_FORCE")]


class Masters(hooks.Hook):
    def __init__(self):
        self.history = []

    def after_train_iter(self, runner, **_):
        self.history.append(runner.optim_wrapper.stepper.fp32_weights())


class HalfNet(Net):
    def __init__(self):
        super().__init__()
        self.bfloat16()

    def forward(self, images, labels, mode="loss"):
        return super().forward(images.bfloat16(), labels, mode)


def average_of(found):
    (hook,) = (each for each in found.hooks if isinstance(each, hooks.EMAHook))
    return dict(hook.ema_model.module.state_dict())


@pytest.mark.parametrize(
    ("model", "precision", "kind", "buffers", "by_name"),
    [
        (Net, "bf16-weights", "SurestepAdamW", False, True),
        (Net, "bf16-weights", "RAdam", True, False),
        (HalfNet, None, "SurestepAdamW", True, True),
    ],
)
def test_the_ema_hook_averages_the_masters_through_validation_and_a_resume(
    tmp_path, model, precision, kind, buffers, by_name
):
    def run(*others, **settings):
        options = {"momentum": 0.01, "update_buffers": buffers}
        hook = {"type": "EMAHook", **options} if by_name else hooks.EMAHook(**options)
        wrapper = adamw(kind=kind, precision=precision, accumulative_counts=1)
        return train(tmp_path, model, images(7), wrapper, hooks=[hook, *others], **settings)

    validation = {"val_dataloader": loader(images(1)), "val_cfg": {}, "val_evaluator": [Accuracy()]}
    whole = run(masters := Masters(), save_every=4, **validation)
    first, *later = masters.history
    for name in ["conv.weight", "head.bias", *(["norm.running_var"] if buffers else [])]:
        average = first[name].double()
        for weights in later:
            average = average.lerp(weights[name].double(), 0.01)
        torch.testing.assert_close(average_of(whole)[name], average.float(), rtol=1e-6, atol=1e-7)
    resumed = run(resume=tmp_path / "iter_4.pth")  # and not validated, which so changes nothing
    assert_identical(average_of(resumed), average_of(whole))
    assert_identical(resumed.optim_wrapper.stepper.fp32_weights(), later[-1])


class Head(nn.Linear):
    def predict_by_feat(self, offsets):
        return 601 + 0 * offsets  # which bf16 cannot hold


class Detector(BaseModel):
    def __init__(self):
        super().__init__()
        self.head, self.scorer = Head(2, 4), nn.Linear(2, 1)

    def forward(self, x, mode):
        if mode != "predict":
            return self.head(x)
        boxes = self.head.predict_by_feat(self.head(x))
        found = InstanceData(boxes=boxes, scores=self.scorer(x), labels=torch.zeros(1, dtype=torch.long))
        return [BaseDataElement(found=found)]


@pytest.mark.parametrize(("precision", "corner"), [("bf16-weights", 601), ("bf16-true", 600)])
def test_predictions_are_fp32(tmp_path, precision, corner):
    found = runner(tmp_path, Detector, images(1), adamw(precision=precision))
    model, x = found.model.eval(), torch.ones(1, 2, dtype=torch.bfloat16)
    found.build_optim_wrapper(found.optim_wrapper).initialize_count_status(model, 0, 1)
    (sample,) = model.val_step({"x": x})
    assert sample.found.boxes.tolist() == [[corner] * 4]
    assert (sample.found.scores.dtype, sample.found.labels.dtype) == (torch.float32, torch.long)
    assert model(x, mode="tensor").dtype == torch.bfloat16
