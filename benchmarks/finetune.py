"""Pretrained models fine-tuned by stock torch on whole batches, and by surestep in windows. Linux only.

`python benchmarks/finetune.py FOLDER` makes the runs that FOLDER lacks, each in a process of its own, then
prints the table and draws the curves. It needs transformers, timm, scikit-learn and matplotlib, and downloads
the two models. With `--memory` it gives the peak memory of each way to fine-tune a third model instead, which
also needs bitsandbytes and torch-optimi.
"""

import argparse
import json
import multiprocessing
import os
import time
from contextlib import nullcontext
from itertools import product
from pathlib import Path
from statistics import median

import torch
import torch.nn.functional as F
from memory import resident
from torch.nn.utils.rnn import pad_sequence
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import surestep
from surestep.cli.demo.text import python_manual

STOCK = "torch, fp32, whole batch"
CONTENDERS = {STOCK: None, "surestep, fp32": "fp32", "surestep, bf16 weights": "bf16-weights"}


class Text:
    """Lines of Python's manual, each batch padded to its longest. The last tenth of the text is held out."""

    updates, lr, cuts = 24, 1e-4, [8, 8]

    def __init__(self, model=None, encode=None):
        import transformers

        if model is None:
            model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
            encode = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2").encode
        self.model, self.encode = model, encode
        lines = [line for line in dict.fromkeys(python_manual().lines) if len(line) <= 80]
        self.train, self.held_out = lines[: -len(lines) // 10], lines[-len(lines) // 10 :][::8]

    def loss(self, lines):
        rows = [torch.tensor(list(self.encode(f"\n{line}\n"))) for line in lines]
        labels = pad_sequence(rows, batch_first=True, padding_value=-100)
        output = self.model(labels.clamp(min=0), attention_mask=labels >= 0, labels=labels, use_cache=False)
        return output.loss, sum(len(row) - 1 for row in rows)


class Digits:
    """scikit-learn's digits, enlarged to 32 × 32. Every fifth is held out."""

    updates, lr, cuts = 60, 3e-4, [24, 24, 16]

    def __init__(self, pretrained=True):
        import timm
        from sklearn.datasets import load_digits

        self.model = timm.create_model("resnet18.a1_in1k", pretrained=pretrained, num_classes=10)
        images, labels = map(torch.as_tensor, load_digits(return_X_y=True))
        images = F.interpolate(images.float().view(-1, 1, 8, 8) / 8 - 1, 32, mode="bilinear")
        samples = list(zip(images.expand(-1, 3, -1, -1), labels, strict=True))
        self.train, self.held_out = [each for at, each in enumerate(samples) if at % 5], samples[::5]

    def loss(self, samples):
        images, labels = map(torch.stack, zip(*samples, strict=True))
        return F.cross_entropy(self.model(images).float(), labels), len(labels)


TASKS = {"distilgpt2": Text, "ResNet-18": Digits}


class WideProducts(TorchDispatchMode):
    """bf16 products as hardware makes them: summed in fp32, and rounded once.

    Without bf16 instructions, torch's own take up to 50 times as long as in fp32.
    """

    NAMES = frozenset({"mm", "addmm", "bmm", "convolution", "convolution_backward"})

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.overloadpacket.__name__ not in self.NAMES or args[0].dtype != torch.bfloat16:
            return operator(*args, **kwargs or {})
        result = operator(*tree_map_only(torch.Tensor, torch.Tensor.float, args), **kwargs or {})
        return tree_map_only(torch.Tensor, torch.Tensor.bfloat16, result)


def stock_loop(task):
    optimizer = torch.optim.AdamW(surestep.groups.no_decay(task.model, 0.01), lr=task.lr, fused=True)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, task.updates)

    def passes(batch):
        loss, _ = task.loss(batch)
        loss.backward()
        return loss

    def update(loss):
        torch.nn.utils.clip_grad_norm_(task.model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        return loss.item()

    return nullcontext, passes, update


def stepper_loop(task, precision):
    optimizer = surestep.AdamW(surestep.groups.no_decay(task.model, 0.01), lr=task.lr)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, task.updates)
    options = {"precision": precision, "accumulate": len(task.cuts), "clip_norm": 1.0, "scheduler": scheduler}
    stepper = surestep.Stepper(task.model, optimizer, **options)

    def passes(batch):
        for size in task.cuts:
            with stepper.forward():
                loss, weight = task.loss(batch[:size])
            stepper.backward(loss, weight)
            batch = batch[size:]

    return stepper.forward, passes, lambda _: stepper.flush().loss


def train(task, precision):
    task.model.eval()  # no dropout, and batch norm keeps its statistics: both depend on how a batch is cut
    forward, passes, update = stock_loop(task) if precision is None else stepper_loop(task, precision)
    emulated = precision == "bf16-weights" and not torch.ops.mkldnn._is_mkldnn_bf16_supported()
    products = WideProducts if emulated else nullcontext

    def held_out():
        with torch.no_grad(), products(), forward():
            parts = [task.loss(task.held_out[at : at + 8]) for at in range(0, len(task.held_out), 8)]
        return sum(loss.item() * weight for loss, weight in parts) / sum(weight for _, weight in parts)

    run = {"emulated": emulated, "before": held_out(), "loss": [], "iteration": [], "update": []}
    generator = torch.Generator().manual_seed(0)
    for _ in range(task.updates):
        batch = [
            task.train[at] for at in torch.randperm(len(task.train), generator=generator)[: sum(task.cuts)]
        ]
        start = time.perf_counter()
        with products():
            result = passes(batch)
        middle = time.perf_counter()
        run["loss"].append(update(result))
        end = time.perf_counter()
        run["iteration"].append(end - start)
        run["update"].append(end - middle)
    return run | {"after": held_out(), "peak": resident("VmHWM")}


def make(name, contender):
    torch.manual_seed(0)
    return train(TASKS[name](), CONTENDERS[contender])


def table(runs):
    heads = "model", "run", "held-out loss", "largest gap", "iteration, ms", "update, ms", "peak memory, GiB"
    lines = [f"| {' | '.join(heads)} |", "|---" * len(heads) + "|"]
    for (name, contender), run in runs.items():
        gap = max(abs(a - b) for a, b in zip(run["loss"], runs[name, STOCK]["loss"], strict=True))
        iteration, update = (1000 * median(run[key][1:]) for key in ("iteration", "update"))
        cells = [name, contender, f"{run['before']:.4f} to {run['after']:.4f}", f"{gap:.1g}" if gap else ""]
        cells += [f"{iteration:,.0f}{' (emulated)' * run['emulated']}", f"{update:.1f}"]
        lines.append(f"| {' | '.join(cells)} | {run['peak'] / 2**30:.2f} |")
    return "\n".join(lines)


def draw(runs, path):
    import matplotlib.pyplot as plt

    styles = [{"color": "0.78", "linewidth": 5}, {"color": "C0"}, {"color": "C1", "linestyle": "--"}]
    with plt.rc_context(
        {"svg.fonttype": "none", "svg.hashsalt": "0", "font.size": 9, "lines.linewidth": 1.2}
    ):
        figure, axes = plt.subplots(1, len(TASKS), figsize=(8, 2.8), layout="constrained")
        for name, panel in zip(TASKS, axes, strict=True):
            for contender, style in zip(CONTENDERS, styles, strict=True):
                losses = runs[name, contender]["loss"]
                panel.plot(range(1, len(losses) + 1), losses, label=contender, **style)
            panel.set(title=name, xlabel="update", ylabel="loss of the batch")
        axes[-1].legend(frameon=False)
        figure.savefig(path, metadata={"Date": None})
    plt.close(figure)


# Peak memory

LEAN = {"master": "none", "moments": "int8"}
PRELOADED = ["surestep", "torch._dynamo", "transformers.models.llama.modeling_llama"]
WAYS = {  # micro-batches in a window, and our optimizer's and stepper's options
    "torch, bf16": (1, None, None),
    "bitsandbytes, 8-bit": (1, None, None),
    "optimi, gradient release": (1, None, None),
    "surestep, lean": (1, LEAN, {"clip_norm": 1.0}),
    "surestep, lean, exact release": (1, LEAN, {"clip_norm": 1.0, "release": "exact"}),
    "surestep, lean, fast release": (1, LEAN, {"release": "fast"}),
    "surestep, lean, accumulating": (2, LEAN, {"clip_norm": 1.0}),
    "surestep, lean, fp32 sums": (2, LEAN, {"clip_norm": 1.0, "sums": "fp32"}),
    "surestep, lean, bf16 sums": (2, LEAN, {"clip_norm": 1.0, "sums": "bf16"}),
    "torch, bf16, accumulating": (2, None, None),
    "bitsandbytes, 8-bit, accumulating": (2, None, None),
    "surestep, fp32 masters and moments": (1, {}, {"clip_norm": 1.0}),
}


class BlockProducts(TorchDispatchMode):
    """`WideProducts` for matrices, a block at a time: fp32 copies of whole weights would set the peak."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator is not torch.ops.aten.mm.default or args[0].dtype != torch.bfloat16:
            return operator(*args, **kwargs or {})
        (a, b), side = args, 1024
        result = a.new_empty(len(a), b.shape[1])
        for rows, out in zip(a.split(side), result.split(side), strict=True):
            for columns, block in zip(b.split(side, 1), out.split(side, 1), strict=True):
                pairs = zip(rows.split(side, 1), columns.split(side), strict=True)
                block.copy_(sum(left.float() @ right.float() for left, right in pairs))
        return result


def peer_step(way, model, lr, window):
    """A function that takes each micro-batch's loss, written as the library's own manual has it."""
    if way.startswith("optimi"):
        import optimi

        optimizer = optimi.AdamW(model.parameters(), lr=lr, gradient_release=True)
        optimi.prepare_for_gradient_release(model, optimizer)
        return lambda loss, _: loss.backward()
    if way.startswith("bitsandbytes"):
        import bitsandbytes

        optimizer = bitsandbytes.optim.AdamW8bit(model.parameters(), lr=lr)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), lr=lr, fused=True)

    def step(loss, number):
        (loss / window).backward()
        if (number + 1) % window == 0:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()

    return step


def peak_of(way, name="HuggingFaceTB/SmolLM2-135M-Instruct", updates=2, tokens=64, lr=1e-4):
    """The second update is the first whose backward pass meets the optimizer's state."""
    import transformers

    window, layout, options = WAYS[way]
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    text = "\n".join(python_manual().lines[:200])
    batches = torch.tensor(transformers.AutoTokenizer.from_pretrained(name).encode(text)).split(tokens)
    if layout is None:
        step = peer_step(way, model, lr, window)
    else:
        optimizer = surestep.AdamW(model.parameters(), lr=lr, **layout)
        stepper = surestep.Stepper(model, optimizer, accumulate=window, **options)

        def step(loss, _):
            stepper.step(loss)

    losses = []
    for number in range(updates * window):
        batch = batches[number % window][None]
        with nullcontext() if torch.ops.mkldnn._is_mkldnn_bf16_supported() else BlockProducts():
            loss = model(batch, labels=batch, use_cache=False).loss
            step(loss, number)
        losses.append(loss.item())
    return {"peak": resident("VmHWM"), "before": losses[0], "after": losses[-window]}


def compare_peaks(folder, one):
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # or glibc would keep freed tensors, and count them
    context = multiprocessing.get_context("forkserver")  # the imports take longer than a run
    context.set_forkserver_preload(PRELOADED)
    lines = ["| run | window | first batch's loss | peak memory, MiB |", "|---|---|---|---|"]
    for way, (window, _, _) in WAYS.items():
        path = folder / f"peak, {way}.json"
        if not path.exists():
            with context.Pool(1) as process:
                path.write_text(json.dumps(process.apply(peak_of, (way,))))
            if one:
                return
        run = json.loads(path.read_text())
        lines.append(
            f"| {way} | {window} | {run['before']:.2f} to {run['after']:.2f} | {run['peak'] >> 20:,} |"
        )
    print("\n".join(lines))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the runs and the figure go")
    parser.add_argument("--one", action="store_true", help="stop after one run")
    parser.add_argument("--memory", action="store_true", help="compare the peak memory of every way")
    arguments = parser.parse_args()
    arguments.folder.mkdir(exist_ok=True)
    if arguments.memory:
        compare_peaks(arguments.folder, arguments.one)
        return
    runs = {}
    for name, contender in product(TASKS, CONTENDERS):
        path = arguments.folder / f"{name}, {contender}.json"
        if not path.exists():
            with multiprocessing.get_context("spawn").Pool(1) as process:
                path.write_text(json.dumps(process.apply(make, (name, contender))))
            if arguments.one:
                return
        runs[name, contender] = json.loads(path.read_text())
    print(table(runs))
    draw(runs, arguments.folder / "finetune.svg")


if __name__ == "__main__":
    main()
