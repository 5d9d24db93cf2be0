"""Lightning Fabric's wrapper around a model, known without importing Fabric."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any

from torch import nn

from surestep.common.contexts import Context

FABRIC_MODULES = "lightning.fabric.wrappers", "lightning_fabric.wrappers"

# A wrapper has the user's model as one child, and again inside another, with DDP or the compiler around it.
ORIGINAL_CHILD, FORWARD_CHILD = "_original_module", "_forward_module"


def is_fabric_module(module: nn.Module) -> bool:
    return "_fabric_module_initialized" in vars(module)


def fabric_scalers(model: nn.Module) -> list[Any]:
    """The `GradScaler`, or None, of the precision that each wrapper in the model runs under."""
    wrappers = filter(is_fabric_module, model.modules())
    return [getattr(vars(wrapper)["_strategy"].precision, "scaler", None) for wrapper in wrappers]


def backward_allowed() -> list[Context]:
    """Contexts that do as `fabric.backward` does. In mixed precision any other backward raises."""
    return list(map(_in_backward, filter(None, map(sys.modules.get, FABRIC_MODULES))))


@contextmanager
def _in_backward(module: ModuleType) -> Iterator[None]:
    flags = vars(module)
    before, flags["_in_fabric_backward"] = flags.get("_in_fabric_backward", False), True
    try:
        yield
    finally:
        flags["_in_fabric_backward"] = before


@contextmanager
def without_inner_wrappers(model: nn.Module) -> Iterator[None]:
    """For `load_state_dict`: inside another module, a wrapper does not load the keys that it saves."""
    with ExitStack() as stack:
        for parent in list(model.modules()):
            for name, child in list(parent.named_children()):
                if is_fabric_module(child):
                    stack.callback(parent.add_module, name, child)
                    parent.add_module(name, getattr(child, ORIGINAL_CHILD))
        yield
