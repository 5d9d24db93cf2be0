"""Casting a model that the runner has already wrapped, and that it evaluates without the optim wrapper."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from surestep import cast
from surestep.host_api import HALF, precision_named, unwrapped_for_cast


def cast_wrapped(
    model: nn.Module, optimizer: Optimizer, precision: str | None, keep_fp32: Sequence[str]
) -> Optimizer:
    """`surestep.cast`, also inside DDP, which is then made to lay out its buckets again."""
    chosen = precision_named(precision)
    if chosen.trainable not in HALF:
        return optimizer  # the stepper's own cast will do
    with unwrapped_for_cast(model) as bare:
        if isinstance(bare, DistributedDataParallel):
            raise ValueError(
                f"precision={precision!r}: the cast would lose the comm hook of DistributedDataParallel; "
                "register it in a hook's before_train, which comes after the cast"
            )
        optimizer = cast(bare, optimizer, precision, keep_fp32)
    if chosen.autocast:
        hooks = _EvaluationAutocast(chosen.autocast)
        bare.register_forward_pre_hook(hooks.enter, prepend=True)
        bare.register_forward_hook(hooks.leave, always_call=True)
    return optimizer


class _EvaluationAutocast:
    """Half weights meet fp32 inputs only under autocast, and `val_step` is given no `optim_context`."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._open: list[torch.autocast] = []

    def enter(self, module: nn.Module, *_: object) -> None:
        if module.training:
            return
        halves = (param for param in module.parameters() if param.dtype == self._dtype)
        if (param := next(halves, None)) is not None:  # none, once the user has widened the model again
            self._open.append(torch.autocast(param.device.type, self._dtype))
            self._open[-1].__enter__()

    def leave(self, *_: object) -> None:
        if self._open:
            self._open.pop().__exit__(None, None, None)
