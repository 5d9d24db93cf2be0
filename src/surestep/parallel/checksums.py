"""Checksums, by which ranks find the tensors in which they differ."""

from __future__ import annotations

import zlib

import torch
from torch import Tensor

from surestep.kernels.memory import is_plain


def checksum(tensor: Tensor) -> int | None:
    """Of the values of a plain, dense tensor. None for any other. It waits for the device."""
    wraps_others = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    if wraps_others or tensor.layout != torch.strided or tensor.is_quantized or tensor.is_meta:
        return None
    values = tensor.detach() if is_plain(tensor) else tensor.detach().as_subclass(Tensor)
    values = values.cpu().resolve_conj().resolve_neg().contiguous()
    return zlib.crc32(values.as_strided([values.numel()], [1]).view(torch.uint8).numpy().data)
