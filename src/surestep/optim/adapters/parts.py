"""Updating a few of an optimizer's parameters, while the gradients of the others do not exist."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from surestep.optim.averaging import Averaging
from surestep.optim.fused import Fused, Group
from surestep.optim.gradients import Held
from surestep.optim.plan import Plan, Prepared


class Part:
    """A second optimizer over the same state and options. It has its own tables, and keeps them."""

    def __init__(self, whole: Fused) -> None:
        self._whole, self._plan = whole, Plan(whole._takes_sparse)

    def prepare(self, params: Sequence[Tensor], names: Sequence[str], held: Held) -> tuple[Fused, Prepared]:
        """The tables for those of `params` that have a gradient in `held`. Nothing moves."""
        groups: dict[int, Group] = {}
        for param, name in zip(params, names, strict=True):
            group = self._whole._group_of(param)
            own = groups.get(id(group)) or groups.setdefault(
                id(group), group | {"params": [], "param_names": []}
            )
            own["params"].append(param)
            own["param_names"].append(name)
        # Made anew each time: the state may have been replaced, and Muon's scratch memory must not stay.
        optimizer = object.__new__(type(self._whole))
        vars(optimizer).update(vars(self._whole), param_groups=list(groups.values()), _plan=self._plan)
        return optimizer, optimizer._prepare(held, self._whole)

    def apply(self, prepared: tuple[Fused, Prepared], decision: Tensor, averaging: Averaging | None) -> None:
        optimizer, tables = prepared
        if tables.tables:
            optimizer._apply(tables, decision, averaging)
