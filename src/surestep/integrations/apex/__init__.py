"""Apex's `amp` and fused optimizers, without Apex. Import them from here, or call `install()`."""

from surestep.integrations.apex import amp, fp16_utils, normalization, optimizers, parallel
from surestep.integrations.apex._install import install

__all__ = ["amp", "fp16_utils", "install", "normalization", "optimizers", "parallel"]
