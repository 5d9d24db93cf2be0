"""Modules, and their parameters and buffers."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from operator import attrgetter
from typing import Any

from torch import Tensor, nn

# Batch and instance norms, with their lazy and synchronized forms.
RunningNorm = nn.modules.batchnorm._NormBase

# The attribute under which `torch.compile` keeps the module that it wraps.
COMPILED_CHILD = "_orig_mod"

# The method with which `DataParallel` makes a shallow copy of a module for each device.
REPLICATE = "_replicate_for_data_parallel"

# The names of a module's buffers that its state dict leaves out.
unsaved_buffers: Callable[[nn.Module], set[str]] = attrgetter("_non_persistent_buffers_set")


def registries(module: nn.Module) -> tuple[Mapping[str, Any], ...]:
    """The live mappings in which a module keeps its own parameters and its children."""
    return module._parameters, module._modules


def own_buffers(module: nn.Module) -> Mapping[str, Tensor | None]:
    buffers = module._buffers
    return buffers if isinstance(buffers, dict) else dict(buffers.items())  # TorchScript has its own kind


def has_forward_hooks(module: nn.Module) -> bool:
    """Whether it has one, or a module inside it does."""
    return bool(module._forward_hooks) or any(
        child is not None and has_forward_hooks(child) for child in module._modules.values()
    )
