"""What `fp32_weights`, `export` and `use_ema` do with a core."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch import Tensor

from surestep.common.signals import uninterrupted
from surestep.training.core import Core
from surestep.training.weights import Weights, lend, on_any_rank


def read_weights(core: Core, ema: bool, frozen: bool) -> Weights:
    """Unlike `Core.rest`, this waits for no GPU, and works in a hook or on a model that was rebuilt."""
    if ema and not core.average.exists:
        raise ValueError("ema=True: this stepper keeps no average; build it with ema=0.999")
    if core.status.holds_average and not ema:
        raise RuntimeError(
            "inside use_ema() the trained weights are put aside; pass ema=True, or ask after it"
        )
    core.engine.rest()
    core.pending_masters.apply()
    averages, left_out = core.average.values() if ema else {}, () if frozen else _never_trained(core)
    return Weights(core.model, core.adapters, core.engine.ranks, averages, left_out)


def _never_trained(core: Core) -> set[Tensor]:
    """An optimizer's state, or an average, also tells of updates before a checkpoint."""
    frozen: set[Tensor] = {param for param in core.model.parameters() if not param.requires_grad}
    trained = core.index.trained().union(core.average.values())
    trained |= {param for each in core.adapters for param in each.owned() if each.has_updated(param)}
    return frozen.difference(trained, on_any_rank(core.adapters, core.engine.ranks, trained.__contains__))


@contextmanager
def use_average(core: Core) -> Iterator[None]:
    if not core.average.exists:
        raise RuntimeError("use_ema(): this stepper keeps no average; build it with ema=0.999")
    undo = ExitStack()
    try:
        if not core.status.holds_average:
            _lend_average(core, undo)
        yield
    finally:
        uninterrupted(undo.close)


def _lend_average(core: Core, undo: ExitStack) -> None:
    core.status.refuse_reentry()
    core.engine.rest()
    core.pending_masters.finish()
    undo.callback(setattr, core.status, "holds_average", False)
    core.status.holds_average = True
    lend(core.model, core.adapters, core.engine.ranks, core.average.values(), undo)
    undo.callback(core.engine.rest)  # FSDP2 would go on with the gathered average
