"""Sharded tensors (`DTensor`). Kernels work on the local shard, which is a plain tensor."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypeGuard

import torch
from torch import Tensor

from surestep.common.torch_private import local_shard, shard_like

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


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


def local_pairs(params: list[Tensor], gradients: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """This rank's part of each parameter, and the matching part of its gradient."""
    if not any_sharded(params):
        return params, gradients
    return list(map(local, params)), list(map(local, map(placed_like, params, gradients)))


def placed_like(param: Tensor, tensor: Tensor) -> Tensor:
    """`tensor`, cut as `param` is. Tensor parallelism leaves some gradients as partial sums."""
    if is_sharded(param) and is_sharded(tensor) and tensor.placements != param.placements:
        return tensor.redistribute(placements=param.placements)
    return tensor


@torch.no_grad()
def place_gradients(params: Iterable[Tensor]) -> None:
    for param in params:
        if param.grad is not None:
            param.grad = placed_like(param, param.grad)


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
