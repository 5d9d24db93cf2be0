"""A window over several ranks, and what it asks of their engine.

Between micro-batches, the mean over the replicas of what they hold is the window's sum over their number.
Averaging keeps that true, however often it is done and by whom. So an engine may average what it likes, and
the end of the window averages whatever is left.

That needs one divisor on all ranks. It is fixed when the window opens, from the weights of the last one, so
that a backward pass starts from about `scale / accumulate` as it does in one process. Under a
trainer it is not rounded, so that equal weights give exactly that; if the trainer's weights are `uneven`, the
ranks agree on it again for each micro-batch.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from surestep.common.scalars import Number, on_device
from surestep.errors import listing, log
from surestep.optim.adapters import Adapter
from surestep.optim.gradients import grad_of, unalias_gradients
from surestep.optim.sums import Sums
from surestep.parallel.checksums import checksum
from surestep.parallel.meshes import Grid
from surestep.parallel.shards import is_sharded, local, whole
from surestep.training.engines.base import Engine
from surestep.training.engines.masking import masking_each
from surestep.training.engines.partners import NoPartners, PartnerCheck
from surestep.training.engines.replicas import DriftCheck, average
from surestep.training.parameter_index import ParameterIndex
from surestep.training.window import Totals, Window, multiply


class Shared(Engine):
    """An engine of several ranks."""

    def __init__(self, grid: Grid, wrappers: Sequence[nn.parallel.DistributedDataParallel] = ()) -> None:
        super().__init__(wrappers)
        self.ranks, self.replicas, self.leaders = grid

    def window(self) -> Window:
        return SharedWindow(self)

    def check_replicas(self, index: ParameterIndex) -> None:
        """Nothing tells a rank's own parameter beside the wrapper from a replica that had another seed."""
        params = {index.name_of[param]: param for param in self.unmanaged(index.optimized)}
        own = {name: (param.shape, checksum(local(param))) for name, param in params.items()}
        first, *others = found = self.replicas.values(own)
        unequal = sorted({name for other in others for name, _ in first.items() ^ other.items()})
        shapes = {name: {each[name][0] if name in each else None for each in found} for name in unequal}
        advice = "give them a stepper of their own, with replicas=False"
        if refused := [name for name in unequal if len(shapes[name]) > 1 or self.ignores(params[name])]:
            raise ValueError(
                f"{listing(refused)}: these differ between the ranks, and the engine leaves them alone, but "
                f"a stepper would average them. If each rank has its own, {advice}; else make them equal"
            )
        if unequal:
            log.warning(
                "%s: these are outside the wrapper and differ between the ranks, so all start from those of "
                "rank 0. If each rank has its own, %s",
                listing(unequal),
                advice,
            )

    def ignores(self, param: Tensor) -> bool:
        """Whether torch's engine was told to leave this one, of the `unmanaged`, alone."""
        return False

    def align(self, index: ParameterIndex, adapters: Sequence[Adapter]) -> None:
        for param in self.unmanaged(index.optimized):
            self.replicas.copy_from(0, local(param))
        for adapter in adapters:
            adapter.align_masters(self.replicas)
            adapter.replicas = self.ranks

    def may_take(self, params: Sequence[Tensor]) -> Sequence[Tensor]:
        return self.unmanaged(params)

    def masking(self, params: Sequence[Tensor], sums: Sums, dropped: Tensor) -> AbstractContextManager[None]:
        """The context, around `backward`, in which this rank adds zeros if `dropped` is true."""
        return masking_each(params, dropped)

    def backward(self, sums: Sums) -> AbstractContextManager[None]:
        """The context for a backward pass. The half gradients of earlier ones are in `sums`."""
        raise NotImplementedError

    def unaveraged(self, params: Sequence[Tensor]) -> list[Tensor]:
        """Those whose gradient may still differ between the ranks: the same list on each."""
        return self.unmanaged(params)

    def keeps_apart(self, params: Sequence[Tensor]) -> bool:
        trained = [param for param in params if param.requires_grad]
        return len(self.partners) == 1 and len(self.unaveraged(trained)) == len(trained)

    def forget(self) -> None:
        """The window has ended or was dropped."""

    def state(self) -> dict[str, Any]:
        return {}

    def load(self, saved: dict[str, Any], sums: Sums) -> None:
        """Go on from the `state` of an engine of this kind."""


class SharedWindow(Window):
    loss: Tensor
    weight: Tensor
    overflows: Tensor
    weighty: Tensor

    def __init__(self, engine: Shared) -> None:
        self._engine, self._ranks = engine, engine.ranks
        self._drift = DriftCheck(engine.replicas, engine.leads)
        self._partners = PartnerCheck(engine) if len(engine.partners) > 1 else NoPartners()
        self._agreed: Tensor | None = None  # the divisor
        self._agreed_span = 0.0  # of the window whose weights it comes from
        super().__init__()

    def clear(self) -> None:
        super().clear()
        self._engine.forget()

    def open(self, index: ParameterIndex, accumulate: int) -> None:
        self._index = index
        super().open(index, accumulate)

    def _set_tallies(self, loss: float, weight: float, overflows: float, weighty: float) -> None:
        """As tensors, since they are going to be summed over the ranks."""
        home = self._index.home
        sums = (on_device(each, home) for each in (loss, weight, overflows, weighty))
        self.loss, self.weight, self.overflows, self.weighty = sums

    def add(self, loss: Tensor, weight: float | Tensor, scale: Number, options: dict[str, Any]) -> None:
        if not loss.requires_grad:
            raise ValueError(
                "loss: it has no graph, but the other ranks wait for this one's backward pass; to drop a "
                "micro-batch, give the model's own loss with weight=0"
            )
        if is_sharded(loss) and loss.device_mesh.size() > len(self._engine.partners):
            raise ValueError(
                "loss: it is a DTensor over ranks that have different batches, whose gradients are going to "
                "be averaged; give each rank's own mean loss, and its own weight"
            )
        resized = self.stock_seed and not self.micro_batches and self.span != self._agreed_span
        if self._agreed is None or resized or self.uneven:
            self._agreed = self._agree_on(weight)
        self._agreed = self._agreed.to(self._index.home)
        if options.get("inputs") is not None:
            options = {**options, "inputs": self._engine.in_graph(options["inputs"])}
        self._set_aside()
        seed = scale * weight / (self._agreed * self.divisor)
        with self._masking(weight), self._engine.backward(self.sums):
            self._propagate(whole(loss), seed, weight, options)
        unalias_gradients(self.params)  # they are going to be added to, or averaged
        self._count()

    def _agree_on(self, weight: float | Tensor) -> Tensor:
        """A divisor for this micro-batch of all the ranks. What is held is brought into line with it."""
        zero = torch.zeros_like(self.weight)
        own = torch.stack([(zero + weight) * self.span, zero + (weight > 0)])
        wanted, self._agreed_span = self._divisor(*self._ranks.total(own)).nan_to_num(1, 1, 1), self.span
        if self.passes and self._agreed is not None:
            held = [*map(grad_of, self.params), *self.sums.held.values()]
            multiply(held, float(self._agreed) / float(wanted))
        return wanted

    def _divisor(self, weight: Tensor, count: Tensor) -> Tensor:
        """The mean weight, rounded up to a power of two unless `stock_seed`. NaN if there is none."""
        mean = weight / count
        if self.stock_seed:
            return mean
        mantissa = torch.frexp(mean).mantissa
        return mean / mantissa.masked_fill(mantissa == 0.5, 1)

    def average(self) -> None:
        several = self._engine.replicas.size > 1
        if several or self.passes > 1:  # or the half gradients of one pass can stay in `.grad`
            self._set_aside()
        if several:
            average(self._engine.replicas, self._engine.unaveraged(self._index.optimized), self.sums)

    def close(self, scale: Number, mean: bool, extra: Tensor | None = None) -> Totals:
        assert self._agreed is not None
        scale = on_device(scale, self._index.home)
        divisor, size = self._agreed.to(scale.device), self._engine.replicas.size
        self.average()
        tallies = torch.stack([self.loss, self.weight, self.overflows, self.weight * self.span, self.weighty])
        if not self._engine.leads:  # a batch counts once, but a fault on any rank that saw it counts
            tallies = torch.stack([self.loss * 0, self.weight * 0, self.overflows, *tallies[3:] * 0])
        parts = [
            tallies,
            self._drift.marks(self._index, scale),
            self._partners.marks(self._index, self.sums.held, self.loss, self.weight),
            tallies[:0] if extra is None else extra,
        ]
        tallies, marks, paired, extra = self._ranks.total(torch.cat(parts)).split(list(map(len, parts)))
        self._drift.compare(marks, self._index.defers)
        self.loss, self.weight, self.overflows, spanned, self.weighty = tallies
        self.overflows = self._partners.compare(paired, self.overflows, self._index.defers)
        following, self._agreed_span = self._divisor(spanned, self.weighty), self.span
        self._used, self._agreed = divisor, torch.where(following.isfinite(), following, divisor)
        return super().close(scale / (divisor * size), mean, extra)

    def close_alone(self, scale: Number) -> Totals:
        assert self._agreed is not None
        return super().close(on_device(scale, self._index.home) / self._agreed, mean=True)

    def decided(self, decision: Tensor) -> None:
        self._drift.note(decision)

    def rewind(self) -> None:
        self._agreed = self._used

    def agreement(self) -> dict[str, Any]:
        return {
            "rank": self._ranks.rank,
            "engine": self._engine.name,
            **({"leaders": [*self._engine.leaders]} if len(self._engine.partners) > 1 else {}),
            "divisor": None if self._agreed is None else float(self._agreed),
            **({"span": self._agreed_span} if self.stock_seed else {}),
            "weighty": int(self.weighty) if self.micro_batches else 0,
            "wrappers": self._engine.state(),
        }

    def agree(self, saved: dict[str, Any] | None) -> None:
        self._drift, self._agreed = DriftCheck(self._engine.replicas, self._engine.leads), None
        if saved is None:
            return
        self._agreed_span = saved.get("span", 0.0)
        if saved["divisor"] is not None:
            self._agreed = torch.tensor(saved["divisor"], dtype=torch.float64, device="cpu")
        if self.micro_batches:
            self.weighty = on_device(saved["weighty"], self._index.home)
        if saved["engine"] == self._engine.name:
            self._engine.load(saved["wrappers"], self.sums)

    def _masking(self, weight: float | Tensor) -> AbstractContextManager[None]:
        if not isinstance(weight, Tensor) and weight:
            return nullcontext()
        return self._engine.masking(self.params, self.sums, on_device(weight, self._index.home) == 0)
