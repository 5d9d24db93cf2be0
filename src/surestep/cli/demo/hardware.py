"""Which device there is, and which precision is fast on it."""

from __future__ import annotations

import timeit
from functools import cache

import torch

from surestep.optim.precision import PRECISIONS


def find_device(name: str) -> torch.device:
    try:
        probe = torch.zeros(1, device=name)
        probe.item()  # "meta" makes tensors, but holds no values
    except (RuntimeError, AssertionError, ImportError):  # the type depends on the device and the build
        raise ValueError(f"--device {name}: this machine has no such device; try --device cpu") from None
    return probe.device


def fast_precision(device: torch.device) -> str:
    if device.type == "cuda":
        return "bf16-true" if torch.cuda.get_device_capability(device) >= (8, 0) else "fp16-mixed"
    # Half matmul has to win clearly, because the rest of the model gains little.
    return "bf16-true" if device.type == "cpu" and _matmul_cost(torch.bfloat16) < 0.7 else "fp32"


def slowdown(precision: str, device: torch.device) -> float:
    """How many times longer than in fp32 a CPU takes to multiply matrices in this precision."""
    if precision not in PRECISIONS:
        names = ", ".join(filter(None, PRECISIONS))
        raise ValueError(f"--precision {precision}: unknown; use one of {names}")
    dtype = PRECISIONS[precision].autocast or PRECISIONS[precision].trainable
    return _matmul_cost(dtype) if device.type == "cpu" and dtype != torch.float32 else 1.0


@cache
def _matmul_cost(half: torch.dtype) -> float:
    """Time a matmul relative to fp32. A CPU's flags do not say what this build of torch uses."""

    def seconds(dtype: torch.dtype) -> float:
        x, w = torch.ones(512, 128, dtype=dtype), torch.ones(128, 128, dtype=dtype)
        # A linear layer's three products: one forward and two backward.
        return min(timeit.repeat(lambda: (x @ w.T, x @ w, x.T @ x), number=1, repeat=10))

    return seconds(half) / seconds(torch.float32)
