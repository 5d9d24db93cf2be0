"""`DistributedDataParallel`, its reducer, and the composable `replicate`."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import Tensor, nn

# The methods of DDP that `replicate` calls before and after a module's forward pass.
AROUND_FORWARD = "_pre_forward", "_post_forward"


def enclosing_ddp() -> nn.parallel.DistributedDataParallel | None:
    """The wrapper whose forward pass is running."""
    return nn.parallel.DistributedDataParallel._active_ddp_module


def reset_reducer(wrapper: nn.parallel.DistributedDataParallel) -> None:
    """Make DDP forget a backward pass that stopped half-way. It refuses the next forward pass otherwise."""
    wrapper.reducer._reset_state()


def synced_in_full(wrapper: nn.parallel.DistributedDataParallel) -> bool:
    """False if the last backward pass gave DDP some of the gradients that it waits for, but not all."""
    try:
        wrapper._check_reducer_finalized()
    except RuntimeError:
        return False
    return True


def has_comm_hook(wrapper: nn.parallel.DistributedDataParallel) -> bool:
    """Whether the user has registered one, of Python's or built in."""
    return bool(wrapper._get_ddp_logging_data().get("comm_hook"))


def hook_reducer(wrapper: nn.parallel.DistributedDataParallel, hook: Callable[..., Any]) -> None:
    """`register_comm_hook`, but leaving nothing on the wrapper to follow it into copies and pickles."""
    torch.distributed._register_comm_hook(wrapper.reducer, None, hook)


def reducer_parameters(wrapper: nn.parallel.DistributedDataParallel) -> list[Tensor]:
    """Those that were trainable when the model was wrapped. DDP never learns of any others."""
    try:
        return [p for bucket in wrapper.reducer._get_zeros_like_grad_buckets() for p in bucket.parameters()]
    except RuntimeError:  # a sparse bucket has no tensor to copy
        return [param for param in wrapper.parameters() if param.requires_grad]


def reducer_clock(wrapper: nn.parallel.DistributedDataParallel) -> list[int]:
    """When each gradient last reached DDP, in nanoseconds. It stands still in a pass that is not synced."""
    return wrapper.reducer.get_backward_stats()


def must_sync(wrapper: nn.parallel.DistributedDataParallel) -> bool:
    """A static graph is recorded by its first backward pass, which fails under `no_sync`."""
    return bool(wrapper.static_graph and not wrapper._static_graph_delay_allreduce_enqueued)


class Replication:
    """What the composable `replicate` keeps for a module. It builds its DDP wrapper only when it must."""

    def __init__(self, module: nn.Module, state: Any) -> None:
        self.module, self._state = module, state

    @property
    def wrapper(self) -> nn.parallel.DistributedDataParallel | None:
        """It is no part of the model, and holds only a list of the parameters."""
        return getattr(self._state, "_ddp", None)

    def start(self) -> nn.parallel.DistributedDataParallel:
        """Build the wrapper, as the first forward pass would. That is a collective."""
        if self.wrapper is None:
            self._state.lazy_init()
        return cast(nn.parallel.DistributedDataParallel, self._state._ddp)

    def group(self) -> torch.distributed.ProcessGroup:
        if self.wrapper is not None:
            return self.wrapper.process_group
        mesh, group = map(self._state._init_kwargs.get, ("device_mesh", "process_group"))
        given = group if mesh is None else mesh.get_group(0)
        return cast(torch.distributed.ProcessGroup, given or torch.distributed.group.WORLD)

    def ignored(self) -> set[Tensor]:
        if self.wrapper is not None:
            return set[Tensor](self.module.parameters()).difference(self.wrapper.parameters())
        return {param for module in self._state._init_args[1] for param in module.parameters()}

    def averaged(self) -> list[Tensor]:
        if self.wrapper is not None:
            return reducer_parameters(self.wrapper)
        ignored = self.ignored()
        return [param for param in self.module.parameters() if param.requires_grad and param not in ignored]

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """The wrapper's own would be overruled by each forward pass."""
        before, self._state._no_sync = self._state._no_sync, True
        try:
            yield
        finally:
            self._state._no_sync = before


def replications(model: nn.Module) -> list[Replication]:
    if (api := sys.modules.get("torch.distributed._composable.replicate")) is None:  # not loaded, not in use
        return []
    return [
        Replication(each, api.replicate.state(each)) for each in model.modules() if isinstance(each, api.DDP)
    ]


def is_localized(param: Tensor) -> bool:
    """Whether it is the shard of a DTensor that DDP or `replicate` has taken apart for tensor parallelism."""
    return hasattr(param, "_st_info")
