"""`apex.contrib.xentropy`: torch's cross entropy, under Apex's signature."""

from __future__ import annotations

import torch
from torch import Tensor, nn

__all__ = ["SoftmaxCrossEntropyLoss"]


class SoftmaxCrossEntropyLoss:
    @staticmethod
    def apply(
        logits: Tensor,
        labels: Tensor,
        smoothing: float = 0.0,
        padding_idx: int = 0,
        half_to_float: bool = False,
    ) -> Tensor:
        """Each row's loss, computed in at least fp32. It is 0 where the label is `padding_idx`."""
        wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
        losses = nn.functional.cross_entropy(
            wide, labels, ignore_index=padding_idx, reduction="none", label_smoothing=smoothing
        )
        return losses if half_to_float else losses.to(logits.dtype)
