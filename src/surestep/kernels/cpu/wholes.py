"""The programs for a rule that looks at whole tensors. They move nothing. A row's tag is its own number."""

from __future__ import annotations

from functools import cache
from types import ModuleType
from typing import Any

from llvmlite import ir
from numba import carray, types
from numba.np.unsafe.ndarray import to_fixed_tuple

from surestep.kernels.cpu.codegen import ELEMENTS, INLINED
from surestep.kernels.cpu.compiler import program
from surestep.kernels.cpu.formats import FORMATS
from surestep.kernels.cpu.lanes import I32, LANES, Floats, Lanes, call, function, splat, vector
from surestep.kernels.cpu.memory import float_at
from surestep.kernels.records import GRADIENT, STEP, WEIGHT, Layout
from surestep.kernels.tracing import graph
from surestep.kernels.tracing.formula import Formula, sums_of
from surestep.kernels.tracing.graph import PYTHON, Printer, needed, node
from surestep.kernels.tracing.rule import Variant
from surestep.kernels.tracing.source import function_source, indented, module_from

_IMPORTS = """\
import math
from numba import njit
from surestep.kernels.cpu import formats, lanes, memory, programs, wholes
"""

# Sums are taken in float64, where no square of an fp32 overflows or vanishes.
_F64 = ir.DoubleType()
Doubles = Lanes("Doubles", _F64, types.float64)


def _widened(builder: Any, x: Any, count: Any) -> Any:
    """The first `count` lanes, and zeros: a rule may turn the padding into anything."""
    inside = builder.icmp_signed(
        "<", vector(I32)(list(range(LANES))), splat(builder, builder.trunc(count, I32))
    )
    return builder.fpext(builder.select(inside, x, x.type(None)), vector(_F64))


@function(Doubles())
def zeros(builder: Any) -> Any:
    return vector(_F64)(None)


@function(Doubles(Doubles, Floats, types.int64))
def add_sum(builder: Any, running: Any, x: Any, count: Any) -> Any:
    return builder.fadd(running, _widened(builder, x, count))


@function(Doubles(Doubles, Floats, types.int64))
def add_squares(builder: Any, running: Any, x: Any, count: Any) -> Any:
    wide = _widened(builder, x, count)
    return builder.fadd(running, builder.fmul(wide, wide))


@function(types.float64(Doubles))
def total(builder: Any, running: Any) -> Any:
    return call(builder, f"llvm.vector.reduce.fadd.v{LANES}f64", _F64, _F64(0), running)


@cache
def constants(formula: Formula, columns: int) -> Any:
    """Shares a row of the formula's for each tensor, and writes the constants. Run once for each tensor."""
    code, width = module_from(f"{_IMPORTS}\n{INLINED}{formula.prepare_source(PYTHON)}"), len(formula.fields)

    def run(row: Any, start: int, stop: int, shared: Any, out: Any) -> None:
        fields = to_fixed_tuple(carray(shared, width * (row[columns] + 1))[-width:], width)
        found = code.prepare(fields, types.float64(float_at(row[STEP])[0] + types.float32(1)))
        for at in range(len(found)):
            out[at] = found[at]

    return program(run, f"constants_{columns}_{width}_{code.__name__}")


def _code_for(layout: Layout, stage: int) -> ModuleType:
    """A module with `add_up`, which is the loop over a chunk for each case."""
    formula, slots = layout.formula, layout.formula.sums(stage)
    gradient = f"formats.{FORMATS[layout.gradient].load.__name__}(addresses[{GRADIENT}], 0, at)"
    loads = {graph.GRADIENT: f"programs.clamp({gradient}, limit) * multiplier"}
    operands = graph.WEIGHT, *(node("moment", key) for key in formula.keys)
    for at, (operand, name) in enumerate(zip(operands, (layout.weight, *layout.moments), strict=True)):
        place = f"addresses[{WEIGHT + 2 * at}], addresses[{WEIGHT + 2 * at + 1}], at"
        loads[operand] = f"formats.{FORMATS[name].load.__name__}({place})"

    def body(case: Variant) -> list[str]:
        if not (own := sums_of(case, stage)):
            return ["pass"]
        prefix, terms = f"case{formula.cases.index(case)}_", [each.inputs[0] for each in own]
        printer = Printer(ELEMENTS, formula.broadcasts("lanes.repeated(constants[{}])"), prefix)
        for each in needed(terms, printer.names.__contains__):
            if each in loads:
                printer.assign(each, loads[each])
        names = {each: f"{prefix}sum{slots.index(each)}" for each in own}
        for (each, name), term in zip(names.items(), printer.compute(*terms), strict=True):
            printer.lines.append(f"{name} = wholes.add_{each.op}({name}, {term}, stop - i)")
        return [
            *(f"{name} = wholes.zeros()" for name in names.values()),
            f"for i in range(start, stop, {LANES}):",
            *indented(["at = memory.Block(i, stop - i, False)", *printer.lines]),
            *(f"out[{slots.index(each)}] = wholes.total({name})" for each, name in names.items()),
        ]

    signature = "add_up(addresses, constants, multiplier, limit, start, stop, out)"
    return module_from(f"{_IMPORTS}\n{INLINED}{function_source(signature, formula.switch_source(body))}")


@cache
def add_up(layout: Layout, columns: int, stage: int) -> Any:
    """Shares the multiplier and the limit, then each tensor's constants. Writes the chunk's sums."""
    code, width = _code_for(layout, stage), len(layout.formula.constants)

    def run(row: Any, start: int, stop: int, shared: Any, out: Any) -> None:
        addresses = to_fixed_tuple(carray(row, columns), columns)
        numbers = to_fixed_tuple(carray(shared, 2 + width * (row[columns] + 1))[-width:], width)
        code.add_up(addresses, numbers, shared[0], shared[1], start, stop, out)

    return program(run, f"add_up_{columns}_{width}_{code.__name__}")
