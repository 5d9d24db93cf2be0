"""Bytes per parameter of AdamW under a `Stepper`, from the resident size of a process. Linux only.

Run as `python benchmarks/memory.py`.
"""

import multiprocessing
import os
from pathlib import Path

import torch

import surestep

TENSORS, SIZE = 50, 2_000_000


def resident(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(field))


def train(size, precision, accumulate):
    model = torch.nn.ParameterList(torch.ones(size) for _ in range(TENSORS))
    optimizer = surestep.AdamW(model.parameters())
    stepper = surestep.Stepper(model, optimizer, precision=precision, accumulate=accumulate, clip_norm=1.0)
    for _ in range(3 * accumulate):
        stepper.step(sum(param.mean() for param in model))


def peak(precision, accumulate):
    train(10_000, precision, accumulate)  # loads the kernels
    before = resident("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    train(SIZE, precision, accumulate)
    return (resident("VmHWM") - before) / (TENSORS * SIZE)


def main():
    # glibc would otherwise keep freed tensors for later, and count them as resident.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"
    for precision in "fp32", "bf16-true":
        for accumulate in 1, 4:
            with multiprocessing.get_context("spawn").Pool(1) as process:
                size = process.apply(peak, (precision, accumulate))
            print(f"{precision:10} accumulate={accumulate}  {size:.1f}")


if __name__ == "__main__":
    main()
