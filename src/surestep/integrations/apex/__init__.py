"""Apex's `amp` and fused optimizers, without Apex. Import them from here, or call `install()`."""

from surestep.integrations.apex import amp, optimizers

__all__ = ["amp", "optimizers"]
