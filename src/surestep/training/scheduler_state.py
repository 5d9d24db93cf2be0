"""The state of schedulers, which may hold other schedulers, their optimizer, or the model.

A scheduler that is held has a state of its own, and is loaded in place. What holds it keeps the same object.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import deepcopy
from functools import partial
from types import MethodType
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

_HELD = "surestep.scheduler"  # the only key of a dict that stands for a scheduler, by its number
_ATOMS = frozenset({type(None), bool, int, float, str})
_NEVER_COPIED = Optimizer, nn.Module, nn.Parameter, MethodType, partial
_DATA = Tensor, np.ndarray, deque, set, dict, list


def _state_of(scheduler: Any) -> Any:
    return scheduler.state_dict() if hasattr(scheduler, "state_dict") else {**vars(scheduler)}


def put(scheduler: Any, state: Any) -> None:
    (getattr(scheduler, "load_state_dict", None) or vars(scheduler).update)(state)


def _is_scheduler(value: Any) -> bool:
    if isinstance(value, LRScheduler):
        return True
    own = getattr(value, "__dict__", {})
    drives = isinstance(own.get("optimizer"), Optimizer) and callable(getattr(value, "step", None))
    # A wrapping optimizer has both too, and so may a trainer.
    return drives and not isinstance(value, _NEVER_COPIED) and not any(map(_is_module, own.values()))


def _is_module(value: Any) -> bool:
    return isinstance(value, nn.Module)


def _held(state: Any, depth: int = 0) -> Iterator[tuple[int, Any]]:
    """The schedulers in nested containers, each with its depth."""
    if type(state) in (dict, list, tuple):
        for member in state.values() if isinstance(state, dict) else state:
            if type(member) not in _ATOMS:
                yield from _held(member, depth + 1)
    elif _is_scheduler(state):
        yield depth, state


def family(schedulers: Iterable[Any]) -> list[tuple[Any, Any]]:
    """The schedulers and then those that they hold, once each, with their live states."""
    members, found = list(schedulers), []
    for scheduler in members:  # which grows
        found.append((scheduler, state := _state_of(scheduler)))
        # A list of phases comes before an attribute for the current one, so that the order never changes.
        for _, held in sorted(_held(state), key=lambda each: -each[0]):
            if not any(held is known for known in members):
                members.append(held)
    return found


def _mapped(value: Any, known: dict[int, Any], change: Callable[[Any], Any]) -> Any:
    """`value` in new containers. `known` says by `id` what an object becomes, and `change` does the rest."""
    if type(value) in _ATOMS:
        return value
    if id(value) in known:
        return known[id(value)]
    if type(value) is dict and _HELD not in value:
        return {key: _mapped(member, known, change) for key, member in value.items()}
    if type(value) in (list, tuple):
        return type(value)([_mapped(member, known, change) for member in value])
    return change(value)


def numbered(members: Sequence[tuple[Any, Any]]) -> list[Any]:
    """The states of a family, with a number in the place of each scheduler."""
    numbers = {id(scheduler): {_HELD: at} for at, (scheduler, _) in enumerate(members)}
    return [_mapped(state, numbers, lambda value: value) for _, state in members]


def resolved(state: Any, schedulers: Sequence[Any]) -> Any:
    """The reverse of `numbered`, for one state."""
    return _mapped(state, {}, lambda value: schedulers[value[_HELD]] if type(value) is dict else value)


def snapshot_schedulers(schedulers: Iterable[Any], shared: Iterable[Any] = ()) -> Callable[[], None]:
    """Returns a function that puts schedulers back as they are now.

    Their optimizers are not copied, nor is anything in `shared`, such as the model, wherever a state has it.
    """
    members = family(schedulers)
    kept = [*shared, *(scheduler for scheduler, _ in members)]
    for scheduler, _ in members:
        if isinstance(optimizer := getattr(scheduler, "optimizer", None), Optimizer):
            kept += optimizer, optimizer.param_groups, *optimizer.param_groups
    memo = {id(each): each for each in kept}

    def copy(value: Any, declared: bool) -> Any:
        """Without a `state_dict`, nothing says that an object belongs to the scheduler."""
        own = (declared or isinstance(value, _DATA)) and not isinstance(value, _NEVER_COPIED)
        return deepcopy(value, memo) if own else value

    states = [_mapped(state, memo, partial(copy, declared=hasattr(s, "state_dict"))) for s, state in members]
    return partial(_put_all, [scheduler for scheduler, _ in members], states)  # a closure could not be copied


def _put_all(schedulers: Sequence[Any], states: Sequence[Any]) -> None:
    for scheduler, state in zip(schedulers, states, strict=True):
        put(scheduler, state)
