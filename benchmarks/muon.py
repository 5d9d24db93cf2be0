"""Updates and seconds to the same held-out loss, for AdamW and for Muon, each at its best learning rate.

`python benchmarks/muon.py FOLDER` trains the runs that FOLDER lacks, on one thread, then prints the tables.
It needs scikit-learn, for its handwritten digits.

Each optimizer tries three rates on one seed, and runs three seeds at the best. Every run has a whole schedule
that falls to zero, so Muon also runs shorter ones. Where it meets AdamW's final loss is read off the line
between the two nearest. Stock torch's loop, with its fused AdamW, runs at AdamW's best rate. Seconds are the
process's CPU time in training, without evaluation and compiling.
"""

import argparse
import json
import time
from itertools import pairwise
from pathlib import Path
from statistics import mean

import torch
from quality import Digits, Text

import surestep
from surestep.cli.demo.training import BETAS, CLIP_NORM, WEIGHT_DECAY, make_scheduler, make_stepper

SEEDS, RATES = range(3), (3e-3, 1e-2, 3e-2)
TASKS = {"transformer": (Text, 400), "conv net": (Digits, 600)}  # with the updates of a whole run
SHORTER, STOCK = (0.5, 0.75), "stock torch"
OPTIMIZERS = {
    "AdamW": lambda model, lr: surestep.AdamW(surestep.groups.no_decay(model, WEIGHT_DECAY), lr, BETAS),
    "Muon": lambda model, lr: surestep.Muon(surestep.groups.muon(model, WEIGHT_DECAY), lr, ns_dtype="fp32"),
}


def stock_step(model, lr, updates):
    optimizer = torch.optim.AdamW(surestep.groups.no_decay(model, WEIGHT_DECAY), lr, BETAS, fused=True)
    scheduler, params = make_scheduler(optimizer, updates), list(model.parameters())

    def step(loss):
        loss.backward()
        torch.nn.utils.clip_grad_norm_(params, CLIP_NORM)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()

    return step


def run(name, optimizer, lr, updates, seed):
    """In fp32, with the demo's clip and schedule. The first update, which compiles, counts as a usual one."""
    torch.manual_seed(seed)
    task = TASKS[name][0](seed)
    if optimizer == STOCK:
        step = stock_step(task.model, lr, updates)
    else:
        made = OPTIMIZERS[optimizer](task.model, lr)
        step = make_stepper(task.model, made, steps=updates, precision=None, accumulate=1).step
    step(task.loss(task.batch(0)))
    start = time.process_time()
    for n in range(1, updates):
        step(task.loss(task.batch(n)))
    seconds = (time.process_time() - start) * updates / (updates - 1)
    with torch.no_grad():
        return {"updates": updates, "seconds": seconds, "loss": task.loss(task.held_out).item()}


def reaching(runs, loss, key):
    """The updates or the seconds at which these runs, shortest first, come down to `loss`."""
    if runs[0]["loss"] <= loss:
        return f"at most {runs[0][key]:.3g}"
    for short, long in pairwise(runs):
        if long["loss"] <= loss:
            share = (short["loss"] - loss) / (short["loss"] - long["loss"])
            return f"{short[key] + share * (long[key] - short[key]):.3g}"
    return f"over {runs[-1][key]:.3g}"


def compare(name, result):
    """Print one task's tables. `result` is `run`, from the folder."""
    whole = TASKS[name][1]
    tried = {each: {lr: result(name, each, lr, whole, 0)["loss"] for lr in RATES} for each in OPTIMIZERS}
    best = {each: min(losses, key=losses.get) for each, losses in tried.items()}
    print(f"\n| {name}, seed 0 | {' | '.join(f'lr {lr:g}' for lr in RATES)} |\n|---|{'---|' * len(RATES)}")
    for each, losses in tried.items():
        print(f"| {each} | {' | '.join(f'{loss:.4f}' for loss in losses.values())} |")

    lengths = [*(round(share * whole) for share in SHORTER), whole]
    best[STOCK] = best["AdamW"]
    cases = [(STOCK, whole), ("AdamW", whole), *(("Muon", updates) for updates in lengths)]
    runs = [[result(name, each, best[each], updates, seed) for seed in SEEDS] for each, updates in cases]
    print(f"\n| {name} | lr | updates | seconds | held-out loss, by seed |\n|---|---|---|---|---|")
    for (each, updates), own in zip(cases, runs, strict=True):
        losses = ", ".join(f"{one['loss']:.4f}" for one in own)
        print(
            f"| {each} | {best[each]:g} | {updates} | {mean(one['seconds'] for one in own):.1f} | {losses} |"
        )
    print()
    for seed, (stock, adamw, *muon) in zip(SEEDS, zip(*runs, strict=True), strict=True):
        updates, seconds = (reaching(muon, adamw["loss"], key) for key in ("updates", "seconds"))
        others = f"AdamW takes {adamw['seconds']:.3g} s, and stock torch {stock['seconds']:.3g}"
        print(f"seed {seed}: Muon needs {updates} updates and {seconds} s. {others}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the runs go")
    parser.add_argument("--seconds", type=float, help="start no run after this many, and go on next time")
    arguments, start = parser.parse_args(), time.monotonic()
    arguments.folder.mkdir(exist_ok=True)
    torch.set_num_threads(1)

    def result(*case):
        path = arguments.folder / f"{', '.join(map(str, case))}.json"
        if not path.exists():
            if arguments.seconds is not None and time.monotonic() - start > arguments.seconds:
                parser.exit(message="stopped; run it again to go on\n")
            path.write_text(json.dumps(run(*case)))
        return json.loads(path.read_text())

    for name in TASKS:
        compare(name, result)


if __name__ == "__main__":
    main()
