"""Validation loss of every layout, against stock AdamW in fp32 and in plain bf16.

`python benchmarks/quality.py FOLDER` trains the runs that FOLDER lacks, on one thread, then prints the table
and draws the curves. It needs scikit-learn, for its handwritten digits, and matplotlib.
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


class Text:
    """The demo's transformer on Python's manual. Every tenth run of 20 lines is held out."""

    steps, lr = 1000, 3e-4

    def __init__(self, seed):
        parts = [], []
        for at, line in enumerate(dict.fromkeys(python_manual().lines)):
            parts[at // 20 % 10 == 0].append(line)
        self.model, self.batch = ByteTransformer(), Corpus(parts[0], seed=seed).batch
        self.held_out = Corpus(parts[1], batch_size=256).batch(0)

    def loss(self, batch):
        return self.model.loss(batch)


class Digits:
    """A conv net on 8 × 8 digits, shifted and under fresh noise. Every fifth digit is held out."""

    steps, lr = 2000, 3e-4

    def __init__(self, seed):
        from sklearn.datasets import load_digits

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
        picks = torch.randint(len(self.rows), (32,), generator=self.generator)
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


def train(name, contender, seed):
    """The validation loss after each tenth of the run. The rate warms up, holds, and falls to zero."""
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
        optimizer.param_groups[0]["lr"] = task.lr * min(20 * (n + 1) / task.steps, 1, 2 - 2 * n / task.steps)
        optimizer.zero_grad()
        with WideProducts():
            loss = task.loss(task.batch(n))
        loss.backward()
        optimizer.step()
        if (n + 1) % (task.steps // POINTS) == 0:
            with torch.no_grad(), WideProducts():
                curve.append(task.loss(task.held_out).item())
    return curve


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
    arguments = parser.parse_args()
    arguments.folder.mkdir(exist_ok=True)
    torch.set_num_threads(1)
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
