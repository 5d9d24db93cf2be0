"""What one kernel computes, split into a part for each tensor and a part for each element."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from surestep.kernels.records import Options
from surestep.kernels.tracing.graph import CASE, STEP, Node, Printer, needed, node
from surestep.kernels.tracing.rule import Variant
from surestep.kernels.tracing.source import function_source, indented, tuple_source


class Groups(NamedTuple):
    """The groups that a table's tags point to."""

    variants: Sequence[Variant]
    options: Sequence[Options]


def _graph(variant: Variant) -> list[Node]:
    return needed([*variant.new_moments, variant.new_weight])


class Formula:
    """Variants of a rule that have the same moments, as the cases of one kernel.

    So groups with and without weight decay still share a launch. The host sends a *row* for each group: the
    number of its case, then its numeric options. From a row and a step, a kernel works out the *constants*
    in float64. Only those, rounded to fp32, enter the loop over the elements.
    """

    def __init__(self, cases: tuple[Variant, ...]) -> None:
        self.cases = cases
        self.update, self.keys = cases[0].update, [key for key, _ in cases[0].moments]
        self.name = re.sub(r"\W", "", getattr(self.update, "__name__", "rule"), flags=re.ASCII)
        nodes = dict.fromkeys(each for case in cases for each in _graph(case))
        self.fields = [CASE, *(each for each in nodes if each.op == "option")]
        self.constants = [CASE, *(each.inputs[0] for each in nodes if each.op == "broadcast")]
        self._read = self._reader()

    def _reader(self) -> Callable[..., list[float]]:
        """Compiled, since it visits every group at every update. Other cases' options read as 0."""
        rows = []
        for at, case in enumerate(self.cases):
            own = set(_graph(case))
            options = [str(field.operands[0]) if field in own else "0.0" for field in self.fields[1:]]
            rows.append(tuple_source([f"{at}.0", *options]))
        tests = "".join(f"{row} if case is cases[{at}] else " for at, row in enumerate(rows[:-1]))
        loop = ["for case, group in zip(variants, groups):", f"    numbers += {tests}{rows[-1]}"]
        namespace: dict[str, Any] = {"cases": self.cases}
        exec(function_source("read(variants, groups)", ["numbers = []", *loop, "return numbers"]), namespace)
        reader: Callable[..., list[float]] = namespace["read"]
        return reader

    def rows(self, groups: Groups) -> list[float]:
        """The groups' rows as they are now, end to end. A number may be a one-element tensor."""
        return self._read(*groups)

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
