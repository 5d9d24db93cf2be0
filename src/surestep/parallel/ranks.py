"""The ranks that train together. One process is a group of one, whose collectives do nothing."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from surestep.common.transfer import send

Value = TypeVar("Value")


class Ranks:
    """A process group, and the device on which it takes its tensors. All but `on_device` are collectives."""

    def __init__(self, group: dist.ProcessGroup | None = None, device: torch.device | str = "cpu") -> None:
        self.group, self.device = group, torch.device(device)
        self.rank, self.size = (0, 1) if group is None else (group.rank(), group.size())

    def on_device(self) -> AbstractContextManager[None]:
        """Makes this rank's device the current one, which is where torch puts the bytes of pickled objects.

        DDP does not need `torch.cuda.set_device`. Without it, every rank would use the first card.
        """
        accelerator = torch.accelerator.current_accelerator()
        served = accelerator is not None and accelerator.type == self.device.type
        return torch.accelerator.device_index(self.device.index if served else None)

    def _placed(self, tensor: Tensor) -> Tensor:
        """On a kind of device that the group takes. Ours may have no index, and mean the current one."""
        if tensor.device.type == self.device.type:
            return tensor
        return tensor.cpu() if self.device.type == "cpu" else send(tensor, self.device)

    def total(self, tensor: Tensor, largest: bool = False) -> Tensor:
        """The sum over the ranks, or the maximum: the same bits on each. `tensor` may be written."""
        if self.size == 1:
            return tensor
        total = self._placed(tensor)
        dist.all_reduce(total, dist.ReduceOp.MAX if largest else dist.ReduceOp.SUM, self.group)
        return total.to(tensor.device)

    @torch.no_grad()
    def copy_from(self, source: int, tensor: Tensor) -> None:
        """Overwrite `tensor` with that of the rank `source`."""
        if self.size > 1:
            shared = self._placed(tensor.detach()).contiguous()
            dist.broadcast(shared, group=self.group, group_src=source)
            tensor.copy_(shared)

    def exchange(self, outgoing: Tensor, sent: list[int], due: list[int]) -> Tensor:
        """Send each rank `sent[rank]` elements of a vector, and return the `due[rank]` that each sends."""
        outgoing, device = self._placed(outgoing), outgoing.device
        incoming = outgoing.new_empty(sum(due))
        dist.all_to_all_single(incoming, outgoing, due, sent, self.group)
        return incoming.to(device)

    def value_of(self, source: int, value: Value) -> Value:
        """What the rank `source` gives. It is pickled, and the host waits for it."""
        box = [value]
        if self.size > 1:
            with self.on_device():
                dist.broadcast_object_list(box, group=self.group, group_src=source)
        return box[0]

    def values(self, value: Value) -> list[Value]:
        """What each rank gives. They are pickled, and the host waits for them."""
        found = [value] * self.size
        if self.size > 1:
            with self.on_device():
                dist.all_gather_object(found, value, self.group)
        return found

    @contextmanager
    def together(self) -> Iterator[None]:
        """A block without collectives, which raises on every rank if it does on one."""
        try:
            yield
        except Exception as error:
            # Only these are sure to be rebuilt from a message.
            ours = type(error).__module__ in ("builtins", "surestep.errors")
            self.values((type(error) if ours and len(error.args) < 3 else RuntimeError, str(error)))
            raise
        for rank, failure in enumerate(self.values(None)):
            if failure is not None:
                kind, message = failure
                raise kind(f"on rank {rank}: {message}")


ALONE = Ranks()


def replicators(model: nn.Module) -> list[nn.parallel.DistributedDataParallel]:
    return [module for module in model.modules() if isinstance(module, nn.parallel.DistributedDataParallel)]


def sharders(model: nn.Module) -> list[nn.Module]:
    """The modules that `fully_shard` was called on."""
    fsdp = sys.modules.get("torch.distributed.fsdp")  # not loaded, not in use
    return [module for module in model.modules() if isinstance(module, fsdp.FSDPModule)] if fsdp else []
