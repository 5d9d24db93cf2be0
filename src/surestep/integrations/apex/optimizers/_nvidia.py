"""NVIDIA's optimizers."""

from __future__ import annotations

from functools import wraps
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from surestep import SGD, Adam
from surestep.host_api import HALF, Fused, Group, check_range, with_l2
from surestep.integrations.apex.optimizers._parts import (
    ADAM_MOMENTS,
    REQUIRED,
    ApexRule,
    Moments,
    Options,
    RatesInGroups,
    averages,
    clipped,
    corrections,
    trust_ratio,
)


class _Nvidia(Optimizer):
    """Apex keeps some options on the optimizer, so no checkpoint has a say in them."""

    set_grad_none: bool
    _attributes: tuple[str, ...] = ()

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        super().zero_grad(self.set_grad_none if set_to_none is None else set_to_none)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {name: getattr(self, name) for name in self._attributes}


class _NvidiaRule(_Nvidia, ApexRule):
    @property
    def set_grad_none(self) -> bool:
        return bool(self.defaults["set_grad_none"])

    @set_grad_none.setter
    def set_grad_none(self, value: bool) -> None:
        self.defaults["set_grad_none"] = value


class _GroupSteps(Fused):
    """Apex counts steps in the groups."""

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
            state = {key: {**entry} for key, entry in state_dict["state"].items()}
            groups = [{**group} for group in state_dict["param_groups"]]
            for group in groups:
                entries = [state.get(key, {}) for key in group["params"]]
                self._take_from_group(group, [entry for entry in entries if "exp_avg" in entry])
            state_dict = {**state_dict, "state": state, "param_groups": groups}
        super().load_state_dict(state_dict)

    def _take_from_group(self, group: Group, entries: list[dict[str, Any]]) -> None:
        """Move the state that a saved group holds into the entries of its updated parameters."""
        step = group.pop("step", None)
        for entry in entries:
            entry.setdefault("step", step)


class FusedAdam(_Nvidia, _GroupSteps, Adam):
    """NVIDIA's Adam, whose decay is decoupled unless `adam_w_mode` is off.

    Half parameters get fp32 masters from `master_weights`, or from amp's O2. With `max_grad_norm` or
    `eps_inside_sqrt`, which only its predecessor has, you get that: `contrib.optimizers.FusedAdam`.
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

    @wraps(__init__)  # type: ignore[misc]  # for those who read the signature of the class
    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        if cls is FusedAdam and kwargs.keys() & {"max_grad_norm", "eps_inside_sqrt"}:
            return EarlyFusedAdam(*args, **kwargs)
        return super().__new__(cls)

    def _rule_options(self, groups: list[Group]) -> list[Group]:
        groups = list(map(dict.copy, groups))
        for group in groups:
            group["decoupled_weight_decay"] = self.adam_w_mode
            group["uncorrected"] = not group.get("bias_correction", True)  # absent during the constructor
        return groups


class EarlyFusedAdam(ApexRule):
    """NVIDIA's Adam until 2019. It clips each group by its own norm, and bias-corrects the decay too."""

    options = {
        "lr": 1e-3,
        "bias_correction": True,
        "betas": (0.9, 0.999),
        "eps": 1e-8,
        "eps_inside_sqrt": False,
        "weight_decay": 0.0,
        "max_grad_norm": 0.0,
        "amsgrad": False,
        "use_mt": False,  # it chooses among Apex's implementations
    }
    moment_kinds = ADAM_MOMENTS

    _signature_option = "betas"

    @staticmethod
    def update(weight: Tensor, gradient: Tensor, state: Moments, group: Options, step: float) -> Tensor:
        if group["clips"]:
            gradient = clipped(gradient, group["max_grad_norm"], eps=1e-6)
        mean, square = averages(gradient, state, group["betas"])
        root = (square + group["eps"]).sqrt() if group["eps_inside_sqrt"] else square.sqrt() + group["eps"]
        first, second = corrections(group, step)
        rate: float = group["lr"] * second / first
        return weight - with_l2(mean / root, weight, group["weight_decay"]) * rate

    def _rule_options(self, groups: list[Group]) -> list[Group]:
        return [group | {"clips": bool(group["max_grad_norm"] > 0)} for group in groups]

    def _norm_pools(self) -> list[int] | None:
        clips = any(group["max_grad_norm"] > 0 for group in self.param_groups)
        return list(range(len(self.param_groups))) if clips else None


class FusedSGD(_Nvidia, RatesInGroups, SGD):
    """NVIDIA's SGD. With `wd_after_momentum` the decay stays out of the momentum.

    `materialize_master_grads` chooses among Apex's implementations, and changes nothing here.
    """

    _attributes = "wd_after_momentum", "materialize_master_grads", "set_grad_none"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = REQUIRED,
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


class FusedLAMB(_NvidiaRule, _GroupSteps):
    """NVIDIA's LAMB. It first clips all its gradients to a joint norm of `max_grad_norm`, unless that is 0.

    A group without decay gets no trust ratio, unless `use_nvlamb`.
    """

    options = {
        "lr": 1e-3,
        "bias_correction": True,
        "betas": (0.9, 0.999),
        "eps": 1e-6,
        "weight_decay": 0.01,
        "amsgrad": False,
        "adam_w_mode": True,
        "grad_averaging": True,
        "set_grad_none": True,
        "max_grad_norm": 1.0,
        "use_nvlamb": False,
    }
    moment_kinds = ADAM_MOMENTS

    _signature_option = "grad_averaging"

    @staticmethod
    def update(weight: Tensor, gradient: Tensor, state: Moments, group: Options, step: float) -> Tensor:
        lr, decay, decoupled = group["lr"], group["weight_decay"], group["adam_w_mode"]
        if group["max_grad_norm"]:
            gradient = clipped(gradient, group["max_grad_norm"])
        if not decoupled:
            gradient = with_l2(gradient, weight, decay)
        mean, square = averages(gradient, state, group["betas"], group["grad_averaging"])
        first, second = corrections(group, step)
        change: Tensor = mean / (square.sqrt() + group["eps"] * second) * (second / first)
        if decoupled:
            change = with_l2(change, weight, decay)
        rate: float | Tensor = trust_ratio(weight.norm(), change) * lr if group["use_nvlamb"] or decay else lr
        return weight - change * rate

    def _check(self, group: Group) -> None:
        super()._check(group)
        check_range("max_grad_norm", min(group["max_grad_norm"] or 0, 1))  # it may be infinite

    def _rule_options(self, groups: list[Group]) -> list[Group]:
        """As in Apex, the constructor's limit holds for every group."""
        return [group | {"max_grad_norm": self.defaults["max_grad_norm"]} for group in groups]

    def _norm_pools(self) -> list[int] | None:
        return [0] * len(self.param_groups) if self.defaults["max_grad_norm"] else None


class FusedNovoGrad(_NvidiaRule, _GroupSteps):
    """NVIDIA's NovoGrad. Despite its name, `exp_avg_sq` is a tensor's running gradient norm."""

    options = {
        "lr": 1e-3,
        "bias_correction": True,
        "betas": (0.9, 0.999),
        "eps": 1e-8,
        "weight_decay": 0.0,
        "amsgrad": False,
        "reg_inside_moment": False,
        "grad_averaging": True,
        "norm_type": 2,
        "init_zero": False,
        "set_grad_none": True,
    }
    moment_kinds = {"exp_avg": "signed", "exp_avg_sq": "scalar"}

    _signature_option = "init_zero"

    @staticmethod
    def update(weight: Tensor, gradient: Tensor, state: Moments, group: Options, step: float) -> Tensor:
        lr: float = group["lr"]
        (beta1, beta2), decay = group["betas"], group["weight_decay"]
        kept = beta2 if group["init_zero"] else beta2 * (step > 1)
        norm = (state["exp_avg_sq"].square() * kept + gradient.norm().square() * (1 - kept)).sqrt()
        state["exp_avg_sq"] = norm
        first, second = corrections(group, step)
        shrink, share = 1 / (norm / second + group["eps"]), 1 - beta1 if group["grad_averaging"] else 1.0
        if group["reg_inside_moment"]:
            state["exp_avg"] = state["exp_avg"] * beta1 + with_l2(gradient * shrink, weight, decay) * share
            return weight - state["exp_avg"] * (lr / first)
        state["exp_avg"] = state["exp_avg"] * beta1 + gradient * share
        return weight - with_l2(state["exp_avg"] * (shrink / first), weight, decay) * lr

    def _check(self, group: Group) -> None:
        super()._check(group)
        if group["norm_type"] != 2:
            raise ValueError(f"norm_type={group['norm_type']!r}: our kernels take only the 2-norm; use 2")

    def _state_dict(self, decode: bool) -> dict[str, Any]:
        """As in Apex each group has the norms too: a vector for half parameters, then one for the others."""
        packed = super()._state_dict(decode)
        for group, own in zip(packed["param_groups"], self.param_groups, strict=True):
            half: list[Tensor] = []
            full: list[Tensor] = []
            for key, param in zip(group["params"], own["params"], strict=True):
                if "exp_avg_sq" in (entry := packed["state"].get(key, {})):
                    narrow = param.dtype in HALF and "master" not in entry
                    (half if narrow else full).append(entry["exp_avg_sq"].cpu())
            if half or full:
                group["exp_avg_sq"] = [torch.tensor(norms, device="cpu") for norms in (half, full)]
        return packed

    def _take_from_group(self, group: Group, entries: list[dict[str, Any]]) -> None:
        super()._take_from_group(group, entries)
        vectors = group.pop("exp_avg_sq", None)
        if vectors is None or all("exp_avg_sq" in entry for entry in entries):
            return
        for narrow, norms in zip((True, False), vectors, strict=True):
            owners = [entry for entry in entries if (entry["exp_avg"].dtype in HALF) == narrow]
            if len(owners) != len(norms):
                raise ValueError(f"state_dict: a group has {len(norms)} norms for {len(owners)} parameters")
            for entry, norm in zip(owners, norms, strict=True):
                entry["exp_avg_sq"] = norm


class FusedAdagrad(_NvidiaRule):
    """NVIDIA's Adagrad, whose decay is decoupled with `adagrad_w_mode`."""

    options = {"lr": 1e-2, "eps": 1e-10, "weight_decay": 0.0, "set_grad_none": True, "adagrad_w_mode": False}
    moment_kinds = {"sum": "positive"}

    _saves_step = False

    @staticmethod
    def update(weight: Tensor, gradient: Tensor, state: Moments, group: Options, step: float) -> Tensor:
        lr: float = group["lr"]
        if group["adagrad_w_mode"]:
            weight = weight * (1 - lr * group["weight_decay"])
        else:
            gradient = with_l2(gradient, weight, group["weight_decay"])
        state["sum"] = state["sum"] + gradient.square()
        change: Tensor = gradient / (state["sum"].sqrt() + group["eps"])
        return weight - change * lr
