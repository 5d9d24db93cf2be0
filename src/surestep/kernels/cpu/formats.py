"""Formats: how a block of fp32 values is loaded from memory, and stored.

`load(values, extra, at)` and `store(x, values, extra, at, noise)` take the addresses of the format's two
tensors, and the `Block`. They give the bits that `kernels/formats.py` defines. The lean layouts are bound by
arithmetic, so whatever can is done on 16-bit words, of which a register holds twice as many.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from surestep.kernels.cpu.lanes import (
    as_bits,
    as_floats,
    has_nan,
    inline,
    larger,
    largest16,
    smaller,
    spread,
    where,
)
from surestep.kernels.cpu.memory import (
    Block,
    as_top,
    byte_at,
    existing,
    from_fp16,
    load8,
    load16,
    load32,
    places,
    store8,
    store16,
    store32,
    to_fp16,
    top_of,
)
from surestep.kernels.records import LARGEST_CODED, MIX, RANGE, SCALED, STRIDE


class Format(NamedTuple):
    load: Callable[..., Any]
    store: Callable[..., None]


@inline
def load_fp32(values: int, extra: int, at: Block) -> Any:
    return as_floats(load32(values, at))


@inline
def store_fp32(x: Any, values: int, extra: int, at: Block, noise: Any) -> None:
    store32(as_bits(x), values, at)


@inline
def load_fp16(values: int, extra: int, at: Block) -> Any:
    return from_fp16(load16(values, at))


@inline
def store_fp16(x: Any, values: int, extra: int, at: Block, noise: Any) -> None:
    store16(to_fp16(x), values, at)


@inline
def from_bf16(words: Any, at: Block) -> Any:
    return as_floats(as_top(words, at))


@inline
def carried(x: Any, carry: Any, at: Block) -> Any:
    """Add `carry` to the bits and keep the top half. A NaN gets no carry, which could turn it into zero.

    A NaN takes its bits from an operand, so in a narrow block its low half is 0, and nothing is carried.
    """
    return top_of(as_bits(x) + carry if at.narrow else as_bits(x) + where(x == x, carry, 0), at)


@inline
def to_bf16(x: Any, at: Block) -> Any:
    """Round to nearest, ties to even."""
    return carried(x, ((as_bits(x) >> 16) & 1) + 0x7FFF, at)


@inline
def load_bf16(values: int, extra: int, at: Block) -> Any:
    return from_bf16(load16(values, at), at)


@inline
def store_bf16(x: Any, values: int, extra: int, at: Block, noise: Any) -> None:
    store16(to_bf16(x, at), values, at)


# Editing a weight resets its master: where the master no longer rounds to the weight, the weight is used.


@inline
def load_fp16_master(values: int, extra: int, at: Block) -> Any:
    weight, master = load_fp16(values, 0, at), load_fp32(extra, 0, at)
    return where(from_fp16(to_fp16(master)) == weight, master, weight)


@inline
def store_fp16_master(x: Any, values: int, extra: int, at: Block, noise: Any) -> None:
    store_fp32(x, extra, 0, at, noise)
    store_fp16(x, values, 0, at, noise)


@inline
def load_bf16_master(values: int, extra: int, at: Block) -> Any:
    weight, master = load_bf16(values, 0, at), load_fp32(extra, 0, at)
    return where(from_bf16(to_bf16(master, at), at) == weight, master, weight)


@inline
def store_bf16_master(x: Any, values: int, extra: int, at: Block, noise: Any) -> None:
    store_fp32(x, extra, 0, at, noise)
    store_bf16(x, values, 0, at, noise)


@inline
def load_bf16_split(values: int, extra: int, at: Block) -> Any:
    weight, residue = load16(values, at), load16(extra, at)
    master = as_floats(as_top(weight - (residue >> 15), at) | (as_top(residue, at) >> 16))
    return where(master == master, master, from_bf16(weight, at)) if has_nan(master) else master


@inline
def store_bf16_split(x: Any, values: int, extra: int, at: Block, noise: Any) -> None:
    store16(top_of(as_bits(x) << 16, at), extra, at)
    store16(carried(x, 0x8000, at), values, at)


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
def noise_for(key: int, at: Block) -> Any:
    return (places(at) * STRIDE + 1) * mix(at.start // SCALED ^ key)


@inline
def store_bf16_stochastic(x: Any, values: int, extra: int, at: Block, noise: Any) -> None:
    store16(carried(x, noise >> 16, at), values, at)


# The codes that share a scale are one vector.


@inline
def base_of(scales: int, at: Block) -> Any:
    return spread(byte_at(scales)[at.start // SCALED] << 7)


@inline
def encoded(size: Any, binades: int, scales: int, at: Block) -> Any:
    """Store the block's scale. Returns the codes, in bits 4 and up."""
    size = smaller(existing(size, at), spread(LARGEST_CODED))  # a rule may turn the padding into anything
    scale = max((largest16(size) >> 7) - binades, 0)
    byte_at(scales)[at.start // SCALED] = scale
    base = spread(scale << 7)
    return larger(size, base) - base


@inline
def load_uint8(values: int, extra: int, at: Block) -> Any:
    return from_bf16(((load8(values, at) & 0xFF) << 4) + base_of(extra, at), at)


@inline
def store_uint8(x: Any, values: int, extra: int, at: Block, noise: Any) -> None:
    rounded = top_of(as_bits(x) + (noise >> 12), at)
    store8(encoded(rounded & 0x7FFF, RANGE[0], extra, at) >> 4, values, at)


@inline
def load_int8(values: int, extra: int, at: Block) -> Any:
    code = (load8(values, at) << 4) & 0x87F0
    return from_bf16(code + where(code << 1 > 0, base_of(extra, at), 0), at)


@inline
def store_int8(x: Any, values: int, extra: int, at: Block, noise: Any) -> None:
    rounded = top_of(as_bits(x) + (noise >> 12), at)
    size = encoded(rounded & 0x7FFF, RANGE[1], extra, at)
    store8(((size << 4) | (rounded & 0x8000)) >> 8, values, at)


FORMATS = {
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

# The formats that are stored in words or bytes, and whose NaNs are those of bf16.
NARROW = frozenset({"bf16", "bf16_split", "bf16_stochastic", "int8", "uint8"})
