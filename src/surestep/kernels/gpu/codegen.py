"""A traced rule as Triton code. Its operations are the CPU's, so that both round alike."""

from __future__ import annotations

from types import ModuleType

import triton
import triton.language as tl

from surestep.kernels.tracing.formula import Formula, sums_of
from surestep.kernels.tracing.graph import GRADIENT, OPERATORS, WEIGHT, Node, Printer, node
from surestep.kernels.tracing.rule import Variant
from surestep.kernels.tracing.source import function_source, module_from, tuple_source

_IMPORTS = """\
import triton
import triton.language as tl
from surestep.kernels.gpu.codegen import power
from surestep.kernels.gpu.common import number
"""
_JIT = "@triton.jit\n"

_SHARED = OPERATORS | {
    "neg": "{} * -1.0",  # Triton's minus is 0 - x, which loses the sign of a zero
    "abs": "tl.abs({})",
    "where": "tl.where({}, {}, {})",
}
_NUMBERS = _SHARED | {
    "literal": "tl.full(step.shape, {}, tl.float64)",
    "float": "{}.to(tl.float64)",
    "pow": "power({}, {})",
    "sqrt": "tl.sqrt({})",
    "exp": "tl.exp({})",
    "log": "tl.log({})",
}
_ELEMENTS = _SHARED | {
    "broadcast": "tl.broadcast_to({}, gradient.shape)",
    "float": "{}.to(tl.float32)",
    "pow": "power({}.to(tl.float64), {}.to(tl.float64)).to(tl.float32)",
    "div": "tl.div_rn({}, {})",
    "sqrt": "tl.sqrt_rn({})",
}


@triton.jit
def power(base: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    """C's pow, in float64. Triton has none that its interpreter can run too."""
    size = tl.where((exponent == 0) | (tl.abs(base) == 1), 1.0, tl.exp(exponent * tl.log(tl.abs(base))))
    whole = tl.floor(exponent) == exponent
    odd = whole & (tl.floor(exponent * 0.5) != exponent * 0.5)
    signed = tl.where(odd & (base.to(tl.int64, bitcast=True) < 0), size * -1.0, size)
    return tl.where((base < 0) & (base > float("-inf")) & ~whole, float("nan"), signed)


def _printer(formula: Formula, case: Variant) -> Printer:
    known = {WEIGHT: "weight", GRADIENT: "gradient"}
    known |= {node("moment", key): f"moments[{at}]" for at, key in enumerate(formula.keys)}
    known |= {number: f"constants[{at}]" for at, number in enumerate(formula.constants)}
    return Printer(_ELEMENTS, known, prefix=f"case{formula.cases.index(case)}_")


def code_for(formula: Formula) -> ModuleType:
    """A module with `prepare(row, step)`, and `update(weight, gradient, moments, constants)`.

    `update` returns the new weight, then the new moments.
    """
    results = [f"new{at}" for at in range(1 + len(formula.keys))]

    def body(case: Variant) -> list[str]:
        printer = _printer(formula, case)
        *moments, weight = printer.compute(*case.new_moments, case.new_weight)
        return [*printer.lines, *map("{} = {}".format, results, (weight, *moments))]

    lines = [*formula.switch_source(body), f"return {tuple_source(results)}"]
    update = function_source("update(weight, gradient, moments, constants)", lines)
    return module_from(f"{_IMPORTS}\n{_JIT}{formula.prepare_source(_NUMBERS)}\n{_JIT}{update}")


def terms_for(formula: Formula, stage: int) -> ModuleType:
    """A module with `terms(weight, gradient, moments, constants)`: in float64, what one pass adds up."""
    results = {each: f"term{at}" for at, each in enumerate(formula.sums(stage))}

    def body(case: Variant) -> list[str]:
        printer = _printer(formula, case)
        terms: dict[Node, str] = dict.fromkeys(results, "tl.zeros(gradient.shape, tl.float64)")
        for each in sums_of(case, stage):
            wide = f"{printer.compute(*each.inputs)[0]}.to(tl.float64)"
            terms[each] = f"{wide} * {wide}" if each.op == "squares" else wide
        return [*printer.lines, *(f"{results[each]} = {term}" for each, term in terms.items())]

    lines = [*formula.switch_source(body), f"return {tuple_source(results.values())}"]
    terms = function_source("terms(weight, gradient, moments, constants)", lines)
    return module_from(f"{_IMPORTS}\n{_JIT}{terms}")


def scalar_code(arguments: list[Node], results: list[Node]) -> ModuleType:
    """A module with `compute(out, *arguments)`, which stores the results. An argument is as for `number`."""
    names = [f"given{at}" for at in range(len(arguments))]
    printer = Printer(_NUMBERS | {"literal": "tl.full((), {}, tl.float64)"}, {})
    for argument, name in zip(arguments, names, strict=True):
        printer.assign(argument, f"number({name})")
    stores = [f"tl.store(out + {at}, {name})" for at, name in enumerate(printer.compute(*results))]
    compute = function_source(f"compute(out, {', '.join(names)})", [*printer.lines, *stores])
    return module_from(f"{_IMPORTS}\n{_JIT}{compute}")
