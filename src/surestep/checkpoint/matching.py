"""Matching what was saved with what is here, by name."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from surestep.common.fabric import FORWARD_CHILD
from surestep.common.names import state_names
from surestep.errors import CheckpointError, listing

Shapes = Mapping[str, Sequence[int] | None]

_MOST = 20  # names of each kind in a message


def shapes(values: Mapping[str, Any]) -> dict[str, Sequence[int] | None]:
    return {name: value.shape if isinstance(value, Tensor) else None for name, value in values.items()}


def match(what: str, here: Shapes, saved: Shapes) -> None:
    """Raise unless both have the same names, with the same shapes."""
    faults = {
        "missing": [name for name in here if name not in saved],
        "unexpected": [name for name in saved if name not in here],
        "reshaped": [
            f"{name} ({tuple(old)} saved, {tuple(new)} here)"
            for name, new in here.items()
            if new is not None and (old := saved.get(name)) is not None and tuple(old) != tuple(new)
        ],
    }
    if any(faults.values()):
        lines = "".join(f"\n  {kind}: {listing(names, _MOST)}" for kind, names in faults.items() if names)
        raise CheckpointError(f"does not match {what}; build the run as it was when it was saved{lines}")


def match_kinds(what: str, here: Sequence[str], saved: Sequence[Mapping[str, Any]]) -> None:
    if (kinds := [each["kind"] for each in saved]) != list(here):
        raise CheckpointError(
            f"saved with the {what} {kinds}, but the stepper has {list(here)}; give it the same, in order"
        )


class Names:
    """The names of a model's parameters and buffers.

    A tied tensor is saved under its first name, and which that is changes with the order of the layers.
    """

    def __init__(self, model: nn.Module) -> None:
        named = dict(model.named_parameters(remove_duplicate=False))
        tensors: dict[str, Tensor] = {**named, **dict(model.named_buffers(remove_duplicate=False))}
        self.tensors = dict(zip(state_names(model, list(tensors)), tensors.values(), strict=True))
        self.of: dict[Tensor, str] = {}
        for name, tensor in self.tensors.items():
            self.of.setdefault(tensor, name)

    def current(self, name: str) -> str:
        if name not in self.tensors:  # release 0.1.0 saved Fabric's wrapper in the names
            name = name.replace(f"{FORWARD_CHILD}.", "")
        return self.of[self.tensors[name]] if name in self.tensors else name

    def rekeyed(self, saved: Mapping[str, Any]) -> dict[str, Any]:
        renamed: dict[str, Any] = {}
        for name, value in saved.items():
            # Two that were saved apart and are tied here must not pass for one.
            current = self.current(name)
            renamed[name if current in saved else current] = value
        return renamed
