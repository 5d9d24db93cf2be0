"""Keeps a rank whose pass has failed from leaving the others waiting in a collective."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from surestep.parallel.ranks import Ranks


class _Abandoned(RuntimeError):
    pass


class FailureSync:
    """Before each collective of a pass, and at its end, the ranks tell each other how they stand.

    Unless it is `joined` from the start, a rank is on its own until it meets a collective, which shows that
    the others are running the pass too.
    """

    def __init__(self, ranks: Ranks, joined: bool) -> None:
        self._ranks, self._joined, self._broken = ranks, joined, False

    @property
    def ranks(self) -> Ranks:
        return self._ranks if self._joined else Ranks()

    def before_collective(self) -> None:
        self._joined = True
        if self._broken or self._meet(ended=False):
            self._broken = True
            raise _Abandoned("the ranks did not all reach the same collective")

    @contextmanager
    def one_pass(self) -> Iterator[None]:
        """It raises on every rank if it does on one."""
        self._broken, abandoned = False, None
        try:
            yield
        except _Abandoned as error:
            abandoned = error
        except Exception:
            self._end()
            with self.ranks.together():
                raise
        self._end()
        with self.ranks.together():  # the rank that failed has the better story
            pass
        with self.ranks.together():
            if abandoned:
                raise abandoned

    def _end(self) -> None:
        if not self._broken:
            self._meet(ended=True)

    def _meet(self, ended: bool) -> bool:
        """Whether the pass has ended on any rank."""
        return bool(self.ranks.total(torch.tensor([int(ended)], device="cpu")))
