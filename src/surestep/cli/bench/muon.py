"""Muon on a transformer's matrices, against torch's and against torch's formula at our precision."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

import surestep
from surestep.cli.bench.contenders import Contender, copies
from surestep.cli.bench.timing import tensors, time_interleaved
from surestep.common.dtypes import fast_at_bf16
from surestep.kernels.records import PLAIN

LAYERS = {128: 8, 384: 2, 768: 1}  # by width


def legend(device: torch.device) -> dict[str, str]:
    return {
        "loop": "torch's formula with addmm, one matrix at a time, at surestep's precision",
        "torch": f"torch.optim.Muon, whose bf16 is {'native' if fast_at_bf16(device) else 'emulated'} here",
    }


def loop(weights: list[Tensor], dtype: torch.dtype) -> Contender:
    """The defaults of `torch.optim.Muon`, which cannot be told to iterate in another dtype."""
    params, means = copies(weights), list(map(torch.zeros_like, weights))

    @torch.no_grad()
    def step() -> None:
        for param, mean in zip(params, means, strict=True):
            assert param.grad is not None
            x = param.grad.lerp(mean.lerp_(param.grad, 0.05), 0.95).to(dtype)
            ratio = len(x) / x.shape[1]
            x = x.T if ratio > 1 else x
            x /= x.norm().clamp(min=1e-7)
            for _ in range(5):
                gram = x @ x.T
                x = x.addmm(gram.addmm(gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
            param.mul_(1 - 1e-4).add_(x.T if ratio > 1 else x, alpha=-1e-3 * max(1, ratio) ** 0.5)

    return Contender(params, step)


def time_width(width: int, device: torch.device, rounds: int) -> dict[str, Any]:
    """A plain `step()`. Each layer has attention's four matrices, and those of an MLP four times as wide."""
    sizes = [*[(width, width)] * 4, (4 * width, width), (width, 4 * width)] * LAYERS[width]
    weights, gradients = tensors(sizes, torch.float32, device)
    dtype = torch.bfloat16 if fast_at_bf16(device) else torch.float32
    ours, theirs = copies(weights), copies(weights)
    contenders = {
        "surestep": Contender(ours, surestep.Muon(ours).step),
        "loop": loop(weights, dtype),
    }
    if fast_at_bf16(device) or width == min(LAYERS):  # emulated, a wider one would take minutes
        contenders["torch"] = Contender(theirs, torch.optim.Muon(theirs).step)
    return {
        "optimizer": "muon",
        "model": f"width {width}",
        "dtype": PLAIN[dtype],
        "tensors": len(weights),
        "parameters": sum(map(Tensor.numel, weights)),
        "ms": time_interleaved(contenders, gradients, rounds),
    }
