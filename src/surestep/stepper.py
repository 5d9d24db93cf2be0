"""`Stepper`, the public face of the core in `training/core.py`."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal

from torch import Tensor
from torch.distributed import ProcessGroup
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from surestep.checkpoint.state import gather, restore
from surestep.checkpoint.trainer import join_trainer
from surestep.errors import count, log
from surestep.loop import Loop
from surestep.loss_scale import LossScale
from surestep.optim.adapters import adapt_all
from surestep.optim.precision import Model, as_module
from surestep.report import Report
from surestep.training.core import Core
from surestep.training.ema import EMA, ema_of
from surestep.training.engines import refuse_pipeline
from surestep.training.hooks import GradientHook
from surestep.training.intake import intake_for
from surestep.training.micro_batch import Batch, LossFunction
from surestep.training.spikes import SpikeGuard, guard_of
from surestep.training.trainers import take_over
from surestep.training.weight_access import read_weights, use_average
from surestep.update.stages import clipping


class Stepper:
    """Everything between the loss and the new weights.

    Args:
        model: A module, plain, compiled or spread over ranks, or a container of the modules that are trained.
        optimizer: One or several, ours or foreign. They share one norm and one decision.
        precision: How the model is cast, in place, and whether `forward` autocasts. None changes nothing.
        keep_fp32: Globs on the names of parameters that must not be narrowed.
        accumulate: Micro-batches in a window.
        reduction: "mean" divides a window's gradient by the sum of its weights; "sum" does not.
        clip_norm: The largest norm of the true gradient, over all optimizers.
        norm_type: The order of that norm.
        clip_value: The largest magnitude of an element. It is applied before `clip_norm`.
        scheduler: One or several, advanced once for each applied update.
        loss_scale: "auto" (dynamic with fp16, else none), None, a number, or a `DynamicLossScale`.
        max_skips: So many non-finite updates in a row raise `DivergenceError`.
        foreign_masters: False lets a foreign optimizer work on the half parameters themselves.
        ema: Keeps an average of the weights: its decay, or an `EMA`.
        spikes: Skips an update whose gradient norm is far above the last ones: True, or a `SpikeGuard`.
        sums: Adds each half gradient to a sum in this dtype as soon as backward has made it, and frees it.
        release: Updates each parameter during backward, and keeps no gradient. "exact" runs it twice.
        replicas: The process group over which an unwrapped model's gradients are averaged. False says that
            the ranks of the job train apart.
    """

    def __init__(
        self,
        model: Model,
        optimizer: Optimizer | Sequence[Optimizer],
        *,
        precision: str | None = None,
        keep_fp32: Sequence[str] = (),
        accumulate: int = 1,
        reduction: Literal["mean", "sum"] = "mean",
        clip_norm: float | None = None,
        norm_type: float = 2.0,
        clip_value: float | None = None,
        scheduler: Any = None,
        loss_scale: LossScale = "auto",
        max_skips: int = 50,
        foreign_masters: bool = True,
        ema: float | EMA | None = None,
        spikes: bool | SpikeGuard | None = None,
        sums: Literal["fp32", "bf16"] | None = None,
        release: Literal["exact", "fast"] | None = None,
        replicas: ProcessGroup | Literal[False] | None = None,
    ) -> None:
        if reduction not in ("mean", "sum"):
            raise ValueError(f"reduction={reduction!r}: must be 'mean' or 'sum'")
        module, adapters = as_module(model), adapt_all(optimizer, foreign_masters)
        self._core = Core(
            module,
            adapters,
            precision=precision,
            keep_fp32=keep_fp32,
            accumulate=_window_length(accumulate),
            mean=reduction == "mean",
            clip=clipping(clip_norm, norm_type, clip_value),
            scheduler=scheduler,
            loss_scale=take_over(module, adapters, loss_scale),
            max_skips=max_skips,
            ema=ema_of(ema),
            spikes=guard_of(spikes),
            intake=intake_for(sums, release),
            replicas=replicas,
        )
        join_trainer(self._core)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("clip_norm", "clip_value") and "_core" not in vars(self):
            return  # a subclass notes its arguments before it calls `__init__`
        if name in _FIXED and "_core" in vars(self):
            log.warning("assigning stepper.%s changes nothing; pass %s= to a new Stepper", name, name)
            if hasattr(type(self), name):  # a property, which goes on telling the value in use
                return
        super().__setattr__(name, value)

    @property
    def accumulate(self) -> int:
        """Micro-batches in a window. It may be assigned at any time."""
        return self._core.accumulate

    @accumulate.setter
    def accumulate(self, value: int) -> None:
        self._core.accumulate = _window_length(value)

    @property
    def clip_norm(self) -> float | None:
        """The largest norm of the true gradient. It may be assigned between updates."""
        return _limit(self._core.clip.norm)

    @clip_norm.setter
    def clip_norm(self, value: float | None) -> None:
        self._core.clip = clipping(value, self._core.clip.norm_type, self.clip_value)

    @property
    def clip_value(self) -> float | None:
        """The largest magnitude of an element of the true gradient. It may be assigned between updates."""
        return _limit(self._core.clip.value)

    @clip_value.setter
    def clip_value(self, value: float | None) -> None:
        self._core.clip = clipping(self.clip_norm, self._core.clip.norm_type, value)

    @property
    def backward_scale(self) -> Tensor:
        """The gradient that the running backward pass started from, as a 0-dim tensor.

        An autograd function that injects a gradient of its own multiplies it by this.
        """
        if (seed := self._core.window.seed) is None:
            raise RuntimeError(
                "backward_scale: this stepper is running no backward pass; read it inside the backward of "
                "the autograd function, since it changes with every micro-batch"
            )
        return seed.view(())

    @property
    def updates(self) -> int:
        """Applied updates so far."""
        self._core.progress.settle()
        return self._core.progress.updates

    @property
    def loss_scale(self) -> float:
        """The scale that the next backward pass will use."""
        return float(self._core.scaler.scale)

    @property
    def optimizers(self) -> list[Optimizer]:
        """The optimizers, a foreign one over half parameters inside its `MasterWeights`."""
        return [adapter.outer for adapter in self._core.adapters]

    @property
    def schedulers(self) -> list[Any]:
        self._core.progress.settle()
        return list(self._core.progress.schedule.schedulers)

    def forward(self, last: bool = False) -> AbstractContextManager[None]:
        """The context for a forward pass. Under `no_grad` it serves evaluation, and leaves the window alone.

        DDP syncs only on a window's last micro-batch. `last` says that this is it, since `flush()` follows.
        """
        return self._core.forward(last)

    def log(self, /, **values: float | Tensor) -> None:
        """Give numbers or 0-dim tensors for the micro-batch whose backward pass comes next.

        `report.metrics` has their means over the window and the ranks. In an evaluation under `no_grad`, and
        during a backward pass, this does nothing.
        """
        self._core.log(values)

    def backward(self, loss: Tensor, weight: float | Tensor = 1.0, **options: Any) -> None:
        """Add a micro-batch to the window. `loss` is its mean, over `weight` samples or tokens.

        Weight 0 drops it, even if its loss is NaN. `options` go to `torch.autograd.backward`.
        """
        if (intake := self._core.intake).releases and not self._core.stepping:
            raise RuntimeError(
                f"backward: under release={intake.mode!r} the backward pass is the update; call step or run"
            )
        self._core.backward(loss, weight, options)

    def step(self, loss: Tensor, weight: float | Tensor = 1.0, **options: Any) -> Report | None:
        """`backward`, and then `flush` if the window is full."""
        try:
            self._core.stepping = True
            self.backward(loss, weight, **options)
            return self.flush() if self._core.window_is_full else None
        except (KeyboardInterrupt, SystemExit):
            self._core.drop_window()  # wherever it came, or a full window might be left open
            raise
        finally:
            self._core.stepping = False

    def flush(self) -> Report | None:
        """End the window now, with an update that is applied or skipped. None if it is empty."""
        if self._core.window.micro_batches:
            return self._core.update()
        refuse_pipeline([param for param in self._core.index.optimized if param.grad is not None])
        return None

    def discard(self) -> None:
        """Drop the open window: its gradients, and what it wrote to the model's buffers."""
        self._core.discard()

    def run(
        self,
        batches: Iterable[Batch],
        loss_fn: LossFunction[Batch],
        *,
        quarantine: Callable[[Batch], object] | None = None,
    ) -> Iterator[Report]:
        """The whole loop, as an iterator of reports. `loss_fn(batch)` returns a loss or `(loss, weight)`.

        A window that overflows is run again at a lower scale, so `loss_fn` may see a batch more than once.
        With `quarantine`, so is one that would be skipped: the function gets each micro-batch that is to
        blame, and the update is made from the others.
        """
        return Loop(self._core, loss_fn, quarantine).run(batches)

    def grad(self, outputs: Tensor | Sequence[Tensor], inputs: Any, **options: Any) -> tuple[Any, ...]:
        """`torch.autograd.grad` under the loss scale, returned unscaled (and in fp32 for fp16 inputs).

        An overflow in it skips the window for the reason "gradient", so that the scale backs off.
        """
        return self._core.grad(outputs, inputs, options)

    def register_gradient_hook(self, fn: GradientHook) -> RemovableHandle:
        """Call `fn({name: true gradient})` before each update with finite gradients. It may edit them."""
        return self._core.hooks.register(fn)

    def use_ema(self) -> AbstractContextManager[None]:
        """A block in which the model holds the average, for evaluation. Afterwards all is as before."""
        return use_average(self._core)

    def fp32_weights(self, *, ema: bool = False, frozen: bool = True) -> dict[str, Any]:
        """A copy of the model's state dict at full precision, from the masters or from the average.

        `frozen=False` leaves out the parameters that were never trained.
        """
        return read_weights(self._core, ema, frozen).copies()

    def state_dict(self) -> dict[str, Any]:
        """All but the model that is needed to go on exactly, by name. As in torch, the tensors are live."""
        return gather(self._core)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take a copy of a state, before or after the model's. A `CheckpointError` changes nothing."""
        restore(self._core, state)


# The constructor's arguments that cannot be assigned later.
_FIXED = inspect.signature(Stepper).parameters.keys() - {"accumulate", "clip_norm", "clip_value"}


def _limit(bound: float) -> float | None:
    return None if bound == math.inf else bound


def _window_length(accumulate: object) -> int:
    return count("accumulate", accumulate, "a window needs at least one micro-batch")


def core_of(stepper: object) -> Core:
    """The core behind a `stepper` argument."""
    if not isinstance(stepper, Stepper):
        raise ValueError(f"stepper: got a {type(stepper).__name__}; give a surestep.Stepper")
    return stepper._core
