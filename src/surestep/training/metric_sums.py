"""Turns each rank's sums of metrics into means, without a collective of their own.

The sums travel in the all-reduce that ends a window, whose length must be the same on every rank. So the
ranks keep one list of names, and each name has its place in the vector. A rank with *new* names, which are
not on the list, also sends a checksum of them. From the checksums every rank learns whether any has new
names, and whether all have the same.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Sequence
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from surestep.common.scalars import Number
from surestep.common.transfer import Readback, send
from surestep.errors import listing, log
from surestep.parallel.ranks import Ranks
from surestep.training.parameter_index import ParameterIndex

Sums = dict[str, tuple[Number, Number]]  # by name: the sum of weight × value, and the sum of the weights
Means = Callable[[], dict[str, float]]

_MARKS = 4  # the two halves of a checksum, and their squares
# A GPU cannot be asked in time whether there are new names, so its vector has spare places for them.
_FIRST_SPARE, _SPARE = 1024, 32


def exchange_for(ranks: Ranks) -> Exchange:
    return Exchange() if ranks.size == 1 else SharedExchange(ranks)


class Exchange:
    """One process, which needs no list."""

    def outgoing(self, sums: Sums, index: ParameterIndex) -> Tensor | None:
        return _vector(_pairs(sums, list(sums)), index.home) if sums else None

    def means(self, sums: Sums, summed: Tensor | None, index: ParameterIndex) -> Means:
        if summed is None:
            return dict
        names, copy = list(sums), Readback(summed)
        return lambda: _means(names, copy.wait())


class SharedExchange(Exchange):
    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._names: list[str] = []  # the same on every rank
        self._spare = _FIRST_SPARE
        self._unread: tuple[Readback, list[str]] | None = None  # the last window's vector, and its new names

    def outgoing(self, sums: Sums, index: ParameterIndex) -> Tensor:
        if self._unread is not None:  # the device has finished that window by now
            (copy, new), self._unread, self._spare = self._unread, None, _SPARE
            self._extend(new, copy.wait())
        new, spare = self._new(sums), self._spare if index.defers else 0
        numbers = [*_marks(new), *_pairs(sums, self._names + new[:spare])]
        return _vector(numbers, index.home, length=_MARKS + 2 * (len(self._names) + spare))

    def means(self, sums: Sums, summed: Tensor | None, index: ParameterIndex) -> Means:
        assert summed is not None
        copy, new = Readback(summed), self._new(sums)
        if index.defers:
            self._unread = copy, new
            return self._means_later(copy, new)
        values = copy.wait()
        if self._extend(new, values):
            values[_MARKS:] = self._ranks.total(_vector(_pairs(sums, self._names), index.home)).tolist()
        return _means(self._names, values[_MARKS:]).copy

    def _means_later(self, copy: Readback, new: list[str]) -> Means:
        """One rank may read a report alone, so this makes no collective."""
        names, spare, size = self._names, self._spare, self._ranks.size

        def read() -> dict[str, float]:
            values = copy.wait()
            placed = new[:spare] if _alike(values, size) else []
            if missing := new[len(placed) :]:
                why = f"over {spare} names are new" if placed else "only some ranks have begun to log them"
                log.warning(
                    "this report lacks the metrics %s, since %s; later ones will not", listing(missing), why
                )
            return _means(names + placed, values[_MARKS:])

        return read

    def _new(self, sums: Sums) -> list[str]:
        return sorted(sums.keys() - self._names)

    def _extend(self, new: list[str], summed: Sequence[float]) -> bool:
        """Put every rank's new names on the list. Returns whether there were any."""
        if not _alike(summed, self._ranks.size):
            new = sorted(set(chain(*self._ranks.values(new))))
        self._names = self._names + new  # a report that is still unread holds the old list
        return bool(new)


def _marks(names: list[str]) -> list[float]:
    halves = [half + 1 for half in divmod(zlib.crc32(ascii(names).encode()), 1 << 16)] if names else [0, 0]
    return [*halves, *(half**2 for half in halves)]


def _alike(summed: Sequence[float], ranks: int) -> bool:
    """Numbers are all equal exactly when their mean square is the square of their mean."""
    return all(int(summed[at]) ** 2 == int(summed[at + 2]) * ranks for at in (0, 1))


def _pairs(sums: Sums, names: Sequence[str]) -> list[Number]:
    return [number for name in names for number in sums.get(name, (0.0, 0.0))]


def _vector(numbers: Sequence[Number], device: torch.device, length: int = 0) -> Tensor:
    """`numbers` in float64 on `device`, with zeros after them up to `length`."""
    known = np.zeros(max(length, len(numbers)))
    known[: len(numbers)] = [0.0 if isinstance(number, Tensor) else number for number in numbers]
    vector = send(torch.from_numpy(known), device)
    for at, number in enumerate(numbers):
        if isinstance(number, Tensor):
            vector[at].copy_(send(number, device))
    return vector


def _means(names: Sequence[str], pairs: Sequence[float]) -> dict[str, float]:
    """In the order of the names' spelling, which is the same however they came to be known."""
    found = zip(names, pairs[::2], pairs[1::2], strict=False)
    return {name: total / weights for name, total, weights in sorted(found) if weights}
