"""What `.grad` holds after an update, until a trainer clears it: the true, clipped gradient.

The fused update unscales and clips on the way, and writes no gradient back. Doing so would cost a pass that
few runs need, so each gradient is brought up to date when it is first used.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from surestep.common.containers import leaves
from surestep.common.torch_private import version
from surestep.kernels.batched import scale_, scaled
from surestep.kernels.records import Decision
from surestep.optim.gradients import gradients_of
from surestep.parallel.shards import local
from surestep.training.watchers import Update


def _numbers(decision: Tensor | None) -> tuple[float, float]:
    """The multiplier and the limit. A skip may have no multiplier, and then shows the gradient as it is."""
    read = Decision() if decision is None else Decision.read(decision)
    return (read.multiplier, read.limit) if 0 < read.multiplier < math.inf else (1.0, math.inf)


class _Unread(Tensor):
    """A gradient that gets its values, and becomes a plain tensor, at the first operation on it."""

    source: Tensor
    decision: Tensor | None

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        for each in leaves((args, kwargs)):
            _fill(each)
        return func(*args, **kwargs or {})


def _fill(gradient: Any) -> None:
    if type(gradient) is _Unread:
        source, decision = gradient.source, gradient.decision
        del gradient.source, gradient.decision
        gradient.__class__ = Tensor  # type: ignore[assignment]
        with torch.no_grad():
            gradient.copy_(scaled([source], *_numbers(decision))[0])


class Leftovers:
    def __init__(self) -> None:
        self._noted: list[tuple[Tensor, Tensor, int]] = []
        self._decision: Tensor | None = None
        self._of_sums: list[weakref.ref[Tensor]] = []

    def __reduce__(self) -> Any:
        return Leftovers, ()  # a copy of a parameter has no `.grad`

    def note(self, update: Update) -> None:
        """Called before the update is applied."""
        params = update.parameters.optimized
        found = gradients_of(params, update.gradients[0].held)
        self._noted = [(p, g, version(g)) for p, g in zip(params, found, strict=True) if g is not None]
        self._decision = update.decision

    def show(self) -> None:
        """Called after the update, which has cleared `.grad`."""
        noted, self._noted = self._noted, []
        for param, source, before in noted:
            # A foreign optimizer has had it unscaled and clipped in place.
            decision = self._decision if version(source) == before else None
            if type(source) is not Tensor or source.is_sparse:
                source = source.detach().coalesce() if source.is_sparse else source.detach()
                scale_([local(source)], *_numbers(decision))
                param.grad = source.to(param.dtype)
                continue
            # Always a new tensor object: DDP would give its own back as a later `.grad`.
            summed = source.dtype != param.dtype
            gradient: Any = torch.empty_like(param) if summed else source.detach()
            gradient.__class__, gradient.source, gradient.decision = _Unread, source, decision
            param.grad = gradient
            if summed:
                self._of_sums.append(weakref.ref(gradient))

    def release(self) -> None:
        """Called before the sums are written again. Someone may have kept a gradient, and not read it yet."""
        for reference in self._of_sums:
            _fill(reference())
        self._of_sums = []
