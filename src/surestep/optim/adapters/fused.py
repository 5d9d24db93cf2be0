"""Our own optimizers, whose kernels unscale, clip and skip as part of the update."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping

from torch import Tensor
from torch.optim import Optimizer

from surestep.common.torch_private import is_profiling, load_state_dict_hooks, mark_stepped, step_is_hooked
from surestep.kernels.tracing.formula import formula_of
from surestep.optim.adapters.base import GradientTables, placed
from surestep.optim.adapters.masters import MasterAdapter, masters_put_in, masters_taken_out
from surestep.optim.adapters.parts import Part
from surestep.optim.adapters.saved import Saved, load, save
from surestep.optim.base import Changes, StepRequest
from surestep.optim.fused import Fused
from surestep.optim.gradients import Held
from surestep.optim.interception import own_method
from surestep.optim.storage import OPTIONS


def request_for(
    gradients: GradientTables, decision: Tensor, optimizer: Optimizer, whole: Optimizer | None = None
) -> StepRequest:
    """A step hook may edit the new weights, so with one the average waits for its own pass."""
    hooked = step_is_hooked(optimizer) or (whole is not None and step_is_hooked(whole))
    return StepRequest(decision, gradients.held, whole, None if hooked else gradients.averaging)


class FusedAdapter(MasterAdapter):
    checks_repeats = True
    storage_options = OPTIONS
    optimizer: Fused

    def mark_stepped(self) -> None:
        mark_stepped(self.optimizer)
        if self.wrapper:
            mark_stepped(self.wrapper.outer)

    def needs_whole_tensors(self) -> bool:
        groups = self.optimizer._rule_options(self.optimizer.param_groups)
        summing = any(formula_of([variant]).wholes for variant in self.optimizer._rule.variants(groups))
        return summing or any(group.get("use_muon") for group in groups)

    def gather(self, held: Held) -> GradientTables:
        """This makes the state that is missing, and refuses what cannot be updated, before anything moves."""
        if not self.takes_requests():
            return super().gather(held)
        sharded, prepared = placed(self.parameters()), self.optimizer._prepare(held)
        columns = [table for table, _ in prepared.tables]
        reusable = None if step_is_hooked(self.optimizer) else prepared
        return GradientTables(self, held, prepared.present, columns, sharded, True, reusable)

    def apply(self, gradients: GradientTables, decision: Tensor) -> None:
        if gradients.prepared is not None:
            self.optimizer._apply(gradients.prepared, decision, gradients.averaging, self.replicas)
        elif gradients.fused:
            request = request_for(gradients, decision, self.optimizer)
            self.optimizer.step(_request=request._replace(replicas=self.replicas))
        else:
            super().apply(gradients, decision)

    def obstacle_to_parts(self) -> str | None:
        if not self.takes_requests() or (step_is_hooked(self.optimizer) and not is_profiling()):
            return f"a hook, a patch or a subclass waits for {self.kind}.step, which would never be called"
        if self.optimizer._norm_pools() is not None:
            return f"{self.kind}'s own clip needs every gradient first, unless you turn that off"
        return None

    def part(self) -> Part:
        return Part(self.optimizer)

    def store_masters(self, wanted: bool) -> None:
        for group in self.optimizer.defaults, *self.optimizer.param_groups:
            if not wanted or group.get("master") == "none":
                group["master"] = "fp32" if wanted else "none"

    def check_cast(self, changes: Changes, names: Mapping[Tensor, str]) -> None:
        for param in self.parameters():
            if param in changes and param.requires_grad:
                self.optimizer._check_dtype(names[param], param, changes[param])

    def _keeps_tensor(self, param: Tensor) -> bool:
        return bool(self.optimizer._group_of(param)["master"] == "fp32")

    def save(self) -> Saved:
        """Lean moments stay as they are stored, unless other code has replaced `state_dict`."""
        state_dict = own_method(self.optimizer, "state_dict")
        plain = getattr(state_dict, "__func__", None) is Fused.state_dict
        packed = self.optimizer._state_dict(decode=False) if plain else state_dict()
        return masters_taken_out(save(self.optimizer, packed, OPTIONS))

    def restore(self, saved: Saved, names: Mapping[Tensor, str], recast: Collection[Tensor]) -> None:
        load(self.optimizer, self._to_load(saved, recast))

    def start_restoring(
        self, saved: Saved, names: Mapping[Tensor, str], recast: Collection[Tensor]
    ) -> list[Callable[[], None]]:
        """Other code that takes part in a load may expect the whole state at once."""
        method = getattr(own_method(self.optimizer, "load_state_dict"), "__func__", None)
        if method is not Fused.load_state_dict or any(load_state_dict_hooks(self.optimizer)):
            return super().start_restoring(saved, names, recast)
        rest: list[Callable[[], None]] = []
        load(
            self.optimizer,
            self._to_load(saved, recast),
            load_state_dict=lambda packed: rest.append(self.optimizer._load(packed, postpone=True)),
        )
        return rest

    def _to_load(self, saved: Saved, recast: Collection[Tensor]) -> Saved:
        # From these options the optimizer reads how the state was stored. It keeps its own layout.
        stored = [{**each.options, **dict.fromkeys(OPTIONS, "fp32"), **each.storage} for each in saved.groups]
        groups = [each._replace(options=options) for each, options in zip(saved.groups, stored, strict=True)]
        return masters_put_in(saved._replace(groups=groups), recast, can_split=True)
