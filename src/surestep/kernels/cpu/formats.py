"""Formats: how a block of fp32 values is loaded from memory, and stored.

`load(values, extra, i, left)` and `store(x, values, extra, i, left, noise)` take the addresses of the
format's two tensors, the index of the block's first element, and how many of its lanes exist. They give the
bits that `kernels/formats.py` defines.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from surestep.kernels.cpu.lanes import (
    as_bits,
    as_floats,
    byte_at,
    from_fp16,
    inline,
    lane_numbers,
    larger,
    largest16,
    load8,
    load16,
    load32,
    smaller,
    spread,
    store8,
    store16,
    store32,
    to_fp16,
    where,
    zeros,
)
from surestep.kernels.records import LARGEST_CODED, MIX, RANGE, SCALED, STRIDE


class Format(NamedTuple):
    load: Callable[..., Any]
    store: Callable[..., None]


@inline
def load_absent(values: int, extra: int, i: int, left: int) -> Any:
    return zeros()


@inline
def store_absent(x: Any, values: int, extra: int, i: int, left: int, noise: Any) -> None:
    """A moment that is not kept. LLVM removes the arithmetic that led to it."""


@inline
def load_fp32(values: int, extra: int, i: int, left: int) -> Any:
    return as_floats(load32(values, i, left))


@inline
def store_fp32(x: Any, values: int, extra: int, i: int, left: int, noise: Any) -> None:
    store32(as_bits(x), values, i, left)


@inline
def load_fp16(values: int, extra: int, i: int, left: int) -> Any:
    return from_fp16(load16(values, i, left))


@inline
def store_fp16(x: Any, values: int, extra: int, i: int, left: int, noise: Any) -> None:
    store16(to_fp16(x), values, i, left)


@inline
def from_bf16(bits: Any) -> Any:
    return as_floats(bits << 16)


@inline
def carried(x: Any, carry: Any) -> Any:
    """The top half of the bits after a carry, which would turn some NaNs into zeros or infinities."""
    return where(x == x, (as_bits(x) + carry) >> 16, 0x7FC0)


@inline
def to_bf16(x: Any) -> Any:
    """Round to nearest, ties to even."""
    return carried(x, ((as_bits(x) >> 16) & 1) + 0x7FFF)


@inline
def load_bf16(values: int, extra: int, i: int, left: int) -> Any:
    return from_bf16(load16(values, i, left))


@inline
def store_bf16(x: Any, values: int, extra: int, i: int, left: int, noise: Any) -> None:
    store16(to_bf16(x), values, i, left)


# A master that no longer rounds to its weight is stale: someone has written the weight, and that wins.


@inline
def load_fp16_master(values: int, extra: int, i: int, left: int) -> Any:
    weight, master = load_fp16(values, 0, i, left), load_fp32(extra, 0, i, left)
    return where(from_fp16(to_fp16(master)) == weight, master, weight)


@inline
def store_fp16_master(x: Any, values: int, extra: int, i: int, left: int, noise: Any) -> None:
    store_fp32(x, extra, 0, i, left, noise)
    store_fp16(x, values, 0, i, left, noise)


@inline
def load_bf16_master(values: int, extra: int, i: int, left: int) -> Any:
    weight, master = load_bf16(values, 0, i, left), load_fp32(extra, 0, i, left)
    return where(from_bf16(to_bf16(master)) == weight, master, weight)


@inline
def store_bf16_master(x: Any, values: int, extra: int, i: int, left: int, noise: Any) -> None:
    store_fp32(x, extra, 0, i, left, noise)
    store_bf16(x, values, 0, i, left, noise)


@inline
def load_bf16_split(values: int, extra: int, i: int, left: int) -> Any:
    weight, residue = load_bf16(values, 0, i, left), (load16(extra, i, left) ^ 0x8000) - 0x8000
    master = as_floats(as_bits(weight) + residue)
    return where(master == master, master, weight)


@inline
def store_bf16_split(x: Any, values: int, extra: int, i: int, left: int, noise: Any) -> None:
    store16(as_bits(x), extra, i, left)
    store16(carried(x, 0x8000), values, i, left)


@inline
def mix(x: int) -> int:
    x &= 0xFFFFFFFF
    x = (x ^ (x >> 16)) * MIX[0] & 0xFFFFFFFF
    x = (x ^ (x >> 13)) * MIX[1] & 0xFFFFFFFF
    return x ^ (x >> 16)


@inline
def key_for(seed: int, step: float) -> Any:
    return mix(mix(seed) + int(step))


@inline
def noise_for(key: int, i: int) -> Any:
    return (lane_numbers() * STRIDE + 1) * mix(i // SCALED ^ key)


@inline
def store_bf16_stochastic(x: Any, values: int, extra: int, i: int, left: int, noise: Any) -> None:
    store16(carried(x, noise >> 16), values, i, left)


# The codes that share a scale are one vector. Lanes past `left` hold too little to raise the scale.


@inline
def saturated(x: Any) -> Any:
    return smaller(as_bits(x) & 0x7FFFFFFF, spread(LARGEST_CODED))


@inline
def store_scale(rounded: Any, binades: int, scales: int, i: int) -> int:
    scale: int = max((largest16(rounded) >> 3) - binades, 0)
    byte_at(scales)[i // SCALED] = scale
    return scale


@inline
def load_uint8(values: int, extra: int, i: int, left: int) -> Any:
    return as_floats((load8(values, i, left) << 20) + (byte_at(extra)[i // SCALED] << 23))


@inline
def store_uint8(x: Any, values: int, extra: int, i: int, left: int, noise: Any) -> None:
    rounded = (saturated(x) + (noise >> 12)) >> 20
    lowest = spread(store_scale(rounded, RANGE[0], extra, i) << 3)
    store8(larger(rounded, lowest) - lowest, values, i, left)


@inline
def load_int8(values: int, extra: int, i: int, left: int) -> Any:
    code, base = load8(values, i, left), spread(byte_at(extra)[i // SCALED] << 23)
    size = ((code & 0x7F) << 20) + base
    size = smaller(size, as_bits((as_floats(size) - as_floats(base)) * 2))
    return as_floats(size | ((code << 24) & 0x80000000))


@inline
def store_int8(x: Any, values: int, extra: int, i: int, left: int, noise: Any) -> None:
    size, carry = saturated(x), noise >> 12
    base = spread(store_scale((size + carry) >> 20, RANGE[1], extra, i) << 23)
    size = larger(size, as_bits(as_floats(size) * 0.5 + as_floats(base)))
    store8(((size + carry - base) >> 20) | ((as_bits(x) >> 24) & 0x80), values, i, left)


FORMATS = {
    "absent": Format(load_absent, store_absent),
    "fp32": Format(load_fp32, store_fp32),
    "fp16": Format(load_fp16, store_fp16),
    "bf16": Format(load_bf16, store_bf16),
    "fp16_master": Format(load_fp16_master, store_fp16_master),
    "bf16_master": Format(load_bf16_master, store_bf16_master),
    "bf16_split": Format(load_bf16_split, store_bf16_split),
    "bf16_stochastic": Format(load_bf16, store_bf16_stochastic),
    "int8": Format(load_int8, store_int8),
    "uint8": Format(load_uint8, store_uint8),
}
