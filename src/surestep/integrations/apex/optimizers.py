"""`apex.optimizers`: NVIDIA's and Ascend's fused optimizers, as variants of ours. They run on any device."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from surestep import SGD, Adam, AdamW
from surestep.host_api import Group, adapter_for

__all__ = ["FusedAdam", "FusedSGD", "NpuFusedAdamW"]


class NpuFusedAdamW(AdamW):
    """Ascend's AdamW. Its arithmetic is torch's, and each parameter counts its own steps."""

    is_npu_fused_optimizer = True

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad)

    def clip_optimizer_grad_norm_fused(self, max_norm: float, norm_type: float = 2) -> Tensor:
        """Clip the gradients by their joint norm, and return it."""
        return torch.nn.utils.clip_grad_norm_(adapter_for(self).parameters(), max_norm, norm_type)


class _Nvidia(Optimizer):
    """Apex keeps some options on the optimizer, so no checkpoint has a say in them."""

    set_grad_none: bool
    _attributes: tuple[str, ...]

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        super().zero_grad(self.set_grad_none if set_to_none is None else set_to_none)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {name: getattr(self, name) for name in self._attributes}


class FusedAdam(_Nvidia, Adam):
    """NVIDIA's Adam, whose decay is decoupled unless `adam_w_mode` is off.

    Half parameters get fp32 masters from `master_weights`, or from amp's O2.
    """

    _attributes = "adam_w_mode", "set_grad_none", "master_weights"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
        capturable: bool = False,
        master_weights: bool = False,
    ) -> None:
        self.adam_w_mode, self.set_grad_none, self.master_weights = adam_w_mode, set_grad_none, master_weights
        master = "fp32" if master_weights else "none"
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, capturable=capturable, master=master)
        for group in (self.defaults, *self.param_groups):
            group.setdefault("bias_correction", bias_correction)

    def _rule_options(self, groups: list[Group]) -> list[Group]:
        groups = list(map(dict.copy, groups))
        for group in groups:
            group["decoupled_weight_decay"] = self.adam_w_mode
            group["uncorrected"] = not group.get("bias_correction", True)  # absent during the constructor
        return groups

    def _state_dict(self, decode: bool) -> dict[str, Any]:
        """As in Apex each group has a `step`: the largest of its parameters', which keep their own too."""
        packed = super()._state_dict(decode)
        for group in packed["param_groups"]:
            entries = [packed["state"].get(key, {}) for key in group["params"]]
            if steps := [int(entry["step"]) for entry in entries if "step" in entry]:
                group["step"] = max(steps)
        return packed

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a copy of the state. Where a parameter has no `step`, as in Apex's, it takes its group's."""
        if {"state", "param_groups"} <= state_dict.keys():  # the core refuses any other
            state, groups = {**state_dict["state"]}, [{**group} for group in state_dict["param_groups"]]
            for group in groups:
                step = group.pop("step", None)
                for key in group["params"]:
                    if "exp_avg" in state.get(key, {}):
                        state[key] = {"step": step, **state[key]}
            state_dict = {**state_dict, "state": state, "param_groups": groups}
        super().load_state_dict(state_dict)


class FusedSGD(_Nvidia, SGD):
    """NVIDIA's SGD. With `wd_after_momentum` the decay stays out of the momentum.

    `materialize_master_grads` chooses among Apex's implementations, and changes nothing here.
    """

    _attributes = "wd_after_momentum", "materialize_master_grads", "set_grad_none"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        wd_after_momentum: bool = False,
        materialize_master_grads: bool = True,
        set_grad_none: bool = False,
    ) -> None:
        self.wd_after_momentum, self.set_grad_none = wd_after_momentum, set_grad_none
        self.materialize_master_grads = materialize_master_grads
        super().__init__(params, lr, momentum, dampening, weight_decay, nesterov)

    def _rule_options(self, groups: list[Group]) -> list[Group]:
        if not self.wd_after_momentum:
            return groups
        return [group | {"decay_after_momentum": True} for group in groups]
