"""Leaving out a micro-batch of sample weight 0, which still has to take part in the ranks' collectives.

Its gradients are zeroed before they meet any others, since 0 times NaN would reach every rank. A weight that
only the device knows may be 0 at any time, so the engines mask whole buckets where they can.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor

from surestep.parallel.shards import as_shard_of, local


def zero_if(dropped: Tensor, gradients: Tensor) -> None:
    gradients.masked_fill_(dropped.to(gradients.device), 0)


@contextmanager
def masking_each(leaves: Iterable[Tensor], dropped: Tensor) -> Iterator[None]:
    """The slow way, which always works: a hook and a copy for each gradient."""
    with ExitStack() as hooks:
        for leaf in leaves:
            if leaf.requires_grad:
                hooks.enter_context(leaf.register_hook(partial(_masked, dropped)))  # type: ignore[no-untyped-call]
        yield


def _masked(dropped: Tensor, gradient: Tensor | None) -> Tensor | None:
    if gradient is None:
        return None
    if gradient.is_sparse:
        return torch.zeros_like(gradient) if dropped else gradient
    masked = local(gradient).masked_fill(dropped.to(gradient.device), 0)
    return as_shard_of(gradient, masked)
