"""Which ranks of a job average their gradients, and which split the work on one batch."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple, cast

import torch
import torch.distributed as dist
from torch import Tensor

from surestep.parallel.ranks import Ranks
from surestep.parallel.shards import is_sharded

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


class Grid(NamedTuple):
    """The ranks that train a model, as `Engine` describes them."""

    ranks: Ranks
    replicas: Ranks
    leaders: list[int]


def ranks_of(mesh: DeviceMesh) -> list[int]:
    return list(mesh.mesh.flatten().tolist())


def tensor_dims(mesh: DeviceMesh, replicas: Collection[int]) -> list[int]:
    """The dimensions along which ranks see the same batch: all that do not run through the `replicas`.

    Here and below, ranks have their numbers in the job.
    """
    lines = (set(dist.get_process_group_ranks(group)) for group in mesh.get_all_groups())
    return [dim for dim, line in enumerate(lines) if not line <= set(replicas)]


def partners_in(mesh: DeviceMesh, replicas: Collection[int]) -> list[int]:
    """The ranks of a mesh that differ from this one only in its tensor-parallel dimensions."""
    if (coordinate := mesh.get_coordinate()) is None:
        raise ValueError(
            f"model: it has parameters on the ranks {ranks_of(mesh)}, but this is rank {dist.get_rank()}; "
            "parallelize it with this rank's slice of the mesh"
        )
    dims = tensor_dims(mesh, replicas)
    place = tuple(slice(None) if dim in dims else at for dim, at in enumerate(coordinate))
    return list(mesh.mesh[place].flatten().tolist())


def grid_for(
    params: Iterable[Tensor],
    replicas: Sequence[int],
    groups: Sequence[dist.ProcessGroup],
    device: torch.device,
) -> Grid:
    """It is a collective. `groups` are those at hand, one of which may be that of the `replicas`."""
    meshes = dict.fromkeys(param.device_mesh for param in params if is_sharded(param))
    spans = [partners_in(mesh, replicas) for mesh in meshes]
    partners = max(spans, key=len, default=[dist.get_rank()])
    if len({*partners} & {*replicas}) > 1 or not all({*span} <= {*partners} for span in spans):
        raise ValueError(
            "model: its DTensor parameters are on meshes that cross each other, as under expert "
            "parallelism, so it is unknown which ranks see the same batch; call surestep.guarded_step after "
            "your own backward"
        )
    known = [*groups, *(group for mesh in meshes for group in mesh.get_all_groups())]
    size = len(partners) * len(replicas)
    group = _group_of(partners if len(replicas) == 1 else replicas, known)
    if group is None or group.size() != size:
        if size != dist.get_world_size():
            raise ValueError(
                f"model: it is spread in several dimensions over {size} of the job's {dist.get_world_size()} "
                "ranks, so no process group can take its decisions; use a 1-D mesh, or all ranks"
            )
        group = dist.group.WORLD
    assert group is not None
    ranks = Ranks(group, device)
    if len(partners) == 1:
        return Grid(ranks, ranks, list(range(size)))
    leaders = ranks.values(dist.get_group_rank(group, partners[0]))
    if len(replicas) == 1:
        return Grid(ranks, Ranks(), leaders)
    if (averaging := _group_of(replicas, known)) is None:  # a hybrid mesh has one for each dimension only
        everyones = sorted({tuple(each) for each in ranks.values(sorted(replicas))})
        own, _ = dist.new_subgroups_by_enumeration(list(map(list, everyones)))
        averaging = cast("dist.ProcessGroup", own)
    return Grid(ranks, Ranks(averaging, device), leaders)


def _group_of(members: Collection[int], groups: Iterable[dist.ProcessGroup]) -> dist.ProcessGroup | None:
    return next((group for group in groups if {*dist.get_process_group_ranks(group)} == {*members}), None)
