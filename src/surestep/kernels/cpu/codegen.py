"""A traced rule as Numba code, between the loads and stores of a layout's formats."""

from __future__ import annotations

from types import ModuleType

from surestep.kernels.cpu.formats import FORMATS
from surestep.kernels.records import WEIGHT, Layout
from surestep.kernels.tracing import graph
from surestep.kernels.tracing.graph import OPERATORS, PYTHON, Printer, needed, node
from surestep.kernels.tracing.rule import Variant
from surestep.kernels.tracing.source import function_source, module_from

_IMPORTS = """\
import math
from numba import njit
from surestep.kernels.cpu import formats, lanes
"""
INLINED = '@njit(inline="always")\n'  # before type inference, so that Numba compiles the body only once

ELEMENTS = OPERATORS | {
    "abs": "lanes.magnitude({})",
    "sqrt": "lanes.sqrt({})",
    "where": "lanes.where({}, {}, {})",
    "float": "lanes.where({}, lanes.repeated(1.0), 0.0)",
    "neg": "-0.0 - {}",
    "not": "lanes.inverted({})",
}


def code_for(layout: Layout) -> ModuleType:
    """A module with `prepare(row, step)`, and `update(gradient, addresses, constants, at, noise)`.

    `update` loads, updates and stores one block. `addresses` is the tensor's row of the table.
    """
    formula = layout.formula
    operands = [graph.WEIGHT, *(node("moment", key) for key in formula.keys)]
    loads, stores = {}, []
    for at, (operand, name) in enumerate(zip(operands, (layout.weight, *layout.moments), strict=True)):
        place = f"addresses[{WEIGHT + 2 * at}], addresses[{WEIGHT + 2 * at + 1}], at"
        loads[operand] = f"formats.{FORMATS[name].load.__name__}({place})"
        stores.append(f"formats.{FORMATS[name].store.__name__}({{}}, {place}, noise)")

    def body(case: Variant) -> list[str]:
        known = formula.broadcasts("lanes.repeated(constants[{}])") | {graph.GRADIENT: "gradient"}
        printer = Printer(ELEMENTS, known, prefix=f"case{formula.cases.index(case)}_")

        def compute(*outputs: graph.Node) -> list[str]:
            for each in needed(outputs, printer.names.__contains__):
                if each in loads:
                    printer.assign(each, loads[each])
            return printer.compute(*outputs)

        # The weight is loaded as late as the rule allows, which leaves its registers to the moments. What
        # does not need it starts first, so that the moments are rounded while a division runs.
        moments = compute(*case.new_moments)
        rest = needed([case.new_weight], printer.names.__contains__)
        compute(*(each for each in rest if graph.WEIGHT not in needed([each])))
        printer.lines += map(str.format, stores[1:], moments)
        (weight,) = compute(case.new_weight)
        return [*printer.lines, stores[0].format(weight)]

    update = function_source("update(gradient, addresses, constants, at, noise)", formula.switch_source(body))
    return module_from(f"{_IMPORTS}\n{INLINED}{formula.prepare_source(PYTHON)}\n{INLINED}{update}")
