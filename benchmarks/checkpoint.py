"""Time `surestep.save` against `torch.save` and an fsync of the same tensors, at GPT-2's size.

    python benchmarks/checkpoint.py [FOLDER]

The files, up to 5 GB, go into a temporary folder inside FOLDER. Memory is read from Linux's /proc.
"""

import argparse
import os
import re
import statistics
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

import surestep

# A precision, and the micro-batches before the save. A window has three.
CASES = {"between-windows": ("fp32", 3), "open-window": ("bf16-true", 5)}


def gpt2() -> nn.Module:
    """The 148 parameters of GPT-2, with 124 million elements."""
    width = 768
    sizes = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
    layers = [nn.Embedding(50257, width), nn.Embedding(1024, width), nn.LayerNorm(width)]
    for _ in range(12):
        layers += [nn.LayerNorm(width), nn.LayerNorm(width), *(nn.Linear(*size) for size in sizes)]
    return nn.ModuleList(layers)


def tensors_in(value: object) -> list[torch.Tensor]:
    if isinstance(value, dict | list):
        members = value.values() if isinstance(value, dict) else value
        return [tensor for member in members for tensor in tensors_in(member)]
    return [value] if isinstance(value, torch.Tensor) else []


def peak_bytes() -> int:
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def measured(work) -> tuple[float, int]:
    """Seconds, and the bytes by which the process grew at most."""
    os.sync()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, start = peak_bytes(), time.perf_counter()
    work()
    return time.perf_counter() - start, peak_bytes() - before


def compare(case: str, folder: Path, repeats: int) -> None:
    precision, micro_batches = CASES[case]
    model = gpt2()
    stepper = surestep.Stepper(model, surestep.AdamW(model.parameters()), precision=precision, accumulate=3)
    for _ in range(micro_batches):
        stepper.step(sum(param.square().mean() for param in model.parameters()))
    tensors = tensors_in([model.state_dict(), stepper.state_dict()])

    def plain() -> None:  # torch.save computes the same checksums
        with open(folder / "torch.pt", "wb") as file:
            torch.save(tensors, file)
            file.flush()
            os.fsync(file.fileno())

    ways = {"torch.save + fsync": plain, "surestep.save": lambda: surestep.save(folder / "ours.pt", stepper)}
    results = {name: [] for name in ways}
    for repeat in range(repeats + 1):
        for name in list(ways)[:: 1 if repeat % 2 else -1]:  # each goes first in turn
            results[name].append(measured(ways[name]))

    print(f"{case}, {precision}: {(folder / 'ours.pt').stat().st_size / 1e9:.2f} GB")
    medians = []
    for name, runs in results.items():
        seconds = [each for each, _ in runs[1:]]  # the first had no file to replace
        medians.append(statistics.median(seconds))
        spread, grown = f"{min(seconds):.2f} to {max(seconds):.2f}", max(each for _, each in runs) / 1e6
        print(f"  {name:<20} {medians[-1]:.2f} s ({spread}), peak memory +{grown:.0f} MB")
    print(f"  ratio {medians[1] / medians[0]:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", default=".")
    parser.add_argument("--case", choices=CASES, action="append")
    parser.add_argument("--repeats", type=int, default=6)
    arguments = parser.parse_args()
    for case in arguments.case or CASES:
        with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
            compare(case, Path(folder), arguments.repeats)
