"""`apex.normalization`: torch's own layers, which have the same parameters and are fused by now."""

from __future__ import annotations

from typing import Any

from torch import nn

__all__ = ["FusedLayerNorm", "FusedRMSNorm"]


class FusedLayerNorm(nn.LayerNorm):
    """`memory_efficient` chooses among Apex's implementations, and changes nothing here."""

    def __init__(
        self,
        normalized_shape: Any,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        memory_efficient: bool = False,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine)


class FusedRMSNorm(nn.RMSNorm):
    """`memory_efficient` chooses among Apex's implementations, and changes nothing here."""

    def __init__(
        self,
        normalized_shape: Any,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        memory_efficient: bool = False,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine)
