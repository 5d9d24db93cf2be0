"""Find the layer: rerun a batch, trace what is not finite to its origin, and try what would cure it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from surestep import rng
from surestep.engines.fsdp import Sharded
from surestep.insight.finding import Evidence, Finding, finding_from
from surestep.insight.tracing.pact import Pact
from surestep.insight.tracing.rerun import Result, rerun
from surestep.insight.tracing.sandbox import same_random_state
from surestep.insight.tracing.tensors import bad_in, tensors_in
from surestep.kernels.records import HALF
from surestep.loss_scale import DynamicLossScale

if TYPE_CHECKING:
    from surestep.loop import Batch, LossFunction
    from surestep.stepper import Stepper

__all__ = ["diagnose", "explain"]


def diagnose(stepper: Stepper, loss_fn: LossFunction[Batch], batch: Batch) -> Finding:
    """Rerun one micro-batch, and say where and why its loss or a gradient stops being finite.

    `loss_fn(batch)` returns a loss or `(loss, weight)`, as for `Stepper.run`. Nothing is changed. Under DDP
    a rank may call it alone. Under FSDP2, or if the pass has collectives of its own, all ranks must call it,
    and they get the same finding.
    """
    if not hasattr(stepper, "_roster"):
        raise ValueError(f"stepper: got a {type(stepper).__name__}; give the Stepper that trains the model")
    if not callable(loss_fn):
        raise ValueError(f"loss_fn: got a {type(loss_fn).__name__}; give a function from a batch to its loss")
    pact = Pact(stepper._engine.ranks, joined=isinstance(stepper._engine, Sharded))
    with same_random_state():
        return _examine(stepper, loss_fn, batch, pact)


def explain(stepper: Stepper, loss_fn: LossFunction[Batch], batches: Sequence[Batch]) -> str:
    """The first finding among the micro-batches of a skipped window, as text for an error's message.

    Every rank calls it, with equally many, and gets the same text. The random state goes from one
    micro-batch to the next, as it did in the window, and is put back in the end.
    """
    pact = Pact(stepper._engine.ranks, joined=True)
    try:
        with same_random_state():
            for number, batch in enumerate(batches, 1):
                if finding := _examine(stepper, loss_fn, batch, pact):
                    which = f"micro-batch {number} of {len(batches)}" if len(batches) > 1 else "its batch"
                    return f"The last window was rerun, and {which} shows why.\n{finding}"
    except Exception as error:
        failure = f"{type(error).__name__}: {error}"
        return f"The last window could not be rerun to find the cause ({_first(pact, failure)})."
    return (
        "No rerun of the last window showed a fault. It may lie in the sum over micro-batches or ranks, in a "
        "gradient hook or in compiled code, or the loss scale may have fallen far enough by now."
    )


def _first(pact: Pact, text: str) -> str:
    try:
        return pact.ranks.value_of(0, text)
    except Exception:  # it is the group that has failed
        return text


def _examine(stepper: Stepper, loss_fn: LossFunction[Batch], batch: Batch, pact: Pact) -> Finding:
    """If there is no fault, it leaves the random state as one pass does."""
    stepper._refuse_reentry()
    stepper._engine.rest()
    stepper._refinement.apply()
    if not stepper._window.micro_batches:
        stepper._resurvey()
    start, scale = rng.state(), stepper.loss_scale

    def attempt(scale: float, fp32: bool = False) -> list[Result]:
        rng.load(start)
        own = rerun(stepper, loss_fn, batch, pact, scale, fp32)
        return pact.ranks.values(own)

    results = attempt(scale)
    faults = {rank: each.origin.precedence() for rank, each in enumerate(results) if each.origin}
    rank = min(faults, key=lambda rank: faults[rank][0], default=pact.ranks.rank if len(results) == 1 else 0)
    own: Any = (
        [path for path, tensor in tensors_in(batch) if bad_in(tensor)],
        [name for param, name in stepper._roster.name_of.items() if bad_in(param)],
    )
    everyones = pact.ranks.values(own)
    weights = list(dict.fromkeys(name for _, names in everyones for name in names))
    evidence = Evidence(results[rank], everyones[rank][0], weights, scale)
    if len(results) > 1:
        evidence = evidence._replace(rank=rank)
    if (origin := results[rank].origin) is not None:
        evidence = evidence._replace(in_fp32=_in_fp32(attempt))
        if origin.cause == "overflow" and origin.site.phase == "backward":
            floor = (stepper._scaler.rule or DynamicLossScale()).min_scale
            evidence = evidence._replace(safe_scale=_safe_scale(attempt, scale, floor))
    return finding_from(evidence)


def _in_fp32(attempt: Callable[..., list[Result]]) -> bool | None:
    try:
        origins = [each.origin for each in attempt(1.0, fp32=True) if each.origin]
    except Exception:  # too little memory, or a kernel that takes nothing but half
        return None
    only_half = all(origin.cause == "overflow" and origin.dtype in HALF for origin in origins)
    return None if origins and only_half else bool(origins)


def _safe_scale(attempt: Callable[..., list[Result]], scale: float, floor: float) -> float | None:
    """The first of the scale's halves at which all is finite, by bisection."""
    most = math.floor(math.log2(scale / floor))
    failing, safe = 0, most + 1
    while safe - failing > 1:
        halvings = (failing + safe) // 2
        if any(each.origin for each in attempt(scale / 2**halvings)):
            failing = halvings
        else:
            safe = halvings
    return scale / 2**safe if safe <= most else None
