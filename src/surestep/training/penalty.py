"""Gradients that become part of the loss, computed under the loss scale."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from surestep.common.dtypes import wide


def _all_finite(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    values = [
        tensor.detach().coalesce().values() if tensor.is_sparse else tensor.detach() for tensor in tensors
    ]
    flags = [value.isfinite().all().to(device) for value in values]
    return torch.stack([torch.ones((), dtype=torch.bool, device=device), *flags]).all()


def _like(scale: Tensor, tensor: Tensor) -> Tensor:
    return scale.to(tensor.real.dtype if tensor.is_complex() else tensor.dtype).to(tensor.device)


@torch.enable_grad()  # the scale is one more node of the graph, even where the caller records none
def scaled_grad(
    outputs: Tensor | Sequence[Tensor], inputs: Any, scale: Tensor, options: dict[str, Any]
) -> tuple[tuple[Any, ...], Tensor]:
    """`torch.autograd.grad`, and whether it overflowed: finite outputs gave a gradient that is not."""
    if isinstance(inputs, Mapping):
        raise ValueError("inputs: got a mapping; give a tensor or a sequence, such as its values()")
    outputs = [outputs] if isinstance(outputs, Tensor) else list(outputs)
    widened = [output.to(wide(output.dtype)) for output in outputs]
    scaled = torch.autograd.grad([output * _like(scale, output) for output in widened], inputs, **options)

    def unscaled(gradient: Tensor | None) -> Tensor | None:
        if gradient is None:
            return None
        # Back in fp16, it would lose the small values that the scale was there to keep.
        dtype = torch.float32 if gradient.dtype == torch.float16 else gradient.dtype
        full = gradient.to(wide(gradient.dtype))
        return (full / _like(scale, full)).to(dtype)

    present = [gradient for gradient in scaled if gradient is not None]
    overflow = _all_finite(outputs, scale.device) & ~_all_finite(present, scale.device)
    return tuple(map(unscaled, scaled)), overflow
