"""The two keys that every format starts with, and that are read before any other."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from surestep.checkpoint import schema
from surestep.errors import CheckpointError

# Raise it for any change that an earlier version would misread. A key that it can ignore is no such change.
FORMAT = 1

FILE, STATE = "surestep.save", "surestep.Stepper"  # the kinds, named for what makes them


def header(kind: str) -> dict[str, Any]:
    return {"kind": kind, "format": FORMAT}


def check(saved: Any, kind: str) -> None:
    """Raise unless `saved` is a whole record of this kind, in a format that this version reads."""
    check_format(saved, kind)
    schema.validate(saved, schema.File if kind == FILE else schema.State)


def check_format(saved: Any, kind: str) -> None:
    found = saved.get("kind") if isinstance(saved, Mapping) else None
    if not isinstance(found, str) or found != kind:
        raise CheckpointError(f"not made by {kind}{_advice(saved, found)}")
    if isinstance(number := saved.get("format"), int) and number > FORMAT:
        raise CheckpointError(
            f"in format {number}, but this version of surestep reads up to format {FORMAT}; upgrade surestep"
        )


def _advice(saved: Any, found: object) -> str:
    if isinstance(found, str) and found in (FILE, STATE):
        return f" but by {found}; give it to {'surestep.load' if found == FILE else 'load_state_dict'}"
    if isinstance(saved, Mapping) and "param_groups" in saved:
        return " but by an optimizer; give it to optimizer.load_state_dict"
    return "; to go on from another kind of checkpoint, load its parts into the model and the optimizer"
