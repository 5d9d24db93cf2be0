"""What the core asks of a way to take a micro-batch's gradients, and the ordinary way."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch import Tensor

if TYPE_CHECKING:
    from surestep.training.core import Core


class Intake:
    """Leaves the gradients in `.grad`, where autograd puts them."""

    mode: str | None = None  # the value of the stepper's argument that chose it
    releases = False  # its backward passes are part of the update, so nothing may come between the two

    def check(self, core: Core) -> None:
        """Refuse what it cannot be combined with. The first call comes before the model is cast."""

    def attach(self, core: Core) -> None:
        """Called once the core is built."""

    def admit(self, core: Core, options: dict[str, Any]) -> None:
        """Refuse a micro-batch, with the options of its backward pass. An open window stays as it is."""

    def add(self, core: Core, loss: Tensor, weight: float | Tensor, options: dict[str, Any]) -> None:
        """Add a micro-batch to the open window."""
        core.window.add(loss, weight, core.scaler.scale, options)

    def before_close(self, core: Core) -> None:
        """Called when the window is about to be closed."""
