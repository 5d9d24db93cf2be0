"""Apex's `amp` and fused optimizers, without Apex. Import them from here, or call `install()`."""

from surestep.integrations.apex import (
    amp,
    amp_C,
    apex_C,
    contrib,
    fp16_utils,
    multi_tensor_apply,
    normalization,
    optimizers,
    parallel,
)
from surestep.integrations.apex._install import install

__all__ = [
    "amp",
    "amp_C",
    "apex_C",
    "contrib",
    "fp16_utils",
    "install",
    "multi_tensor_apply",
    "normalization",
    "optimizers",
    "parallel",
]
