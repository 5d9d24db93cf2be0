"""Weight decay, which Adam and SGD share."""

from __future__ import annotations

import torch
from torch import Tensor


def with_l2(gradient: Tensor, weight: Tensor, decay: float) -> Tensor:
    """Add the gradient of an L2 penalty. A decay of 0 adds nothing, even for an infinite weight."""
    if hasattr(decay, "device"):  # a tensor: branching on it would wait for a GPU
        penalty = weight * decay
        return torch.where(penalty.abs() > 0, gradient + penalty, gradient)
    return gradient + weight * decay if decay else gradient
