"""Update rules, as arithmetic on fp32 values. `records.py` gives their formulas and their rows.

`prepare(row, step)` works the constants out in float64, once per chunk. `update(g, moments, constants)`
returns what to subtract from the weight, and the new moments. A moment that is not stored reads as 0.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from surestep.kernels.cpu.lanes import as_bits, as_floats, inline, larger, sqrt
from surestep.kernels.records import AdamRow, SGDRow


class Rule(NamedTuple):
    row: Any
    prepare: Callable[..., Any]
    update: Callable[..., Any]


@inline
def prepare_adam(c: AdamRow, step: float) -> Any:
    root = math.sqrt(1 - c.bias2**step)
    return 1 - c.beta1, c.beta2, 1 - c.beta2, c.eps * root + c.early_eps, c.lr * root / (1 - c.bias1**step)


@inline
def update_adam(g: Any, moments: Any, constants: Any) -> Any:
    rest1, beta2, rest2, eps, step_size = constants
    m, v, largest = moments
    m = m + (g - m) * rest1
    v = v * beta2 + g * rest2 * g
    largest = as_floats(
        larger(as_bits(largest), as_bits(v))
    )  # as integers, so that an absent one costs nothing
    return m / (sqrt(largest) + eps) * step_size, (m, v, largest)


@inline
def prepare_sgd(c: SGDRow, step: float) -> Any:
    return c.momentum, c.first_intake if step == 1 else c.intake, c.of_gradient, c.of_momentum, c.lr


@inline
def update_sgd(g: Any, moments: Any, constants: Any) -> Any:
    momentum, intake, of_gradient, of_momentum, lr = constants
    m = moments[0] * momentum + g * intake
    return (g * of_gradient + m * of_momentum) * lr, (m, moments[1], moments[2])


RULES = {
    "adam": Rule(AdamRow, prepare_adam, update_adam),
    "sgd": Rule(SGDRow, prepare_sgd, update_sgd),
}
