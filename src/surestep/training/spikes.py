"""The spike guard: its options, and the history of gradient norms that sets each update's limit.

The rule uses medians of logarithms. A mean and a variance would be inflated by the first updates of a run,
and by the spikes themselves. The host knows every earlier norm by the time of the next update, so the limit
reaches the device as a plain number.
"""

from __future__ import annotations

import math
from bisect import bisect_left, insort
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

from torch import Tensor

from surestep.common.transfer import Readback
from surestep.errors import count, log
from surestep.kernels.records import NO_LIMIT, SpikeLimit
from surestep.report import Report
from surestep.training.window import Totals

_SIGMA = 1.4826  # a normal distribution's standard deviation, over its median absolute deviation
_LARGEST_EXPONENT = 700.0  # `math.exp` raises a little above it


@dataclass(frozen=True, kw_only=True)
class SpikeGuard:
    """Skips an update whose gradient norm is far above those of the last ones.

    Args:
        deviations: A spike's log norm is more than so many robust standard deviations above the median.
        ratio: Its norm is also more than so many times the median.
        history: How many applied updates are remembered.
        warmup: Nothing is a spike until so many are.
        patience: After so many spikes in a row the next is applied, and starts a new history.
    """

    deviations: float = 6.0
    ratio: float = 2.0
    history: int = 128
    warmup: int = 32
    patience: int = 8

    def __post_init__(self) -> None:
        for name, least in ("deviations", 0), ("ratio", 1):
            value = getattr(self, name)
            if isinstance(value, bool) or not (isinstance(value, Real) and least <= float(value) < math.inf):
                raise ValueError(f"{name}={value!r}: must be a finite number, from {least} up")
        for name in "history", "warmup", "patience":
            count(name, getattr(self, name))
        if self.warmup > self.history:
            raise ValueError(
                f"warmup={self.warmup!r}: a history of {self.history} never holds so many norms, so the "
                "guard would never start; lower warmup, or raise history"
            )


def guard_of(spikes: object) -> SpikeGuard | None:
    """A `spikes` argument, checked."""
    if spikes is None or isinstance(spikes, bool):
        return SpikeGuard() if spikes else None
    if not isinstance(spikes, SpikeGuard):
        raise ValueError(f"spikes={spikes!r}: must be True, False or a surestep.SpikeGuard")
    return spikes


def _median(ordered: list[float]) -> float:
    return (ordered[len(ordered) // 2] + ordered[(len(ordered) - 1) // 2]) / 2


def _median_distance(ordered: list[float], middle: float) -> float:
    """The median of |x − middle|, by bisection: the nearer half of the values is a run of `ordered`."""
    size, start = (len(ordered) + 1) // 2, 0
    last = len(ordered) - size
    while start < last:
        at = (start + last) // 2
        if middle - ordered[at] > ordered[at + size] - middle:
            start = at + 1
        else:
            last = at
    inside = max(middle - ordered[start], ordered[start + size - 1] - middle)
    if len(ordered) % 2:
        return inside
    below = middle - ordered[start - 1] if start else math.inf
    above = ordered[start + size] - middle if start + size < len(ordered) else math.inf
    return (inside + min(below, above)) / 2


class NoSpikes:
    """What a stepper asks of its guard, with the answers of one that has none."""

    exists = False
    streak = 0  # spikes since the last applied update
    usual_accumulate = 1  # a full window is at least so long, where a trainer shortens `accumulate`

    def limit(self, totals: Totals, accumulate: int) -> SpikeLimit:
        """For the window that was just closed. The last update must have been counted."""
        return NO_LIMIT

    def limit_for(self, micro_batches: int, accumulate: int) -> SpikeLimit:
        """For the mean gradient of so many micro-batches."""
        return NO_LIMIT

    def before_hooks(self, norm: float) -> None:
        """Gradient hooks are going to run, so the report will not have the norm that was judged."""

    def count(self, report: Report) -> None:
        """Follow the update whose `limit` was asked for last."""

    def state(self) -> dict[str, Any] | None:
        return None

    def load(self, saved: Mapping[str, Any] | None) -> None:
        """Go on from a `state`."""


class Spikes(NoSpikes):
    exists = True

    def __init__(self, guard: SpikeGuard, mean: bool, ranks: int) -> None:
        self._guard, self._mean, self._ranks = guard, mean, ranks
        # Of the last window: its norm before hooks, and a limit that was waived, with its `counted`.
        self._before_hooks: float | None = None
        self._waived: tuple[SpikeLimit, float | Readback] | None = None
        self.load(None)

    def limit(self, totals: Totals, accumulate: int) -> SpikeLimit:
        self._before_hooks = self._waived = None
        if self._norm == math.inf:
            return NO_LIMIT
        counted, weight = totals.weighty, 1.0 if self._mean else totals.weight
        limit = SpikeLimit(self._norm, self._full(accumulate), counted, weight)
        if self.streak < self._guard.patience:
            return limit
        self._waived = limit, Readback(counted.view(1)) if isinstance(counted, Tensor) else counted
        return NO_LIMIT

    def limit_for(self, micro_batches: int, accumulate: int) -> SpikeLimit:
        if self.streak >= self._guard.patience:
            return NO_LIMIT
        return SpikeLimit(self._norm, self._full(accumulate), micro_batches)

    def _full(self, accumulate: int) -> int:
        return self._ranks * max(accumulate, self.usual_accumulate)

    def before_hooks(self, norm: float) -> None:
        self._before_hooks = norm

    def count(self, report: Report) -> None:
        if not report.applied:
            self.streak += report.reason == "spike"
            return
        norm = report.grad_norm if self._before_hooks is None else self._before_hooks
        norm = norm if self._mean else norm / report.weight
        if self._was_spared(norm):
            log.warning(
                "update %d is applied although its gradient norm, %.3g, follows %d spikes in a row: the "
                "level has changed from about %.3g, and the spike guard starts a new history",
                *(report.updates, norm, self.streak, math.exp(_median(self._sorted))),
            )
            self.load(None)
        self.streak = 0
        if 0 < norm < math.inf:
            self._remember(math.log(norm))
            self._set_norm()

    def _was_spared(self, norm: float) -> bool:
        """Whether the update was applied only since the guard had run out of patience."""
        if self._waived is None:
            return False
        limit, counted = self._waived
        counted = counted.wait()[0] if isinstance(counted, Readback) else counted
        return norm > limit._replace(counted=counted, weight=1.0).value()

    def _remember(self, logarithm: float) -> None:
        if len(self._logs) == self._guard.history:
            del self._sorted[bisect_left(self._sorted, self._logs.popleft())]
        self._logs.append(logarithm)
        insort(self._sorted, logarithm)

    def _set_norm(self) -> None:
        """The limit for a full window."""
        guard, self._norm = self._guard, math.inf
        if len(self._logs) >= guard.warmup:
            middle = _median(self._sorted)
            margin = max(
                guard.deviations * _SIGMA * _median_distance(self._sorted, middle), math.log(guard.ratio)
            )
            self._norm = math.exp(min(middle + margin, _LARGEST_EXPONENT))

    def state(self) -> dict[str, Any]:
        return {"log_norms": list(self._logs), "streak": self.streak}

    def load(self, saved: Mapping[str, Any] | None) -> None:
        self._logs = deque[float](saved["log_norms"][-self._guard.history :] if saved else ())
        self._sorted, self.streak = sorted(self._logs), saved["streak"] if saved else 0
        self._set_norm()
