"""The engines of torch's that leave no trace of their ranks on a parameter: FSDP1 and pipeline stages.

Neither keeps a register, so they are looked for among the objects that the garbage collector knows. That
walks the heap, so a caller does it once. It misses what `gc.freeze()` has put away.
"""

from __future__ import annotations

import gc
import sys
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from surestep.common.torch_private import PIPELINE_STAGE, FlatShards, is_flattened
from surestep.parallel.ranks import Ranks, replicators


class Flat(NamedTuple):
    """How FSDP1 keeps a parameter."""

    groups: tuple[Ranks, ...]  # together they span the ranks that hold it
    cut: bool  # whether the ranks of the first group hold different pieces. All others hold copies

    @property
    def counts(self) -> bool:
        """Whether this rank is the first of those that hold the same elements."""
        return not any(ranks.rank for ranks in self.groups[self.cut :])


class Stage(NamedTuple):
    """A pipeline stage, by global ranks."""

    pipeline: frozenset[int]
    replicas: frozenset[int]  # under DDP


def flat_layouts(params: Sequence[Tensor]) -> list[Flat | None]:
    """How FSDP1 keeps each of the parameters. None for one that it does not manage."""
    if not any(map(is_flattened, params)):
        return [None] * len(params)
    found: dict[int, Flat] = {}
    known: dict[dist.ProcessGroup, Ranks] = {}
    wanted = set(map(id, params))
    for shards in map(FlatShards, _instances("torch.distributed.fsdp", "FullyShardedDataParallel")):
        if not (own := wanted.intersection(map(id, shards.parameters()))):
            continue
        if shards.holds_dtensors():
            raise ValueError(
                "optimizer: FullyShardedDataParallel has flattened tensor-parallel parameters, so it is "
                "unknown which of their elements other ranks repeat; use fully_shard"
            )
        groups = tuple(known.setdefault(group, Ranks(group, shards.device)) for group in shards.groups())
        found |= dict.fromkeys(own, Flat(groups, shards.is_cut()))
    if any(is_flattened(param) and id(param) not in found for param in params):
        raise ValueError(
            "optimizer: FullyShardedDataParallel has flattened its parameters, but that wrapper was not "
            "found, so its ranks are unknown; keep it alive, and call gc.freeze() only after the first step"
        )
    return [found.get(id(param)) for param in params]


def stages_of(params: Sequence[Tensor], idle: bool = False) -> list[Stage]:
    """The pipeline stages that train some of the parameters. With `idle`, also those that have not begun."""
    wanted = set(map(id, params))
    return [
        Stage(members(stage.group), members(*(each.process_group for each in replicators(stage.submod))))
        for stage in _instances(*PIPELINE_STAGE)
        if hasattr(stage, "fwd_cache")  # its constructor has not raised
        and (idle or stage.has_backward)
        and not wanted.isdisjoint(map(id, stage.submod.parameters()))
    ]


def members(*groups: dist.ProcessGroup | None) -> frozenset[int]:
    """The global ranks of some groups. None is the default group."""
    return frozenset(rank for group in groups for rank in dist.get_process_group_ranks(group))


def device_for(group: dist.ProcessGroup, devices: Collection[torch.device]) -> torch.device:
    """Where a group takes its tensors: of one type on all its ranks, and if possible one of `devices`."""
    backends = dict(entry.split(":") for entry in dist.get_backend_config(group).split(","))
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or backends.get(accelerator.type, "gloo") == "gloo":
        return torch.device("cpu")
    return next((device for device in devices if device.type == accelerator.type), accelerator)


def _instances(module: str, name: str) -> list[Any]:
    """The live instances of a class. While its module is not loaded, there are none."""
    if (kind := getattr(sys.modules.get(module), name, None)) is None:
        return []
    kinds = [kind]
    for each in kinds:
        kinds += each.__subclasses__()
    return [each for each in gc.get_referrers(*kinds) if type(each) in kinds]
