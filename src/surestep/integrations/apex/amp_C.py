"""The functions of Apex's `amp_C` that scripts call, as torch's operations.

Each takes a chunk size, which changes nothing, and a flag, which it sets to 1 if an input is not finite.
None of them waits for the device.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

__all__ = ["multi_tensor_axpby", "multi_tensor_l2norm", "multi_tensor_scale"]

Lists = Sequence[Sequence[Tensor]]


def _checked_norms(tensors: Sequence[Tensor], flag: Tensor) -> Tensor:
    """In float64 where there is one: a CPU's fp32 sum of many squares is off by percents."""
    if not tensors:
        return flag.new_zeros(0, dtype=torch.float32)
    dtype = torch.float64 if tensors[0].device.type in ("cpu", "cuda") else torch.float32
    norms = torch.stack(torch._foreach_norm(list(tensors), 2, dtype=dtype))
    flag.masked_fill_(~norms.isfinite().all(), 1)
    return norms


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


@torch.no_grad()
def multi_tensor_l2norm(
    chunk_size: int, noop_flag: Tensor, tensor_lists: Lists, per_tensor: bool | None = None
) -> tuple[Tensor, Tensor]:
    """The joint norm of the one list, as a vector of one number; and with `per_tensor`, each one's norm."""
    (tensors,) = tensor_lists
    norms = _checked_norms(tensors, noop_flag)
    return norms.norm().float().view(1), (norms if per_tensor else norms[:0]).float()


@torch.no_grad()
def multi_tensor_scale(
    chunk_size: int, noop_flag: Tensor, tensor_lists: Lists, scale: float | Tensor
) -> None:
    """Write `scale` times each tensor of the first list into its partner in the second."""
    pairs = list(zip(*tensor_lists, strict=True))
    _checked_norms(tensor_lists[0], noop_flag)
    factor = scale.squeeze() if isinstance(scale, Tensor) else scale
    for source, target in pairs:
        target.copy_(_wide(source) * factor)


@torch.no_grad()
def multi_tensor_axpby(
    chunk_size: int, noop_flag: Tensor, tensor_lists: Lists, a: float, b: float, arg_to_check: int
) -> None:
    """Write a x + b y into the third list. The flag looks at x for 0, at y for 1, and at both for -1."""
    triples = list(zip(*tensor_lists, strict=True))
    for at in 0, 1:
        if arg_to_check in (at, -1):
            _checked_norms(tensor_lists[at], noop_flag)
    for x, y, target in triples:
        target.copy_(torch.add(_wide(x) * a, y, alpha=b))
