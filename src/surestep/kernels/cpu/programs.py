"""The kernels. Each is a program that handles one chunk, compiled for the formats that it meets.

A program is called with its row of the pointer table, the range of elements that it covers, and two
arrays of float64: one shared by the launch, and its own slots of the launch's output.
"""

from __future__ import annotations

import math
from functools import cache
from typing import Any

from numba import carray, float64
from numba.np.unsafe.ndarray import to_fixed_tuple

from surestep.kernels.cpu.codegen import code_for
from surestep.kernels.cpu.compiler import program
from surestep.kernels.cpu.formats import FORMATS, NARROW, key_for, load_fp32, noise_for, store_fp32
from surestep.kernels.cpu.lanes import (
    LANES,
    as_bits,
    as_floats,
    inline,
    larger,
    largest,
    magnitude,
    total,
    where,
    zeros,
)
from surestep.kernels.cpu.memory import Block, float_at, int_at
from surestep.kernels.records import (
    GRADIENT,
    LAST_STEP,
    MASTERED,
    MOMENTS,
    SEED,
    SEED_MASK,
    SEED_STRIDE,
    STEP,
    WEIGHT,
    Layout,
)


@inline
def clamp(x: Any, limit: float) -> Any:
    """A NaN passes through."""
    return where(x > limit, limit, where(-limit > x, -limit, x))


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
    """Write the chunk's two partial sums. `shared` has the limit of clipping by value."""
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


@inline
def follow(weight: Any, address: int, rate: float, at: Block) -> None:
    """Move a block of an average toward its weight."""
    average = load_fp32(address, 0, at)
    moved = average + (weight - average) * rate
    bound = math.inf if rate < 1 else 0.0
    store_fp32(where(magnitude(moved) < bound, moved, weight), address, 0, at, 0)


@cache
def apply(layout: Layout, clamps: bool) -> Any:
    """Update the chunk. `shared` has the multiplier, the limit, the average's rate, then the groups' rows.

    The step is already counted. Without `clamps` the limit is ignored, which speeds up the lean layouts.
    """
    code, load_gradient = code_for(layout), FORMATS[layout.gradient].load
    width, columns = len(layout.formula.fields), MOMENTS + 2 * len(layout.moments) + layout.averaged
    stochastic, averaged = layout.stochastic, layout.averaged
    narrow = NARROW.issuperset((layout.gradient, layout.weight, *layout.moments)) and not averaged
    # The average follows the weight as it was stored. Reading that back costs nothing: it is in the cache.
    reload, stored = (
        (load_fp32, WEIGHT + 1) if layout.weight in MASTERED else (FORMATS[layout.weight].load, WEIGHT)
    )

    def run(row: Any, start: int, stop: int, shared: Any, out: Any) -> None:
        addresses, group = to_fixed_tuple(carray(row, columns), columns), row[columns]
        options = to_fixed_tuple(carray(shared, 3 + width * (group + 1))[-width:], width)
        multiplier, limit, rate, step = shared[0], shared[1], shared[2], float64(float_at(row[STEP])[0])
        constants, key = code.prepare(options, step), key_for(int_at(row[SEED])[0], step) if stochastic else 0

        def block(at: Block) -> None:
            gradient = load_gradient(addresses[GRADIENT], 0, at)
            gradient = (clamp(gradient, limit) if clamps else gradient) * multiplier
            code.update(gradient, addresses, constants, at, noise_for(key, at))  # LLVM drops unused noise
            if averaged:
                follow(reload(addresses[stored], addresses[WEIGHT + 1], at), addresses[-1], rate, at)

        tail = stop - (stop - start) % LANES
        for i in range(start, tail, LANES):
            block(Block(i, LANES, narrow))
        if tail < stop:
            block(Block(tail, stop - tail, narrow))

    name = f"apply_{layout.formula.name:.32}_{layout.gradient}_{layout.weight}_{clamps:d}{averaged:d}_{width}"
    return program(run, f"{name}_{code.__name__}")


@cache
def average(weight: str) -> Any:
    """Shares the rate. A row is the two tensors of a weight, and its average."""
    load = FORMATS[weight].load

    def run(row: Any, start: int, stop: int, shared: Any, out: Any) -> None:
        values, extra, address, rate = row[0], row[1], row[2], shared[0]

        def block(at: Block) -> None:
            follow(load(values, extra, at), address, rate, at)

        tail = stop - (stop - start) % LANES
        for i in range(start, tail, LANES):
            block(Block(i, LANES, False))
        if tail < stop:
            block(Block(tail, stop - tail, False))

    return program(run, f"average_{weight}")


@cache
def count_step() -> Any:
    """Add 1 to a step count. It runs once for each row, not for each chunk."""

    def run(row: Any, start: int, stop: int, shared: Any, out: Any) -> None:
        float_at(row[STEP])[0] += 1
        if row[SEED] and float_at(row[STEP])[0] >= LAST_STEP:
            int_at(row[SEED])[0] = (int_at(row[SEED])[0] + SEED_STRIDE) & SEED_MASK

    return program(run, "count_step")


@cache
def add(gradient: str, into: str) -> Any:
    """Add a gradient to its sum. `shared` has the factor. A tag is twice a seed, plus 1 to overwrite."""
    load, (load_sum, store_sum) = FORMATS[gradient].load, FORMATS[into]

    def run(row: Any, start: int, stop: int, shared: Any, out: Any) -> None:
        g_at, sum_at, fresh, factor = row[0], row[1], row[2] & 1, shared[0]
        key = key_for(row[2] >> 1, 0.0)

        def block(at: Block) -> None:
            before = zeros() if fresh else load_sum(sum_at, 0, at)
            after = before + load(g_at, 0, at) * factor if factor != 0 else before
            store_sum(after, sum_at, 0, at, noise_for(key, at))

        tail = stop - (stop - start) % LANES
        for i in range(start, tail, LANES):
            block(Block(i, LANES, False))
        if tail < stop:
            block(Block(tail, stop - tail, False))

    return program(run, f"add_{gradient}_{into}")
