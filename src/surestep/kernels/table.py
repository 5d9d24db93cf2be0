"""Tables of tensors: how one launch reaches many tensors, each where it lies."""

from __future__ import annotations

import struct
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from operator import attrgetter, itemgetter
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from surestep.kernels.memory import check_storage

if TYPE_CHECKING:
    from surestep.kernels.backend import Backend

Item = TypeVar("Item")
Integers = NDArray[np.int64]

CHUNK = 16384  # elements in one partial sum
_UNMAPPED = 1 << 22  # no memory lies below this address

# Unbound, for `map`: these run for every tensor at every update, and set the speed of small models.
address_of = Tensor.data_ptr
strides_of = Tensor.stride
size_of = Tensor.numel
dtype_of = attrgetter("dtype")
device_of = attrgetter("device")


def addresses(tensors: Sequence[Tensor], elements: int = 0) -> Integers:
    """The tensors' addresses. torch does not report a move, so they are read before every launch.

    The address of a view into freed storage is its offset. Asking each tensor for its storage would be slow,
    so only those are asked whose address could be an offset into a flat buffer for so many `elements`.
    """
    found = np.fromiter(map(address_of, tensors), np.int64, len(tensors))
    if found.item(found.argmin()) < (low := _UNMAPPED + 16 * elements):
        for row in np.flatnonzero(found < low).tolist():
            check_storage(tensors[row])
    return found


def doubles(numbers: Sequence[float]) -> NDArray[np.float64]:
    """The same as `np.array`, but quicker."""
    return np.frombuffer(bytearray(struct.pack(f"{len(numbers)}d", *numbers)), np.float64)


def picker(positions: list[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """A quick function that takes the items at these positions from a list."""
    if positions == list(range(positions[0], positions[-1] + 1)):
        return itemgetter(slice(positions[0], positions[-1] + 1))
    return itemgetter(*positions)


class Shape:
    """What stays the same about a table from one update to the next. It holds no tensor of the user's.

    `members` are the positions of the table's rows in the list that they were picked from.
    """

    def __init__(
        self, backend: Backend, members: list[int], tensors: Sequence[Tensor] | Mapping[int, Tensor]
    ) -> None:
        self.backend = backend
        self.members = members
        self.device = tensors[members[0]].device
        self.sizes = np.array([tensors[member].numel() for member in members], np.int64)
        self.elements = int(self.sizes.sum())
        self._pick = picker(members)

    def pick(self, items: Sequence[Item]) -> Sequence[Item]:
        return self._pick(items)

    @cached_property
    def chunks(self) -> Integers:
        """For each chunk: the row that owns it, and the elements at which it starts and stops."""
        counts = -(-self.sizes // CHUNK)
        owners = np.repeat(np.arange(len(counts), dtype=np.int64), counts)
        starts = (np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]) * CHUNK
        return np.stack([owners, starts, np.minimum(starts + CHUNK, self.sizes[owners])], axis=1)

    @cached_property
    def owners(self) -> Integers:
        return self.chunks[:, 0]


class Table(NamedTuple):
    """Rows of tensors for one launch. The tensors of a row are alike in shape, but for a step count.

    `columns` has None for a column that the layout does not use. `tags` is a number for each row, whose
    meaning is the operation's. `known` is what `pointers` returns, if that was checked a moment ago.
    """

    shape: Shape
    columns: Sequence[Sequence[Tensor] | None]
    tags: Sequence[int] | Integers | int = 0
    known: Integers | None = None

    def column(self, index: int) -> Sequence[Tensor]:
        column = self.columns[index]
        assert column is not None
        return column

    def with_column(self, column: Sequence[Tensor]) -> Table:
        known = None if self.known is None else np.insert(self.known, -1, addresses(column), axis=1)
        return self._replace(columns=[*self.columns, column], known=known)

    def pointers(self) -> Integers:
        """For each row: the address of each column's tensor, then the tag."""
        if self.known is not None:
            return self.known
        pointers = np.zeros((len(self.shape.members), len(self.columns) + 1), np.int64)
        pointers[:, -1] = self.tags
        for index, column in enumerate(self.columns):
            if column is not None:
                pointers[:, index] = addresses(column, self.shape.elements)
        return pointers
