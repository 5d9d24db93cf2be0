"""Finding the micro-batches that are to blame for a skip, by running each of them alone.

The ranks make the same passes, one position of the window at a time. Where an engine can leave a gradient on
its rank, as DDP does, one pass judges every rank's micro-batch. Where it averages each pass, as FSDP2 does,
a position that is bad is run again for ever smaller groups of ranks, with weight 0 on the others.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Generic

from surestep.kernels.records import Reason
from surestep.replay.held import HeldWindow, MicroBatch
from surestep.replay.uneven_batches import Turn
from surestep.training.core import Core
from surestep.training.micro_batch import Batch

FAULTS = Reason.LOSS, Reason.GRADIENT, Reason.SPIKE

_BACKOFF = 16  # of the loss scale. Only the size of a gradient is wanted, so long strides will do
_MOST_GROUPS = 4  # More bad groups at one position are blamed whole, which bounds the passes

# What one position of the window holds. The key is a rank: of those that see the same batch, the first.
Reasons = dict[int, Reason]


class Inquiry(Generic[Batch]):
    """Judges every micro-batch of a window that is closed and held. Every rank makes one, and all agree.

    Attributes:
        dropped: How many are guilty, on all ranks.
        salvageable: Whether some are guilty, and others with a positive weight are not.
    """

    def __init__(self, core: Core, held: HeldWindow[Batch]) -> None:
        self._core, self._held, self._micro_batches = core, held, held.micro_batches
        self._ranks, self._me = core.engine.ranks, core.engine.partners[0]
        self._agreement = core.window.agreement()
        self._apart = True  # as the last pass left the ranks' gradients
        held.rewind()
        self._reasons = list(map(self._judge, self._micro_batches))
        found = [reason for position in self._reasons for reason in position.values()]
        self.dropped = sum(reason in FAULTS for reason in found)
        self.salvageable = bool(self.dropped) and Reason.NONE in found

    def guilty(self) -> list[MicroBatch[Batch]]:
        """Those that this rank answers for."""
        own = zip(self._micro_batches, self._reasons, strict=True)
        return [each for each, reasons in own if self._core.engine.leads and reasons[self._me] in FAULTS]

    def rest(self) -> list[MicroBatch[Batch]]:
        """The window without the guilty. A rank with fewer left than another makes that up at weight 0."""
        own = zip(self._micro_batches, self._reasons, strict=True)
        left = [each for each, reasons in own if not (each.turn.filler or reasons[self._me] in FAULTS)]
        length = max(self._ranks.values(len(left)))
        # An innocent batch if there is one, since layers such as SyncBatchNorm pass it on whatever it weighs.
        spare = replace((left or self._micro_batches)[-1], traceless=True)
        return [
            replace(left[at] if at < len(left) else spare, turn=Turn(at == length - 1, at >= len(left)))
            for at in range(length)
        ]

    def _judge(self, micro_batch: MicroBatch[Batch]) -> Reasons:
        reasons = self._at_any_scale(partial(self._alone, micro_batch))
        suspects = [rank for rank, reason in reasons.items() if reason == Reason.NONE]
        groups = [suspects] if suspects and not self._apart else []
        while groups:
            found = [self._at_any_scale(partial(self._together, micro_batch, group)) for group in groups]
            bad = [each for each in found if any(reason in FAULTS for reason in each.values())]
            groups = []
            for each in bad:
                if len(each) == 1 or len(bad) > _MOST_GROUPS:
                    reasons |= each
                else:
                    groups += [list(each)[: len(each) // 2], list(each)[len(each) // 2 :]]
        return reasons

    def _at_any_scale(self, attempt: Callable[[], Reasons]) -> Reasons:
        """An overflow is a fault only if no loss scale cures it."""
        scaler, reasons = self._core.scaler, attempt()
        if (rule := scaler.rule) is None:
            return reasons
        start = scale = float(scaler.scale)
        try:
            while Reason.GRADIENT in reasons.values() and scale > rule.min_scale:
                scaler.set_scale(scale := max(scale / _BACKOFF, rule.min_scale))
                reasons |= {rank: now for rank, now in attempt().items() if reasons[rank] == Reason.GRADIENT}
        finally:
            scaler.set_scale(start)
        return reasons

    def _alone(self, micro_batch: MicroBatch[Batch]) -> Reasons:
        """Each rank's own loss, and its own gradient if the engine has kept that apart."""
        core = self._core
        with self._pass(micro_batch):
            self._apart = core.engine.keeps_apart(core.index.optimized)
            totals = core.window.close_alone(core.scaler.scale)
            own = core.reason_to_skip(totals, micro_batches=1) if self._apart else Reason(int(totals.veto))
        reasons: Reasons = {}
        for rank, reason in self._ranks.values((self._me, own)):
            if reasons.get(rank) not in FAULTS:
                reasons[rank] = reason
        return reasons

    def _together(self, micro_batch: MicroBatch[Batch], group: list[int]) -> Reasons:
        """The mean gradient of the ranks in `group`."""
        core = self._core
        with self._pass(replace(micro_batch, turn=Turn(filler=self._me not in group))):
            totals = core.window.close(core.scaler.scale, mean=True)
            return dict.fromkeys(group, core.reason_to_skip(totals, micro_batches=len(group)))

    @contextmanager
    def _pass(self, micro_batch: MicroBatch[Batch]) -> Iterator[None]:
        """A block in which the window holds only this. After it, all is as the window began."""
        core = self._core
        try:
            with ExitStack() as unsynced:  # even if one micro-batch fills a window
                for context in core.engine.forward(last=False):
                    unsynced.enter_context(context)
                self._held.rerun(micro_batch)
            core.rest()
            yield
        finally:
            core.drop_window()
            core.window.agree(self._agreement)
            self._held.rewind()
