"""The weight average as a part of a stepper: which tensors have one, when it starts, and its state."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from surestep.common.dtypes import HALF, wide
from surestep.common.quantized import quantized
from surestep.common.torch_private import own_buffers, unsaved_buffers
from surestep.errors import log
from surestep.optim.adapters import Adapter, GradientTables, adapter_by_parameter
from surestep.optim.averaging import Average, Averaging, Stored
from surestep.optim.overlap import is_plain, overlapping
from surestep.optim.precision import full_values
from surestep.parallel.shards import as_shard_of, cut_like, local, placed_like
from surestep.training.ema import EMA, decay_at
from surestep.training.parameter_index import ParameterIndex
from surestep.training.progress import Progress
from surestep.training.running_stats import RunningStats
from surestep.training.watchers import Update

Place = tuple[nn.Module, str]  # of a buffer, which a forward pass may replace

_FLOATS = frozenset({*HALF, torch.float32, torch.float64})


def saved_buffers(modules: Sequence[nn.Module]) -> Iterator[tuple[Place, Tensor]]:
    """The buffers that are part of the state dict."""
    for module in modules:
        for name, buffer in own_buffers(module).items():
            if buffer is not None and name not in unsaved_buffers(module):
                yield (module, name), buffer


def is_writable(tensor: Tensor) -> bool:
    """Whether each element has memory of its own."""
    if not is_plain(tensor := local(tensor)) or tensor.is_quantized or tensor.is_nested:
        return False
    return 0 not in tensor.stride() or tensor.is_contiguous()


def _on_other_ranks(adapters: Sequence[Adapter]) -> set[Tensor]:
    """The parameters whose state, and so whose average, another rank keeps."""
    return {param for adapter in adapters for param in adapter.parameters()} - {
        *adapter_by_parameter(adapters)
    }


def _started_from(value: Tensor, tensor: Tensor) -> Average:
    """A copy of `value`, as the average of `tensor`."""
    return Average(local(value).detach().to(local(tensor).device, wide(tensor.dtype), copy=True))


class NoAverage:
    """What a stepper asks of its average, with the answers of one that has none."""

    exists = False
    since = 0  # the number of updates that were made before the run had an average

    def join(self, update: Update, stats: RunningStats) -> list[GradientTables]:
        """Called before an update is applied. Returns its gradients, with the averages for its pass."""
        return update.gradients

    def finish(self, decision: Tensor) -> None:
        """Called once the weights and the buffers are final."""

    def cancel(self) -> None:
        """Called in the place of `finish`, if the update has failed before any weight moved."""

    def values(self) -> dict[Tensor, Tensor]:
        """The live averages that this rank keeps, by parameter or buffer. Any other is its own average."""
        return {}

    def load(self, saved: Mapping[Tensor, Tensor] | None, since: int, adapters: Sequence[Adapter]) -> None:
        """Take a copy of what `values` gave. None starts the average anew."""
        if saved is not None:
            log.warning("the checkpoint's weight average is left out, since this stepper has no ema=")


class WeightAverage(NoAverage):
    """A tensor gets its average at the first applied update that finds it trainable, or a buffer."""

    exists = True

    def __init__(self, ema: EMA, model: nn.Module, adapters: Sequence[Adapter], progress: Progress) -> None:
        for adapter in adapters:
            if all(callable(adapter.attribute(name, None)) for name in ("train", "eval")):
                raise ValueError(
                    f"ema: {adapter.kind} is schedule-free, so it keeps an average of its own; leave ema "
                    "out, and call the optimizer's eval() before you evaluate"
                )
        self._ema, self._model, self._progress = ema, model, progress
        self._params: dict[Tensor, Average] = {}
        self._buffers: dict[Place, Average] = {}
        self._new: set[Average] = set()  # made for an update that a GPU may have skipped
        self._new_at = 0  # the count of updates before that one
        self._index: ParameterIndex | None = None  # for which `_survey` was made
        self._averaging: Averaging | None = None

    def join(self, update: Update, stats: RunningStats) -> list[GradientTables]:
        self._averaging = None
        if not (update.deferred or update.report.applied):
            return update.gradients
        # The last update is settled by now, so even on a GPU the host knows which one this is.
        updates = self._progress.updates
        rate = 1 - decay_at(self._ema, updates + 1 - max(self._ema.start, self.since))
        self._drop_unused()
        self._new_at = updates
        if update.parameters is not self._index:
            self._survey(update.parameters, [each.adapter for each in update.gradients])
        buffers = self._averaged_buffers()
        if buffers.keys() != self._buffers.keys():
            self._start_buffers(buffers, stats.before_window())
        tensors = [*self._params, *map(buffers.__getitem__, self._buffers)]
        averages = [*self._params.values(), *self._buffers.values()]
        self._averaging = Averaging(tensors, averages, rate, late=set(map(id, self._overlapping)))
        return [each._replace(averaging=self._averaging) for each in update.gradients]

    def finish(self, decision: Tensor) -> None:
        averaging, self._averaging = self._averaging, None
        if averaging is not None:
            averaging.finish(self._stored, decision)

    def cancel(self) -> None:
        self._averaging = None

    def _stored(self, tensor: Tensor) -> Stored | None:
        adapter = self._adapters.get(tensor) if tensor.dtype in HALF else None
        return adapter.stored(tensor) if adapter else None

    def _drop_unused(self) -> None:
        """Until an update is applied the average is the weights, and those may yet be loaded."""
        if self._new and self._progress.updates_later()() == self._new_at:
            self._params = {key: each for key, each in self._params.items() if each not in self._new}
            self._buffers = {key: each for key, each in self._buffers.items() if each not in self._new}
            self._index = None
        self._new = set()

    def _start(self, value: Tensor, tensor: Tensor) -> Average:
        self._new.add(average := _started_from(value, tensor))
        return average

    def _survey(self, index: ParameterIndex, adapters: Sequence[Adapter]) -> None:
        """Catch up with parameters that were added, removed or thawed."""
        known, elsewhere, full_value = self._params, _on_other_ranks(adapters), full_values(adapters)
        self._params = {
            param: known.get(param) or self._start(full_value(param), param)
            for param in index.everything
            if (param.requires_grad or param in known) and param not in elsewhere
        }
        self._overlapping = [index.everything[at] for at in overlapping(index.everything)]
        self._adapters = adapter_by_parameter(adapters)
        self._find_layers()
        self._index = index

    def _find_layers(self) -> None:
        self._modules = list(self._model.modules()) if self._ema.buffers == "average" else []
        self._quantized = quantized(self._model)

    def _averaged_buffers(self) -> dict[Place, Tensor]:
        return {
            place: buffer
            for place, buffer in saved_buffers(self._modules)
            if buffer.dtype in _FLOATS and buffer not in self._quantized and is_writable(buffer)
        }

    def _start_buffers(self, buffers: Mapping[Place, Tensor], before: Mapping[Tensor, Tensor]) -> None:
        """Like a parameter's, a buffer's average starts from its value before the window."""
        self._buffers = {
            place: self._buffers.get(place) or self._start(before.get(buffer, buffer), buffer)
            for place, buffer in buffers.items()
        }

    def values(self) -> dict[Tensor, Tensor]:
        if self._averaging is None:  # or a step hook is asking, and the update is not counted yet
            self._drop_unused()
        buffers = dict(saved_buffers(list(self._model.modules())))
        averages = self._params | {buffers[at]: each for at, each in self._buffers.items() if at in buffers}
        with torch.inference_mode(False):
            return {key: as_shard_of(key, each.fit(local(key)).detach()) for key, each in averages.items()}

    @torch.inference_mode(False)
    def load(self, saved: Mapping[Tensor, Tensor] | None, since: int, adapters: Sequence[Adapter]) -> None:
        def loaded(tensor: Tensor) -> Average:
            return _started_from(placed_like(tensor, cut_like(tensor, found[tensor])), tensor)

        found, elsewhere = saved or {}, _on_other_ranks(adapters)
        self._params, self._buffers = {}, {}  # first, to make room
        self.since, self._new, self._index = since, set(), None
        self._find_layers()
        self._params = {p: loaded(p) for p in self._model.parameters() if p in found and p not in elsewhere}
        self._buffers = {at: loaded(each) for at, each in self._averaged_buffers().items() if each in found}
