"""fairseq's `FP16Optimizer` on the fused kernels. It also works without fairseq, from a `Namespace`."""

from surestep.integrations.fairseq.fp16_optimizer import FP16Optimizer
from surestep.integrations.fairseq.scaler import DynamicLossScaler

__all__ = ["DynamicLossScaler", "FP16Optimizer"]
