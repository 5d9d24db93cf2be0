"""What a backward pass under `amp.scale_loss` has to know about the DDP wrappers around its parameters."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from surestep.host_api import average_gradients, eager, enclosing_ddp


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


def unsynced(params: Collection[Tensor]) -> bool:
    """Whether the last training pass through some of these was under DDP's `no_sync`."""
    behind = [wrapper for wrapper, syncs in _syncs.items() if not syncs]
    return any(not set(params).isdisjoint(wrapper.parameters()) for wrapper in behind)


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
            params = [param for param in wrapper.parameters() if param in trained]
            average_gradients(params, wrapper.process_group)
