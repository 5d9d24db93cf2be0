"""`ZeroRedundancyOptimizer`. Every rank has all gradients, and keeps the state of some parameters."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from surestep.optim.adapters.base import Adapter, GradientTables, copy_options
from surestep.optim.adapters.fused import FusedAdapter, request_for
from surestep.optim.adapters.masters import MasterAdapter
from surestep.optim.adapters.saved import Saved
from surestep.optim.averaging import Stored
from surestep.optim.base import Changes, any_half
from surestep.optim.gradients import Held
from surestep.optim.interception import arguments_reach
from surestep.optim.storage import split_weight


def zero_class() -> Any:
    """`ZeroRedundancyOptimizer`, which is slow to import. While it is not loaded, it is not in use."""
    module = sys.modules.get("torch.distributed.optim.zero_redundancy_optimizer")
    return module and module.ZeroRedundancyOptimizer


class ZeroAdapter(Adapter):
    """ZeRO and the optimizer inside it each have their own groups. Schedulers write to ZeRO's."""

    def __init__(self, optimizer: Optimizer, adapt: Callable[[Optimizer], Adapter]) -> None:
        if not isinstance(inner := getattr(optimizer, "optim", None), Optimizer):
            raise ValueError(
                "optimizer: ZeroRedundancyOptimizer with overlap_with_ddp=True updates during the backward "
                "pass, before anything can be checked; leave that option out"
            )
        super().__init__(optimizer)
        self.inner, self.partitions = adapt(inner), vars(optimizer)["world_size"]
        self.copies_on_load, self.keeps_masters = self.inner.copies_on_load, self.inner.keeps_masters

    @property
    def kind(self) -> str:
        return self.inner.kind

    def owned(self) -> list[Tensor]:
        return self.inner.parameters()

    def has_updated(self, param: Tensor) -> bool:
        return self.inner.has_updated(param)

    def attribute(self, name: str, default: Any) -> Any:
        return self.inner.attribute(name, default)

    def gather(self, held: Held) -> GradientTables:
        fused = (
            isinstance(self.inner, FusedAdapter)
            and self.inner.takes_requests()
            and arguments_reach(self.optimizer, inspect.unwrap(zero_class().step))
        )
        return super().gather(held)._replace(fused=fused)

    def apply(self, gradients: GradientTables, decision: Tensor) -> None:
        if gradients.fused:  # ZeRO hands its keyword arguments on
            request = request_for(gradients, decision, self.inner.optimizer, self.optimizer)
            self.optimizer.step(_request=request)  # type: ignore[call-overload]
        elif isinstance(self.inner, MasterAdapter):
            self.inner.step_with_true_gradients(self, gradients, decision, by_request=False)
        else:
            super().apply(gradients, decision)

    def with_masters(self, changes: Changes) -> Adapter:
        if self.inner.needs_masters and not self.keeps_masters and any_half(self.parameters(), changes):
            raise ValueError(
                "optimizer: masters made outside a ZeroRedundancyOptimizer would be whole on every rank; for "
                "half parameters, give it one of ours, as in optimizer_class=surestep.AdamW, or pass "
                "foreign_masters=False"
            )
        return self

    def master(self, param: Tensor) -> Tensor | None:
        return self.inner.master(param)

    def set_master(self, param: Tensor, master: Tensor | None) -> None:
        self.inner.set_master(param, master)

    def store_masters(self, wanted: bool) -> None:
        copy_options(self.optimizer.param_groups, self.inner.optimizer)
        self.inner.store_masters(wanted)
        copy_options(self.inner.optimizer.param_groups, self.optimizer)

    def full_value(self, param: Tensor) -> Tensor:
        return self.inner.full_value(param)

    def stored(self, param: Tensor) -> Stored | None:
        return self.inner.stored(param)

    def check_cast(self, changes: Changes, names: Mapping[Tensor, str]) -> None:
        if changes and vars(self.optimizer)["parameters_as_bucket_view"]:
            raise ValueError(
                "precision: a cast would take the parameters out of ZeroRedundancyOptimizer's buckets; "
                "leave parameters_as_bucket_view off"
            )
        self.inner.check_cast(changes, names)

    def cast(self, changes: Changes) -> None:
        """One rank keeps the rest of a split master, but every rank has to round its weight to match."""
        if not isinstance(self.inner, MasterAdapter):
            return
        groups = self.optimizer.param_groups
        split = {param for group in groups if group.get("master") == "split" for param in group["params"]}

        def rounded(param: Tensor, value: Tensor, dtype: torch.dtype) -> Tensor:
            halved = dtype == torch.bfloat16 and param.requires_grad and param in split
            return split_weight(value) if halved else value.to(dtype)

        self.inner.cast(changes, rounded)
        for param in split:
            if (dtype := changes.get(param, param.dtype)) != param.dtype:
                param.data = rounded(param, param.detach(), dtype)

    def fit_state(self, changes: Changes) -> None:
        self.inner.fit_state(changes)

    def save(self) -> Saved:
        copy_options(self.optimizer.param_groups, self.inner.optimizer)
        saved = self.inner.save()
        pairs = zip(saved.groups, self.optimizer.param_groups, strict=True)
        return saved._replace(groups=[group._replace(params=list(own["params"])) for group, own in pairs])

    def restore(self, saved: Saved, names: Mapping[Tensor, str], recast: Collection[Tensor]) -> None:
        pairs = zip(saved.groups, self.inner.optimizer.param_groups, strict=True)
        groups = [group._replace(params=own["params"]) for group, own in pairs]
        self.inner.restore(saved._replace(groups=groups), names, recast)
        copy_options(self.inner.optimizer.param_groups, self.optimizer)

    def snapshot(self) -> Callable[[], None]:
        undo_inner, options = self.inner.snapshot(), [{**group} for group in self.optimizer.param_groups]

        def undo() -> None:
            undo_inner()
            copy_options(options, self.optimizer)

        return undo
