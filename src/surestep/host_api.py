"""All that an integration may use beyond the public API. It may change between releases.

An integration translates another library's calls, options and checkpoints. If it needs arithmetic, or an
inner part of surestep, that becomes one operation in the layer where it belongs, and is listed here.

- A trainer (Lightning, Transformers, mmengine, mmcv, ModelScope) owns the loop. Its integration builds a
  `Stepper`, and holds it in an `EmbeddedStepper`.
- Under Apex and fairseq the script reads and edits `.grad` between its calls, which a stepper does not allow.
  Their integrations use `ScaledGradients` and `GradientSum` in its place.
- Both get at an optimizer through `adapter_for`, and never ask what kind it is.
"""

from __future__ import annotations

from contextlib import AbstractContextManager

from torch.optim import Optimizer

from surestep.checkpoint.trainer import TrainerCheckpoint
from surestep.common.containers import leaves, map_leaves
from surestep.common.dtypes import HALF
from surestep.common.quantized import quantized
from surestep.common.torch_private import REPLICATE, RunningNorm, eager, enclosing_ddp
from surestep.errors import count, log, log_once, positive
from surestep.loss_scale import LossScale, Scaler, rule_of
from surestep.optim.adapters import Adapter, adapt_all
from surestep.optim.base import laid_out_like, refuse_shared
from surestep.optim.fused import Group, check_range
from surestep.optim.gradients import edited_as_grad
from surestep.optim.interception import method_around
from surestep.optim.namesakes import NAMESAKES, swap_for_fused
from surestep.optim.precision import as_module, precision_named
from surestep.optim.scaled_gradients import ScaledGradients
from surestep.report import cause
from surestep.stepper import Stepper, core_of
from surestep.training.ema import EMA, ema_of
from surestep.training.engines.ddp import unwrapped_for_cast
from surestep.training.engines.replicas import average_gradients
from surestep.training.gradient_sum import GradientSum, Judgement
from surestep.training.running_stats import RunningStats
from surestep.training.scheduler_state import snapshot_schedulers
from surestep.update.guard import find_overflow
from surestep.update.stages import clipping

__all__ = [  # noqa: RUF022
    # A stepper in a trainer's loop
    "EmbeddedStepper",
    "TrainerCheckpoint",
    "snapshot_schedulers",
    # Updates without a stepper
    "ScaledGradients",
    "GradientSum",
    "Judgement",
    "find_overflow",
    "Scaler",
    "rule_of",
    "RunningStats",
    # Optimizers
    "adapter_for",
    "Adapter",
    "swap_for_fused",
    "NAMESAKES",
    "method_around",
    "laid_out_like",
    "Group",
    # Casting a model and its arguments
    "precision_named",
    "as_module",
    "quantized",
    "unwrapped_for_cast",
    "map_leaves",
    "leaves",
    "HALF",
    # Replicas
    "average_gradients",
    # Checks and messages, worded as surestep's own
    "check_options",
    "LossScale",
    "count",
    "positive",
    "check_range",
    "refuse_shared",
    "cause",
    "log",
    "log_once",
    # Private names of torch's
    "eager",
    "enclosing_ddp",
    "RunningNorm",
    "REPLICATE",
]


class EmbeddedStepper:
    """A stepper in a trainer's loop, with what the trainer needs of it beyond its public members.

    Args:
        stepper: It has one optimizer.
        optimizer: The one that the trainer saves and loads: the stepper's, or the one in its `MasterWeights`.

    Attributes:
        checkpoint: Keeps the stepper's state in the state dict of `optimizer`.
    """

    def __init__(self, stepper: Stepper, optimizer: Optimizer) -> None:
        self.stepper, self._core = stepper, core_of(stepper)
        self.checkpoint = TrainerCheckpoint(self._core, optimizer)

    @property
    def micro_batches(self) -> int:
        """How many the open window holds."""
        return self._core.window.micro_batches

    @property
    def ranks(self) -> int:
        """How many ranks share each update."""
        return self._core.engine.ranks.size

    @property
    def scaler(self) -> Scaler:
        """The loss scale, for a trainer that saves it in a layout of its own."""
        return self._core.scaler

    def set_clip(self, clip_norm: float | None = None, norm_type: float = 2.0) -> None:
        """Replace the stepper's clipping, for a trainer that reads its limit anew at each update."""
        self._core.clip = clipping(clip_norm, norm_type, None)

    def settle(self) -> None:
        """Wait for the last update, so that a skip on a GPU is logged and its schedulers go back."""
        self._core.progress.settle()

    def undo_zero_grad(self) -> None:
        """Give the open window its gradients back, after the trainer has set them to None."""
        self._core.window.put_back()

    def gradients_in_grad(self) -> AbstractContextManager[None]:
        """Inside a gradient hook: a block in which the trainer's code finds, and may edit, every `.grad`."""
        return edited_as_grad(self._core.index.optimized, self._core.window.sums.held)


def adapter_for(optimizer: Optimizer) -> Adapter:
    """The one interface to every kind of optimizer. Anything that surestep cannot step is a `ValueError`."""
    return adapt_all([optimizer])[0]


def check_options(
    *,
    loss_scale: LossScale = None,
    clip_norm: float | None = None,
    norm_type: float = 2.0,
    clip_value: float | None = None,
    ema: float | EMA | None = None,
) -> None:
    """Raise now what a `Stepper` with these arguments would raise when training starts."""
    Scaler(loss_scale, fp16=False)
    clipping(clip_norm, norm_type, clip_value)
    ema_of(ema)
