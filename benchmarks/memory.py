"""Peak bytes per parameter of AdamW under a `Stepper`, from the resident size of a process. Linux only.

    python benchmarks/memory.py [CASE ...]   the peak of training, and how far `surestep.load` goes beyond it
    python benchmarks/memory.py --time       the time of an iteration, against a stepper without the option

The model is 100 linear layers with 200M parameters, on one sample at a time. So activations take no memory,
and the backward pass hides as little of the stepper's time as it can.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from pathlib import Path
from statistics import median

import torch
from torch import nn

import surestep

LAYERS, WIDTH = 100, 1408
LEAN = {"master": "none", "moments": "int8"}
CASES = {  # the weights' dtype, the optimizer's layout, and the stepper's options
    "fp32": (torch.float32, {}, {}),
    "fp32-window": (torch.float32, {}, {"accumulate": 4}),
    "bf16": (torch.bfloat16, {}, {}),
    "bf16-window": (torch.bfloat16, {}, {"accumulate": 4}),
    "lean": (torch.bfloat16, LEAN, {}),
    "lean-exact": (torch.bfloat16, LEAN, {"release": "exact"}),
    "lean-fast": (torch.bfloat16, LEAN, {"release": "fast", "clip_norm": None}),
    "lean-window": (torch.bfloat16, LEAN, {"accumulate": 4}),
    "lean-window-fp32": (torch.bfloat16, LEAN, {"accumulate": 4, "sums": "fp32"}),
    "lean-window-bf16": (torch.bfloat16, LEAN, {"accumulate": 4, "sums": "bf16"}),
}


def resident(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(field))


def reset_peak():
    Path("/proc/self/clear_refs").write_text("5")


class Layer(nn.Module):
    """A residual linear layer for one sample. Without bf16 instructions, torch's own products are slow."""

    def __init__(self, width, dtype):
        super().__init__()
        self.weight = nn.Parameter(torch.full((width, width), 0.01 / width, dtype=dtype))

    def forward(self, x):
        return x + torch.mv(self.weight, x)


def build(case, width):
    dtype, layout, _ = CASES[case]
    model = nn.Sequential(*(Layer(width, dtype) for _ in range(LAYERS)))
    return model, surestep.AdamW(model.parameters(), lr=1e-7, **layout)


def stepper_for(case, model, optimizer):
    return surestep.Stepper(model, optimizer, **{"clip_norm": 1.0} | CASES[case][2])


def iterate(model, stepper):
    for _ in range(stepper.accumulate):
        report = stepper.step(model(torch.randn_like(model[0].weight[0])).float().square().mean())
    assert report.applied


def peaks(case, width):
    """Of two updates, and of loading a checkpoint over their state."""
    before = resident("VmRSS")
    reset_peak()
    model, optimizer = build(case, width)
    stepper = stepper_for(case, model, optimizer)
    for _ in range(2):
        iterate(model, stepper)
    found = [resident("VmHWM")]
    with tempfile.TemporaryDirectory(dir=".") as folder:
        surestep.save(Path(folder, "run.pt"), stepper)
        surestep.load(Path(folder, "run.pt"), stepper)
    return [(peak - before) / (LAYERS * width**2) for peak in (*found, resident("VmHWM"))]


def measure(case):
    peaks(case, 128)  # loads the kernels
    return peaks(case, WIDTH)


def compare_times(rounds=5):
    """The steppers take turns on one model."""
    model, optimizer = build("lean", WIDTH)
    steppers = {case: stepper_for(case, model, optimizer) for case in CASES if case.startswith("lean")}
    seconds = {case: [] for case in steppers}
    for number in range(rounds + 1):
        for case in list(steppers)[:: 1 if number % 2 else -1]:
            start = time.perf_counter()
            iterate(model, steppers[case])
            seconds[case] += [time.perf_counter() - start] if number else []
    for case, own in seconds.items():
        plain = seconds["lean-window" if "window" in case else "lean"]
        ratios = [a / b for a, b in zip(own, plain, strict=True)]
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"{case:18} {1000 * median(own):6.0f} ms  {median(ratios):.2f}× ({spread})")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--time", action="store_true")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - CASES.keys():
        parser.error(f"unknown case {min(unknown)}")
    if arguments.time:
        compare_times()
        return
    # glibc would otherwise keep freed tensors for later, and count them as resident.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"
    for case in arguments.cases or CASES:
        with multiprocessing.get_context("spawn").Pool(1) as process:
            training, loading = process.apply(measure, (case,))
        print(f"{case:18} {training:5.2f}, and {loading - training:.2f} more with a load", flush=True)


if __name__ == "__main__":
    main()
