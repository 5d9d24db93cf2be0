"""Small modules for Lightning's real Trainer."""

import itertools
import os
from unittest import mock

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy
from torch import nn

import surestep
from surestep.integrations.lightning import SurestepPrecision
from tests.support.steppers import Point

# Lightning's advice about loaders and loggers, which these runs do not follow.
ADVICE = "ignore::lightning.fabric.utilities.warnings.PossibleUserWarning"


class Net(pl.LightningModule):
    def __init__(self, kind=surestep.AdamW, weigh=False, norm=nn.BatchNorm1d, frequency=1):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(4, 6), norm(6), nn.Tanh(), nn.Linear(6, 2))
        self.kind, self.weigh, self.frequency = kind, weigh, frequency

    def loss(self, batch):
        return nn.functional.mse_loss(self.layers(batch[0]).float(), batch[1].float())

    def training_step(self, batch):
        if self.weigh:
            self.trainer.precision_plugin.weigh(len(batch[0]))
        self.log("loss", loss := self.loss(batch))
        return loss

    def configure_optimizers(self):
        optimizer = self.kind(self.parameters(), lr=0.01, weight_decay=0.1, eps=1e-4)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
        return [optimizer], [{"scheduler": scheduler, "interval": "step", "frequency": self.frequency}]


class Validated(Net):
    def validation_step(self, batch):
        self.log("validation", self.loss(batch))


class Slope(pl.LightningModule):
    """One weight under plain SGD from rate 1. A batch is its gradient, or that with a weight."""

    def __init__(self, start=0, decay=1.0, kind=surestep.SGD):
        super().__init__()
        self.point, self.decay, self.kind = Point(w=start), decay, kind

    def training_step(self, batch):
        gradient, *weight = batch if isinstance(batch, list | tuple) else [batch]
        if weight:
            self.trainer.precision_plugin.weigh(*weight)
        return None if gradient == "none" else self.point(gradient)

    def configure_optimizers(self):
        optimizer = self.kind(self.parameters(), lr=1.0)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, self.decay)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Batches:
    """A loader that resumes where it stopped, as Lightning asks of one."""

    def __init__(self, batches):
        self.batches, self.drawn, self.start = batches, 0, 0

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        start, self.start = self.start, 0
        for self.drawn, batch in enumerate(self.batches[start:], start + 1):  # noqa: B020
            yield batch

    def state_dict(self):
        return {"drawn": self.drawn % len(self)}

    def load_state_dict(self, state):
        self.start = state["drawn"]


class SaveAfter(pl.Callback):
    def __init__(self, batches, path):
        self.batches, self.path = batches, path

    def on_train_batch_end(self, trainer, *_):
        if trainer.fit_loop.total_batch_idx + 1 == self.batches:
            trainer.save_checkpoint(self.path, weights_only=False)


class Recorder(pl.loggers.Logger):
    name, version = "recorder", 0

    def __init__(self):
        super().__init__()
        self.rows = []

    def log_hyperparams(self, *_):
        pass

    def log_metrics(self, metrics, step=None):
        self.rows.append({"step": step, **metrics})


class StartedRanks(LightningEnvironment):
    creates_processes_externally = True

    def global_rank(self):
        return dist.get_rank()

    local_rank = global_rank


def data(count, sizes=(4,), seed=1):
    generator = torch.Generator().manual_seed(seed)
    return [
        (torch.randn(size, 4, generator=generator), torch.randn(size, 2, generator=generator))
        for size in itertools.islice(itertools.cycle(sizes), count)
    ]


def trainer(plugin, **options):
    """`plugin` is ours, the name of a precision for ours, or "stock"."""
    plugins = [] if plugin == "stock" else [plugin if hasattr(plugin, "weigh") else SurestepPrecision(plugin)]
    if "strategy" in options and dist.is_initialized():
        options = {"devices": dist.get_world_size()} | options
        plugins.append(StartedRanks())
    elif dist.is_initialized() and dist.get_world_size() > 1:
        strategy = DDPStrategy(cluster_environment=StartedRanks(), **options.pop("ddp", {}))
        options = {"devices": dist.get_world_size(), "strategy": strategy} | options
    quiet = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    return pl.Trainer(
        **quiet | {"accelerator": "cpu", "max_epochs": 1, "log_every_n_steps": 1} | options, plugins=plugins
    )


def fit(module, batches, plugin=None, resume=None, validation=None, **options):
    with mock.patch.dict(os.environ):
        found = trainer(plugin, **options)
        found.fit(
            module, Batches(batches), validation and Batches(validation), ckpt_path=resume, weights_only=True
        )
    return found


def weights(found):
    if hasattr(found.precision_plugin, "weigh"):
        return found.precision_plugin.stepper.fp32_weights()
    return dict(found.lightning_module.state_dict())


def value(found):
    return weights(found)["point.w"].item()
