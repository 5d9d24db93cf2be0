"""What all programs share: reading their arguments, and finding their place in a table."""

import triton
import triton.language as tl

from surestep.kernels import table

CHUNK = tl.constexpr(table.CHUNK)
BLOCK = tl.constexpr(1024)  # elements that one program writes: with 4 warps, 128 bits of halves to a thread


@triton.jit
def number(x: tl.tensor) -> tl.tensor:
    """A float64 that the launch was given, in a tensor or as its bits."""
    return tl.load(x).to(tl.float64) if x.dtype.is_ptr() else x.to(tl.int64).to(tl.float64, bitcast=True)


@triton.jit
def read(pointer: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    """A tuple of consecutive values. The compiler drops the loads of those that go unused."""
    values: tl.tuple = ()
    for k in tl.static_range(COUNT):
        values += (tl.load(pointer + k),)
    return values


@triton.jit
def locate(chunks: tl.tensor, piece: tl.tensor, SIZE: tl.constexpr) -> tl.tuple:
    """With every chunk cut into pieces of SIZE: a piece's row, its start, and how many elements are left."""
    owner, first, stop = read(chunks + 3 * (piece // (CHUNK // SIZE)), 3)
    start = (first // SIZE + piece % (CHUNK // SIZE)) * SIZE  # int64; the product shows Triton its alignment
    return owner, start, stop - start


@triton.jit
def clamp(x: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """A NaN passes through."""
    return tl.clamp(x, -limit, limit, propagate_nan=tl.PropagateNan.ALL)
