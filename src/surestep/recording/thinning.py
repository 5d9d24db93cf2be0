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


def means(values: NDArray[Any], runs: int) -> NDArray[Any]:
    edges = starts(len(values), runs)
    return np.asarray(np.add.reduceat(values, edges) / np.diff([*edges, len(values)]))


def peaks(table: NDArray[Any], rows: NDArray[np.int64], columns: NDArray[np.int64]) -> NDArray[Any]:
    """The largest value of each block, given where the blocks begin. NaN only if all of a block is."""
    return np.fmax.reduceat(np.fmax.reduceat(table, columns, axis=1), rows, axis=0)
