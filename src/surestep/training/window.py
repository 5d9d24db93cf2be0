"""The open window: the gradients of its micro-batches, summed with their weights.

What is held is `scale * sum(weight * gradient) / divisor`. The divisor is free, and is chosen so that every
backward pass starts from about `scale / accumulate`, whatever the size of the weights. That is what
keeps fp16 in range. The update's multiplier takes out the rest.

- fp32 gradients are summed by autograd, in `.grad`. The divisor is a power of two, which rounds nothing,
  and moves only when a weight is far from those before it.
- Half gradients are moved into fp32 sums before the next backward pass. The weight is applied on the way,
  in fp32, so there the divisor follows each weight exactly.
- A weight that only the device knows may be 0 beside a NaN loss. Every gradient then takes the way through
  the sums, whose kernel can leave it out.
- Under a trainer the divisor always follows each weight, and a pass starts from exactly `scale / accumulate`,
  as the stock trainer's does. A gradient that an autograd function injects then has its usual size.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from operator import is_
from typing import Any, NamedTuple

import torch
from torch import Tensor

from surestep.common.dtypes import HALF
from surestep.common.scalars import Number, filled_like
from surestep.common.torch_private import version
from surestep.errors import listing
from surestep.kernels.batched import widened
from surestep.optim.gradients import grad_of, set_gradient, unalias_gradients
from surestep.optim.static_buffers import own_gradients
from surestep.optim.sums import Sums
from surestep.parallel.shards import is_sharded, local
from surestep.training import tallies
from surestep.training.parameter_index import ParameterIndex
from surestep.training.updater import Updater

_REACH = 2.0**32  # how far a divisor may be from that of the sums: far inside fp32's range
_MAX_SPAN = 256  # or a huge `accumulate`, cut short by `flush`, would seed fp16 with 0


class Totals(NamedTuple):
    """A closed window. Times `factor`, the gradients that it holds are the true ones."""

    factor: Number
    veto: int | Tensor
    loss: Number
    weight: Number
    micro_batches: int
    weighty: Number  # how many, on all ranks, weigh more than 0
    extra: Tensor | None  # a vector that was given to `close`, summed over the ranks


def _power_of_two(at_least: float) -> float:
    mantissa, exponent = math.frexp(at_least)
    return math.ldexp(1, exponent - (mantissa == 0.5))


def span_of(accumulate: int) -> float:
    """A backward pass starts from about the loss scale over this."""
    return _power_of_two(min(accumulate, _MAX_SPAN))


def multiply(tensors: Sequence[Tensor | None], factor: float) -> None:
    if factor != 1 and (present := [local(tensor) for tensor in tensors if tensor is not None]):
        with torch.no_grad():
            torch._foreach_mul_(present, factor)


def _folded(saved: dict[str, Any]) -> dict[str, Tensor]:
    """All that a saved window holds of each parameter, as one fp32 sum under the divisor of the sums."""
    totals, share = {**saved["sums"]}, float(saved["divisor"]) / saved["sums_divisor"]
    for name, gradient in saved["gradients"].items():
        part = widened(gradient) * share if share else widened(torch.zeros_like(gradient))
        total = totals.get(name)
        totals[name] = part if total is None else part + total if total.is_sparse else total + part
    return totals


def _savable(gradient: Tensor) -> Tensor:
    """`torch.save` fails on a DTensor that starts inside its storage, as FSDP2's gradients do."""
    inside = is_sharded(gradient) and gradient.storage_offset()
    return gradient.detach().clone() if inside else gradient.detach()


def _equal(old: Tensor | None, new: Tensor | None) -> bool:
    if old is new or old is None or new is None:
        return old is new
    alike = (old.dtype, old.device) == (new.dtype, new.device) and not (old.is_sparse or new.is_sparse)
    return alike and torch.allclose(local(old), local(new), rtol=0, atol=0, equal_nan=True)


class Window:
    stock_seed = False  # every backward pass starts from exactly `scale / accumulate`
    uneven = False  # and does so on several ranks too, whose weights may change with every micro-batch

    def __init__(self) -> None:
        self.sums = Sums()
        self.params: list[Tensor] = []
        self.seed: Tensor | None = None  # the gradient that the running backward pass started from
        self.clear()

    def __getstate__(self) -> dict[str, Any]:
        """A copy of a parameter has another `id`, and no `.grad`."""
        held = self.sums.held
        pairs = [(param, held[id(param)]) for param in self.params if id(param) in held]
        return vars(self) | {"sums": pairs, "_kind_of_sums": type(self.sums)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, sums=state.get("_kind_of_sums", Sums)())
        for param, total in state["sums"]:
            self.sums.adopt(param, total)
        if self.micro_batches:
            self.put_back()
            self.remember()

    def clear(self) -> None:
        for param in self.params:
            param.grad = None
        self.sums.clear()
        self.updater = Updater()  # `release=` replaces it with the backward passes that have yet to run
        self.micro_batches = 0
        self.passes = 0  # backward passes: a micro-batch that is known to weigh 0 gets none
        self.span = 1.0  # `accumulate`, rounded up to a power of two unless `stock_seed`
        self.divisor: float | Tensor = 1.0  # of what is in `.grad`
        self.sums_divisor = 1.0
        self.masking = False
        self.overflow: Tensor | None = None  # in `Stepper.grad`, for the micro-batch to come
        self._seen: list[Tensor | None] = []
        self._versions: list[int] = []
        self._saved = False  # as it is now, so that stopping here loses nothing

    def open(self, index: ParameterIndex, accumulate: int) -> None:
        overflow = self.overflow
        self.params = index.everything
        self.clear()
        self.overflow, self.span = overflow, float(accumulate) if self.stock_seed else span_of(accumulate)
        self.halves = [param for param in self.params if param.dtype in HALF]  # a frozen one may be thawed
        self.trains_halves = any(param.requires_grad for param in self.halves)
        self._device = index.home if index.defers else None  # where losses go, if reading them would wait
        self._set_tallies(0.0, 0.0, 0.0, 0.0)

    def _set_tallies(self, loss: float, weight: float, overflows: float, weighty: float) -> None:
        self.loss: Number = loss
        self.weight: Number = weight
        self.overflows: Number = overflows
        self.weighty: Number = weighty  # micro-batches that weigh more than 0

    def add(self, loss: Tensor, weight: float | Tensor, scale: Number, options: dict[str, Any]) -> None:
        if isinstance(weight, Tensor) or weight > 0:
            seed = scale * self._make_room(weight, loss.dtype)
            self._propagate(loss, seed, weight, options)
        self._count()

    def note_overflow(self, overflow: Tensor) -> None:
        """`Stepper.grad` says whether it overflowed. That counts against the next micro-batch."""
        self.overflow = overflow if self.overflow is None else overflow | self.overflow

    def average(self) -> None:
        """Average what is held over the ranks. The update changes by rounding at most."""

    def close(self, scale: Number, mean: bool, extra: Tensor | None = None) -> Totals:
        if (self.passes > 1 and (self.halves or self.masking)) or (self.masking and self.sums.held):
            self._set_aside()
            if not isinstance(self.divisor, Tensor):
                unalias_gradients(self.params)
                multiply(list(map(grad_of, self.params)), self.divisor / self.sums_divisor)
            self.divisor = self.sums_divisor
        factor, veto, loss = tallies.closed(self.loss, self.weight, self.overflows, self.divisor, scale, mean)
        return Totals(factor, veto, loss, self.weight, self.micro_batches, self.weighty, extra)

    def close_alone(self, scale: Number) -> Totals:
        """`close`, for the mean over this rank's own micro-batches. It makes no collective."""
        return self.close(scale, mean=True)

    def decided(self, decision: Tensor) -> None:
        """Called with the decision to apply or skip."""

    def rewind(self) -> None:
        """Called when the closed window is going to be run again."""

    def agreement(self) -> dict[str, Any] | None:
        """What several ranks keep besides `state`."""
        return None

    def agree(self, saved: dict[str, Any] | None) -> None:
        """Go on from an `agreement`, after `load`."""

    def remember(self) -> None:
        """Take what is in `.grad` now as the window's own."""
        self._seen = list(map(grad_of, self.params))
        self._versions = [version(gradient) for gradient in self._seen if gradient is not None]

    def own_gradients(self) -> None:
        """Make what is in `.grad` outlast the next replay of a CUDA graph."""
        if own_gradients(self.params):
            self.remember()

    def put_back(self) -> None:
        """Undo a `zero_grad()` since the last micro-batch."""
        for param, gradient in zip(self.params, self._seen, strict=False):
            if param.grad is None:
                param.grad = gradient

    def expose(self) -> None:
        """Leave something for `zero_grad()` to take, even if all the gradients are in the sums."""
        if not self._versions and (held := [param for param in self.params if id(param) in self.sums.held]):
            smallest = min(held, key=Tensor.numel)
            smallest.grad = torch.zeros_like(self.sums.held[id(smallest)], dtype=smallest.dtype)
            self.remember()

    def was_zeroed(self) -> bool:
        """Whether a `zero_grad()` since the last micro-batch has taken all its gradients."""
        return all(param.grad is None for param in self.params) and bool(self._versions)

    def verify(self, index: ParameterIndex) -> None:
        """Raise if `.grad` has changed since the last micro-batch."""
        seen, versions = self._seen, self._versions
        self.remember()
        same = all(map(is_, seen, self._seen)) and versions == self._versions
        now, self._seen = self._seen, []  # a gradient that is set aside must be free to go
        if same:
            return
        before = iter(versions)
        changed = [
            index.name_of.get(param, "a replaced parameter")
            for param, old, new in zip(self.params, seen, now, strict=True)
            if (old is not None and next(before) != version(old)) or not _equal(old, new)
        ]
        if not changed:  # only moved, as DDP does to bucket views when it rebuilds its buckets
            return
        raise RuntimeError(
            f"the gradients of {listing(changed)} were changed in an open window, which is now discarded. "
            "The stepper owns .grad: drop zero_grad(), clip with clip_norm=, edit in a gradient hook, and "
            "give another network's backward its own inputs="
        )

    def warn_if_open(self) -> None:
        if self.micro_batches and not self._saved:
            unused = f"{self.micro_batches} micro-batches unused"
            message = f"a Stepper was dropped with {unused}: flush() was not called"
            warnings.warn(message, RuntimeWarning, stacklevel=1)

    def state(self, index: ParameterIndex) -> dict[str, Any] | None:
        if not self.micro_batches:
            return None
        self._saved = True
        params, held = dict(zip(index.names, index.optimized, strict=True)), self.sums.held
        return {
            "micro_batches": self.micro_batches,
            "passes": self.passes,
            "span": int(self.span),
            "masking": self.masking,
            "loss": float(self.loss),
            "weight": float(self.weight),
            "overflows": int(self.overflows),
            "weighty": int(self.weighty),
            "gradients": {name: _savable(p.grad) for name, p in params.items() if p.grad is not None},
            "divisor": self.divisor,
            "sums": {name: held[id(p)].detach() for name, p in params.items() if id(p) in held},
            "sums_divisor": self.sums_divisor,
        }

    @torch.no_grad()
    def load(self, saved: dict[str, Any] | None, index: ParameterIndex, rescale: float, recast: bool) -> None:
        """`rescale` is the loss scale now over the saved one. `recast` says that dtypes have changed."""
        self.clear()
        if saved is None:
            return
        self.open(index, saved["span"])
        self.micro_batches, self.passes, self.masking = (
            saved["micro_batches"],
            saved["passes"],
            saved["masking"],
        )
        self._set_tallies(
            saved["loss"], saved["weight"], saved["overflows"], saved.get("weighty", self.passes)
        )
        params = dict(zip(index.names, index.optimized, strict=True))
        gradients, sums, divisor = saved["gradients"], saved["sums"], saved["divisor"]
        if recast:
            totals, divisor = _folded(saved), saved["sums_divisor"]
            sums = {name: t for name, t in totals.items() if self.masking or params[name].dtype in HALF}
            gradients = {name: total for name, total in totals.items() if name not in sums}
        self.divisor = (divisor.to(index.home) if isinstance(divisor, Tensor) else divisor) * rescale
        self.sums_divisor = saved["sums_divisor"] * rescale
        for name, total in sums.items():
            self.sums.put(params[name], total)
        for name, gradient in gradients.items():
            set_gradient(params[name], gradient)
        self.remember()
        self._saved = True

    def _propagate(self, loss: Tensor, seed: Number, weight: float | Tensor, options: dict[str, Any]) -> None:
        self.seed = filled_like(loss, seed)
        try:
            torch.autograd.backward(loss, self.seed, **options)
        finally:
            self.seed = None
        self.passes += 1
        if isinstance(weight, Tensor) or weight > 0:
            self._tally(loss, weight)

    def _count(self) -> None:
        self.micro_batches += 1
        self.overflow, self._saved = None, False
        self.remember()

    def _make_room(self, weight: float | Tensor, dtype: torch.dtype) -> float:
        """Bring what is held into line with the next micro-batch. Returns the share of the scale to seed."""
        self.masking |= isinstance(weight, Tensor)
        if self.passes:
            self._set_aside()
            unalias_gradients(self.params)  # they are going to be added to
        wanted = weight * self.span
        if isinstance(weight, Tensor) or isinstance(wanted, Tensor) or self.masking:
            self.divisor = wanted
            return 1 / self.span
        # The seed has the dtype of the loss. In half, only a power of two would not be rounded.
        exact = self.stock_seed or self.trains_halves or dtype in HALF or (self.span == 1 and not self.passes)
        wanted = wanted if exact else _power_of_two(wanted)
        if not self.passes:
            self.divisor = self.sums_divisor = wanted
        elif exact or not 1 / 16 <= weight * self.span / self.divisor <= min(2, self.span):
            self._move_divisor(wanted)
        return weight / float(self.divisor)

    def _move_divisor(self, wanted: float) -> None:
        if wanted > self.sums_divisor * _REACH:
            multiply(list(self.sums.held.values()), self.sums_divisor / wanted)
            self.sums_divisor = wanted
        wanted = max(wanted, self.sums_divisor / _REACH)
        multiply(list(map(grad_of, self.params)), float(self.divisor) / wanted)
        self.divisor = wanted

    def _set_aside(self) -> None:
        """Move gradients from `.grad` into the sums."""
        params = self.params if self.masking else self.halves
        if params:
            with torch.no_grad():
                self.sums.add(params, self.divisor / self.sums_divisor)
            for param in params:
                param.grad = None

    def _tally(self, loss: Tensor, weight: float | Tensor) -> None:
        value: Number
        overflow: Number = 0.0 if self.overflow is None else self.overflow
        if self._device is None:
            value, overflow = loss.item(), float(overflow)
        else:
            value = loss.detach().to(self._device)
        self.loss, self.weight, self.overflows, self.weighty = tallies.added(
            self.loss, self.weight, self.overflows, self.weighty, value, weight, overflow
        )
