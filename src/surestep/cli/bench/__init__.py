"""`surestep bench`: the guarded step against the memory floor and against stock torch."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from importlib.util import find_spec
from itertools import product
from typing import Annotated, Any

import torch
import typer
from rich import box
from rich.console import Console
from rich.table import Column, Table

import surestep
from surestep.cli.bench import iterations, muon
from surestep.cli.bench.cases import DTYPES, hardware, time_case, usual_models
from surestep.cli.bench.contenders import RULES
from surestep.cli.bench.host import TENSORS, host_time
from surestep.cli.bench.layouts import time_layouts
from surestep.cli.bench.models import MODELS
from surestep.cli.bench.peers import PEERS, why_unavailable
from surestep.common.dtypes import fast_at_bf16

_STYLE: dict[str, Any] = {
    "caption_justify": "left",
    "box": box.SIMPLE_HEAD,
    "pad_edge": False,
    "collapse_padding": True,
}
_LEGEND = {
    "floor": "one pass over as many bytes",
    "tuned": "torch's fused optimizer with the clip in its scale",
    "usual": "GradScaler and clip_grad_norm_",
    "grouped": "surestep with a group per parameter",
    "ema": "the same update of a Stepper, with ema=0.999",
    "timm": "the update, then ModelEmaV3, which averages in the weights' dtype",
    "foreach": "foreach clipping and torch's foreach optimizer, or else timm's",
    "compiled": "torch.compile of the clip and torch's optimizer",
    "deepspeed": "torch's norm and DeepSpeedCPUAdam",
    "fairseq": "its algorithm in plain torch, against surestep's FP16Optimizer",
}


def _choices(known: Iterable[str], lead: str = "") -> Any:
    return typer.Option(help=f"{lead}{', '.join(known)}. May be repeated.", show_default=False)


def bench(
    model: Annotated[list[str] | None, _choices(MODELS)] = None,
    dtype: Annotated[list[str] | None, _choices(DTYPES)] = None,
    optimizer: Annotated[list[str] | None, _choices([*RULES, "muon"])] = None,
    against: Annotated[list[str] | None, _choices(PEERS, "Time these peers instead: ")] = None,
    device: Annotated[str, typer.Option(help="cpu, cuda or cuda:N.")] = "cpu",
    rounds: Annotated[int, typer.Option(min=1, help="Timed updates of each contender.")] = 15,
    groups: Annotated[
        bool, typer.Option("--groups", help="Also time ours with a group per parameter.")
    ] = False,
    host: Annotated[
        bool, typer.Option("--host", help="Time only the host's part of an update on a GPU. Needs no GPU.")
    ] = False,
    layouts: Annotated[
        bool, typer.Option("--layouts", help="Compare the ways to store masters and moments, in bf16.")
    ] = False,
    ema: Annotated[
        bool,
        typer.Option("--ema", help="Time what a weight average adds, beside timm's if that is installed."),
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")] = False,
    whole: Annotated[
        bool,
        typer.Option("--iterations", help="Time whole iterations through Stepper, against torch's loop."),
    ] = False,
) -> None:
    """Time unscale + check + clip + update against the memory floor and stock torch."""
    if whole:
        if optimizer or dtype or against or groups or host or layouts or ema:
            raise typer.BadParameter(
                "it takes only --model, --device, --rounds and --json", param_hint="--iterations"
            )
        _bench_iterations(model, _device(device), rounds, as_json)
        return
    if "muon" in map(str.lower, optimizer or []):
        if len(optimizer or []) > 1 or model or dtype or against or groups or host or layouts:
            raise typer.BadParameter(
                "muon takes only --device, --rounds and --json", param_hint="--optimizer"
            )
        _bench_muon(_device(device), rounds, as_json)
        return
    rules, dtypes = (
        _chosen("--optimizer", optimizer or ["adamw"], RULES),
        _chosen("--dtype", dtype or DTYPES, DTYPES),
    )
    if layouts and (dtype or groups or host or against):
        raise typer.BadParameter("it takes no --dtype, --groups, --host or --against", param_hint="--layouts")
    if ema and (layouts or groups or host or against):
        raise typer.BadParameter("it takes no --layouts, --groups, --host or --against", param_hint="--ema")
    if layouts and not all(RULES[rule].fused for rule in rules):
        raise typer.BadParameter("it needs torch's fused optimizer, so adamw or sgd", param_hint="--layouts")
    if host:
        if model or groups or against or device != "cpu":
            raise typer.BadParameter(
                "it takes no --model, --groups, --against or --device", param_hint="--host"
            )
        _bench_host(product(rules, dtypes), rounds, as_json)
        return
    where = _device(device)
    peers = _peers(against or [], rules, where, groups)
    models = _chosen("--model", model or usual_models(where), MODELS)
    cases = product(rules, models, ["bf16"] if layouts else dtypes)
    results = []
    with Console(stderr=True, quiet=as_json).status("", refresh_per_second=0.01) as status:
        for case in cases:
            status.update(f"timing {' '.join(case)}")
            results.append(
                time_layouts(*case[:2], where, rounds)
                if layouts
                else time_case(*case, where, rounds, groups, peers, ema)
            )
    machine = _machine(where, rounds)
    if as_json:
        typer.echo(json.dumps({**machine, "results": results}, indent=2))
    else:
        Console().print((_layout_table if layouts else _table)(machine, results))


def _machine(device: torch.device, rounds: int) -> dict[str, Any]:
    return {
        "hardware": hardware(device),
        "backend": surestep.backend(device),
        "torch": str(torch.__version__),
        "rounds": rounds,
    }


def _bench_muon(device: torch.device, rounds: int, as_json: bool) -> None:
    machine, results = (
        _machine(device, rounds),
        [muon.time_width(width, device, rounds) for width in muon.LAYERS],
    )
    if as_json:
        typer.echo(json.dumps({**machine, "native_bf16": fast_at_bf16(device), "results": results}, indent=2))
    else:
        Console().print(_table(machine, results, muon.legend(device)))


def _bench_iterations(models: list[str] | None, device: torch.device, rounds: int, as_json: bool) -> None:
    names = _chosen("--model", models or iterations.tasks(), iterations.tasks())
    results = [iterations.time_iterations(name, RULES["adamw"], device, rounds) for name in names]
    machine = _machine(device, rounds)
    if as_json:
        typer.echo(json.dumps({**machine, "results": results}, indent=2))
    else:
        Console().print(_table(machine, results, iterations.LEGEND))


def _bench_host(cases: Iterable[tuple[str, str]], rounds: int, as_json: bool) -> None:
    if not find_spec("triton"):
        raise typer.BadParameter("the gpu back end needs Triton, which is missing", param_hint="--host")
    results = {f"{rule} {dtype}": host_time(RULES[rule], DTYPES[dtype], rounds) for rule, dtype in cases}
    machine = hardware(torch.device("cpu"))
    if as_json:
        typer.echo(
            json.dumps({"hardware": machine, "torch": str(torch.__version__), "us": results}, indent=2)
        )
        return
    table = Table(
        "case",
        *(Column(name, justify="right") for name in next(iter(results.values()))),
        title=f"{machine}; torch {torch.__version__}",
        caption="Median microseconds of a guarded step on the gpu back end, with its launches stubbed out. "
        f"per tensor: the slope from 1 to {TENSORS}. floor: reading two addresses and one layout.",
        **_STYLE,
    )
    for case, times in results.items():
        table.add_row(case, *(f"{us:.2f}" if us < 10 else f"{us:.0f}" for us in times.values()))
    Console().print(table)


def _chosen(option: str, names: Iterable[str], known: Mapping[str, object]) -> list[str]:
    chosen = [name.lower() for name in names]
    for name in chosen:
        if name not in known:
            raise typer.BadParameter(f"{name!r} is not one of {', '.join(known)}", param_hint=option)
    return chosen


def _peers(names: list[str], rules: list[str], device: torch.device, groups: bool) -> list[str]:
    peers = _chosen("--against", names, PEERS)
    if "fairseq" in peers and (len(set(peers)) > 1 or groups):
        raise typer.BadParameter(
            "fairseq is timed against FP16Optimizer, so it takes no other peer and no --groups",
            param_hint="--against",
        )
    for name, rule in product(peers, rules):
        if why := why_unavailable(name, RULES[rule], device):
            raise typer.BadParameter(f"{name} {why}", param_hint="--against")
    return peers


def _device(name: str) -> torch.device:
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise typer.BadParameter(f"{name!r} is not available here", param_hint="--device") from error


def _title(machine: dict[str, Any]) -> str:
    return f"{machine['hardware']}; torch {machine['torch']}; {machine['backend']} back end"


def _layout_table(machine: dict[str, Any], results: list[dict[str, Any]]) -> Table:
    table = Table(
        "case",
        "master, moments",
        *(Column(name, justify="right") for name in ("ms", "speed", "bytes per parameter")),
        title=_title(machine),
        caption="Median ms. tuned: torch's fused optimizer on fp32 masters. The bytes are what the process "
        "grew by, for weights, gradients and state.",
        **_STYLE,
    )
    for result in results:
        case, ms = f"{result['optimizer']} {result['model']}", result["ms"]
        for name, size in result["bytes"].items():
            speed = f"[bold]{ms['tuned'] / ms[name]:.2f}x[/]"
            table.add_row(case, name, f"{ms[name]:.2f}", speed, "unknown" if size is None else f"{size:.1f}")
    return table


def _table(
    machine: dict[str, Any], results: list[dict[str, Any]], legend: Mapping[str, str] = _LEGEND
) -> Table:
    others = list(dict.fromkeys(name for result in results for name in result["ms"] if name != "surestep"))
    table = Table(
        title=_title(machine),
        caption="Median ms, and how many times surestep's that is. "
        + " ".join(f"{name}: {legend[name]}." for name in others),
        **_STYLE,
    )
    table.add_column("case")
    for name in "surestep", *others:
        table.add_column(name, justify="right")
    for result in results:
        ms = result["ms"]
        cells = (
            f"{ms[name]:.2f} [bold]{ms[name] / ms['surestep']:.2f}x[/]" if name in ms else ""
            for name in others
        )
        table.add_row(
            f"{result['optimizer']} {result['model']} {result['dtype']}", f"{ms['surestep']:.2f}", *cells
        )
    return table
