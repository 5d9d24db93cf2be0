"""The gradients between two updates, for a loop that adds, multiplies and clips them in separate calls.

A multiplication takes no pass over them. It goes into one factor, which the update applies.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from surestep.common.dtypes import HALF
from surestep.common.torch_private import version
from surestep.kernels.records import Clip, Decision
from surestep.optim.adapters import adapt
from surestep.optim.base import check_shape, parameters
from surestep.optim.foreign import refuse_per_sample
from surestep.optim.gradients import grad_of, gradients_of, multiply_gradients, set_gradient
from surestep.optim.static_buffers import own_gradients
from surestep.optim.sums import Sums
from surestep.parallel.ranks import Ranks
from surestep.training.engines.replicas import average
from surestep.training.micro_batch import check_loss
from surestep.update import stages

Marks = dict[int, int]  # the version of each tensor, by its `id`


class Judgement(NamedTuple):
    """What `GradientSum.judge` found."""

    overflow: bool
    culprits: list[int]  # the positions of the parameters whose gradient was not finite
    norm: float  # before clipping
    counts: bool  # for the loss scale, which must count each update once however often it is judged
    apply: Callable[[], None]  # makes the update, if the gradients have not been touched since


class GradientSum:
    """The last micro-batch is in `.grad`. Earlier ones are in fp32 sums, if their parameter is half.

    `optimizer` must keep masters, if it has half parameters.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        refuse_per_sample(optimizer, "a loss scale")
        self.optimizer, self._sums = optimizer, Sums()
        self._forget()

    def process_group(self, needed: bool) -> dist.ProcessGroup | None:
        """The ranks that train this model, in a distributed job. `needed`: there are sums to share."""
        raise NotImplementedError

    def clear(self) -> None:
        for param in parameters(self.optimizer):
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
        """Add a micro-batch, under the loss scale `scale`."""
        check_loss(loss)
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
            own_gradients(parameters(self.optimizer))
        finally:
            if self._sums.held and not self._grads():  # `model.zero_grad()` needs something to show on
                witness = next(param for param in self._halves() if id(param) in self._sums.held)
                witness.grad = torch.zeros_like(witness)
            self._left = _marks(self._grads())

    def multiply(self, c: float, scale: float) -> None:
        """Multiply the gradients so far by `c`. That does not show in `.grad`."""
        self._follow_zero_grad()
        self.factor = self.factor or 1 / scale
        if 0 < c < math.inf:
            self.factor *= c
        else:  # no decision can carry it
            self._set_aside()
            self._rewrite(c)
            self._left = _marks(self._grads())

    def expect_edit(self) -> None:
        """Call this before code that may fill `.grad`, or write it through `.data`, unnoticed."""
        self._follow_zero_grad()
        self._measured = None

    def judge(self, scale: float, max_norm: float = math.inf) -> Judgement:
        """Check and clip the gradients, or drop them if they overflowed. It waits for the device."""
        gradients, measurement, decision = self._verdict(Clip(max_norm), scale)
        read = Decision.read(decision)
        overflow = bool(read.reason)
        counts = overflow or bool(measurement.tables and not self.counted)
        culprits = measurement.culprits(read)
        if overflow:
            self.clear()
        else:
            self.factor, self.counted = read.multiplier, self.counted or counts
        apply = partial(stages.apply, gradients, decision, deferred=False)
        return Judgement(overflow, culprits, read.norm, counts, apply)

    def _verdict(self, clip: Clip, scale: float) -> stages.Verdict:
        """The first two stages of an update. The gradients are read only if they have changed."""
        self._follow_zero_grad()
        self.factor = self.factor or 1 / scale
        self._close()
        sources = [adapt(self.optimizer).gather(self._sums.held)]
        marks = _marks(self._held())
        if self._measured is None or self._measured[1] != marks:
            self._measured = stages.measure(sources, self.factor, clip), marks
        measurement = self._measured[0]._replace(factor=self.factor, clip=clip)
        return stages.Verdict(sources, measurement, stages.decide(measurement))

    def _follow_zero_grad(self) -> None:
        """`model.zero_grad()` cannot reach the sums. It shows in `.grad`: all gone, or all set to zero."""
        if not self._left:
            return
        grads = self._grads()
        zeroed = (version(each) > self._left.get(id(each), math.inf) and not each.any() for each in grads)
        if not grads or (self._sums.held and all(zeroed)):
            self._forget()

    def _grads(self) -> list[Tensor]:
        return [each for each in map(grad_of, parameters(self.optimizer)) if each is not None]

    def _held(self) -> list[Tensor]:
        return [
            each for each in gradients_of(parameters(self.optimizer), self._sums.held) if each is not None
        ]

    def _halves(self) -> list[Tensor]:
        return [param for param in parameters(self.optimizer) if param.dtype in HALF]

    @torch.no_grad()
    def _set_aside(self) -> None:
        if not self._summed:
            self._sums.add(self._halves())
        self._summed = True

    def _rewrite(self, c: float) -> None:
        multiply_gradients(parameters(self.optimizer), self._sums.held, c)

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
        group = self.process_group(needed=bool(self._sums.held)) if _distributed() else None
        return Ranks() if group is None else Ranks(group, parameters(self.optimizer)[0].device)

    def state(self) -> dict[str, Any] | None:
        self._follow_zero_grad()
        if self.factor is None:
            return None
        params, held = list(enumerate(parameters(self.optimizer))), self._sums.held
        return {
            "factor": self.factor,
            "counted": self.counted,
            "summed": self._summed,
            "closed": self._closed,
            "gradients": {at: param.grad.detach() for at, param in params if param.grad is not None},
            "sums": {at: held[id(param)] for at, param in params if id(param) in held},
        }

    def check(self, saved: Mapping[str, Any] | None) -> None:
        """Raise if `load` could not take this state."""
        for tensors in (saved["gradients"], saved["sums"]) if saved else ():
            for at, param in enumerate(parameters(self.optimizer)):
                check_shape(f"parameter {at}", "gradient", tensors.get(at, param), param)

    @torch.no_grad()
    def load(self, saved: Mapping[str, Any] | None) -> None:
        self.clear()
        if saved is None:
            return
        params = parameters(self.optimizer)
        self.factor, self.counted = saved["factor"], saved["counted"]
        self._summed, self._closed = saved["summed"], saved["closed"]
        for at, total in saved["sums"].items():
            self._sums.put(params[at], total)
        for at, gradient in saved["gradients"].items():
            set_gradient(params[at], gradient)
        self._left = _marks(self._grads())


def _marks(tensors: list[Tensor]) -> Marks:
    return {id(tensor): version(tensor) for tensor in tensors}


def _distributed() -> bool:
    return dist.is_available() and dist.is_initialized()
