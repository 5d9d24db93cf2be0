"""The layouts against each other: the time of an update, and the memory that the process gives each."""

from __future__ import annotations

import ctypes
import gc
import mmap
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from surestep.cli.bench.contenders import RULES, Contender, ours, tuned
from surestep.cli.bench.models import MODELS
from surestep.cli.bench.timing import race, tensors

Maker = Callable[[list[Tensor]], Contender]

LAYOUTS = ("fp32", "fp32"), ("split", "fp32"), ("split", "int8"), ("none", "bf16"), ("none", "int8")


def _in_use(device: torch.device) -> int | None:
    """The bytes that the process holds on a device, if the system tells."""
    gc.collect()
    if device.type == "cuda":
        return torch.cuda.memory_allocated(device)
    with suppress(OSError, AttributeError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)  # or glibc would count freed tensors as resident, and reuse them
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
    return None


def _started(weights: list[Tensor], gradients: list[Tensor], make: Maker) -> Contender:
    """A contender after its first update."""
    contender = make(weights)
    for param, gradient in zip(contender.params, gradients, strict=True):
        param.grad = gradient.clone()
    contender.step()
    return contender


def time_layouts(rule: str, model: str, device: torch.device, rounds: int) -> dict[str, Any]:
    """For bf16 weights. The bytes are those of weights, gradients and state, after an update."""
    base = RULES[rule]
    makers: dict[str, Maker] = {"tuned": partial(tuned, rule=base)}
    for master, moments in LAYOUTS:
        options = {**base.options, "master": master, "moments": moments}
        makers[f"{master}, {moments}"] = partial(ours, rule=base._replace(options=options))
    weights, gradients = tensors(MODELS[model](), torch.bfloat16, device)
    count = sum(map(Tensor.numel, weights))
    ms: dict[str, float] = {}
    contenders, sizes = {}, {}
    for name, make in makers.items():
        _started(
            *tensors([(min(count, 1 << 17),)], torch.bfloat16, device), make
        )  # loads code, starts threads
        before = _in_use(device)
        contenders[name] = _started(weights, gradients, make)
        after = _in_use(device)
        sizes[name] = None if before is None or after is None else (after - before) / count
        if device.type == "cuda":  # a GPU is steady enough for turns, and may not hold them all
            ms |= race(contenders, gradients, rounds)
            contenders.clear()
    if contenders:
        ms = race(contenders, gradients, rounds)
    return {"optimizer": rule, "model": model, "parameters": count, "ms": ms, "bytes": sizes}
