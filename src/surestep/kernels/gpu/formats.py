"""Formats: how a block of fp32 values is loaded from memory, and stored.

`load` and `store` take the format's name and the addresses of its two tensors. A block is the indices of its
elements and a mask. No mask means that the block is whole and that every address is a multiple of 16.

bf16 is held as int16 and rounded here, which the interpreter gets right too.
"""

import triton
import triton.language as tl


@triton.jit
def at(address: tl.tensor, DTYPE: tl.constexpr, i: tl.tensor, mask: tl.tensor) -> tl.tensor:
    pointer = address.to(tl.pointer_type(DTYPE))
    if mask is None:  # in bytes, and on the pointer: this is what buys 128-bit accesses
        pointer = tl.multiple_of(pointer, 16)
    return pointer + i


@triton.jit
def get(address: tl.tensor, DTYPE: tl.constexpr, i: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(at(address, DTYPE, i, mask), mask, other=None if mask is None else 0)


@triton.jit
def widen(x: tl.tensor) -> tl.tensor:
    if x.dtype == tl.int16:
        x = (x.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    return x.to(tl.float32)


@triton.jit
def narrow(x: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """Round to nearest, ties to even. In bf16 the carry would turn some NaNs into zeros or infinities."""
    if FORMAT == "fp16" or FORMAT == "fp16_master":
        x = x.to(tl.float16)
    elif FORMAT == "bf16" or FORMAT == "bf16_master":
        bits = x.to(tl.uint32, bitcast=True)
        x = tl.where(x == x, (bits + ((bits >> 16) & 1) + 0x7FFF) >> 16, 0x7FC0).to(tl.int16)
    return x


@triton.jit
def load(
    FORMAT: tl.constexpr, values: tl.tensor, extra: tl.tensor, i: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    if FORMAT == "fp32":
        x = get(values, tl.float32, i, mask)
    elif FORMAT == "fp16" or FORMAT == "fp16_master":
        x = widen(get(values, tl.float16, i, mask))
    else:
        tl.static_assert(FORMAT == "bf16" or FORMAT == "bf16_master", "no such format")
        x = widen(get(values, tl.int16, i, mask))
    if FORMAT == "fp16_master" or FORMAT == "bf16_master":
        # A master that no longer rounds to its weight is stale: the weight has been written, and that wins.
        master = get(extra, tl.float32, i, mask)
        x = tl.where(widen(narrow(master, FORMAT)) == x, master, x)
    return x


@triton.jit
def store(
    FORMAT: tl.constexpr, x: tl.tensor, values: tl.tensor, extra: tl.tensor, i: tl.tensor, mask: tl.tensor
) -> None:
    if FORMAT == "fp16_master" or FORMAT == "bf16_master":
        tl.store(at(extra, tl.float32, i, mask), x, mask)
    stored = narrow(x, FORMAT)
    tl.store(at(values, stored.dtype, i, mask), stored, mask)
