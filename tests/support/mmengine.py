"""Small models for mmengine's real Runner, and a way to run them from a config."""

import itertools
import logging
import operator
import os
from unittest import mock

import torch
import torch.distributed as dist
from mmengine.config import Config
from mmengine.evaluator import BaseMetric
from mmengine.hooks import Hook
from mmengine.model import BaseModel
from mmengine.runner import Runner
from torch import nn

from tests.support.steppers import Point

_runs = itertools.count()
OURS = "SurestepOptimWrapper"


class Net(BaseModel):
    def __init__(self, norm=True):
        super().__init__()
        self.conv = nn.Conv2d(1, 4, 3)
        self.norm = nn.BatchNorm2d(4) if norm else nn.Identity()
        self.head = nn.Linear(16, 3)

    def forward(self, images, labels, mode="loss"):
        logits = self.head(self.norm(self.conv(images)).tanh().flatten(1)).float()
        if mode == "loss":
            return {"loss": nn.functional.cross_entropy(logits, labels)}
        return logits.argmax(1).eq(labels).tolist()


class Slope(BaseModel):
    """One weight, from 0, whose gradient is the batch."""

    def __init__(self):
        super().__init__()
        self.point = Point()

    def forward(self, gradient, weight=1, mode="loss"):
        return {"loss": self.point(gradient)}


class Accuracy(BaseMetric):
    default_prefix = "test"

    def process(self, data_batch, data_samples):
        self.results += data_samples

    def compute_metrics(self, results):
        return {"seen": len(results)}


class Weigh(Hook):
    def before_train_iter(self, runner, batch_idx, data_batch=None):
        runner.optim_wrapper.weigh(
            data_batch["weight"] if "weight" in data_batch else len(data_batch["labels"])
        )


def images(count, sizes=(4,), seed=1):
    generator = torch.Generator().manual_seed(seed)
    return [
        {
            "images": torch.randn(size, 1, 4, 4, generator=generator),
            "labels": torch.randint(3, (size,), generator=generator),
        }
        for size in itertools.islice(itertools.cycle(sizes), count)
    ]


def slopes(*gradients):
    return [{"gradient": gradient} for gradient in gradients]


def loader(batches):
    return torch.utils.data.DataLoader(batches, collate_fn=operator.itemgetter(0))


def runner(folder, model, batches, optim_wrapper, epochs=None, save_every=-1, hooks=(), **settings):
    """A Runner from a config that names everything of ours by string. Models and data are handed in."""
    config = Config(
        {
            "custom_imports": {"imports": ["surestep.integrations.mmengine"]},
            "train_cfg": (
                {"by_epoch": True, "max_epochs": epochs}
                if epochs
                else {"by_epoch": False, "max_iters": len(batches), "val_interval": 3}
            ),
            "default_hooks": {
                "checkpoint": {
                    "type": "CheckpointHook",
                    "by_epoch": bool(epochs),
                    "interval": save_every,
                    "save_last": False,
                },
                "logger": {"type": "LoggerHook", "interval": 1, "log_metric_by_epoch": bool(epochs)},
            },
            "log_processor": {"by_epoch": bool(epochs)},
            "randomness": {"seed": 0},
        }
    )
    (config if isinstance(optim_wrapper, dict) else settings)["optim_wrapper"] = optim_wrapper
    ranks = dist.is_initialized() and dist.get_world_size() > 1
    if ranks:
        config.model_wrapper_cfg = {"device_ids": None}
    config = Config.fromstring(config.pretty_text, ".py")  # which follows custom_imports
    arguments = {key: config[key] for key in config.keys() - {"custom_imports", "model_wrapper_cfg"}}
    torch.manual_seed(0)
    # The banner about the machine starts several processes for each runner.
    with mock.patch.dict(os.environ, LOCAL_RANK="0"), mock.patch.object(Runner, "_log_env"):
        return Runner(
            model=model(),
            work_dir=str(folder),
            train_dataloader=loader(batches),
            custom_hooks=list(hooks),
            launcher="pytorch" if ranks else "none",
            experiment_name=f"run{next(_runs)}",
            default_scope=None,
            cfg=config,
            **arguments | settings,
        )


def train(folder, *arguments, resume=None, **settings):
    if resume:
        settings |= {"resume": True, "load_from": str(resume)}
    found = runner(folder, *arguments, **settings)
    with mock.patch.dict(os.environ, TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD="1"):
        found.train()
    return found


def log_of(found):
    (handler,) = (each for each in found.logger.handlers if isinstance(each, logging.FileHandler))
    with open(handler.baseFilename, encoding="utf-8") as file:
        return file.read()


def weights(found):
    wrapper = found.optim_wrapper
    if hasattr(wrapper, "stepper"):
        return wrapper.stepper.fp32_weights()
    return dict(getattr(found.model, "module", found.model).state_dict())


def value(found):
    return weights(found)["point.w"].item()


def descent(**options):
    """Plain SGD at rate 1, so that an update subtracts the gradient."""
    return {"type": OURS, "optimizer": {"type": "SurestepSGD", "lr": 1.0}, **options}


def adamw(wrapper=OURS, kind="SurestepAdamW", **options):
    return {
        "type": wrapper,
        "optimizer": {"type": kind, "lr": 0.01, "weight_decay": 0.1, "eps": 1e-4},
        "accumulative_counts": 3,
        "clip_grad": {"max_norm": 0.5},
        **options,
    }


def warm_up():
    return [{"type": "LinearLR", "start_factor": 0.1, "by_epoch": False, "end": 7}]
