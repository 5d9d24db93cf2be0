"""Which rank orthogonalizes which matrix, in which batch, and in which scratch memory.

Parameters go through in rounds that reuse two buffers: one for this rank's part of their directions, and one
for the whole matrices that it orthogonalizes. Every rank works out the same rounds, from the whole shapes.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from surestep.common.dtypes import wide
from surestep.kernels.choice import partition
from surestep.kernels.formats import in_order, order_of
from surestep.kernels.newton_schulz import Workspace, orthogonalize_
from surestep.optim.muon.options import Matrix, Settings
from surestep.parallel.ranks import Ranks
from surestep.parallel.regions import Exchange, Region, holders, overlap, sizes
from surestep.parallel.shards import local

ROUND = 1 << 24  # elements of a rank's directions that fill a round
_BATCH, _CPU_BATCH = 1 << 24, 1 << 21  # elements in one product. A CPU does best within its cache
_ALIGNED = 32  # elements at whose multiples a direction starts, so that kernels take their wide path


class Member(NamedTuple):
    """A parameter of a Muon group that has a gradient."""

    place: int  # among all that have one
    name: str
    param: Tensor
    settings: Settings


class _Job(NamedTuple):
    """One matrix, and the rank that orthogonalizes it."""

    member: Member
    held: list[Region]
    matrix: Matrix
    owner: int


class Round:
    """Views of the scratch memory for some parameters. It holds no tensor of the user's."""

    def __init__(self, ranks: Ranks, members: list[Member], jobs: list[_Job], scratch: list[Tensor]) -> None:
        spaces = scratch[0][: sum(map(_room, members))].split(list(map(_room, members)))
        self.directions: dict[int, Tensor] = {}  # by place, each in the memory order of its parameter
        for member, space in zip(members, spaces, strict=True):
            shard = local(member.param)
            self.directions[member.place] = in_order(space[: shard.numel()], shard.shape, order_of(shard))

        free, self._exchange = scratch[1], Exchange(ranks, scratch[1])
        self._batches: list[tuple[Tensor, Settings, float]] = []
        for (owner, rows, columns, settings), alike in partition(
            (job.owner, job.matrix.rows, job.matrix.columns, job.member.settings) for job in jobs
        ):
            stack = None
            if owner == ranks.rank:
                size = len(alike) * rows * columns
                stack, free = free[:size].view(-1, rows, columns), free[size:]
                count = min(len(alike), -(-size // (_CPU_BATCH if stack.is_cpu else _BATCH)))
                factor = settings.factor(jobs[alike[0]].matrix)
                self._batches += [(batch, settings, factor) for batch in stack.tensor_split(count)]
            for at, (member, held, matrix, _) in enumerate(jobs[number] for number in alike):
                whole = None if stack is None else stack[at].view(sizes(matrix.region))
                self._exchange.add(matrix.region, held, self.directions[member.place], owner, whole)

    def orthogonalize(self, space: Workspace) -> None:
        """Replace the directions by their orthogonalized matrices, times the rate's factor."""
        self._exchange.gather()
        for batch, settings, factor in self._batches:
            dtype = settings.dtype_on(batch.device)
            orthogonalize_(batch, settings.steps, settings.eps, dtype, factor, space)
        self._exchange.scatter()


def _room(member: Member) -> int:
    return -(-local(member.param).numel() // _ALIGNED) * _ALIGNED


def rounds_for(members: Sequence[Member], replicas: Ranks) -> list[Round]:
    """`replicas` are the ranks on which plain parameters, and their gradients, are the same."""
    members = sorted(members, key=lambda member: tuple(member.param.shape))  # equal shapes share a batch
    found = [holders(member.name, member.param, replicas) for member in members]
    rounds = []
    for (_, device, dtype), alike in partition(
        (ranks.group, local(member.param).device, wide(member.param.dtype))
        for member, (ranks, _) in zip(members, found, strict=True)
    ):
        ranks = found[alike[0]][0]
        planned = list(_filled([(members[at], found[at][1]) for at in alike], ranks.size))
        directions = max(sum(map(_room, own)) for own, _ in planned)
        wholes = max(
            sum(job.matrix.rows * job.matrix.columns for job in jobs if job.owner == ranks.rank)
            for _, jobs in planned
        )
        scratch = [torch.zeros(size, dtype=dtype, device=device) for size in (directions, wholes)]
        rounds += [Round(ranks, own, jobs, scratch) for own, jobs in planned]
    return rounds


def _filled(
    members: list[tuple[Member, list[Region]]], ranks: int
) -> Iterator[tuple[list[Member], list[_Job]]]:
    """The members and the jobs of each round. A full round goes on until no rank would idle for long."""
    own: list[Member] = []
    jobs: list[_Job] = []
    loads, elements = [0] * ranks, 0
    for member, held in members:
        own.append(member)
        elements += torch.Size(sizes(held[0])).numel()  # the first shard is the largest
        for matrix in member.settings.matrices(member.name, member.param):
            # A rank that has all of a matrix need not be sent it.
            have = {region for region in set(held) if overlap(region, matrix.region) == matrix.region}
            able = [rank for rank, region in enumerate(held) if region in have or not have]
            owner = min(able, key=loads.__getitem__)
            loads[owner] += matrix.rows * matrix.columns * min(matrix.rows, matrix.columns)
            jobs.append(_Job(member, held, matrix, owner))
        if elements >= ROUND and (len(jobs) % ranks == 0 or len(jobs) > 2 * ranks):
            yield own, jobs
            own, jobs, loads, elements = [], [], [0] * ranks, 0
    if own:
        yield own, jobs
