"""The Transformers `Trainer`, with a stepper in place of its backward pass, clip and step.

The loop stays the Trainer's: it cuts the windows, weights the losses, autocasts, syncs DDP, and steps the
scheduler unless the optimizer says that the update was skipped.
"""

# ruff: noqa: E402
from __future__ import annotations

from surestep.integrations._extras import require

require("transformers", extra="transformers")
require("accelerate", extra="transformers")

import math
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from copy import copy
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate import Accelerator
from accelerate.optimizer import AcceleratedOptimizer
from torch import Tensor, nn
from torch.optim import Optimizer
from transformers.utils import is_sagemaker_mp_enabled

from surestep import EMA, Adam, AdamW, Report, SpikeGuard, Stepper
from surestep.host_api import (
    NAMESAKES,
    EmbeddedStepper,
    LossScale,
    ShardedTrainerCheckpoint,
    adapter_for,
    check_options,
    count,
    rule_of,
)
from surestep.integrations._accelerate_fsdp import load_beside, save_beside, widen_for_sharding

__all__ = ["Trainer"]

_ENGINES = {"DEEPSPEED": "DeepSpeed", "MEGATRON_LM": "Megatron-LM", "XLA": "XLA"}
_NO_LABEL = -100
_INSTEAD = "call self.accelerator.backward(loss) in place of loss.backward()"


class _GuardedOptimizer(AcceleratedOptimizer):
    """What the loop calls `step` on. It outlives a call of `train`, and so does its stepper."""

    _is_accelerate_prepared = True
    embedded: EmbeddedStepper | None = None
    model: nn.Module | None = None
    announce: Callable[[], None] | None = None  # calls the callbacks that want the gradients before this step

    def __init__(self, optimizer: Optimizer, device_placement: bool) -> None:
        super().__init__(adapter_for(optimizer).with_masters({}).optimizer, device_placement)
        self.grad_norm = torch.tensor(math.nan, dtype=torch.float64, device="cpu")

    def attach(self, model: nn.Module, sharded: bool, **options: Any) -> EmbeddedStepper:
        if self.embedded is None or model is not self.model:
            earlier = self.embedded and self.optimizer.state_dict()
            # A sum, since the loop has already divided each loss by what its window holds.
            stepper = Stepper(model, self.optimizer, reduction="sum", **options)
            self.embedded, self.model = EmbeddedStepper(stepper, self.optimizer, sharded=sharded), model
            if earlier:
                self.optimizer.load_state_dict(earlier)
        self.embedded.checkpoint.extra.setdefault("skipped", 0)
        self.embedded.stepper.discard()  # the loop resumes at the start of a window
        return self.embedded

    def step(self, closure: None = None) -> None:
        if (embedded := self.embedded) is None:
            raise RuntimeError(
                "there is no window to end: surestep's Trainer steps only its own optimizer, once, after "
                "self.accelerator.backward(loss); call that in place of loss.backward()"
            )
        announce, self.announce = self.announce, None
        embedded.follow_zero_grad(last=True)
        embedded.refuse_stray_gradients(_INSTEAD)
        report, norm = _flush_with(embedded, announce) if announce else (embedded.flush(), None)
        if report is None:  # `training_step` gave the window up, and the stock step would move nothing
            embedded.stepper.discard()
        self._is_overflow = report is not None and not report.applied
        embedded.checkpoint.extra["skipped"] += self._is_overflow
        self.grad_norm.fill_(norm if norm is not None else report.grad_norm if report else 0)


def _flush_with(
    embedded: EmbeddedStepper, announce: Callable[[], None]
) -> tuple[Report | None, float | None]:
    """An update inside which `announce` finds clipped gradients. Also returns their norm before the clip."""
    stepper, norm = embedded.stepper, None

    def hook(_: object) -> None:
        nonlocal norm
        params = adapter_for(stepper.optimizers[0]).parameters()
        limit, stepper.clip_norm = stepper.clip_norm, None
        with embedded.gradients_in_grad(), torch.enable_grad():
            total: Any = nn.utils.clip_grad_norm_(params, limit or math.inf)
            norm = (total.full_tensor() if hasattr(total, "full_tensor") else total).item()
            announce()

    with stepper.register_gradient_hook(hook):
        report = embedded.flush()
    if norm is None:  # nothing was applied, so no hook ran
        announce()
    return report, norm


class Trainer(transformers.Trainer):
    """`transformers.Trainer` with guarded, fused updates, and masters for half parameters.

    Args:
        loss_scale: "auto" (dynamic with `fp16=True` or fp16 weights), None, a number or a `DynamicLossScale`.
        max_skips: So many non-finite updates in a row raise `DivergenceError`.
        ema: Keeps an average of the weights: its decay, or an `EMA`.
        spikes: Skips an update whose gradient norm is far above the last ones: True, or a `SpikeGuard`.

    The other arguments are the stock Trainer's. To use it with another subclass, name it first:
    `class Mine(Trainer, transformers.Seq2SeqTrainer)`.

    Attributes:
        stepper: The `Stepper`, from `on_train_begin` on.
    """

    stepper: Stepper
    control: Any
    optimizer: Any
    optimizer_cls_and_kwargs: Any

    def __init__(
        self,
        *args: Any,
        loss_scale: LossScale = "auto",
        max_skips: int = 50,
        ema: float | EMA | None = None,
        spikes: bool | SpikeGuard | None = None,
        **kwargs: Any,
    ) -> None:
        check_options(loss_scale=loss_scale, ema=ema, spikes=spikes)
        self._ema, self._spikes = ema, spikes
        self._loss_scale, self._max_skips = loss_scale, count("max_skips", max_skips)
        self._unlabelled: list[Any] = []  # the window's micro-batches in which every label is masked
        self._may_be_empty = False
        super().__init__(*args, **kwargs)
        self.callback_handler.on_pre_optimizer_step = self._before_step
        if getattr(self.model, "is_distributed_loading_by_transformers", False):
            raise _refusal("distributed_config", "a model that is sharded at load time reduces for itself")

    def create_accelerator_and_postprocess(self) -> None:
        _refuse_arguments(self.args)
        super().create_accelerator_and_postprocess()
        if engine := _ENGINES.get(self.accelerator.distributed_type.name):  # chosen by the launcher
            raise _refusal(engine, "it makes the update itself")
        _refuse_sharding(self.accelerator)
        # On this one accelerator, so that a subclass's own `training_step` comes here too.
        self.accelerator.backward = self._backward
        self.accelerator.prepare_optimizer = self._prepare_optimizer
        if self.accelerator.is_fsdp2:  # the stepper sums shards, where FSDP2 would sum whole gradients
            self.accelerator.no_sync = lambda model: nullcontext()

    @staticmethod
    def get_optimizer_cls_and_kwargs(args: Any, model: Any = None) -> tuple[Any, Any]:
        """The stock choice for `args.optim`, with our AdamW and SGD in place of torch's."""
        kind, options = transformers.Trainer.get_optimizer_cls_and_kwargs(args, model)
        return NAMESAKES.get(kind, kind), options

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        """Our Adam and AdamW, in `optimizer_cls_and_kwargs`, take what is not given from the arguments."""
        given = self.optimizer_cls_and_kwargs
        if given is not None and given[0] in (Adam, AdamW):
            betas = self.args.adam_beta1, self.args.adam_beta2
            options = {"lr": self.args.learning_rate, "betas": betas, "eps": self.args.adam_epsilon}
            self.optimizer_cls_and_kwargs = given[0], options | given[1]
        try:
            return super().create_optimizer(*args, **kwargs)
        finally:
            self.optimizer_cls_and_kwargs = given  # a search changes the arguments between its trials

    def train(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().train(*args, **kwargs)
        finally:
            if hasattr(self, "stepper"):
                self.stepper.discard()  # a callback may stop the run inside a window

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        batches, items = super().get_batch_samples(*args, **kwargs)
        self._unlabelled = list(filter(_is_unlabelled, batches))  # between windows the device is idle anyway
        return batches, items

    def training_step(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        self._may_be_empty = any(inputs is batch for batch in self._unlabelled)
        self._embedded.follow_zero_grad()
        with self.stepper.forward(last=True):  # the loop has turned DDP's sync off, or left it on
            return super().training_step(model, inputs, *args, **kwargs)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "grad_norm" in logs and isinstance(self.optimizer, _GuardedOptimizer) and self.optimizer.embedded:
            logs = logs | {"skipped_updates": self.optimizer.embedded.checkpoint.extra["skipped"]}
            if self.optimizer.embedded.scaler.rule:
                logs["loss_scale"] = self.stepper.loss_scale
        super().log(logs, *args, **kwargs)

    def _prepare_optimizer(self, optimizer: Optimizer, device_placement: bool | None = None) -> Any:
        if not isinstance(optimizer, _GuardedOptimizer):
            bare = optimizer.optimizer if isinstance(optimizer, AcceleratedOptimizer) else optimizer
            place = self.accelerator.device_placement if device_placement is None else device_placement
            optimizer = _GuardedOptimizer(bare, place)
        return Accelerator.prepare_optimizer(self.accelerator, optimizer)

    def _wrap_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        """Called before the model is sharded, be that for training or for an evaluation."""
        if self.accelerator.is_fsdp2:
            widen_for_sharding(model, self.accelerator.state.fsdp_plugin)
        return super()._wrap_model(model, *args, **kwargs)

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        """When this returns, the model is wrapped and any checkpoint is loaded."""
        self._resumed: str | None = None
        model, loader = super()._prepare_for_training(*args, **kwargs)
        loss_scale = self._loss_scale
        if loss_scale == "auto" and self.accelerator.scaler is not None:
            loss_scale = rule_of(self.accelerator.scaler)  # which stays idle
        self._embedded = self._guarded().attach(
            model,
            self.accelerator.is_fsdp2,
            loss_scale=loss_scale,
            max_skips=self._max_skips,
            ema=self._ema,
            spikes=self._spikes,
        )
        if self._resumed and isinstance(checkpoint := self._embedded.checkpoint, ShardedTrainerCheckpoint):
            load_beside(checkpoint, Path(self._resumed))
        self.stepper = self._embedded.stepper
        self.stepper.accumulate = self.args.gradient_accumulation_steps
        self._embedded.set_usual_accumulate(self.stepper.accumulate)
        return model, loader

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        outer = self.optimizer
        if self.accelerator.is_fsdp2:
            # torch steps the optimizer to make its state. Accelerate before 1.16 would not unwrap ours.
            self.optimizer = self._guarded().optimizer
            ShardedTrainerCheckpoint.save_like_stock(self.optimizer)
        try:
            super()._load_optimizer_and_scheduler(checkpoint)
        finally:
            self.optimizer = outer
        self._resumed = checkpoint

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        embedded = getattr(self.optimizer, "embedded", None)
        if embedded and isinstance(checkpoint := embedded.checkpoint, ShardedTrainerCheckpoint):
            plugin = self.accelerator.state.fsdp_plugin  # ours first, since a torn state is refused
            save_beside(checkpoint, Path(output_dir), plugin, self.args.should_save)
        super()._save_optimizer_and_scheduler(output_dir)

    def _backward(self, loss: Tensor, **options: Any) -> None:
        """The stepper wants a micro-batch's mean, and its share of the window over all the ranks."""
        length = self.current_gradient_accumulation_steps
        self.stepper.accumulate, mean, embedded = length, loss * length, self._embedded
        embedded.follow_zero_grad()
        embedded.refuse_stray_gradients(_INSTEAD)
        if empty := self._may_be_empty and bool(loss.isnan()):  # a mean over no labels, which is no fault
            mean.detach().zero_()  # its value only: another term of the loss may still have a gradient
        with embedded.nan_as_zero() if empty else nullcontext():
            embedded.backward(mean, 1 / (length * embedded.ranks), **options)
        embedded.allow_zero_grad()

    def _before_step(self, args: Any, state: Any, control: Any) -> Any:
        """The user's `on_pre_optimizer_step` waits for the update, which alone has the true gradients.

        The library's own read none, so they run at once and cost no pass.
        """
        now, later = copy(self.callback_handler), copy(self.callback_handler)
        now.callbacks, later.callbacks = [], []
        for each in self.callback_handler.callbacks:
            stock = getattr(each.on_pre_optimizer_step, "__module__", "").startswith("transformers.")
            (now if stock else later).callbacks.append(each)

        def announce() -> None:
            self.control = later.call_event("on_pre_optimizer_step", args, state, self.control)

        self._guarded().announce = announce if later.callbacks else None
        return now.call_event("on_pre_optimizer_step", args, state, control)

    def _clip_grad_norm(self, model: nn.Module) -> None:
        """The update clips."""

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> Tensor:
        """The loop asks before the update and reads afterwards, so it gets a tensor that the update fills."""
        limit = self.args.max_grad_norm  # read each time, as the loop does: a callback may change it
        self._embedded.set_clip(limit if limit > 0 else None)
        return self._guarded().grad_norm

    def _guarded(self) -> _GuardedOptimizer:
        if not isinstance(self.optimizer, _GuardedOptimizer):
            raise RuntimeError("trainer.optimizer was replaced during training; replace it before train()")
        return self.optimizer


def _is_unlabelled(batch: Any) -> bool:
    labels = batch.get("labels") if isinstance(batch, Mapping) else None
    return isinstance(labels, Tensor) and bool((labels == _NO_LABEL).all())


def _refuse_arguments(args: transformers.TrainingArguments) -> None:
    optim = getattr(args.optim, "value", args.optim)
    if args.deepspeed or args.deepspeed_plugin is not None:
        raise _refusal("DeepSpeed", "it makes the update itself")
    if args.fsdp and isinstance(args.fsdp_config, Mapping) and args.fsdp_config.get("xla"):
        raise _refusal("XLA", "it makes the update itself")
    _refuse_parallelism(args.parallelism_config)
    if is_sagemaker_mp_enabled():
        raise _refusal("SageMaker model parallelism", "it makes the update itself")
    if optim.endswith(("lomo", "layerwise")):
        raise _refusal(f"optim={optim!r}", "it updates during the backward pass, before any check")


def _refuse_sharding(accelerator: Accelerator) -> None:
    """What the launcher may have chosen, as well as the arguments."""
    _refuse_parallelism(accelerator.parallelism_config)
    if accelerator.distributed_type.name == "FSDP" and not accelerator.is_fsdp2:
        raise ValueError(
            "FSDP1: it flattens the parameters, so surestep's Trainer cannot guard it; set the version in "
            "fsdp_config, or the launcher's fsdp_version, to 2"
        )


def _refuse_parallelism(config: Any) -> None:
    if config is not None and getattr(config, "non_data_parallel_size", None) != 1:
        raise _refusal("parallelism_config", "its ranks do not each have their own data")


def _refusal(what: str, why: str) -> ValueError:
    return ValueError(f"{what}: {why}, so surestep's Trainer cannot guard it; use transformers.Trainer")
