"""The programs that write: the update, the average, the sums of a window, and the undoing of a skipped one.

A block takes one of two paths. If it is whole and aligned it has no mask, since a mask forbids wide
accesses. Otherwise it goes in quarters, or that path would set the kernel's register count.
"""

import triton
import triton.language as tl

from surestep.kernels import records
from surestep.kernels.gpu.common import BLOCK, clamp, locate, number, read
from surestep.kernels.gpu.formats import as_stored, key_for, load, noise_for, store

GRADIENT, STEP, SEED, WEIGHT, MOMENTS = map(
    tl.constexpr, (records.GRADIENT, records.STEP, records.SEED, records.WEIGHT, records.MOMENTS)
)
LAST_STEP, SEED_STRIDE, SEED_MASK = map(
    tl.constexpr, (records.LAST_STEP, records.SEED_STRIDE, records.SEED_MASK)
)
ROWS = tl.constexpr(128)  # tensors that one program prepares
SHARED = tl.constexpr(2)  # the gradient's multiplier and limit, which come before the rule's own constants


@triton.jit
def prepare(
    table: tl.tensor,
    count: tl.tensor,
    decision: tl.tensor,
    constants: tl.tensor,
    COLUMNS: tl.constexpr,
    FIELDS: tl.constexpr,
    rule: tl.constexpr,
) -> None:
    """Count each tensor's step, and work out its constants. The groups' options follow the table."""
    reason, multiplier, limit = read(decision, 3)
    if reason == 0:
        t = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
        live = t < count
        pointers = table + (COLUMNS + 1) * tl.where(live, t, 0)
        counter = tl.load(pointers + STEP).to(tl.pointer_type(tl.float32))
        step = tl.load(counter, live, other=0.0) + 1
        options = (table + (COLUMNS + 1) * count).to(tl.pointer_type(tl.float64))
        row = read(options + FIELDS * tl.load(pointers + COLUMNS), FIELDS)
        found = (multiplier, limit) + rule(row, step.to(tl.float64))  # noqa: RUF005
        for k in tl.static_range(len(found)):
            tl.store(constants + len(found) * t + k, found[k].to(tl.float32), live)
        address = tl.load(pointers + SEED)
        seed, moves = address.to(tl.pointer_type(tl.int32)), live & (address != 0) & (step >= LAST_STEP)
        moved = (tl.load(seed, moves, other=0) + SEED_STRIDE) & SEED_MASK
        tl.debug_barrier()  # every warp has read the counts and the seeds before one overwrites them
        tl.store(counter, step, live)
        tl.store(seed, moved, moves)


@triton.jit
def _follow(weight: tl.tensor, address: tl.tensor, rate: tl.tensor, i: tl.tensor, mask: tl.tensor) -> None:
    """Move a block of an average toward its weight."""
    before, share = load("fp32", address, 0, i, mask), number(rate)
    moved = before + (weight - before) * share.to(tl.float32)
    bound = tl.where(share < 1, float("inf"), 0.0)
    store("fp32", tl.where(tl.abs(moved) < bound, moved, weight), address, 0, i, mask)


@triton.jit
def _update(
    row: tl.tuple,
    constants: tl.tensor,
    rate: tl.tensor,
    start: tl.tensor,
    i: tl.tensor,
    mask: tl.tensor,
    G: tl.constexpr,
    W: tl.constexpr,
    M: tl.constexpr,
    rule: tl.constexpr,
    OWN: tl.constexpr,
    STOCHASTIC: tl.constexpr,
) -> None:
    g = load(G, row[GRADIENT], 0, i, mask)
    moments: tl.tuple = ()
    for k in tl.static_range(len(M)):  # Triton 3.6 hands out a tuple's strings bare, hence the constexpr
        moments += (load(tl.constexpr(M[k]), row[MOMENTS + 2 * k], row[MOMENTS + 2 * k + 1], i, mask, start),)
    w = load(W, row[WEIGHT], row[WEIGHT + 1], i, mask)  # after the moments, or amsgrad spills on sm_80
    multiplier, limit = read(constants, SHARED)
    new = rule(w, clamp(g, limit) * multiplier, moments, read(constants + SHARED, OWN))
    noise = 0
    if STOCHASTIC:
        seed, step = row[SEED].to(tl.pointer_type(tl.int32)), row[STEP].to(tl.pointer_type(tl.float32))
        noise = noise_for(key_for(tl.load(seed), tl.load(step)), start, i)
    for k in tl.static_range(len(M)):
        values, extra = row[MOMENTS + 2 * k], row[MOMENTS + 2 * k + 1]
        store(tl.constexpr(M[k]), new[1 + k], values, extra, i, mask, start, noise)
    # Last, or the 8-bit codes would wait in registers for the division.
    store(W, new[0], row[WEIGHT], row[WEIGHT + 1], i, mask, start, noise)
    if rate is not None:
        _follow(as_stored(W, new[0], noise), row[len(row) - 1], rate, i, mask)


@triton.jit
def apply(
    chunks: tl.tensor,
    table: tl.tensor,
    decision: tl.tensor,
    constants: tl.tensor,
    rate: tl.tensor,
    G: tl.constexpr,
    W: tl.constexpr,
    M: tl.constexpr,
    rule: tl.constexpr,
    OWN: tl.constexpr,
    STOCHASTIC: tl.constexpr,
) -> None:
    """One program for each block. G, W and M are the formats of the gradient, the weight and the moments.

    With a `rate`, a row ends with an average.
    """
    COLUMNS: tl.constexpr = MOMENTS + 2 * len(M) + (rate is not None)
    owner, start, left = locate(chunks, tl.program_id(0), BLOCK)
    if (tl.load(decision) == 0) & (left > 0):
        row = read(table + (COLUMNS + 1) * owner, COLUMNS)
        mine = constants + (SHARED + OWN) * owner
        addresses = row[GRADIENT]
        for k in tl.static_range(WEIGHT, len(row)):
            addresses |= row[k]
        if (addresses % 16 == 0) & (left >= BLOCK):
            _update(row, mine, rate, start, start + tl.arange(0, BLOCK), None, G, W, M, rule, OWN, STOCHASTIC)
        else:
            for offset in range(0, BLOCK, BLOCK // 4):
                if offset < left:
                    i = offset + tl.arange(0, BLOCK // 4)
                    _update(
                        row, mine, rate, start + offset, start + i, i < left, G, W, M, rule, OWN, STOCHASTIC
                    )


@triton.jit
def average(
    chunks: tl.tensor, table: tl.tensor, decision: tl.tensor, rate: tl.tensor, W: tl.constexpr
) -> None:
    """One program for each block. A row is the two tensors of a weight, and its average."""
    owner, start, left = locate(chunks, tl.program_id(0), BLOCK)
    if (tl.load(decision) == 0) & (left > 0):
        values, extra, address = read(table + 4 * owner, 3)
        if ((values | extra | address) % 16 == 0) & (left >= BLOCK):
            whole = start + tl.arange(0, BLOCK)
            _follow(load(W, values, extra, whole, None), address, rate, whole, None)
        else:
            for offset in range(0, BLOCK, BLOCK // 4):
                if offset < left:
                    i = offset + tl.arange(0, BLOCK // 4)
                    _follow(load(W, values, extra, start + i, i < left), address, rate, start + i, i < left)


@triton.jit
def _add(
    row: tl.tuple,
    factor: tl.tensor,
    start: tl.tensor,
    i: tl.tensor,
    mask: tl.tensor,
    G: tl.constexpr,
    S: tl.constexpr,
) -> None:
    gradient, total, tag = row
    x = load(G, gradient, 0, i, mask) * factor.to(tl.float32)
    if factor == 0:
        x = tl.zeros_like(x)
    if (tag & 1) == 0:
        x += load(S, total, 0, i, mask)
    noise = 0
    if S != "fp32":
        noise = noise_for(key_for(tag >> 1, tl.zeros_like(tag)), start, i)
    store(S, x, total, 0, i, mask, start, noise)


@triton.jit
def add(chunks: tl.tensor, table: tl.tensor, factor: tl.tensor, G: tl.constexpr, S: tl.constexpr) -> None:
    """One program for each block. A row is a gradient, its sum, and twice a seed plus 1 to overwrite."""
    owner, start, left = locate(chunks, tl.program_id(0), BLOCK)
    if left > 0:
        row, gain = read(table + 3 * owner, 3), number(factor)
        if ((row[0] | row[1]) % 16 == 0) & (left >= BLOCK):
            _add(row, gain, start, start + tl.arange(0, BLOCK), None, G, S)
        else:
            for offset in range(0, BLOCK, BLOCK // 4):
                if offset < left:
                    i = offset + tl.arange(0, BLOCK // 4)
                    _add(row, gain, start + offset, start + i, i < left, G, S)


@triton.jit
def restore(table: tl.tensor, decision: tl.tensor, BITS: tl.constexpr, EXPONENT: tl.constexpr) -> None:
    """One program for each row: a buffer, its saved copy and their length. Values move as plain bits.

    A value is not finite if it has all the bits of EXPONENT, which is 0 for integers.
    """
    buffer, saved, size = read(table + 3 * tl.program_id(0), 3)
    buffer, saved = buffer.to(tl.pointer_type(BITS)), saved.to(tl.pointer_type(BITS))
    skipped, done = tl.load(decision).to(tl.int32), tl.zeros((), tl.int64)
    while done < size:
        i = done + tl.arange(0, BLOCK)
        back = (i < size) & (skipped != 0)
        if EXPONENT != 0:
            back |= (tl.load(buffer + i, i < size, other=0) & EXPONENT) == EXPONENT
        tl.store(buffer + i, tl.load(saved + i, back), back)
        done += BLOCK
