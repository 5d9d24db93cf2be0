"""The loss curve, drawn with characters."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from rich.console import Console, ConsoleOptions, RenderResult
from rich.text import Text

ROWS, MOST_COLUMNS, MARGIN = 9, 68, 8
# A Braille character is a grid of 4 × 2 dots, each with one bit of its code.
_BRAILLE, _DOTS = 0x2800, np.array([[0x01, 0x08], [0x02, 0x10], [0x04, 0x20], [0x40, 0x80]])


@dataclass
class Curve:
    """One loss for each update. Rich draws it to fit the terminal, in ASCII if it has to."""

    losses: Sequence[float]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        columns = max(2, min(MOST_COLUMNS, options.max_width - MARGIN))
        values = _resampled(self.losses, 2 * columns)
        high, low = values.max(), values.min()
        depths = np.rint((high - values) / (high - low or 1) * (4 * ROWS - 1)).astype(int)
        dots = np.zeros((4 * ROWS, 2 * columns), bool)
        for x, (before, depth) in enumerate(zip([depths[0], *depths], depths, strict=False)):
            dots[min(before + 1, depth) : max(before - 1, depth) + 1, x] = True  # no gap where it is steep
        cells = np.einsum("rycx,yx->rc", dots.reshape(ROWS, 4, columns, 2), _DOTS)

        tick, side, corner, base = "+|+-" if options.ascii_only else "┤│└─"
        for row, codes in enumerate(cells):
            level = high - (high - low) * row / (ROWS - 1)
            axis = f"{side:>{MARGIN}}" if row % 2 else f"{level:{MARGIN - 2}.2f} {tick}"
            marks = (
                " " if not code else "*" if options.ascii_only else chr(_BRAILLE + code) for code in codes
            )
            yield Text.assemble((axis, "dim"), ("".join(marks).rstrip(), "cyan"))
        yield Text(f"{corner:>{MARGIN}}{base * columns}", "dim")
        yield Text(f"{'':{MARGIN}}1{f'update {len(self.losses)}':>{columns - 1}}", "dim")


def _resampled(values: Sequence[float], count: int) -> np.ndarray:
    """`count` points: means of neighbours if there are too many, straight lines if there are too few."""
    if len(values) >= count:
        edges = np.arange(count + 1) * len(values) // count
        return np.asarray(np.add.reduceat(values, edges[:-1]) / np.diff(edges))
    return np.asarray(np.interp(np.linspace(0, len(values) - 1, count), range(len(values)), values))
