"""A precision plugin on a stepper. The Trainer says when a window ends; the rest is ours."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.plugins.precision import HalfPrecision, Precision
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, SingleDeviceStrategy
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import GradClipAlgorithmType
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor, nn
from torch.optim import Optimizer

from surestep.common.dtypes import HALF
from surestep.errors import count, log
from surestep.integrations._fused import fused
from surestep.integrations._grad_scaler import load_scale
from surestep.integrations._inside import in_grad, put_back, settle
from surestep.integrations._state import KEY, Carrier
from surestep.integrations.lightning.requeue import Requeue
from surestep.integrations.lightning.schedulers import StepSchedulers
from surestep.loss_scale import LossScale, Scaler
from surestep.optim.adapters import adapt
from surestep.optim.base import MASTER, optimizer_list
from surestep.optim.precision import cast, precision_named
from surestep.report import Report
from surestep.stepper import Stepper

_OURS: dict[Any, str] = {"32-true": "fp32", "16-mixed": "fp16-mixed", "16-true": "fp16-true"}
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

    def __init__(
        self,
        precision: str | None = None,
        *,
        keep_fp32: Sequence[str] = (),
        loss_scale: LossScale = "auto",
        max_skips: int = 50,
    ) -> None:
        self._name = _OURS.get(precision, precision) if isinstance(precision, str) else precision
        self._dtypes = precision_named(self._name)
        Scaler(loss_scale, fp16=False)  # raises now, and not when training starts
        self._keep_fp32 = [keep_fp32] if isinstance(keep_fp32, str) else list(keep_fp32)
        self._loss_scale, self._max_skips = loss_scale, count("max_skips", max_skips)
        self.precision = _THEIRS.get(self._name, self._name)
        self.report: Report | None = None
        self._carrier: Carrier | None = None
        self._inputs = Precision()  # the stock plugin whose way with a batch we follow
        self._weights: dict[int, float | Tensor] = {}  # by the number of its batch; one at most
        self._requeue = Requeue()
        self._starting = False  # a run has begun, and has not trained yet

    @property
    def stepper(self) -> Stepper:
        """Of the last `fit`. It exists from `on_fit_start` on."""
        if self._carrier is None:
            raise RuntimeError("SurestepPrecision has no stepper yet; trainer.fit() builds it")
        return self._carrier.stepper

    def weigh(self, weight: float | Tensor) -> None:
        """Say how many samples or tokens the mean loss of this training batch covers. The default is 1."""
        self._weights = {self._batch_number(): weight}

    def convert_module(self, module: LightningModule) -> LightningModule:
        """Casts nothing: there is no optimizer yet to keep the masters."""
        self._trainer = module.trainer
        _refuse_strategy(self._trainer)
        self._requeue.intercept(self._trainer)
        if self._trainer.state.fn == TrainerFn.FITTING:
            _refuse_module(module)
            self._release()
        return module

    def connect(
        self, model: nn.Module, optimizers: list[Optimizer], lr_schedulers: list[Any]
    ) -> tuple[nn.Module, list[Optimizer], list[Any]]:
        if self._trainer.state.fn == TrainerFn.FITTING:
            self._release()
            model = self._build(model, optimizers[0])
            optimizers = self.stepper.optimizers
        self._starting = True
        narrow = any(param.dtype == self._dtypes.trainable for param in model.parameters())
        if narrow and self._dtypes.trainable in HALF and not self._dtypes.autocast:
            self._inputs = HalfPrecision(self.precision)
        else:
            self._inputs = Precision()
        return model, optimizers, lr_schedulers

    def convert_input(self, data: Any) -> Any:
        return self._inputs.convert_input(data)

    def forward_context(self) -> AbstractContextManager[Any]:
        if self._dtypes.autocast is None:
            return nullcontext()
        return torch.autocast(self._trainer.strategy.root_device.type, self._dtypes.autocast)

    @contextmanager
    def train_step_context(self) -> Iterator[None]:
        stepper, loop = self.stepper, self._trainer.fit_loop
        stepper.accumulate = self._trainer.accumulate_grad_batches
        assert self._carrier is not None
        if self._starting:
            put_back(stepper)
        if (left := self._carrier.micro_batches) and loop.epoch_loop.batch_idx % stepper.accumulate == 0:
            log.warning("%d micro-batches are dropped: the Trainer left their window without a step", left)
            stepper.discard()  # as its zero_grad() is about to
        self.report, self._starting = None, False
        self._requeue.attend()
        self._schedulers.take_over()
        with stepper.forward(last=not loop._should_accumulate()):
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
        self.stepper.backward(tensor if divisor == 1 else tensor * divisor, weight, **kwargs)

    def optimizer_step(
        self, optimizer: Any, model: LightningModule, closure: Callable[[], Any], **kwargs: Any
    ) -> Any:
        if kwargs:
            raise ValueError(
                f"{min(kwargs)}=: a guarded update passes no arguments to the optimizer's step; leave it out"
            )
        loss = closure()
        self.report = self.stepper.flush()
        return loss

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Ours ride in the optimizer's state. A stock plugin's has no masters, and its scale elsewhere."""
        if self._trainer.state.fn != TrainerFn.FITTING or not checkpoint.get("optimizer_states"):
            return
        saved = checkpoint["optimizer_states"][0]
        if KEY in saved["param_groups"][0]:
            return
        here = self.stepper.optimizers[0].state_dict()["state"]  # masters from the weights just loaded
        masters = {key: {MASTER: entry[MASTER]} for key, entry in here.items() if MASTER in entry}
        state = saved["state"] | {key: entry | saved["state"].get(key, {}) for key, entry in masters.items()}
        checkpoint["optimizer_states"] = [saved | {"state": state}]
        load_scale(self.stepper, checkpoint.get("MixedPrecision"))

    def teardown(self) -> None:
        if self._carrier is not None:
            settle(self.stepper)

    def _batch_number(self) -> int:
        """It holds from before a batch is moved to the device until after `on_train_batch_end`."""
        return int(self._trainer.fit_loop.epoch_loop.batch_progress.total.completed)

    def _build(self, model: nn.Module, optimizer: Optimizer) -> nn.Module:
        """Cast the module and build its stepper. Returns the model that the strategy is to run."""
        trainer, module, strategy = self._trainer, self._trainer.lightning_module, self._trainer.strategy
        if not optimizer.param_groups:
            raise ValueError("configure_optimizers: it gave no optimizer, so use a stock precision plugin")
        if adapt(*optimizer_list([optimizer])).partitions is not None:
            raise ValueError(
                "SurestepPrecision cannot checkpoint a ZeroRedundancyOptimizer; use the optimizer inside it"
            )
        if (ours := fused(optimizer)) is not optimizer:
            # Or LearningRateMonitor would count the scheduler's optimizer as another.
            vars(ours)["optimizer"] = optimizer
        dtypes = [param.dtype for param in module.parameters()]
        optimizer = cast(module, ours, self._name, self._keep_fp32)
        if isinstance(strategy, DDPStrategy) and dtypes != [param.dtype for param in module.parameters()]:
            strategy.model = module  # DDP came before the optimizer, and has laid out buckets for fp32
            strategy.configure_ddp()
            model = strategy.model

        self._clips_itself = is_overridden("configure_gradient_clipping", module)
        limit = None if self._clips_itself else max(trainer.gradient_clip_val or 0, 0) or None
        by_value = trainer.gradient_clip_algorithm == GradClipAlgorithmType.VALUE
        self._schedulers = StepSchedulers(trainer)
        stepper = Stepper(
            model,
            optimizer,
            precision=self._name,
            keep_fp32=self._keep_fp32,
            clip_norm=None if by_value else limit,
            clip_value=limit if by_value else None,
            scheduler=self._schedulers,
            loss_scale=self._loss_scale,
            max_skips=self._max_skips,
        )
        watchers = [module, *trainer.callbacks]
        if self._clips_itself or any(is_overridden("on_before_optimizer_step", each) for each in watchers):
            stepper.register_gradient_hook(self._run_hooks)  # only then: it costs a pass, and a GPU a wait
        self._carrier, self._module = Carrier(stepper, optimizer), module
        # Where an optimizer has this, the Trainer calls it on every rank before it saves from rank 0.
        vars(optimizer)["consolidate_state_dict"] = self._before_save
        return model

    def _release(self) -> None:
        """End the last fit's stepper. Its masters go back into the weights, for the next to start from."""
        if self._carrier is None:
            return
        stepper, module = self.stepper, self._trainer.lightning_module
        stepper.discard()
        del vars(stepper.optimizers[0])["consolidate_state_dict"]
        if self._dtypes.trainable in HALF and module is self._module:
            cast(module, stepper.optimizers, "fp32")
        self._carrier = None

    def _before_save(self) -> None:
        assert self._carrier is not None
        if self._starting:
            put_back(self.stepper)
        if not self._requeue.saving:
            self._carrier.share()

    def _run_hooks(self, _: dict[str, Tensor]) -> None:
        with in_grad(self.stepper):
            self._after_closure(self._trainer.lightning_module, self.stepper.optimizers[0])

    def _clip_gradients(self, *args: Any, **kwargs: Any) -> None:
        if self._clips_itself:  # otherwise clipping is part of the fused update
            super()._clip_gradients(*args, **kwargs)


def _refuse_strategy(trainer: Trainer) -> None:
    strategy = trainer.strategy
    if isinstance(strategy, DeepSpeedStrategy) or not isinstance(
        strategy, SingleDeviceStrategy | DDPStrategy
    ):
        raise ValueError(
            f"SurestepPrecision cannot run under {type(strategy).__name__}, which keeps gradients and "
            'checkpoints in a way of its own; use one device, or strategy="ddp"'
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
