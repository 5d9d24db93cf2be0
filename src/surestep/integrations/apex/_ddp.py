"""What Apex's DDP wrapper does beyond torch's, and what `amp.scale_loss` has to know about both."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any, Literal
from weakref import WeakKeyDictionary, ref

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from surestep.host_api import (
    after_backward,
    average_gradients,
    eager,
    enclosing_ddp,
    given_to_steppers,
    leaves,
)

# Whether the gradients of each wrapper's last training pass are shared with the other ranks.
_syncs: WeakKeyDictionary[DistributedDataParallel, bool] = WeakKeyDictionary()
averagers: WeakKeyDictionary[DistributedDataParallel, GradientAverager] = WeakKeyDictionary()


class GradientAverager:
    """Chooses, for each pass through one wrapper, who averages its gradients.

    torch's reducer overlaps that with the backward pass, but must know which gradients will come. So it is
    used only if all came in the first pass. Any other pass is averaged here, when its backward has ended.
    """

    def __init__(self, wrapper: DistributedDataParallel, delays: bool) -> None:
        self.enabled = True  # Apex's switch, which counts when backward runs
        self._wrapper = ref(wrapper)
        self._reduced = {id(param) for param in _trained(wrapper)}
        self._hooked: set[int] = set()
        self._overlaps: bool | None = False if delays else None  # None until the first pass has ended
        self._next: Literal["reducer", "here", "nobody"] | None = None  # as the last forward pass arranged
        self._announced = False
        self._arrived: set[int] = set()  # the gradients that nobody has averaged
        self._hook(wrapper)
        averagers[wrapper] = self

    def _hook(self, wrapper: DistributedDataParallel) -> set[int]:
        """Watch every parameter that is trained now, and return their ids."""
        trained = {id(param): param for param in _trained(wrapper)}
        for key in trained.keys() - self._hooked:
            trained[key].register_post_accumulate_grad_hook(self._on_gradient)
        self._hooked.update(trained)
        return set(trained)

    def before_forward(self, wrapper: DistributedDataParallel) -> bool:
        """Returns whether torch's own forward gets the pass."""
        unchanged = self._hook(wrapper) == self._reduced
        fits = wrapper in given_to_steppers or bool(unchanged and self._overlaps and self.enabled)
        _syncs[wrapper] = wrapper.require_backward_grad_sync
        self._next, self._announced = (
            "nobody" if not _syncs[wrapper] else "reducer" if fits else "here",
            False,
        )
        self.forget()
        return fits

    @eager
    def after_forward(self, outputs: Any) -> None:
        """The outputs announce the outer backward pass. A parameter's hook may run in a checkpoint's own."""
        if self._next == "nobody" or self._wrapper() in given_to_steppers:
            return
        hook = self._on_output if self._next == "here" else self._on_reduced_output
        for output in leaves(outputs):
            if isinstance(output, Tensor) and output.grad_fn is not None:
                output.register_hook(hook)

    def _on_output(self, _: Tensor) -> None:
        self._announced = True
        after_backward(self._average)

    def _on_reduced_output(self, _: Tensor) -> None:
        """The reducer averages only the first backward pass after a forward one. Apex averages each."""
        if self._next is None:
            after_backward(self._average)

    def _on_gradient(self, param: Tensor) -> None:
        self._arrived.add(id(param))
        if self._next == "here" and not self._announced:
            after_backward(self._average)
        elif self._next == "reducer" and self._arrived >= self._reduced:
            self._next = None
            self.forget()

    def forget(self) -> None:
        self._arrived.clear()

    def after_scaled_pass(self, trained: Collection[Tensor]) -> None:
        if not self._arrived or (wrapper := self._wrapper()) is None:
            return
        if self._next in ("reducer", "nobody"):
            self._next = None
        elif wrapper.require_backward_grad_sync:
            self._average(trained)

    def _average(self, among: Collection[Tensor] | None = None) -> None:
        if not self._arrived or (wrapper := self._wrapper()) is None:
            return
        arrived, self._arrived = self._arrived, set()
        _syncs[wrapper] = self.enabled
        if not self.enabled:
            return
        params = [param for param in _trained(wrapper) if among is None or param in among]
        average_gradients(params, wrapper.process_group)
        if self._overlaps is None:
            whole = torch.tensor(int(arrived == self._reduced), device=wrapper.device)
            dist.all_reduce(whole, dist.ReduceOp.MIN, wrapper.process_group)
            self._overlaps = bool(whole)


def _trained(wrapper: DistributedDataParallel) -> list[Tensor]:
    return [param for param in wrapper.parameters() if param.requires_grad]


@eager
def notice_forward() -> None:
    """DDP is put around a model after `amp.initialize`, so only a forward pass can find it."""
    if (wrapper := enclosing_ddp()) is not None and torch.is_grad_enabled():
        _syncs[wrapper] = wrapper.require_backward_grad_sync


def unsynced(params: Collection[Tensor]) -> bool:
    """Whether the last training pass through some of these was not averaged, as under DDP's `no_sync`."""
    behind = [wrapper for wrapper, syncs in _syncs.items() if not syncs]
    return any(not set(params).isdisjoint(wrapper.parameters()) for wrapper in behind)


@contextmanager
def averaging(trained: Collection[Tensor]) -> Iterator[None]:
    """Under `scale_loss`, Apex's wrapper also averages a backward pass that no call of it has prepared."""
    for averager in averagers.values():
        averager.forget()
    yield
    for averager in list(averagers.values()):
        averager.after_scaled_pass(trained)
