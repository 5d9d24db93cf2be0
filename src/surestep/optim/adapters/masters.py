"""Optimizers that keep masters: what they share, and the adapter for `MasterWeights`."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping

from torch import Tensor
from torch.optim import Optimizer

from surestep.common.dtypes import HALF
from surestep.kernels.records import Decision
from surestep.optim.adapters.base import Adapter, GradientTables
from surestep.optim.adapters.saved import Saved, load, save
from surestep.optim.averaging import Stored
from surestep.optim.base import MASTER, Changes, MasterOptimizer, StepRequest, laid_out_like
from surestep.optim.gradients import shown_as_grad
from surestep.optim.interception import arguments_reach, own_method
from surestep.optim.masters import MasterWeights
from surestep.optim.stand_ins import MASTERS, masters_apart, with_masters_apart
from surestep.optim.storage import untied
from surestep.parallel.ranks import Ranks
from surestep.parallel.shards import local, set_data


class MasterAdapter(Adapter):
    copies_on_load = keeps_masters = True
    optimizer: MasterOptimizer

    def takes_requests(self) -> bool:
        """False if a subclass or a patch has replaced `step`, and so might not hand a `StepRequest` on."""
        return arguments_reach(self.optimizer, MasterOptimizer.step)

    def apply(self, gradients: GradientTables, decision: Tensor) -> None:
        self.step_with_true_gradients(self, gradients, decision, self.takes_requests())

    def step_with_true_gradients(
        self, outer: Adapter, gradients: GradientTables, decision: Tensor, by_request: bool
    ) -> None:
        """Unscale and clip in a pass of their own, then step `outer`: this optimizer, or one around it."""
        held = self._true_gradients(self.optimizer._widened(gradients.held), Decision.read(decision))
        if by_request:
            outer.optimizer.step(_request=StepRequest(held=held))  # type: ignore[call-overload]
            return
        with shown_as_grad(self.parameters(), held):
            outer.optimizer.step()

    def master(self, param: Tensor) -> Tensor | None:
        return self.optimizer._master(param)

    def set_master(self, param: Tensor, master: Tensor | None) -> None:
        self.optimizer._set_master(param, master)

    def full_value(self, param: Tensor) -> Tensor:
        return self.optimizer._value(param)

    def stored(self, param: Tensor) -> Stored | None:
        return self.optimizer._stored(param)

    def cast(self, changes: Changes, rounded: Callable[..., Tensor] | None = None) -> None:
        """`rounded(param, value, dtype)` gives a new weight, if that is not simply the nearest."""
        for param in self.parameters():
            if (dtype := changes.get(param, param.dtype)) != param.dtype:
                value = self.full_value(param)
                set_data(param, rounded(param, value, dtype) if rounded else value.to(dtype))
                needed = dtype in HALF and param.requires_grad
                copy = self._keeps_tensor(param)  # the user's state dict may still have the old weight
                self.set_master(param, laid_out_like(param, value, copy) if needed else None)

    def _keeps_tensor(self, param: Tensor) -> bool:
        """Whether `set_master` keeps the very tensor that it is given."""
        return True

    def align_masters(self, ranks: Ranks) -> None:
        halves = [param for param in self.parameters() if param.dtype in HALF and param.requires_grad]
        kept = ranks.value_of(0, [self.master(param) is not None for param in halves])
        for param, has_master in zip(halves, kept, strict=True):
            master = laid_out_like(param, self.full_value(param), copy=True) if has_master else None
            if master is not None:
                ranks.copy_from(0, local(master))
            self.set_master(param, master)


def masters_taken_out(saved: Saved) -> Saved:
    """A state dict has each master in its parameter's entry. `Saved` has them apart."""
    state, masters = {**saved.state}, {}
    for param, entry in saved.state.items():
        if isinstance(entry, dict) and MASTER in entry:
            state[param] = {**entry}
            masters[param] = state[param].pop(MASTER).detach()
    return saved._replace(state=state, masters=masters)


def masters_put_in(saved: Saved, recast: Collection[Tensor], can_split: bool) -> Saved:
    """The reverse. A split master that cannot stay split is moved off any tie, so its weight still fits."""
    state = {**saved.state}
    for group in saved.groups:
        for param in group.params:
            if param.dtype in HALF and (master := saved.masters.get(param)) is not None:
                if group.storage.get("master") == "split" and (param in recast or not can_split):
                    master = untied(master.float(), away=param not in recast)  # only bf16 was really split
                state[param] = {**state.get(param, {}), MASTER: master}
    return saved._replace(state=state)


class MasterWeightsAdapter(MasterAdapter):
    masters_are_outside = True
    optimizer: MasterWeights

    def stands_for(self, optimizer: Optimizer) -> bool:
        return optimizer is self.optimizer or optimizer is self.optimizer.optimizer

    def drop_working_masters(self) -> None:
        for param in self.parameters():
            self.set_master(param, None)

    def adopt_loaded_masters(self) -> None:
        for param in self.parameters():
            loaded = self.optimizer.state.get(param, {}).pop(MASTER, None)
            if param.dtype not in HALF or loaded is not None:
                self.set_master(param, loaded if param.dtype in HALF else None)

    def save(self) -> Saved:
        packed = own_method(self.optimizer, "state_dict")()
        if not (isinstance(packed, Mapping) and MASTERS in packed):
            return masters_taken_out(save(self.optimizer, packed))
        (packed, masters), params = masters_apart(packed), self.parameters()
        return save(self.optimizer, packed)._replace(masters={params[at]: masters[at] for at in masters})

    def restore(self, saved: Saved, names: Mapping[Tensor, str], recast: Collection[Tensor]) -> None:
        entries = masters_put_in(saved._replace(state={}), recast, can_split=False).state
        masters = {at: entries[p][MASTER] for at, p in enumerate(self.parameters()) if p in entries}
        keep = set(self.parameters()) - {*recast}
        load(self.optimizer, saved.as_torch_stores_it(names), keep, lambda s: with_masters_apart(s, masters))

    def snapshot(self) -> Callable[[], None]:
        undo_state, masters = super().snapshot(), {param: self.master(param) for param in self.parameters()}

        def undo() -> None:
            undo_state()
            for param, master in masters.items():
                self.set_master(param, None if master is None else master.detach())

        return undo
