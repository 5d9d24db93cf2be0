"""`sums=`: each half gradient goes into the window's sum as soon as backward has made it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch import Tensor

from surestep.common.dtypes import HALF
from surestep.errors import log
from surestep.optim.sums import NarrowSums
from surestep.training.intake.arrivals import Arrivals, Bucket
from surestep.training.intake.base import Intake

if TYPE_CHECKING:
    from surestep.training.core import Core

_TURNS_PER_UPDATE = 65537  # of the rounding noise: more than any window has backward passes


class Summing(Intake):
    def __init__(self, mode: str) -> None:
        self.mode, self._arrivals = mode, Arrivals()
        self._reserved = 0  # the number of parameters whose sums have been allocated

    def check(self, core: Core) -> None:
        for adapter in core.adapters:
            adapter.refuse_edits("sums")
            if adapter.second_order:
                raise ValueError(
                    f"sums={self.mode!r}: {adapter.kind} differentiates the gradients, which needs them in "
                    ".grad; leave sums out"
                )

    def attach(self, core: Core) -> None:
        if self.mode == "bf16":
            core.window.sums = NarrowSums()
        if not any(param.dtype in HALF and param.requires_grad for param in core.index.everything):
            log.warning(
                "sums=%r saves nothing here: it is for half parameters, and autograd adds up fp32 ones in "
                'place; use a precision such as "bf16-true"',
                self.mode,
            )

    def add(self, core: Core, loss: Tensor, weight: float | Tensor, options: dict[str, Any]) -> None:
        window, sums = core.window, core.window.sums
        params = core.engine.may_take([param for param in window.halves if param.requires_grad])
        self._set_noise(core)
        if first := len(params) > self._reserved:
            sums.reserve(params)

        def take(bucket: Bucket, gradients: list[Tensor]) -> None:
            # A factor of 0 leaves out a micro-batch of weight 0, even if its gradient is NaN.
            factor = window.divisor / window.sums_divisor * (weight != 0)
            factor = factor.double() if isinstance(factor, Tensor) else factor
            sums.add_pairs(zip(bucket.params, gradients, strict=True), factor, bucket.recent)

        with self._arrivals.taking(params, take):
            window.add(loss, weight, core.scaler.scale, options)
        if first and window.passes:
            self._reserved = len(params)
            sums.trim()  # of unused parameters, and of those with sparse gradients

    def before_close(self, core: Core) -> None:
        self._set_noise(core)

    def _set_noise(self, core: Core) -> None:
        """Seed the rounding from what a checkpoint holds, so that a resume or a replay rounds alike."""
        if isinstance(sums := core.window.sums, NarrowSums):
            core.progress.settle()  # a GPU has the forward pass queued by now, and so does not idle
            sums.turn = core.progress.updates * _TURNS_PER_UPDATE + core.window.passes
            sums.places = {id(param): place for place, param in enumerate(core.window.params)}
