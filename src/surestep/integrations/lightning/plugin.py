"""A precision plugin on a stepper. The Trainer says when a window ends; the rest is ours."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.plugins.precision import DoublePrecision, HalfPrecision, Precision
from lightning.pytorch.strategies import (
    DDPStrategy,
    DeepSpeedStrategy,
    ModelParallelStrategy,
    SingleDeviceStrategy,
)
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import GradClipAlgorithmType
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor, nn
from torch.optim import Optimizer

from surestep import EMA, Report, SpikeGuard, Stepper, cast
from surestep.host_api import (
    HALF,
    EmbeddedStepper,
    LossScale,
    ShardedTrainerCheckpoint,
    TrainerCheckpoint,
    adapter_for,
    check_options,
    count,
    gathered_dtypes,
    log,
    precision_named,
    swap_for_fused,
    unwrapped_for_cast,
)
from surestep.integrations._grad_scaler import load_scale
from surestep.integrations.lightning.requeue import Requeue
from surestep.integrations.lightning.schedulers import StepSchedulers
from surestep.integrations.lightning.sharding import ShardedSaves, precision_for_shards, warn_if_left_behind

_DOUBLE = "64-true"  # Lightning's own plugin casts for it, and the stepper leaves the module alone
_OURS: dict[Any, str | None] = {
    "32-true": "fp32",
    "16-mixed": "fp16-mixed",
    "16-true": "fp16-true",
    _DOUBLE: None,
}
# `trainer.precision` has to be a name that Lightning knows. It sizes the model summary, for one.
_THEIRS: dict[Any, Any] = {ours: theirs for theirs, ours in _OURS.items()} | {
    None: "32-true",
    "bf16-weights": "bf16-true",
    "fp16-weights": "16-true",
}


class SurestepPrecision(Precision):
    """In place of the Trainer's `precision=`. The arguments are a `Stepper`'s; Lightning's names work too.

    Attributes:
        report: Of the window that the last batch ended, or None if it ended none.
    """

    _embedded: EmbeddedStepper | None = None  # of the last `fit`
    _saves: ShardedSaves | None = None  # of that too, if its module is sharded
    _ema: float | EMA | None = None  # which the pickles of 0.1.0 lack
    _spikes: bool | SpikeGuard | None = None

    def __init__(
        self,
        precision: str | None = None,
        *,
        keep_fp32: Sequence[str] = (),
        loss_scale: LossScale = "auto",
        max_skips: int = 50,
        ema: float | EMA | None = None,
        spikes: bool | SpikeGuard | None = None,
    ) -> None:
        self._name = _OURS.get(precision, precision) if isinstance(precision, str) else precision
        self._dtypes = precision_named(self._name)
        check_options(loss_scale=loss_scale, ema=ema, spikes=spikes)
        self._ema, self._spikes = ema, spikes
        self._keep_fp32 = [keep_fp32] if isinstance(keep_fp32, str) else list(keep_fp32)
        self._loss_scale, self._max_skips = loss_scale, count("max_skips", max_skips)
        self.precision = "64-true" if precision == _DOUBLE else _THEIRS.get(self._name, self._name)
        self.report: Report | None = None
        self._inputs = Precision()  # the stock plugin whose way with a batch we follow
        self._weights: dict[int, float | Tensor] = {}  # by the number of its batch; one at most
        self._requeue = Requeue()
        self._starting = False  # a run has begun, and has not trained yet

    @property
    def stepper(self) -> Stepper:
        """Of the last `fit`. It exists from `on_fit_start` on."""
        return self._built().stepper

    def weigh(self, weight: float | Tensor) -> None:
        """Say how many samples or tokens the mean loss of this training batch covers. The default is 1."""
        self._weights = {self._batch_number(): weight}

    def convert_module(self, module: LightningModule) -> LightningModule:
        """Narrows nothing: there is no optimizer yet to keep the masters."""
        self._trainer = module.trainer
        _refuse_strategy(self._trainer)
        self._requeue.intercept(self._trainer)
        if self._trainer.state.fn == TrainerFn.FITTING:
            _refuse_module(module)
            self._release()
        self._stock().convert_module(module)
        return module

    def tensor_init_context(self) -> Any:
        return self._stock().tensor_init_context()

    def module_init_context(self) -> Any:
        return self._stock().module_init_context()

    def connect(
        self, model: nn.Module, optimizers: list[Optimizer], lr_schedulers: list[Any]
    ) -> tuple[nn.Module, list[Optimizer], list[Any]]:
        if self._trainer.state.fn == TrainerFn.FITTING:
            self._release()
            model = self._build(optimizers[0])
            optimizers = self.stepper.optimizers
        self._starting = True
        narrow = self._dtypes.trainable in {
            *(param.dtype for param in model.parameters()),
            *gathered_dtypes(model),
        }
        if narrow and self._dtypes.trainable in HALF and not self._dtypes.autocast:
            self._inputs = HalfPrecision(self.precision)
        else:
            self._inputs = self._stock()
        return model, optimizers, lr_schedulers

    def convert_input(self, data: Any) -> Any:
        return self._inputs.convert_input(data)

    def forward_context(self) -> Any:
        if self._dtypes.autocast is None:
            return self._stock().forward_context()
        return torch.autocast(self._trainer.strategy.root_device.type, self._dtypes.autocast)

    @contextmanager
    def train_step_context(self) -> Iterator[None]:
        stepper, loop = self.stepper, self._trainer.fit_loop
        stepper.accumulate = self._trainer.accumulate_grad_batches
        if self._starting:
            self._built().undo_zero_grad()  # Lightning begins a run with one, after loading a window
        first = loop.epoch_loop.batch_idx % stepper.accumulate == 0
        if (left := self._built().micro_batches) and first:
            log.warning("%d micro-batches are dropped: the Trainer left their window without a step", left)
            stepper.discard()  # as its zero_grad() is about to
        elif self.report is not None and (loop._skip_backward or not first):
            stepper.optimizers[0].zero_grad()  # Lightning will not, and would use the last gradients again
        self.report, self._starting = None, False
        self._requeue.attend()
        with stepper.forward(last=not loop._should_accumulate()), self._stock().forward_context():
            yield

    def val_step_context(self) -> Any:
        self._requeue.attend()
        return super().val_step_context()

    def backward(self, tensor: Tensor, model: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        if optimizer is not self.stepper.optimizers[0]:
            raise RuntimeError(
                "the Trainer's optimizer was replaced during fit, so the stepper would update the old one; "
                "call trainer.strategy.setup_precision_plugin() after replacing it"
            )
        divisor = self._trainer.accumulate_grad_batches  # Lightning has divided by it, in a short window too
        weight = self._weights.pop(self._batch_number(), 1.0)
        self._built().refuse_stray_gradients("add that loss to the one that training_step returns")
        self._built().backward(tensor if divisor == 1 else tensor * divisor, weight, **kwargs)

    def optimizer_step(
        self, optimizer: Any, model: LightningModule, closure: Callable[[], Any], **kwargs: Any
    ) -> Any:
        if kwargs:
            raise ValueError(
                f"{min(kwargs)}=: a guarded update passes no arguments to the optimizer's step; leave it out"
            )
        loss = closure()
        if not self._built().micro_batches:  # every step returned None
            self._built().refuse_stray_gradients("return that loss from training_step")
            self.stepper.discard()  # which keeps what their forward passes wrote
            self._after_closure(model, optimizer)
            adapter_for(self.stepper.optimizers[0]).mark_stepped()
        self.report = self._built().flush()
        return loss

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """A stock plugin's checkpoint has no masters, and keeps its loss scale apart from the optimizer."""
        if self._trainer.state.fn != TrainerFn.FITTING:
            return
        if self._saves is not None:
            self._saves.load(checkpoint)
            return
        if not checkpoint.get("optimizer_states"):
            return
        warn_if_left_behind(checkpoint)
        saved = checkpoint["optimizer_states"][0]
        if not TrainerCheckpoint.is_in(saved):  # so the masters are those of the weights just loaded
            checkpoint["optimizer_states"] = [self._built().checkpoint.with_masters(saved)]
            load_scale(self._built().scaler, checkpoint.get("MixedPrecision"))

    def teardown(self) -> None:
        if self._embedded is not None:
            self._embedded.settle()

    def _built(self) -> EmbeddedStepper:
        if self._embedded is None:
            raise RuntimeError("SurestepPrecision has no stepper yet; trainer.fit() builds it")
        return self._embedded

    def _stock(self) -> Precision:
        """The stock plugin that does what the stepper does not: nothing, but for float64."""
        return DoublePrecision() if self.precision == _DOUBLE else Precision()

    def _batch_number(self) -> int:
        """It holds from before a batch is moved to the device until after `on_train_batch_end`."""
        return int(self._trainer.fit_loop.epoch_loop.batch_progress.total.completed)

    def _build(self, optimizer: Optimizer) -> nn.Module:
        """Cast the module and build its stepper. Returns the model that the strategy is to run."""
        trainer, module = self._trainer, self._trainer.lightning_module
        if not optimizer.param_groups:
            raise ValueError("configure_optimizers: it gave no optimizer, so use a stock precision plugin")
        if adapter_for(optimizer).partitions is not None:
            raise ValueError(
                "SurestepPrecision cannot checkpoint a ZeroRedundancyOptimizer; use the optimizer inside it"
            )
        if (ours := swap_for_fused(optimizer)) is not optimizer:
            # Or LearningRateMonitor would count the scheduler's optimizer as another.
            vars(ours)["optimizer"] = optimizer
        sharded = isinstance(trainer.strategy, ModelParallelStrategy)
        precision = precision_for_shards(module, self._name, self._keep_fp32) if sharded else self._name
        with unwrapped_for_cast(module, self._rewrap):
            optimizer = cast(module, ours, precision, self._keep_fp32)
        model: nn.Module = trainer.strategy.model

        self._clips_itself = is_overridden("configure_gradient_clipping", module)
        limit = None if self._clips_itself else max(trainer.gradient_clip_val or 0, 0) or None
        by_value = trainer.gradient_clip_algorithm == GradClipAlgorithmType.VALUE
        schedulers = StepSchedulers(trainer)
        stepper = Stepper(
            model,
            optimizer,
            precision=precision,
            keep_fp32=self._keep_fp32,
            clip_norm=None if by_value else limit,
            clip_value=limit if by_value else None,
            scheduler=schedulers,
            loss_scale=self._loss_scale,
            max_skips=self._max_skips,
            ema=self._ema,
            spikes=self._spikes,
        )
        watchers = [module, *trainer.callbacks]
        if self._clips_itself or any(is_overridden("on_before_optimizer_step", each) for each in watchers):
            stepper.register_gradient_hook(self._run_hooks)  # only then: it costs a pass, and a GPU a wait
        self._embedded = EmbeddedStepper(stepper, optimizer, schedules=True, sharded=sharded)
        self._module = module
        if isinstance(state := self._embedded.checkpoint, ShardedTrainerCheckpoint):
            self._saves = ShardedSaves(trainer, state, self._keep_window)
        schedulers.intercept(self._embedded.advance_schedulers)
        # Where an optimizer has this, the Trainer calls it on every rank before it saves from rank 0.
        vars(optimizer)["consolidate_state_dict"] = self._before_save
        return model

    def _rewrap(self) -> None:
        """DDP came before the optimizer, and so before the cast. The strategy also knows its comm hooks."""
        if isinstance(strategy := self._trainer.strategy, DDPStrategy):
            strategy.model = self._trainer.lightning_module
            strategy.configure_ddp()

    def _release(self) -> None:
        """End the last fit's stepper. Its masters go back into the weights, for the next to start from."""
        if self._embedded is None:
            return
        stepper, module = self.stepper, self._trainer.lightning_module
        stepper.discard()
        del vars(stepper.optimizers[0])["consolidate_state_dict"]
        if self._saves is not None:
            self._saves.release()
        elif self._dtypes.trainable in HALF and module is self._module:
            cast(module, stepper.optimizers, "fp32")
        self._embedded = self._saves = None

    def _keep_window(self) -> None:
        if self._starting:
            self._built().undo_zero_grad()

    def _before_save(self) -> None:
        self._keep_window()
        if not self._requeue.saving:
            self._built().checkpoint.share()

    def _run_hooks(self, _: dict[str, Tensor]) -> None:
        with self._built().gradients_in_grad():
            self._after_closure(self._trainer.lightning_module, self.stepper.optimizers[0])

    def _clip_gradients(self, *args: Any, **kwargs: Any) -> None:
        if self._clips_itself:  # otherwise clipping is part of the fused update
            super()._clip_gradients(*args, **kwargs)


def _refuse_strategy(trainer: Trainer) -> None:
    strategy = trainer.strategy
    if isinstance(strategy, DeepSpeedStrategy) or not isinstance(
        strategy, SingleDeviceStrategy | DDPStrategy | ModelParallelStrategy
    ):
        raise ValueError(
            f"SurestepPrecision cannot run under {type(strategy).__name__}, which keeps gradients and "
            'checkpoints in a way of its own; use one device, strategy="ddp", or ModelParallelStrategy'
        )


def _refuse_module(module: LightningModule) -> None:
    if not module.automatic_optimization:
        raise ValueError(
            "automatic_optimization=False: SurestepPrecision cannot tell which optimizer a backward pass is "
            "for; use a stock plugin with surestep's optimizers, or a surestep.Stepper in a loop of your own"
        )
    if is_overridden("backward", module):
        raise ValueError(
            f"{type(module).__name__}.backward: SurestepPrecision runs the backward pass itself, to scale "
            "and weigh it, and would never call this; remove the override"
        )
