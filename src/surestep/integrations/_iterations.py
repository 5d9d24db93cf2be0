"""A stepper under a trainer that counts iterations and calls a hook before and after each forward pass."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from surestep import DivergenceError, Report, Stepper
from surestep.host_api import EmbeddedStepper, check_options, log

DONE = "iterations"  # in the checkpoint's `extra`: how many lie behind its state
GradClip = Mapping[str, Any] | None

_CLIP_KEYS = "max_norm", "norm_type", "error_if_nonfinite", "foreach"


def window_length(iteration: int, accumulate: int, total: int | None) -> int:
    """How many iterations the window of this one has. The last of a run of `total` may be short."""
    left = (total or 0) - (iteration - iteration % accumulate)
    return left if 0 < left < accumulate else accumulate


def clipping(grad_clip: GradClip) -> dict[str, Any]:
    """The arguments of torch's `clip_grad_norm_`, checked, as those of a stepper."""
    if grad_clip is None:
        return {}
    if not (isinstance(grad_clip, Mapping) and {"max_norm"} <= grad_clip.keys() <= set(_CLIP_KEYS)):
        raise ValueError(
            f"grad_clip={grad_clip!r}: must be None, or a dict with max_norm and any of "
            f"{', '.join(_CLIP_KEYS[1:])}"
        )
    options = {"clip_norm": grad_clip["max_norm"], "norm_type": grad_clip.get("norm_type", 2.0)}
    try:
        check_options(**options)
    except ValueError as error:
        raise ValueError(f"grad_clip={grad_clip!r}: {error}") from None
    return options


class Iterations(EmbeddedStepper):
    """The trainer says where a window ends."""

    def __init__(self, stepper: Stepper, optimizer: Optimizer) -> None:
        super().__init__(stepper, optimizer, uneven=True)
        self._forward = ExitStack()

    def before_forward(self, iteration: int, accumulate: int, last: bool) -> None:
        self._forward.close()  # still open if the last forward pass raised
        if (done := self.checkpoint.extra.get(DONE, iteration)) != iteration and self.micro_batches:
            log.warning("the open window of iteration %d is dropped: the run is at %d", done, iteration)
            self.stepper.discard()
        self.stepper.accumulate = accumulate
        self._forward.enter_context(self.stepper.forward(last))

    def after_forward(
        self, iteration: int, loss: Tensor, weight: float | Tensor, grad_clip: GradClip, last: bool
    ) -> Report | None:
        self._forward.close()
        self.refuse_stray_gradients("add that loss to the one in the outputs, or call zero_grad() first")
        self.stepper.backward(loss, weight)
        self.checkpoint.extra[DONE] = iteration + 1
        if not last:
            return None
        self.set_clip(**clipping(grad_clip))  # other hooks may change it during a run
        report = self.stepper.flush()
        if report and grad_clip and grad_clip.get("error_if_nonfinite") and report.culprits:
            raise DivergenceError(
                f"{report}; grad_clip has error_if_nonfinite", report.reason, report.culprits
            )
        return report
