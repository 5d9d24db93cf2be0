"""Moving a block of elements between memory and vectors, and between 16-bit and 32-bit lanes.

`Words` hold a block in the order of its memory. So do `Floats` and `Bits`, unless the block is *narrow*: then
they hold the even elements and then the odd ones, so that a pair of bf16 widens by a shift and a mask, with
no shuffle. All operands of a kernel have the same order, so no element's result depends on it.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from surestep.kernels.cpu.lanes import (
    F16,
    F32,
    I8,
    I16,
    I32,
    I64,
    LANES,
    Bits,
    Floats,
    Words,
    call,
    function,
    halves,
    pick,
    splat,
    vector,
)

_AHEAD = 384  # bytes; from 1024 up, prefetching costs more than it gains
_LINE = 64  # bytes in a cache line


class Block(NamedTuple):
    """Where `length` and `narrow` are constants, LLVM drops the masks and the other order."""

    start: int
    length: int  # how many lanes exist. The others load as 0
    narrow: bool  # whether the kernel reads and writes only `formats.NARROW`


_BLOCK = types.NamedTuple((types.int64, types.int64, types.boolean), Block)
_PAIRS = ir.VectorType(I32, LANES // 2)


def _either(builder: Any, block: Any, narrow: Any, in_order: Any) -> Any:
    return builder.select(builder.extract_value(block, 2), narrow, in_order)


def _mask(builder: Any, block: Any) -> Any:
    count = builder.trunc(builder.extract_value(block, 1), I32)
    return builder.icmp_signed("<", vector(I32)(list(range(LANES))), splat(builder, count))


@function(Bits(_BLOCK))
def places(builder: Any, block: Any) -> Any:
    """Which of the block's elements each lane holds."""
    narrow = [*range(0, LANES, 2), *range(1, LANES, 2)]
    return _either(builder, block, vector(I32)(narrow), vector(I32)(list(range(LANES))))


@function(Words(Words, _BLOCK))
def existing(builder: Any, words: Any, block: Any) -> Any:
    """Zero in the lanes beyond the tensor's end."""
    return builder.select(_mask(builder, block), words, vector(I16)(None))


@function(Bits(Words, _BLOCK))
def as_top(builder: Any, words: Any, block: Any) -> Any:
    """Each word as the top half of 32 bits."""
    pairs = builder.bitcast(words, _PAIRS)
    even, odd = builder.shl(pairs, _PAIRS(16)), builder.and_(pairs, _PAIRS(0xFFFF0000))
    in_order = builder.shl(builder.zext(words, vector(I32)), vector(I32)(16))
    return _either(builder, block, pick(builder, even, odd, range(LANES)), in_order)


@function(Words(Bits, _BLOCK))
def top_of(builder: Any, bits: Any, block: Any) -> Any:
    even, odd = halves(builder, bits)
    pairs = builder.or_(builder.lshr(even, _PAIRS(16)), builder.and_(odd, _PAIRS(0xFFFF0000)))
    in_order = builder.trunc(builder.lshr(bits, vector(I32)(16)), vector(I16))
    return _either(builder, block, builder.bitcast(pairs, vector(I16)), in_order)


@function(Floats(Words))
def from_fp16(builder: Any, words: Any) -> Any:
    return builder.fpext(builder.bitcast(words, vector(F16)), vector(F32))


@function(Words(Floats))
def to_fp16(builder: Any, x: Any) -> Any:
    return builder.bitcast(builder.fptrunc(x, vector(F16)), vector(I16))


def _access(builder: Any, element: Any, address: Any, block: Any) -> tuple[Any, Any, Any]:
    """A block's pointer, whether it is whole, and its mask."""
    start, count = (builder.extract_value(block, field) for field in (0, 1))
    at = builder.gep(builder.inttoptr(address, element.as_pointer()), [start])
    whole = builder.icmp_signed(">=", count, I64(LANES))
    return builder.bitcast(at, vector(element).as_pointer()), whole, _mask(builder, block)


def _prefetch(builder: Any, pointer: Any, size: int) -> None:
    """Ask early for what a later load will want. The hardware's own prefetcher stops at every page."""
    for offset in range(_AHEAD, _AHEAD + size, _LINE):
        later = builder.gep(builder.bitcast(pointer, I8.as_pointer()), [I64(offset)])
        call(builder, "llvm.prefetch.p0", ir.VoidType(), later, I32(0), I32(3), I32(1))  # read, keep, data


def _memory(element: Any, kind: Any) -> tuple[Any, Any]:
    """`load(address, block)` and `store(lanes, address, block)`. A byte loads with its sign.

    A whole block has its own branch: Numba compiles a function before it inlines it, and where the CPU has no
    masks, that turns a masked access into one for each lane.
    """
    stored, suffix = vector(element), f"v{LANES}i{element.width}.p0"

    def load(builder: Any, *at: Any) -> Any:
        pointer, whole, mask = _access(builder, element, *at)
        found = cgutils.alloca_once(builder, stored)
        with builder.if_else(whole) as (plain, masked):
            with plain:
                _prefetch(builder, pointer, LANES * element.width // 8)
                builder.store(builder.load(pointer, align=1), found)
            with masked:
                some = call(
                    builder, f"llvm.masked.load.{suffix}", stored, pointer, I32(1), mask, stored(None)
                )
                builder.store(some, found)
        return builder.sext(builder.load(found), vector(kind.element))

    def store(builder: Any, lanes: Any, *at: Any) -> None:
        pointer, whole, mask = _access(builder, element, *at)
        lanes = builder.trunc(lanes, stored)
        with builder.if_else(whole) as (plain, masked):
            with plain:
                builder.store(lanes, pointer, align=1)
            with masked:
                call(builder, f"llvm.masked.store.{suffix}", ir.VoidType(), lanes, pointer, I32(1), mask)

    return function(kind(types.int64, _BLOCK))(load), function(types.void(kind, types.int64, _BLOCK))(store)


load8, store8 = _memory(I8, Words)
load16, store16 = _memory(I16, Words)
load32, store32 = _memory(I32, Bits)


@function(types.CPointer(types.uint8)(types.int64))
def byte_at(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, I8.as_pointer())


@function(types.CPointer(types.int32)(types.int64))
def int_at(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, I32.as_pointer())


@function(types.CPointer(types.float32)(types.int64))
def float_at(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, F32.as_pointer())
