"""The partial sums of sharded gradients, combined over the ranks so that each element counts once."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from surestep.common.transfer import send
from surestep.kernels.backend import Partials
from surestep.kernels.choice import partition
from surestep.kernels.table import Integers
from surestep.parallel.ranks import Ranks
from surestep.parallel.shards import is_sharded

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


def across_shards(params: Sequence[Tensor], sums: Tensor, largest: bool) -> Tensor:
    """Combine this rank's `sums`, a row for each parameter, with the other ranks'. They are overwritten.

    A plain tensor is replicated over the largest mesh. So is one on a slice of that mesh, in the dimensions
    that the slice lacks: FSDP2 leaves such parameters where tensor parallelism has passed them over.
    """
    meshes = dict.fromkeys(param.device_mesh for param in params if is_sharded(param))
    largest_mesh = max(meshes, key=lambda mesh: mesh.size())
    apart = {mesh for mesh in meshes if not _is_slice(mesh, largest_mesh)}
    homes = (p.device_mesh if is_sharded(p) and p.device_mesh in apart else largest_mesh for p in params)
    for mesh, members in partition(homes):
        if (coordinate := mesh.get_coordinate()) is None:
            continue
        rows = _sent(np.array(members), sums.device)
        counted = np.array([_counts(params[member], mesh, coordinate) for member in members], np.float64)
        # A replica that does not count still tells of an overflow, since 0 times that is NaN.
        total = sums[rows] * _sent(counted, sums.device)[:, None]
        total = total.nan_to_num(math.inf, math.inf) if largest else total  # a maximum may drop NaN
        for ranks in _groups(mesh):
            total = ranks.total(total, largest)
        sums[rows] = total
    return sums


def by_parameter(count: int, parts: Sequence[tuple[Integers, Partials]], largest: bool) -> Tensor:
    """A row of sums for each parameter. Each of `parts` comes with the places of its table's rows."""
    device = next((p.sums.device for _, p in parts if not p.sums.is_cpu), torch.device("cpu"))
    sums = torch.zeros(count, 2, dtype=torch.float64, device=device)
    for places, (chunks, owners) in parts:
        if len(owners):
            sums[_sent(places, device)] = by_row(len(places), Partials(send(chunks, device), owners), largest)
    return sums


def by_row(count: int, partials: Partials, largest: bool = False) -> Tensor:
    """The chunks' sums, combined for each row of a table. Unlike `index_add_`, a GPU adds in fixed order."""
    lengths = _sent(np.bincount(partials.owners, minlength=count), partials.sums.device)
    return torch.segment_reduce(
        partials.sums, "max" if largest else "sum", lengths=lengths, unsafe=True, initial=0
    )


def _is_slice(part: DeviceMesh, mesh: DeviceMesh) -> bool:
    """Whether it is `mesh[names]`, for some of the names."""
    names = set(part.mesh_dim_names or ())
    return (
        bool(names)
        and names < set(mesh.mesh_dim_names or ())
        and all(part.get_group(name) is mesh.get_group(name) for name in names)
    )


def _counts(param: Tensor, mesh: DeviceMesh, coordinate: Sequence[int]) -> bool:
    """Whether this rank is the first of those in `mesh` that hold the same shard."""
    if not is_sharded(param):
        return not any(coordinate)
    copied = [how.is_replicate() for how in param.placements]
    if len(copied) < mesh.ndim:
        by_name = dict(zip(param.device_mesh.mesh_dim_names or (), copied, strict=True))
        copied = [by_name.get(name, True) for name in mesh.mesh_dim_names or ()]
    return not any(at and is_copy for at, is_copy in zip(coordinate, copied, strict=True))


def _groups(mesh: DeviceMesh) -> list[Ranks]:
    whole = mesh.ndim > 1 and mesh.size() == dist.get_world_size()
    return [
        Ranks(group, mesh.device_type) for group in ([dist.group.WORLD] if whole else mesh.get_all_groups())
    ]


def _sent(values: NDArray[np.generic], device: torch.device) -> Tensor:
    return send(torch.from_numpy(values), device)
