"""How a model's gradients meet those of the other ranks. `base.py` is the interface, and the group of one."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from surestep.common.torch_private import is_localized, replications
from surestep.optim.adapters import Adapter
from surestep.parallel.owners import stages_of
from surestep.parallel.ranks import replicators, sharders
from surestep.parallel.shards import any_sharded
from surestep.training.engines.base import Engine
from surestep.training.engines.ddp import Replicated
from surestep.training.engines.fsdp import Sharded
from surestep.training.engines.unwrapped import Unwrapped

__all__ = ["Engine", "engine_for", "refuse_pipeline"]


def engine_for(model: nn.Module, adapters: Sequence[Adapter], replicas: Any = None) -> Engine:
    """`replicas` is the argument of `Stepper`."""
    group = _group(replicas)
    refuse_pipeline(list(model.parameters()))
    if (wrapped := _engine_in(model)) and replicas is not None:
        raise ValueError(
            "replicas: the model is wrapped in an engine of torch's, which knows its replicas and averages "
            "their gradients; leave this out"
        )
    several = any_sharded(model.parameters()) or (group is not None and group.size() > 1)
    engine = wrapped or (Unwrapped(model, group) if several else Engine())
    job = dist.get_world_size() if dist.is_available() and dist.is_initialized() else None
    for adapter in adapters:
        _check_optimizer(adapter, engine, job)
    if not wrapped and replicas is None and engine.ranks.size < (job or 1):
        warnings.warn(
            f"the job has {job} ranks, but nothing averages this model's gradients over them; wrap it in "
            "DistributedDataParallel or fully_shard, or pass replicas=group. If they train apart, pass "
            "replicas=False",
            stacklevel=4,
        )
    return engine


def refuse_pipeline(params: Sequence[Tensor]) -> None:
    """Raise if a pipeline trains these. Its stage may be made after the stepper, which then gets no loss."""
    if params and stages_of(params, idle=True):
        raise ValueError(
            "model: it is a pipeline stage, whose schedule runs the micro-batches and their backward passes "
            "itself; after schedule.step(), call surestep.guarded_step(optimizer, pipeline=group)"
        )


def _group(replicas: Any) -> dist.ProcessGroup | None:
    if replicas is None or replicas is False:
        return None
    if dist.is_available() and isinstance(replicas, dist.ProcessGroup):
        return replicas
    raise ValueError(
        f"replicas={replicas!r}: must be a process group that this rank is in, such as "
        'torch.distributed.group.WORLD or mesh.get_group("dp"); or False, if the ranks train apart'
    )


def _engine_in(model: nn.Module) -> Engine | None:
    """For the engine of torch's that the model is wrapped in, if any."""
    fsdp = sys.modules.get("torch.distributed.fsdp")  # not loaded, not in use
    if fsdp and any(isinstance(module, fsdp.FullyShardedDataParallel) for module in model.modules()):
        raise ValueError(
            "model is wrapped in FullyShardedDataParallel, which flattens its parameters; use fully_shard, "
            "or call surestep.guarded_step after your own backward"
        )
    wrappers, composed, sharded = replicators(model), replications(model), sharders(model)
    if not (wrappers or composed):
        return Sharded(model, sharded) if sharded else None
    kind = "DistributedDataParallel" if wrappers else "replicate"
    if sharded:
        raise ValueError(f"model: one stepper cannot mix {kind} and fully_shard; use one")
    if any_sharded(model.parameters()) or any(map(is_localized, model.parameters())):
        raise ValueError(
            f"model: with tensor parallelism, {kind} replaces the parameters in each forward pass; leave it "
            'out and pass replicas=mesh.get_group("dp"), or use fully_shard'
        )
    groups = [*(each.process_group for each in wrappers), *(each.group() for each in composed)]
    if all(group.size() == 1 for group in groups):
        return Engine([*wrappers, *filter(None, (each.wrapper for each in composed))])
    if len({tuple(dist.get_process_group_ranks(group)) for group in groups}) > 1:
        raise ValueError(f"model: its {kind} wrappers span different ranks; use one group")
    return Replicated(wrappers, composed, groups[0])


def _check_optimizer(adapter: Adapter, engine: Engine, job: int | None) -> None:
    if (size := adapter.partitions) is not None and (engine.shards or size != engine.ranks.size):
        raise ValueError(
            f"optimizer: a ZeroRedundancyOptimizer over {size} ranks needs a model that is wrapped in "
            "DistributedDataParallel over the same ranks"
        )
    if engine.replicas.size == 1 and job != 1 and adapter.talks_to_other_ranks():
        raise ValueError(
            f"optimizer: {type(adapter.optimizer).__name__} averages with other ranks in its own step, but "
            "each would clip and skip alone, and a skip would leave the others waiting; give the stepper a "
            "plain optimizer, and DistributedDataParallel or replicas=group"
        )
