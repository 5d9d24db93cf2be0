"""Sharded tensors (`DTensor`). Kernels work on the local shard, which is a plain tensor."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping, Sequence
from operator import itemgetter
from typing import TYPE_CHECKING, Any, TypeGuard, cast

import torch
from torch import Tensor

from surestep.common.dtypes import wide
from surestep.common.torch_private import local_shard, set_shard, shard_like
from surestep.kernels.batched import batches
from surestep.kernels.choice import partition

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor, Placement

Pair = tuple[Tensor, Tensor | None]

BATCH = 1 << 23  # elements in one collective, which bounds the copies


def _kind() -> Any:
    """`DTensor`, which is slow to import. While it is not loaded, it is not in use."""
    return getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)


def is_sharded(value: object) -> TypeGuard[DTensor]:
    return type(value) is _kind()


def any_sharded(tensors: Iterable[Tensor]) -> bool:
    kind = _kind()
    return kind is not None and kind in set(map(type, tensors))


def local(tensor: Tensor) -> Tensor:
    return local_shard(tensor) if is_sharded(tensor) else tensor


def whole(tensor: Tensor) -> Tensor:
    """All of it, as a plain tensor. For a sharded one that is a collective, which autograd can follow."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def local_pairs(params: list[Tensor], gradients: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """This rank's part of each parameter, and the matching part of its gradient."""
    if not any_sharded(params):
        return params, gradients
    return list(map(local, params)), list(map(local, map(placed_like, params, gradients)))


def is_misplaced(param: Tensor, tensor: Tensor | None) -> bool:
    """Whether it is cut otherwise than `param`. Tensor parallelism leaves some gradients as partial sums."""
    return is_sharded(param) and is_sharded(tensor) and tensor.placements != param.placements


def placed_like(param: Tensor, tensor: Tensor) -> Tensor:
    """`tensor`, cut as `param` is."""
    if is_misplaced(param, tensor):
        return cast("DTensor", tensor).redistribute(placements=cast("DTensor", param).placements)
    return tensor


def placed_pairs(pairs: Sequence[Pair]) -> Sequence[Pair]:
    """Parameters and their gradients, each cut as its parameter is.

    Partial sums are added up in at least fp32, and many of them in one collective.
    """
    if not any_sharded(map(itemgetter(0), pairs)):
        return pairs
    found = {at: cast("DTensor", pair[1]) for at, pair in enumerate(pairs) if is_misplaced(*pair)}
    places, gradients, placed = list(found), list(found.values()), list(pairs)
    kinds = ((each.device_mesh, _partials(each), wide(each.dtype)) for each in gradients)
    with torch.no_grad():
        for (_, partials, _), rows in partition(kinds):
            for batch in batches(rows, gradients, BATCH):
                totals = [gradients[row] for row in batch]
                for row, total in zip(batch, _added_up(totals) if any(partials) else totals, strict=True):
                    param, _ = pairs[places[row]]
                    placed[places[row]] = param, placed_like(param, total)
    return placed


def _partials(tensor: DTensor) -> tuple[Placement | None, ...]:
    return tuple(how if how.is_partial() else None for how in tensor.placements)


def _added_up(tensors: Sequence[DTensor]) -> list[DTensor]:
    """They are partial in the same dimensions of one mesh. What comes back is replicated in those."""
    from torch.distributed.tensor import DTensor, Replicate

    mesh, parts = tensors[0].device_mesh, list(map(local, tensors))
    flat = torch.cat([part.flatten() for part in parts]).to(wide(parts[0].dtype))
    flat = DTensor.from_local(flat, mesh, [how or Replicate() for how in _partials(tensors[0])]).full_tensor()
    return [
        DTensor.from_local(
            total.view(part.shape),
            mesh,
            [Replicate() if how.is_partial() else how for how in tensor.placements],
            shape=tensor.shape,
            stride=torch.empty(tensor.shape, device="meta").stride(),
        )
        for tensor, part, total in zip(
            tensors, parts, flat.split(list(map(Tensor.numel, parts))), strict=True
        )
    ]


def place_gradients(params: Sequence[Tensor]) -> None:
    for param, placed in placed_pairs([(param, param.grad) for param in params]):
        if placed is not None and param.grad is not None and placed is not param.grad:
            param.grad = placed.to(param.grad.dtype)


def set_data(tensor: Tensor, value: Tensor) -> None:
    """`tensor.data = value`, for sharded tensors too."""
    if is_sharded(tensor):
        set_shard(tensor, value)
    else:
        tensor.data = value


def as_shard_of(param: Tensor, part: Tensor) -> Tensor:
    """This rank's `part` of a tensor that is cut as `param` is, as that tensor. It stays on its device."""
    return shard_like(param, part.detach()) if is_sharded(param) else part


def cut_like(param: Tensor | None, value: Any) -> Any:
    """`value`; or this rank's shard of it, if it is a whole tensor for a parameter that is sharded."""
    if not (is_sharded(param) and type(value) is Tensor and value.ndim and value.shape == param.shape):
        return value
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(value, param.device_mesh, param.placements, src_data_rank=None)


def exported(param: Tensor, state: Mapping[str, Any]) -> dict[str, Any]:
    """A parameter's local state as others expect it. A checkpoint would take plain tensors for replicas."""
    shape = local(param).shape
    return {
        key: as_shard_of(param, value)
        if key != "step" and type(value) is Tensor and value.shape == shape
        else value
        for key, value in state.items()
    }


def imported(param: Tensor, state: Mapping[str, Any]) -> dict[str, Any]:
    return {key: local(placed_like(param, value)) for key, value in state.items()}
