"""What a back end does. `reference.py` is the readable definition of each operation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from surestep.common.scalars import Arithmetic, Number
from surestep.kernels.records import NO_LIMIT, Clip, Layout, SpikeLimit
from surestep.kernels.table import Integers, Table
from surestep.kernels.tracing.formula import Groups


class Partials(NamedTuple):
    """What `measure` finds in each chunk of a table's gradients, as they are held.

    `sums` is float64, with a row for each chunk: the sum of |g|**norm_type (the largest |g| for the
    infinity norm), then the same after clipping by value. The first is finite exactly when the chunk is.
    `owners` says which row of the table each chunk belongs to.
    """

    sums: Tensor
    owners: Integers


class Backend(Protocol):
    """The three stages of an update, what a window needs, and the weight average."""

    name: str

    # Whether results stay on the device, so that the host must not read them until the next update.
    defers: bool

    def refuses(self, dtype: torch.dtype) -> str | None:
        """Why this machine cannot run the kernels on a dtype that they are written for."""

    def measure(self, table: Table, factor: float | Tensor, clip: Clip) -> Partials:
        """Read a table's first column: gradients, which are the true ones when multiplied by `factor`."""

    def decide(
        self,
        sums: Sequence[Tensor],
        factor: float | Tensor,
        veto: int | Tensor,
        clip: Clip,
        spike: SpikeLimit = NO_LIMIT,
    ) -> Tensor:
        """Combine partial sums into a `Decision`. A `veto` other than 0 is a `Reason` to skip anyway.

        An update that has no other reason is a spike if its norm, before any clipping, is above `spike`.
        """

    def apply(
        self, table: Table, layout: Layout, groups: Groups, decision: Tensor, ema_rate: float = 0.0
    ) -> None:
        """Count a step and update the table, unless the decision is to skip. Tags index `groups`.

        An option may be a one-element tensor. Here and in `restore`, the decision may be on any device.
        With `layout.averaged`, the same pass does what `average` does.
        """

    def average(self, table: Table, weight: str, decision: Tensor, ema_rate: float) -> None:
        """Move averages toward their weights by `ema_rate`, unless the decision is to skip.

        A row is the two tensors of a weight in the format `weight`, then its average. At rate 1, and where
        the result is not finite, the average becomes the weight: so it keeps no NaN, and an infinity stays.
        """

    def constants(self, table: Table, layout: Layout, groups: Groups) -> Tensor:
        """For each row, the formula's constants at the step that comes next. Nothing is counted or moved."""

    def add_up(
        self, table: Table, layout: Layout, stage: int, constants: Tensor, decision: Tensor
    ) -> Partials:
        """Take the sums of one of a rule's passes, in each chunk: a column for each of `formula.sums(stage)`.

        Nothing moves. A sum is 0 where a row's case lacks it, and means nothing if the decision is to skip.
        """

    def add(self, table: Table, factor: float | Tensor) -> None:
        """Add `factor` times a column of gradients into a column of sums, or overwrite those tagged 1.

        A factor of 0 adds nothing, even of a gradient that is not finite. Sums in bf16 are rounded
        stochastically, with the noise of step 0. Their tags also hold twice the row's seed.
        """

    def compute(
        self, function: Arithmetic, numbers: Sequence[Number], device: torch.device
    ) -> tuple[Number, ...]:
        """Call a `one_launch` function in float64. The results that are tensors are on `device`."""

    def restore(self, buffers: Sequence[Tensor], saved: Sequence[Tensor], decision: Tensor) -> None:
        """Restore the saved values: everywhere after a skip, or else where a buffer is not finite."""
