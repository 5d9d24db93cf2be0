"""What a Muon group's options mean: which matrices a parameter holds, and how they are orthogonalized."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise, product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from surestep.common.dtypes import fast_at_bf16
from surestep.kernels.newton_schulz import Triple
from surestep.kernels.records import Options
from surestep.optim.fused import check_range
from surestep.parallel.regions import Region

# From "The Polar Express" (Amsel et al., 2025), for five steps and a safety factor of 2%.
POLAR_EXPRESS = (
    (8.156554524902461, -22.48329292557795, 15.878769915207462),
    (4.042929935166739, -2.808917465908714, 0.5000178451051316),
    (3.8916678022926607, -2.772484153217685, 0.5060648178503393),
    (3.285753657755655, -2.3681294933425376, 0.46449024233003106),
    (2.3465413258596377, -1.7097828382687081, 0.42323551169305323),
)

# The factor on a matrix's learning rate, by `adjust_lr_fn`.
_FACTORS: dict[str, Callable[[int, int], float]] = {
    "original": lambda rows, columns: math.sqrt(max(1, rows / columns)),
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
    "spectral_unclamped": lambda rows, columns: math.sqrt(rows / columns),
}
_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32, "fp64": torch.float64}


class Matrix(NamedTuple):
    region: Region  # of the whole parameter
    rows: int
    columns: int


class Settings(NamedTuple):
    """The options that the kernels don't read, checked."""

    steps: tuple[Triple, ...]
    eps: float
    dtype: torch.dtype | None
    adjust_lr_fn: str
    split: int | tuple[int, ...]
    stacked: bool

    @classmethod
    def of(cls, group: Options) -> Settings:
        check_range("eps", group["eps"])
        adjust = "original" if group["adjust_lr_fn"] is None else group["adjust_lr_fn"]
        if not isinstance(adjust, str) or adjust not in _FACTORS:
            raise ValueError(
                f"adjust_lr_fn={adjust!r}: unknown; use {', '.join(map(repr, _FACTORS))} or None"
            )
        steps, dtype = _steps(group["ns_coefficients"], group["ns_steps"]), _dtype(group["ns_dtype"])
        return cls(steps, float(group["eps"]), dtype, adjust, _split(group["split"]), bool(group["stacked"]))

    def dtype_on(self, device: torch.device) -> torch.dtype:
        return self.dtype or (torch.bfloat16 if fast_at_bf16(device) else torch.float32)

    def factor(self, matrix: Matrix) -> float:
        return _FACTORS[self.adjust_lr_fn](matrix.rows, matrix.columns)

    def matrices(self, name: str, param: Tensor) -> list[Matrix]:
        """Those of the whole parameter, if this is a shard."""
        if torch.nn.parameter.is_lazy(param):
            return []
        shape = param.shape
        if len(shape) < 2 or param.is_complex():
            what = "is complex" if param.is_complex() else f"has shape {tuple(shape)}"
            raise ValueError(
                f"{name} {what}, but Muon orthogonalizes real matrices; put it in a group with "
                "use_muon=False, as surestep.groups.muon does"
            )
        dim = len(shape) - 2 if self.stacked else 0
        rows, rest = shape[dim], shape[dim + 1 :]
        blocks = [rows // self.split] * self.split if isinstance(self.split, int) else self.split
        if sum(blocks) != rows:
            raise ValueError(
                f"split={self.split}: does not divide up the {rows} rows of {name}; give that parameter a "
                "group of its own, with a number that divides them or sizes that add up to them"
            )
        leading = [[range(at, at + 1) for at in range(size)] for size in shape[:dim]]
        spans = [range(*ends) for ends in pairwise([0, *accumulate(blocks)])]
        regions = product(*leading, spans, *([range(size)] for size in rest))
        return [Matrix(region, len(region[dim]), math.prod(rest)) for region in regions if all(region)]


def _is_count(value: object, least: int) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value >= least


def _steps(coefficients: Any, count: Any) -> tuple[Triple, ...]:
    if not _is_count(count, 0) or count >= 100:
        raise ValueError(f"ns_steps={count!r}: must be a whole number below 100")
    given: Any = (
        POLAR_EXPRESS if isinstance(coefficients, str) and coefficients == "polar_express" else coefficients
    )
    try:
        each = isinstance(given[0], Sequence)
        steps = tuple((float(a), float(b), float(c)) for a, b, c in (given if each else [given]))
    except (TypeError, ValueError, LookupError):
        steps = ()
    if not steps or not all(math.isfinite(number) for step in steps for number in step):
        raise ValueError(
            f"ns_coefficients={coefficients!r}: must be three numbers, three per step, or 'polar_express'"
        )
    if each and len(steps) != count:
        raise ValueError(
            f"ns_steps={count}: ns_coefficients has {len(steps)} steps; set ns_steps={len(steps)}"
        )
    return steps if each else steps * count


def _dtype(given: Any) -> torch.dtype | None:
    for name, dtype in _DTYPES.items():
        if given in (dtype, name):
            return dtype
    if given is not None:
        raise ValueError(
            f"ns_dtype={given!r}: must be None, or one of {', '.join(_DTYPES)}, as a name or a dtype"
        )
    return None


def _split(given: Any) -> int | tuple[int, ...]:
    if given is None or _is_count(given, 1):
        return int(given or 1)
    if not (isinstance(given, Sequence) and given and all(_is_count(size, 1) for size in given)):
        raise ValueError(f"split={given!r}: must be None, a number of equal blocks, or a list of their sizes")
    return tuple(given)
