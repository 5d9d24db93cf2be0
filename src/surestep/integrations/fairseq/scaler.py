"""fairseq's loss scale, which its trainer reads and writes as a plain number."""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor

from surestep.host_api import count, positive
from surestep.integrations.fairseq.options import listed, option


class DynamicLossScaler:
    """Falls by `scale_factor` at an overflow, and grows by it after `scale_window` updates without one."""

    def __init__(
        self, init_scale: float = 2.0**15, scale_factor: float = 2.0, scale_window: float = 2000
    ) -> None:
        self.loss_scale = positive("init_scale", init_scale)
        self.scale_factor = positive("scale_factor", scale_factor)
        if self.scale_factor < 1:
            raise ValueError(
                f"scale_factor={scale_factor!r}: must be at least 1, or an overflow would raise it"
            )
        self.scale_window = max(1, int(positive("scale_window", scale_window)))
        self._streak = 0  # updates since the scale last moved

    def update_scale(self, overflow: bool) -> None:
        self._streak += 1
        if overflow:
            self.loss_scale, self._streak = self.loss_scale / self.scale_factor, 0
        elif self._streak >= self.scale_window:
            self.loss_scale, self._streak = self.loss_scale * self.scale_factor, 0

    @staticmethod
    def has_overflow(grad_norm: float | Tensor) -> bool:
        return not math.isfinite(grad_norm)


def scaler_for(args: Any) -> DynamicLossScaler:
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
    )
