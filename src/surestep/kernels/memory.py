"""Whether a kernel may walk a tensor's memory, and whether that still holds at the next update."""

from __future__ import annotations

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from surestep.common.torch_private import is_zero_tensor, tensor_guard

PLAIN_TYPES = (Tensor, nn.Parameter)  # a subclass may keep its values anywhere


def is_plain(tensor: Tensor) -> bool:
    return type(tensor) in PLAIN_TYPES and tensor.layout == torch.strided


def check_storage(tensor: Tensor, name: str = "a tensor") -> None:
    """Raise if a tensor reaches beyond its storage, as after `untyped_storage().resize_()`."""
    if not (is_plain(tensor) and (tensor.is_cpu or tensor.is_cuda) and tensor.numel()):
        return
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    needed = (tensor.storage_offset() + last + 1) * tensor.itemsize
    if needed > tensor.untyped_storage().nbytes() and not is_zero_tensor(tensor):
        raise RuntimeError(
            f"the storage of {name} has been freed or shrunk, so it cannot take part in an update"
        )


def traits(tensors: Sequence[Tensor]) -> list[list[Any]]:
    """All that decides how a kernel may walk these tensors, apart from where they are."""
    try:
        strides: list[Any] = list(map(Tensor.stride, tensors))
    except RuntimeError:  # compressed sparse tensors have none
        strides = [t.stride() if t.layout == torch.strided else None for t in tensors]
    reads = Tensor.numel, attrgetter("dtype"), type, attrgetter("device"), Tensor.is_neg, is_zero_tensor
    return [strides, *(list(map(read, tensors)) for read in reads)]


class Traits:
    """The traits that some tensors had. It keeps none of them alive."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._traits, self._count = traits(tensors), len(tensors)
        self._guard = tensor_guard(tensors) if all(map(is_plain, tensors)) else None

    def surely_fit(self, tensors: Sequence[Tensor]) -> bool:
        """A quick test, which may say no in error."""
        return self._guard is not None and len(tensors) == self._count and self._guard(*tensors)

    def fit(self, tensors: Sequence[Tensor], found: list[list[Any]]) -> bool:
        """The exact test, on what `traits` has found."""
        if found != self._traits:
            return False
        if self._guard is not None:  # it has tripped on something that does not matter here
            self._guard = tensor_guard(tensors)
        return True
