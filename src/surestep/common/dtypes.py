"""The half dtypes, and the dtype in which their values are worked on."""

from __future__ import annotations

import torch

HALF = (torch.float16, torch.bfloat16)


def wide(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which values of `dtype` are summed and updated."""
    return torch.float32 if dtype in HALF else dtype
