"""Runs of mmcv's own runners, built from configs."""

import copy
import logging
from unittest import mock

import mmcv
import torch
import torch.distributed as dist
from mmcv.runner import build_optimizer, build_runner
from torch import nn
from torch.utils.data import DataLoader

import surestep.integrations.mmcv  # noqa: F401

EPOCH = 5  # iterations


class Net(nn.Module):
    """Takes its data by iteration, since `IterBasedRunner` restarts the loader when it resumes."""

    def __init__(self, norm=False, uneven=False):
        super().__init__()
        torch.manual_seed(0)
        middle = nn.BatchNorm2d(4) if norm else nn.Identity()
        self.layers = nn.Sequential(nn.Conv2d(1, 4, 3), middle, nn.Tanh(), nn.Flatten(), nn.Linear(16, 3))
        self.uneven, self.fp16_enabled = uneven, False

    def batch(self, at, rank=0):
        generator = torch.Generator().manual_seed(2 * at + rank)
        size = 2 + (at + 2 * rank) % 5 if self.uneven else 4
        return torch.randn(size, 1, 4, 4, generator=generator), torch.randint(3, (size,), generator=generator)

    def forward(self, x):
        with torch.autocast(
            "cpu", torch.float16, enabled=self.fp16_enabled or torch.is_autocast_enabled("cpu")
        ):
            return self.layers(x)

    def train_step(self, _, optimizer, clock, wrapper=None):
        x, y = self.batch(clock(), dist.get_rank() if dist.is_initialized() else 0)
        loss = nn.functional.cross_entropy((wrapper or self)(x).float(), y)
        return {"loss": loss, "log_vars": {"loss": loss.item()}, "num_samples": len(x)}


class Replicated(nn.parallel.DistributedDataParallel):
    def train_step(self, _, optimizer, clock):
        return self.module.train_step(_, optimizer, clock, self)


class Point(nn.Module):
    """One weight from 0, whose gradient in each iteration is given. The loss is always 4."""

    def __init__(self, gradients):
        super().__init__()
        self.w, self.gradients = nn.Parameter(torch.zeros(1)), gradients

    def forward(self, at):
        w, gradient = self.w * 1, self.gradients[at]
        w.register_hook(lambda seed: seed * gradient)
        return (w - w.detach()).float().sum() + 4

    def train_step(self, _, optimizer, clock, wrapper=None):
        return {"loss": (wrapper or self)(clock()), "num_samples": 1}


PLAIN = {"optimizer": {"type": "SGD", "lr": 1.0}, "lr_config": {"policy": "fixed"}}


def runner_for(model, folder, hook, iters=None, epochs=None, meta=None, prepare=None, **settings):
    """What mmdetection's `train_detector` does with a config."""
    config = mmcv.Config(
        {
            "runner": {"type": "EpochBasedRunner", "max_epochs": epochs}
            if epochs
            else {"type": "IterBasedRunner", "max_iters": iters},
            "optimizer": {
                "type": "AdamW",
                "lr": 0.05,
                "weight_decay": 0.1,
                "paramwise_cfg": {"bias_decay_mult": 0.0},
            },
            "optimizer_config": copy.deepcopy(hook) if isinstance(hook, dict) else hook,
            "lr_config": {"policy": "CosineAnnealing", "min_lr": 0.01, "by_epoch": False},
            "checkpoint_config": {"interval": 1 if epochs else 4},
            **copy.deepcopy(settings),
        }
    )
    optimizer = build_optimizer(model, config.optimizer)
    if prepare:
        model, optimizer = prepare(model, optimizer)
    if dist.is_initialized():
        model = Replicated(model)
    arguments = {"model": model, "optimizer": optimizer, "work_dir": str(folder), "meta": meta}
    runner = build_runner(config.runner, arguments | {"logger": logging.getLogger("runner")})
    runner.register_training_hooks(config.lr_config, config.optimizer_config, config.checkpoint_config)
    return runner


def run(runner, resume=None):
    if resume:
        runner.resume(str(resume), map_location="cpu")
    with mock.patch("time.sleep"):  # the runners rest for seconds between epochs
        runner.run([DataLoader(range(EPOCH))], [("train", 1)], clock=lambda: runner.iter)
    if dist.is_initialized():
        dist.barrier()
    return runner


def hook_of(runner):
    return next(hook for hook in runner.hooks if isinstance(hook, mmcv.runner.OptimizerHook))


def weights(runner):
    return torch.cat([param.detach().float().flatten() for param in runner.model.parameters()])


def big_batches(net, iters, window, max_norm, size=1):
    """Stock SGD in float64, with each window of all ranks as one batch."""
    net = copy.deepcopy(net).double()
    optimizer = torch.optim.SGD(net.parameters(), lr=1.0)
    for start in range(0, iters, window):
        batches = [
            net.batch(at, rank) for at in range(start, min(start + window, iters)) for rank in range(size)
        ]
        x, y = map(torch.cat, zip(*batches, strict=True))
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(x.double()), y).backward()
        nn.utils.clip_grad_norm_(net.parameters(), max_norm)
        optimizer.step()
    return torch.cat([param.detach().float().flatten() for param in net.parameters()])
