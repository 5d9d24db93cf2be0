"""Walking an autograd graph."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import Tensor


def leaves_of(loss: Tensor) -> Iterator[Tensor]:
    """The tensors whose `.grad` a backward pass adds to. Those inside a reentrant checkpoint do not show."""
    waiting, seen = [loss.grad_fn], {None}
    if loss.is_leaf and loss.requires_grad:
        yield loss
    while waiting:
        node: Any = waiting.pop()
        if node not in seen:
            seen.add(node)
            waiting.extend(following for following, _ in node.next_functions)
            if isinstance(leaf := getattr(node, "variable", None), Tensor):
                yield leaf
