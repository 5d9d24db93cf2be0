"""`ApexAMPOptimizerHook` for ModelScope's trainer, without Apex. Importing this registers it."""

# ruff: noqa: E402
from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from functools import reduce
from operator import add
from typing import Any

from surestep.integrations._extras import require

require("modelscope", extra="modelscope")

# ModelScope's own hook must be registered first, or its lazy registry would later fail on the duplicate.
import modelscope.trainers.hooks.optimizer.apex_optimizer_hook  # noqa: F401
from modelscope.trainers.hooks import CheckpointHook, EvaluationHook, Hook
from modelscope.trainers.hooks.builder import HOOKS
from modelscope.trainers.hooks.optimizer.base import OptimizerHook, OptimizerProcessor
from modelscope.trainers.optimizer.builder import OPTIMIZERS

from surestep import Stepper
from surestep.host_api import OPTIMIZER_TYPES, TrainerCheckpoint, count, swap_for_fused, unwrapped_for_cast
from surestep.integrations._iterations import DONE, GradClip, Iterations
from surestep.integrations.apex import amp
from surestep.integrations.apex._driver import stepper_arguments
from surestep.integrations.apex._options import options_for

__all__ = ["ApexAMPOptimizerHook", "ApexOptimizerProcessor"]

for _name, _kind in OPTIMIZER_TYPES.items():
    OPTIMIZERS.register_module(module_name=_name, module_cls=_kind, force=True)


class ApexOptimizerProcessor(OptimizerProcessor):
    """Does the work of the stock `OptimizerHook` with a stepper, at one of Apex's opt levels."""

    def __init__(self, opt_level: str) -> None:
        self.opt_level = options_for(opt_level).opt_level
        self._iterations: Iterations | None = None

    @property
    def stepper(self) -> Stepper | None:
        """The stepper of the run, from its first iteration on."""
        return self._iterations.stepper if self._iterations else None

    def initialize_optimizer(self, trainer: Any) -> None:
        _correct_position(trainer)
        trainer.optimizer.zero_grad()
        trainer.optimizer = swap_for_fused(trainer.optimizer)
        with unwrapped_for_cast(trainer.model) as model:
            amp.initialize(model, trainer.optimizer, opt_level=self.opt_level)
        self._iterations = None

    def before_forward(self, trainer: Any) -> None:
        window = count("cumulative_iters", getattr(trainer, "cumulative_iters", 1))
        self._started(trainer).before_forward(trainer.iter, window, _ends_window(trainer, window))

    def backward(
        self, trainer: Any, loss_keys: Sequence[str], cumulative_iters: int, grad_clip: GradClip
    ) -> None:
        """One backward pass from the sum of the losses, and an update if that ends the window."""
        outputs, iterations = trainer.train_outputs, self._started(trainer)
        loss, last = reduce(add, (outputs[key] for key in loss_keys)), _ends_window(trainer, cumulative_iters)
        iterations.after_forward(trainer.iter, loss, outputs.get("num_samples", 1), grad_clip, last)
        if _ends_epoch(trainer) or any(_saves_now(hook, trainer) for hook in trainer.hooks):
            iterations.checkpoint.share()

    def _started(self, trainer: Any) -> Iterations:
        """No sooner, since `DDPHook` wraps the model after `initialize_optimizer`."""
        if self._iterations is None:
            stepper = Stepper(trainer.model, trainer.optimizer, **stepper_arguments(trainer.optimizer))
            self._iterations = Iterations(stepper, trainer.optimizer)
        return self._iterations


@HOOKS.register_module(module_name="ApexAMPOptimizerHook", force=True)
class ApexAMPOptimizerHook(Hook):
    """Gives the stock `OptimizerHook` an `ApexOptimizerProcessor`, unless it has another of its own.

    Args:
        opt_level: "O0" to "O3", as in `amp.initialize`.
        kwargs: Those of `OptimizerHook`, to which the trainer also gives them from `train.optimizer_hook`.
    """

    PRIORITY = OptimizerHook.PRIORITY

    def __init__(self, opt_level: str = "O1", **kwargs: Any) -> None:
        self.opt_level = options_for(opt_level).opt_level

    def register_processor(self, trainer: Any) -> None:
        for hook in trainer.get_hook(OptimizerHook)[:1]:
            if type(hook.processor) in (type(None), OptimizerProcessor):
                hook.set_processor(ApexOptimizerProcessor(self.opt_level))


def _correct_position(trainer: Any) -> None:
    """An epoch's checkpoint counts one iteration too many, and would end that epoch a second time."""
    if TrainerCheckpoint.waiting_extra(trainer.optimizer).get(DONE) == trainer.iter - 1:
        trainer._iter, trainer._epoch, trainer._inner_iter = trainer.iter - 1, trainer.epoch + 1, 0


def _ends_epoch(trainer: Any) -> bool:
    length = trainer.iters_per_epoch
    with suppress(TypeError):  # the loader may end sooner, and need not know its length
        length = min(length, len(trainer.train_dataloader))
    return bool(trainer.inner_iter + 1 == length)


def _ends_window(trainer: Any, window: int) -> bool:
    return bool(Hook.every_n_iters(trainer, window) or (Hook.is_last_epoch(trainer) and _ends_epoch(trainer)))


def _saves_now(hook: Any, trainer: Any) -> bool:
    if isinstance(hook, EvaluationHook):  # the best checkpoint is saved after it
        return bool(hook.eval_strategy == "by_step" and hook._should_evaluate(trainer))
    by_step = isinstance(hook, CheckpointHook) and hook.save_strategy == "by_step"
    return bool(by_step and Hook.every_n_iters(trainer, hook.interval))
