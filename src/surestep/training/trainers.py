"""What a stepper takes over from Accelerate or Fabric, when it is given what they have wrapped."""

from __future__ import annotations

from collections.abc import Sequence

from torch import nn

from surestep.common.fabric import fabric_scalers
from surestep.loss_scale import LossScale, rule_of
from surestep.optim.adapters import Adapter


def take_over(model: nn.Module, adapters: Sequence[Adapter], loss_scale: LossScale) -> LossScale:
    """Refuse a trainer's own accumulation. Returns the loss scale: for "auto", that of the trainer's scaler.

    The scaler itself stays idle, since neither the trainer's `backward` nor its `step` is called.
    """
    wrappers = [adapter.wrapper for adapter in adapters if adapter.wrapper]
    for wrapper in wrappers:
        wrapper.check_for_stepper()
    if isinstance(loss_scale, str) and loss_scale == "auto":
        for scaler in *(wrapper.scaler for wrapper in wrappers), *fabric_scalers(model):
            if scaler is not None and scaler.is_enabled():
                return rule_of(scaler)
    return loss_scale
