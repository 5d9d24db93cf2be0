"""fairseq's loss scale, which its trainer reads and writes as a plain number."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from surestep.host_api import check_range, count, positive
from surestep.integrations.fairseq.options import given, is_modern, listed, option


class DynamicLossScaler:
    """Falls by `scale_factor` at an overflow, and grows by it after `scale_window` updates without one.

    Args:
        tolerance: It falls only once this share of the updates since it last moved have overflowed.
        threshold: It falls no further than this.
    """

    tolerance = 0.0
    threshold: float | None = None
    _updates = _overflows = 0  # since the scale last moved

    def __init__(
        self,
        init_scale: float = 2.0**15,
        scale_factor: float = 2.0,
        scale_window: float = 2000,
        *,
        tolerance: float = 0.0,
        threshold: float | None = None,
    ) -> None:
        self.loss_scale = positive("init_scale", init_scale)
        self.scale_factor = positive("scale_factor", scale_factor)
        if self.scale_factor < 1:
            raise ValueError(
                f"scale_factor={scale_factor!r}: must be at least 1, or an overflow would raise it"
            )
        self.scale_window = max(1, int(positive("scale_window", scale_window)))
        check_range("tolerance", tolerance)
        if tolerance > 1:
            raise ValueError(f"tolerance={tolerance!r}: must be at most 1, as it is a share of the updates")
        if threshold is not None:
            check_range("threshold", threshold)
        self.tolerance, self.threshold = tolerance, threshold
        self._streak = 0  # updates since the last overflow or growth

    def scale(self, outputs: Tensor) -> Tensor:
        return outputs * self.loss_scale

    def update_scale(self, overflow: bool) -> None:
        self._streak = 0 if overflow else self._streak + 1
        self._updates += 1
        self._overflows += bool(overflow)
        if overflow and self._overflows / self._updates >= self.tolerance:
            self.loss_scale = max(self.loss_scale / self.scale_factor, self.threshold or 0.0)
            self._updates = self._overflows = 0
        elif self._streak >= self.scale_window:  # as in fairseq, tolerated overflows still count after this
            self.loss_scale *= self.scale_factor
            self._streak = self._updates = 0

    def _counts(self) -> dict[str, int]:
        """What a checkpoint needs beside the scale."""
        tolerated = {"updates": self._updates, "overflows": self._overflows} if self.tolerance else {}
        return {"streak": self._streak, **tolerated}

    def _resume(self, scale: float, counts: Mapping[str, Any]) -> None:
        self.loss_scale, self._streak = scale, counts.get("streak", 0)
        self._updates, self._overflows = counts.get("updates", self._streak), counts.get("overflows", 0)

    @staticmethod
    def has_overflow(grad_norm: float | Tensor) -> bool:
        return not math.isfinite(grad_norm)


def scaler_for(args: Any) -> DynamicLossScaler | None:
    """None under `--bf16`, which has fp32's range."""
    if is_modern(args) and given(args, "bf16"):
        return None
    ranks = count("distributed_world_size", option(args, "distributed_world_size"))
    window = option(args, "fp16_scale_window")
    if window is None:
        frequencies = listed(args, "update_freq")
        if len(frequencies) > 1:
            raise ValueError(
                f"update_freq={frequencies}: a schedule implies no one window for the loss scale; "
                "give --fp16-scale-window"
            )
        window = 2**14 / ranks / count("update_freq[0]", frequencies[0])
    return DynamicLossScaler(
        positive("fp16_init_scale", option(args, "fp16_init_scale")),
        scale_window=positive("fp16_scale_window", window),
        tolerance=option(args, "fp16_scale_tolerance"),
        threshold=option(args, "threshold_loss_scale"),
    )
