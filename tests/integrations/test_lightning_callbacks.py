"""Lightning's own callbacks, tuners and order of events: the stock plugin against ours."""

import os
from functools import partial
from unittest import mock

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch import callbacks
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.optim import lr_scheduler

from tests.support.lightning import ADVICE, Batches, Net, Recorder, Slope, data, fit, trainer, value, weights
from tests.support.steppers import INF

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings(ADVICE, "ignore:Checkpoint directory", "ignore:.*LeafSpec", "ignore:SWA is"),
    pytest.mark.filterwarnings("ignore:.*returned `None`", "ignore:The provided params to be frozen"),
]
close = partial(torch.testing.assert_close, rtol=1e-4, atol=1e-5, check_dtype=False)


class Tuned(pl.LightningModule):
    def __init__(self, kind, schedule=None, interval="step"):
        super().__init__()
        torch.manual_seed(0)
        self.backbone, self.head = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6)), nn.Linear(6, 2)
        self.kind, self.schedule, self.interval, self.lr, self.batch_size = kind, schedule, interval, 0.05, 8

    def loss(self, batch):
        return nn.functional.mse_loss(self.head(self.backbone(batch[0]).tanh()).float(), batch[1].float())

    def training_step(self, batch):
        self.log("loss", loss := self.loss(batch))
        return loss

    def validation_step(self, batch):
        self.log("validation", self.loss(batch))

    def train_dataloader(self):
        rows = torch.utils.data.TensorDataset(*data(1, sizes=(32,))[0])
        return torch.utils.data.DataLoader(rows, self.batch_size)

    def val_dataloader(self):
        return Batches(data(1, seed=2))

    def configure_optimizers(self):
        optimizer = self.kind([p for p in self.parameters() if p.requires_grad], lr=self.lr)
        if self.schedule is None:
            return optimizer
        config = {"scheduler": self.schedule(optimizer), "interval": self.interval, "monitor": "loss"}
        return [optimizer], [config]


class Interrupt(pl.Callback):
    def on_train_epoch_start(self, trainer, _):
        if trainer.current_epoch == 2 and trainer.ckpt_path is None:
            raise InterruptedError


def swa():
    """The stock Trainer ends the pass for batch norm with a step on old gradients, so they are cleared."""
    clear = callbacks.LambdaCallback(on_train_epoch_start=lambda _, module: module.zero_grad())
    return [callbacks.StochasticWeightAveraging(0.02, 2), clear]


def sequential(optimizer):
    parts = [lr_scheduler.LinearLR(optimizer, total_iters=2), lr_scheduler.CosineAnnealingLR(optimizer, 5)]
    return lr_scheduler.SequentialLR(optimizer, parts, [2])


def pruning(**options):
    return callbacks.ModelPruning("l1_unstructured", parameter_names=["weight"], amount=0.1, **options)


DECAY = partial(lr_scheduler.ExponentialLR, gamma=0.8)
# For each: its callbacks, the module's schedule, and whether the stock Trainer can resume it.
CASES = {
    "BackboneFinetuning": (lambda: [callbacks.BackboneFinetuning(1, backbone_initial_lr=0.05)], None, True),
    "BatchSizeFinder": (lambda: [callbacks.BatchSizeFinder(max_trials=2, steps_per_trial=1)], DECAY, False),
    "EarlyStopping": (lambda: [callbacks.EarlyStopping("validation", 10, patience=2)], DECAY, True),
    "EMAWeightAveraging": (lambda: [callbacks.EMAWeightAveraging(decay=0.5)], DECAY, True),
    "GradientAccumulationScheduler": (lambda: [callbacks.GradientAccumulationScheduler({2: 4})], DECAY, True),
    "LearningRateFinder": (lambda: [callbacks.LearningRateFinder(0.01, 0.1, 14, "linear")], DECAY, False),
    "LearningRateMonitor": (lambda: [callbacks.LearningRateMonitor("step", True, True)], sequential, True),
    "ModelPruning": (lambda: [pruning(use_lottery_ticket_hypothesis=False)], DECAY, True),
    "ModelPruning-lottery": (lambda: [pruning()], DECAY, False),
    "OneCycleLR": (list, partial(lr_scheduler.OneCycleLR, max_lr=0.1, total_steps=9), True),
    "ReduceLROnPlateau": (list, partial(lr_scheduler.ReduceLROnPlateau, patience=0, threshold=0.9), True),
    "StochasticWeightAveraging": (swa, DECAY, True),
    "WeightAveraging": (lambda: [callbacks.WeightAveraging()], DECAY, True),
}
MOMENTUM = partial(torch.optim.SGD, momentum=0.5)


class Foreign(torch.optim.SGD):
    def __init__(self, params, lr):
        super().__init__(params, lr, momentum=0.5)


def run(case, plugin, kind, folder, resume=None, extra=()):
    make, schedule, _ = CASES[case]
    module = Tuned(kind, schedule)
    found = trainer(
        plugin,
        max_epochs=3,
        accumulate_grad_batches=1 if case.startswith("Gradient") else 2,
        gradient_clip_val=0.5,
        callbacks=[*make(), *extra, callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1)],
        enable_checkpointing=True,
        default_root_dir=folder,
        logger=Recorder(),
    )
    with mock.patch.dict(os.environ):
        found.fit(module, ckpt_path=resume, weights_only=False)
    state = {name: each.float() for name, each in module.state_dict().items()}
    return state, found.logger.rows


@pytest.mark.parametrize("case", CASES)
def test_a_stock_callback_or_scheduler_gives_the_stock_run(case, tmp_path):
    """In fp32 to rounding. With bf16 weights and a foreign optimizer, as far as 8 bits can tell."""
    if case == "WeightAveraging" and torch.__version__ < "2.14":
        pytest.skip("an older torch's AveragedModel refuses an fp32 average of half weights")
    variants = {"stock": MOMENTUM, None: MOMENTUM, "bf16-weights": Foreign}
    for resumed in (False, True)[: 1 + CASES[case][2]]:
        wanted, found, half = (
            run(case, plugin, kind, folder, folder / "epoch=1.ckpt" if resumed else None)
            for plugin, kind in variants.items()
            for folder in [tmp_path / str(plugin)]
        )
        close(found, wanted)
        close(half[0], wanted[0], rtol=0, atol=0.02)


@pytest.mark.filterwarnings("ignore:.*ckpt_path")
def test_a_checkpoint_on_an_exception_resumes_as_the_stock_one(tmp_path):
    ends = []
    for plugin in "stock", None:
        with pytest.raises(InterruptedError):
            extra = Interrupt(), callbacks.OnExceptionCheckpoint(tmp_path)
            run("OneCycleLR", plugin, MOMENTUM, tmp_path, extra=extra)
        ends.append(run("OneCycleLR", plugin, MOMENTUM, tmp_path, tmp_path / "on_exception.ckpt"))
        (tmp_path / "on_exception.ckpt").unlink()
    close(*ends)


@pytest.mark.parametrize("tune", ["lr_find", "scale_batch_size"])
def test_a_fit_after_the_tuner_is_the_stock_one(tune, tmp_path):
    def tuned(plugin):
        module, found = Tuned(MOMENTUM, DECAY), trainer(plugin, default_root_dir=tmp_path)
        options = (
            {"max_trials": 2} if tune != "lr_find" else {"min_lr": 0.01, "max_lr": 0.1, "num_training": 14}
        )
        getattr(Tuner(found), tune)(module, **options)
        found.fit(module)
        return module.lr, module.batch_size, weights(found)

    wanted = tuned("stock")
    close(tuned(None), wanted)
    close(tuned("bf16-weights")[1], wanted[1])


def test_a_fit_after_weight_averaging_keeps_the_renewed_statistics():
    module = Net()
    found = fit(module, data(4), max_epochs=3, callbacks=[callbacks.StochasticWeightAveraging(0.05, 2)])
    renewed = {name: each.clone() for name, each in module.state_dict().items()}
    found.callbacks.clear()
    found.fit(module, Batches(data(4)))  # max_epochs is reached, so it trains nothing
    close(module.state_dict(), renewed, rtol=0, atol=0)


class Warming(Slope):
    def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
        optimizer.step(closure=optimizer_closure)
        if batch_idx == 0:
            optimizer.param_groups[0]["lr"] = 4.0


def test_the_scheduler_moves_after_the_whole_of_optimizer_step(backend):
    assert [value(fit(Warming(decay=0.5), [1, 1, 1], plugin)) for plugin in ("stock", None)] == [-4, -4]
    assert value(fit(Warming(decay=0.5), [INF, "none", 1, INF, "none", 1])) == -2 - 0.5


def test_a_window_without_a_loss_has_the_stock_events():
    def events(plugin):
        seen = []
        before = callbacks.LambdaCallback(on_before_optimizer_step=lambda t, *_: seen.append(t.global_step))
        found = fit(Slope(decay=0.5), [1, "none", 1], plugin, callbacks=[before])
        return seen, value(found), found.fit_loop.epoch_loop.scheduler_progress.total.completed

    assert events(None) == events("stock") == ([0, 1, 2], -1.25, 3)


def test_64_true_is_the_stock_one():
    class Double(Net):
        def loss(self, batch):
            assert torch.zeros(1).dtype == batch[0].dtype == torch.float64
            return nn.functional.mse_loss(self.layers(batch[0]), batch[1])

    options = {"accumulate_grad_batches": 3, "gradient_clip_val": 0.1}
    found = fit(Double(torch.optim.AdamW), data(6), "64-true", **options)
    wanted = fit(Double(torch.optim.AdamW), data(6), "stock", precision="64-true", **options)
    torch.testing.assert_close(weights(found), weights(wanted), rtol=1e-10, atol=1e-10)
    with found.init_module():
        assert (found.precision, torch.zeros(1).dtype) == ("64-true", torch.float64)
