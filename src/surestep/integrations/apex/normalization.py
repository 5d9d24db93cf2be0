"""`apex.normalization`: torch's own layers, which have the same parameters and are fused by now."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

__all__ = ["FusedLayerNorm", "FusedLayerNormAffineFunction", "FusedRMSNorm"]


class _ApexArguments(nn.Module):
    def __init__(
        self,
        normalized_shape: Any,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        memory_efficient: bool = False,  # it chooses among Apex's implementations
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine)


class FusedLayerNorm(_ApexArguments, nn.LayerNorm):
    """torch's `LayerNorm`. `memory_efficient` changes nothing."""


class FusedRMSNorm(_ApexArguments, nn.RMSNorm):
    """torch's `RMSNorm`, with Apex's default `eps`. `memory_efficient` changes nothing."""


class FusedLayerNormAffineFunction:
    @staticmethod
    def apply(
        input: Tensor,
        weight: Tensor,
        bias: Tensor,
        normalized_shape: Any,
        eps: float,
        memory_efficient: bool = False,
    ) -> Tensor:
        """torch's `layer_norm`, with Apex's order of arguments."""
        return nn.functional.layer_norm(input, normalized_shape, weight, bias, eps)
