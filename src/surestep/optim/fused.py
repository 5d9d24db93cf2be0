"""The optimizer that Adam and SGD share. They add only their options, and their rule's coefficients."""

from __future__ import annotations

import math
from collections.abc import Sequence
from copy import deepcopy
from typing import Any, ClassVar

import torch
from torch import Tensor

from surestep import shards
from surestep.kernels.records import WEIGHT, Decision
from surestep.optim.base import MASTER, Keeper, Order, check_shape, laid_out_like, parameters, saved_entries
from surestep.optim.plan import Plan, Prepared, State
from surestep.sums import Held, gradients_of

Group = dict[str, Any]

_STORAGE = {"master": ("fp32",), "moments": ("fp32",)}
_UNGUARDED = torch.tensor(Decision(), dtype=torch.float64, device="cpu")


def check_range(name: str, value: Any, below: float = math.inf) -> None:
    """Refuse an option that is not a number, or a one-element tensor, from 0 up to `below`."""
    try:
        fits = not isinstance(value, str) and 0 <= float(value) < below
    except (TypeError, ValueError, RuntimeError):
        fits = False
    if not fits:
        bounds = "finite and not negative" if below == math.inf else f"at least 0 and below {below:g}"
        raise ValueError(f"{name}={value!r}: must be one number, {bounds}")


def _check_storage(group: Group) -> None:
    for option, values in _STORAGE.items():
        if group[option] not in values:
            raise ValueError(
                f"{option}={group[option]!r}: not available; use {' or '.join(map(repr, values))}"
            )


class Fused(Keeper):
    _rule: ClassVar[str]
    _signature_option: ClassVar[str]  # an option that only the groups of this rule have
    _takes_sparse: ClassVar[bool] = False
    _saves_step: ClassVar[bool] = True  # whether the torch namesake counts steps
    _checked_storage: Sequence[Any] = ()

    def __init__(self, params: Any, defaults: Group) -> None:
        self._check(defaults)
        self._plan = Plan(self._rule, self._takes_sparse)
        super().__init__(params, defaults)

    def _moments(self, group: Group) -> tuple[str, ...]:
        """The keys of the moments that a group's parameters keep, in the rule's order."""
        raise NotImplementedError

    def _row(self, group: Group) -> Sequence[float]:
        """A group's coefficients, as the fields of the rule's row. A plain tuple is quicker to make."""
        raise NotImplementedError

    def _check(self, group: Group) -> None:
        check_range("lr", group["lr"])
        check_range("weight_decay", group["weight_decay"])
        if group["differentiable"]:
            raise ValueError("differentiable=True: autograd cannot see a fused update; use torch's optimizer")
        _check_storage(group)

    def add_param_group(self, param_group: Group) -> None:
        if not isinstance(param_group, dict):
            raise TypeError(f"a parameter group must be a dict, not a {type(param_group).__name__}")
        group = {**param_group}  # torch would fill its defaults into the caller's
        self._check({**self.defaults, **group})
        if "param_names" in group:
            group["param_names"] = list(group["param_names"])
        if not isinstance(group["params"], Tensor | set):
            group["params"] = list(group["params"])
            _refuse_repeats(group, len(self.param_groups))
        super().add_param_group(group)

    def _prepare(self, held: Held) -> Prepared:
        """The tables of the next update. This makes missing state, and raises before anything has moved."""
        params = parameters(self)
        storage = [(len(g["params"]), self._moments(g), g["master"], g["moments"]) for g in self.param_groups]
        if storage != self._checked_storage:  # a group may have been written to since it was added
            for group in self.param_groups:
                _check_storage(group)
            self._checked_storage = storage
        return self._plan.tables(self, params, gradients_of(params, held), storage)

    def _update(self, order: Order) -> None:
        self._apply(self._prepare(order.held), _UNGUARDED if order.decision is None else order.decision)

    def _apply(self, prepared: Prepared, decision: Tensor) -> None:
        rows = list(map(self._row, self.param_groups))
        for table, layout in prepared.tables:
            torch.autograd.graph.increment_version(table.column(WEIGHT))  # it cannot see a kernel's writes
            table.shape.backend.apply(table, layout, rows, decision)

    def _master(self, param: Tensor) -> Tensor | None:
        master: Tensor | None = self.state.get(param, {}).get(MASTER)
        return master

    def _set_master(self, param: Tensor, master: Tensor | None) -> None:
        if master is not None:
            self.state[param][MASTER] = master
        elif param in self.state:
            self.state[param].pop(MASTER, None)

    def _exported(self, state: State) -> State:
        if "step" not in state:  # not made by an update of ours
            return {**state}
        step = float(state["step"])
        if not step:  # made for an update that was then skipped
            return {MASTER: state[MASTER]} if MASTER in state else {}
        entry = {key: value for key, value in state.items() if key != "step"}
        return (
            {"step": torch.tensor(step, dtype=torch.float32, device="cpu"), **entry}
            if self._saves_step
            else entry
        )

    def state_dict(self) -> dict[str, Any]:
        """The state in torch's layout. A half parameter's entry also has its `master`."""

        def export(_: Any, packed: dict[str, Any]) -> None:
            entries = ((key, self._exported(state)) for key, state in packed["state"].items())
            params = parameters(self)
            packed["state"] = {key: shards.exported(params[key], entry) for key, entry in entries if entry}

        with self.register_state_dict_post_hook(export, prepend=True):
            return super().state_dict()

    def _imported_group(self, own: Group, saved: Group) -> Group:
        """Saved options over ours. How the state is stored stays our choice."""
        if self._signature_option not in saved:
            raise ValueError(
                f"state_dict: its groups have no {self._signature_option!r}, so it is not the state of "
                f"{type(self).__name__}; load it into the kind of optimizer that saved it"
            )
        group = {**own, **saved, **{option: own[option] for option in _STORAGE}}
        self._check(group)
        return group

    def _imported(self, name: str, param: Tensor, group: Group, saved: State) -> State:
        saved = {key: value for key, value in saved.items() if value is not None}
        moments = self._moments(group)
        started = not saved.keys().isdisjoint({"step", *moments})
        if self._saves_step and started and not saved.keys() >= {"step", *moments}:
            missing = ", ".join(sorted({"step", *moments} - saved.keys()))
            raise ValueError(f"state_dict: {name} has no {missing}; another kind of optimizer saved it")
        state = {}
        for key, value in saved.items():
            if key in (MASTER, *moments):
                check_shape(name, key, value, param)
                state[key] = laid_out_like(param, value, copy=True)
            else:
                state[key] = (
                    value.to(param.device, copy=True) if isinstance(value, Tensor) else deepcopy(value)
                )
        if started:  # SGD needs to know only that the first step is behind it
            state["step"] = torch.full(
                (), float(saved.get("step", 1)), dtype=torch.float32, device=param.device
            )
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a copy of the state, ours or the torch namesake's. On an error nothing has changed."""
        states: dict[Tensor, State] = {}

        # torch would cast the state to the parameters' dtypes, so it gets to load the groups only.
        def take(_: Any, packed: dict[str, Any]) -> dict[str, Any]:
            entries = list(saved_entries(self, packed))
            groups = list(map(self._imported_group, self.param_groups, packed["param_groups"]))
            for name, param, number, saved in entries:
                saved = shards.imported(param, saved)
                states[param] = self._imported(name, shards.local(param), groups[number], saved)
            return {"state": {}, "param_groups": groups}

        with (
            self.register_load_state_dict_pre_hook(take),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(states), prepend=True),
        ):
            super().load_state_dict(state_dict)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._plan = Plan(self._rule, self._takes_sparse)


def _refuse_repeats(group: Group, number: int) -> None:
    seen: set[int] = set()
    for index, entry in enumerate(group["params"]):
        name, param = entry if isinstance(entry, tuple) else (f"parameter {index}", entry)
        if id(param) in seen:
            name = group["param_names"][index] if "param_names" in group else name
            raise ValueError(f"group {number} lists {name} twice, so it would be updated twice; list it once")
        seen.add(id(param))
