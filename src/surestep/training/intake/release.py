"""`release=`: no gradient is kept. What it needs, and how a micro-batch waits for its update."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NoReturn

from torch import Tensor

from surestep.errors import listing
from surestep.optim.overlap import overlapping
from surestep.training.intake.arrivals import Arrivals
from surestep.training.intake.base import Intake
from surestep.training.intake.passes import OnePass, TwoPasses

if TYPE_CHECKING:
    from surestep.training.core import Core


class Release(Intake):
    releases = True

    def __init__(self, mode: str) -> None:
        self.mode, self.arrivals = mode, Arrivals()
        self.passes_agree = False  # a second pass has been seen to give the gradients of the first

    def check(self, core: Core) -> None:
        if core.engine.ranks.size > 1 or core.engine.shards or core.engine.wrappers:
            self._refuse(
                "the ranks must average a gradient first", "use it on an unwrapped model, or use sums"
            )
        for adapter in core.adapters:
            if obstacle := adapter.obstacle_to_parts():
                self._refuse(obstacle, "use one of surestep's optimizers, with no hook or patch on its step")
        if core.accumulate > 1:
            self._refuse(
                f"accumulate={core.accumulate} has to keep gradients", "use sums='bf16' in its place"
            )
        if core.hooks:
            self._refuse("a gradient hook needs all the gradients at once", "remove the hook")
        if shared := [core.index.names[at] for at in sorted(overlapping(core.index.optimized))]:
            self._refuse(f"{listing(shared)} share memory", "tie weights by using one parameter twice")
        if self.mode == "exact":
            return
        for name, used in (
            ("clip_norm", core.clip.norm < math.inf),
            ("a dynamic loss scale", core.scaler.rule is not None),
            ("spikes", core.spikes.exists),
        ):
            if used:
                self._refuse(f"{name} needs every gradient before the first update", "use release='exact'")

    def _refuse(self, why: str, advice: str) -> NoReturn:
        raise ValueError(f"release={self.mode!r}: it updates during backward, but {why}; {advice}")

    def admit(self, core: Core, options: dict[str, Any]) -> None:
        self.check(core)
        if options.get("create_graph"):
            self._refuse("create_graph=True keeps the gradients' graph", "use stepper.grad for a penalty")
        if core.window.micro_batches:
            self._refuse("the checkpoint has an open window", "flush() or discard() it first")

    def add(self, core: Core, loss: Tensor, weight: float | Tensor, options: dict[str, Any]) -> None:
        """Count the micro-batch, by a pass over a stand-in for its loss. The real passes are the update."""
        stand_in = loss.detach().requires_grad_()
        core.window.add(stand_in, weight, core.scaler.scale, {})
        if (seed := stand_in.grad) is None:  # its weight is 0
            return
        if not isinstance(inputs := options.get("inputs"), Tensor | Mapping | None):
            options = {**options, "inputs": list(inputs)}  # it may be an iterator, and is needed twice
        passes = TwoPasses if self.mode == "exact" else OnePass
        core.window.updater = passes(self, core, loss, seed, options)
