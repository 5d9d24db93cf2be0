"""The stepper, which takes losses and makes updates. It only coordinates."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Literal

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from surestep.checkpoint.state import Parts, gather, restore
from surestep.common.torch_private import eager
from surestep.common.transfer import refuse_capture
from surestep.errors import count
from surestep.insight.tracing.sandbox import refuse_in_diagnosis
from surestep.kernels.records import Decision
from surestep.loop import Loop, LossFunction
from surestep.loss_scale import LossScale, Scaler
from surestep.optim.base import optimizer_list
from surestep.optim.precision import Model, as_module, cast, fp32_weights, precision_named, with_masters
from surestep.replay.uneven_batches import Batch
from surestep.report import Report
from surestep.training.engines import engine_for
from surestep.training.hooks import GradientHook, GradientHooks
from surestep.training.micro_batch import check_loss, checked_weight
from surestep.training.parameter_index import ParameterIndex
from surestep.training.penalty import scaled_grad
from surestep.training.pending_masters import PendingMasters
from surestep.training.progress import Progress
from surestep.training.running_stats import RunningStats
from surestep.training.schedule import Schedule
from surestep.training.watchers import Update, Watchers
from surestep.training.window import Totals
from surestep.update import stages


class Stepper:
    """Everything between the loss and the new weights.

    Args:
        model: A module, plain, compiled, DDP or FSDP2, or a container of the modules that are trained.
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
    ) -> None:
        if reduction not in ("mean", "sum"):
            raise ValueError(f"reduction={reduction!r}: must be 'mean' or 'sum'")
        self._model, optimizers = as_module(model), optimizer_list(optimizer)
        self._engine = engine_for(self._model, optimizers)
        self.accumulate = accumulate
        self._mean = reduction == "mean"
        self._precision = precision_named(precision)
        self._clip = stages.clipping(clip_norm, norm_type, clip_value)
        self._progress = Progress(Schedule(scheduler, optimizers), max_skips)
        self._index = ParameterIndex(self._model, optimizers)
        self._engine.admit(self._index)
        fp16 = self._engine.uses_fp16 or self._precision.uses_fp16(self._index.everything)
        self._scaler = Scaler(loss_scale, fp16)
        # Last, so that a refused argument leaves the model as it was.
        self._optimizers = cast(self._model, optimizers, precision, keep_fp32)
        self._engine.align(self._index, self._optimizers)

        self._window, self._stats, self._hooks = self._engine.window(), RunningStats(), GradientHooks()
        self._refinement, self._watchers = PendingMasters(), Watchers()
        self._updating = False
        self._survey()
        weakref.finalize(self, self._window.warn_if_open)

    @property
    def accumulate(self) -> int:
        """Micro-batches in a window. It may be assigned at any time."""
        return self._accumulate

    @accumulate.setter
    def accumulate(self, value: int) -> None:
        self._accumulate = count("accumulate", value, "a window needs at least one micro-batch")

    @property
    def updates(self) -> int:
        """Applied updates so far."""
        self._progress.settle()
        return self._progress.updates

    @property
    def loss_scale(self) -> float:
        """The scale that the next backward pass will use."""
        return float(self._scaler.scale)

    @property
    def optimizers(self) -> list[Optimizer]:
        """The optimizers, a foreign one over half parameters inside its `MasterWeights`."""
        return list(self._optimizers)

    @property
    def schedulers(self) -> list[Any]:
        self._progress.settle()
        return list(self._progress.schedule.schedulers)

    @contextmanager
    def forward(self, last: bool = False) -> Iterator[None]:
        """The context for a forward pass. Under `no_grad` it serves evaluation, and leaves the window alone.

        DDP syncs only on a window's last micro-batch. `last` says that this is it, since `flush()` follows.
        """
        self._before_forward()
        with ExitStack() as stack:
            if torch.is_grad_enabled():
                stack.callback(self._after_forward)
                for context in self._engine.forward(
                    last or self._window.micro_batches + 1 >= self.accumulate
                ):
                    stack.enter_context(context)
            for kind in self._index.device_types if self._precision.autocast else ():
                stack.enter_context(torch.autocast(kind, self._precision.autocast))
            yield

    @eager
    def backward(self, loss: Tensor, weight: float | Tensor = 1.0, **options: Any) -> None:
        """Add a micro-batch to the window. `loss` is its mean, over `weight` samples or tokens.

        Weight 0 drops it, even if its loss is NaN. `options` go to `torch.autograd.backward`.
        """
        self._refuse_reentry()
        check_loss(loss)
        if unknown := options.keys() - {"inputs", "retain_graph", "create_graph"}:
            raise ValueError(f"{min(unknown)}=: not an option of backward; it takes inputs and retain_graph")
        window = self._window
        if not window.micro_batches:
            self._resurvey()
        weight = checked_weight(weight, self._index)
        with self._working():
            self._stats.before_backward()
            if window.micro_batches:
                window.verify(self._index)
            else:
                window.open(self._index, self.accumulate)
            try:
                window.add(loss, weight, self._scaler.scale, options)
            finally:
                self._stats.after_pass()  # activation checkpointing runs the layers again

    def step(self, loss: Tensor, weight: float | Tensor = 1.0, **options: Any) -> Report | None:
        """`backward`, and then `flush` if the window is full."""
        self.backward(loss, weight, **options)
        return self.flush() if self._window.micro_batches >= self.accumulate else None

    def flush(self) -> Report | None:
        """End the window now, with an update that is applied or skipped. None if it is empty."""
        return self._update() if self._window.micro_batches else None

    def discard(self) -> None:
        """Drop the open window: its gradients, and what it did to norm layers' running statistics."""
        self._refuse_reentry()
        self._window.clear()
        self._stats.close()

    def run(self, batches: Iterable[Batch], loss_fn: LossFunction[Batch]) -> Iterator[Report]:
        """The whole loop, as an iterator of reports. `loss_fn(batch)` returns a loss or `(loss, weight)`.

        A window that overflows is run again at a lower scale, so `loss_fn` may see a batch more than once.
        """
        return Loop(self, loss_fn).run(batches)

    @eager
    def grad(self, outputs: Tensor | Sequence[Tensor], inputs: Any, **options: Any) -> tuple[Any, ...]:
        """`torch.autograd.grad` under the loss scale, returned unscaled (and in fp32 for fp16 inputs).

        An overflow in it skips the window for the reason "gradient", so that the scale backs off.
        """
        with self._without_autocast():
            gradients, overflow = scaled_grad(outputs, inputs, self._scaler.scale, options)
        earlier = self._window.overflow
        self._window.overflow = overflow if earlier is None else overflow | earlier
        return gradients

    def register_gradient_hook(self, fn: GradientHook) -> RemovableHandle:
        """Call `fn({name: true gradient})` before each update with finite gradients. It may edit them."""
        return self._hooks.register(fn)

    def fp32_weights(self) -> dict[str, Any]:
        """A copy of the model's state dict at full precision, from the masters."""
        self._engine.rest()
        self._refinement.apply()
        return fp32_weights(self._model, self._optimizers, self._engine.ranks)

    def state_dict(self) -> dict[str, Any]:
        """All but the model that is needed to go on exactly, by name. As in torch, the tensors are live."""
        parts = self._parts()
        if self._window.micro_batches:
            with self._working():
                self._window.verify(self._index)
                self._window.remember()
        return gather(parts)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take a copy of a state, before or after the model's. A `CheckpointError` changes nothing."""
        restore(self._parts(), state)

    def _parts(self) -> Parts:
        self._refuse_reentry()
        self._progress.settle()
        self._engine.rest()
        self._resurvey()
        self._refinement.apply()
        stateful = self._progress, self._scaler, self._window, self._stats, self._refinement
        return Parts(self._model, self._index, self._optimizers, *stateful, self._engine)

    @eager
    def _update(self, replays: int = 0, replay: Callable[[Report], bool] | None = None) -> Report | None:
        """End the window. A skip that the caller wants to `replay` counts for nothing, and has no report."""
        with self._working():
            self._progress.check()
            self._engine.rest()
            self._refinement.finish()
            self._resurvey()
            self._window.verify(self._index)
            scale, names = self._scaler.scale, self._index.names
            totals = self._window.close(scale, self._mean)
            sources, measurement, decision = self._judge(totals)
            report = self._progress.report(totals, measurement, decision, scale, names, replays)
            deferred = measurement.decider.defers
            if stands := not (replay and replay(report)):
                update = Update(report, self._index, sources, measurement, decision, scale, totals.weight)
                self._watchers.tell(update)
                stages.apply(sources, decision, deferred)
            self._scaler.follow(decision[0])
            self._stats.close(decision)
            self._window.decided(decision)
        self._window.clear()
        if stands:
            self._progress.record(report, deferred)
        return report if stands else None

    def _judge(self, totals: Totals) -> tuple[list[stages.Source], stages.Measurement, Tensor]:
        def judge(factor: float | Tensor) -> tuple[list[stages.Source], stages.Measurement, Tensor]:
            sources = stages.gather(self._optimizers, self._window.sums.held)
            measurement = stages.measure(sources, factor, self._clip)
            return sources, measurement, stages.decide(measurement, totals.veto)

        sources, measurement, decision = judge(totals.factor)
        if self._hooks and not Decision.read(decision).reason:
            self._hooks.run(self._index, self._window.sums, float(totals.factor))
            return judge(1.0)
        return sources, measurement, decision

    @eager
    def _before_forward(self) -> None:
        self._refinement.finish()
        if not self._window.micro_batches:
            self._resurvey()
        if torch.is_grad_enabled():
            self._stats.before_forward()

    @eager
    def _after_forward(self) -> None:
        self._stats.after_pass()

    def _resurvey(self) -> None:
        if self._engine.at_rest() and not self._index.holds(self._optimizers):
            self._survey()

    @torch.inference_mode(False)  # an evaluation may come first, and what is made here is written later
    def _survey(self) -> None:
        """Catch up with a model that has moved, or gained or lost parameters."""
        index = ParameterIndex(self._model, self._optimizers, self._index)
        if (
            self._scaler.automatic
            and not self._scaler.rule
            and any(p.dtype == torch.float16 for p in index.everything)
        ):
            raise RuntimeError(
                "the model became fp16 after its stepper chose not to scale the loss; cast it first"
            )
        self._engine.admit(index)
        self._index = index
        self._optimizers = [with_masters(optimizer, {}) for optimizer in self._optimizers]
        self._scaler.move(index.home)
        self._stats.watch(self._model)

    def _refuse_reentry(self) -> None:
        refuse_in_diagnosis()
        if self._updating:
            raise RuntimeError(
                "the stepper was called from inside one of its own hooks; call it from the loop"
            )

    @contextmanager
    def _working(self) -> Iterator[None]:
        """For the time of a backward pass or an update. If that fails, the window is dropped."""
        self._refuse_reentry()
        refuse_capture()
        self._updating = True
        try:
            with self._without_autocast():
                yield
        except BaseException:
            self._updating = False
            self.discard()
            self._engine.recover()
            raise
        finally:
            self._updating = False

    def _without_autocast(self) -> ExitStack:
        """An enclosing region would change the dtypes of a backward pass, or of Muon's products."""
        stack = ExitStack()
        for kind in self._index.device_types:
            if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, enabled=False))
        return stack
