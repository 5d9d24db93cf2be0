"""Run the GPU's tests, the benchmark and the demo from a clone, installing nothing.

It needs torch, Triton, NumPy and pytest. With TRITON_INTERPRET=1 it rehearses on the CPU, at a tiny size.
"""

import importlib
import importlib.util
import os
import subprocess
import sys
import time
import traceback
import types
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SOURCE = ROOT / "src"
sys.path.insert(0, str(SOURCE))
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(SOURCE), os.environ.get("PYTHONPATH")]))
os.environ["SURESTEP_BACKEND"] = "gpu"  # a fallback must not pass for the real thing

import torch  # noqa: E402

import surestep  # noqa: E402

REHEARSAL = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = torch.device("cpu" if REHEARSAL else "cuda:0")
HAS_CLI = all(map(importlib.util.find_spec, ["typer", "rich"]))

# How many times faster than hand-tuned torch an H100 should be, in fp32 and with masters.
TARGETS = {"llama": (1.3, 1.7), "gpt2": (1.8, 1.8), "resnet50": (3, 3), "lora": (4, 4)}
EIGHT_BIT_MS = 8  # for an update of the Llama-like model with 8-bit moments


def command_part(name):
    """A module of the `surestep` command. Without Typer and Rich, the packages above it are left empty."""
    for package in [] if HAS_CLI else ["cli", "cli.bench", "cli.demo"]:
        empty = sys.modules.setdefault(f"surestep.{package}", types.ModuleType(f"surestep.{package}"))
        empty.__path__ = [str(SOURCE.joinpath("surestep", *package.split(".")))]
    return importlib.import_module(f"surestep.cli.{name}")


def tiny():
    return [(40, 40), (40,)]


def tests():
    files = sorted(path for path in ROOT.glob("tests/*/test_gpu*.py") if path.name != "test_gpu_compiled.py")
    chosen = ["-k", "planted"] if REHEARSAL else []
    subprocess.run([sys.executable, "-m", "pytest", "-q", *files, *chosen], cwd=ROOT, check=True)


def benchmark():
    cases, host = command_part("bench.cases"), command_part("bench.host")
    cases.MODELS["tiny"] = tiny
    for model in ["tiny"] if REHEARSAL else cases.usual_models(DEVICE):
        for dtype, target in zip(["fp32", "bf16"], TARGETS.get(model, (1, 1)), strict=True):
            ms = cases.time_case("adamw", model, dtype, DEVICE, rounds=1 if REHEARSAL else 25)["ms"]
            ours = ms["surestep"]
            print(
                f"{model:9}{dtype}{ours:8.2f} ms  {ours / ms['floor']:.2f}x the floor's time;  "
                f"{ms['tuned'] / ours:.2f}x as fast as tuned torch (target {target}x), "
                f"{ms['usual'] / ours:.2f}x as usual torch"
            )
    times = host.host_time(cases.RULES["adamw"], torch.float32, rounds=1 if REHEARSAL else 15)
    print("host, in microseconds:", ", ".join(f"{name} {us:.2f}" for name, us in times.items()))


def layouts():
    cases, bench = command_part("bench.cases"), command_part("bench.layouts")
    cases.MODELS["tiny"] = tiny
    model = "tiny" if REHEARSAL else "llama" if "llama" in cases.usual_models(DEVICE) else "gpt2"
    found = bench.time_layouts("adamw", model, DEVICE, rounds=1 if REHEARSAL else 15)
    for name, ms in found["ms"].items():
        target = f" (target {EIGHT_BIT_MS} ms)" if model == "llama" and "int8" in name else ""
        speed, size = found["ms"]["tuned"] / ms, found["bytes"][name]
        print(f"{model:9}{name:12}{ms:8.2f} ms{target}  {speed:.2f}x as fast as tuned; {size:.1f} bytes each")


def demo():
    steps = 1 if REHEARSAL else 500
    if HAS_CLI:
        options = ["--device", str(DEVICE), "--steps", str(steps), *["--json"] * REHEARSAL]
        subprocess.run([sys.executable, "-m", "surestep", "demo", *options], check=True)
        return
    training = command_part("demo.training")
    corpus = training.Corpus(command_part("demo.text").python_manual().lines, device=DEVICE)
    model, precision = (
        training.ByteTransformer().to(DEVICE),
        command_part("demo.hardware").fast_precision(DEVICE),
    )
    stepper = training.make_stepper(model, steps=steps, precision=precision, accumulate=2)
    reports = list(training.train(model, stepper, corpus, steps))
    print(reports[0], reports[-1], sep="\n")
    if not REHEARSAL and not reports[-1].loss < reports[0].loss / 2:
        raise RuntimeError("the loss did not halve")


def main():
    if not (REHEARSAL or torch.cuda.is_available()):
        return "there is no GPU; `make interpreted` checks the kernels without one"
    sys.stdout.reconfigure(line_buffering=True)
    versions = f"torch {torch.__version__}; Triton {importlib.import_module('triton').__version__}"
    print(f"{command_part('bench.cases').hardware(DEVICE)}; {versions}; {surestep.backend(DEVICE)} back end")
    failed = []
    for part in tests, benchmark, layouts, demo:  # each runs, since a GPU may not be at hand again soon
        start = time.monotonic()
        try:
            part()
        except Exception:
            traceback.print_exc()
            failed.append(part.__name__)
        print(f"{part.__name__}: {time.monotonic() - start:.0f} s\n")
    return f"failed: {', '.join(failed)}" if failed else 0


if __name__ == "__main__":
    sys.exit(main())
