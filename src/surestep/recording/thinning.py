"""Downsamples a long run for drawing, and keeps its extremes."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray


def starts(length: int, most: int) -> NDArray[np.int64]:
    """The first index of each of at most `most` buckets of equal size."""
    count = min(length, most)
    return np.arange(count, dtype=np.int64) * length // max(count, 1)


def extremes(values: NDArray[Any], runs: int) -> NDArray[np.int64]:
    """The positions of the lowest and the highest value of each bucket, and of both ends. NaN is left out."""
    known = np.flatnonzero(~np.isnan(values))
    if len(known) <= 2 * runs:
        return known
    parts = np.split(known, starts(len(known), runs)[1:])
    picks = [part[pick(values[part])] for part in parts for pick in (np.argmin, np.argmax)]
    return np.unique([known[0], *picks, known[-1]])


def trailing_means(values: NDArray[Any], length: int) -> NDArray[Any]:
    """The mean of each value and those before it, `length` in all. So no mean shows what is still to come.

    Each is summed from the end of one block and the start of the next. Differences of one running sum would
    be ruined for good by a single vast value.
    """
    blocks = np.append(values, np.zeros(-len(values) % length)).reshape(-1, length) / length
    sums = blocks.cumsum(axis=1)
    sums[1:, :-1] += blocks[:-1, :0:-1].cumsum(axis=1)[:, ::-1]
    counts = np.minimum(np.arange(1, len(values) + 1), length)
    return np.asarray(sums.ravel()[: len(values)] * (length / counts))


def peaks(table: NDArray[Any], rows: NDArray[np.int64], columns: NDArray[np.int64]) -> NDArray[Any]:
    """The largest value of each block, given where the blocks begin. NaN only if all of a block is."""
    return np.fmax.reduceat(np.fmax.reduceat(table, columns, axis=1), rows, axis=0)
