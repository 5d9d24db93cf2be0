"""From an optimizer's parameters and state to the tables that kernels take.

Sorting tensors into tables costs tens of microseconds for each. Finding out that nothing has changed since
the last update costs about one, so that is what an update normally does.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain, compress, repeat
from operator import is_not, itemgetter
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from surestep.kernels.choice import PLAIN_TYPES, REFERENCE, fall_back, forced, partition, serving
from surestep.kernels.records import GRADIENT, HALF, PLAIN, Layout, wide
from surestep.kernels.table import Integers, Shape, Table, address_of, addresses, bytes_of, geometry
from surestep.kernels.transfer import refuse_capture
from surestep.names import group_names
from surestep.optim.base import MASTER, laid_out_like
from surestep.shards import local_pairs

State = dict[str, Any]

# Of a group: how many parameters it has, the keys of their moments, and its `master` and `moments` options.
Storage = tuple[int, tuple[str, ...], str, str]


class Prepared(NamedTuple):
    """Good only until other code runs, which could move a tensor."""

    present: list[bool]  # which parameters have a gradient; the tables' members count only those
    tables: list[tuple[Table, Layout]]


class _Part(NamedTuple):
    """A table without its tensors, which the user must stay free to move or drop."""

    shape: Shape
    layout: Layout
    keys: tuple[str | None, ...]  # of the columns after the weight's
    groups: Integers
    known: Integers | None = None

    def table(self, params: list[Tensor], gradients: list[Tensor], states: list[State]) -> Table:
        pick = self.shape.pick
        if self.known is not None:  # a kernel needs no more of the state than its addresses
            columns, known = (
                [pick(gradients), None, None, pick(params), *repeat(None, len(self.keys))],
                self.known.copy(),
            )
            known[:, GRADIENT] = addresses(pick(gradients))
            return Table(self.shape, columns, self.groups, known)
        own = pick(states)
        step, *rest = (list(map(itemgetter(key), own)) if key else None for key in ("step", *self.keys))
        return Table(self.shape, [pick(gradients), step, None, pick(params), *rest], self.groups)


class Plan:
    def __init__(self, rule: str, takes_sparse: bool) -> None:
        self._rule, self._takes_sparse = rule, takes_sparse
        self._signature: list[Any] = []
        self._parts: list[_Part] = []

    def tables(
        self, optimizer: Optimizer, params: list[Tensor], found: list[Tensor | None], storage: list[Storage]
    ) -> Prepared:
        refuse_capture()  # first, or the state would be made by kernels that never run
        present = list(map(is_not, found, repeat(None)))
        if not all(present):
            params, found = list(compress(params, present)), list(compress(found, present))
        gradients = cast(list[Tensor], found)
        states = list(map(optimizer.state.__getitem__, params))
        params, gradients = local_pairs(params, gradients)
        outside = [forced(), storage, present, geometry(gradients), geometry(params), _whereabouts(params)]
        if self._signature != [outside, _state_signature(states)]:
            self._signature = []
            self._parts = self._sort(optimizer, present, params, gradients, states, storage)
            self._signature = [outside, _state_signature(states)]
        return Prepared(
            present, [(part.table(params, gradients, states), part.layout) for part in self._parts]
        )

    def _sort(
        self,
        optimizer: Optimizer,
        present: list[bool],
        params: list[Tensor],
        gradients: list[Tensor],
        states: list[State],
        storage: list[Storage],
    ) -> list[_Part]:
        groups = np.repeat(np.arange(len(storage)), [each[0] for each in storage])[present]
        names = list(compress(group_names(optimizer.param_groups), present))
        for name, gradient in zip(names, gradients, strict=True):
            if gradient.layout != torch.strided and not self._takes_sparse:
                raise RuntimeError(
                    f"{name} has a sparse gradient, which {type(optimizer).__name__} cannot use; "
                    "make it dense (sparse=False), or give it to SGD or torch.optim.SparseAdam"
                )

        shared = overlapping(params)
        kinds = []
        for row, (name, param, gradient, state) in enumerate(
            zip(names, params, gradients, states, strict=True)
        ):
            moments = storage[groups[row]][1]
            keys = _complete(name, param, state, moments)
            backend = serving(gradient, param, *(state[key] for key in keys if key))
            if row in shared and backend is not REFERENCE:
                backend = fall_back("parameters that share memory")
            weight = _format(param.dtype) + ("_master" if keys[0] else "")
            layout = Layout(self._rule, _format(gradient.dtype), weight, ("fp32",) * len(moments))
            kinds.append((backend, layout, keys, param.device, type(param), row if row in shared else None))

        parts = []
        for (backend, layout, keys, *_), members in partition(kinds):
            part = _Part(Shape(backend, members, params), layout, keys, groups[members])
            if backend is not REFERENCE:
                part = part._replace(known=part.table(params, gradients, states).pointers())
            parts.append(part)
        return parts


def _format(dtype: torch.dtype) -> str:
    return PLAIN.get(dtype, str(dtype))


def _whereabouts(tensors: Sequence[Tensor]) -> list[Any]:
    try:
        return list(map(address_of, tensors))
    except RuntimeError:  # some have no storage, and no kernel will touch those
        return [
            t.data_ptr() if type(t) in PLAIN_TYPES and t.layout == torch.strided else None for t in tensors
        ]


def _state_signature(states: list[State]) -> list[Any]:
    """The same objects, in the same place and of the same size, are the state that was checked."""
    values = list(chain.from_iterable(map(dict.values, states)))
    try:
        return [list(map(id, values)), list(map(address_of, values)), list(map(bytes_of, values))]
    except (TypeError, RuntimeError):  # someone keeps more than dense tensors here
        dense = [value for value in values if type(value) is Tensor and value.layout == torch.strided]
        return [list(map(id, values)), _whereabouts(dense), list(map(bytes_of, dense))]


def _complete(name: str, param: Tensor, state: State, moments: tuple[str, ...]) -> tuple[str | None, ...]:
    """Make what the state lacks, and let the rest follow a parameter that has moved. Returns its columns."""
    if param.dtype not in HALF:
        state.pop(MASTER, None)
    elif MASTER not in state:
        state[MASTER] = laid_out_like(param, param)
    starting = bool(moments) and moments[0] not in state
    step = state.get("step", 1 if moments else 0)  # torch's SGD has a momentum but no count
    if starting or not (type(step) is Tensor and (step.dtype, step.device) == (torch.float32, param.device)):
        state["step"] = torch.full(
            (), 0 if starting else float(step), dtype=torch.float32, device=param.device
        )
    for key in moments:
        if key not in state:
            state[key] = torch.zeros_like(param, dtype=wide(param.dtype))

    keys = (MASTER if MASTER in state else None, *(column for key in moments for column in (key, None)))
    for key in filter(None, keys):
        if state[key].shape != param.shape:
            raise RuntimeError(
                f"{name} has shape {tuple(param.shape)}, but its {key} has {tuple(state[key].shape)}; "
                "after resizing a parameter, delete optimizer.state[parameter]"
            )
        state[key] = laid_out_like(param, state[key])
    return keys


def overlapping(params: list[Tensor]) -> set[int]:
    """The rows whose memory is also another row's. Threads would race there, so they go one by one."""
    starts = _whereabouts(params)
    spans = sorted((start, start + params[row].nbytes, row) for row, start in enumerate(starts) if start)
    rows: set[int] = set()
    reach, owner = 0, -1
    for start, stop, row in spans:
        if start < min(reach, stop):
            rows |= {row, owner}
        if stop > reach:
            reach, owner = stop, row
    return rows
