"""The cases of the benchmark, and the machine that runs them. Nothing here needs the command line."""

from __future__ import annotations

import gc
import math
import platform
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from surestep.cli.bench.averaging import averagers
from surestep.cli.bench.contenders import CONTENDERS, RULES, Contender, Rule, floor, ours
from surestep.cli.bench.models import MODELS
from surestep.cli.bench.peers import PEERS, foreach, fp16_optimizer, why_unavailable
from surestep.cli.bench.timing import tensors, time_interleaved
from surestep.kernels.records import PLAIN

DTYPES = {name: dtype for dtype, name in PLAIN.items()}
_CPU_MODELS = "mobilenet", "resnet50", "gpt2"
_GPU_MODELS = "resnet50", "gpt2", "llama", "lora"


# Bytes of a GPU's memory for each parameter: for all contenders at once, and for the largest alone.
_TOGETHER, _ALONE = 100, 32


def _fits(model: str, device: torch.device, each: int) -> bool:
    if device.type != "cuda":
        return True
    torch.cuda.empty_cache()
    return each * sum(map(math.prod, MODELS[model]())) < torch.cuda.mem_get_info(device)[0]


def usual_models(device: torch.device) -> list[str]:
    return [
        name for name in (_CPU_MODELS if device.type == "cpu" else _GPU_MODELS) if _fits(name, device, _ALONE)
    ]


def _usual(rule: Rule, device: torch.device) -> dict[str, Callable[[list[torch.Tensor], Rule], Contender]]:
    """Where torch has no fused version of a rule, the foreach one is the best that there is."""
    if rule.fused:
        return CONTENDERS
    return (
        {"floor": floor} if why_unavailable("foreach", rule, device) else {"floor": floor, "foreach": foreach}
    )


def time_case(
    rule: str,
    model: str,
    dtype: str,
    device: torch.device,
    rounds: int,
    groups: bool = False,
    against: Sequence[str] = (),
    ema: bool = False,
) -> dict[str, Any]:
    """Time one case. `against` names peers, which replace the usual contenders, as `ema` does."""
    makers = {"surestep": ours, **({name: PEERS[name] for name in against} or _usual(RULES[rule], device))}
    if "fairseq" in against:
        makers["surestep"] = fp16_optimizer
    if groups:
        makers["grouped"] = partial(ours, groups=True)
    if ema:
        makers = averagers()
    together = _fits(model, device, max(_TOGETHER, _ALONE * len(against)))
    batches = [list(makers)] if together else [[name] for name in makers]
    weights, gradients = tensors(MODELS[model](), DTYPES[dtype], device)
    ms: dict[str, float] = {}
    for batch in batches:
        ms |= time_interleaved(
            {name: makers[name](weights, RULES[rule]) for name in batch}, gradients, rounds
        )
        gc.collect()  # an optimizer may be part of a cycle
    return {
        "optimizer": rule,
        "model": model,
        "dtype": dtype,
        "tensors": len(gradients),
        "parameters": sum(gradient.numel() for gradient in gradients),
        "ms": ms,
    }


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    named = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return f"{next(named, platform.machine())}, {torch.get_num_threads()} threads"
