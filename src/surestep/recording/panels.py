"""Which line charts a page has, and which curves of its runs go into each."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from surestep.recording.history import Floats, History

LOSS, NORM, SCALE, RATE = "Loss", "Gradient norm", "Loss scale", "Learning rate"

_VALIDATION = re.compile(r"^(val|valid|validation|eval|test)[_/]")


class Run(NamedTuple):
    name: str
    history: History


class Curve(NamedTuple):
    run: int
    name: str
    style: Literal["noisy", "plain", "steps", "minor", "limit", "points"]
    x: Floats
    y: Floats

    @property
    def known(self) -> Floats:
        return self.y[~np.isnan(self.y)]


@dataclass
class Panel:
    title: str
    logged: bool  # whether the title is a name of the user's
    curves: list[Curve] = field(default_factory=list)

    @property
    def constant(self) -> bool:
        """Whether words say as much as a chart. The loss and the norm always get one, for the skips."""
        flat = all((curve.known == curve.known[:1]).all() for curve in self.curves)
        return flat and (self.logged or self.title not in (LOSS, NORM))


def panels(runs: Sequence[Run]) -> list[Panel]:
    """What the user logged stands after the loss and the gradient norm."""
    own = {title: Panel(title, logged=False) for title in (LOSS, NORM, SCALE, RATE)}
    logged: dict[str, Panel] = {}
    for run, (_, history) in enumerate(runs):
        for title, curve in _own_curves(run, history):
            own[title].curves.append(curve)
        for name, series in history.metrics.items():
            logged.setdefault(name, Panel(name, logged=True)).curves.append(
                Curve(run, name, "noisy", *series)
            )
    trained = logged | {"loss": own[LOSS]}
    for run, (_, history) in enumerate(runs):
        for name, series in history.values.items():
            panel = trained.get(validated(name)) or logged.setdefault(name, Panel(name, logged=True))
            panel.curves.append(Curve(run, name, "points", *series))
    return [own[LOSS], own[NORM], *logged.values(), own[SCALE], own[RATE]]


def validated(name: str) -> str:
    """The training metric that a recorded name is drawn with: "loss" for "val_loss"."""
    return _VALIDATION.sub("", name)


def _own_curves(run: int, history: History) -> Iterator[tuple[str, Curve]]:
    """The loss and the gradient norm are those of applied updates only."""
    windows = history.windows
    x, applied = windows.number, windows.applied > 0
    yield LOSS, Curve(run, "loss", "noisy", x, np.where(applied, windows.loss, np.nan))
    yield NORM, Curve(run, "norm", "noisy", x, np.where(applied, windows.grad_norm, np.nan))
    if not np.isnan(windows.clip_norm).all():
        yield NORM, Curve(run, "clip_norm", "limit", x, windows.clip_norm)
    yield SCALE, Curve(run, "scale", "steps", x, windows.loss_scale)
    several = (windows.lowest_lr < windows.highest_lr).any()
    yield RATE, Curve(run, "highest group" if several else "rate", "plain", x, windows.highest_lr)
    if several:
        yield RATE, Curve(run, "lowest group", "minor", x, windows.lowest_lr)
