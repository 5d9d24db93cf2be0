"""What a weight average adds to a stepper's update: ours, and timm's."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec

import torch
from torch import Tensor, nn

import surestep
from surestep.cli.bench.contenders import CLIP, SCALE, Contender, Rule, copies

_DECAY = 0.999


def _flushing(model: nn.ParameterList, rule: Rule, ema: float | None) -> Contender:
    optimizer = getattr(surestep, rule.name)(model.parameters(), **rule.options)
    stepper = surestep.Stepper(model, optimizer, clip_norm=CLIP, loss_scale=SCALE, ema=ema)
    gradients: list[Tensor | None] = []  # kept, so that the time to free them does not dilute the ratios

    def backward() -> None:
        gradients.clear()
        stepper.backward(torch.stack([param.square().sum(dtype=torch.float32) for param in model]).sum())
        gradients.extend(param.grad for param in model)

    return Contender([], stepper.flush, backward)


def ours(weights: list[Tensor], rule: Rule, ema: float | None = None) -> Contender:
    return _flushing(nn.ParameterList(copies(weights)), rule, ema)


def timm(weights: list[Tensor], rule: Rule) -> Contender:
    model = nn.ParameterList(copies(weights))
    plain, average = _flushing(model, rule, None), import_module("timm.utils").ModelEmaV3(model, _DECAY)
    return plain._replace(step=lambda: (plain.step(), average.update(model)))


def averagers() -> dict[str, Callable[[list[Tensor], Rule], Contender]]:
    return {
        "surestep": ours,
        "ema": partial(ours, ema=_DECAY),
        **({"timm": timm} if find_spec("timm") else {}),
    }
