"""The passes that come before an update whose rule looks at whole tensors: sums, sizes and scalar moments.

A pass runs the rule as far as its sums, and moves nothing. A sum that depends on another takes one pass more.
The results stay on the device, and a pass takes one collective for each mesh, however many tensors there are.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import compress, count

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from surestep.common.transfer import send
from surestep.kernels.records import WEIGHT, Layout
from surestep.kernels.table import Table
from surestep.kernels.tracing.formula import Groups, sums_of
from surestep.kernels.tracing.graph import GRADIENT, SIZE, Node, node
from surestep.kernels.tracing.rule import Variant
from surestep.optim.base import parameters
from surestep.optim.fused import Group
from surestep.optim.plan import Prepared, TableGroups
from surestep.optim.storage import counter
from surestep.parallel import norms, shards


def _sent(values: object, device: torch.device) -> Tensor:
    return send(torch.from_numpy(np.asarray(values)), device)


class _Part:
    """One table, in which each tensor is now a group of its own, with what is known about it so far."""

    def __init__(self, table: Table, layout: Layout, groups: TableGroups, options: list[Group]) -> None:
        shape, tags, rows = table.shape, np.asarray(table.tags).tolist(), np.arange(len(table.shape.members))
        known = None if table.known is None else np.column_stack([table.known[:, :-1], rows])
        self.table, self.layout = table._replace(tags=rows, known=known), layout
        self.device = shape.device if shape.backend.defers else torch.device("cpu")
        self.values = torch.zeros(
            len(rows), len(layout.formula.wholes), dtype=torch.float64, device=self.device
        )
        self._scalars: dict[str, tuple[list[Tensor], Tensor]] = {}  # as they are held, and as one vector
        variants, own = groups.variants, groups.pick(options)
        self.groups = Groups([variants[tag] for tag in tags], [own[tag] for tag in tags], self.values)

    def column(self, whole: Node) -> Tensor:
        return self.values[:, self.layout.formula.wholes.index(whole)]

    def read(self, optimizer: Optimizer, params: Sequence[Tensor]) -> None:
        """Fill in the sizes and the scalar moments, which this makes if they are missing."""
        formula, weights = self.layout.formula, self.table.column(WEIGHT)
        if SIZE in formula.wholes:
            self.column(SIZE).copy_(_sent([p.numel() * (1 + p.is_complex()) for p in params], self.device))
        for key in formula.scalars:
            # The rows whose variant lacks this moment share a stand-in.
            held = [counter(weights[0], 0, torch.float32)] * len(params)
            for row, variant in enumerate(self.groups.variants):
                if key in dict(variant.scalars):
                    state = optimizer.state[params[row]]
                    held[row] = state[key] = counter(weights[row], state.get(key, 0), torch.float32)
            self._scalars[key] = held, (old := send(torch.stack(held), self.device))
            if node("scalar", key) in formula.wholes:
                self.column(node("scalar", key)).copy_(old)

    def _constants(self) -> Tensor:
        return self.table.shape.backend.constants(self.table, self.layout, self.groups)

    def add_up(self, stage: int, decision: Tensor) -> None:
        """Fill in the sums of one pass, over this rank's elements."""
        if not (sums := self.layout.formula.sums(stage)):
            return
        backend = self.table.shape.backend
        partials = backend.add_up(self.table, self.layout, stage, self._constants(), decision)
        if len(partials.owners):
            for each, found in zip(sums, norms.by_row(len(self.values), partials).T, strict=True):
                self.column(each).copy_(found)

    def new_scalars(self, decision: Tensor) -> list[tuple[list[Tensor], Tensor]]:
        """For each scalar moment: its tensors, and their values after the update or the skip."""
        if not self._scalars:
            return []
        skipped, new = send(decision, self.device)[0] != 0, self._constants().T[-len(self._scalars) :].float()
        return [
            (held, send(torch.where(skipped, old, value), self.table.shape.device))
            for (held, old), value in zip(self._scalars.values(), new, strict=True)
        ]


def _join_shards(parts: list[_Part], params: list[Tensor], stage: int, sums: list[Node]) -> None:
    """Add up the ranks' sums. Rows and columns do not follow the tables, which may differ among the ranks."""
    device = next((part.device for part in parts if part.device.type != "cpu"), torch.device("cpu"))
    total = torch.zeros(len(params), len(sums), dtype=torch.float64, device=device)
    places = [
        (part.column(each), members, sums.index(each))
        for part in parts
        for members in [_sent(part.table.shape.members, device)]
        for each in part.layout.formula.sums(stage)
    ]
    for column, members, at in places:
        total[members, at] = send(column, device)
    sharded = list(map(shards.is_sharded, params))
    rows = _sent(np.flatnonzero(sharded), device)
    total[rows] = norms.across_shards(list(compress(params, sharded)), total[rows], largest=False)
    for column, members, at in places:
        column.copy_(send(total[members, at], column.device))


def _pool_norms(parts: list[_Part], pools: list[int]) -> None:
    """Give each tensor the squared gradient norm of its whole pool. `pools` has a number for each."""
    squares = node("squares", GRADIENT)
    parts = [part for part in parts if squares in part.layout.formula.wholes]
    device = next((part.device for part in parts if part.device.type != "cpu"), torch.device("cpu"))
    # A mask and a plain sum, since a GPU's `index_add_` has no fixed order.
    numbers = np.unique(pools)[:, None]
    masks = [_sent(numbers == part.table.shape.pick(pools), device) for part in parts]
    pairs = list(zip(parts, masks, strict=True))
    totals = sum(send(part.column(squares), device).where(mask, 0).sum(1, True) for part, mask in pairs)
    for part, mask in pairs:
        part.column(squares).copy_(send(torch.where(mask, totals, 0).sum(0), part.device))


class Wholes:
    """Runs the passes. `prepared` is then ready to be applied, and `store_scalars` ends the update."""

    @torch.no_grad()
    def __init__(
        self,
        optimizer: Optimizer,
        prepared: Prepared,
        variants: list[Variant],
        options: list[Group],
        decision: Tensor,
        pools: list[int] | None = None,
    ) -> None:
        params = list(compress(parameters(optimizer), prepared.present))
        pairs = zip(prepared.tables, prepared.groups, strict=True)
        parts = [_Part(table, layout, groups, options) for (table, layout), groups in pairs]
        for part in parts:
            part.read(optimizer, part.table.shape.pick(params))
        for stage in count(1):
            if not (
                sums := list(
                    dict.fromkeys(x for each in dict.fromkeys(variants) for x in sums_of(each, stage))
                )
            ):
                break
            for part in parts:
                part.add_up(stage, decision)
            if shards.any_sharded(params):
                _join_shards(parts, params, stage, sums)
            if pools is not None and stage == 1:
                of_each = [n for n, g in zip(pools, optimizer.param_groups, strict=True) for _ in g["params"]]
                _pool_norms(parts, list(compress(of_each, prepared.present)))
        self._scalars = [each for part in parts for each in part.new_scalars(decision)]
        self.prepared = prepared._replace(
            tables=[(part.table, part.layout) for part in parts],
            groups=[_fixed(part.groups) for part in parts],
        )

    def store_scalars(self) -> None:
        for held, values in self._scalars:
            torch._foreach_copy_(held, list(values.unbind()))


def _fixed(groups: Groups) -> TableGroups:
    return TableGroups(list(groups.variants), lambda _: groups.options, groups.wholes)
