"""How a closed window is judged and applied. `intake/passes.py` has the other way, for `release=`."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from surestep.kernels.records import Clip, SpikeLimit
from surestep.optim.adapters import Adapter, GradientTables
from surestep.optim.gradients import Held
from surestep.training.watchers import Update, Watchers
from surestep.update import stages


class Updater:
    """For gradients that the window holds."""

    moved = True  # whether a weight may have changed, when `apply` has raised

    def judge(
        self,
        adapters: Sequence[Adapter],
        held: Held,
        factor: float | Tensor,
        clip: Clip,
        veto: int | Tensor,
        spike: SpikeLimit,
    ) -> stages.Verdict:
        """Measure the gradients, and decide. No weight moves, and the state that is missing is made."""
        return stages.judge(adapters, held, factor, clip, veto, spike)

    def announce(self, update: Update, watchers: Watchers) -> None:
        """Tell the watchers before the update, if its report is complete by then. Else `apply` does."""
        watchers.tell(update)

    def apply(self, update: Update, gradients: list[GradientTables], watchers: Watchers) -> Update:
        """Apply or skip, as was decided. Returns the update, with what only applying it could tell."""
        stages.apply(gradients, update.decision, update.deferred)
        return update

    def explain_tear(self, message: str, error: BaseException) -> None:
        """Raise `message` in the place of `error`, if nobody would expect that to have changed weights."""
