"""Under Lightning: a checkpoint that a callback has renamed, and a scheduler that holds another."""

import pytest
import torch
from lightning.pytorch.callbacks import ModelPruning
from torch.optim.lr_scheduler import ExponentialLR, LRScheduler

import surestep
from tests.support.lightning import ADVICE, Net, SaveAfter, Slope, data, fit, value, weights
from tests.support.steppers import NAN, assert_identical

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings(ADVICE, "ignore:.*LeafSpec")]


@pytest.mark.parametrize("kind", [surestep.AdamW, torch.optim.RAdam])
def test_a_checkpoint_in_which_pruning_was_made_permanent_resumes_in_a_plain_model(kind, tmp_path):
    """Nothing is pruned away, so only the names change, and the run must equal one without the callback."""
    batches, path, options = data(8), tmp_path / "run.ckpt", {"accumulate_grad_batches": 3, "max_epochs": 2}
    pruning = ModelPruning(
        "l1_unstructured", amount=1e-9, parameter_names=["weight"], use_lottery_ticket_hypothesis=False
    )
    fit(Net(kind), batches, "bf16-true", callbacks=[pruning, SaveAfter(12, path)], **options)
    saved = torch.load(path, weights_only=True)
    assert "layers.0.weight" in saved["state_dict"]
    assert (
        "layers.0.weight_orig"
        in saved["optimizer_states"][0]["param_groups"][0]["surestep"]["stepper"]["masters"]
    )

    resumed = fit(Net(kind), batches, "bf16-true", resume=path, **options)
    assert_identical(weights(resumed), weights(fit(Net(kind), batches, "bf16-true", **options)))


def test_a_scheduler_that_holds_another_goes_on_after_a_skip(backend):
    class Then(LRScheduler):
        def __init__(self, inner, trainer):
            self.inner, self.trainer = inner, trainer
            super().__init__(inner.optimizer)

        def step(self):
            self.last_epoch += 1
            if self.last_epoch:
                self.inner.step()

    class Module(Slope):
        def configure_optimizers(self):
            optimizer = surestep.SGD(self.parameters(), lr=1.0)
            scheduler = Then(ExponentialLR(optimizer, 0.5), self.trainer)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    found = fit(Module(), [1, NAN, 1, 1, 1])
    assert value(found) == -1.875 and found.lr_scheduler_configs[0].scheduler.trainer is found
