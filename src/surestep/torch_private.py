"""Every private name of torch's that surestep relies on, so that a torch release breaks one file.

The `torch._foreach_*` operations are not listed: they are documented, despite the underscore.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from operator import attrgetter
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

Function = TypeVar("Function", bound=Callable[..., Any])

# Batch and instance norms, with their lazy and synchronized forms.
RunningNorm = nn.modules.batchnorm._NormBase

# The attribute under which `torch.compile` keeps the module that it wraps.
COMPILED_CHILD = "_orig_mod"

# How many times a tensor has been written in place.
version: Callable[[Tensor], int] = attrgetter("_version")


def eager(function: Function) -> Function:
    """`torch.compiler.disable`, without importing the compiler until the first call."""
    return cast(Function, torch._disable_dynamo(function))


def registries(module: nn.Module) -> tuple[Mapping[str, Any], ...]:
    """The live mappings in which a module keeps its own parameters and its children."""
    return module._parameters, module._modules


def step_is_watched(optimizer: torch.optim.Optimizer, own_step: Callable[..., Any]) -> bool:
    """Whether calling `optimizer.step` would do more than run `own_step` and `mark_stepped`."""
    step = type(optimizer).step
    patch = vars(optimizer).get("step")
    by_scheduler = hasattr(patch, "_wrapped_by_lr_sched") and getattr(patch, "__wrapped__", None) is step
    return bool(
        getattr(step, "__wrapped__", None) is not own_step  # torch wraps it once, to run the hooks
        or (patch is not None and not by_scheduler)
        or optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or _global_optimizer_pre_hooks
        or _global_optimizer_post_hooks
        or torch.autograd.profiler._is_profiler_enabled
    )


def mark_stepped(optimizer: torch.optim.Optimizer) -> None:
    """Keep a scheduler from warning that `optimizer.step()` was forgotten."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def reset_reducer(wrapper: nn.parallel.DistributedDataParallel) -> None:
    """Make DDP forget a backward pass that stopped half-way. It refuses the next forward pass otherwise."""
    wrapper.reducer._reset_state()


def own_buffers(module: nn.Module) -> Mapping[str, Tensor | None]:
    buffers = module._buffers
    return buffers if isinstance(buffers, dict) else dict(buffers.items())  # TorchScript has its own kind


Hooks = list[Callable[..., Any]]


def state_dict_hooks(optimizer: torch.optim.Optimizer) -> tuple[Hooks, Hooks]:
    """The hooks to run before and after `state_dict`."""
    before, after = optimizer._optimizer_state_dict_pre_hooks, optimizer._optimizer_state_dict_post_hooks
    return list(before.values()), list(after.values())


def load_state_dict_hooks(optimizer: torch.optim.Optimizer) -> tuple[Hooks, Hooks]:
    """The hooks to run before and after `load_state_dict`."""
    before, after = (
        optimizer._optimizer_load_state_dict_pre_hooks,
        optimizer._optimizer_load_state_dict_post_hooks,
    )
    return list(before.values()), list(after.values())
