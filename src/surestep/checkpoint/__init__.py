"""Checkpoints. `schema.py` defines the format, `state.py` is a stepper's part of it, `files.py` the rest."""
