"""What an update tells the user."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

from surestep.errors import listing, printable

_CAUSES = {
    "gradient": "a gradient was not finite",
    "loss": "the loss was not finite",
    "empty": "every micro-batch had weight 0",
    "spike": "the gradient norm spiked",
}


def cause(reason: str, culprits: list[str]) -> str:
    return _CAUSES[reason] + (f" ({listing(culprits)})" if culprits else "")


class Outcome:
    """The result of `guarded_step`. On a GPU, the first field that is read waits for the update."""

    applied: bool
    grad_norm: float
    """The norm of the true gradient, before clipping."""
    culprits: list[str]
    """The parameters whose gradient was not finite. After a spike, up to three with the largest norms."""

    _fields: ClassVar[tuple[str, ...]] = ("applied", "grad_norm", "culprits")

    def __init__(self, read: Callable[[], dict[str, Any]]) -> None:
        self._read = read

    if not TYPE_CHECKING:  # or a type checker would accept every misspelt field

        def __getattr__(self, name):
            if name not in self._fields or "_read" not in vars(self):
                raise AttributeError(f"{type(self).__name__} has no field {name!r}")
            settle(self)
            return getattr(self, name)

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._fields}

    def __bool__(self) -> bool:
        raise TypeError("an Outcome is neither true nor false; test outcome.applied")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{k}={v!r}' for k, v in self.__getstate__().items())})"


def settle(outcome: Outcome) -> None:
    """Read the fields from the device now, if that has not been done."""
    if "_read" in vars(outcome):
        vars(outcome).update(outcome._read())
        del outcome._read  # and the tensors that it holds


class Report(Outcome):
    """The result of a window. It is always true, so that `if report := stepper.step(loss)` sees skips too."""

    updates: int
    """Applied updates so far, this one included."""
    reason: str | None
    """Why it was skipped: "loss", "gradient", "spike" or "empty"."""
    loss: float
    """The weighted mean over the window."""
    weight: float
    micro_batches: int
    loss_scale: float
    lr: list[float]
    """The rate of each group of each optimizer, as this update used it."""
    replays: int
    """How often `run` ran the window again after an overflow."""
    metrics: dict[str, float]
    """The weighted mean of each value that was given to `Stepper.log`."""
    dropped: int = 0
    """The micro-batches of all ranks that `run` found guilty, and gave to `quarantine`."""

    _fields = (
        "updates",
        *Outcome._fields,
        "reason",
        "loss",
        "weight",
        "micro_batches",
        "loss_scale",
        "lr",
        "replays",
        "metrics",
        "dropped",
    )

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            if name != "metrics":
                return super().__getattr__(name)
            settle(self)
            return vars(self).setdefault(name, {})  # a report that release 0.1.0 stored has none

    def __bool__(self) -> bool:
        return True

    def __str__(self) -> str:
        scale = f"  scale {self.loss_scale:g}" if self.loss_scale != 1 else ""
        scale += f"  replays {self.replays}" if self.replays else ""
        scale += f"  dropped {self.dropped}" if self.dropped else ""
        if self.reason:
            why = cause(self.reason, self.culprits)
            norm = f"  grad norm {self.grad_norm:.3g}" if self.reason == "spike" else ""
            return f"update {self.updates + 1} skipped: {why}  loss {self.loss:.4g}{norm}{scale}"
        scale += (
            f"  left alone for a gradient that is not finite: {listing(self.culprits)}"
            if self.culprits
            else ""
        )
        known = [rate for rate in self.lr if not math.isnan(rate)] or [math.nan]  # a group may have no rate
        low, high = min(known), max(known)
        rates = f"{high:.3g}" + (f" (lowest group {low:.3g})" if low < high else "")
        means = "".join(f"  {printable(name)} {mean:.4g}" for name, mean in self.metrics.items())
        return (
            f"update {self.updates}  loss {self.loss:.4g}{means}  grad norm {self.grad_norm:.3g}  "
            f"lr {rates}{scale}"
        )

    def as_dict(self) -> dict[str, Any]:
        """The fields as strict JSON: None stands for a number that is not finite."""
        return {name: strict(value) for name, value in self.__getstate__().items()}


def strict(value: Any) -> Any:
    """`value` with None for each number that is not finite."""
    if isinstance(value, dict):
        return {name: strict(each) for name, each in value.items()}
    if isinstance(value, list):
        return list(map(strict, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
