"""From the tables of Muon's parameters to those of its two passes, round by round."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import compress

import numpy as np
import torch
from torch import Tensor

from surestep.common.names import group_names
from surestep.kernels.records import GRADIENT, MOMENTS, SEED, STEP, WEIGHT, Layout
from surestep.kernels.table import Shape, Table, addresses, picker
from surestep.kernels.tracing.formula import formula_of
from surestep.kernels.tracing.rule import Rule
from surestep.optim.fused import Group
from surestep.optim.muon.options import Settings
from surestep.optim.muon.rounds import Member, Round, rounds_for
from surestep.optim.plan import Prepared, TableGroups
from surestep.parallel.ranks import ALONE, Ranks
from surestep.parallel.regions import holders

Part = tuple[Table, Layout, TableGroups]


class Passes:
    """The rows of one table that are in one round. It holds no tensor of the user's."""

    def __init__(self, number: int, shape: Shape, directions: Mapping[int, Tensor]) -> None:
        self._number = number
        self._rows = [row for row, place in enumerate(shape.members) if place in directions]
        places = [shape.members[row] for row in self._rows]
        self._directions = [directions[place] for place in places]
        self._shape = Shape(shape.backend, places, directions)
        self._counts = torch.zeros(len(places), dtype=torch.float32, device=shape.device)

    def first(self, prepared: Prepared, steps: Sequence[Tensor]) -> Part:
        """From the gradients to the momentum and the directions. `steps` has each parameter's count.

        Every pass counts a step, so this one gets copies of the counts.
        """
        (table, layout), groups = prepared.tables[self._number], prepared.groups[self._number]
        torch.cat([step.view(1) for step in self._shape.pick(steps)], out=self._counts)
        columns = GRADIENT, self._counts.unbind(), SEED, self._directions, None, MOMENTS, MOMENTS + 1
        return self._table(table, columns), layout._replace(weight="fp32"), groups

    def second(self, prepared: Prepared, rule: Rule, options: list[Group]) -> Part:
        """From the orthogonalized directions to the weights."""
        (table, layout), groups = prepared.tables[self._number], prepared.groups[self._number]
        groups = groups._replace(variants=rule.variants(groups.pick(options)))
        layout = Layout(formula_of(groups.variants), "fp32", layout.weight, ())
        return self._table(table, (self._directions, STEP, SEED, WEIGHT, WEIGHT + 1)), layout, groups

    def _table(self, table: Table, columns: Sequence[int | Sequence[Tensor] | None]) -> Table:
        """A column is the number of one of `table`, tensors of our own, or unused."""
        pick, tags = picker(self._rows), np.asarray(table.tags)[self._rows]
        tensors = [
            (pick(table.column(each)) if table.columns[each] else None) if isinstance(each, int) else each
            for each in columns
        ]
        if table.known is None:
            return Table(self._shape, tensors, tags)
        known = np.zeros((len(tags), len(columns) + 1), np.int64)
        known[:, -1] = tags
        for at, each in enumerate(columns):
            if each is not None:
                known[:, at] = table.known[self._rows, each] if isinstance(each, int) else addresses(each)
        return Table(self._shape, tensors, tags, known)


class Schedule:
    """The rounds of an update, kept until the tables, the options or the ranks change."""

    def __init__(self, prepared: Prepared, settings: list[Settings | None], groups: list[Group]) -> None:
        """Raises if a parameter cannot be orthogonalized."""
        self._sorted, self._settings = prepared.groups, settings
        self._rounds: list[tuple[Round, list[Passes]]] = []
        self._replicas: Ranks | None = None
        for member in self._members(prepared, groups):
            member.settings.matrices(member.name, member.param)
            holders(member.name, member.param, ALONE)

    def fits(self, prepared: Prepared, settings: list[Settings | None]) -> bool:
        """The plan makes a new list of groups whenever it sorts the tables again."""
        return prepared.groups is self._sorted and settings == self._settings

    @torch.inference_mode(False)  # the scratch memory outlives the caller's mode
    def rounds(
        self, prepared: Prepared, groups: list[Group], replicas: Ranks
    ) -> list[tuple[Round, list[Passes]]]:
        """Each round, with the passes of each table that has rows in it."""
        if replicas is not self._replicas:
            self._rounds = []
            for each in rounds_for(self._members(prepared, groups), replicas):
                parts = [
                    Passes(number, table.shape, each.directions)
                    for number, (table, _) in enumerate(prepared.tables)
                    if not each.directions.keys().isdisjoint(table.shape.members)
                ]
                self._rounds.append((each, parts))
            self._replicas = replicas
        return self._rounds

    def _members(self, prepared: Prepared, groups: list[Group]) -> list[Member]:
        pairs = [(p, own) for group, own in zip(groups, self._settings, strict=True) for p in group["params"]]
        present = compress(zip(group_names(groups), pairs, strict=True), prepared.present)
        return [Member(place, name, param, own) for place, (name, (param, own)) in enumerate(present) if own]
