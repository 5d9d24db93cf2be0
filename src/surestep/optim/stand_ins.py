"""fp32 masters that take the place of half parameters while a foreign optimizer works on them.

For that time a parameter and its master exchange their contents. So the optimizer finds the very objects that
it was given, wherever it keeps them, while autograd and DDP keep their hold on the half tensors. Assigning
`.data` would make autograd drop the hooks that DDP has on them.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary, WeakSet, ref

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from surestep.common.dtypes import HALF
from surestep.common.names import group_names
from surestep.common.torch_private import exchange_contents, version
from surestep.kernels.formats import healed
from surestep.optim.base import (
    MASTER,
    check_shape,
    laid_out_like,
    parameters,
    required_arguments,
    saved_entries,
)
from surestep.optim.foreign import family, has_torch_layout, snapshot, states, widen_state
from surestep.optim.gradients import Held, show_as_grad
from surestep.optim.interception import Intercepted, own_method
from surestep.parallel.shards import local

# In a state dict whose entries cannot hold the masters: the masters, by their parameters' positions.
MASTERS = "surestep_masters"
_WHOLE = "surestep_state"  # and beside them a state dict that is no dict

# An optimizer that is wrapped again, by a second stepper, must go on from the same masters.
_masters_of: WeakKeyDictionary[Optimizer, dict[Tensor, Tensor]] = WeakKeyDictionary()
_at_work: WeakSet[Optimizer] = WeakSet()  # those whose masters are standing in now


class StandIns:
    """The masters of one foreign optimizer. It holds nothing of its own, so it is cheap to make."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer, self.masters = optimizer, _masters_of.setdefault(optimizer, {})

    def adopt(self, masters: dict[Tensor, Tensor]) -> None:
        """Keep the masters in this dict, and make the optimizer's own methods work on them."""
        self.masters = _masters_of[self.optimizer] = masters
        for member in family(self.optimizer):
            kind: type = type(member)
            for name in _own_methods(kind):
                vars(member).setdefault(name, _OnMasters(self.optimizer, member, name))
        for name in "state_dict", "load_state_dict":
            vars(self.optimizer).setdefault(name, _OnMasters(self.optimizer, self.optimizer, name))

    def put(self, param: Tensor, master: Tensor | None) -> None:
        if master is None:
            self.masters.pop(param, None)
            return
        self.masters[param] = nn.Parameter(master)
        vars(self.masters[param]).update(vars(param))  # for when it has to stand in as itself

    def halves(self, trainable: bool = False) -> list[Tensor]:
        """The half parameters that have a master. With `trainable`, also those that are going to."""
        halves = [param for param in parameters(self.optimizer) if param.dtype in HALF]
        return [param for param in halves if param in self.masters or (trainable and param.requires_grad)]

    def _fitted(self, params: list[Tensor]) -> list[Tensor]:
        """Their masters: made now if there are none, and moved if the parameters have moved."""
        if fresh := [param for param in params if param not in self.masters]:
            widen_state(self.optimizer, fresh)
        for param in params:
            master = self.masters.get(param)
            fitting = laid_out_like(param, param if master is None or master.shape != param.shape else master)
            if fitting is not master:
                self.put(param, fitting)
        return [self.masters[param] for param in params]

    @contextmanager
    def _in_place_of(self, params: list[Tensor], masters: list[Tensor]) -> Iterator[None]:
        torch.clear_autocast_cache()  # it refers to the tensors weakly, which rules an exchange out
        exchanged, replaced = [], {}
        try:
            _at_work.add(self.optimizer)
            for param, master in zip(params, masters, strict=True):
                if type(master) is nn.Parameter and _try_exchange(param, master):
                    exchanged.append((param, master))
                else:  # a DTensor, for one, is more than its contents
                    replaced[param] = master
            self._replace(replaced)
            yield
        finally:
            self._replace({master: param for param, master in replaced.items()})
            torch.clear_autocast_cache()
            for param, master in exchanged:
                exchange_contents(param, master)
            _at_work.discard(self.optimizer)

    def _replace(self, new: Mapping[Tensor, Tensor]) -> None:
        """Put other tensors into the groups, and into the keys of the state."""
        if not new:
            return
        for group in (group for each in family(self.optimizer) for group in each.param_groups):
            group["params"][:] = [new.get(param, param) for param in group["params"]]
        for state in states(self.optimizer):
            state.update({after: state.pop(before) for before, after in new.items() if before in state})

    @torch.inference_mode(False)  # an evaluation may call `eval`, and what is made here is written later
    @torch.no_grad()
    def _write(self, change: Callable[[], Any], params: list[Tensor], gradients: Held) -> Any:
        """Let `change` work on the masters of these parameters, then round them into the weights."""
        masters = self._fitted(params)
        try:
            for param, master in zip(params, masters, strict=True):
                healed(local(master), local(param), out=local(master))
                if (gradient := gradients.get(id(param))) is not None:
                    _give_gradient(master, gradient)
            before = list(map(version, masters))
            with self._in_place_of(params, masters):
                result = change()
        finally:
            for master in masters:
                master.grad = None
        if params:  # through `.data`, so that a method which only reads spoils no graph
            torch._foreach_copy_([local(param).data for param in params], list(map(local, masters)))
        written = zip(params, masters, before, strict=True)
        torch.autograd.graph.increment_version([p for p, master, was in written if version(master) != was])
        return result

    def step(self, held: Held) -> None:
        """One update, from the fp32 gradients in `held`."""
        halves = [param for param in parameters(self.optimizer) if param.dtype in HALF]
        self._write(self.optimizer.step, [p for p in halves if id(p) in held or p in self.masters], held)
        torch.autograd.graph.increment_version([param for param in halves if id(param) in held])

    def call(self, method: Callable[[], Any]) -> Any:
        params = self.halves(trainable=True)
        return self._write(method, params, {id(p): p.grad for p in params if p.grad is not None})

    def state_dict(self, in_entries: bool) -> Any:
        """The optimizer's own, with the masters: each in its parameter's entry if possible, or else apart."""
        params = self.halves()
        with self._in_place_of(params, self._fitted(params)):
            packed = own_method(self.optimizer, "state_dict")()
        everything, kept = parameters(self.optimizer), set(params)
        masters = {at: self.masters[param].detach() for at, param in enumerate(everything) if param in kept}
        keys = _entry_keys(packed) if in_entries else []
        if len(keys) != len(everything):
            return with_masters_apart(packed, masters) if masters else packed
        entries = {keys[at]: {**packed["state"].get(keys[at], {}), MASTER: masters[at]} for at in masters}
        return {**packed, "state": {**packed["state"], **entries}}

    def load_state_dict(self, packed: Any) -> None:
        """Load a copy of the state, or nothing. Half parameters get it in fp32, whatever it was saved in."""
        packed, saved = self._masters_taken_out(packed)
        names = dict(zip(parameters(self.optimizer), group_names(self.optimizer.param_groups), strict=True))
        masters = {}
        for param, master in saved.items():
            check_shape(names[param], MASTER, master, param)
            masters[param] = laid_out_like(param, master, copy=True)
        params = list(dict.fromkeys([*self.halves(trainable=True), *masters]))
        with self._in_place_of(params, self._fitted(params)):
            _load(self.optimizer, packed)
        self.masters.clear()
        for param, master in masters.items():
            self.put(param, master)

    def _masters_taken_out(self, packed: Any) -> tuple[Any, dict[Tensor, Tensor]]:
        """A copy of a state dict without its masters, and those that half parameters need."""
        if isinstance(packed, Mapping) and MASTERS in packed:
            packed, apart = masters_apart(packed)
            params = parameters(self.optimizer)
            masters = {p: apart[at] for at, p in enumerate(params) if at in apart and p.dtype in HALF}
        elif has_torch_layout(packed):
            masters = {
                param: entry.get(MASTER, param)
                for _, param, _, entry in saved_entries(self.optimizer, packed)
                if param.dtype in HALF and (param.requires_grad or MASTER in entry)
            }
            rest = {key: _without_master(entry) for key, entry in packed["state"].items()}
            packed = {**packed, "state": {key: entry for key, entry in rest.items() if entry != {}}}
        else:
            masters = {}
        if has_torch_layout(packed):  # torch copies the groups itself
            return {**packed, "state": deepcopy(packed["state"])}, masters
        return deepcopy(packed), masters


def with_masters_apart(packed: Any, masters: dict[int, Tensor]) -> dict[str, Any]:
    return {**(packed if isinstance(packed, Mapping) else {_WHOLE: packed}), MASTERS: masters}


def masters_apart(packed: Mapping[str, Any]) -> tuple[Any, dict[int, Tensor]]:
    """The reverse of `with_masters_apart`."""
    rest = {**packed}
    masters = rest.pop(MASTERS)
    return rest.get(_WHOLE, rest), masters


def is_given_masters(optimizer: Optimizer) -> bool:
    return optimizer in _masters_of


def drop_masters(optimizer: Optimizer) -> bool:
    """Make the optimizer work on the parameters themselves again. Returns whether it had masters."""
    for each in family(optimizer):
        for name in [name for name, value in vars(each).items() if isinstance(value, _OnMasters)]:
            del vars(each)[name]
    return bool(_masters_of.pop(optimizer, None))


class _OnMasters(Intercepted):
    """A method of the user's own optimizer object, which runs on the masters. It keeps nothing alive."""

    def __init__(self, optimizer: Optimizer, member: Optimizer, name: str) -> None:
        self._optimizer, self._member, self._name = ref(optimizer), ref(member), name

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._optimizer() or self._member(), self._member(), self._name)

    @property
    def own(self) -> Callable[..., Any]:  # type: ignore[override]
        member = self._member()
        method: Callable[..., Any] = getattr(type(member), self._name).__get__(member)
        return method

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        optimizer = self._optimizer()
        if optimizer is None or optimizer in _at_work or not is_given_masters(optimizer):
            return self.own(*args, **kwargs)
        stand_ins = StandIns(optimizer)
        if self._name == "state_dict" and not (args or kwargs):
            return stand_ins.state_dict(in_entries=False)  # so that the optimizer alone can still load it
        if self._name == "load_state_dict" and len(given := (*args, *kwargs.values())) == 1:
            return stand_ins.load_state_dict(*given)
        return stand_ins.call(lambda: self.own(*args, **kwargs))


@cache
def _own_methods(kind: type) -> list[str]:
    """The public methods that torch's `Optimizer` lacks, and that need no argument to say what to work on."""
    members = {name: inspect.getattr_static(kind, name) for name in dir(kind) if not hasattr(Optimizer, name)}
    return [
        name
        for name, member in members.items()
        if not name.startswith(("_", "get_"))
        and inspect.isfunction(member)
        and not inspect.isgeneratorfunction(inspect.unwrap(member))  # it would run after the call
        and len(required_arguments(member)) == 1
    ]


def _try_exchange(param: Tensor, master: Tensor) -> bool:
    try:
        exchange_contents(param, master)
    except RuntimeError:
        return False
    return True


def _give_gradient(master: Tensor, gradient: Tensor) -> None:
    if gradient.dtype == master.dtype:
        master.grad = gradient
    else:
        show_as_grad(master, gradient)


def _entry_keys(packed: Any) -> list[Any]:
    """The key of each parameter's entry, if every entry has room for a master."""
    if not has_torch_layout(packed):
        return []
    keys = [key for group in packed["param_groups"] for key in group["params"]]
    entries = [packed["state"].get(key, {}) for key in keys]
    return keys if all(isinstance(entry, dict) and MASTER not in entry for entry in entries) else []


def _load(optimizer: Optimizer, packed: Any) -> None:
    """Load a state of the optimizer's own kind, or nothing. torch takes any, and fails at the next step."""
    undo, own = snapshot(optimizer), set(optimizer.param_groups[0])
    refusal = (
        f"state_dict: it has no {{}}, so it is not the state of {type(optimizer).__name__}; "
        "load it into the kind of optimizer that saved it"
    )
    try:
        own_method(optimizer, "load_state_dict")(packed)
        # Only now, since loading fills in the options that an older state lacks.
        loaded = optimizer.param_groups[0].keys()
        if (lacking := (own & getattr(optimizer, "defaults", {}).keys()) - loaded) and loaded - own:
            raise ValueError(refusal.format(repr(min(lacking))))
    except Exception as error:
        undo()
        if isinstance(error, KeyError):
            raise ValueError(refusal.format(error)) from error
        raise


def _without_master(entry: Any) -> Any:
    return {key: value for key, value in entry.items() if key != MASTER} if isinstance(entry, dict) else entry
