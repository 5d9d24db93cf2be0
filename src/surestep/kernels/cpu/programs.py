"""The kernels. Each is a program that handles one chunk, compiled for the formats that it meets.

A program is called with its row of the pointer table, the range of elements that it covers, and two
arrays of float64: one shared by the launch, and its own two slots of the launch's output.
"""

from __future__ import annotations

import math
from functools import cache
from typing import Any

from numba import carray
from numba.np.unsafe.ndarray import to_fixed_tuple

from surestep.kernels.cpu.compiler import program
from surestep.kernels.cpu.formats import FORMATS, NARROW, key_for, load_fp32, noise_for, store_fp32
from surestep.kernels.cpu.lanes import (
    LANES,
    as_bits,
    as_floats,
    inline,
    larger,
    largest,
    total,
    where,
    zeros,
)
from surestep.kernels.cpu.memory import Block, float_at, int_at
from surestep.kernels.cpu.rules import RULES
from surestep.kernels.records import GRADIENT, MOMENTS, SEED, STEP, WEIGHT, Layout


@inline
def clamp(x: Any, limit: float) -> Any:
    """A NaN passes through."""
    return where(x > limit, limit, where(-limit > x, -limit, x))


@inline
def magnitude(x: Any) -> Any:
    return as_floats(as_bits(x) & 0x7FFFFFFF)


@inline
def add_square(running: Any, x: Any) -> Any:
    return running + x * x


@inline
def add_magnitude(running: Any, x: Any) -> Any:
    return running + magnitude(x)


@inline
def keep_largest(running: Any, x: Any) -> Any:
    """Compared as integers, a NaN is larger than infinity, and so it is kept."""
    return as_floats(larger(as_bits(magnitude(x)), as_bits(running)))


@inline
def finish_sum(running: Any) -> Any:
    return total(running)


@inline
def finish_largest(running: Any) -> Any:
    return largest(as_bits(running))


# For each norm that is fused: how to take in a block, how to join the lanes, and its power.
NORMS = {
    2.0: (add_square, finish_sum, 2),
    1.0: (add_magnitude, finish_sum, 1),
    math.inf: (keep_largest, finish_largest, 1),
}

_STREAMS = 4  # places in a chunk that are read side by side. One alone leaves bandwidth unused


@cache
def measure(gradient: str, norm_type: float, clamped: bool) -> Any:
    """Shares the limit of clipping by value, and writes the chunk's two partial sums."""
    load, narrow = FORMATS[gradient].load, gradient in NARROW
    take, finish, power = NORMS[norm_type]

    def run(row: Any, start: int, stop: int, shared: Any, out: Any) -> None:
        def block(i: int, left: int, gain: float, limit: float) -> Any:
            x = load(row[GRADIENT], 0, Block(i, left, narrow))
            return (clamp(x, limit) if clamped else x) * gain

        part = (stop - start) // (_STREAMS * LANES) * LANES
        for slot in range(2 if clamped else 1):
            limit, gain = shared[0] if slot else math.inf, 1.0
            while True:
                running = zeros()
                for i in range(start, start + part, LANES):
                    for stream in range(_STREAMS):
                        running = take(running, block(i + stream * part, LANES, gain, limit))
                for i in range(start + _STREAMS * part, stop, LANES):
                    running = take(running, block(i, stop - i, gain, limit))
                found = finish(running)
                if gain != 1 or not (found == math.inf or found < 2.0**-80):
                    break
                gain = 2.0**-80 if found > 1 else 2.0**80  # out of fp32's range: once more, scaled
            out[slot] = out[1] = found / gain**power

    return program(run, f"measure_{gradient}_{norm_type:g}_{clamped:d}")


@cache
def apply(layout: Layout, adjusts: bool) -> Any:
    """Shares the multiplier and the limit, then the rows of coefficients. The step is already counted.

    Without `adjusts` it ignores the limit and l2. The lean layouts are bound by arithmetic, and feel them.
    """
    row_type, prepare, update = RULES[layout.rule]
    width, tag = len(row_type._fields), MOMENTS + 2 * len(layout.moments)
    load_g = FORMATS[layout.gradient].load
    load_w, store_w = FORMATS[layout.weight]
    moments = [FORMATS[name] for name in (*layout.moments, "absent", "absent", "absent")]
    (load_0, store_0), (load_1, store_1), (load_2, store_2) = moments[:3]
    at_0, at_1, at_2 = (min(MOMENTS + 2 * k, tag - 2) for k in range(3))  # an absent one reads nothing
    stochastic = layout.stochastic
    narrow = NARROW.issuperset((layout.gradient, layout.weight, *layout.moments))

    def run(row: Any, start: int, stop: int, shared: Any, out: Any) -> None:
        c = row_type(*to_fixed_tuple(carray(shared, 2 + width * (row[tag] + 1))[-width:], width))
        step = float(float_at(row[STEP])[0])
        constants, key = prepare(c, step), key_for(int_at(row[SEED])[0], step) if stochastic else 0
        multiplier, limit, keep = c.sign * shared[0], shared[1], 1 - c.lr * c.decay
        g_at, w_at, w_extra = row[GRADIENT], row[WEIGHT], row[WEIGHT + 1]
        m0, m1, m2 = (row[at_0], row[at_0 + 1]), (row[at_1], row[at_1 + 1]), (row[at_2], row[at_2 + 1])

        def block(at: Block) -> None:
            g = load_g(g_at, 0, at)
            g = (clamp(g, limit) if adjusts else g) * multiplier
            if adjusts and c.l2 != 0:  # 0 * inf would spoil a weight that is infinite on purpose
                g = g + load_w(w_at, w_extra, at) * c.l2
            old = load_0(m0[0], m0[1], at), load_1(m1[0], m1[1], at), load_2(m2[0], m2[1], at)
            change, new = update(g, old, constants)
            noise = noise_for(key, at)  # LLVM removes it where no format wants it
            store_0(new[0], m0[0], m0[1], at, noise)
            store_1(new[1], m1[0], m1[1], at, noise)
            store_2(new[2], m2[0], m2[1], at, noise)
            # Last, so that the moments are rounded while the division runs, and with registers to spare.
            store_w(load_w(w_at, w_extra, at) * keep - change, w_at, w_extra, at, noise)

        tail = stop - (stop - start) % LANES
        for i in range(start, tail, LANES):
            block(Block(i, LANES, narrow))
        if tail < stop:
            block(Block(tail, stop - tail, narrow))

    return program(run, "_".join(("apply", *layout[:3], *layout.moments, f"{adjusts:d}")))


@cache
def count_step() -> Any:
    """Run once for each row, not for each chunk."""

    def run(row: Any, start: int, stop: int, shared: Any, out: Any) -> None:
        float_at(row[STEP])[0] += 1

    return program(run, "count_step")


@cache
def add(gradient: str) -> Any:
    """Shares the factor. A row is a gradient, its sum, and whether to overwrite the sum."""
    load = FORMATS[gradient].load

    def run(row: Any, start: int, stop: int, shared: Any, out: Any) -> None:
        g_at, sum_at, fresh, factor = row[0], row[1], row[2], shared[0]

        def block(at: Block) -> None:
            before = zeros() if fresh else load_fp32(sum_at, 0, at)
            after = before + load(g_at, 0, at) * factor if factor != 0 else before
            store_fp32(after, sum_at, 0, at, 0)

        tail = stop - (stop - start) % LANES
        for i in range(start, tail, LANES):
            block(Block(i, LANES, False))
        if tail < stop:
            block(Block(tail, stop - tail, False))

    return program(run, f"add_{gradient}")
