"""The parts of `apex.contrib` that training scripts use."""

from surestep.integrations.apex.contrib import clip_grad, combine_tensors, optimizers, xentropy

__all__ = ["clip_grad", "combine_tensors", "optimizers", "xentropy"]
