"""Which tensors of a model are quantized. A float dtype may be only the container of packed codes."""

from __future__ import annotations

import torch
from torch import Tensor, nn

_LAYER_MARKS = "quant_state", "quant_config"  # on a layer whose packed weight is a plain parameter


def quantized(model: nn.Module) -> set[Tensor]:
    """The quantized weights, and the scales and tables beside them. Only their layers may convert these."""
    found: set[Tensor] = set()
    for module in model.modules():
        params = dict(module.named_parameters(recurse=False))
        if codes := [param for param in params.values() if _holds_codes(param) or _packed_by(module, param)]:
            beside = {**params, **dict(module.named_buffers(recurse=False))}
            found.update(codes, (t for name, t in beside.items() if name != "bias" and not t.requires_grad))
    return found


def _holds_codes(tensor: Tensor) -> bool:
    if hasattr(tensor, "__tensor_flatten__"):  # its dtype is that of the values that it stands for
        parts = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        return any(
            isinstance(part, Tensor) and (_is_code(part.dtype) or _holds_codes(part)) for part in parts
        )
    return hasattr(tensor, "quant_type") or (tensor.ndim > 1 and _is_code(tensor.dtype))


def _is_code(dtype: torch.dtype) -> bool:
    return dtype == torch.int32 or (dtype.itemsize == 1 and dtype != torch.bool)


def _packed_by(module: nn.Module, param: Tensor) -> bool:
    """Whether a linear layer says that it is quantized, and this matrix is smaller than its weight."""
    own = vars(module)
    if param.requires_grad or param.ndim < 2 or all(own.get(mark) is None for mark in _LAYER_MARKS):
        return False
    return bool(param.numel() < own.get("in_features", 0) * own.get("out_features", 0))
