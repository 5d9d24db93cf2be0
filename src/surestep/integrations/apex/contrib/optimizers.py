"""`apex.contrib.optimizers`: where NVIDIA moved its first Adam, and the wrapper that was made for it."""

from surestep.integrations.apex.optimizers import FP16_Optimizer
from surestep.integrations.apex.optimizers._nvidia import EarlyFusedAdam as FusedAdam

__all__ = ["FP16_Optimizer", "FusedAdam"]
