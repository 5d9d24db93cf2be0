"""Timing contenders against each other, interleaved, so that a busy moment hits them all alike."""

from __future__ import annotations

import random
import statistics
import time
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from surestep.cli.bench.contenders import SCALE, Contender
from surestep.cli.bench.models import Size

WARM_UP = 2  # rounds that are not counted: they compile, and touch fresh pages


def tensors(
    sizes: Iterable[Size], dtype: torch.dtype, device: torch.device
) -> tuple[list[Tensor], list[Tensor]]:
    """Make weights, and scaled gradients whose unscaled norm is large enough to be clipped."""
    generator = torch.Generator(device).manual_seed(0)
    values = [torch.rand(size, generator=generator, device=device).sub_(0.5) for size in sizes]
    return [(0.1 * value).to(dtype) for value in values], [
        value.mul_(0.01 * SCALE).to(dtype) for value in values
    ]


def time_interleaved(
    contenders: Mapping[str, Contender], gradients: list[Tensor], rounds: int
) -> dict[str, float]:
    """The median milliseconds of each, from an idle device to an idle device, host work included."""
    device = gradients[0].device
    wait = torch.get_device_module(device).synchronize
    sweep = torch.zeros(1 << 25, device=device) if device.type != "cpu" else None
    order, shuffle = list(contenders), random.Random(0).shuffle
    times: dict[str, list[float]] = {name: [] for name in order}
    for _ in range(WARM_UP + rounds):
        shuffle(order)
        for name in order:
            _refill(contenders[name].params, gradients, fresh=sweep is not None)
            contenders[name].prepare()
            if sweep is not None:  # nothing may be left in a GPU's L2
                sweep.neg_()
                wait(device)
            start = time.perf_counter()
            contenders[name].step()
            if sweep is not None:
                wait(device)
            times[name].append(time.perf_counter() - start)
    return {name: 1000 * statistics.median(seconds[WARM_UP:]) for name, seconds in times.items()}


def _refill(params: list[Tensor], gradients: list[Tensor], fresh: bool) -> None:
    """Write the gradients as a backward pass would have. Some contenders change them."""
    for param, gradient in zip(params, gradients, strict=False):
        if fresh or param.grad is None:
            param.grad = gradient.to(param.dtype, copy=True)
        else:
            param.grad.copy_(gradient)
