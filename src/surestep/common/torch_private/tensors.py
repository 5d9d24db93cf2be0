"""Tensors, their storage, and the devices that they are on."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, cast

import torch
from torch import Tensor

# How many times a tensor has been written in place.
version: Callable[[Tensor], int] = attrgetter("_version")


def set_version(tensor: Tensor, number: int) -> None:
    """For writes that have been taken back, so that a graph which saved the tensor still accepts it."""
    torch._C._autograd._unsafe_set_version_counter((tensor,), (number,))


# Whether it is all zeros and has no memory, as the gradient of `sgn` is. It cannot be written to.
is_zero_tensor: Callable[[Tensor], bool] = Tensor._is_zerotensor


def is_alias(tensor: Tensor) -> bool:
    """Whether another tensor holds its storage. A view that says so, as of a bucket of DDP's, is no alias."""
    storage = tensor.untyped_storage()  # which is one user more
    return torch._C._storage_Use_Count(storage._cdata) > 2 and not tensor._is_view()


def exchange_contents(first: Tensor, second: Tensor) -> None:
    """Each object becomes the other tensor: its data, `.grad` and place in a graph. Attributes stay.

    Unlike `torch.utils.swap_tensors`, this allows graphs that hold them. It refuses weak references.
    """
    torch._C._swap_tensor_impl(first, second)


def move_storage(tensor: Tensor, memory: torch.UntypedStorage) -> None:
    """Point the tensor, and every alias of it, at other memory of the same size. Nothing is copied."""
    if not hasattr(memory, "_swap_data_ptr_"):
        raise RuntimeError(f"torch {torch.__version__} cannot move a tensor with its aliases; upgrade it")
    cast(Any, tensor.untyped_storage())._swap_data_ptr_(memory)


def sparse_values(tensor: Tensor) -> Tensor:
    """The stored values of a sparse COO tensor, coalesced or not."""
    return tensor._values()


def tensor_guard(tensors: Sequence[Tensor]) -> Callable[..., bool] | None:
    """A quick test that as many tensors are like these dense ones in class, dtype, device, shape and strides.

    It also tells negative views and zero tensors apart. It holds none of them, and may say no in error.
    None if this torch has no such test.
    """
    try:
        guards = torch._C._dynamo.guards.TensorGuards  # type: ignore[attr-defined]
        check = guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    except (AttributeError, TypeError):
        return None
    return cast(Callable[..., bool], check)


def cards_in_use() -> list[int]:
    """Those on which this process has a context. Making one takes hundreds of megabytes."""
    return [at for at in range(torch.cuda.device_count()) if cast(Any, torch._C)._cuda_hasPrimaryContext(at)]
