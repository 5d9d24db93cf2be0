"""Validation loss of every layout, against stock AdamW in fp32 and in plain bf16.

`python benchmarks/quality.py FOLDER` trains the runs that FOLDER lacks, on one thread, then prints the table
and draws the curves. It needs scikit-learn, for its handwritten digits, and matplotlib. With `--sums 3` it
compares a window's sums in bf16 with those in fp32 instead.
"""

import argparse
import json
from itertools import product
from pathlib import Path
from statistics import mean

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

import surestep
from surestep.cli.demo.data import Corpus
from surestep.cli.demo.model import ByteTransformer
from surestep.cli.demo.text import python_manual

SEEDS, POINTS = range(3), 10
STOCK = {"fp32": torch.float32, "plain bf16": torch.bfloat16}
LAYOUTS = ["split, fp32", "split, int8", "none, bf16", "none, int8"]
CONTENDERS = [*STOCK, *LAYOUTS]
WINDOWS = {8: 1e-3, 64: 3e-3}  # micro-batches in a window, and the peak rate


class Text:
    """The demo's transformer on Python's manual. Every tenth run of 20 lines is held out."""

    steps, lr = 1000, 3e-4
    windows = (120, 30)  # updates, for each of WINDOWS

    def __init__(self, seed, small=False):
        parts = [], []
        for at, line in enumerate(dict.fromkeys(python_manual().lines)):
            parts[at // 20 % 10 == 0].append(line)
        size = {"batch_size": 1} if small else {}
        self.model, self.batch = ByteTransformer(), Corpus(parts[0], seed=seed, **size).batch
        self.held_out = Corpus(parts[1], batch_size=256).batch(0)

    def loss(self, batch):
        return self.model.loss(batch)


class Digits:
    """A conv net on 8 × 8 digits, shifted and under fresh noise. Every fifth digit is held out."""

    steps, lr = 2000, 3e-4
    windows = (500, 100)

    def __init__(self, seed, small=False):
        from sklearn.datasets import load_digits

        self.size = 4 if small else 32
        images, labels = map(torch.as_tensor, load_digits(return_X_y=True))
        self.images, self.labels = F.pad(images.float().view(-1, 1, 8, 8) / 8, (1, 1, 1, 1)), labels
        self.model = nn.Sequential(
            *(nn.Conv2d(1, 16, 3, padding=1), nn.GELU(), nn.Conv2d(16, 32, 3, 2, 1), nn.GELU()),
            *(nn.Conv2d(32, 64, 3, 2, 1), nn.GELU(), nn.Flatten(), nn.Linear(256, 10)),
        )
        rows, fixed = torch.arange(len(labels)), torch.Generator().manual_seed(0)
        self.rows, self.generator = rows[rows % 5 > 0], torch.Generator().manual_seed(seed + 1)
        self.held_out = self.spoilt(rows[::5].repeat(10), fixed)

    def spoilt(self, rows, generator):
        shifts = torch.randint(3, (2, len(rows)), generator=generator)
        crops = self.images.unfold(2, 8, 1).unfold(3, 8, 1)[rows, :, shifts[0], shifts[1]]
        return crops + 0.4 * torch.randn(crops.shape, generator=generator), self.labels[rows]

    def batch(self, n):
        picks = torch.randint(len(self.rows), (self.size,), generator=self.generator)
        return self.spoilt(self.rows[picks], self.generator)

    def loss(self, batch):
        images, labels = batch
        return F.cross_entropy(self.model(images.to(self.model[0].weight.dtype)).float(), labels)


TASKS = {"transformer": Text, "conv net": Digits}


class WideProducts(TorchFunctionMode):
    """Products of bf16 tensors as hardware does them: summed in fp32, then rounded once.

    On a CPU without bf16 instructions, torch's own take ten times as long.
    """

    def __torch_function__(self, function, types, arguments=(), options=None):
        if function not in (F.linear, F.conv2d, torch.Tensor.matmul):
            return function(*arguments, **options or {})
        wide = (each.float() if torch.is_tensor(each) else each for each in arguments)
        return function(*wide, **options or {}).to(arguments[0].dtype)


def rate(n, steps):
    """It warms up, holds, and falls to zero."""
    return min(20 * (n + 1) / steps, 1, 2 - 2 * n / steps)


def train(name, contender, seed):
    """The validation loss after each tenth of the run."""
    torch.manual_seed(seed)
    task = TASKS[name](seed)
    options = {"lr": task.lr, "weight_decay": 0.1}
    if contender in STOCK:
        optimizer = torch.optim.AdamW(task.model.to(STOCK[contender]).parameters(), **options)
    else:
        master, moments = contender.split(", ")
        optimizer = surestep.AdamW(task.model.parameters(), **options, master=master, moments=moments)
        surestep.cast(task.model, optimizer, "bf16-true")
    curve = []
    for n in range(task.steps):
        optimizer.param_groups[0]["lr"] = task.lr * rate(n, task.steps)
        optimizer.zero_grad()
        with WideProducts():
            loss = task.loss(task.batch(n))
        loss.backward()
        optimizer.step()
        if (n + 1) % (task.steps // POINTS) == 0:
            with torch.no_grad(), WideProducts():
                curve.append(task.loss(task.held_out).item())
    return curve


def train_in_windows(name, window, sums, seed):
    """The final validation loss. Masters and moments are fp32, so that only the sums round."""
    torch.manual_seed(seed)
    task, lr = TASKS[name](seed, small=True), WINDOWS[window]
    steps = task.windows[list(WINDOWS).index(window)]
    optimizer = surestep.AdamW(task.model.parameters(), lr=lr, weight_decay=0.1)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: rate(n, steps))
    stepper = surestep.Stepper(
        task.model, optimizer, precision="bf16-true", accumulate=window, scheduler=scheduler, sums=sums
    )
    for n in range(steps * window):
        with WideProducts():
            loss = task.loss(task.batch(n))
        stepper.step(loss)
    with torch.no_grad(), WideProducts():
        return task.loss(task.held_out).item()


def compare_sums(folder, seeds, one):
    losses = {}
    for seed, name, window, sums in product(seeds, TASKS, WINDOWS, ("fp32", "bf16")):
        path = folder / f"{name}, window {window}, {sums} sums, {seed}.json"
        if not path.exists():
            path.write_text(json.dumps(train_in_windows(name, window, sums, seed)))
            if one:
                return
        losses[name, window, sums, seed] = json.loads(path.read_text())
    print("| model | window | fp32 sums | bf16 sums | against fp32, by seed |\n|---|---|---|---|---|")
    for name, window in product(TASKS, WINDOWS):
        wide, narrow = ([losses[name, window, sums, seed] for seed in seeds] for sums in ("fp32", "bf16"))
        by_seed = ", ".join(f"{100 * (b / a - 1):+.2f}%" for a, b in zip(wide, narrow, strict=True))
        print(f"| {name} | {window} | {mean(wide):.4f} | {mean(narrow):.4f} | {by_seed} |")


def gaps(curves, name, contender, point):
    """For each seed, how many percent the loss lies above fp32's."""
    return [100 * (curves[name, contender, s][point] / curves[name, "fp32", s][point] - 1) for s in SEEDS]


def table(curves):
    print(f"| | {' | '.join(f'{name} | against fp32, by seed' for name in TASKS)} |\n|---|---|---|---|---|")
    for contender in CONTENDERS:
        cells = [contender]
        for name in TASKS:
            cells.append(f"{mean(curves[name, contender, seed][-1] for seed in SEEDS):.4f}")
            cells.append(", ".join(f"{gap:+.2f}%" for gap in gaps(curves, name, contender, -1)))
        print(f"| {' | '.join(cells)} |")


def draw(curves, path):
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "0", "font.size": 9})
    figure, axes = plt.subplots(2, len(TASKS), figsize=(8, 5), sharex="col", layout="constrained")
    for (name, task), (whole, close) in zip(TASKS.items(), axes.T, strict=True):
        steps = [task.steps * (point + 1) // POINTS for point in range(POINTS)]
        for number, contender in enumerate(CONTENDERS):
            losses = [mean(curves[name, contender, s][point] for s in SEEDS) for point in range(POINTS)]
            whole.plot(steps, losses, f"C{number}", label=contender, linewidth=3 if number == 0 else 1)
            if contender != "plain bf16":
                close.plot(
                    steps, [mean(gaps(curves, name, contender, k)) for k in range(POINTS)], f"C{number}"
                )
        whole.set(title=name, ylabel="validation loss")
        close.set(xlabel="updates", ylabel="% above fp32")
    axes[0, 0].legend()
    figure.savefig(path, metadata={"Date": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the runs and the figure go")
    parser.add_argument("--one", action="store_true", help="stop after one run")
    parser.add_argument("--sums", type=int, metavar="SEEDS", help="compare the sums, over so many seeds")
    arguments = parser.parse_args()
    arguments.folder.mkdir(exist_ok=True)
    torch.set_num_threads(1)
    if arguments.sums:
        compare_sums(arguments.folder, range(arguments.sums), arguments.one)
        return
    curves = {}
    for seed, name, contender in product(SEEDS, TASKS, CONTENDERS):
        path = arguments.folder / f"{name}, {contender}, {seed}.json"
        if not path.exists():
            path.write_text(json.dumps(train(name, contender, seed)))
            if arguments.one:
                return
        curves[name, contender, seed] = json.loads(path.read_text())
    table(curves)
    draw(curves, arguments.folder / "layouts.svg")


if __name__ == "__main__":
    main()
