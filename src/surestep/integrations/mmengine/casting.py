"""Casting a model that the runner has already wrapped, and that it evaluates without the optim wrapper."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from mmengine.structures import BaseDataElement
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from surestep import cast
from surestep.host_api import HALF, map_leaves, precision_named, unwrapped_for_cast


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
    _WidePredictions().register(bare, heads=chosen.autocast is not None)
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


class _WidePredictions:
    """Gives `mode="predict"` its results in fp32, since metrics read them with NumPy, which has no bf16.

    Under autocast the outputs of heads are widened too. A head decodes in the dtype of its outputs, and in
    bf16 a box at pixel 600 would move by up to two.
    """

    def __init__(self) -> None:
        self._predicting = False

    def register(self, model: nn.Module, heads: bool) -> None:
        model.register_forward_pre_hook(self.enter, with_kwargs=True)
        model.register_forward_hook(self.leave, always_call=True)
        for module in model.modules() if heads else ():
            if module is not model and hasattr(module, "predict_by_feat"):
                module.register_forward_hook(self.widen)

    def enter(self, _: nn.Module, __: object, kwargs: dict[str, Any]) -> None:
        self._predicting = kwargs.get("mode") == "predict"

    def widen(self, _: nn.Module, __: object, output: Any) -> Any:
        return map_leaves(output, _widened) if self._predicting else None

    def leave(self, module: nn.Module, inputs: object, output: Any) -> Any:
        output = self.widen(module, inputs, output)
        self._predicting = False
        return output


def _widened(value: Any) -> Any:
    if isinstance(value, BaseDataElement):
        for key, old in list(value.items()):
            if (new := map_leaves(old, _widened)) is not old:
                setattr(value, key, new)
    return value.float() if isinstance(value, torch.Tensor) and value.dtype in HALF else value
