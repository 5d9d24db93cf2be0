"""The benchmarks beside their targets, and the demo. `check_gpu.py` runs them; on the CPU they are tiny.

A missed target is printed, and is no failure.
"""

import importlib
import importlib.util
import os
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch

import surestep

DEVICE = torch.device("cuda:0" if os.environ.get("SURESTEP_TEST_DEVICE") == "cuda" else "cpu")
REHEARSAL = DEVICE.type == "cpu"
HAS_CLI = all(map(importlib.util.find_spec, ["typer", "rich"]))

# How many times faster than hand-tuned torch an H100 should be, in fp32 and with masters.
TARGETS = {"resnet50": (3, 3), "gpt2": (1.8, 1.8), "llama": (1.3, 1.7), "lora": (4, 4)}
EIGHT_BIT_MS = 8  # for an update of the Llama-like model with 8-bit moments


def command_part(name):
    """A module of the `surestep` command. Without Typer and Rich, the packages above it are left empty."""
    for package in [] if HAS_CLI else ["cli", "cli.bench", "cli.demo"]:
        empty = sys.modules.setdefault(f"surestep.{package}", types.ModuleType(f"surestep.{package}"))
        empty.__path__ = [str(Path(surestep.__file__).parent.joinpath(*package.split(".")))]
    return importlib.import_module(f"surestep.cli.{name}")


def rounds(usual):
    return 1 if REHEARSAL else usual


@pytest.fixture
def cases():
    module = command_part("bench.cases")
    module.MODELS["tiny"] = lambda: [(40, 40), (40,)]
    print()
    yield module
    torch.cuda.empty_cache()


def test_the_machine(cases):
    triton = pytest.importorskip("triton")
    versions = f"torch {torch.__version__}; Triton {triton.__version__}"
    print(f"{cases.hardware(DEVICE)}; {versions}; {surestep.backend(DEVICE)} back end")


@pytest.mark.parametrize("model", ["tiny"] if REHEARSAL else TARGETS)
def test_the_update(cases, model):
    if not (REHEARSAL or model in cases.usual_models(DEVICE)):
        pytest.skip(f"{model} does not fit")
    for dtype, target in zip(["fp32", "bf16"], TARGETS.get(model, (1, 1)), strict=True):
        ms = cases.time_case("adamw", model, dtype, DEVICE, rounds=rounds(25))["ms"]
        ours = ms["surestep"]
        print(
            f"{model:9}{dtype}{ours:8.2f} ms  {ours / ms['floor']:.2f}x the floor's time;  "
            f"{ms['tuned'] / ours:.2f}x as fast as tuned torch (target {target}x), "
            f"{ms['usual'] / ours:.2f}x as usual torch"
        )


def test_whole_iterations(cases):
    for task in ["mlp"] if REHEARSAL else ["mlp", "tiny-llama"]:
        ms = command_part("bench.iterations").time_iterations(task, cases.RULES["adamw"], DEVICE, rounds(25))[
            "ms"
        ]
        print(f"{task}, in ms:", ", ".join(f"{name} {each:.3f}" for name, each in ms.items()))


def test_the_demo():
    steps = 2 if REHEARSAL else 500
    if HAS_CLI:
        options = ["--device", str(DEVICE), "--steps", str(steps), *["--json"] * REHEARSAL]
        subprocess.run([sys.executable, "-m", "surestep", "demo", *options], check=True)
        return
    training = command_part("demo.training")
    corpus = training.Corpus(command_part("demo.text").python_manual().lines, device=DEVICE)
    model = command_part("demo.model").ByteTransformer().to(DEVICE)
    precision = command_part("demo.hardware").fast_precision(DEVICE)
    stepper = training.make_stepper(model, steps=steps, precision=precision, accumulate=2)
    reports = list(training.train(model, stepper, corpus, steps))
    print(reports[0], reports[-1], sep="\n")
    assert REHEARSAL or reports[-1].loss < reports[0].loss / 2


def test_layouts(cases):
    model = "tiny" if REHEARSAL else "llama" if "llama" in cases.usual_models(DEVICE) else "gpt2"
    found = command_part("bench.layouts").time_layouts("adamw", model, DEVICE, rounds=rounds(15))
    for name, ms in found["ms"].items():
        target = f" (target {EIGHT_BIT_MS} ms)" if model == "llama" and "int8" in name else ""
        speed, size = found["ms"]["tuned"] / ms, found["bytes"][name]
        print(f"{model:9}{name:12}{ms:8.2f} ms{target}  {speed:.2f}x as fast as tuned; {size:.1f} bytes each")


def test_muon(cases):
    found = command_part("bench.muon").time_width(128 if REHEARSAL else 768, DEVICE, rounds(15))
    print(
        f"Muon, {found['model']}, in ms:", ", ".join(f"{name} {ms:.2f}" for name, ms in found["ms"].items())
    )


def test_the_hosts_time(cases):
    times = command_part("bench.host").host_time(cases.RULES["adamw"], torch.float32, rounds=rounds(15))
    print("host, in microseconds:", ", ".join(f"{name} {us:.2f}" for name, us in times.items()))
