"""Autograd, the dispatcher and the compiler."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

Function = TypeVar("Function", bound=Callable[..., Any])


def eager(function: Function) -> Function:
    """`torch.compiler.disable`, without importing the compiler until the first call."""
    return cast(Function, torch._disable_dynamo(function))


def compiles_cuda_graphs() -> bool:
    """Whether `torch.compile` may have recorded one, as it does in the mode `reduce-overhead`."""
    return "torch._inductor.cudagraph_trees" in sys.modules


# Sees every operation after autograd and autocast have, in the backward pass too.
OperationMode = TorchDispatchMode


def written_arguments(operation: Any) -> list[tuple[int, str]]:
    """The places and names of those that it writes to. Batch norms do not declare their statistics."""
    return [
        (at, each.name)
        for at, each in enumerate(operation._schema.arguments)
        if (each.alias_info and each.alias_info.is_write) or each.name in ("running_mean", "running_var")
    ]


def running_node() -> Any:
    """The node of the graph that autograd is running, or None outside a backward pass."""
    return torch._C._current_autograd_node()


def node_number(node: Any = None) -> int:
    """A thread numbers the nodes that it makes. Without `node`, the number of the latest."""
    return int(torch.autograd._get_sequence_nr() - 1 if node is None else node._sequence_nr())


def tensor_hooks(tensor: Tensor) -> list[Callable[..., Any]]:
    """What was given to its `register_hook`."""
    return list((tensor._backward_hooks or {}).values())


def after_backward(callback: Callable[[], None]) -> None:
    """Inside a hook: call this when the running backward pass has delivered all its gradients."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)
