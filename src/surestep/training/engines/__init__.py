"""How a model's gradients meet those of the other ranks. `base.py` is the interface, and the group of one."""

from __future__ import annotations

import sys
from collections.abc import Sequence

from torch import nn

from surestep.optim.adapters import Adapter
from surestep.parallel.ranks import replicators
from surestep.parallel.shards import any_sharded
from surestep.training.engines.base import Engine
from surestep.training.engines.ddp import Replicated
from surestep.training.engines.fsdp import Sharded

__all__ = ["Engine", "engine_for"]


def engine_for(model: nn.Module, adapters: Sequence[Adapter]) -> Engine:
    engine = _engine_for(model)
    for size in (adapter.partitions for adapter in adapters):
        if size is not None and (engine.shards or size != engine.ranks.size):
            raise ValueError(
                f"optimizer: a ZeroRedundancyOptimizer over {size} ranks needs a model that is wrapped in "
                "DistributedDataParallel over the same ranks"
            )
    return engine


def _engine_for(model: nn.Module) -> Engine:
    fsdp = sys.modules.get("torch.distributed.fsdp")  # not loaded, not in use
    if fsdp and any(isinstance(module, fsdp.FullyShardedDataParallel) for module in model.modules()):
        raise ValueError(
            "model is wrapped in FullyShardedDataParallel, which flattens its parameters; use fully_shard"
        )
    wrappers = replicators(model)
    if fsdp and (sharded := [module for module in model.modules() if isinstance(module, fsdp.FSDPModule)]):
        if wrappers:
            raise ValueError("model: one stepper cannot mix DistributedDataParallel and fully_shard; use one")
        return Sharded(model, sharded)
    if any_sharded(model.parameters()):
        raise ValueError(
            "model has DTensor parameters that fully_shard does not manage, so it is unknown which ranks "
            "share data; with tensor parallelism, call surestep.guarded_step after your own backward"
        )
    several = any(wrapper.process_group.size() > 1 for wrapper in wrappers)
    return Replicated(wrappers) if several else Engine(wrappers)
