"""`apex.fp16_utils`: `FP16_Optimizer`, and helpers for a script that casts its model itself."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from surestep.host_api import RunningNorm
from surestep.integrations.apex._fp16_optimizer import FP16_Optimizer
from surestep.integrations.apex._models import convert
from surestep.integrations.apex._options import float_dtype
from surestep.integrations.apex.apex_C import flatten, unflatten

__all__ = [
    "BN_convert_float",
    "FP16_Optimizer",
    "convert_network",
    "master_params_to_model_params",
    "model_grads_to_master_grads",
    "network_to_half",
    "prep_param_lists",
    "to_python_float",
    "tofp16",
]


def to_python_float(t: Any) -> Any:
    """The number in a one-element tensor or sequence."""
    return t.item() if hasattr(t, "item") else t[0]


def convert_network(network: nn.Module, dtype: torch.dtype) -> nn.Module:
    """Cast parameters and buffers in place, but keep batch and instance norms in fp32."""
    convert(network, float_dtype("dtype", dtype), keep_norms=True)
    return network


def BN_convert_float(module: nn.Module) -> nn.Module:
    """Cast the batch and instance norms back to fp32, in place."""
    for layer in module.modules():
        if isinstance(layer, RunningNorm):
            layer.float()
    return module


class tofp16(nn.Module):
    """Casts its input to fp16."""

    def forward(self, input: Tensor) -> Tensor:
        return input.half()


def network_to_half(network: nn.Module) -> nn.Sequential:
    """The network as `convert_network` casts it to fp16, behind a layer that casts its input."""
    return nn.Sequential(tofp16(), convert_network(network, torch.float16))


def prep_param_lists(model: nn.Module, flat_master: bool = False) -> tuple[list[Tensor], list[Tensor]]:
    """The trained parameters, and fp32 copies for an optimizer: with `flat_master`, one vector of all."""
    params: list[Tensor] = [param for param in model.parameters() if param.requires_grad]
    copies = [param.detach().to(torch.float32, copy=True) for param in params]
    return params, [nn.Parameter(each) for each in ([flatten(copies)] if flat_master else copies)]


@torch.no_grad()
def model_grads_to_master_grads(
    model_params: Sequence[Tensor], master_params: Sequence[Tensor], flat_master: bool = False
) -> None:
    """Give the masters fp32 copies of the gradients."""
    gradients = [param.grad for param in model_params]
    if flat_master:
        gradients = [flatten([torch.zeros_like(p) if p.grad is None else p.grad for p in model_params])]
    for master, gradient in zip(master_params, gradients, strict=True):
        master.grad = None if gradient is None else gradient.to(master.dtype, copy=True)


@torch.no_grad()
def master_params_to_model_params(
    model_params: Sequence[Tensor], master_params: Sequence[Tensor], flat_master: bool = False
) -> None:
    """Round the masters into the weights."""
    masters = unflatten(master_params[0], model_params) if flat_master else master_params
    for param, master in zip(model_params, masters, strict=True):
        param.copy_(master)
