"""Find the layer: rerun a batch, trace what is not finite to its origin, and try what would cure it."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from itertools import chain

from torch import Tensor

from surestep.common.dtypes import HALF
from surestep.insight.finding import Evidence, Finding, finding_from
from surestep.insight.tracing.failure_sync import FailureSync
from surestep.insight.tracing.rerun import Result, rerun
from surestep.insight.tracing.tensors import bad_in, tensors_in
from surestep.loss_scale import DynamicLossScale
from surestep.replay.rewind import Kept
from surestep.replay.uneven_batches import Turn
from surestep.training.core import Core
from surestep.training.micro_batch import Batch, LossFunction, loss_and_weight


def diagnose(core: Core, loss_fn: LossFunction[Batch], batch: Batch) -> Finding:
    sync = FailureSync(core.engine.ranks, joined=core.engine.shards)
    return _examine(core, loss_fn, Kept(batch, deep=False), sync)


def explain(core: Core, loss_fn: LossFunction[Batch], held: Sequence[tuple[Kept[Batch], Turn]]) -> str:
    """The first finding among the micro-batches of a skipped window, as text for an error's message.

    Every rank calls it, with equally many, and gets the same text.
    """
    sync = FailureSync(core.engine.ranks, joined=True)

    def weightless(batch: Batch) -> tuple[Tensor, float]:
        return loss_and_weight(loss_fn(batch))[0], 0.0

    try:
        for number, (kept, turn) in enumerate(held, 1):
            if finding := _examine(core, weightless if turn.filler else loss_fn, kept, sync):
                which = f"micro-batch {number} of {len(held)}" if len(held) > 1 else "its batch"
                return f"The last window was rerun, and {which} shows why.\n{finding}"
    except Exception as error:
        failure = f"{type(error).__name__}: {error}"
        return f"The last window could not be rerun to find the cause ({_first(sync, failure)})."
    return (
        "No rerun of the last window showed a fault. It may lie in the sum over micro-batches or ranks, in a "
        "gradient hook or in compiled code, or the loss scale may have fallen far enough by now."
    )


def _first(sync: FailureSync, text: str) -> str:
    try:
        return sync.ranks.value_of(0, text)
    except Exception:  # it is the group that has failed
        return text


def _examine(core: Core, loss_fn: LossFunction[Batch], kept: Kept[Batch], sync: FailureSync) -> Finding:
    """Every choice rests on what all the ranks in `sync` found, so they make the same passes."""
    core.rest()

    def attempt(scale: float, fp32: bool = False) -> Result:
        own = rerun(core, loss_fn, kept, sync, scale, fp32)
        results = sync.ranks.values(own)
        if len(results) == 1:
            return own
        # What is unknown to one rank may have come from another.
        faults = [(each.origin.cause == "unknown", at) for at, each in enumerate(results) if each.origin]
        _, rank = min(faults, default=(False, 0))
        return results[rank]._replace(rank=rank)

    scale, safe_scale = float(core.scaler.scale), None
    result = attempt(scale)
    floor = (core.scaler.rule or DynamicLossScale()).min_scale
    if result.origin and result.origin.depends_on_scale() and (most := int(math.log2(scale / floor))) > 0:
        lowest = attempt(scale / 2**most)
        if lowest.origin:  # the overflow only hid a fault that no scale cures
            result = lowest
        else:
            halvings = bisect_left(range(most), True, lo=1, key=lambda n: not attempt(scale / 2**n).origin)
            safe_scale = scale / 2**halvings
    in_fp32 = _in_fp32(attempt) if result.origin else None

    inputs = sync.ranks.values([path for path, tensor in tensors_in(kept.batch()) if bad_in(tensor)])
    shards = sync.ranks.values([name for param, name in core.index.name_of.items() if bad_in(param)])
    weights = list(dict.fromkeys(chain(*shards)))
    return finding_from(Evidence(result, inputs[result.rank or 0], weights, scale, in_fp32, safe_scale))


def _in_fp32(attempt: Callable[..., Result]) -> bool | None:
    try:
        origin = attempt(1.0, fp32=True).origin
    except Exception:  # too little memory, or a kernel that takes nothing but half
        return None
    if origin and origin.cause == "overflow" and origin.dtype in HALF:  # something could not be widened
        return None
    return origin is not None
