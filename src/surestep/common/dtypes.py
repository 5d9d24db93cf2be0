"""The half dtypes, and the dtype in which their values are worked on."""

from __future__ import annotations

from functools import cache

import torch

HALF = (torch.float16, torch.bfloat16)


def wide(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which values of `dtype` are summed and updated."""
    return torch.float32 if dtype in HALF else dtype


@cache
def fast_at_bf16(device: torch.device) -> bool:
    """Whether the device has instructions for bf16 matrix products. Without them, torch emulates those."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    if device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    features = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
    return any(map(features.get, ("amx_bf16", "avx512_bf16")))
