"""How the reference back end runs a rule that looks at whole tensors.

The rule's own `sum()` would see one shard only. So this computes its traced graph instead, with torch's
operations, in the same passes as the kernels.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from surestep.kernels.backend import Partials
from surestep.kernels.batched import pieces_of, powers, reals, scaled
from surestep.kernels.formats import load
from surestep.kernels.records import GRADIENT, STEP, WEIGHT, Decision, Layout, Moments, Options, Update
from surestep.kernels.table import Table
from surestep.kernels.tracing import graph
from surestep.kernels.tracing.formula import Formula, Groups, sums_of
from surestep.kernels.tracing.graph import Node, needed, node

ROW = "row"  # the only option that such a rule's stand-in reads

_LOGIC = {"and": "logical_and", "or": "logical_or", "not": "logical_not"}
_doubles: Callable[..., Tensor] = partial(torch.tensor, dtype=torch.float64, device="cpu")


def _evaluate(outputs: Sequence[Node], given: Mapping[Node, Tensor]) -> list[Tensor]:
    """Numbers are float64 on the CPU, and elements like the weight. Each is dropped after its last use."""
    values, order = dict(given), needed(outputs, given.__contains__)
    uses = Counter([*outputs, *(operand for each in order for operand in each.inputs)])
    for each in order:
        operands = [values[operand] for operand in each.inputs]
        if each.op == "literal":
            values[each] = _doubles(graph.value_of(each))
        elif each.op == "broadcast":
            weight = given[graph.WEIGHT]
            values[each] = operands[0].to(weight.dtype).to(weight.device).expand(weight.shape)
        elif each.op == "float":
            values[each] = operands[0].to(given[graph.WEIGHT].dtype if each.per_element else torch.float64)
        else:
            values[each] = getattr(torch, _LOGIC.get(each.op, each.op))(*operands)
        for operand in each.inputs:
            uses[operand] -= 1
            if not uses[operand]:
                del values[operand]
    return [values[output] for output in outputs]


def _elements(formula: Formula, gradient: Tensor, weight: Tensor, *moments: Tensor) -> dict[Node, Tensor]:
    nodes = graph.GRADIENT, graph.WEIGHT, *(node("moment", key) for key in formula.keys)
    return dict(zip(nodes, (gradient, weight, *moments), strict=True))


def update_for(formula: Formula) -> Update:
    """The rule itself; or, if it has wholes, a stand-in that takes them from the group's `ROW`."""
    if not formula.wholes:
        return formula.update

    def update(weight: Tensor, gradient: Tensor, state: Moments, group: Options, step: float) -> Tensor:
        case = formula.cases[int(group[ROW][0])]
        numbers = dict(zip([*formula.fields, graph.STEP], _doubles([*group[ROW], step]), strict=True))
        elements = _elements(formula, gradient, weight, *state.values())
        *moments, new_weight = _evaluate([*case.new_moments, case.new_weight], numbers | elements)
        state.update(zip(formula.keys, moments, strict=True))
        return new_weight

    return update


def constants(table: Table, formula: Formula, groups: Groups) -> Tensor:
    steps = (torch.stack([step.view(()) for step in table.column(STEP)]) + 1).cpu().double()
    rows = _doubles(list(map(float, formula.rows(groups)))).view(len(steps), -1)
    found = _evaluate(
        formula.constants, dict(zip([*formula.fields, graph.STEP], (*rows.T, steps), strict=True))
    )
    return torch.stack(torch.broadcast_tensors(*found), dim=1)


def _total(op: str, x: Tensor) -> float:
    if op == "squares" and x.numel():
        return float(powers(list(pieces_of(x)), 2, math.inf)[:, 0].sum())
    return float(x.sum())


def add_up(table: Table, layout: Layout, stage: int, constants: Tensor, by: Decision) -> Partials:
    """Each tensor is one chunk."""
    formula, columns = layout.formula, layout.formula.sums(stage)
    sums = np.zeros((len(constants), len(columns)))

    def loaded(row: int, at: int, name: str) -> Tensor:
        extras = table.columns[WEIGHT + 2 * at + 1]
        return load(name, table.column(WEIGHT + 2 * at)[row], extras[row] if extras else None)

    for row, numbers in enumerate(constants):
        if by.reason or not (own := sums_of(formula.cases[int(numbers[0])], stage)):
            continue
        operands = scaled([table.column(GRADIENT)[row]], by.multiplier, by.limit)
        operands += (loaded(row, *each) for each in enumerate((layout.weight, *layout.moments)))
        given = dict(zip(formula.constants, numbers, strict=True)) | _elements(formula, *reals(operands))
        for each, terms in zip(own, _evaluate([each.inputs[0] for each in own], given), strict=True):
            sums[row, columns.index(each)] = _total(each.op, terms)
    return Partials(torch.from_numpy(sums), np.arange(len(sums), dtype=np.int64))
