"""A function on single numbers as a Triton program of one thread's work, in float64."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

from surestep.kernels.gpu.codegen import scalar_code
from surestep.kernels.gpu.launcher import Kernel
from surestep.kernels.tracing.graph import needed, node
from surestep.kernels.tracing.symbols import Elements, as_float


class Traced(NamedTuple):
    kernel: Kernel  # it takes a vector for the results, and then the function's arguments
    sources: list[set[int]]  # for each result, the positions of the arguments that it depends on


@cache
def traced(function: Callable[..., Any], count: int) -> Traced:
    arguments = [node("scalar", str(at)) for at in range(count)]
    results = list(map(as_float, function(*map(Elements, arguments))))
    sources = [{arguments.index(x) for x in needed([each]) if x in arguments} for each in results]
    return Traced(Kernel(scalar_code(arguments, results).compute, warps=1), sources)
