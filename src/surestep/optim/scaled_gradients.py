"""An optimizer's `.grad`, taken under the loss scale for a backward pass and out of it afterwards.

Between passes `.grad` holds the true gradient, and that of a half parameter is fp32. So there is one gradient
for a script to clip, edit or zero, whether it goes through the model or the optimizer.
DDP refuses a gradient that is wider than its parameter, so during a pass the fp32 one waits aside.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Collection

import torch
from torch import Tensor
from torch.optim import Optimizer

from surestep.common.dtypes import HALF
from surestep.common.torch_private import version
from surestep.kernels.batched import widened
from surestep.optim.base import parameters
from surestep.optim.gradients import multiply_gradients
from surestep.optim.sums import Sums
from surestep.parallel.shards import local


def _give(param: Tensor, gradient: Tensor | None, dtype: torch.dtype | None = None) -> None:
    """Set `.grad`, and the dtype that autograd must deliver. None allows any."""
    param.grad = None
    param.grad_dtype = dtype  # type: ignore[attr-defined]
    param.grad = gradient


def _entries(param: Tensor) -> Tensor:
    """The numbers in `.grad` on this rank, as a view that may be written."""
    assert param.grad is not None
    if not param.grad.is_sparse:
        return local(param.grad)
    param.grad = param.grad.coalesce()
    return param.grad.values()


def _multiply(params: list[Tensor], factor: float) -> None:
    if factor != 1:
        multiply_gradients(params, {}, factor)


class ScaledGradients:
    """Call `scale` before each backward pass, `unscale` after it, and `spend` at each update."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._scale: float | None = None  # what `.grad` is under, if it is not the true gradient
        self._aside: dict[Tensor, Tensor | None] = {}
        self._spent: list[tuple[Tensor, weakref.ref[Tensor], int]] = []
        self._spoilt: list[Tensor] = []

    def _halves(self) -> list[Tensor]:
        """One that has been frozen since it got a gradient still counts."""
        halves = (p for p in parameters(self._optimizer) if p.dtype in HALF)
        return [p for p in halves if p.requires_grad or p.grad is not None or p in self._aside]

    def set_aside(self, but: Collection[Tensor] = ()) -> None:
        """Make way for half gradients. A pass for another optimizer may reach these parameters too."""
        for param in self._halves() if self._scale is None else ():
            if param not in self._aside and param not in but:
                # DDP may have put a view of its bucket there, which the pass will overwrite.
                self._aside[param] = None if param.grad is None else widened(param.grad)
                _give(param, None, param.dtype)

    def put_back(self, drop: bool) -> None:
        """Undo `set_aside`, with or without what another optimizer's loss has left here."""
        for param, gradient in self._aside.items():
            if not drop and param.grad is not None:
                gradient = widened(param.grad) if gradient is None else gradient + param.grad
            _give(param, gradient)
        self._aside.clear()

    def spend(self) -> None:
        """Let the next pass drop these half gradients: a `zero_grad` after `scale` cannot reach them."""
        self._spent = [
            (p, weakref.ref(p.grad), version(p.grad)) for p in self._halves() if p.grad is not None
        ]

    def drop_spent(self) -> None:
        """Drop the gradients that the last update used, unless they have been edited since."""
        while self._spent:
            param, gradient, written = self._spent.pop()
            if param.grad is not None and param.grad is gradient() and version(param.grad) == written:
                param.grad = None

    @torch.no_grad()
    def hide_overflow(self) -> None:
        """Zero the gradients that are not finite, so that the next pass is not blamed for them."""
        for param in parameters(self._optimizer):
            if param.grad is not None and not (entries := _entries(param)).isfinite().all():
                entries.zero_()
                self._spoilt.append(param)

    @torch.no_grad()
    def show_overflow(self) -> None:
        """A script that looks at `.grad`, or averages it across ranks, must still find the overflow."""
        while self._spoilt:
            if (param := self._spoilt.pop()).grad is not None:
                _entries(param).fill_(math.nan)

    @torch.no_grad()
    def scale(self, scale: float, whole: bool) -> None:
        """Multiply `.grad` by the loss scale, so that the next backward pass can add to it.

        With `whole`, earlier half gradients stay in `.grad` too, for ranks that have yet to share them.
        """
        self.set_aside()
        _multiply(parameters(self._optimizer), scale / (self._scale or 1))
        self._scale = scale
        if whole:
            for param, gradient in self._aside.items():
                param.grad = None if gradient is None else (gradient * scale).to(param.dtype)
            self._aside.clear()

    def assume(self, scale: float) -> None:
        """In place of `scale`, after a backward pass that someone else has scaled."""
        self._scale = scale

    @torch.no_grad()
    def unscale(self) -> None:
        """Make `.grad` the true gradient again."""
        if self._scale is None:
            return
        factor, self._scale = 1 / self._scale, None
        _multiply([p for p in parameters(self._optimizer) if p.dtype not in HALF], factor)
        sums, halves = Sums(), self._halves()  # new memory, since the user may have kept the last `.grad`
        for param, gradient in self._aside.items():
            if gradient is not None:
                sums.adopt(param, gradient)
                torch.autograd.graph.increment_version(gradient)  # it cannot see a kernel's writes
        self._aside.clear()
        sums.add(halves, factor)
        for param in halves:
            _give(param, sums.held.get(id(param)))
