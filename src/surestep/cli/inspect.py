"""`surestep inspect`: what a checkpoint holds, without the model."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from math import prod
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from torch import Tensor

from surestep.checkpoint import files, folder
from surestep.checkpoint.state import about
from surestep.cli.terminal import fail, say
from surestep.errors import CheckpointError, listing
from surestep.parallel.ranks import Ranks

Row = tuple[str, str]

_CHUNK = 1 << 22  # elements tested at a time, so that a large tensor takes no large copy
_MOST_LISTED = 20  # tensors that are listed as not finite


def inspect(path: Annotated[Path, typer.Argument(help="A file or folder that surestep.save wrote.")]) -> None:
    """Check a checkpoint and print what it holds. The model is not needed."""
    try:
        with about(path):
            content = files.read(path, Ranks())
    except (CheckpointError, OSError) as error:
        fail(str(error))
    for label, text in _rows(path, content):
        say(f"{label:<12} {text}".rstrip())


def _rows(path: Path, content: dict[str, Any]) -> Iterator[Row]:
    extra = content["extra"]
    keys = listing(list(map(str, extra))) if isinstance(extra, dict) else type(extra).__name__
    kind, size = ("folder", folder.size(path)) if path.is_dir() else ("file", path.stat().st_size)
    yield kind, f"{path}, {_bytes(size)}, checksums match"
    yield "format", str(content["format"])
    if path.is_dir():
        yield "ranks", f"{content['trained'][0]['stepper']['ranks']}; where they differ, this shows rank 0"
    yield "extra", "none" if extra is None else keys
    for number, trained in enumerate(content["trained"]):
        if len(content["trained"]) > 1:
            yield "", ""
            yield "stepper", str(number)
        yield from _progress(trained["stepper"])
        yield from _optimizers(trained["stepper"])
        yield from _contents(trained["model"], trained["stepper"])


def _progress(state: dict[str, Any]) -> Iterator[Row]:
    window, scale = state["window"], state["loss_scale"]
    yield "updates", f"{state['updates']}" + (f", then {state['skips']} skipped" if state["skips"] else "")
    if spikes := state.get("spikes"):
        streak = f", then {_counted(spikes['streak'], 'spike')}" if spikes["streak"] else ""
        yield "spike guard", _counted(len(spikes["log_norms"]), "norm") + streak
    if window:
        yield (
            "open window",
            f"{_counted(window['micro_batches'], 'micro-batch')} of weight {window['weight']:g}",
        )
    else:
        yield "open window", "none"
    if scale["dynamic"]:
        yield (
            "loss scale",
            f"{scale['scale']:.10g}, dynamic, {_counted(scale['streak'], 'update')} towards growth",
        )
    else:
        yield "loss scale", "none" if scale["scale"] == 1 else f"{scale['scale']:.10g}, static"


def _optimizers(state: dict[str, Any]) -> Iterator[Row]:
    shapes = {name: each["shape"] for name, each in state["parameters"].items()}
    for optimizer in state["optimizers"]:
        yield "optimizer", optimizer["kind"]
        for number, group in enumerate(optimizer["groups"]):
            options, elements = group["options"], sum(prod(shapes.get(n, [0])) for n in group["params"])
            facts = [_counted(len(group["params"]), "tensor"), _counted(elements, "element")]
            for key in ("lr", "weight_decay"):
                if isinstance(value := options.get(key), float | int | Tensor):
                    facts.append(f"{key} {float(value):g}")
            name = f"{options['name']}: " if "name" in options else ""
            yield f"  group {number}", name + ", ".join(facts)
    for scheduler in state["schedulers"]:
        yield "scheduler", scheduler["kind"]


def _contents(model: dict[str, Any], state: dict[str, Any]) -> Iterator[Row]:
    window = state["window"] or {"gradients": {}, "sums": {}}
    parts = {
        "model": model["state"],
        "masters": state["masters"],
        "state": {name: entry for each in state["optimizers"] for name, entry in each["state"].items()},
        "average": state.get("ema", {}).get("averages", {}),
        "gradients": window["gradients"],
        "sums": window["sums"],
        "statistics": state["running_stats"],
    }
    faults = []
    for label, part in parts.items():
        tensors = dict(_tensors(part))
        # Tied names share one tensor, which the file holds once.
        distinct = {(t.data_ptr(), t.shape): t for t in tensors.values()}.values()
        sizes: Counter[str] = Counter()
        for tensor in distinct:
            sizes[str(tensor.dtype).removeprefix("torch.")] += tensor.nbytes
        if sizes:
            by_dtype = ", ".join(f"{_bytes(size)} of {dtype}" for dtype, size in sizes.most_common())
            yield label, f"{_counted(len(distinct), 'tensor')}, {by_dtype}"
        faults += [
            f"{label}: {name}, {bad:,} of {_counted(tensor.numel(), 'element')}"
            for name, tensor in tensors.items()
            if (bad := _not_finite(tensor))
        ]
    if model["left_out"]:
        yield "left out", _counted(len(model["left_out"]), "frozen parameter")
    for fault in faults[:_MOST_LISTED] or ["nothing"]:
        yield "not finite", fault
    if len(faults) > _MOST_LISTED:
        yield "not finite", f"and {len(faults) - _MOST_LISTED} more"


def _tensors(value: Any, name: str = "") -> Iterator[tuple[str, Tensor]]:
    """Yield each tensor in nested containers, with its keys. A sparse tensor yields its values."""
    if isinstance(value, Tensor):
        sparse = value.layout != torch.strided
        yield name, (value.coalesce() if value.is_sparse else value).values() if sparse else value
    elif isinstance(value, dict | list | tuple):
        for key, member in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _tensors(member, f"{name} {key}".lstrip())


def _not_finite(tensor: Tensor) -> int:
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return 0
    chunks = tensor.flatten().split(_CHUNK)
    # Not every 8-bit float has `isfinite`.
    return sum(int((~(c.float() if c.itemsize == 1 else c).isfinite()).sum()) for c in chunks)


def _counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 'es' if noun.endswith('ch') else 's'}"


def _bytes(size: int) -> str:
    for unit, factor in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= factor:
            return f"{size / factor:.1f} {unit}"
    return f"{size} B"
