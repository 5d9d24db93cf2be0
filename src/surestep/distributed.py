"""What surestep knows of training on several ranks."""

from __future__ import annotations

import sys
from collections.abc import Iterable

from torch import Tensor, nn

from surestep.torch_private import reset_reducer


def replicators(model: nn.Module) -> list[nn.parallel.DistributedDataParallel]:
    return [module for module in model.modules() if isinstance(module, nn.parallel.DistributedDataParallel)]


def recover(model: nn.Module) -> None:
    """Make the model usable again after a backward pass that raised."""
    for wrapper in replicators(model):
        reset_reducer(wrapper)


def refuse_shards(tensors: Iterable[Tensor]) -> None:
    sharding = sys.modules.get("torch.distributed.tensor")  # not loaded, not in use
    if sharding and any(isinstance(tensor, sharding.DTensor) for tensor in tensors):
        raise ValueError(
            "sharded parameters (DTensor, FSDP2) are not supported: a norm would miss the other ranks"
        )


def refuse_ranks(model: nn.Module) -> None:
    refuse_shards(model.parameters())
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp and any(isinstance(module, fsdp.FullyShardedDataParallel) for module in model.modules()):
        raise ValueError("model is wrapped in FullyShardedDataParallel, which is not supported")
    if any(wrapper.process_group.size() > 1 for wrapper in replicators(model)):
        raise ValueError(
            "model is wrapped in DistributedDataParallel over several ranks, but a Stepper runs in one "
            "process; call surestep.guarded_step after DDP's backward instead"
        )
