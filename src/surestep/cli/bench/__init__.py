"""`surestep bench`: the guarded step against the memory floor and against stock torch."""

from __future__ import annotations

import json
import platform
from collections.abc import Iterable, Mapping
from functools import partial
from itertools import product
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from rich import box
from rich.console import Console
from rich.table import Table

import surestep
from surestep.cli.bench.contenders import CONTENDERS, RULES, ours
from surestep.cli.bench.models import MODELS
from surestep.cli.bench.timing import race, tensors
from surestep.kernels.records import PLAIN

DTYPES = {name: dtype for dtype, name in PLAIN.items()}
_CPU_MODELS = "mobilenet", "resnet50", "gpt2"
_GPU_MODELS = "resnet50", "gpt2", "llama", "lora"


def _choices(known: Iterable[str]) -> Any:
    return typer.Option(help=f"{', '.join(known)}. May be repeated.", show_default=False)


def bench(
    model: Annotated[list[str] | None, _choices(MODELS)] = None,
    dtype: Annotated[list[str] | None, _choices(DTYPES)] = None,
    optimizer: Annotated[list[str] | None, _choices(RULES)] = None,
    device: Annotated[str, typer.Option(help="cpu, cuda or cuda:N.")] = "cpu",
    rounds: Annotated[int, typer.Option(min=1, help="Timed updates of each contender.")] = 15,
    groups: Annotated[
        bool, typer.Option("--groups", help="Also time ours with a group per parameter.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")] = False,
) -> None:
    """Time unscale + check + clip + update against the memory floor and stock torch."""
    where = _device(device)
    cases = product(
        _chosen("--optimizer", optimizer or ["adamw"], RULES),
        _chosen("--model", model or (_CPU_MODELS if where.type == "cpu" else _GPU_MODELS), MODELS),
        _chosen("--dtype", dtype or DTYPES, DTYPES),
    )
    results = []
    with Console(stderr=True, quiet=as_json).status("", refresh_per_second=0.01) as status:
        for case in cases:
            status.update(f"timing {' '.join(case)}")
            results.append(_time(*case, where, rounds, groups))
    machine = {
        "hardware": _hardware(where),
        "backend": surestep.backend(where),
        "torch": str(torch.__version__),
        "rounds": rounds,
    }
    if as_json:
        typer.echo(json.dumps({**machine, "results": results}, indent=2))
    else:
        Console().print(_table(machine, results))


def _chosen(option: str, names: Iterable[str], known: Mapping[str, object]) -> list[str]:
    chosen = [name.lower() for name in names]
    for name in chosen:
        if name not in known:
            raise typer.BadParameter(f"{name!r} is not one of {', '.join(known)}", param_hint=option)
    return chosen


def _device(name: str) -> torch.device:
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise typer.BadParameter(f"{name!r} is not available here", param_hint="--device") from error


def _time(
    rule: str, model: str, dtype: str, device: torch.device, rounds: int, groups: bool
) -> dict[str, Any]:
    weights, gradients = tensors(MODELS[model](), DTYPES[dtype], device)
    makers = CONTENDERS | ({"grouped": partial(ours, groups=True)} if groups else {})
    contenders = {name: make(weights, RULES[rule]) for name, make in makers.items()}
    del weights
    return {
        "optimizer": rule,
        "model": model,
        "dtype": dtype,
        "tensors": len(gradients),
        "parameters": sum(gradient.numel() for gradient in gradients),
        "ms": race(contenders, gradients, rounds),
    }


def _hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    named = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return f"{next(named, platform.machine())}, {torch.get_num_threads()} threads"


def _table(machine: dict[str, Any], results: list[dict[str, Any]]) -> Table:
    others = [name for name in results[0]["ms"] if name != "surestep"]
    table = Table(
        title=f"{machine['hardware']}; torch {machine['torch']}; {machine['backend']} back end",
        caption="Median ms, and how many times surestep's that is. floor: one pass over as many bytes. "
        "tuned: torch's fused optimizer with the clip in its scale. usual: GradScaler and clip_grad_norm_.",
        caption_justify="left",
        box=box.SIMPLE_HEAD,
        pad_edge=False,
        collapse_padding=True,
    )
    table.add_column("case")
    for name in "surestep", *others:
        table.add_column(name, justify="right")
    for result in results:
        ms = result["ms"]
        cells = (f"{ms[name]:.2f} [bold]{ms[name] / ms['surestep']:.2f}x[/]" for name in others)
        table.add_row(
            f"{result['optimizer']} {result['model']} {result['dtype']}", f"{ms['surestep']:.2f}", *cells
        )
    return table
