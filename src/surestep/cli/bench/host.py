"""What an update on the GPU costs the host. That sets the speed of small models, and needs no GPU to time."""

from __future__ import annotations

import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor

from surestep.cli.bench.contenders import Contender, Rule, ours
from surestep.kernels import choice
from surestep.kernels.table import addresses
from surestep.optim.gradients import grad_of

TENSORS = 448  # as many as the LoRA-like list has
_REPEATS = 20  # updates in each round


@contextmanager
def _without_launches() -> Iterator[None]:
    """Run the gpu back end on CPU tensors, with kernel launches turned off."""
    from surestep.kernels import gpu  # not at the top: it needs Triton

    class Idle(gpu.GPU):
        def decide(self, *arguments: Any) -> Tensor:  # type: ignore[override]
            return super().decide(*arguments).zero_()

    idle = Idle("cpu")
    with patch.object(gpu.Kernel, "launch", lambda *_: None), patch.object(choice, "_load", lambda *_: idle):
        yield


def _host_floor(weights: list[Tensor]) -> Contender:
    """The host's floor: only read the addresses and strides that any kernel on raw pointers needs."""

    def step() -> None:
        gradients = list(map(grad_of, weights))
        np.array([addresses(weights), addresses(gradients), list(map(Tensor.is_contiguous, gradients))])

    return Contender(weights, step)


def host_time(rule: Rule, dtype: torch.dtype, rounds: int) -> dict[str, float]:
    """Median microseconds of a guarded step with one tensor and with many; then per tensor, and its floor."""
    weights = [torch.ones(8, 16, dtype=dtype) for _ in range(TENSORS)]
    contenders = ours(weights[:1], rule), ours(weights, rule), _host_floor(weights)
    times: list[list[float]] = [[] for _ in contenders]
    with _without_launches():
        for _ in range(1 + rounds):
            for contender, seconds in zip(contenders, times, strict=True):
                for _ in range(_REPEATS):
                    for param in contender.params:  # new tensors, as after a backward pass
                        param.grad = torch.empty_like(param)
                    start = time.perf_counter()
                    contender.step()
                    seconds.append(time.perf_counter() - start)
    one, many, asking = (1e6 * statistics.median(seconds[_REPEATS:]) for seconds in times)
    return {
        "1 tensor": one,
        f"{TENSORS} tensors": many,
        "per tensor": (many - one) / (TENSORS - 1),
        "floor": asking / TENSORS,
    }
