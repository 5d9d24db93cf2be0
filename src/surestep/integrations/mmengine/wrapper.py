"""An `OptimWrapper` on a stepper. The wrapper counts iterations as the stock one does; the rest is ours."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

from mmengine.dist import get_world_size
from mmengine.logging import print_log
from mmengine.model import MMSeparateDistributedDataParallel
from mmengine.optim import OptimWrapper
from torch import Tensor, nn
from torch.optim import Optimizer

from surestep import Report, Stepper
from surestep.host_api import EmbeddedStepper, adapter_for, count, log_once, precision_named, swap_for_fused
from surestep.integrations._grad_scaler import load_scale
from surestep.integrations._iterations import window_length
from surestep.integrations.mmengine import options
from surestep.integrations.mmengine.casting import cast_wrapped


class SurestepOptimWrapper(OptimWrapper):
    """In place of `OptimWrapper` and `AmpOptimWrapper`. The arguments after `clip_grad` are a `Stepper`'s.

    Attributes:
        report: Of the window that the last micro-batch ended, or None if it ended none.
    """

    _embedded: EmbeddedStepper | None = None  # until the wrapper has met its model
    _inner_count: int
    base_param_settings: dict[str, Any] | None

    def __init__(
        self,
        optimizer: Optimizer,
        accumulative_counts: int = 1,
        clip_grad: dict[str, Any] | None = None,
        precision: str | None = None,
        loss_scale: Any = "auto",
        *,
        keep_fp32: Sequence[str] = (),
        max_skips: int = 50,
        ema: Any = None,
        spikes: Any = None,
    ) -> None:
        if adapter_for(optimizer).partitions is not None:
            raise ValueError(
                "optimizer: the runner saves from one rank, which holds only part of a "
                "ZeroRedundancyOptimizer; use the optimizer inside it"
            )
        precision_named(precision)
        self._precision, self._keep_fp32 = precision, deepcopy(keep_fp32)
        self._options: dict[str, Any] = options.clipping(clip_grad) | {
            "accumulate": count("accumulative_counts", accumulative_counts),
            "loss_scale": options.loss_scale(loss_scale),
            "max_skips": count("max_skips", max_skips),
            "ema": options.ema(ema),
            "spikes": options.spikes(spikes),
        }
        super().__init__(swap_for_fused(optimizer), accumulative_counts)
        self.report: Report | None = None
        self._grad_scaler: dict[str, Any] = {}  # of an `AmpOptimWrapper`'s checkpoint, until it can be taken
        self._weight: float | Tensor = 1.0
        self._announced = False  # by `scale_loss`, as one of the micro-batches that are averaged
        self._skipped = False  # the last update, so that the schedulers wait

    @property
    def stepper(self) -> Stepper:
        """It exists once the wrapper has met the model, which the runner sees to before `before_train`."""
        return self._met().stepper

    def weigh(self, weight: float | Tensor) -> None:
        """Say how many samples or tokens the mean loss of the next micro-batch covers. The default is 1."""
        self._weight = weight

    def initialize_count_status(self, model: nn.Module, init_counts: int, max_counts: int) -> None:
        resumed = self._meet(model).micro_batches
        # The stock method warns of lost gradients for any count inside a window.
        super().initialize_count_status(model, 0 if resumed else init_counts, max_counts)
        self._inner_count = init_counts

    @contextmanager
    def optim_context(self, model: nn.Module) -> Iterator[None]:
        with self._meet(model).stepper.forward(last=self.should_sync()):
            yield

    def scale_loss(self, loss: Tensor) -> Tensor:
        """The loss as it is: a window is averaged when it ends, over what it then holds."""
        self._announced = True
        return loss

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        embedded = self._embedded or self._meet(self._stand_in())
        announced, weight = self._announced, self._weight
        self._announced, self._weight, self.report = False, 1.0, None
        if embedded.micro_batches and not announced:
            raise RuntimeError(
                "backward: the stock wrapper would add this loss to the last one, but a window is averaged; "
                "add several losses up first, and pass each micro-batch's through scale_loss()"
            )
        if embedded.stray_gradients():
            log_once(
                "gradients from a backward pass outside the optim wrapper are discarded, where the stock "
                "one adds them; add that loss to the one for update_params(), or call zero_grad() first"
            )
        length = window_length(self._inner_count, self._accumulative_counts, self._max_counts)
        embedded.stepper.accumulate = length if announced else 1  # what the stock wrapper divides by
        embedded.backward(loss, weight, **kwargs)
        self._inner_count += 1

    def step(self, **kwargs: Any) -> None:
        if kwargs:
            raise ValueError(
                f"{min(kwargs)}=: a guarded update passes no arguments to the optimizer's step; leave it out"
            )
        self.report = report = self._met().flush()
        if report is None:
            raise RuntimeError(
                "step: this optim wrapper has had no loss since its last update, and does not use gradients "
                "from elsewhere; call its update_params(loss), or its backward(loss) in place of the loss's"
            )
        # The runner reads every loss anyway, so reading the report adds no wait to an iteration.
        self._skipped = not report.applied
        if self._skipped:
            print_log(str(report), "current", logging.WARNING)
        elif self._options.get("clip_norm") is not None:
            self.message_hub.update_scalar("train/grad_norm", report.grad_norm)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop the open window, or else whatever another backward pass has left in `.grad`."""
        if not set_to_none:
            raise ValueError("set_to_none=False: the stepper owns .grad, and leaves None there; leave it out")
        if self._embedded is not None and self._embedded.micro_batches:
            self.stepper.discard()
        else:
            self.optimizer.zero_grad()

    def state_dict(self) -> dict[str, Any]:
        """The stock layout, with the masters, the loss scale and the open window in the first group."""
        if self._embedded is not None:
            self._embedded.checkpoint.extra = {"count": self._inner_count, "skipped": self._skipped}
        return dict(super().state_dict())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a copy of our state, an `OptimWrapper`'s or an `AmpOptimWrapper`'s."""
        state = dict(state_dict)
        base, scaler = state.pop("base_param_settings", None), state.pop("loss_scaler", {})
        if self._embedded is not None:
            self.zero_grad()
            self._embedded.checkpoint.extra = {}
        copies = adapter_for(self.optimizer).copies_on_load
        self.optimizer.load_state_dict(state if copies else deepcopy(state))
        self.base_param_settings = self.base_param_settings if base is None else deepcopy(base)
        self._grad_scaler = dict(scaler)
        if self._embedded is not None:
            self._catch_up(self._embedded)

    def _met(self) -> EmbeddedStepper:
        if self._embedded is None:
            raise RuntimeError(
                "the optim wrapper has not met its model yet; run the forward pass in optim_context(model)"
            )
        return self._embedded

    def _meet(self, model: nn.Module) -> EmbeddedStepper:
        """Build the stepper. Not earlier: the masters must start from the initialised or loaded weights."""
        if self._embedded is None:
            if isinstance(model, MMSeparateDistributedDataParallel):  # DDP in name only: its children are
                model = model.module
            optimizer = cast_wrapped(model, self.optimizer, self._precision, self._keep_fp32)
            stepper = Stepper(
                model, optimizer, precision=self._precision, keep_fp32=self._keep_fp32, **self._options
            )
            self._embedded = EmbeddedStepper(stepper, self.optimizer)
            self._embedded.set_usual_accumulate(self._accumulative_counts)
            self._catch_up(self._embedded)
        return self._embedded

    def _catch_up(self, embedded: EmbeddedStepper) -> None:
        """With what was loaded. Under an `OptimWrapperDict`, nobody else tells a wrapper its count."""
        self._inner_count = embedded.checkpoint.extra.get("count", self._inner_count)
        self._skipped = embedded.checkpoint.extra.get("skipped", False)
        load_scale(embedded.scaler, self._grad_scaler)
        self._grad_scaler = {}

    def _parameters(self) -> list[Tensor]:
        return adapter_for(self.optimizer).parameters()

    def _stand_in(self) -> nn.Module:
        """For a loop that never shows its model."""
        if self._precision is not None or get_world_size() > 1:
            raise RuntimeError(
                "with a precision or several ranks, the optim wrapper has to know its model; run the forward "
                "pass in optim_context(model)"
            )
        return nn.ParameterList(self._parameters())
