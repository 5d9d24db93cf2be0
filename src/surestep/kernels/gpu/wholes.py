"""The programs for a rule that looks at whole tensors. They move nothing."""

import triton
import triton.language as tl

from surestep.kernels.gpu.common import BLOCK, clamp, locate, read
from surestep.kernels.gpu.formats import load
from surestep.kernels.gpu.updates import GRADIENT, MOMENTS, ROWS, STEP, WEIGHT


@triton.jit
def work_out(
    table: tl.tensor,
    count: tl.tensor,
    constants: tl.tensor,
    COLUMNS: tl.constexpr,
    FIELDS: tl.constexpr,
    rule: tl.constexpr,
) -> None:
    """Work out each tensor's constants for the step that comes next. Each tensor's row follows the table."""
    t = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    own = tl.where(t < count, t, 0)
    step = tl.load(tl.load(table + (COLUMNS + 1) * own + STEP).to(tl.pointer_type(tl.float32))) + 1
    rows = (table + (COLUMNS + 1) * count).to(tl.pointer_type(tl.float64))
    found = rule(read(rows + FIELDS * own, FIELDS), step.to(tl.float64))
    for k in tl.static_range(len(found)):
        tl.store(constants + len(found) * t + k, found[k].to(tl.float32), t < count)


@triton.jit
def _add_up(
    row: tl.tuple,
    decision: tl.tensor,
    constants: tl.tuple,
    sums: tl.tensor,
    start: tl.tensor,
    mask: tl.tensor,
    G: tl.constexpr,
    W: tl.constexpr,
    M: tl.constexpr,
    rule: tl.constexpr,
) -> None:
    i = start + tl.arange(0, BLOCK)
    g, w = load(G, row[GRADIENT], 0, i, mask), load(W, row[WEIGHT], row[WEIGHT + 1], i, mask)
    moments: tl.tuple = ()
    for k in tl.static_range(len(M)):
        moments += (load(tl.constexpr(M[k]), row[MOMENTS + 2 * k], row[MOMENTS + 2 * k + 1], i, mask, start),)
    multiplier, limit = read(decision + 1, 2)
    terms = rule(w, clamp(g, limit.to(tl.float32)) * multiplier.to(tl.float32), moments, constants)
    for k in tl.static_range(len(terms)):
        term = terms[k]
        if mask is not None:  # a rule may turn the padding into anything
            term = tl.where(mask, term, 0.0)
        tl.store(sums + len(terms) * tl.program_id(0) + k, tl.sum(term))


@triton.jit
def add_up(
    chunks: tl.tensor,
    table: tl.tensor,
    decision: tl.tensor,
    constants: tl.tensor,
    sums: tl.tensor,
    COLUMNS: tl.constexpr,
    G: tl.constexpr,
    W: tl.constexpr,
    M: tl.constexpr,
    rule: tl.constexpr,
    OWN: tl.constexpr,
) -> None:
    """One program for each block, which writes its own sums, so that the order of summation is fixed."""
    owner, start, left = locate(chunks, tl.program_id(0), BLOCK)
    if (tl.load(decision) == 0) & (left > 0):
        row = read(table + (COLUMNS + 1) * owner, MOMENTS + 2 * len(M))
        mine = read(constants + OWN * owner, OWN)
        addresses = row[GRADIENT]
        for k in tl.static_range(WEIGHT, len(row)):
            addresses |= row[k]
        if (addresses % 16 == 0) & (left >= BLOCK):
            _add_up(row, decision, mine, sums, start, None, G, W, M, rule)
        else:
            _add_up(row, decision, mine, sums, start, tl.arange(0, BLOCK) < left, G, W, M, rule)
