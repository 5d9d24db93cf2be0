"""The helpers of `apex.fp16_utils` that scripts use beside `amp`."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from surestep.integrations.apex._models import convert
from surestep.integrations.apex._options import float_dtype

__all__ = ["convert_network", "to_python_float"]


def to_python_float(t: Any) -> Any:
    """The number in a one-element tensor or sequence."""
    return t.item() if hasattr(t, "item") else t[0]


def convert_network(network: nn.Module, dtype: torch.dtype) -> nn.Module:
    """Cast parameters and buffers in place, but keep batch and instance norms in fp32."""
    convert(network, float_dtype("dtype", dtype), keep_norms=True)
    return network
