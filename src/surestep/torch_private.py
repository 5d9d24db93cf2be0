"""Every private name of torch's that surestep relies on, so that a torch release breaks one file.

The `torch._foreach_*` operations are not listed: they are documented, despite the underscore.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from operator import attrgetter
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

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


def mark_stepped(optimizer: torch.optim.Optimizer) -> None:
    """Keep a scheduler from warning that `optimizer.step()` was forgotten, when it was skipped."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def own_buffers(module: nn.Module) -> Mapping[str, Tensor | None]:
    return module._buffers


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
