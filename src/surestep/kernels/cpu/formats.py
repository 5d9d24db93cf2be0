"""Formats: how a block of fp32 values is loaded from memory, and stored.

`load(values, extra, i, left)` and `store(x, values, extra, i, left)` take the addresses of the format's
two tensors, the index of the block's first element, and how many of its lanes exist.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from surestep.kernels.cpu.lanes import (
    as_bits,
    as_floats,
    from_fp16,
    inline,
    load16,
    load32,
    store16,
    store32,
    to_fp16,
    where,
    zeros,
)


class Format(NamedTuple):
    load: Callable[..., Any]
    store: Callable[..., None]


@inline
def load_absent(values: int, extra: int, i: int, left: int) -> Any:
    return zeros()


@inline
def store_absent(x: Any, values: int, extra: int, i: int, left: int) -> None:
    """A moment that is not kept. LLVM removes the arithmetic that led to it."""


@inline
def load_fp32(values: int, extra: int, i: int, left: int) -> Any:
    return as_floats(load32(values, i, left))


@inline
def store_fp32(x: Any, values: int, extra: int, i: int, left: int) -> None:
    store32(as_bits(x), values, i, left)


@inline
def load_fp16(values: int, extra: int, i: int, left: int) -> Any:
    return from_fp16(load16(values, i, left))


@inline
def store_fp16(x: Any, values: int, extra: int, i: int, left: int) -> None:
    store16(to_fp16(x), values, i, left)


@inline
def from_bf16(bits: Any) -> Any:
    return as_floats(bits << 16)


@inline
def to_bf16(x: Any) -> Any:
    """Round to nearest, ties to even. The carry would turn some NaNs into zeros or infinities."""
    bits = as_bits(x)
    return where(x == x, (bits + ((bits >> 16) & 1) + 0x7FFF) >> 16, 0x7FC0)


@inline
def load_bf16(values: int, extra: int, i: int, left: int) -> Any:
    return from_bf16(load16(values, i, left))


@inline
def store_bf16(x: Any, values: int, extra: int, i: int, left: int) -> None:
    store16(to_bf16(x), values, i, left)


# A master that no longer rounds to its weight is stale: someone has written the weight, and that wins.


@inline
def load_fp16_master(values: int, extra: int, i: int, left: int) -> Any:
    weight, master = load_fp16(values, 0, i, left), load_fp32(extra, 0, i, left)
    return where(from_fp16(to_fp16(master)) == weight, master, weight)


@inline
def store_fp16_master(x: Any, values: int, extra: int, i: int, left: int) -> None:
    store_fp32(x, extra, 0, i, left)
    store_fp16(x, values, 0, i, left)


@inline
def load_bf16_master(values: int, extra: int, i: int, left: int) -> Any:
    weight, master = load_bf16(values, 0, i, left), load_fp32(extra, 0, i, left)
    return where(from_bf16(to_bf16(master)) == weight, master, weight)


@inline
def store_bf16_master(x: Any, values: int, extra: int, i: int, left: int) -> None:
    store_fp32(x, extra, 0, i, left)
    store_bf16(x, values, 0, i, left)


FORMATS = {
    "absent": Format(load_absent, store_absent),
    "fp32": Format(load_fp32, store_fp32),
    "fp16": Format(load_fp16, store_fp16),
    "bf16": Format(load_bf16, store_bf16),
    "fp16_master": Format(load_fp16_master, store_fp16_master),
    "bf16_master": Format(load_bf16_master, store_bf16_master),
}
