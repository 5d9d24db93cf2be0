"""The Newton-Schulz iteration, which brings the singular values of matrices near 1, in torch's products."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext

import torch
from torch import Tensor

Triple = tuple[float, float, float]  # a step maps a singular value s to a s + b s**3 + c s**5

_GRAM_RATIO = 1.5  # of the sides, above which steps on the Gram matrix save work
_STRIP = 96  # the fewest rows in a strip of a symmetric product
_STRIPS = 4


@torch.no_grad()
def orthogonalize_(
    stack: Tensor, steps: Sequence[Triple], eps: float, dtype: torch.dtype, factor: float = 1.0
) -> None:
    """Replace each matrix of a 3-D stack by `factor` times its iterate, which is worked out in `dtype`."""
    # By rows, since one fp32 sum over a large matrix loses digits.
    norms = torch.linalg.vector_norm(
        torch.linalg.vector_norm(stack, dim=2, keepdim=True), dim=1, keepdim=True
    )
    x = stack.div_(norms.clamp_(min=eps)).to(dtype)
    kind, (short, long) = stack.device.type, sorted(stack.shape[1:])
    gram = long > _GRAM_RATIO * short and _is_precise(dtype, kind)
    with torch.autocast(kind, enabled=False) if torch.amp.is_autocast_available(kind) else nullcontext():
        for run in _runs(steps) if gram else ([step] for step in steps):
            x = _iterate(x, run)
    torch.mul(x.to(stack.dtype), factor, out=stack)


def _is_precise(dtype: torch.dtype, kind: str) -> bool:
    """Steps on the Gram matrix blow up in half precision, which torch can be told to use for fp32 too."""
    matmul = torch.backends.mkldnn.matmul if kind == "cpu" else torch.backends.cuda.matmul  # type: ignore[attr-defined]
    return dtype == torch.float64 or (dtype == torch.float32 and matmul.fp32_precision in ("none", "ieee"))


def _runs(steps: Sequence[Triple]) -> list[Sequence[Triple]]:
    """Each step magnifies the rounding errors of a Gram matrix, so it is made anew after two or three."""
    return [steps[max(start, 0) : start + 3] for start in range(-1, len(steps), 3)] if steps else []


def _iterate(x: Tensor, steps: Sequence[Triple]) -> Tensor:
    """Several steps, of which only the first and the last product involve the long side."""
    tall = x.shape[1] > x.shape[2]
    gram = _symmetric(x.mT, x) if tall else _symmetric(x, x.mT)
    if len(steps) == 1:  # in half precision, adding `a` to a diagonal would round too much
        ((a, b, c),) = steps
        rest = _symmetric(gram, gram, c, gram, b)
        return torch.baddbmm(x, x, rest, beta=a) if tall else torch.baddbmm(x, rest, x, beta=a)
    # All of these are polynomials in the first Gram matrix, so they commute and their products are symmetric.
    total = gram
    for at, (a, b, c) in enumerate(steps):
        step = _symmetric(gram, gram, c, gram, b)
        step.diagonal(dim1=1, dim2=2).add_(a)
        total = _symmetric(total, step) if at else step
        if at + 1 < len(steps):
            gram = _symmetric(step, _symmetric(gram, step))
    return x @ total if tall else total @ x


def _symmetric(
    left: Tensor, right: Tensor, alpha: float = 1.0, added: Tensor | None = None, beta: float = 0.0
) -> Tensor:
    """`beta * added + alpha * left @ right`, which is symmetric. A CPU mirrors the upper strips."""
    count, side = left.shape[:2]
    strips = min(_STRIPS, side // _STRIP) if left.is_cpu and left.itemsize > 2 else 1
    if strips < 2:
        return left @ right if added is None else torch.baddbmm(added, left, right, beta=beta, alpha=alpha)
    result, rows = left.new_empty(count, side, side), -(-side // strips)
    for start in range(0, side, rows):
        stop = start + rows
        factors = left[:, start:stop], right[:, :, start:]
        strip = (
            torch.bmm(*factors)
            if added is None
            else torch.baddbmm(added[:, start:stop, start:], *factors, beta=beta, alpha=alpha)
        )
        result[:, start:stop, start:] = strip
        result[:, stop:, start:stop] = strip[:, :, rows:].mT
    return result
