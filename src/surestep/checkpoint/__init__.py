"""Checkpoints. `schema.py` defines the format, `state.py` is a stepper's part of it, `files.py` the rest."""

from surestep.checkpoint.files import load, save

__all__ = ["load", "save"]
