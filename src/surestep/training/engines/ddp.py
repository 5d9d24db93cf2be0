"""DistributedDataParallel and `replicate`: sync on a window's last micro-batch, and see that it happened."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from surestep.common import torch_private
from surestep.common.dtypes import HALF
from surestep.common.torch_private import Replication
from surestep.errors import listing, log_once
from surestep.kernels.choice import is_dense
from surestep.optim.adapters import Adapter
from surestep.optim.sums import Sums
from surestep.parallel.meshes import Grid
from surestep.parallel.ranks import Ranks
from surestep.training.engines.buckets import Buckets, Mask
from surestep.training.engines.masking import masking_each
from surestep.training.engines.shared import Shared
from surestep.training.parameter_index import ParameterIndex

# Our hook on each wrapper, which later steppers share. None where the user's own came first.
_hooks: WeakKeyDictionary[DistributedDataParallel, Buckets | None] = WeakKeyDictionary()

# The wrappers that a stepper has been given. It needs them to behave as torch's do.
given_to_steppers: WeakSet[DistributedDataParallel] = WeakSet()


@contextmanager
def unwrapped_for_cast(model: nn.Module, rewrap: Callable[[], None] | None = None) -> Iterator[nn.Module]:
    """Gives the module to cast, and afterwards has DDP lay out its buckets again if a dtype has changed.

    A wrapper is rebuilt in place. That would lose a comm hook, so one that has a hook is given as it is, for
    the cast to refuse. A trainer that can build a new wrapper itself passes that function as `rewrap`.
    """
    wrapped = isinstance(model, DistributedDataParallel) and not torch_private.has_comm_hook(model)
    dtypes = [param.dtype for param in model.parameters()]
    yield model.get_submodule("module") if wrapped else model
    if dtypes == [param.dtype for param in model.parameters()]:
        return
    if rewrap is not None:
        rewrap()
    elif isinstance(model, DistributedDataParallel):
        model.__setstate__(model.__getstate__())  # its state is all but the reducer, which is built anew
        _hooks.pop(model, None)


class _Replica:
    """One wrapper, and whether the window holds gradients of its parameters that are only this rank's."""

    def __init__(self, wrapper: DistributedDataParallel) -> None:
        self.wrapper = wrapper
        given_to_steppers.add(wrapper)
        self.params = torch_private.reducer_parameters(wrapper)
        self.halves = [param for param in self.params if param.dtype in HALF]
        self.unsynced = False
        self.quiet: bool | None = (
            None  # every forward pass since the last backward one was ours, and unsynced
        )
        self._whole = True  # the last pass gave DDP all the gradients that it waited for
        self._all_local = True  # no pass of the window has been synced, even in part
        tables = (each for each in wrapper.modules() if isinstance(each, (nn.Embedding, nn.EmbeddingBag)))
        sparse = {id(table.weight) for table in tables if table.sparse}
        self._maskable = [
            p for p in self.params if id(p) not in sparse and p.is_floating_point() and is_dense(p)
        ]

    def forget(self) -> None:
        if self.unsynced and self.wrapper.find_unused_parameters and not self.wrapper.static_graph:
            torch_private.reset_reducer(self.wrapper)  # or it would expect this window's gradients next time
        self.unsynced, self._all_local = False, True

    def resume(self, unsynced: bool, sums: Sums) -> None:
        """Go on with a loaded window. DDP learns what that has used from a backward pass of zeros."""
        self.unsynced, self._all_local = unsynced, False
        if unsynced and self.wrapper.find_unused_parameters and not self.wrapper.static_graph:
            torch_private.reset_reducer(self.wrapper)
            for param in self.params:
                if param.requires_grad and (param.grad is not None or id(param) in sums.held):
                    kept, param.grad = param.grad, None
                    torch.autograd.backward(param, torch.zeros_like(param))
                    param.grad = kept

    def _buckets(self) -> Buckets | None:
        if self.wrapper not in _hooks:  # as late as can be, since the user's own would be refused afterwards
            ours = None if torch_private.has_comm_hook(self.wrapper) else Buckets(self.wrapper.process_group)
            if ours is not None:
                torch_private.hook_reducer(self.wrapper, ours)
            _hooks[self.wrapper] = ours
        return _hooks[self.wrapper]

    @contextmanager
    def masking(self, sums: Sums, dropped: Tensor) -> Iterator[list[Tensor]]:
        """Masks a pass with a launch or two for each bucket. Yields the parameters that this covers.

        The pass starts from an empty `.grad`. What was there is added back in the hook, or afterwards.
        """
        params, totals = self._maskable, Sums()
        taken = [param for param in params if param.grad is not None]
        # After a sync, DDP has forgotten which parameters were used, and `.grad` may be a view of its bucket.
        if (buckets := self._buckets()) is None or (taken and not (self._all_local and self.unsynced)):
            yield []
            return
        for param in taken:
            assert param.grad is not None
            totals.adopt(param, param.grad)
            param.grad = None
        if taken and self.wrapper.find_unused_parameters and self.wrapper.require_forward_param_sync:
            zeros = list(map(torch.empty_like, taken))  # DDP insists on a gradient for whatever was used
            torch._foreach_zero_(zeros)
            for param, zero in zip(taken, zeros, strict=True):
                param.grad = zero
        mask = buckets.mask = Mask(dropped, totals.held, set())
        try:
            yield params
        finally:
            buckets.mask = None
        arrived = mask.reduced if self._whole or self.wrapper.gradient_as_bucket_view else ()
        local = [param for param in params if id(param) not in arrived]
        kept = (~dropped).double()
        with torch.no_grad():
            sums.add([param for param in local if param.dtype in HALF], kept)
            totals.add([param for param in local if param.dtype not in HALF], kept)
        for param in local:
            param.grad = totals.held.get(id(param))

    @contextmanager
    def backward(self, sums: Sums) -> Iterator[None]:
        buckets = self._buckets()
        with self._users_hook(sums) if buckets is None else self._our_hook(buckets, sums):
            yield

    @contextmanager
    def _our_hook(self, buckets: Buckets, sums: Sums) -> Iterator[None]:
        if self.wrapper.find_unused_parameters and self.wrapper.require_forward_param_sync:
            for param in self.halves:  # DDP insists on a gradient for whatever the window has used
                if (total := sums.held.get(id(param))) is not None:
                    param.grad = torch.zeros_like(total, dtype=param.dtype)
        self.unsynced = True
        buckets.begin(sums)
        try:
            yield
        except BaseException:
            buckets.abandon()
            raise
        whole = self._whole = torch_private.synced_in_full(self.wrapper)
        self._all_local &= whole and not buckets.launched
        self.unsynced = not buckets.end(whole)
        if not whole:
            self._after_partial_sync(safe=not self.wrapper.find_unused_parameters)

    @contextmanager
    def _users_hook(self, sums: Sums) -> Iterator[None]:
        """It sees only `.grad`, so the sums go back there for a pass that is synced."""
        hidden = self.unsynced and bool(self.halves)
        if hidden and self.wrapper.require_forward_param_sync:
            hidden = False
            for param in self.halves:
                if (total := sums.held.pop(id(param), None)) is not None:
                    param.grad = total.to(param.dtype)
        self.unsynced, clock = True, torch_private.reducer_clock(self.wrapper)
        yield
        whole = torch_private.synced_in_full(self.wrapper)
        self.unsynced = hidden or not whole or clock == torch_private.reducer_clock(self.wrapper)
        if not whole:
            self._after_partial_sync(safe=False)

    def _after_partial_sync(self, safe: bool) -> None:
        """After a pass that synced some buckets only. Unless `safe`, those no longer hold the gradients."""
        torch_private.reset_reducer(self.wrapper)
        fault = "a backward pass left out parameters that DistributedDataParallel was waiting for"
        if self.wrapper.gradient_as_bucket_view and not safe:
            raise RuntimeError(
                f"{fault}, and the window is lost; make inputs= cover them, pass "
                "find_unused_parameters=True, or turn gradient_as_bucket_view off"
            )
        log_once(f"{fault}, so surestep averages the gradients afterwards; try find_unused_parameters=True")


class Replicated(Shared):
    name = "ddp"

    def __init__(
        self,
        wrappers: Sequence[DistributedDataParallel],
        composed: Sequence[Replication],
        group: dist.ProcessGroup,
    ) -> None:
        """`composed` is what `replicate` keeps. Its wrappers are built in `align`, so after the cast."""
        device = wrappers[0].device if wrappers else next(composed[0].module.parameters()).device
        ranks = Ranks(group, device)
        super().__init__(Grid(ranks, ranks, list(range(ranks.size))), wrappers)
        self._composed = composed
        self._no_sync = [each.no_sync for each in wrappers] + [each.no_sync for each in composed]
        self._replicas = list(map(_Replica, wrappers))
        self._managed = {id(param) for replica in self._replicas for param in replica.params}
        self._managed |= {id(param) for each in composed for param in each.averaged()}
        self._left_out = {p for each in composed for p in each.ignored() if id(p) not in self._managed}

    def _ignored(self) -> set[Tensor]:
        by_name = {
            param
            for wrapper in self.wrappers
            for name, param in wrapper.module.named_parameters()
            if name in wrapper.parameters_to_ignore
        }
        return by_name | self._left_out

    def align(self, index: ParameterIndex, adapters: Sequence[Adapter]) -> None:
        started = [each.start() for each in self._composed]
        self.wrappers = [*self.wrappers, *started]
        self._replicas += map(_Replica, started)
        super().align(index, adapters)

    def kept_equal(self, index: ParameterIndex) -> set[Tensor]:
        """DDP has broadcast the frozen ones too, and they may be too large to compare."""
        wrapped = {param for wrapper in self.wrappers for param in wrapper.parameters()}
        return super().kept_equal(index) | (wrapped - self._ignored())

    def admit(self, index: ParameterIndex) -> None:
        ignored = {id(param) for param in self._ignored() if param.requires_grad}
        if names := [n for n, p in zip(index.names, index.optimized, strict=True) if id(p) in ignored]:
            raise ValueError(
                f"{listing(names)}: DistributedDataParallel was told to ignore these, so the ranks would not "
                "share one norm; leave them to DDP, or give them a stepper of their own, with "
                "replicas=False"
            )

    def forward(self, last: bool) -> Sequence[AbstractContextManager[None]]:
        contexts = []
        for replica, no_sync in zip(self._replicas, self._no_sync, strict=True):
            syncs = last or torch_private.must_sync(replica.wrapper)
            replica.quiet = not syncs and replica.quiet is not False
            contexts += [] if syncs else [no_sync()]
        return contexts

    def may_take(self, params: Sequence[Tensor]) -> Sequence[Tensor]:
        needed: set[int] = set()
        for replica in self._replicas:
            if not replica.quiet or replica.wrapper.require_forward_param_sync:
                needed.update(map(id, replica.params))
            replica.quiet = None
        return [param for param in params if id(param) not in needed]

    @contextmanager
    def backward(self, sums: Sums) -> Iterator[None]:
        with ExitStack() as stack:
            for replica in self._replicas:
                stack.enter_context(replica.backward(sums))
            yield

    @contextmanager
    def masking(self, params: Sequence[Tensor], sums: Sums, dropped: Tensor) -> Iterator[None]:
        with ExitStack() as stack:
            covered = {
                id(p) for each in self._replicas for p in stack.enter_context(each.masking(sums, dropped))
            }
            with masking_each((param for param in params if id(param) not in covered), dropped):
                yield

    def unmanaged(self, params: Sequence[Tensor]) -> list[Tensor]:
        return [param for param in params if id(param) not in self._managed and param.requires_grad]

    def unaveraged(self, params: Sequence[Tensor]) -> list[Tensor]:
        behind = [replica.params for replica in self._replicas if replica.unsynced]
        keys = {id(param) for each in (*behind, self.unmanaged(params)) for param in each}
        return [param for param in params if id(param) in keys] if keys else []

    def forget(self) -> None:
        for replica in self._replicas:
            replica.forget()

    def state(self) -> dict[str, Any]:
        return {
            "unsynced": [replica.unsynced for replica in self._replicas],
            "sends_buffers": [wrapper.require_forward_param_sync for wrapper in self.wrappers],
        }

    def load(self, saved: dict[str, Any], sums: Sums) -> None:
        alike = len(saved["unsynced"]) == len(self._replicas)
        for at, replica in enumerate(self._replicas):
            replica.resume(not alike or saved["unsynced"][at], sums)
            replica.wrapper.require_forward_param_sync = not alike or saved["sends_buffers"][at]
