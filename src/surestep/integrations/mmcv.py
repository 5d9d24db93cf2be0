"""Optimizer hooks for mmcv 1.x's runners. Importing this registers them, in place of mmcv's own."""

# ruff: noqa: E402
from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from surestep.integrations._extras import require

require("mmcv", extra="mmcv")

from mmcv import runner as stock
from mmcv.utils import Registry

from surestep import DynamicLossScale, Stepper
from surestep.host_api import OPTIMIZER_TYPES, LossScale, Scaler, count, positive, swap_for_fused
from surestep.integrations._grad_scaler import ScalerView, load_scale, rule_for, scale_state
from surestep.integrations._iterations import DONE, GradClip, Iterations, clipping, window_length
from surestep.integrations.apex._driver import Driver, driver_of, stepper_arguments

__all__ = ["ApexOptimizerHook", "GradientCumulativeFp16OptimizerHook", "GradientCumulativeOptimizerHook"]

# mmcv looks a name such as "surestep.RMSprop" up in the registry of that scope.
_SCOPED = stock.OPTIMIZERS.children.get("surestep")
if _SCOPED is None:
    _SCOPED = Registry("optimizer", parent=stock.OPTIMIZERS, scope="surestep")
for _name, _kind in OPTIMIZER_TYPES.items():
    (_SCOPED if "." in _name else stock.OPTIMIZERS).register_module(force=True, module=_kind)


@stock.HOOKS.register_module(force=True)
class GradientCumulativeOptimizerHook(stock.GradientCumulativeOptimizerHook):
    """One guarded update for every `cumulative_iters` iterations, which count by their `num_samples`.

    Args:
        cumulative_iters: Micro-batches in a window.
        grad_clip: The arguments of `clip_grad_norm_`. With them, `grad_norm` is logged.
        detect_anomalous_params: Log the parameters that the loss does not depend on.

    Attributes:
        divisible_iters, remainder_iters: The iterations of the run's full windows, and of its short last one.
        initialized: Whether those are known, which is from the first iteration on.
    """

    divisible_iters = remainder_iters = 0
    initialized = False

    def __init__(
        self, cumulative_iters: int = 1, grad_clip: GradClip = None, detect_anomalous_params: bool = False
    ) -> None:
        clipping(grad_clip)
        self.cumulative_iters = count("cumulative_iters", cumulative_iters)
        self.grad_clip, self.detect_anomalous_params = grad_clip, detect_anomalous_params

    @property
    def stepper(self) -> Stepper:
        """The stepper of the run, from `before_run` on."""
        return self._iterations.stepper

    def _stepper(self, runner: Any) -> Stepper:
        runner.optimizer = swap_for_fused(runner.optimizer)
        return Stepper(runner.model, runner.optimizer)

    def before_run(self, runner: Any) -> None:
        if self.cumulative_iters > 1 and self.has_batch_norm(runner.model):
            runner.logger.warning(
                f"{type(self).__name__}: BatchNorm layers see one micro-batch at a time, so a window of "
                f"{self.cumulative_iters} is not the same as one big batch."
            )
        self._iterations = Iterations(self._stepper(runner), runner.optimizer)

    def before_epoch(self, runner: Any) -> None:
        """A checkpoint that was saved in an iteration resumes at that iteration, which would run twice.

        This is not in `before_run`, since other hooks resume there.
        """
        if self._iterations.checkpoint.extra.get(DONE) == runner.iter + 1:
            runner._iter += 1

    def before_train_iter(self, runner: Any) -> None:
        self.remainder_iters = (runner.max_iters or 0) % self.cumulative_iters
        self.divisible_iters, self.initialized = (runner.max_iters or 0) - self.remainder_iters, True
        length = window_length(runner.iter, self.cumulative_iters, runner.max_iters)
        self._iterations.before_forward(runner.iter, length, self._ends_window(runner))

    def after_train_iter(self, runner: Any) -> None:
        loss, samples = runner.outputs["loss"], runner.outputs.get("num_samples", 1)
        if self.detect_anomalous_params:
            self.detect_anomalous_parameters(loss, runner)
        last = self._ends_window(runner)
        report = self._iterations.after_forward(runner.iter, loss, samples, self.grad_clip, last)
        if report and self.grad_clip is not None and report.applied:
            runner.log_buffer.update({"grad_norm": report.grad_norm}, report.weight)
        if any(self._saves_now(hook, runner) for hook in runner.hooks):
            self._iterations.checkpoint.share()

    def after_train_epoch(self, runner: Any) -> None:
        self._iterations.checkpoint.share()

    def _ends_window(self, runner: Any) -> bool:
        # After a resume inside an epoch, or with another batch size, the count may never reach `max_iters`.
        by_epoch = isinstance(runner, stock.EpochBasedRunner)
        final = self.is_last_epoch(runner) and self.end_of_epoch(runner) if by_epoch else False
        return bool(final or self.is_last_iter(runner) or self.every_n_iters(runner, self.cumulative_iters))

    def _saves_now(self, hook: Any, runner: Any) -> bool:
        if isinstance(hook, stock.CheckpointHook):
            return not hook.by_epoch and bool(self.every_n_iters(runner, hook.interval))
        keeps_best = isinstance(hook, stock.EvalHook) and hook.save_best
        return bool(keeps_best and not hook.by_epoch and hook._should_evaluate(runner))


@stock.HOOKS.register_module(force=True)
class GradientCumulativeFp16OptimizerHook(
    GradientCumulativeOptimizerHook,
    stock.GradientCumulativeFp16OptimizerHook,
):
    """The same under a loss scale, with `fp16_enabled` set for mmcv's `auto_fp16` and `force_fp32`.

    Args:
        loss_scale: A number, "dynamic", or the arguments of torch's `GradScaler`.
        coalesce, bucket_size_mb, distributed: Idle, as in mmcv's own: DDP reduces the gradients.
    """

    _before_run: Scaler | None = None  # what `loss_scaler` stands for until there is a stepper

    def __init__(
        self,
        cumulative_iters: int = 1,
        grad_clip: GradClip = None,
        coalesce: bool = True,
        bucket_size_mb: int = -1,
        loss_scale: float | str | Mapping[str, Any] = 512.0,
        distributed: bool = True,
        detect_anomalous_params: bool = False,
    ) -> None:
        super().__init__(cumulative_iters, grad_clip, detect_anomalous_params)
        self.coalesce, self.bucket_size_mb, self.distributed = coalesce, bucket_size_mb, distributed
        self._loss_scale = _loss_scale(loss_scale)

    @property
    def loss_scaler(self) -> ScalerView:
        """The loss scale, to read, save and load as a `GradScaler`'s. Before the run one may be assigned."""
        return ScalerView(self._scaler)

    @loss_scaler.setter
    def loss_scaler(self, scaler: Any) -> None:
        if hasattr(self, "_iterations"):
            raise RuntimeError("loss_scaler: the run has begun with another; call its load_state_dict()")
        state = scaler.state_dict()  # empty if it is off
        rule = {key: state[key] for key in state.keys() - {"scale", "_growth_tracker"}}
        self._loss_scale = rule_for({"init_scale": state["scale"], **rule}) if state else None
        self._before_run = None
        self.loss_scaler.load_state_dict(state)

    def _scaler(self) -> Scaler:
        if hasattr(self, "_iterations"):
            return self._iterations.scaler
        self._before_run = self._before_run or Scaler(self._loss_scale, fp16=True)
        return self._before_run

    def _stepper(self, runner: Any) -> Stepper:
        stock.wrap_fp16_model(runner.model)
        runner.optimizer = swap_for_fused(runner.optimizer)
        return Stepper(runner.model, runner.optimizer, loss_scale=self._loss_scale)

    def before_run(self, runner: Any) -> None:
        super().before_run(runner)
        if not self._iterations.checkpoint.loaded:  # a stock hook keeps its scale in `meta`
            saved = (runner.meta or {}).get("fp16", {}).get("loss_scaler")
            early = scale_state(self._before_run) if self._before_run else None
            load_scale(self._iterations.scaler, _upgraded(saved) or early)

    def after_train_iter(self, runner: Any) -> None:
        super().after_train_iter(runner)
        if runner.meta is None:
            runner.meta = {}
        if "fp16" not in runner.meta or not self._iterations.micro_batches:
            runner.meta.setdefault("fp16", {})["loss_scaler"] = scale_state(self._iterations.scaler)


@stock.HOOKS.register_module(force=True)
class ApexOptimizerHook(GradientCumulativeOptimizerHook):
    """One guarded update for every `update_interval` iterations.

    Args:
        coalesce, bucket_size_mb: Idle: DDP reduces the gradients.
        use_fp16: The script has called `amp.initialize`, whose loss scale this goes on from.
    """

    def __init__(
        self,
        update_interval: int = 1,
        grad_clip: GradClip = None,
        coalesce: bool = True,
        bucket_size_mb: int = -1,
        use_fp16: bool = False,
    ) -> None:
        super().__init__(count("update_interval", update_interval), grad_clip)
        self.coalesce, self.bucket_size_mb, self.use_fp16 = coalesce, bucket_size_mb, use_fp16

    @property
    def update_interval(self) -> int:
        return self.cumulative_iters

    @update_interval.setter
    def update_interval(self, value: int) -> None:
        self.cumulative_iters = count("update_interval", value)

    def _stepper(self, runner: Any) -> Stepper:
        if not self.use_fp16:
            return super()._stepper(runner)
        arguments, optimizer = stepper_arguments(runner.optimizer), runner.optimizer
        if (driver := driver_of(optimizer)) is None:
            return super()._stepper(runner)
        step = vars(optimizer).pop("step")  # amp's, which would pass for a patch of the user's
        runner.optimizer, optimizer.step = swap_for_fused(optimizer), step
        if runner.optimizer is not optimizer:
            Driver(runner.optimizer).configure(runner.model, driver.options, driver.scalers)
        return Stepper(runner.model, runner.optimizer, **arguments)


def _loss_scale(given: float | str | Mapping[str, Any]) -> LossScale:
    if given == "dynamic":
        return DynamicLossScale()
    if isinstance(given, Mapping):
        return rule_for(given)
    return positive("loss_scale", given, 'or else "dynamic", or a dict of GradScaler\'s arguments')


def _upgraded(saved: Mapping[str, Any] | None) -> Mapping[str, Any] | None:
    """The state of the `LossScaler` that mmcv used before torch 1.6, as that of a `GradScaler`."""
    if not saved or "cur_scale" not in saved:
        return saved
    clean = saved["cur_iter"] - saved["last_overflow_iter"] - 1
    return {"scale": saved["cur_scale"], "_growth_tracker": clean % saved["scale_window"]}
