"""`apex.optimizers`: NVIDIA's and Ascend's fused optimizers, on our kernels. They run on any device."""

from surestep.integrations.apex._fp16_optimizer import FusedFP16Optimizer as FP16_Optimizer
from surestep.integrations.apex.optimizers._ascend import (
    NpuFusedAdadelta,
    NpuFusedAdam,
    NpuFusedAdamW,
    NpuFusedLamb,
    NpuFusedRMSprop,
    NpuFusedRMSpropTF,
    NpuFusedSGD,
)
from surestep.integrations.apex.optimizers._nvidia import (
    FusedAdagrad,
    FusedAdam,
    FusedLAMB,
    FusedNovoGrad,
    FusedSGD,
)
from surestep.integrations.apex.optimizers.npu_fused_bert_adam import NpuFusedBertAdam

__all__ = [
    "FP16_Optimizer",
    "FusedAdagrad",
    "FusedAdam",
    "FusedLAMB",
    "FusedNovoGrad",
    "FusedSGD",
    "NpuFusedAdadelta",
    "NpuFusedAdam",
    "NpuFusedAdamW",
    "NpuFusedBertAdam",
    "NpuFusedLamb",
    "NpuFusedRMSprop",
    "NpuFusedRMSpropTF",
    "NpuFusedSGD",
]
