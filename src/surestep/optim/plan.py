"""From an optimizer's parameters and state to the tables that kernels take.

Sorting tensors into tables costs tens of microseconds for each. Finding out that nothing has changed since
the last update costs about one, so that is what an update normally does. It is most of the host's work, and
each look at a tensor counts: a gradient or a parameter gets two, and a tensor of the state one.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from itertools import chain, compress, repeat
from operator import is_, is_not, itemgetter
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from surestep.common.names import group_names
from surestep.common.transfer import refuse_capture
from surestep.errors import printable
from surestep.kernels.choice import REFERENCE, fall_back, forced, partition, serving
from surestep.kernels.memory import Traits, check_storage, traits
from surestep.kernels.records import GRADIENT, PLAIN, Layout
from surestep.kernels.table import Integers, Shape, Table, address_of, addresses, picker
from surestep.kernels.tracing.formula import formula_of
from surestep.kernels.tracing.rule import Variant
from surestep.optim.base import parameters
from surestep.optim.overlap import overlapping, start_addresses
from surestep.optim.storage import SEED, State, check_options, complete
from surestep.parallel.shards import local_pairs


class TableGroups(NamedTuple):
    """The groups that have parameters in one table. Its tags count only these."""

    variants: list[Variant]
    pick: Callable[[list[Any]], Any]  # from a list with an item for each of the optimizer's groups
    wholes: Tensor | None = None  # see `wholes.py`


class Prepared(NamedTuple):
    """Good only until other code runs, which could move a tensor."""

    present: list[bool]  # which parameters have a gradient; the tables' members count only those
    tables: list[tuple[Table, Layout]]
    groups: list[TableGroups]  # for each table


class _Part(NamedTuple):
    """A table without its tensors, which the user must stay free to move or drop."""

    shape: Shape
    layout: Layout
    keys: tuple[str | None, ...]  # of the step counts, the seeds, and the columns after the weight's
    groups: TableGroups
    tags: Integers
    known: Integers | None = None  # a kernel's pointers, as they were when the rows were sorted

    def state(self, states: list[State]) -> list[Iterable[Tensor]]:
        own = self.shape.pick(states)
        return [map(itemgetter(key), own) for key in self.keys if key]

    def fingerprint(self, states: list[State]) -> list[Any]:
        """While the memory that was checked lives, the same tensor at the same address fits a kernel."""
        if self.known is None:
            return [traits(list(column)) for column in self.state(states)]
        steps, *others = self.state(states)
        found: list[Any] = [list(map(address_of, steps))]  # any view of a count is as good as another
        for column in map(list, others):  # a view may have the same address. Listing the ids would be slower
            found += sum(map(id, column)), list(map(address_of, column))
        return found

    def table(self, params: list[Tensor], gradients: list[Tensor], states: list[State]) -> Table:
        pick = self.shape.pick
        state: list[Any] = [None] * len(self.keys)
        if self.known is None:
            known, state = None, [key and [each[key] for each in pick(states)] for key in self.keys]
        else:  # a kernel needs no more of the state than its addresses
            known = self.known.copy()
            known[:, GRADIENT] = addresses(pick(gradients), self.shape.elements)
        return Table(self.shape, [pick(gradients), *state[:2], pick(params), *state[2:]], self.tags, known)


class _Checked:
    """All that the sorting depended on. It keeps no tensor alive."""

    def __init__(self, parts: list[_Part], outside: list[Any], tensors: list[Tensor], states: list[State]):
        self.parts, self.groups, self._outside = parts, [part.groups for part in parts], outside
        self._traits = Traits(tensors)
        self._fingerprint = self._fingerprint_of(states)
        # Once memory is freed, its address may come back with less behind it.
        self._freed: list[object] = []
        columns = (column for part in parts if part.known is not None for column in part.state(states))
        self._watched = [weakref.ref(t.untyped_storage(), self._freed.append) for t in chain(*columns)]

    def holds(self, outside: list[Any], tensors: list[Tensor], states: list[State]) -> bool:
        if self._freed or outside != self._outside:
            return False
        if not (self._traits.surely_fit(tensors) or self._traits.fit(tensors, traits(tensors))):
            return False
        try:
            return self._fingerprint == self._fingerprint_of(states)
        except (KeyError, TypeError, RuntimeError):  # an entry is gone, or is no longer a dense tensor
            return False

    def _fingerprint_of(self, states: list[State]) -> list[Any]:
        return [list(map(len, states)), *(part.fingerprint(states) for part in self.parts)]


class Plan:
    def __init__(self, takes_sparse: bool) -> None:
        self._takes_sparse = takes_sparse
        self._checked: _Checked | None = None

    def tables(
        self,
        optimizer: Optimizer,
        params: list[Tensor],
        found: list[Tensor | None],
        variants: list[Variant],
        whole: Optimizer,
    ) -> Prepared:
        """`whole` is the optimizer, or the one of which it is a rank's partition. It gives the seeds."""
        refuse_capture()  # first, or the state would be made by kernels that never run
        present = list(map(is_not, found, repeat(None)))
        if not all(present):
            params, found = list(compress(params, present)), list(compress(found, present))
        gradients = cast(list[Tensor], found)
        states = _states(optimizer, params)
        own, gradients = local_pairs(params, gradients)
        storage = [(len(g["params"]), g["master"], g["moments"]) for g in optimizer.param_groups]
        now = [forced(), variants, storage, present, start_addresses(own)], gradients + own, states
        if self._checked is None or not self._checked.holds(*now):
            self._checked = None
            places = {id(param): place for place, param in enumerate(parameters(whole))}
            seeds = [places[id(param)] for param in params]
            parts = self._sort(optimizer, present, own, gradients, states, seeds, variants)
            self._checked = _Checked(parts, *now)
        tables = [(part.table(own, gradients, states), part.layout) for part in self._checked.parts]
        return Prepared(present, tables, self._checked.groups)

    @torch.no_grad()
    def _sort(
        self,
        optimizer: Optimizer,
        present: list[bool],
        params: list[Tensor],
        gradients: list[Tensor],
        states: list[State],
        seeds: list[int],
        variants: list[Variant],
    ) -> list[_Part]:
        for group in optimizer.param_groups:  # it may have been edited since it was added
            check_options(group)
        sizes = [len(group["params"]) for group in optimizer.param_groups]
        groups = np.repeat(np.arange(len(sizes)), sizes)[present]
        names = list(map(printable, compress(group_names(optimizer.param_groups), present)))
        for name, param, gradient, state in zip(names, params, gradients, states, strict=True):
            for key, value in {"weight": param, "gradient": gradient, **state}.items():
                if isinstance(value, Tensor):
                    check_storage(value, f"the {key} of {name}")
            if param.is_neg():  # torch's batched operations would write to a copy
                raise RuntimeError(f"{name} is a negative view; make it from tensor.resolve_neg()")
            if gradient.layout != torch.strided and not self._takes_sparse:
                raise RuntimeError(
                    f"{name} has a sparse gradient, which {type(optimizer).__name__} cannot use; "
                    "make it dense (sparse=False), or give it to SGD or torch.optim.SparseAdam"
                )

        shared, kinds = overlapping(params), []  # threads would race on shared memory
        for row, (name, param, gradient, state) in enumerate(
            zip(names, params, gradients, states, strict=True)
        ):
            group, used = optimizer.param_groups[groups[row]], dict(variants[groups[row]].moments)
            formats, keys = complete(name, seeds[row], param, state, used, group["master"], group["moments"])
            floats = (state[key] for key in keys if key and state[key].is_floating_point())
            backend = serving(gradient, param, *floats)  # `complete` has made the others fit
            if row in shared and backend is not REFERENCE:
                backend = fall_back("parameters that share memory")
            place = param.device, type(param), row if row in shared else None
            kinds.append((backend, _format(gradient.dtype), tuple(formats), keys, *place))

        parts = []
        for (backend, gradient_format, formats, keys, *_), members in partition(kinds):
            numbers, tags = np.unique(groups[members], return_inverse=True)
            own_groups = TableGroups([variants[number] for number in numbers], picker(numbers.tolist()))
            layout = Layout(formula_of(own_groups.variants), gradient_format, formats[0], formats[1:])
            keys = "step", SEED if layout.stochastic else None, *keys
            part = _Part(Shape(backend, members, params), layout, keys, own_groups, tags)
            if backend is not REFERENCE:
                part = part._replace(known=part.table(params, gradients, states).pointers())
            parts.append(part)
        return parts


def _states(optimizer: Optimizer, params: list[Tensor]) -> list[State]:
    """Hashing a tensor is a Python call. The states are usually in the parameters' order, and need none."""
    state = optimizer.state
    if len(state) == len(params) and all(map(is_, state, params)):
        return list(state.values())
    return list(map(state.__getitem__, params))


def _format(dtype: torch.dtype) -> str:
    return PLAIN.get(dtype, str(dtype))
