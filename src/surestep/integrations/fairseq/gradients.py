"""The gradients between two updates. What fairseq multiplies into them waits here, as one factor."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from surestep.common.dtypes import HALF
from surestep.common.torch_private import version
from surestep.kernels.records import Clip
from surestep.optim.adapters import GradientTables, adapt
from surestep.optim.base import MasterOptimizer, check_shape, parameters
from surestep.optim.gradients import grad_of, gradients_of
from surestep.optim.overlap import overlapping
from surestep.optim.sums import Sums
from surestep.parallel.ranks import Ranks
from surestep.training.engines.replicas import average
from surestep.update import stages

Marks = dict[int, int]  # the version of each tensor, by its `id`


class Gradients:
    """The last micro-batch is in `.grad`. Earlier ones are in fp32 sums, if their parameter is half."""

    def __init__(self, keeper: MasterOptimizer, world_size: int | None) -> None:
        self._keeper, self._world_size, self._sums = keeper, world_size, Sums()
        self._forget()

    def clear(self) -> None:
        for param in parameters(self._keeper):
            param.grad = None
        self._forget()

    def _forget(self) -> None:
        self._sums.clear()
        self.factor: float | None = None  # what makes the held gradients the true ones, once that is fixed
        self.counted = False  # by the loss scale
        self._left: Marks = {}  # what the last backward pass left in `.grad`
        self._summed = False  # what it left for half parameters is in the sums too
        self._closed = False  # the sums are those of all ranks
        self._measured: tuple[stages.Measurement, Marks] | None = None

    def backward(self, loss: Tensor, scale: float) -> None:
        self._follow_zero_grad()
        if self.factor is not None:
            self._set_aside()
            for param in self._halves():  # DDP insists on a gradient for whatever was used under `no_sync`
                param.grad = (
                    torch.zeros_like(param.grad) if param.grad is not None and _distributed() else None
                )
            if self.factor != 1 / scale:
                self._rewrite(self.factor * scale)
        self.factor, self._summed, self._closed, self._measured = 1 / scale, False, False, None
        try:
            (loss * scale).backward()
        finally:
            if self._sums.held and not self._grads():  # `model.zero_grad()` needs something to show on
                witness = next(param for param in self._halves() if id(param) in self._sums.held)
                witness.grad = torch.zeros_like(witness)
            self._left = _marks(self._grads())

    def multiply(self, c: float, scale: float) -> None:
        self._follow_zero_grad()
        self.factor = self.factor or 1 / scale
        if 0 < c < math.inf:
            self.factor *= c
        else:  # no decision can carry it
            self._set_aside()
            self._rewrite(c)
            self._left = _marks(self._grads())

    def judge(self, clip: Clip, scale: float) -> tuple[list[GradientTables], stages.Measurement, Tensor]:
        """The first two stages of an update. The gradients are read only if they have changed."""
        self._follow_zero_grad()
        self.factor = self.factor or 1 / scale
        self._close()
        sources = [adapt(self._keeper).gather(self._sums.held)]
        marks = _marks(self._held())
        if self._measured is None or self._measured[1] != marks:
            self._measured = stages.measure(sources, self.factor, clip), marks
        measurement = self._measured[0]._replace(factor=self.factor, clip=clip)
        return sources, measurement, stages.decide(measurement)

    def _follow_zero_grad(self) -> None:
        """`model.zero_grad()` cannot reach the sums. It shows in `.grad`: all gone, or all set to zero."""
        if not self._left:
            return
        grads = self._grads()
        zeroed = (version(each) > self._left.get(id(each), math.inf) and not each.any() for each in grads)
        if not grads or (self._sums.held and all(zeroed)):
            self._forget()

    def _grads(self) -> list[Tensor]:
        return [each for each in map(grad_of, parameters(self._keeper)) if each is not None]

    def _held(self) -> list[Tensor]:
        return [each for each in gradients_of(parameters(self._keeper), self._sums.held) if each is not None]

    def _halves(self) -> list[Tensor]:
        return [param for param in parameters(self._keeper) if param.dtype in HALF]

    @torch.no_grad()
    def _set_aside(self) -> None:
        if not self._summed:
            self._sums.add(self._halves())
        self._summed = True

    @torch.no_grad()
    def _rewrite(self, c: float) -> None:
        wide = [p for p in parameters(self._keeper) if p.grad is not None and p.dtype not in HALF]
        for row in overlapping(list(map(grad_of, wide))):  # or one memory would be multiplied twice
            wide[row].grad = grad_of(wide[row]).clone()
        if held := self._held():
            torch._foreach_mul_(held, c)

    def _close(self) -> None:
        """DDP has seen `.grad` only, so the sums are averaged here. That leaves what it averaged as it is."""
        if self._closed:
            return
        ranks = self._ranks()
        if ranks.total(torch.tensor(len(self._sums.held), device="cpu")):
            self._set_aside()
            if ranks.size > 1:
                average(ranks, self._halves(), self._sums)
        self._closed = True

    def _ranks(self) -> Ranks:
        if self._world_size == 1 or not _distributed():
            return Ranks()
        if self._world_size is None:
            if self._sums.held and dist.get_world_size() > 1:
                raise ValueError(
                    "args has no distributed_world_size, which a window of several micro-batches needs; give "
                    f"{dist.get_world_size()} if the ranks train one model, or 1 if each trains its own"
                )
            return Ranks()
        if dist.get_world_size() != self._world_size:
            raise RuntimeError(
                f"distributed_world_size={self._world_size}, but the process group has "
                f"{dist.get_world_size()} ranks; make them agree"
            )
        return Ranks(dist.group.WORLD, parameters(self._keeper)[0].device)

    def state(self) -> dict[str, Any] | None:
        self._follow_zero_grad()
        if self.factor is None:
            return None
        params, held = list(enumerate(parameters(self._keeper))), self._sums.held
        return {
            "factor": self.factor,
            "counted": self.counted,
            "summed": self._summed,
            "closed": self._closed,
            "gradients": {at: param.grad.detach() for at, param in params if param.grad is not None},
            "sums": {at: held[id(param)] for at, param in params if id(param) in held},
        }

    def check(self, saved: Mapping[str, Any] | None) -> None:
        for tensors in (saved["gradients"], saved["sums"]) if saved else ():
            for at, param in enumerate(parameters(self._keeper)):
                check_shape(f"parameter {at}", "gradient", tensors.get(at, param), param)

    @torch.no_grad()
    def load(self, saved: Mapping[str, Any] | None) -> None:
        self.clear()
        if saved is None:
            return
        params = parameters(self._keeper)
        self.factor, self.counted = saved["factor"], saved["counted"]
        self._summed, self._closed = saved["summed"], saved["closed"]
        for at, total in saved["sums"].items():
            self._sums.put(params[at], total)
        for at, gradient in saved["gradients"].items():
            param = params[at]
            param.grad = (
                gradient.to(param, copy=True)
                if gradient.is_sparse
                else torch.empty_like(param).copy_(gradient)
            )
        self._left = _marks(self._grads())


def _marks(tensors: list[Tensor]) -> Marks:
    return {id(tensor): version(tensor) for tensor in tensors}


def _distributed() -> bool:
    return dist.is_available() and dist.is_initialized()
