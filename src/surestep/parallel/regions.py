"""Which region of a tensor each rank holds, and moving a region to one rank and back."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain, product
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor

from surestep.parallel.ranks import Ranks
from surestep.parallel.shards import is_sharded, local

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

Region = tuple[range, ...]  # of the whole tensor: the indices in each dimension


def holders(name: str, param: Tensor, replicas: Ranks) -> tuple[Ranks, list[Region]]:
    """The ranks that hold a parameter, and the region of each. A plain one is whole on `replicas`."""
    if not is_sharded(param):
        return replicas, [tuple(map(range, param.shape))] * replicas.size
    mesh = param.device_mesh
    if mesh.ndim > 1 and mesh.size() != dist.get_world_size():
        raise ValueError(
            f"{name} is on a mesh of {mesh.ndim} dimensions that leaves out some ranks, so no process group "
            "can gather it; use a 1-D mesh, or all ranks"
        )
    group = mesh.get_group() if mesh.ndim == 1 else dist.group.WORLD
    assert group is not None
    ranks, coordinates = Ranks(group, mesh.device_type), product(*map(range, mesh.shape))
    places = dict(zip(mesh.mesh.flatten().tolist(), coordinates, strict=True))
    regions = [_region(param, places[rank]) for rank in dist.get_process_group_ranks(group)]
    if sizes(regions[ranks.rank]) != local(param).shape or not _is_regular(param):
        raise ValueError(
            f"{name} has the placements {param.placements}, whose shards cannot be put together here; "
            "shard it as fully_shard and parallelize_module do"
        )
    return ranks, regions


def _is_regular(param: DTensor) -> bool:
    """Whether each shard is one region. A strided one is, if it cuts up what later mesh dimensions leave."""
    cuts = [
        (getattr(how, "dim", None), size)
        for how, size in zip(param.placements, param.device_mesh.shape, strict=True)
    ]
    for at, how in enumerate(param.placements):
        later = math.prod(size for dim, size in cuts[at + 1 :] if dim == cuts[at][0])
        if how.is_partial() or getattr(how, "split_factor", later) != later:
            return False
    return True


def _region(param: DTensor, coordinate: Sequence[int]) -> Region:
    region = list(map(range, param.shape))
    cuts = list(zip(param.placements, param.device_mesh.shape, coordinate, strict=True))
    for how, count, at in sorted(cuts, key=lambda cut: getattr(cut[0], "split_factor", 0)):
        if (dim := getattr(how, "dim", None)) is not None:
            size = -(-len(region[dim]) // count)  # as `torch.chunk` cuts, which may leave a rank nothing
            region[dim] = region[dim][at * size : (at + 1) * size]
    return tuple(region)


def sizes(region: Region) -> tuple[int, ...]:
    return tuple(map(len, region))


def overlap(a: Region, b: Region) -> Region | None:
    common = tuple(range(max(x.start, y.start), min(x.stop, y.stop)) for x, y in zip(a, b, strict=True))
    return common if all(common) else None


def _view(tensor: Tensor, held: Region, wanted: Region) -> Tensor:
    """The part `wanted` of a tensor that is the region `held`."""
    pairs = zip(held, wanted, strict=True)
    return tensor[tuple(slice(part.start - own.start, part.stop - own.start) for own, part in pairs)]


class _Copies:
    """Copies between fixed views, on one rank or from one to another. One collective makes them all."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks, self._crosses = ranks, False
        self._sources: list[list[Tensor]] = [[] for _ in range(ranks.size)]  # by the rank that gets them
        self._targets: list[list[Tensor]] = [[] for _ in range(ranks.size)]  # by the rank that sends them

    def add(self, sender: int, source: Tensor | None, receiver: int, target: Tensor | None) -> None:
        """Every rank adds every copy, in the same order. A view is None on the ranks that lack it."""
        self._crosses |= sender != receiver
        if source is not None:
            self._sources[receiver].append(source)
        if target is not None:
            self._targets[sender].append(target)

    def run(self, like: Tensor) -> None:
        here = self._ranks.rank
        sources, targets = list(self._sources), list(self._targets)
        if targets[here]:
            torch._foreach_copy_(targets[here], sources[here])
        if not self._crosses:
            return
        sources[here] = targets[here] = []
        sent, due = ([sum(map(Tensor.numel, views)) for views in side] for side in (sources, targets))
        outgoing = torch.cat([like.new_empty(0), *map(Tensor.flatten, chain(*sources))])
        incoming = self._ranks.exchange(outgoing, sent, due)
        if views := list(chain(*targets)):
            parts = incoming.split([view.numel() for view in views])
            torch._foreach_copy_(views, list(map(Tensor.view_as, parts, views)))


class Exchange:
    """Regions of tensors that are each put together on one rank, changed there, and handed back."""

    def __init__(self, ranks: Ranks, like: Tensor) -> None:
        """`like` has the dtype and the device of all the tensors."""
        self._rank, self._like = ranks.rank, like
        self._inward, self._outward = _Copies(ranks), _Copies(ranks)

    def add(
        self, region: Region, held: Sequence[Region], shard: Tensor, owner: int, whole: Tensor | None
    ) -> None:
        """`held` has each rank's region, and `shard` is this rank's. Only the owner has `whole`."""
        copies = defaultdict(list)
        for rank, own in enumerate(held):
            copies[own].append(rank)
        for own, ranks in copies.items():
            if (piece := overlap(own, region)) is None:
                continue
            there = None if whole is None else _view(whole, region, piece)
            here = _view(shard, own, piece) if self._rank in ranks else None
            sender = owner if owner in ranks else ranks[owner % len(ranks)]
            self._inward.add(sender, here if sender == self._rank else None, owner, there)
            for rank in ranks:
                self._outward.add(owner, there, rank, here if rank == self._rank else None)

    def gather(self) -> None:
        self._inward.run(self._like)

    def scatter(self) -> None:
        self._outward.run(self._like)
