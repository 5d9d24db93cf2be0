"""A long run of a tiny fp16 model, with NaN batches, overflows, saves and loads thrown in. Linux only.

`python benchmarks/soak.py` prints the process's memory along the way. It fails if a fault is not skipped, or
if the run does not end, bit for bit, where one ends that was never interrupted.
"""

import argparse
import gc
import logging
import math
import os
import random
import tempfile
from collections import Counter
from itertools import count
from pathlib import Path

import torch
from memory import resident
from torch import nn

import surestep

ACCUMULATE = 2
TARGET = torch.linspace(-1, 1, 16).view(8, 2)


def build(seed, updates):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 2))
    optimizer = surestep.AdamW(surestep.groups.no_decay(model, 0.01), lr=3e-3)
    return model, surestep.Stepper(
        model,
        optimizer,
        precision="fp16-weights",
        accumulate=ACCUMULATE,
        clip_norm=1.0,
        scheduler=torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, updates),
        loss_scale=surestep.DynamicLossScale(growth_interval=20),  # so that it also overflows by itself
    )


def micro_batch(model, stepper, number, fault):
    generator = torch.Generator().manual_seed(number)
    x = torch.randn(8 + number % 9, 8, generator=generator)
    if fault == "NaN batches":
        x[0, 0] = math.nan
    with stepper.forward():
        loss = nn.functional.mse_loss(model(x).float(), x @ TARGET)
    return stepper.step(loss * 1e30 if fault == "overflows" else loss, weight=len(x))


def memory():
    gc.collect()
    return {
        "resident MiB": round(resident("VmRSS") / 2**20, 1),
        "Python objects": len(gc.get_objects()),
        "open files": len(os.listdir("/proc/self/fd")),
    }


def run(updates, rate, path=None):
    """Each kind of event befalls a micro-batch at `rate`. Without a `path` there are no saves and loads."""
    (model, stepper), chance = build(0, updates), random.Random(0)
    events, rows, spoilt = Counter(), [], False
    for number in count():
        (fault,) = chance.choices(["NaN batches", "overflows", None], [rate, rate, 1 - 2 * rate])
        (load,) = chance.choices(
            ["loads in place", "loads into a new model", None], [rate, rate, 1 - 2 * rate]
        )
        report = micro_batch(model, stepper, number, fault)
        spoilt |= fault is not None
        events[fault] += 1
        if report:
            assert not (spoilt and report.applied), f"a fault got through: {report}"
            assert stepper.schedulers[0].last_epoch == report.updates, "the schedule has drifted"
            events["skips"] += not report.applied
            spoilt = False
            if report.applied and report.updates % (updates // 10) == 0:
                rows.append({"updates": report.updates, "loss": round(report.loss, 3), **memory()})
            if report.updates == updates:
                break
        if path and load:
            surestep.save(path, stepper)
            if load == "loads in place":
                micro_batch(model, stepper, number + 1, None)  # which the load has to undo
            else:
                model, stepper = build(number, updates)
            surestep.load(path, stepper)
            events.update([load, None if report else "loads inside a window"])
    del events[None]
    return stepper.fp32_weights(), events, rows


def soak(updates, rate):
    with tempfile.TemporaryDirectory() as folder:
        weights, events, rows = run(updates, rate, Path(folder) / "soak.pt")
    torch.testing.assert_close(weights, run(updates, rate)[0], rtol=0, atol=0)
    return events, rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", type=int, default=20_000, help="applied ones; at least 10")
    parser.add_argument("--rate", type=float, default=0.004, help="of each kind of event; at most 0.1")
    arguments = parser.parse_args()
    if arguments.updates < 10 or not 0 <= arguments.rate <= 0.1:
        parser.error("give at least 10 updates, and a rate from 0 to 0.1")
    logging.getLogger("surestep").setLevel(logging.ERROR)
    torch.set_num_threads(1)
    events, rows = soak(arguments.updates, arguments.rate)
    print(f"| {' | '.join(rows[0])} |\n" + "|---" * len(rows[0]) + "|")
    for row in rows:
        print(f"| {' | '.join(f'{value:,}' for value in row.values())} |")
    print("\n" + ", ".join(f"{number:,} {name}" for name, number in sorted(events.items())))
    print("Every fault was skipped, and the weights equal those of a run that was never interrupted.")


if __name__ == "__main__":
    main()
