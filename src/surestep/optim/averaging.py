"""What one update does to the weight average: a stream in our optimizers' pass, then a pass for the rest."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from surestep.common.dtypes import wide
from surestep.kernels.choice import partition, shapes
from surestep.kernels.formats import order_of
from surestep.kernels.records import PLAIN, WEIGHT, Layout
from surestep.kernels.table import Table, device_of, dtype_of, size_of, strides_of
from surestep.parallel.shards import any_sharded, local


class Stored(NamedTuple):
    """How the kernels read a half weight that has a master: its format, and that format's second tensor."""

    format: str
    extra: Tensor


class Average:
    """The average of one tensor, or of this rank's shard of it, in at least fp32."""

    __slots__ = ("value",)

    def __init__(self, value: Tensor) -> None:
        self.value = value

    def fit(self, weight: Tensor) -> Tensor:
        """The value, laid out as the weight is now. If that has been resized, the average starts again."""
        value = self.value if self.value.shape == weight.shape else weight.detach()
        placed = (value.dtype, value.device) == (wide(weight.dtype), weight.device)
        if not (value is self.value and placed and value.permute(order_of(weight)).is_contiguous()):
            self.value = torch.empty_like(weight, dtype=wide(weight.dtype)).copy_(value)
        return self.value


def _walk(tensors: Sequence[Tensor]) -> list[list[Any]]:
    return [list(map(read, tensors)) for read in (strides_of, size_of, device_of)]


def _fitted(averages: list[Average], weights: Sequence[Tensor]) -> list[Tensor]:
    """Nothing tells of a weight that has moved, so this is asked before every launch."""
    values = [average.value for average in averages]
    plain = PLAIN.keys() >= set(map(dtype_of, weights)) and set(map(dtype_of, values)) == {torch.float32}
    return values if plain and _walk(values) == _walk(weights) else list(map(Average.fit, averages, weights))


class Averaging:
    """The averages that one update has yet to move. Each is moved once: by `join`, or else by `finish`.

    Args:
        tensors: Parameters and buffers of the model.
        averages: One for each of them.
        rate: 1 minus the decay.
        late: The ids of those whose value is final only when every optimizer is done.
    """

    def __init__(
        self, tensors: Sequence[Tensor], averages: Sequence[Average], rate: float, late: Collection[int] = ()
    ) -> None:
        self.rate, self._tensors, self._averages, self._late = rate, tensors, averages, late
        self._places = dict(zip(map(id, tensors), range(len(tensors)), strict=True))
        self._joined: set[int] = set()

    def join(self, table: Table, layout: Layout, params: Sequence[Tensor]) -> tuple[Table, Layout]:
        """Add the averages to the pass that writes these weights. The table's members count in `params`."""
        keys = list(map(id, table.shape.pick(params)))
        if not all(map(self._places.__contains__, keys)) or any(map(self._late.__contains__, keys)):
            return table, layout
        places = list(map(self._places.__getitem__, keys))
        self._joined.update(places)
        column = _fitted(list(map(self._averages.__getitem__, places)), table.column(WEIGHT))
        return table.with_column(column), layout._replace(averaged=True)

    def finish(self, stored: Callable[[Tensor], Stored | None], decision: Tensor) -> None:
        """Move the averages that no optimizer has taken, with one launch for each format and device."""
        if not (rest := [at for at in range(len(self._tensors)) if at not in self._joined]):
            return
        weights = [self._tensors[at] for at in rest]
        masters = list(map(stored, weights))
        weights = list(map(local, weights)) if any_sharded(weights) else weights
        averages = _fitted([self._averages[at] for at in rest], weights)
        for name, members in partition(master and master.format for master in masters):
            own, moved = [weights[at] for at in members], [averages[at] for at in members]
            extras = [master.extra for master in map(masters.__getitem__, members) if master]
            for shape in shapes(own, moved):
                columns = shape.pick(own), shape.pick(extras) if extras else None, shape.pick(moved)
                weight = name or PLAIN.get(own[shape.members[0]].dtype, "")
                shape.backend.average(Table(shape, columns), weight, decision, self.rate)
