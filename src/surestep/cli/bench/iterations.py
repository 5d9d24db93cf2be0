"""Whole training iterations through `Stepper`, against the same loop in stock torch."""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import surestep
from surestep.cli.bench.contenders import CLIP, Contender, Rule
from surestep.cli.bench.timing import time_interleaved

LEGEND = {
    "torch": "the same iteration with clip_grad_norm_, torch's fused optimizer and zero_grad",
    "usual": "with torch's default optimizer, which is not fused",
    "guarded": "with guarded_step and zero_grad",
    "passes": "the forward and backward passes alone",
}


class Task(NamedTuple):
    model: nn.Module
    inputs: Tensor
    labels: Tensor


class _Block(nn.Module):
    """A Llama layer, without the rotation of queries and keys."""

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.RMSNorm(width) for _ in range(2))
        self.q, self.k, self.v, self.out = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.gate, self.up = (nn.Linear(width, hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        normed = self.norms[0](x)
        q, k, v = (each(normed).view(1, len(x), 4, -1).transpose(1, 2) for each in (self.q, self.k, self.v))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).reshape_as(x))
        normed = self.norms[1](x)
        return torch.add(x, self.down(F.silu(self.gate(normed)) * self.up(normed)))


def _mlp() -> Task:
    model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 8))
    return Task(model, torch.randn(64, 64), torch.randint(8, (64,)))


def _tiny_llama(width: int = 96, words: int = 128) -> Task:
    blocks = (_Block(width, 256) for _ in range(8))
    model = nn.Sequential(
        nn.Embedding(words, width), *blocks, nn.RMSNorm(width), nn.Linear(width, words, bias=False)
    )
    return Task(model, torch.randint(words, (64,)), torch.randint(words, (64,)))


def _resnet18() -> Task:
    model = import_module("torchvision.models").resnet18()
    return Task(model, torch.randn(16, 3, 64, 64), torch.randint(1000, (16,)))


def tasks() -> dict[str, Callable[[], Task]]:
    return {"mlp": _mlp, "tiny-llama": _tiny_llama} | (
        {"resnet18": _resnet18} if find_spec("torchvision") else {}
    )


def _with_stepper(task: Task, rule: Rule) -> Contender:
    model, inputs, labels = task
    optimizer = getattr(surestep, rule.name)(model.parameters(), **rule.options)
    stepper = surestep.Stepper(model, optimizer, clip_norm=CLIP)

    def iterate() -> None:
        with stepper.forward():
            loss = F.cross_entropy(model(inputs), labels)
        stepper.step(loss, len(labels))

    return Contender([], iterate)


def _by_hand(task: Task, update: Callable[[], object], zero_grad: Callable[[], object]) -> Contender:
    model, inputs, labels = task

    def iterate() -> None:
        torch.autograd.backward(F.cross_entropy(model(inputs), labels))
        update()
        zero_grad()

    return Contender([], iterate)


def _with_torch(task: Task, rule: Rule, **options: Any) -> Contender:
    params: list[Tensor] = list(task.model.parameters())
    optimizer = rule.stock(params, **options)
    return _by_hand(
        task, lambda: (nn.utils.clip_grad_norm_(params, CLIP), optimizer.step()), optimizer.zero_grad
    )


def _guarded(task: Task, rule: Rule) -> Contender:
    optimizer = getattr(surestep, rule.name)(task.model.parameters(), **rule.options)
    return _by_hand(task, lambda: surestep.guarded_step(optimizer, clip_norm=CLIP), optimizer.zero_grad)


def _passes(task: Task, _: Rule) -> Contender:
    return _by_hand(task, lambda: None, lambda: None)._replace(prepare=task.model.zero_grad)


LOOPS: dict[str, Callable[[Task, Rule], Contender]] = {
    "surestep": _with_stepper,
    "torch": partial(_with_torch, fused=True),
    "usual": _with_torch,
    "guarded": _guarded,
    "passes": _passes,
}


def time_iterations(name: str, rule: Rule, device: torch.device, rounds: int) -> dict[str, Any]:
    """In fp32. At a rate of 0 every loop works on the same numbers, and none drifts into denormal ones."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        task = Task._make(part.to(device) for part in tasks()[name]())
    still = rule._replace(options=rule.options | {"lr": 0.0})
    contenders = {key: loop(copy.deepcopy(task), still) for key, loop in LOOPS.items()}
    return {
        "optimizer": rule.name.lower(),
        "model": name,
        "dtype": "fp32",
        "tensors": len(list(task.model.parameters())),
        "parameters": sum(map(Tensor.numel, task.model.parameters())),
        "ms": time_interleaved(contenders, [task.inputs], rounds),
    }
