"""Contenders that are timed only on request. Each makes the same update as ours."""

from __future__ import annotations

import math
import sys
from argparse import Namespace
from collections.abc import Callable
from contextlib import redirect_stdout
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from surestep.cli.bench.contenders import CLIP, SCALE, Contender, Rule, Step, copies, on_masters
from surestep.optim.gradients import grad_of

_SAMPLES = 2  # fairseq sums the loss over this many samples, and divides the gradients afterwards
_BETAS, _EPS, _DECAY = (0.9, 0.999), 1e-8, 1e-2  # the defaults of torch's AdamW


def _clip(params: list[Tensor]) -> Tensor:
    """Unscale and clip in one pass, by one factor. Returns the norm."""
    gradients = list(map(grad_of, params))
    norm = torch.nn.utils.get_total_norm(gradients, foreach=True)
    torch._foreach_mul_(gradients, (norm / CLIP).clamp(min=SCALE).reciprocal())
    return norm


def _clipped(params: list[Tensor], optimizer: torch.optim.Optimizer) -> Step:
    return lambda: _clip(params).isfinite() and optimizer.step()


def foreach(weights: list[Tensor], rule: Rule) -> Contender:
    """What stock torch can do on a device without fused kernels: the peer of our reference back end."""
    return on_masters(weights, lambda masters: _clipped(masters, rule.stock(masters, foreach=True)))


def compiled(weights: list[Tensor], rule: Rule) -> Contender:
    """The whole step under `torch.compile`. It cannot skip, which would break the graph."""

    def make(masters: list[Tensor]) -> Step:
        optimizer = rule.stock(masters)

        def step() -> None:
            _clip(masters)
            optimizer.step()

        return step

    torch.compiler.reset()  # or after a few cases it would reach its limit of recompilations, and run eagerly
    contender = on_masters(weights, make)
    return contender._replace(step=torch.compile(contender.step, dynamic=False))


def _cpu_adam(params: list[Tensor], **options: Any) -> Any:
    with redirect_stdout(sys.stderr):  # it reports on building its extension
        return import_module("deepspeed.ops.adam").DeepSpeedCPUAdam(params, **options)


def deepspeed(weights: list[Tensor], rule: Rule) -> Contender:
    """DeepSpeed's CPU Adam, which neither unscales nor clips by itself."""
    options = {"weight_decay": _DECAY, **rule.options}
    return on_masters(weights, lambda masters: _clipped(masters, _cpu_adam(masters, **options)))


def fairseq(weights: list[Tensor], rule: Rule) -> Contender:
    """fairseq's algorithm: copy to a flat fp32 buffer, scale, clip, its Adam, and copy back."""
    params, sizes, lr = copies(weights), list(map(Tensor.numel, weights)), rule.options["lr"]
    flat = torch.cat([weight.flatten() for weight in weights]).float()
    gradient, mean, square = (torch.zeros_like(flat) for _ in range(3))
    steps = 0

    @torch.no_grad()
    def step() -> None:
        nonlocal steps
        for part, param in zip(gradient.split(sizes), params, strict=True):
            part.copy_(grad_of(param).view(-1))
        norm = gradient.mul_(1 / _SAMPLES / SCALE).norm().item()
        if norm > CLIP:
            gradient.mul_(CLIP / (norm + 1e-6))
        steps += 1
        mean.mul_(_BETAS[0]).add_(gradient, alpha=1 - _BETAS[0])
        square.mul_(_BETAS[1]).addcmul_(gradient, gradient, value=1 - _BETAS[1])
        size = lr * math.sqrt(1 - _BETAS[1] ** steps) / (1 - _BETAS[0] ** steps)
        flat.mul_(1 - lr * _DECAY).addcdiv_(mean, square.sqrt().add_(_EPS), value=-size)
        for part, param in zip(flat.split(sizes), params, strict=True):
            param.copy_(part.view_as(param))
            param.grad = None

    return Contender(params, step)


def fp16_optimizer(weights: list[Tensor], rule: Rule) -> Contender:
    """Our `FP16Optimizer`, called as fairseq's trainer calls it."""
    from surestep.integrations.fairseq import FP16Optimizer  # not at the top: it loads fairseq, if it can

    params = copies(weights)
    args = Namespace(optimizer="adam", lr=[rule.options["lr"]], weight_decay=_DECAY, fp16_init_scale=SCALE)
    optimizer = FP16Optimizer.build_optimizer(args, params)

    def step() -> None:
        optimizer.multiply_grads(1 / _SAMPLES)
        optimizer.clip_grad_norm(CLIP)
        optimizer.step()

    return Contender(params, step)


PEERS: dict[str, Callable[[list[Tensor], Rule], Contender]] = {
    "foreach": foreach,
    "compiled": compiled,
    "deepspeed": deepspeed,
    "fairseq": fairseq,
}


def why_unavailable(peer: str, rule: Rule, device: torch.device) -> str | None:
    """Why a peer cannot be timed here. Those that need a compiler are tried on one small tensor."""
    if peer in ("deepspeed", "fairseq") and rule.name != "AdamW":
        return "is timed with adamw only"
    if rule.in_timm and not find_spec("timm"):
        return f"needs timm for its {rule.name}"
    if peer == "deepspeed" and device.type != "cpu":
        return "is timed on the CPU only"
    if peer in ("deepspeed", "compiled"):
        try:
            (param,), step, _ = PEERS[peer]([torch.ones(8, device=device)], rule)
            param.grad = torch.ones_like(param)
            step()
        except Exception as error:  # a failed build raises whatever the tool chain does
            return f"cannot run here: {type(error).__name__}: {error}"
    return None
