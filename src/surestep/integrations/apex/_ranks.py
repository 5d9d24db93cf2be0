"""What a backward pass under `amp.scale_loss` has to know about the DDP wrappers around its parameters."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any, cast
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from surestep.common.torch_private import eager, enclosing_ddp
from surestep.optim.base import parameters


class _Passes:
    """A hook that sees whether gradients arrive in the one backward pass that a forward pass prepares."""

    expected = arrived = served = False

    def __call__(self, _: Tensor) -> None:
        self.arrived, self.served, self.expected = True, self.served or self.expected, False


_syncs: WeakKeyDictionary[DistributedDataParallel, bool] = WeakKeyDictionary()
_followed: WeakKeyDictionary[DistributedDataParallel, _Passes] = WeakKeyDictionary()


@eager
def notice_forward(wrapper: DistributedDataParallel | None = None) -> None:
    """DDP is put around a model after `amp.initialize`, so only a forward pass can find it."""
    wrapper = enclosing_ddp() if wrapper is None else wrapper
    if wrapper is not None and torch.is_grad_enabled():
        _syncs[wrapper] = wrapper.require_backward_grad_sync
        if wrapper in _followed:
            _followed[wrapper].expected = True


def unsynced(optimizer: Optimizer) -> bool:
    """Whether the last training pass through some of its parameters was under DDP's `no_sync`."""
    behind = [wrapper for wrapper, syncs in _syncs.items() if not syncs]
    return any(not set(parameters(optimizer)).isdisjoint(wrapper.parameters()) for wrapper in behind)


def follow(wrapper: DistributedDataParallel) -> None:
    """Have `averaging` make up for the backward passes that this wrapper misses."""
    _followed[wrapper] = passes = _Passes()
    for param in wrapper.parameters():
        if param.requires_grad:
            param.register_post_accumulate_grad_hook(passes)  # type: ignore[no-untyped-call]


@contextmanager
def averaging(trained: Collection[Tensor]) -> Iterator[None]:
    """Apex's wrapper averages every backward pass; torch's only the first after each call of it."""
    for passes in _followed.values():
        passes.arrived = passes.served = False
    yield
    for wrapper, passes in _followed.items():
        if passes.arrived and not passes.served and wrapper.require_backward_grad_sync:
            _average([param for param in wrapper.parameters() if param in trained], wrapper.process_group)


@torch.no_grad()
def _average(params: list[Tensor], group: dist.ProcessGroup) -> None:
    if not params:
        return
    users = params[0].new_tensor([param.grad is not None for param in params], dtype=torch.int32)
    dist.all_reduce(users, group=group)
    works = []
    for param, used in zip(params, users.tolist(), strict=True):
        if used:
            param.grad = torch.zeros_like(param) if param.grad is None else param.grad / group.size()
            works.append(dist.all_reduce(param.grad, group=group, async_op=True))
    for work in works:
        cast(Any, work).wait()
