"""The ranks that share a guarded step's norm and decision, beyond those that a DTensor names."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from surestep.common.transfer import send
from surestep.errors import log_once
from surestep.kernels.backend import Partials
from surestep.kernels.choice import partition
from surestep.optim.adapters import Adapter
from surestep.parallel.owners import Flat, Stage, device_for, flat_layouts, members, stages_of
from surestep.parallel.ranks import ALONE, Ranks
from surestep.parallel.shards import any_sharded, is_sharded
from surestep.update import stages


class _Share(NamedTuple):
    """The parameters that the same groups of ranks hold."""

    groups: tuple[Ranks, ...]
    rows: Tensor  # their places among all the parameters
    counted: Tensor  # a column: 1 for each whose elements this rank counts, and 0 for a copy


class Peers(NamedTuple):
    """The ranks that hold the other pieces of FSDP1's parameters, and the other stages of a pipeline."""

    shares: list[_Share]
    pipeline: Ranks

    def decide(self, own: stages.Measurement) -> Tensor:
        """The decision on the gradients of all the ranks. Each group sends two numbers."""
        largest, sums = own.clip.norm_type == math.inf, own.by_parameter()

        def total(rows: Tensor, groups: Sequence[Ranks]) -> Tensor:
            rows = torch.cat([rows, rows.new_zeros(1, 2)])  # a stage may have no parameters
            # A maximum over the ranks may drop NaN.
            row = rows.nan_to_num(math.inf, math.inf).amax(0, True) if largest else rows.sum(0, True)
            for ranks in groups:
                row = ranks.total(row, largest)
            return row

        # A copy that does not count still tells of an overflow, since 0 times that is NaN.
        parts = [
            total(sums[send(rows, sums.device)] * send(counted, sums.device), groups)
            for groups, rows, counted in self.shares
        ]
        whole = total(torch.cat(parts) if parts else sums, [self.pipeline])
        return stages.decide(own._replace(tables=[(0, [0], Partials(whole, np.zeros(1, np.int64)))]))


# By the first optimizer: the group and the `id`s of the parameters for which its peers were found, and those.
_found: WeakKeyDictionary[Optimizer, tuple[Any, Peers | None]] = WeakKeyDictionary()


def peers_of(adapters: Sequence[Adapter], pipeline: Any) -> Peers | None:
    """None if there are none. `pipeline` is the argument of `guarded_step`."""
    if pipeline is None and not (dist.is_available() and dist.is_initialized()):
        return None
    group, params = _group(pipeline), [param for each in adapters for param in each.parameters()]
    key, first = (group, list(map(id, params))), adapters[0].optimizer
    if first not in _found or _found[first][0] != key:
        _found[first] = key, _find(adapters, params, group)
    return _found[first][1]


def _group(pipeline: Any) -> dist.ProcessGroup | None:
    if pipeline is None or (dist.is_available() and isinstance(pipeline, dist.ProcessGroup)):
        return pipeline
    raise ValueError(
        f"pipeline={pipeline!r}: must be the process group of this rank's pipeline, such as "
        'mesh.get_group("pp") or torch.distributed.group.WORLD'
    )


def _find(adapters: Sequence[Adapter], params: list[Tensor], group: dist.ProcessGroup | None) -> Peers | None:
    if dist.get_world_size() == 1:
        return None
    for adapter in filter(Adapter.talks_to_other_ranks, adapters):
        log_once(
            f"{type(adapter.optimizer).__name__} averages with other ranks in its own step, but guarded_step "
            "clips and skips on each rank alone, and one rank's skip would leave the others waiting; average "
            "the gradients first, as DistributedDataParallel does"
        )
    layouts = flat_layouts(params)
    _check_flat(adapters, params, layouts)
    _check_pipeline(group, stages_of(params), params, layouts)
    shares = _shares(layouts)
    if group is None or group.size() == 1:
        return Peers(shares, ALONE) if shares else None
    for adapter in adapters:
        if (wrapper := adapter.wrapper) and wrapper.scaler is not None and wrapper.scaler.is_enabled():
            raise ValueError(
                f"pipeline: {wrapper.trainer}'s loss scaler sees only this stage's overflows, so the stages' "
                "scales would drift apart; use bf16, or scale the loss yourself and pass loss_scale="
            )
    return Peers(shares, Ranks(group, device_for(group, [param.device for param in params])))


def _shares(layouts: Sequence[Flat | None]) -> list[_Share]:
    """A parameter that FSDP1 ignores counts as a copy on the ranks of the first that it manages."""
    if (first := next(filter(None, layouts), None)) is None:
        return []
    known = [layout or first._replace(cut=False) for layout in layouts]
    counted = np.array([[layout.counts] for layout in known], np.float64)
    return [
        _Share(groups, torch.from_numpy(np.array(rows)), torch.from_numpy(counted[rows]))
        for groups, rows in partition(layout.groups for layout in known)
    ]


def _check_flat(adapters: Sequence[Adapter], params: list[Tensor], layouts: Sequence[Flat | None]) -> None:
    if any(layouts) and any_sharded(params):
        raise ValueError(
            "optimizer: it has both DTensors and parameters of FullyShardedDataParallel, whose ranks cannot "
            "be matched; shard all with fully_shard"
        )
    flat = {id(param) for param, layout in zip(params, layouts, strict=True) if layout}
    for adapter in adapters:
        if not flat.isdisjoint(map(id, adapter.parameters())) and adapter.needs_whole_tensors():
            raise ValueError(
                f"optimizer: {adapter.kind} looks at whole tensors, but FullyShardedDataParallel flattens "
                "and cuts them; use fully_shard"
            )


def _check_pipeline(
    group: dist.ProcessGroup | None,
    found: Sequence[Stage],
    params: Sequence[Tensor],
    layouts: Sequence[Flat | None],
) -> None:
    here = {dist.get_rank()}
    given = here if group is None else members(group)
    for stage in found:
        if not stage.pipeline <= given:
            lack = "it was not given" if group is None else f"it has only the ranks {sorted(given)}"
            raise ValueError(
                f"pipeline: {lack}, but these parameters are a stage of a pipeline over the ranks "
                f"{sorted(stage.pipeline)}, which would each clip and skip alone; pass the stage's process "
                "group as pipeline=, on all of them"
            )
    meshes = {param.device_mesh for param in params if is_sharded(param)}
    holders = members(*{ranks.group for layout in layouts if layout for ranks in layout.groups}).union(
        *(stage.replicas for stage in found), *(mesh.mesh.flatten().tolist() for mesh in meshes)
    )
    if twice := sorted(holders & given - here):
        raise ValueError(
            f"pipeline: it includes the ranks {twice}, which hold this same stage, so the norm would count "
            "that more than once; give a group with one rank of each stage"
        )
