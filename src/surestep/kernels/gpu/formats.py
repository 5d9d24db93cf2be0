"""Formats: how a block of fp32 values is loaded from memory, and stored.

`load` and `store` take the format's name and the addresses of its two tensors. A block is the indices of its
elements and a mask. No mask means that the block is whole and that every address is a multiple of 16.

The 8-bit formats also take `start`, the first index, and the stochastic ones `noise`. They all give the bits
that `kernels/formats.py` defines.

bf16 is held as int16 and rounded here, which the interpreter gets right too.
"""

import triton
import triton.language as tl

from surestep.kernels import records

SCALED, LARGEST_CODED = tl.constexpr(records.SCALED), tl.constexpr(records.LARGEST_CODED)
UNSIGNED_RANGE, SIGNED_RANGE = map(tl.constexpr, records.RANGE)
MIX_1, MIX_2, STRIDE = map(tl.constexpr, (*records.MIX, records.STRIDE))


@triton.jit
def at(address: tl.tensor, DTYPE: tl.constexpr, i: tl.tensor, mask: tl.tensor) -> tl.tensor:
    pointer = address.to(tl.pointer_type(DTYPE))
    if mask is None:  # in bytes, and on the pointer: this allows 128-bit accesses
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
def bits_of(x: tl.tensor) -> tl.tensor:
    return x.to(tl.uint32, bitcast=True)


@triton.jit
def float_of(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def carried(x: tl.tensor, carry: tl.tensor) -> tl.tensor:
    """Add `carry` to the bits and keep the top half. NaNs are kept apart, or some would become numbers."""
    return tl.where(x == x, (bits_of(x) + carry) >> 16, 0x7FC0).to(tl.int16)


@triton.jit
def narrow(x: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """Round to nearest, ties to even."""
    if FORMAT == "fp16" or FORMAT == "fp16_master":
        x = x.to(tl.float16)
    elif FORMAT == "bf16" or FORMAT == "bf16_master":
        x = carried(x, ((bits_of(x) >> 16) & 1) + 0x7FFF)
    return x


@triton.jit
def mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * MIX_1
    x = (x ^ (x >> 13)) * MIX_2
    return x ^ (x >> 16)


@triton.jit
def key_for(seed: tl.tensor, step: tl.tensor) -> tl.tensor:
    return mix(mix(seed.to(tl.uint32)) + step.to(tl.uint32))


@triton.jit
def noise_for(key: tl.tensor, start: tl.tensor, i: tl.tensor) -> tl.tensor:
    hashes = mix(((start // SCALED).to(tl.uint32) + tl.arange(0, i.shape[0] // SCALED).to(tl.uint32)) ^ key)
    return tl.reshape(hashes[:, None] * (1 + tl.arange(0, SCALED).to(tl.uint32) * STRIDE)[None, :], i.shape)


@triton.jit
def in_rows(x: tl.tensor) -> tl.tensor:
    """A row for each scale."""
    return tl.reshape(x, (x.shape[0] // SCALED, SCALED))


@triton.jit
def scales_at(address: tl.tensor, start: tl.tensor, i: tl.tensor, mask: tl.tensor) -> tl.tuple:
    """The pointers to a block's scales, and their mask."""
    pointers = address.to(tl.pointer_type(tl.uint8)) + start // SCALED + tl.arange(0, i.shape[0] // SCALED)
    return pointers, True if mask is None else tl.max(in_rows(mask.to(tl.int32)), 1) != 0


@triton.jit
def decode(
    SIGNED: tl.constexpr, values: tl.tensor, extra: tl.tensor, i: tl.tensor, mask: tl.tensor, start: tl.tensor
) -> tl.tensor:
    pointers, live = scales_at(extra, start, i, mask)
    base = (tl.load(pointers, live, other=0).to(tl.uint32) << 23)[:, None]
    code = in_rows(get(values, tl.uint8, i, mask).to(tl.uint32))
    if SIGNED:
        size = (code & 0x7F) << 20
        x = float_of(tl.where(size > 0, size + base, 0) | ((code << 24) & 0x80000000))
    else:
        x = float_of((code << 20) + base)
    return tl.reshape(x, i.shape)


@triton.jit
def encode(
    SIGNED: tl.constexpr,
    x: tl.tensor,
    values: tl.tensor,
    extra: tl.tensor,
    i: tl.tensor,
    mask: tl.tensor,
    start: tl.tensor,
    noise: tl.tensor,
) -> None:
    RANGE: tl.constexpr = SIGNED_RANGE if SIGNED else UNSIGNED_RANGE
    if mask is not None:  # a rule may turn the padding into anything, which would raise the scale
        x = tl.where(mask, x, 0.0)
    rounded = in_rows((bits_of(x if SIGNED else tl.abs(x)) + (noise >> 12)) >> 16)
    size = tl.minimum(rounded & 0x7FFF if SIGNED else rounded, LARGEST_CODED)
    scale = tl.maximum(tl.max(size, 1) >> 7, RANGE) - RANGE
    base = (scale << 7)[:, None]
    code = (tl.maximum(size, base) - base) >> 4
    if SIGNED:
        code |= (rounded >> 8) & 0x80
    tl.store(at(values, tl.uint8, i, mask), tl.reshape(code, i.shape).to(tl.uint8), mask)
    pointers, live = scales_at(extra, start, i, mask)
    tl.store(pointers, scale.to(tl.uint8), live)


@triton.jit
def load(
    FORMAT: tl.constexpr,
    values: tl.tensor,
    extra: tl.tensor,
    i: tl.tensor,
    mask: tl.tensor,
    start: tl.tensor = None,
) -> tl.tensor:
    if FORMAT == "fp32":
        x = get(values, tl.float32, i, mask)
    elif FORMAT == "fp16" or FORMAT == "fp16_master":
        x = widen(get(values, tl.float16, i, mask))
    elif FORMAT == "int8" or FORMAT == "uint8":
        x = decode(FORMAT == "int8", values, extra, i, mask, start)
    elif FORMAT == "bf16_split":
        x = widen(get(values, tl.int16, i, mask))
        whole = float_of(x.to(tl.int32, bitcast=True) + get(extra, tl.int16, i, mask))
        x = tl.where(whole == whole, whole, x)
    else:
        tl.static_assert((FORMAT == "bf16" or FORMAT == "bf16_master") or FORMAT == "bf16_stochastic")
        x = widen(get(values, tl.int16, i, mask))
    if FORMAT == "fp16_master" or FORMAT == "bf16_master":
        # Editing a weight resets its master: where the two no longer agree, the weight is used.
        master = get(extra, tl.float32, i, mask)
        x = tl.where(widen(narrow(master, FORMAT)) == x, master, x)
    return x


@triton.jit
def as_stored(FORMAT: tl.constexpr, x: tl.tensor, noise: tl.tensor) -> tl.tensor:
    """What loading a weight gives, once `x` has been stored."""
    if FORMAT == "bf16_stochastic":
        x = widen(carried(x, noise >> 16))
    elif FORMAT == "fp16" or FORMAT == "bf16":
        x = widen(narrow(x, FORMAT))
    return x


@triton.jit
def store(
    FORMAT: tl.constexpr,
    x: tl.tensor,
    values: tl.tensor,
    extra: tl.tensor,
    i: tl.tensor,
    mask: tl.tensor,
    start: tl.tensor = None,
    noise: tl.tensor = None,
) -> None:
    if FORMAT == "fp16_master" or FORMAT == "bf16_master":
        tl.store(at(extra, tl.float32, i, mask), x, mask)
    if FORMAT == "int8" or FORMAT == "uint8":
        encode(FORMAT == "int8", x, values, extra, i, mask, start, noise)
    elif FORMAT == "bf16_split":
        tl.store(at(extra, tl.int16, i, mask), bits_of(x).to(tl.int16), mask)
        tl.store(at(values, tl.int16, i, mask), carried(x, 0x8000), mask)
    elif FORMAT == "bf16_stochastic":
        tl.store(at(values, tl.int16, i, mask), carried(x, noise >> 16), mask)
    else:
        stored = narrow(x, FORMAT)
        tl.store(at(values, stored.dtype, i, mask), stored, mask)
