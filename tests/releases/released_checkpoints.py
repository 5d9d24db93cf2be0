"""The checkpoints that a release writes, and the runs that go on from them."""

import os
from functools import partial

import torch
import torch.distributed as dist
from released_pickles import (
    dynamic_scale,
    end_of,
    fairseq_goes_on,
    fit,
    fp16_optimizer,
    larc,
    lightning_plugin,
)
from released_runs import layer, loss, network, numbers, plain
from torch import nn

import surestep
from surestep.integrations import apex

# A stepper's state names the class of each optimizer and scheduler, and is refused by any other.


def by_hand(build, precision, model):
    optimizer = build(model.parameters(), lr=0.03)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    return surestep.Stepper(model, optimizer, precision=precision, accumulate=2, scheduler=scheduler)


def from_config(scheduler, model):
    config = {"optimizer": {"type": "AdamW", "lr": 0.03}, "scheduler": scheduler, "accumulate": 2}
    return surestep.build(model, config)


_split = {"master": "split", "moments": "int8"}
STEPPERS = {
    "adamw": partial(by_hand, partial(surestep.AdamW, **_split), "bf16-true"),
    "adam": partial(by_hand, surestep.Adam, "bf16-true"),
    "sgd": partial(by_hand, partial(surestep.SGD, momentum=0.9), "bf16-true"),
    "master-weights": partial(by_hand, torch.optim.RMSprop, "bf16-true"),
    "apex-fused-adam": partial(by_hand, apex.optimizers.FusedAdam, None),
    "apex-fused-sgd": partial(by_hand, partial(apex.optimizers.FusedSGD, momentum=0.9), None),
    "apex-npu-fused-adamw": partial(by_hand, apex.optimizers.NpuFusedAdamW, None),
    "apex-larc": partial(by_hand, larc, None),
    "config": partial(from_config, {"type": "StepLR", "step_size": 1, "gamma": 0.5}),
    "config-warmup": partial(from_config, {"type": "CosineAnnealingLR", "T_max": 8, "warmup": 2}),
}


def feed(model, stepper, steps):
    reports = [stepper.step(loss(model.parameters(), step), weight=1 + step % 3) for step in steps]
    return plain({**end_of(stepper), "reports": [report.as_dict() for report in reports if report]})


def save_stepper(name):
    model = layer()
    feed(model, stepper := STEPPERS[name](model), range(3))
    return {"model": model.state_dict(), "stepper": stepper.state_dict()}, model, stepper


def resume_stepper(name, saved):
    model = layer(key=5)
    stepper = STEPPERS[name](model)
    model.load_state_dict(saved["model"])
    stepper.load_state_dict(saved["stepper"])
    return feed(model, stepper, range(3, 8))


def resume_fairseq(name, saved):
    optimizer = fp16_optimizer(name, key=5)
    with torch.no_grad():
        for param, weight in zip(optimizer.params, saved["weights"], strict=True):
            param.copy_(weight)
    optimizer.load_state_dict(saved["optimizer"])
    return plain(fairseq_goes_on(optimizer))


def lightning_run(checkpoint=None):
    fit(plugin := lightning_plugin(), 2, checkpoint)
    return plain({**end_of(plugin.stepper), "report": plugin.report.as_dict()})


# Folders of two ranks, with the micro-batches that each rank has seen. A window has three.
FOLDERS = {"between-windows": 3, "inside-a-window": 5}


def _replicated(key):
    model = nn.parallel.DistributedDataParallel(network(key))
    optimizer = surestep.AdamW(model.parameters(), lr=0.03)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    options = {"accumulate": 3, "clip_norm": 1.0, "loss_scale": dynamic_scale()}
    return model, surestep.Stepper(model, optimizer, scheduler=scheduler, **options)


def _feed_rank(model, stepper, steps):
    reports = []
    for step in steps:
        key = 2 * step + dist.get_rank()
        with stepper.forward():
            # The output counts for nothing: its rounding depends on the CPU, and Adam would magnify that.
            value = 0 * model(numbers((4, 4), key)).sum() + loss(model.parameters(), key)
        reports.append(stepper.step(value, weight=1 + key % 3))
    return plain({**end_of(stepper), "reports": [report.as_dict() for report in reports if report]})


def save_folder(parent, name):
    """What this rank ends with, in a run that saves on the way."""
    model, stepper = _replicated(0)
    _feed_rank(model, stepper, range(FOLDERS[name]))
    os.chdir(parent)  # torch's index holds the path as it is given
    surestep.save(name, stepper, {"next": FOLDERS[name], "rank": dist.get_rank()})
    return _feed_rank(model, stepper, range(FOLDERS[name], 9))


def resume_folder(path):
    model, stepper = _replicated(5)
    extra = surestep.load(path, stepper)
    assert extra["rank"] == dist.get_rank()
    return _feed_rank(model, stepper, range(extra["next"], 9))
