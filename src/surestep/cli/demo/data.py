"""Lines of text as micro-batches of bytes."""

from __future__ import annotations

import re
import zlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from surestep.common.transfer import send

CONTEXT = 72
"""The most tokens in a line, the newline that ends it included."""
NEWLINE = ord("\n")
PADDING = -100
"""The target that torch's cross entropy ignores."""

# As many whole words as fit; or else as many whole characters, since 0x80 to 0xbf continue one.
_PIECE = re.compile(rb"[^ ].{0,%d}(?= |$)|[^ ].{0,%d}(?![\x80-\xbf])" % (CONTEXT - 2, CONTEXT - 2))


def hold_out(lines: Sequence[str]) -> tuple[list[str], list[str]]:
    """The lines to train on, and one in fifty to validate with. A short text is all needed for training.

    A line's content decides, so that its repeats are held out with it.
    """
    held = [line for line in lines if zlib.crc32(line.encode()) % 50 == 0]
    if len(lines) < 100 or 2 * len(held) > len(lines):
        return list(lines), []
    unseen = set(held)
    return [line for line in lines if line not in unseen], held


class Batch(NamedTuple):
    inputs: Tensor
    targets: Tensor
    tokens: int
    """The number of targets that are not padding: the sample weight of the micro-batch."""


class Corpus:
    """Lines as UTF-8, the long ones wrapped to fit the context.

    `batch(n)` depends on `n` and the seed alone, so a position in the data is one number. With several ranks,
    `share` is this rank and their number, and they take the batches in turn.
    """

    def __init__(
        self,
        lines: Iterable[str],
        *,
        batch_size: int = 8,
        seed: int = 0,
        device: torch.device | str = "cpu",
        share: tuple[int, int] = (0, 1),
    ) -> None:
        self.lines: list[bytes] = [piece for line in lines for piece in _PIECE.findall(line.encode())]
        self.batch_size, self.seed, self.device, self.share = batch_size, seed, device, share

    def batch(self, n: int) -> Batch:
        """Micro-batch `n`. Each row is one line, which follows a newline and ends with one."""
        rank, ranks = self.share
        generator = np.random.default_rng([self.seed, n * ranks + rank])
        picks = generator.integers(len(self.lines), size=self.batch_size)
        lines = [self.lines[pick] for pick in picks]
        inputs = np.full((self.batch_size, CONTEXT), NEWLINE, np.int64)
        targets = np.full((self.batch_size, CONTEXT), PADDING, np.int64)
        for row, line in enumerate(lines):
            inputs[row, 1 : len(line) + 1] = list(line)
            targets[row, : len(line) + 1] = [*line, NEWLINE]
        return Batch(
            send(torch.from_numpy(inputs), torch.device(self.device)),
            send(torch.from_numpy(targets), torch.device(self.device)),
            tokens=sum(len(line) + 1 for line in lines),
        )
