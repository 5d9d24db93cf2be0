"""Ways to unscale, check, clip and update. Each has its own copy of the parameters."""

from __future__ import annotations

from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor

import surestep
from surestep.optim.gradients import grad_of

SCALE, CLIP = 1024.0, 1.0

Step = Callable[[], object]


class Rule(NamedTuple):
    name: str
    options: dict[str, Any]
    moved: int  # bytes that the update of one element has to read and write, in fp32 or with a master
    fused: bool = True  # whether torch has a fused version, which `tuned` needs
    in_timm: tuple[str, dict[str, Any]] | None = (
        None  # where torch lacks it: timm's class, and its own options
    )

    def stock(self, params: list[Tensor], **options: Any) -> Any:
        """torch's optimizer for this rule, or else timm's."""
        name, own = self.in_timm or (self.name, {})
        home = import_module("timm.optim") if self.in_timm else torch.optim
        return getattr(home, name)(params, **self.options, **own, **options)


RULES = {
    "adamw": Rule("AdamW", {"lr": 1e-3}, 32),
    "sgd": Rule("SGD", {"lr": 1e-3, "momentum": 0.9, "weight_decay": 1e-4}, 24),
    "lion": Rule("Lion", {"lr": 1e-4, "weight_decay": 0.1}, 24, False, ("Lion", {})),
    "rmsprop": Rule("RMSprop", {"lr": 1e-3}, 24, False),
    "lamb": Rule("LAMB", {"lr": 1e-3}, 48, False, ("Lamb", {"max_grad_norm": None})),
}


class Contender(NamedTuple):
    """`step` is what is timed. Before each, `params` are given fresh gradients."""

    params: list[Tensor]
    step: Step
    prepare: Step = lambda: None  # runs before each `step` too, and is not timed


def copies(weights: list[Tensor], dtype: torch.dtype | None = None) -> list[Tensor]:
    return [torch.nn.Parameter(weight.to(dtype or weight.dtype, copy=True)) for weight in weights]


def ours(weights: list[Tensor], rule: Rule, groups: bool = False) -> Contender:
    params = copies(weights)
    optimizer = getattr(surestep, rule.name)(
        [{"params": [p]} for p in params] if groups else params, **rule.options
    )
    return Contender(params, lambda: surestep.guarded_step(optimizer, clip_norm=CLIP, loss_scale=SCALE))


def floor(weights: list[Tensor], rule: Rule) -> Contender:
    """The memory floor: one in-place pass that reads and writes as many bytes as the update."""
    memory = torch.ones(sum(map(Tensor.numel, weights)) * rule.moved // 8, device=weights[0].device)
    return Contender([], memory.neg_)


def usual(weights: list[Tensor], rule: Rule) -> Contender:
    """The recipe of torch's documentation. Its weights are always fp32."""
    params, device = copies(weights, torch.float32), weights[0].device
    optimizer = rule.stock(params)
    scaler = torch.amp.GradScaler(device.type, init_scale=SCALE, growth_interval=10**9)
    scaler.scale(torch.zeros((), device=device))  # it makes its tensors on first use

    def step() -> None:
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(params, CLIP)
        scaler.step(optimizer)
        scaler.update()

    return Contender(params, step)


def on_masters(weights: list[Tensor], make: Callable[[list[Tensor]], Step]) -> Contender:
    """Run a step written for fp32 parameters. Half weights add foreach copies to and from masters."""
    masters = copies(weights, torch.float32)
    update = make(masters)
    if weights[0].dtype == torch.float32:
        return Contender(masters, update)
    params, wide = copies(weights), list(map(torch.empty_like, masters))
    for master, gradient in zip(masters, wide, strict=True):
        master.grad = gradient

    @torch.no_grad()
    def step() -> None:
        torch._foreach_copy_(wide, list(map(grad_of, params)))
        update()
        torch._foreach_copy_(params, masters)

    return Contender(params, step)


def tuned(weights: list[Tensor], rule: Rule) -> Contender:
    """The best that stock torch can do: one norm, then the fused optimizer with the clip in its scale."""

    def make(masters: list[Tensor]) -> Step:
        optimizer = rule.stock(masters, fused=True)

        def step() -> None:
            norm = torch.nn.utils.get_total_norm(list(map(grad_of, masters)))
            optimizer.grad_scale = (norm / CLIP).clamp(min=SCALE)
            optimizer.found_inf = (~norm.isfinite()).float()
            optimizer.step()

        return step

    return on_masters(weights, make)


CONTENDERS: dict[str, Callable[[list[Tensor], Rule], Contender]] = {
    "surestep": ours,
    "floor": floor,
    "tuned": tuned,
    "usual": usual,
}
