"""The Newton-Schulz iteration, which brings the singular values of matrices near 1, in torch's products."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from surestep.common.dtypes import HALF

Triple = tuple[float, float, float]  # a step maps a singular value s to a s + b s**3 + c s**5

_GRAM_RATIO = 1.5  # of the sides, above which steps on the Gram matrix save work
_STRIP = 192  # the fewest rows in a strip of a symmetric product
_STRIPS = 4


class Workspace:
    """Memory for the iteration. It is kept on a CPU, where fresh memory costs page faults."""

    def __init__(self) -> None:
        self._kept: dict[torch.dtype, Tensor] = {}

    @torch.inference_mode(False)  # it outlives the caller's mode
    def take(self, size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        if device.type != "cpu":
            return torch.empty(size, dtype=dtype, device=device)
        if dtype not in self._kept or len(self._kept[dtype]) < size:
            self._kept[dtype] = torch.empty(size, dtype=dtype, device=device)
        return self._kept[dtype][:size]


@torch.no_grad()
def orthogonalize_(
    stack: Tensor, steps: Sequence[Triple], eps: float, dtype: torch.dtype, factor: float, space: Workspace
) -> None:
    """Replace each matrix of a 3-D stack by `factor` times its iterate, which is worked out in `dtype`."""
    # By rows, since one fp32 sum over a large matrix loses digits.
    rows = torch.linalg.vector_norm(stack, dim=2, keepdim=True)
    x = stack.div_(torch.linalg.vector_norm(rows, dim=1, keepdim=True).clamp_(min=eps)).to(dtype)
    short, long = sorted(x.shape[1:])
    memory = space.take(x.numel() + 4 * len(x) * short**2, dtype, x.device)
    other, squares = (
        memory[: x.numel()].view_as(x),
        memory[x.numel() :].view(4, len(x), short, short).unbind(),
    )
    gram = long > _GRAM_RATIO * short and _is_precise(dtype, x.device.type)
    for run in _runs(steps) if gram else ([step] for step in steps):
        _iterate(x, run, other, squares)  # autocast leaves alone whatever has an `out`
        x, other = other, x
    torch.mul(x.to(stack.dtype), factor, out=stack)


def _is_precise(dtype: torch.dtype, kind: str) -> bool:
    """Steps on the Gram matrix blow up in half precision, which torch can be told to use for fp32 too."""
    matmul = torch.backends.mkldnn.matmul if kind == "cpu" else torch.backends.cuda.matmul  # type: ignore[attr-defined]
    return dtype == torch.float64 or (dtype == torch.float32 and matmul.fp32_precision in ("none", "ieee"))


def _runs(steps: Sequence[Triple]) -> list[Sequence[Triple]]:
    """Each step magnifies the rounding errors of a Gram matrix, so it is made anew after two or three."""
    return [steps[max(start, 0) : start + 3] for start in range(-1, len(steps), 3)] if steps else []


def _iterate(x: Tensor, steps: Sequence[Triple], out: Tensor, squares: Sequence[Tensor]) -> None:
    """Several steps, of which only the first and the last product involve the long side."""
    tall, (gram, step, total, spare) = x.shape[1] > x.shape[2], squares
    _symmetric(*((x.mT, x) if tall else (x, x.mT)), gram)
    if x.dtype in HALF:  # one step. Adding `a` to a diagonal would round too much
        ((a, b, c),) = steps
        _symmetric(gram, gram, step, alpha=c, beta=b)
        torch.baddbmm(x, *((x, step) if tall else (step, x)), beta=a, out=out)
        return
    # All of these are polynomials in the first Gram matrix, so they commute and their products are symmetric.
    for at, (a, b, c) in enumerate(steps):
        _symmetric(gram, gram, step, alpha=c, beta=b)
        step.diagonal(dim1=1, dim2=2).add_(a)
        if at + 1 < len(steps):
            _symmetric(gram, step, spare)
            _symmetric(step, spare, gram)
        if at:
            _symmetric(total, step, spare)
            total, spare = spare, total
        else:
            total, step = step, total
    torch.bmm(*((x, total) if tall else (total, x)), out=out)


def _symmetric(left: Tensor, right: Tensor, out: Tensor, alpha: float = 1.0, beta: float = 0.0) -> None:
    """`out = beta * left + alpha * left @ right`, which is symmetric. A CPU mirrors the upper strips."""
    side = out.shape[1]
    strips = max(1, min(_STRIPS, side // _STRIP)) if out.is_cpu and out.dtype not in HALF else 1
    rows = -(-side // strips)
    for start in range(0, side, rows):
        stop = start + rows
        strip = out[:, start:stop, start:]
        added = left[:, start:stop, start:] if beta else strip
        torch.baddbmm(added, left[:, start:stop], right[:, :, start:], beta=beta, alpha=alpha, out=strip)
        if stop < side:
            out[:, stop:, start:stop] = strip[:, :, rows:].mT
