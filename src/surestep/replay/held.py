"""The micro-batches of the open window, held so that they can be run again."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Generic

import torch

from surestep.common import rng
from surestep.common.scalars import Number
from surestep.errors import log_once
from surestep.replay.rewind import Buffers, Kept, random_state_kept
from surestep.replay.uneven_batches import Turn
from surestep.training.core import Core
from surestep.training.micro_batch import Batch, LossFunction, loss_and_weight


@dataclass(frozen=True)
class MicroBatch(Generic[Batch]):
    kept: Kept[Batch]
    turn: Turn
    logged: dict[str, Number]  # by others than `loss_fn`
    traceless: bool = False  # what its pass writes to buffers is undone


class HeldWindow(Generic[Batch]):
    def __init__(self, core: Core, loss_fn: LossFunction[Batch]) -> None:
        self._core, self._loss_fn = core, loss_fn
        self.start(replayable=False)

    def start(self, replayable: bool) -> None:
        """Forget the last window. Only one that is `replayable` pays for a copy of the buffers."""
        self.micro_batches: list[MicroBatch[Batch]] = []
        self._buffers = Buffers(self._core.model) if replayable else None

    def hold(self, batch: Batch, turn: Turn, deep: bool) -> None:
        self.micro_batches.append(MicroBatch(Kept(batch, deep), turn, {**self._core.metrics.pending}))

    def run(self, batch: Batch, turn: Turn) -> None:
        """One forward and one backward pass."""
        try:
            with self._core.forward(turn.last):
                result = self._loss_fn(batch)
        except BaseException:
            self._core.drop_window()
            raise
        loss, weight = loss_and_weight(result)
        self._core.backward(loss, 0.0 if turn.filler else weight, {})

    def can_replay(self, micro_batches: int) -> bool:
        """Whether every rank can run its window of so many again."""
        if len(self.micro_batches) != micro_batches:
            return False
        spoilt = torch.tensor(sum(not each.kept.intact for each in self.micro_batches), device="cpu")
        if not self._core.engine.ranks.total(spoilt):
            return True
        log_once(
            "a window is skipped and not replayed, since a batch of it was changed in place, or is part of "
            "an autograd graph; build such tensors inside loss_fn"
        )
        return False

    def rewind(self) -> None:
        """Put the buffers back as they were before the window."""
        assert self._buffers is not None
        self._buffers.restore()

    def rerun(self, micro_batch: MicroBatch[Batch]) -> None:
        """`run`, from the random state of its first pass."""
        buffers = Buffers(self._core.model) if micro_batch.traceless else None
        with random_state_kept():  # fetching the batches may have drawn numbers too
            rng.load(micro_batch.kept.random)
            self._core.metrics.pending = {**micro_batch.logged}
            self.run(micro_batch.kept.batch(), micro_batch.turn)
        if buffers:
            buffers.restore()
            self._core.stats.after_pass()  # or that would count as the user's edit, and outlast a skip

    def replay(self) -> None:
        self.rewind()
        for micro_batch in self.micro_batches:
            self.rerun(micro_batch)
