"""Update rules, as arithmetic on fp32 values. `records.py` gives their formulas and their rows.

`prepare(row, step)` works the constants out in float64, once for each tensor. `update(g, moments, constants)`
returns what to subtract from the weight, and the new moments. The operations are the CPU's, in its order.
"""

from typing import NamedTuple

import triton
import triton.language as tl


class Rule(NamedTuple):
    prepare: triton.JITFunction
    update: triton.JITFunction
    constants: int  # how many `prepare` returns


@triton.jit
def prepare_adam(row: tl.tuple, step: tl.tensor) -> tl.tuple:
    lr, _, _, _, beta1, beta2, bias1, bias2, eps, early_eps = row
    root = tl.sqrt(1 - tl.exp(step * tl.log(bias2)))
    step_size = lr * root / (1 - tl.exp(step * tl.log(bias1)))
    return 1 - beta1, beta2, 1 - beta2, eps * root + early_eps, step_size


@triton.jit
def update_adam(g: tl.tensor, moments: tl.tuple, constants: tl.tuple) -> tl.tuple:
    rest1, beta2, rest2, eps, step_size = constants
    m = moments[0] + (g - moments[0]) * rest1
    v = moments[1] * beta2 + g * rest2 * g
    largest = v
    if len(moments) == 3:
        largest = tl.where(moments[2] > v, moments[2], v)
    return tl.div_rn(m, tl.sqrt_rn(largest) + eps) * step_size, (m, v, largest)


@triton.jit
def prepare_sgd(row: tl.tuple, step: tl.tensor) -> tl.tuple:
    lr, _, _, _, momentum, first_intake, intake, of_gradient, of_momentum = row
    return momentum, tl.where(step == 1, first_intake, intake), of_gradient, of_momentum, lr


@triton.jit
def update_sgd(g: tl.tensor, moments: tl.tuple, constants: tl.tuple) -> tl.tuple:
    momentum, intake, of_gradient, of_momentum, lr = constants
    m = g * intake
    if len(moments) == 1:
        m = moments[0] * momentum + m
    return (g * of_gradient + m * of_momentum) * lr, (m,)


RULES = {
    "adam": Rule(prepare_adam, update_adam, 5),
    "sgd": Rule(prepare_sgd, update_sgd, 5),
}
