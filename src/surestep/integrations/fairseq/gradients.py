"""The gradients between two updates, shared by the ranks that fairseq's options name."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch.optim import Optimizer

from surestep.host_api import GradientSum, Judgement


class Gradients(GradientSum):
    def __init__(self, optimizer: Optimizer, world_size: int | None) -> None:
        super().__init__(optimizer)
        self._world_size = world_size

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_keeper" in state:  # its name in pickles of release 0.1.0
            self.optimizer = vars(self).pop("_keeper")

    def judge_as_part(self, scale: float, max_norm: float, whole: Callable[[float], float]) -> Judgement:
        """`judge`, for a part of a model. `whole` makes the model's norm from the part's.

        It may be a collective, so it is also called after an overflow, which then reaches every part.
        """
        counts, own = not self.counted, self.judge(scale)
        norm = whole(math.inf if own.overflow else own.norm)
        if own.overflow or not math.isfinite(norm):
            self.clear()
            return own._replace(overflow=True, norm=norm, counts=True)
        if norm > max_norm:
            self.multiply(max_norm / norm, scale)
        self.counted = True
        return self.judge(scale)._replace(norm=norm, counts=counts)

    def process_group(self, needed: bool) -> dist.ProcessGroup | None:
        if self._world_size == 1:
            return None
        if self._world_size is None:
            if needed and dist.get_world_size() > 1:
                raise ValueError(
                    "args has no distributed_world_size, which a window of several micro-batches needs; give "
                    f"{dist.get_world_size()} if the ranks train one model, or 1 if each trains its own"
                )
            return None
        if dist.get_world_size() != self._world_size:
            raise RuntimeError(
                f"distributed_world_size={self._world_size}, but the process group has "
                f"{dist.get_world_size()} ranks; make them agree"
            )
        return dist.group.WORLD
