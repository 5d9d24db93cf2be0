"""The options of a weight average, and the decay that they give each update."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from numbers import Integral, Real
from typing import Literal

_WARMUPS: dict[str | None, Callable[[float, int], float]] = {
    None: lambda decay, n: decay,
    "yolov5": lambda decay, n: decay * (1 - math.exp(-n / 2000)),
    "timm": lambda decay, n: min(decay, 1 - n ** (-2 / 3)),
    "diffusers": lambda decay, n: min(decay, n / (n + 9)) if n > 1 else 0.0,
}


def _is_decay(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and 0 <= float(value) <= 1


@dataclass(frozen=True)
class EMA:
    """An exponential moving average of the weights: average = d × average + (1 − d) × weight.

    Args:
        decay: d, or a function that gives it for n, which counts the applied updates after `start`, from 1.
        warmup: Lets d rise to a `decay` that is a number, as in the library of that name.
        start: For so many updates d is 0, so the average is the weights.
        buffers: Whether floating-point buffers, such as batch norm's statistics, are averaged or copied.
    """

    decay: float | Callable[[int], float] = 0.999
    _: KW_ONLY
    warmup: Literal["yolov5", "timm", "diffusers"] | None = None
    start: int = 0
    buffers: Literal["average", "copy"] = "average"

    def __post_init__(self) -> None:
        if not (isinstance(self.warmup, str | None) and self.warmup in _WARMUPS):
            raise ValueError(f"warmup={self.warmup!r}: unknown; use one of {', '.join(map(repr, _WARMUPS))}")
        if callable(self.decay):
            if self.warmup:
                raise ValueError(f"warmup={self.warmup!r}: decay is a function; put the warm-up into that")
        elif not _is_decay(self.decay):
            raise ValueError(f"decay={self.decay!r}: must be a number from 0 to 1, or a function of n")
        elif self.decay == 1 and not self.warmup:
            raise ValueError(f"decay={self.decay!r}: the average would never move; try 0.999")
        if not isinstance(self.start, Integral) or isinstance(self.start, bool) or self.start < 0:
            raise ValueError(f"start={self.start!r}: must be a number of updates, an int from 0 up")
        if self.buffers not in ("average", "copy"):
            raise ValueError(f"buffers={self.buffers!r}: must be 'average' or 'copy'")


def decay_at(ema: EMA, n: int) -> float:
    """d for the n-th update after the start."""
    if n < 1:
        return 0.0
    if not callable(ema.decay):
        return _WARMUPS[ema.warmup](float(ema.decay), n)
    if not _is_decay(decay := ema.decay(n)):
        raise ValueError(
            f"ema: its decay function gave {decay!r} for n={n}; it must give a number from 0 to 1"
        )
    return float(decay)


def ema_of(ema: object) -> EMA | None:
    """An `ema` argument, checked."""
    if ema is None or isinstance(ema, EMA):
        return ema
    if not (isinstance(ema, Real) and _is_decay(ema) and ema < 1):
        raise ValueError(
            f"ema={ema!r}: must be a decay from 0 to below 1, such as 0.999, a surestep.EMA or None"
        )
    return EMA(float(ema))
