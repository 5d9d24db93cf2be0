"""The base of our optimizers. A subclass adds only its options, its moments and its update rule."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from copy import deepcopy
from functools import partial
from itertools import compress
from numbers import Real
from types import MappingProxyType
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from surestep.common.dtypes import wide
from surestep.common.names import group_names
from surestep.errors import printable
from surestep.kernels.records import WEIGHT, Decision, Moments, Options
from surestep.kernels.tracing.formula import Groups
from surestep.kernels.tracing.rule import Rule
from surestep.optim import storage
from surestep.optim.averaging import Averaging, Stored
from surestep.optim.base import MASTER, MasterOptimizer, StepRequest, check_shape, parameters, saved_entries
from surestep.optim.gradients import Held, gradients_of
from surestep.optim.plan import Plan, Prepared
from surestep.optim.storage import RESIDUE, SEED, State
from surestep.parallel import shards
from surestep.parallel.ranks import ALONE, Ranks

Group = dict[str, Any]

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


class Fused(MasterOptimizer):
    """Runs `update` as one fused kernel. docs/custom.md says what a rule may do."""

    moment_kinds: ClassVar[Mapping[str, str]] = {}  # "signed", "positive" or "scalar", by the state's keys

    _signature_option: ClassVar[str | None] = None  # an option that only this optimizer's saved groups have
    _takes_sparse: ClassVar[bool] = False
    _saves_step: ClassVar[bool] = True  # whether the torch namesake counts steps
    _places: Mapping[int, tuple[int, int]] = MappingProxyType({})  # see `_group_of`

    def __init__(self, params: Any, defaults: Group) -> None:
        self._check(defaults)
        self._reset()
        super().__init__(params, defaults)

    def _reset(self) -> None:
        """Make what is not pickled."""
        storage.check_keys(self.moment_kinds)
        self._rule, self._plan = Rule(type(self).update, self.moment_kinds), Plan(self._takes_sparse)

    @staticmethod
    def update(weight: Tensor, gradient: Tensor, state: Moments, group: Options, step: float) -> Tensor:
        """The update rule: set the moments in `state`, and return the new weight. `step` counts from 1."""
        raise NotImplementedError("a fused optimizer must define update()")

    def _rule_options(self, groups: list[Group]) -> list[Group]:
        """The groups as `update` sees them. A variant of an optimizer overrides this to add options."""
        return groups

    def _norm_pools(self) -> list[int] | None:
        """For a rule that clips: a number for each group. `gradient.norm()` spans those of one number."""
        return None

    def _check(self, group: Group) -> None:
        for option in "lr", "weight_decay":
            check_range(option, group.get(option, 0))
        if group.get("differentiable"):
            raise ValueError("differentiable=True: autograd cannot see a fused update; use torch's optimizer")
        storage.check_options(group)

    def add_param_group(self, param_group: Group) -> None:
        if not isinstance(param_group, dict):
            raise TypeError(f"a parameter group must be a dict, not a {type(param_group).__name__}")
        group = {**param_group}  # torch would fill its defaults into the caller's
        self._check(self.defaults | group)
        self._rule.variants(self._rule_options([self.defaults | group]))  # refuses what no kernel can run
        if "param_names" in group:
            group["param_names"] = list(group["param_names"])
        if not isinstance(group["params"], Tensor | set):
            group["params"] = list(group["params"])
            _refuse_repeats(group, len(self.param_groups))
        super().add_param_group(group)
        if group["master"] == "split" and any(param.dtype == torch.float16 for param in group["params"]):
            self._refuse_fp16(group)

    def _refuse_fp16(self, added: Group) -> None:
        names = group_names(self.param_groups)[-len(added["params"]) :]
        try:
            for name, param in zip(names, added["params"], strict=False):
                if param.requires_grad:
                    storage.check_fits(printable(name), param.dtype, added["master"], "fp32")
        except ValueError:
            self.param_groups.pop()
            raise

    def _prepare(self, held: Held, whole: Optimizer | None = None) -> Prepared:
        """The tables of the next update. This makes missing state, and raises before anything has moved."""
        params, groups = parameters(self), self.param_groups
        variants = self._rule.variants(self._rule_options(groups))
        return self._plan.tables(self, params, gradients_of(params, held), variants, whole or self)

    def _update(self, request: StepRequest) -> None:
        decision = _UNGUARDED if request.decision is None else request.decision
        prepared = self._prepare(request.held, request.whole)
        self._apply(prepared, decision, request.averaging, request.replicas)

    def _apply(
        self,
        prepared: Prepared,
        decision: Tensor,
        averaging: Averaging | None = None,
        replicas: Ranks = ALONE,
    ) -> None:
        options = self._rule_options(self.param_groups)
        tables, rate = prepared.tables, 0.0
        if averaging is not None:
            params = list(compress(parameters(self), prepared.present))
            tables, rate = [averaging.join(*each, params) for each in tables], averaging.rate
        for (table, layout), (variants, pick, wholes) in zip(tables, prepared.groups, strict=True):
            torch.autograd.graph.increment_version(table.column(WEIGHT))  # it cannot see a kernel's writes
            table.shape.backend.apply(table, layout, Groups(variants, pick(options), wholes), decision, rate)

    def _group_of(self, param: Tensor) -> Group:
        """Each parameter's place in the groups is remembered, and found again if they have been edited."""
        with suppress(LookupError):
            number, at = self._places[id(param)]
            if self.param_groups[number]["params"][at] is param:
                return self.param_groups[number]
        self._places = {
            id(each): (number, at)
            for number, group in enumerate(self.param_groups)
            for at, each in enumerate(group["params"])
        }
        return self.param_groups[self._places[id(param)][0]]

    def _check_dtype(self, name: str, param: Tensor, dtype: torch.dtype) -> None:
        storage.check_fits(printable(name), dtype, self._group_of(param)["master"], "fp32")

    def _master(self, param: Tensor) -> Tensor | None:
        return storage.master_of(shards.local(param), self.state.get(param, {}))

    def _stored(self, param: Tensor) -> Stored | None:
        weight, residue = shards.local(param), self.state.get(param, {}).get(RESIDUE)
        fitting = torch.int16, weight.shape
        if residue is None or param.dtype != torch.bfloat16 or (residue.dtype, residue.shape) != fitting:
            return super()._stored(param)
        return Stored("bf16_split", storage.following(weight, residue))

    def _value(self, param: Tensor) -> Tensor:
        master = self._master(param) if RESIDUE in self.state.get(param, {}) else None
        # A split master is never stale.
        return super()._value(param) if master is None else shards.as_shard_of(param, master)

    def _set_master(self, param: Tensor, master: Tensor | None) -> None:
        option = self._group_of(param)["master"]
        if master is not None:
            self._check_dtype("a parameter", param, param.dtype)
        if param in self.state or (master is not None and option != "none"):
            master = None if master is None else shards.local(master)
            storage.put_master(shards.local(param), self.state[param], master, option)

    def _exported(self, name: str, param: Tensor, state: State, decode: bool) -> State:
        entry = {key: value for key, value in state.items() if key != RESIDUE}
        if (master := storage.master_of(shards.local(param), state, "cpu")) is not None:
            entry[MASTER] = master
        if "step" not in state:  # not made by an update of ours
            return entry
        step = float(entry.pop("step"))
        moments = (entry[key] for key in self.moment_kinds if self._saves_step and key in entry)
        # Made for an update that was then skipped. Moments that were loaded with a count of 0 must stay.
        if not step and not any(moment.any() for moment in moments):
            return {} if master is None else {MASTER: master}
        if self._saves_step:  # an option may have switched a moment on since the last update
            variant = self._rule.variant(*self._rule_options([self._group_of(param)]))
            if variant.moments and variant.moments[0][0] not in entry:
                step = 0  # as the next update would set it
            like = dict.fromkeys(dict(variant.moments), shards.local(param).shape)
            for key, shape in (like | dict.fromkeys(dict(variant.scalars), ())).items():
                if key not in entry:
                    entry[key] = torch.zeros(shape, dtype=wide(param.dtype), device=param.device)
        counts = self._saves_step or not decode  # the noise will need it if the layout turns lean later
        decode |= shards.is_sharded(param)  # blocks would not survive another world size
        entry = storage.decoded(name, entry, self.moment_kinds) if decode else storage.portable(entry)
        if SEED in entry:
            entry[SEED] = int(entry[SEED])
        elif not counts:
            return entry
        return {"step": torch.tensor(step, dtype=torch.float32, device="cpu"), **entry}

    def state_dict(self) -> dict[str, Any]:
        """The state in torch's layout. A half parameter's entry also has its `master`.

        What is not stored in fp32 is decoded onto the CPU, one tensor at a time.
        """
        return self._state_dict(decode=True)

    def _state_dict(self, decode: bool) -> dict[str, Any]:
        """Without `decode`, the moments are as they are stored. `load_state_dict` takes that too."""

        def export(_: Any, packed: dict[str, Any]) -> None:
            states = packed["state"]
            for key, (name, param) in enumerate(
                zip(group_names(self.param_groups), parameters(self), strict=True)
            ):
                if key in states:
                    states[key] = shards.exported(param, self._exported(name, param, states[key], decode))
            packed["state"] = {key: entry for key, entry in states.items() if entry != {}}

        with self.register_state_dict_post_hook(export, prepend=True):
            return super().state_dict()

    def _imported_group(self, own: Group, saved: Group) -> Group:
        """Saved options over ours. How the state is stored stays our choice."""
        if self._signature_option and self._signature_option not in saved:
            raise ValueError(
                f"state_dict: its groups have no {self._signature_option!r}, so it is not the state of "
                f"{type(self).__name__}; load it into the kind of optimizer that saved it"
            )
        group = {**own, **saved, **{option: own[option] for option in storage.OPTIONS}}
        # A scheduler may leave a number outside the constructor's range, as OneCycleLR does at its end.
        self._check(
            group
            | {
                key: _unless_finite(group[key], default)
                for key, default in self.defaults.items()
                if key in group
            }
        )
        return group

    def _imported(self, name: str, param: Tensor, group: Group, saved: State, was_split: bool) -> State:
        saved = {key: value for key, value in saved.items() if value is not None}
        moments = dict(self._rule.variant(*self._rule_options([group])).moments)
        started = not saved.keys().isdisjoint({"step", *moments})
        if self._saves_step and started and not saved.keys() >= {"step", *moments}:
            missing = ", ".join(sorted({"step", *moments} - saved.keys()))
            raise ValueError(f"state_dict: {name} has no {missing}; another kind of optimizer saved it")
        storage.check_fits(name, param.dtype, group["master"], group["moments"] if moments else "fp32")
        dtypes = {key: storage.moment_dtype(param, kind, group["moments"]) for key, kind in moments.items()}
        beside = {key + suffix for key in moments for suffix in (storage.SCALES, storage.ORDER)}
        state: State = {}
        for key, value in saved.items():
            if key in (MASTER, *moments):
                check_shape(name, key, value, param)
            if key == MASTER:
                storage.load_master(param, state, value, was_split, group["master"])
            elif key in moments:
                state |= storage.converted(name, param, saved, key, dtypes[key], copy=True)
            elif key == SEED:
                state[key] = storage.counter(param, int(value), torch.int32)
            elif key not in beside:
                state[key] = (
                    value.to(param.device, copy=True) if isinstance(value, Tensor) else deepcopy(value)
                )
        if started:  # SGD needs to know only that the first step is behind it
            state["step"] = storage.counter(param, float(saved.get("step", 1)), torch.float32)
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a copy of the state, ours or the torch namesake's. On an error nothing has changed."""
        self._load(state_dict, postpone=False)

    def _load(self, state_dict: dict[str, Any], postpone: bool) -> Callable[[], None]:
        """With `postpone`, an entry that replaces another is only tried out, and the result copies it.

        The caller can free the old state in between, so that the two never take memory together.
        """
        states: dict[Tensor, State] = {}
        postponed: dict[Tensor, Callable[[], State]] = {}

        # torch would cast the state to the parameters' dtypes, so it gets to load the groups only.
        def take(_: Any, packed: dict[str, Any]) -> dict[str, Any]:
            entries = list(saved_entries(self, packed))
            groups = list(map(self._imported_group, self.param_groups, packed["param_groups"]))
            for name, param, number, saved in entries:
                saved = shards.imported(param, saved)
                was_split = packed["param_groups"][number].get("master") == "split"
                copy = partial(self._imported, name, shards.local(param), groups[number], saved, was_split)
                states[param] = copy()
                if postpone and self.state.get(param):
                    states[param], postponed[param] = {}, copy
            return {"state": {}, "param_groups": groups}

        with (
            self.register_load_state_dict_pre_hook(take),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(states), prepend=True),
        ):
            super().load_state_dict(state_dict)
        return lambda: self.state.update((param, copy()) for param, copy in postponed.items())

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._reset()


def _unless_finite(value: Any, default: Any) -> Any:
    """`value`, with the default in the place of each finite number that a scheduler could have written."""
    if isinstance(value, tuple | list) and isinstance(default, tuple | list) and len(value) == len(default):
        return tuple(map(_unless_finite, value, default))
    counts = type(value) is type(default) is int  # such as `ns_steps`, which other options must agree with
    return default if _is_finite(value) and _is_finite(default) and not counts else value


def _is_finite(value: Any) -> bool:
    number = value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, Real)
    return number and not isinstance(value, bool) and math.isfinite(value)


def _refuse_repeats(group: Group, number: int) -> None:
    seen: set[int] = set()
    for index, entry in enumerate(group["params"]):
        name, param = entry if isinstance(entry, tuple) else (f"parameter {index}", entry)
        if id(param) in seen:
            name = group["param_names"][index] if "param_names" in group else name
            raise ValueError(
                f"group {number} lists {printable(str(name))} twice, so it would be updated twice; "
                "list it once"
            )
        seen.add(id(param))
