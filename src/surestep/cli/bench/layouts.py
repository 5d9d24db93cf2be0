"""Compares the layouts by the time of an update and by measured memory."""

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
from surestep.cli.bench.timing import tensors, time_interleaved

Maker = Callable[[list[Tensor]], Contender]

LAYOUTS = ("fp32", "fp32"), ("split", "fp32"), ("split", "int8"), ("none", "bf16"), ("none", "int8")


def _bytes_in_use(device: torch.device) -> int | None:
    """The bytes that the process holds on a device, or None if the system does not report them."""
    gc.collect()
    if device.type == "cuda":
        return torch.cuda.memory_allocated(device)
    with suppress(OSError, AttributeError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)  # or glibc would count freed tensors as resident, and reuse them
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
    return None


def _after_one_update(weights: list[Tensor], gradients: list[Tensor], make: Maker) -> Contender:
    """A contender after its first update."""
    contender = make(weights)
    for param, gradient in zip(contender.params, gradients, strict=True):
        param.grad = gradient.clone()
    contender.step()
    return contender


def time_layouts(rule: str, model: str, device: torch.device, rounds: int) -> dict[str, Any]:
    """Time each layout on bf16 weights, and measure the bytes of its weights, gradients and state."""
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
        # A small update first, so that loading code and starting threads is not measured.
        _after_one_update(*tensors([(min(count, 1 << 17),)], torch.bfloat16, device), make)
        before = _bytes_in_use(device)
        contenders[name] = _after_one_update(weights, gradients, make)
        after = _bytes_in_use(device)
        sizes[name] = None if before is None or after is None else (after - before) / count
        if device.type == "cuda":  # one at a time: a GPU's timing is steady, and all may not fit
            ms |= time_interleaved(contenders, gradients, rounds)
            contenders.clear()
    if contenders:
        ms = time_interleaved(contenders, gradients, rounds)
    return {"optimizer": rule, "model": model, "parameters": count, "ms": ms, "bytes": sizes}
