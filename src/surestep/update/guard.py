"""The guarded step: unscale, check, clip and update in one call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from surestep.common.names import optimizer_names
from surestep.common.signals import uninterrupted
from surestep.common.torch_private import eager, is_unscaled
from surestep.common.transfer import Readback
from surestep.errors import log, positive
from surestep.kernels.records import Clip, Decision
from surestep.loss_scale import Scaler
from surestep.optim.adapters import Adapter, adapt_all
from surestep.optim.base import refuse_shared
from surestep.report import Outcome, cause, settle
from surestep.update import stages
from surestep.update.peers import peers_of

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

# The last outcome of each optimizer whose device may still be working on it.
_unread: WeakKeyDictionary[Optimizer, Outcome] = WeakKeyDictionary()


def findings(
    decision: Decision, measurement: stages.Measurement, names: Callable[[], Sequence[str]]
) -> dict[str, Any]:
    """The fields of an `Outcome`. `names` are those of the gradients that were measured."""
    positions = measurement.culprits(decision)
    known = names() if positions else []
    return {
        "applied": not decision.reason,
        "grad_norm": decision.norm,
        "culprits": [known[at] for at in positions],
    }


@eager
def guarded_step(
    optimizer: Optimizer | Sequence[Optimizer],
    *,
    clip_norm: float | None = None,
    norm_type: float = 2.0,
    clip_value: float | None = None,
    loss_scale: float | Tensor = 1.0,
    pipeline: ProcessGroup | None = None,
) -> Outcome:
    """Unscale, check and clip the gradients now in `.grad`, then update; or skip, if one is not finite.

    Several optimizers, ours or foreign, share one norm and one decision. Clipping is torch's: by value
    first, then by norm. `.grad` is not cleared, and its values afterwards are unspecified.

    The ranks that hold shards of the parameters share them too, and so do those of `pipeline`, which hold
    different parameters. All of them make this call together.
    """
    adapters, clip = adapt_all(optimizer), stages.clipping(clip_norm, norm_type, clip_value)
    first = adapters[0].optimizer
    names = partial(optimizer_names, [each.optimizer.param_groups for each in adapters])
    if len(adapters) > 1 or not adapters[0].checks_repeats:
        refuse_shared([param for each in adapters for param in each.parameters()], names)
    if _unread and first in _unread:
        settle(_unread.pop(first))

    factor, peers = _unscaling(loss_scale), peers_of(adapters, pipeline)
    scalers = _unscaled_by_trainers(adapters, factor)
    gradients, measurement, decision = stages.judge(adapters, {}, factor, clip)
    if peers is not None:
        decision = peers.decide(measurement)
    uninterrupted(stages.apply, gradients, decision, measurement.decider.defers)
    for scaler in scalers:
        scaler.update()

    copy = Readback(decision)

    def read() -> dict[str, Any]:
        fields = findings(Decision(*copy.wait()), measurement, names)
        if not fields["applied"]:
            log.warning("update skipped: %s", cause("gradient", fields["culprits"]))
        return fields

    outcome = Outcome(read)
    if measurement.decider.defers:
        _unread[first] = outcome
    else:
        settle(outcome)
    return outcome


def find_overflow(
    adapters: Sequence[Adapter], scaler: Scaler, names: Callable[[], Sequence[str]]
) -> list[str] | None:
    """Check the true gradients in `.grad`, and move the loss scale. It waits for the device.

    Returns the `names` of those that are not finite, or None if there was no overflow.
    """
    _, measurement, decision = stages.judge(adapters, {}, 1.0, Clip())
    decision = decision.cpu()
    scaler.follow(decision)
    found = findings(Decision.read(decision), measurement, names)
    return None if found["applied"] else list(found["culprits"])


def _unscaled_by_trainers(adapters: Sequence[Adapter], factor: float | Tensor) -> list[GradScaler]:
    """A trainer's `backward` has scaled the loss, so its scaler unscales. Returns the scalers to update."""
    scalers: dict[int, GradScaler] = {}
    for adapter in adapters:
        if wrapper := adapter.wrapper:
            wrapper.check_for_guarded_step()
            if (scaler := wrapper.scaler) is None or not scaler.is_enabled():
                continue
            adapter.refuse_edits(f"{wrapper.trainer}'s loss scale")
            if factor != 1:
                raise ValueError(f"loss_scale: {wrapper.trainer} has a loss scale of its own; leave this out")
            if not is_unscaled(scaler, adapter.optimizer):
                scaler.unscale_(adapter.optimizer)
            scalers[id(scaler)] = scaler
    return list(scalers.values())


def _unscaling(loss_scale: float | Tensor) -> float | Tensor:
    if isinstance(loss_scale, Tensor) and loss_scale.numel() == 1:
        if loss_scale.is_cuda:
            return loss_scale.detach().double().reciprocal().reshape(())
        loss_scale = loss_scale.item()
    return 1 / positive("loss_scale", loss_scale, "use 1 for no scaling")
