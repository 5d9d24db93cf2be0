"""Taking gradients from backward as it makes them, so that they never all exist at once.

`arrivals.py` hands them over in buckets. `summing.py` adds a bucket to the window's sums, for `sums=`.
`release.py` and `passes.py` measure it or apply it, for `release=`.
"""

from __future__ import annotations

from surestep.training.intake.base import Intake
from surestep.training.intake.release import Release
from surestep.training.intake.summing import Summing

__all__ = ["Intake", "intake_for"]


def intake_for(sums: object, release: object) -> Intake:
    """The one that these two arguments of a stepper ask for."""
    if sums not in (None, "fp32", "bf16"):
        raise ValueError(f"sums={sums!r}: must be 'fp32', 'bf16' or None")
    if release not in (None, "exact", "fast"):
        raise ValueError(f"release={release!r}: must be 'exact', 'fast' or None")
    if sums and release:
        raise ValueError(
            f"sums={sums!r}: release={release!r} keeps no gradient to add up; use sums with accumulation, "
            "and release without"
        )
    return Summing(str(sums)) if sums else Release(str(release)) if release else Intake()
