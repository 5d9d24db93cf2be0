"""fp32 masters, and so fp32 state, for the half parameters of a foreign optimizer."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from surestep.common.dtypes import HALF
from surestep.common.names import group_names
from surestep.common.torch_private import load_state_dict_hooks, state_dict_hooks
from surestep.kernels.formats import healed
from surestep.optim.base import (
    MASTER,
    MasterOptimizer,
    StepRequest,
    check_shape,
    laid_out_like,
    optimizer_list,
    parameters,
    refuse_shared,
    saved_entries,
)
from surestep.optim.interception import own_method

# An optimizer that is wrapped again, by a second stepper, must go on from the same masters.
_masters_of: WeakKeyDictionary[Optimizer, dict[Tensor, Tensor]] = WeakKeyDictionary()


def widen_state(optimizer: Optimizer, params: Iterable[Tensor]) -> None:
    """Take to fp32 the state that a foreign optimizer made while these parameters were half."""
    for param in params:
        state = optimizer.state.get(param, {})
        state.update({k: v.float() for k, v in state.items() if isinstance(v, Tensor) and v.dtype in HALF})


def _widen_half_state(optimizer: Optimizer) -> None:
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
        _widen_half_state(optimizer)
        self.__setstate__({"optimizer": optimizer, "_masters": _masters_of.get(optimizer, {})})

    optimizer: Optimizer
    _masters: dict[Tensor, Tensor]

    def __getstate__(self) -> dict[str, Any]:
        return {"optimizer": self.optimizer, "_masters": self._masters}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # makes the hooks; `Optimizer.__init__` would make groups as well
        _masters_of[self.optimizer] = self._masters
        self.optimizer.register_load_state_dict_post_hook(_widen_half_state)  # its own load narrows the state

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
        """The `train` and `eval` of a schedule-free optimizer, which write the weights, on the masters."""
        if name not in ("train", "eval"):
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}; try its .optimizer")
        method = getattr(self.optimizer, name)
        return lambda: self._write(method, list(self._masters))

    def __repr__(self) -> str:
        return f"MasterWeights({self.optimizer!r})"

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optimizer.add_param_group({**param_group})

    def _master(self, param: Tensor) -> Tensor | None:
        return self._masters.get(param)

    def _set_master(self, param: Tensor, master: Tensor | None) -> None:
        if master is None:
            self._masters.pop(param, None)
            return
        # To the inner optimizer it is the parameter, with any attributes that it was marked with.
        self._masters[param] = nn.Parameter(master)
        vars(self._masters[param]).update(vars(param))

    def _stand_in(self, param: Tensor) -> Tensor:
        """The master of a half parameter, made now if it has none, and moved if the parameter has moved."""
        master = self._masters.get(param)
        fitting = laid_out_like(param, param if master is None or master.shape != param.shape else master)
        if fitting is not master:
            self._set_master(param, fitting)
        return self._masters[param]

    @contextmanager
    def _standing_in(self, params: list[Tensor]) -> Iterator[list[Tensor]]:
        # Swapping `.data` instead would make autograd drop the hooks that DDP has on the parameters.
        masters = list(map(self._stand_in, params))
        self._swap(params, masters)
        try:
            yield masters
        finally:
            self._swap(masters, params)

    def _swap(self, old: list[Tensor], new: list[Tensor]) -> None:
        replacement = dict(zip(map(id, old), new, strict=True))
        # A wrapper such as Lookahead holds another optimizer, with a state of its own.
        wrapped = [each for each in vars(self.optimizer).values() if isinstance(each, Optimizer)]
        for optimizer in self.optimizer, *wrapped:
            for group in optimizer.param_groups:
                group["params"][:] = [replacement.get(id(param), param) for param in group["params"]]
            for before, after in zip(old, new, strict=True):
                if before in optimizer.state:
                    optimizer.state[after] = optimizer.state.pop(before)

    @torch.no_grad()
    def _write(self, change: Callable[[], Any], params: list[Tensor]) -> None:
        """Let `change` work on the masters of these parameters, then round them into the weights."""
        with self._standing_in(params) as masters:
            for master, param in zip(masters, params, strict=True):
                healed(master, param, out=master)
            change()
        if params:
            torch._foreach_copy_(params, masters)

    def _update(self, request: StepRequest) -> None:
        held = self._widened(request.held)
        params = [param for param in parameters(self) if param.dtype in HALF and id(param) in held]
        try:
            for param in params:
                self._stand_in(param).grad = held[id(param)]
            self._write(self.optimizer.step, params)
        finally:
            for master in self._masters.values():
                master.grad = None

    def state_dict(self) -> dict[str, Any]:
        """The inner optimizer's state dict. A half parameter's entry also has its `master`."""
        before, after = state_dict_hooks(self)
        for hook in before:
            hook(self)
        with self._standing_in(list(self._masters)):
            packed: dict[str, Any] = own_method(self.optimizer, "state_dict")()
        keys = [key for group in packed["param_groups"] for key in group["params"]]
        for key, param in zip(keys, parameters(self), strict=True):
            if param in self._masters:
                packed["state"][key] = {**packed["state"].get(key, {}), MASTER: self._masters[param].detach()}
        for hook in after:
            packed = hook(self, packed) or packed
        return packed

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a copy of the state. Half parameters get it in fp32, whatever it was saved in."""
        before, after = load_state_dict_hooks(self)
        packed = {**state_dict}
        for hook in before:
            packed = hook(self, packed) or packed
        masters = {}
        for name, param, _, saved in saved_entries(self, packed):
            if param.dtype in HALF and (param.requires_grad or MASTER in saved):
                check_shape(name, MASTER, saved.get(MASTER, param), param)
                masters[param] = laid_out_like(param, saved.get(MASTER, param), copy=True)
        rest = {key: _without_master(entry) for key, entry in packed["state"].items()}
        with self._standing_in(list(masters)):
            _load(self.optimizer, {**packed, "state": deepcopy({k: v for k, v in rest.items() if v != {}})})
        self._masters.clear()
        for param, master in masters.items():
            self._set_master(param, master)
        for hook in after:
            hook(self)


def _load(optimizer: Optimizer, packed: dict[str, Any]) -> None:
    """Load a state of the optimizer's own kind, or nothing. torch takes any, and fails at the next step."""
    state, groups = optimizer.state, optimizer.param_groups
    refusal = (
        f"state_dict: it has no {{}}, so it is not the state of {type(optimizer).__name__}; "
        "load it into the kind of optimizer that saved it"
    )
    try:
        own_method(optimizer, "load_state_dict")(packed)
        # Only now, since loading fills in the options that an older state lacks.
        own, loaded = groups[0].keys(), optimizer.param_groups[0].keys()
        if (lacking := (own & optimizer.defaults.keys()) - loaded) and loaded - own:
            raise ValueError(refusal.format(repr(min(lacking))))
    except Exception as error:
        optimizer.state, optimizer.param_groups = state, groups
        if isinstance(error, KeyError):
            raise ValueError(refusal.format(error)) from error
        raise


def _without_master(entry: Any) -> Any:
    return {key: value for key, value in entry.items() if key != MASTER} if isinstance(entry, dict) else entry
