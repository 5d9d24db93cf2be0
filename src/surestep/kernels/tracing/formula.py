"""What one kernel computes, split into a part for each tensor and a part for each element."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from torch import Tensor

from surestep.kernels.records import Options
from surestep.kernels.tracing.graph import CASE, STEP, SUMS, WHOLES, Node, Printer, literal, needed, node
from surestep.kernels.tracing.rule import Variant
from surestep.kernels.tracing.source import function_source, indented, tuple_source


class Groups(NamedTuple):
    """The groups that a table's tags point to. For a formula with `wholes`, each tensor is a group."""

    variants: Sequence[Variant]
    options: Sequence[Options]
    wholes: Tensor | None = None  # float64: for each tensor, the values of the formula's `wholes`


def _graph(variant: Variant) -> list[Node]:
    return needed([*variant.new_moments, variant.new_weight, *(value for _, value in variant.scalars)])


@cache
def sums_of(variant: Variant, stage: int) -> list[Node]:
    """The sums that a variant takes in its first pass over the elements, or in a later one."""
    return [each for each in _graph(variant) if each.op in SUMS and each.passes == stage]


class Formula:
    """Variants of a rule that have the same moments, as the cases of one kernel.

    So groups with and without weight decay still share a launch. The host sends a *row* for each group: the
    number of its case, then its numeric options. From a row and a step, a kernel works out the *constants*
    in float64. Only those, rounded to fp32, enter the loop over the elements.

    A rule that looks at whole tensors has a row for each tensor instead, which ends with its `wholes`: its
    sums, size and scalar moments. The constants then end with the new values of the `scalars`.
    """

    def __init__(self, cases: tuple[Variant, ...]) -> None:
        self.cases = cases
        self.update, self.keys = cases[0].update, [key for key, _ in cases[0].moments]
        self.name = re.sub(r"\W", "", getattr(self.update, "__name__", "rule"), flags=re.ASCII)
        nodes = dict.fromkeys(each for case in cases for each in _graph(case))
        self.wholes = [each for each in nodes if each.op in WHOLES]
        self.scalars = list(dict.fromkeys(key for case in cases for key, _ in case.scalars))
        self.fields = [CASE, *(each for each in nodes if each.op == "option"), *self.wholes]
        self.constants = [CASE, *(each.inputs[0] for each in nodes if each.op == "broadcast")]
        self.constants += map(self._new_scalar, self.scalars)
        self._read = self._reader()

    def _new_scalar(self, key: str) -> Node:
        """Whichever value the row's case gives it."""
        value = literal(0)
        for at, case in enumerate(self.cases):
            if (own := dict(case.scalars).get(key)) is not None:
                value = node("where", node("eq", CASE, literal(at)), own, value)
        return value

    def sums(self, stage: int) -> list[Node]:
        """The sums of one pass, over all the cases."""
        return list(dict.fromkeys(each for case in self.cases for each in sums_of(case, stage)))

    def _reader(self) -> Callable[..., list[float]]:
        """Compiled, since it visits every group at every update. Other cases' options read as 0."""
        rows = []
        for at, case in enumerate(self.cases):
            own = set(_graph(case)).difference(self.wholes)
            options = [str(field.operands[0]) if field in own else "0.0" for field in self.fields[1:]]
            rows.append(tuple_source([f"{at}.0", *options]))
        tests = "".join(f"{row} if case is cases[{at}] else " for at, row in enumerate(rows[:-1]))
        loop = ["for case, group in zip(variants, groups):", f"    numbers += {tests}{rows[-1]}"]
        namespace: dict[str, Any] = {"cases": self.cases}
        exec(function_source("read(variants, groups)", ["numbers = []", *loop, "return numbers"]), namespace)
        reader: Callable[..., list[float]] = namespace["read"]
        return reader

    def option_rows(self, groups: Groups) -> list[float]:
        """The groups' rows as they are now, end to end, with 0 for the wholes. An option may be a tensor."""
        return self._read(groups.variants, groups.options)

    def rows(self, groups: Groups) -> list[float]:
        """The same with the wholes, which the host has to read."""
        numbers, width = self.option_rows(groups), len(self.fields)
        if self.wholes:
            assert groups.wholes is not None
            for at, column in enumerate(groups.wholes.T.tolist(), width - len(self.wholes)):
                numbers[at::width] = column
        return numbers

    def prepare_source(self, templates: Mapping[str, str]) -> str:
        """`prepare(row, step)`, which returns the constants."""
        printer = Printer(templates, {STEP: "step"} | {x: f"row[{at}]" for at, x in enumerate(self.fields)})
        constants = tuple_source(printer.compute(*self.constants))
        return function_source("prepare(row, step)", [*printer.lines, f"return {constants}"])

    def broadcasts(self, template: str) -> dict[Node, str]:
        """The source of each constant in the loop over the elements, from a template for its position."""
        return {node("broadcast", number): template.format(at) for at, number in enumerate(self.constants)}

    def switch_source(self, body: Callable[[Variant], list[str]]) -> list[str]:
        """The lines that `body` gives for each case, under a branch on the first of `constants`."""
        if len(self.cases) == 1:
            return body(self.cases[0])
        tests = [f"{'elif' if at else 'if'} constants[0] == {at}:" for at in range(len(self.cases) - 1)]
        branches = zip([*tests, "else:"], self.cases, strict=True)
        return [line for test, case in branches for line in (test, *indented(body(case)))]


_formula = cache(Formula)


def formula_of(variants: Sequence[Variant]) -> Formula:
    """The formula for these variants. Their order and repeats don't matter, so they compile nothing new."""
    return _formula(tuple(sorted(dict.fromkeys(variants), key=lambda case: [x.op for x in _graph(case)])))
