"""The programs that measure gradients, and the one that decides."""

import triton
import triton.language as tl

from surestep.kernels import records, reference
from surestep.kernels.gpu.common import CHUNK, clamp, locate, number
from surestep.kernels.gpu.formats import load

_FP32_MAX = tl.constexpr(reference.FP32_MAX)
_NOT_FINITE = tl.constexpr(float(records.Reason.GRADIENT))
_SPIKE = tl.constexpr(float(records.Reason.SPIKE))
_TILE = tl.constexpr(4096)  # partial sums that `decide` takes in at a time


@triton.jit
def _total(x: tl.tensor, NORM: tl.constexpr) -> tl.tensor:
    return tl.sum(x * x if NORM == "2" else tl.abs(x)).to(tl.float64)


@triton.jit
def _powers(x: tl.tensor, NORM: tl.constexpr) -> tl.tensor:
    """A block's partial sum as float64, finite exactly when the block is. The summing is done in fp32."""
    if NORM == "inf":  # compared as integers, a NaN is larger than infinity, and so it is kept
        largest = tl.max(x.to(tl.int32, bitcast=True) & 0x7FFFFFFF)
        found = largest.to(tl.float32, bitcast=True).to(tl.float64)
    else:
        found = _total(x, NORM)
        if found > 2.0**127:  # out of fp32's range: once more, scaled
            found = _total(x * 2.0**-80, NORM) * 2.0**80 * (2.0**80 if NORM == "2" else 1.0)
        elif found < 2.0**-80:
            found = _total(x * 2.0**80, NORM) * 2.0**-80 * (2.0**-80 if NORM == "2" else 1.0)
    return found


@triton.jit
def _join(a: tl.tensor, b: tl.tensor, NORM: tl.constexpr) -> tl.tensor:
    if NORM == "inf":
        joined = tl.maximum(a.to(tl.int64, bitcast=True), tl.abs(b).to(tl.int64, bitcast=True))
        joined = joined.to(tl.float64, bitcast=True)
    else:
        joined = a + b
    return joined


@triton.jit
def _chunk(
    address: tl.tensor,
    start: tl.tensor,
    left: tl.tensor,
    limit: tl.tensor,
    FORMAT: tl.constexpr,
    NORM: tl.constexpr,
    WIDE: tl.constexpr,
) -> tl.tuple:
    """The two partial sums. Only the usual case is read in one piece: the others need more registers."""
    PIECE: tl.constexpr = CHUNK if WIDE and limit is None else CHUNK // 4
    whole, clipped = tl.zeros((), tl.float64), tl.zeros((), tl.float64)
    for offset in range(0, CHUNK, PIECE):
        if offset < left:
            i = offset + tl.arange(0, PIECE)
            g = load(FORMAT, address, 0, start + i, None if WIDE else i < left)
            whole = _join(whole, _powers(g, NORM), NORM)
            clipped = whole if limit is None else _join(clipped, _powers(clamp(g, limit), NORM), NORM)
    return whole, clipped


@triton.jit
def measure(
    chunks: tl.tensor,
    addresses: tl.tensor,
    sums: tl.tensor,
    factor: tl.tensor,
    bound: tl.tensor,
    FORMAT: tl.constexpr,
    NORM: tl.constexpr,
) -> None:
    """One program for each chunk. `bound` is that of clipping by value, or None if no norm follows that."""
    chunk = tl.num_programs(0) - 1 - tl.program_id(0)  # backwards: the update starts on what L2 still holds
    owner, start, left = locate(chunks, chunk, CHUNK)
    address = tl.load(addresses + owner)
    limit = None if bound is None else (number(bound) / number(factor)).to(tl.float32)
    if (address % 16 == 0) & (left >= CHUNK):
        whole, clipped = _chunk(address, start, left, limit, FORMAT, NORM, True)
    else:  # a tail or a misaligned view
        whole, clipped = _chunk(address, start, left, limit, FORMAT, NORM, False)
    tl.store(sums + 2 * chunk, whole)
    tl.store(sums + 2 * chunk + 1, clipped)


@triton.jit
def _root(powers: tl.tensor, norm_type: tl.tensor, NORM: tl.constexpr) -> tl.tensor:
    if NORM == "inf":
        root = tl.max(powers.to(tl.int64, bitcast=True)).to(tl.float64, bitcast=True)
    elif NORM == "1":
        root = tl.sum(powers)
    elif NORM == "2":
        root = tl.sqrt(tl.sum(powers))
    else:
        root = tl.exp(tl.log(tl.sum(powers)) / number(norm_type))
    return root


@triton.jit
def decide(
    sums: tl.tensor,
    count: tl.tensor,
    decision: tl.tensor,
    factor: tl.tensor,
    veto: tl.tensor,
    clip_norm: tl.tensor,
    norm_type: tl.tensor,
    clip_value: tl.tensor,
    spike_norm: tl.tensor,
    full: tl.tensor,
    counted: tl.tensor,
    weight: tl.tensor,
    NORM: tl.constexpr,
) -> None:
    """One program, so that the order of summation is fixed. The last four are a `SpikeLimit`, or None."""
    whole, clipped, done = tl.zeros((_TILE,), tl.float64), tl.zeros((_TILE,), tl.float64), 0
    while done < count:  # Triton 3.6's interpreter cannot range() to a bound that is known only at run time
        i = done + tl.arange(0, _TILE)
        whole = _join(whole, tl.load(sums + 2 * i, i < count, other=0.0), NORM)
        clipped = _join(clipped, tl.load(sums + 2 * i + 1, i < count, other=0.0), NORM)
        done += _TILE
    unscale, reason = number(factor), number(veto)
    norm, clipped_norm = unscale * _root(whole, norm_type, NORM), unscale * _root(clipped, norm_type, NORM)
    shrink = number(clip_norm) / (clipped_norm + 1e-6)
    multiplier = tl.where(shrink < 1, unscale * shrink, unscale)
    # Under a scale below 1, a finite gradient can overflow when it is unscaled.
    fits = (multiplier <= 1) | (clipped_norm * multiplier / unscale <= _FP32_MAX)
    # A scale that only the device knows cannot be refused, so a bad one is a skip.
    sound = (norm < float("inf")) & fits & (unscale > 0)
    reason = tl.where(sound | (reason != 0), reason, _NOT_FINITE)
    if spike_norm is not None:
        shortness = tl.maximum(1.0, number(full) / tl.maximum(1.0, number(counted)))
        above = norm > number(spike_norm) * number(weight) * tl.sqrt(shortness)
        reason = tl.where(above & (reason == 0), _SPIKE, reason)
    tl.store(decision, reason)
    tl.store(decision + 1, multiplier)
    tl.store(decision + 2, number(clip_value) / unscale)
    tl.store(decision + 3, norm)
