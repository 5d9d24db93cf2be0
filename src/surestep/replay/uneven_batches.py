"""Equally many micro-batches on every rank, whatever each has to give."""

from __future__ import annotations

import io
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Generic, NamedTuple, TypeVar

import torch
from torch.utils.data import DataLoader, IterableDataset

from surestep.errors import log_once
from surestep.parallel.ranks import Ranks
from surestep.replay.rewind import Kept, rebuilt

Batch = TypeVar("Batch")


def turns(batches: Iterable[Batch], ranks: Ranks, room: Callable[[], int]) -> Iterator[tuple[Batch, Turn]]:
    """`room` says how many micro-batches the window still takes."""
    if ranks.size == 1:
        return ((batch, Turn()) for batch in batches)
    return _EvenedOut(batches, ranks).turns(room)


class Turn(NamedTuple):
    last: bool = False  # no rank has a batch after this one
    filler: bool = False  # this rank has run out, and only keeps the others company


class _EvenedOut(Generic[Batch]):
    """Gives every rank as many batches as the one with the most, since a pass is full of collectives.

    A rank that runs out repeats its last batch, or borrows one if it never had any.
    """

    def __init__(self, batches: Iterable[Batch], ranks: Ranks) -> None:
        self._ranks, self._source = ranks, iter(batches)
        self._promised = _length(batches)  # and not yet drawn
        self._ahead: deque[Batch] = deque()
        self._spare: list[Batch] = []
        self._refills: bool | None = None  # whether the source writes each batch over an earlier one

    def turns(self, room: Callable[[], int]) -> Iterator[tuple[Batch, Turn]]:
        sure, more = 0, True  # turns that are known to come, and whether others might follow
        while sure or more:
            if not sure:
                sure, more = self._agree(max(room(), 1))
                continue
            self._draw(1)
            filler = not self._ahead
            batch = self._spare[0] if filler else self._ahead.popleft()
            self._spare = [rebuilt(batch)]  # the loss function may take it apart
            sure -= 1
            yield batch, Turn(not (sure or more), filler)

    def _draw(self, count: int) -> None:
        source = islice(self._source, max(count - len(self._ahead), 0))
        drawn = self._apart(source) if count > 1 else list(source)
        self._ahead.extend(drawn)
        if self._promised is not None:
            self._promised -= len(drawn)

    def _apart(self, source: Iterator[Batch]) -> list[Batch]:
        """Batches that outlast the next. Their tensors are copied until that has proved needless."""
        kept = [Kept(batch, deep=self._refills is not False) for batch in source]
        if len(kept) > 1 and not self._refills:
            edited = any(each.edited for each in kept)
            if edited and self._refills is False:
                log_once("batches: one was overwritten before its turn; yield a new tensor for each batch")
            self._refills = edited
        return [each.contents for each in kept]

    def _agree(self, room: int) -> tuple[int, bool]:
        """One collective: for the whole run if the lengths are known, or else for a window."""
        self._draw(room if self._promised is None else 1)
        left, more = len(self._ahead) + (self._promised or 0), self._promised is None
        lender = self._ranks.rank + 1 if self._ahead else 0
        own = [left, more and left >= room, not (self._ahead or self._spare), lender]
        most, more, needy, lender = self._ranks.total(torch.tensor(own, device="cpu"), largest=True).tolist()
        if needy and lender:
            self._borrow(lender - 1)
        return (most, bool(more)) if lender else (0, False)

    def _borrow(self, lender: int) -> None:
        buffer = io.BytesIO()
        with self._ranks.together():
            if self._ranks.rank == lender:
                torch.save(self._ahead[0], buffer)
        pickled = self._ranks.value_of(lender, buffer.getvalue())
        if not (self._ahead or self._spare):
            device = self._ranks.device

            def place(storage: torch.UntypedStorage, origin: str) -> torch.UntypedStorage:
                return storage if origin == "cpu" else storage.to(device=device)

            self._spare = [torch.load(io.BytesIO(pickled), place, weights_only=False)]  # type: ignore[arg-type]


def _length(batches: Iterable[Batch]) -> int | None:
    """How many there are, if that is more than an estimate."""
    if type(batches) is DataLoader and not isinstance(batches.dataset, IterableDataset):
        exact = type(batches.batch_sampler) is torch.utils.data.BatchSampler
        return len(batches) if exact and hasattr(batches.sampler, "__len__") else None
    return len(batches) if isinstance(batches, Sequence) else None
