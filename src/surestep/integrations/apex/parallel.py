"""`apex.parallel`: torch's DistributedDataParallel and SyncBatchNorm, under Apex's signatures."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn

from surestep.host_api import eager, given_to_steppers, positive
from surestep.integrations.apex._ddp import GradientAverager, averagers
from surestep.integrations.apex._larc import LARC
from surestep.integrations.apex.apex_C import flatten, unflatten

__all__ = [
    "LARC",
    "DistributedDataParallel",
    "SyncBatchNorm",
    "convert_syncbn_model",
    "create_syncbn_process_group",
    "flat_dist_call",
    "flatten",
    "unflatten",
]


def _refuse(way_out: str, **options: Any) -> None:
    for name, value in options.items():
        if value:
            raise ValueError(f"{name}={value!r}: surestep's stand-in for Apex does not have it; {way_out}")


def _average_in_fp32(group, bucket):  # type: ignore[no-untyped-def]  # DDP rejects annotations in strings
    buffer: Tensor = bucket.buffer()
    work = dist.all_reduce(buffer.float() / group.size(), group=group, async_op=True)
    return cast(Any, work).get_future().then(lambda done: buffer.copy_(done.value()[0]))


class DistributedDataParallel(nn.parallel.DistributedDataParallel):
    """As Apex's, it averages the gradients and leaves each rank its own buffers from the first pass on.

    Layers may be unused, frozen later, or used only by the loss. `delay_allreduce` also allows that to change
    from pass to pass. `allreduce_trigger_params`, `num_allreduce_streams`, `gradient_predivide_factor` and
    `prof` change how Apex reaches the same average, and nothing here.
    """

    def __init__(
        self,
        module: nn.Module,
        message_size: int = 10_000_000,
        delay_allreduce: bool = False,
        shared_param: None = None,
        allreduce_trigger_params: Any = None,
        retain_allreduce_buffers: bool = False,
        allreduce_always_fp32: bool = False,
        num_allreduce_streams: int = 1,
        allreduce_communicators: None = None,
        gradient_average: bool = True,
        gradient_predivide_factor: float = 1.0,
        gradient_average_split_factor: None = None,
        prof: bool = False,
    ) -> None:
        _refuse(
            "leave it out",
            shared_param=shared_param,
            retain_allreduce_buffers=retain_allreduce_buffers,
            allreduce_communicators=allreduce_communicators,
            gradient_average_split_factor=gradient_average_split_factor,
        )
        if not gradient_average:
            raise ValueError(
                "gradient_average=False: gradients are averaged; multiply the loss by the world size"
            )
        megabytes = max(1, round(positive("message_size", message_size) * torch.float32.itemsize / 2**20))
        super().__init__(module, bucket_cap_mb=megabytes, find_unused_parameters=delay_allreduce)
        self.broadcast_buffers = False
        if allreduce_always_fp32:
            self.register_comm_hook(self.process_group, _average_in_fp32)
        GradientAverager(self, delay_allreduce)

    def _averager(self) -> GradientAverager:
        """A copy or a pickle of the wrapper has none yet."""
        return averagers.get(self) or GradientAverager(self, self.find_unused_parameters)

    def enable_allreduce(self) -> None:
        self._averager().enabled = True

    def disable_allreduce(self) -> None:
        """Backward passes leave each rank its own gradients, until `enable_allreduce`."""
        if self in given_to_steppers:
            raise RuntimeError(
                "disable_allreduce(): a Stepper decides when this wrapper averages; use accumulate="
            )
        self._averager().enabled = False

    @eager
    def _begin_pass(self) -> tuple[GradientAverager, bool]:
        """Also returns whether torch's reducer gets it."""
        averager = self._averager()
        return averager, averager.before_forward(self)

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return super().forward(*inputs, **kwargs)
        averager, reduced = self._begin_pass()
        outputs = super().forward(*inputs, **kwargs) if reduced else self.module(*inputs, **kwargs)
        averager.after_forward(outputs)
        return outputs


@torch.no_grad()
def flat_dist_call(
    tensors: Iterable[Tensor], call: Callable[..., Any], extra_args: Sequence[Any] | None = None
) -> None:
    """Run a collective on the tensors, in place, once for each dtype. `all_reduce` gives the average."""
    kinds = defaultdict(list)
    for tensor in tensors:
        kinds[tensor.dtype, tensor.device].append(tensor)
    for alike in kinds.values():
        flat = flatten(alike)
        call(flat, *(extra_args or ()))
        if call is dist.all_reduce:
            flat /= dist.get_world_size()
        torch._foreach_copy_(alike, unflatten(flat, alike))


class SyncBatchNorm(nn.SyncBatchNorm):
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: dist.ProcessGroup | None = None,
        channel_last: bool = False,
        fuse_relu: bool = False,
    ) -> None:
        _refuse("use NCHW shapes with torch.channels_last", channel_last=channel_last)
        _refuse("add an nn.ReLU", fuse_relu=fuse_relu)
        super().__init__(num_features, eps, momentum, affine, track_running_stats, process_group)


def convert_syncbn_model(
    module: nn.Module, process_group: dist.ProcessGroup | None = None, channel_last: bool = False
) -> nn.Module:
    """The module with torch's `SyncBatchNorm` for each batch norm. Parameters keep their identity."""
    _refuse("use NCHW shapes with torch.channels_last", channel_last=channel_last)
    return cast(nn.Module, nn.SyncBatchNorm.convert_sync_batchnorm(module, process_group))


def create_syncbn_process_group(group_size: int) -> dist.ProcessGroup | None:
    """This rank's group of so many neighbours. Every rank calls it. 0 gives None, which means all ranks."""
    return dist.new_subgroups(group_size)[0] if group_size else None
