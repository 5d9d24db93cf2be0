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
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from surestep.checkpoint.sharded_trainer import ShardedTrainerCheckpoint
from surestep.checkpoint.trainer import TrainerCheckpoint
from surestep.common.containers import leaves, map_leaves
from surestep.common.dtypes import HALF
from surestep.common.quantized import quantized
from surestep.common.torch_private import (
    REPLICATE,
    RunningNorm,
    after_backward,
    eager,
    enclosing_ddp,
    gathered_dtypes,
    has_forward_hooks,
    move_storage,
)
from surestep.errors import count, listing, log, log_once, positive
from surestep.kernels.rules.decay import with_l2
from surestep.loss_scale import LossScale, Scaler, rule_of
from surestep.optim.adam import check_betas
from surestep.optim.adapters import Adapter, adapt_all
from surestep.optim.base import laid_out_like, refuse_shared
from surestep.optim.fused import Fused, Group, check_range
from surestep.optim.gradients import edited_as_grad, nan_as_zero
from surestep.optim.interception import method_around
from surestep.optim.namesakes import NAMESAKES, OPTIMIZER_TYPES, swap_for_fused
from surestep.optim.precision import as_module, precision_named
from surestep.optim.scaled_gradients import ScaledGradients
from surestep.report import Report, cause
from surestep.stepper import Stepper, core_of
from surestep.training.ema import EMA, ema_of
from surestep.training.engines.ddp import given_to_steppers, unwrapped_for_cast
from surestep.training.engines.replicas import average_gradients
from surestep.training.gradient_sum import GradientSum, Judgement
from surestep.training.leftovers import Leftovers
from surestep.training.running_stats import RunningStats
from surestep.training.scheduler_state import snapshot_schedulers
from surestep.training.spikes import SpikeGuard, guard_of
from surestep.update.guard import find_overflow
from surestep.update.stages import clipping

__all__ = [  # noqa: RUF022
    # A stepper in a trainer's loop
    "EmbeddedStepper",
    "TrainerCheckpoint",
    "ShardedTrainerCheckpoint",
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
    "OPTIMIZER_TYPES",
    "method_around",
    "laid_out_like",
    "Fused",
    "Group",
    "with_l2",
    # Casting a model and its arguments
    "precision_named",
    "as_module",
    "quantized",
    "unwrapped_for_cast",
    "gathered_dtypes",
    "map_leaves",
    "leaves",
    "HALF",
    # Replicas
    "average_gradients",
    "given_to_steppers",
    # Checks and messages, worded as surestep's own
    "check_options",
    "LossScale",
    "count",
    "positive",
    "check_range",
    "check_betas",
    "refuse_shared",
    "cause",
    "log",
    "log_once",
    # Private names of torch's
    "eager",
    "enclosing_ddp",
    "after_backward",
    "has_forward_hooks",
    "move_storage",
    "RunningNorm",
    "REPLICATE",
]


class EmbeddedStepper:
    """A stepper in a trainer's loop, with what the trainer needs of it beyond its public members.

    Each backward pass starts from the loss scale over `stepper.accumulate`. Before a window opens, set that
    to what the stock trainer divides the window's losses by.

    Args:
        stepper: It has one optimizer.
        optimizer: The one that the trainer saves and loads: the stepper's, or the one in its `MasterWeights`.
        uneven: The trainer itself gives sample weights that may differ. On several ranks that costs a small
            collective for each micro-batch, and a GPU a wait.
        schedules: The trainer calls `advance_schedulers`, and an update does not advance them.
        sharded: The trainer saves through `torch.distributed.checkpoint`, so `checkpoint` is a
            `ShardedTrainerCheckpoint`.

    Attributes:
        checkpoint: Keeps the stepper's state in the state dict of `optimizer`.
    """

    def __init__(
        self,
        stepper: Stepper,
        optimizer: Optimizer,
        *,
        uneven: bool = False,
        schedules: bool = False,
        sharded: bool = False,
    ) -> None:
        self.stepper, self._core = stepper, core_of(stepper)
        self._core.window.stock_seed, self._core.window.uneven = True, uneven
        self._core.progress.trainer_advances = schedules
        self._leftovers = Leftovers()
        self.checkpoint = (ShardedTrainerCheckpoint if sharded else TrainerCheckpoint)(self._core, optimizer)

    @property
    def micro_batches(self) -> int:
        """How many the open window holds."""
        return self._core.window.micro_batches

    @property
    def ranks(self) -> int:
        """How many ranks bring batches of their own to each update."""
        return self._core.engine.replicas.size

    @property
    def scaler(self) -> Scaler:
        """The loss scale, for a trainer that saves it in a layout of its own."""
        return self._core.scaler

    def stray_gradients(self) -> list[str]:
        """Between windows: the parameters with a gradient, which the next window would drop."""
        if self.micro_batches:
            return []
        named = zip(self._core.index.names, self._core.index.optimized, strict=True)
        return [name for name, param in named if param.grad is not None and param.grad.any()]

    def refuse_stray_gradients(self, instead: str) -> None:
        if names := self.stray_gradients():
            raise RuntimeError(
                f"{listing(names)}: .grad holds gradients from a plain backward(), or from before a missing "
                f"zero_grad(). The stock trainer would add them to its update, and surestep cannot; {instead}"
            )

    def backward(self, loss: Tensor, weight: float | Tensor, **options: Any) -> None:
        """The stepper's, for a trainer that calls `flush` below."""
        self._leftovers.release()
        self.stepper.backward(loss, weight, **options)

    def nan_as_zero(self) -> AbstractContextManager[None]:
        """A block whose backward pass counts a NaN in a gradient as 0."""
        return nan_as_zero(self._core.engine.in_graph(self._core.index.everything))

    def flush(self) -> Report | None:
        """The stepper's, after which `.grad` holds the true, clipped gradient for the trainer to clear."""
        with self._core.watchers.register(self._leftovers.note):
            report = self.stepper.flush()
        self._leftovers.show()
        return report

    def allow_zero_grad(self) -> None:
        """Call this after each backward pass, for `follow_zero_grad`."""
        self._core.window.expose()

    def follow_zero_grad(self, last: bool = False) -> None:
        """Give the open window up if `zero_grad()` has taken its gradients. Buffers stay as they are.

        With `last`, an update comes next, and the ranks give up together if one has nothing left.
        """
        window = self._core.window
        given_up = not window.micro_batches or window.was_zeroed()
        if last and self._core.engine.ranks.size > 1:
            given_up = bool(self._core.engine.ranks.total(torch.tensor(int(given_up), device="cpu")))
        if given_up and window.micro_batches:
            window.clear()
            self._core.metrics.close()

    def advance_schedulers(self) -> None:
        """Advance them, unless the update that was made since the last call is a skip."""
        self._core.progress.advance_schedule()

    def set_clip(self, clip_norm: float | None = None, norm_type: float = 2.0) -> None:
        """Replace the stepper's clipping, for a trainer that reads its limit anew at each update."""
        self._core.clip = clipping(clip_norm, norm_type, None)

    def set_usual_accumulate(self, accumulate: int) -> None:
        """Tell the spike guard how long a full window is, if `stepper.accumulate` shrinks for a short one."""
        self._core.spikes.usual_accumulate = accumulate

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
    spikes: bool | SpikeGuard | None = None,
) -> None:
    """Raise now what a `Stepper` with these arguments would raise when training starts."""
    Scaler(loss_scale, fp16=False)
    clipping(clip_norm, norm_type, clip_value)
    ema_of(ema)
    guard_of(spikes)
