"""Apex's two classes named `FP16_Optimizer`, as `amp.scale_loss` around a model that its script has cast."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from surestep import CheckpointError
from surestep.host_api import HALF, laid_out_like, positive
from surestep.integrations.apex import amp, apex_C
from surestep.integrations.apex._amp_state import LossScaler
from surestep.integrations.apex._driver import Driver, check, driver_of
from surestep.integrations.apex._larc import shared
from surestep.integrations.apex._options import options_for, scale_rule


class _Wrapper:
    _dynamic: ClassVar[Mapping[str, Any]]  # the defaults of `dynamic_loss_args`

    param_groups, state, defaults = (
        shared("optimizer", name) for name in ("param_groups", "state", "defaults")
    )

    def __init__(
        self,
        init_optimizer: Optimizer,
        static_loss_scale: float = 1.0,
        dynamic_loss_scale: bool = False,
        dynamic_loss_args: Mapping[str, Any] | None = None,
        verbose: bool = True,
    ) -> None:
        given = {**self._dynamic, **(dynamic_loss_args or {})}
        if unknown := given.keys() - self._dynamic.keys():
            raise ValueError(f"dynamic_loss_args has {min(unknown)!r}; it takes {', '.join(self._dynamic)}")
        options = options_for("O2", loss_scale="dynamic" if dynamic_loss_scale else static_loss_scale)
        shape = {
            "dynamic_init_scale": given["init_scale"],
            "scale_window": given["scale_window"],
            "scale_growth_factor": given["scale_factor"],
            "scale_backoff_factor": 1 / positive("scale_factor", given["scale_factor"]),
        }
        rule = scale_rule(options, given["min_loss_scale"], given["max_loss_scale"], shape)
        self.optimizer, self.loss_scaler, self.verbose = init_optimizer, LossScaler(rule), verbose
        self.dynamic_loss_scale, self.overflow = bool(dynamic_loss_scale), False
        self._driver = driver_of(init_optimizer) or Driver(init_optimizer)
        self._driver.configure(nn.Module(), options, [self.loss_scaler], alone=True)

    @property
    def loss_scale(self) -> float:
        return self.loss_scaler.loss_scale()

    @loss_scale.setter
    def loss_scale(self, value: float) -> None:
        self.loss_scaler._loss_scale = value

    cur_scale = loss_scale

    def _backward(self, loss: Tensor, retain_graph: bool = False) -> None:
        self._driver.forget_overflow()  # if the script left out `step`, `.grad` says whether it counts
        with amp.scale_loss(loss, self.optimizer, delay_unscale=True) as scaled:
            scaled.backward(retain_graph=retain_graph)

    def _unscale(self) -> None:
        driver = self._driver
        if not driver.pending:  # the script has scaled the loss itself, or given it to another optimizer
            driver.assume_scaled(self.loss_scaler)
        driver.gradients.unscale()
        if driver.unchecked is not None:
            check([driver], self.loss_scaler)
            self.overflow = driver.skipping

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update, unless a gradient has overflowed. A closure is called once, and calls `backward`."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self._unscale()
        self.optimizer.step()
        return loss

    def _zero_grad(self, set_to_none: bool) -> None:
        Optimizer.zero_grad(self.optimizer, set_to_none)  # an old subclass's takes no argument
        self._driver.pending = 0

    def _groups(self, wanted: Callable[[Tensor], bool]) -> list[list[Tensor]]:
        return [list(filter(wanted, group["params"])) for group in self.param_groups]

    def _values(self, groups: list[list[Tensor]]) -> list[list[Tensor]]:
        adapter = self._driver.adapter()
        return [[adapter.full_value(param).float() for param in group] for group in groups]

    def _load(
        self, inner: dict[str, Any], scale: Any, streak: Any, masters: list[tuple[Tensor, Tensor]]
    ) -> None:
        saved = {"loss_scale": positive("loss_scale", scale), "unskipped": int(streak)}
        self.optimizer.load_state_dict(inner)
        self.loss_scaler.load(saved)
        adapter = self._driver.adapter()
        for param, master in masters:
            if param.dtype in HALF and param.requires_grad:
                adapter.set_master(param, laid_out_like(param, master, copy=True))


def _paired(groups: list[list[Tensor]], saved: list[list[Tensor]]) -> list[tuple[Tensor, Tensor]]:
    ours, theirs = ([[each.shape for each in group] for group in side] for side in (groups, saved))
    if ours != theirs:
        raise CheckpointError(
            "state_dict: its masters do not have the shapes of this optimizer's parameters; "
            "build the optimizer on the same model, cast in the same way"
        )
    return [pair for both in zip(groups, saved, strict=True) for pair in zip(*both, strict=True)]


def _require(state_dict: Mapping[str, Any], *keys: str) -> None:
    if missing := [key for key in keys if key not in state_dict]:
        raise CheckpointError(
            f"state_dict: it has no {missing[0]!r}; fp16_utils and optimizers each have an FP16_Optimizer, "
            "which loads only what its own state_dict() gave"
        )


def _is_trained_half(param: Tensor) -> bool:
    return param.requires_grad and param.dtype in HALF


class FP16_Optimizer(_Wrapper):
    """That of `apex.fp16_utils`: masters and a loss scale. `backward` unscales and checks."""

    _dynamic: ClassVar[Mapping[str, Any]] = {
        "init_scale": 2.0**16,
        "scale_factor": 2.0,
        "scale_window": 2000,
        "min_loss_scale": None,
        "max_loss_scale": 2.0**24,
    }

    def zero_grad(self, set_grads_to_None: bool = False) -> None:
        self._zero_grad(set_grads_to_None)

    def backward(self, loss: Tensor, update_master_grads: bool = True, retain_graph: bool = False) -> None:
        self._backward(loss, retain_graph)
        if update_master_grads:
            self._unscale()

    def update_master_grads(self) -> None:
        """Make `.grad` the true gradient, set `overflow`, and move the scale."""
        self._unscale()

    def clip_master_grads(self, max_norm: float, norm_type: float = 2) -> Tensor | int:
        """Clip the gradients by their joint norm, and return it. After an overflow it returns -1."""
        self._unscale()
        return (
            -1 if self.overflow else nn.utils.clip_grad_norm_(self._driver.parameters(), max_norm, norm_type)
        )

    def inspect_master_grad_data(self) -> list[list[Tensor | None]] | None:
        """Each group's gradients. After an overflow it returns None."""
        return None if self.overflow else [[p.grad for p in group["params"]] for group in self.param_groups]

    def state_dict(self) -> dict[str, Any]:
        """It has Apex's keys. Its `loss_scaler` is a dict, so that `torch.load` needs no trust."""
        return {
            "loss_scaler": self.loss_scaler.state(),
            "dynamic_loss_scale": self.dynamic_loss_scale,
            "overflow": self.overflow,
            "first_closure_call_this_step": True,
            "optimizer_state_dict": self.optimizer.state_dict(),
            "fp32_from_fp16": self._values(self._groups(_is_trained_half)),
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Load ours or Apex's. A static scale is an argument, and stays."""
        _require(state_dict, "loss_scaler", "optimizer_state_dict", "fp32_from_fp16")
        scaler = state_dict["loss_scaler"]
        if not isinstance(scaler, Mapping):
            scaler = {"loss_scale": scaler.loss_scale(), "unskipped": scaler._unskipped}
        masters = _paired(self._groups(_is_trained_half), state_dict["fp32_from_fp16"])
        self._load(state_dict["optimizer_state_dict"], scaler["loss_scale"], scaler["unskipped"], masters)


class FusedFP16Optimizer(_Wrapper):
    """The `FP16_Optimizer` of `apex.optimizers` and `apex.contrib.optimizers`. `step` unscales and checks."""

    _dynamic: ClassVar[Mapping[str, Any]] = {
        **FP16_Optimizer._dynamic,
        "scale_window": 1000,
        "min_loss_scale": 1,
    }

    cur_iter = 0

    def zero_grad(self, set_grads_to_None: bool = True) -> None:
        self._zero_grad(set_grads_to_None)

    def backward(self, loss: Tensor) -> None:
        self._backward(loss)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = super().step(closure)
        self.cur_iter += 1
        return loss

    def state_dict(self) -> dict[str, Any]:
        state = {
            "dynamic_loss_scale": self.dynamic_loss_scale,
            "cur_scale": self.loss_scale,
            "cur_iter": self.cur_iter,
            "optimizer_state_dict": self.optimizer.state_dict(),
            "fp32_groups": self._values([group["params"] for group in self.param_groups]),
        }
        if rule := self.loss_scaler.scaler.rule:
            state["last_overflow_iter"] = self.cur_iter - 1 - self.loss_scaler._unskipped
            state |= {"scale_factor": rule.growth_factor, "scale_window": rule.growth_interval}
        return state

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Load ours or Apex's, also from the time when it kept each group as one vector."""
        _require(state_dict, "cur_scale", "cur_iter", "optimizer_state_dict")
        groups, inner = [group["params"] for group in self.param_groups], state_dict["optimizer_state_dict"]
        if (flats := state_dict.get("fp32_groups_flat")) is None:
            _require(state_dict, "fp32_groups")
            masters = state_dict["fp32_groups"]
        elif [len(flat) for flat in flats] == [sum(map(Tensor.numel, group)) for group in groups]:
            masters, inner = list(map(apex_C.unflatten, flats, groups)), _unflattened(inner, groups)
        else:
            masters = []  # which is refused below
        done = int(state_dict["cur_iter"])
        streak = (done - 1 - state_dict.get("last_overflow_iter", -1)) % state_dict.get("scale_window", 1)
        self._load(inner, state_dict["cur_scale"], streak, _paired(groups, masters))
        self.cur_iter = done


def _unflattened(packed: dict[str, Any], groups: list[list[Tensor]]) -> dict[str, Any]:
    """A state dict with one vector for each group, as one with an entry for each parameter."""

    def entries(entry: dict[str, Any], params: list[Tensor]) -> Iterator[dict[str, Any]]:
        vectors = [key for key, value in entry.items() if isinstance(value, Tensor) and value.ndim]
        parts = {key: apex_C.unflatten(entry[key], params) for key in vectors}
        return (entry | {key: parts[key][at] for key in vectors} for at in range(len(params)))

    state: list[dict[str, Any]] = []
    saved_groups = []
    for saved, params in zip(packed["param_groups"], groups, strict=True):
        saved_groups.append(saved | {"params": list(range(len(state), len(state) + len(params)))})
        state += entries(packed["state"].get(saved["params"][0], {}), params)
    return {"state": dict(enumerate(state)), "param_groups": saved_groups}
