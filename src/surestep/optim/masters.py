"""fp32 masters, and so fp32 state, for the half parameters of a foreign optimizer."""

from __future__ import annotations

from copy import copy
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from surestep.common.dtypes import HALF
from surestep.common.names import group_names
from surestep.common.torch_private import has_load_hooks, load_state_dict_hooks, state_dict_hooks
from surestep.optim.base import MasterOptimizer, StepRequest, optimizer_list, parameters, refuse_shared
from surestep.optim.foreign import widen_state
from surestep.optim.stand_ins import StandIns, is_given_masters


def _widen_half_state(optimizer: Optimizer) -> None:
    if is_given_masters(optimizer):
        widen_state(optimizer, [param for param in parameters(optimizer) if param.dtype in HALF])


class MasterWeights(MasterOptimizer):
    """Gives a foreign torch optimizer fp32 masters and fp32 state for its half parameters.

    `param_groups` and `state` are the inner optimizer's, and go on naming the model's parameters: the
    masters stand in only while the inner optimizer works. A closure is evaluated once, before the update.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        (optimizer,) = optimizer_list([optimizer])
        if isinstance(optimizer, MasterOptimizer):
            raise ValueError(f"optimizer: {type(optimizer).__name__} keeps its own masters; use it as it is")
        refuse_shared(parameters(optimizer), lambda: group_names(optimizer.param_groups))
        masters = StandIns(optimizer).masters
        widen_state(optimizer, [p for p in parameters(optimizer) if p.dtype in HALF and p not in masters])
        self.__setstate__({"optimizer": optimizer, "_masters": masters})

    optimizer: Optimizer
    _masters: dict[Tensor, Tensor]

    def __getstate__(self) -> dict[str, Any]:
        return {"optimizer": self.optimizer, "_masters": self._masters}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # makes the hooks; `Optimizer.__init__` would make groups as well
        self._stand_ins = StandIns(self.optimizer)
        self._stand_ins.adopt(self._masters)
        if has_load_hooks(self.optimizer):  # a load that goes past the masters narrows the state
            self.optimizer.register_load_state_dict_post_hook(_widen_half_state)

    # Asked for each time, since loading a state replaces the inner optimizer's.

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self.optimizer.param_groups

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        self.optimizer.param_groups = groups

    @property
    def state(self) -> Any:
        return self.optimizer.state

    @state.setter
    def state(self, state: Any) -> None:
        self.optimizer.state = state

    @property
    def defaults(self) -> dict[str, Any]:
        return self.optimizer.defaults

    @defaults.setter
    def defaults(self, defaults: dict[str, Any]) -> None:
        self.optimizer.defaults = defaults

    def __getattr__(self, name: str) -> Any:
        """The inner optimizer's public members. Schedule-free `train` and `eval` run on the masters."""
        if name.startswith("_") or name == "optimizer":
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")
        return getattr(self.optimizer, name)

    def __repr__(self) -> str:
        return f"MasterWeights({self.optimizer!r})"

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optimizer.add_param_group({**param_group})

    def _master(self, param: Tensor) -> Tensor | None:
        return self._masters.get(param)

    def _set_master(self, param: Tensor, master: Tensor | None) -> None:
        self._stand_ins.put(param, master)

    def _update(self, request: StepRequest) -> None:
        self._stand_ins.step(self._widened(request.held))

    def state_dict(self) -> dict[str, Any]:
        """The inner optimizer's state dict. A half parameter's entry also has its `master`.

        A state dict that has no such entries gets the masters under one key of their own.
        """
        before, after = state_dict_hooks(self)
        for hook in before:
            hook(self)
        packed: dict[str, Any] = self._stand_ins.state_dict(in_entries=True)
        for hook in after:
            packed = hook(self, packed) or packed
        return packed

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a copy of the state. Half parameters get it in fp32, whatever it was saved in."""
        before, after = load_state_dict_hooks(self)
        packed = copy(state_dict)
        for hook in before:
            packed = hook(self, packed) or packed
        self._stand_ins.load_state_dict(packed)
        for hook in after:
            hook(self)
