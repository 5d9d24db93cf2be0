"""Schedulers, advanced once for each applied update."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from surestep.optim.base import innermost, required_arguments

# Where torch's schedulers keep one value for each group.
_PER_GROUP = "base_lrs", "_last_lr", "lr_lambdas", "max_lrs", "base_momentums", "max_momentums"


def _reordered(scheduler: Any, state: Any, order: Sequence[int]) -> Any:
    """A scheduler knows the groups by position, so its state has to follow them into a new order."""
    if list(order) == sorted(order):
        return state
    if not type(scheduler).__module__.startswith("torch.optim"):
        raise ValueError(
            f"the groups are in another order than they were saved in, which {type(scheduler).__name__} "
            "may not survive; build them in the same order"
        )
    state = {key: [value[at] for at in order] if key in _PER_GROUP else value for key, value in state.items()}
    if "_schedulers" in state:
        inner = zip(vars(scheduler)["_schedulers"], state["_schedulers"], strict=True)
        state["_schedulers"] = [_reordered(each, saved, order) for each, saved in inner]
    return state


class Schedule:
    def __init__(self, scheduler: Any, optimizers: Sequence[Optimizer]) -> None:
        self.schedulers: list[Any] = (
            [] if scheduler is None else list(scheduler) if isinstance(scheduler, Sequence) else [scheduler]
        )
        self._optimizers = list(map(innermost, optimizers))
        if len(set(map(id, self.schedulers))) < len(self.schedulers):
            raise ValueError("scheduler: one is listed twice, so it would advance twice; list it once")
        for each in self.schedulers:
            name = type(each).__name__
            if not callable(getattr(each, "step", None)):
                raise ValueError(
                    f"scheduler: a {name} has no step(); give a torch scheduler, or a list of them"
                )
            if needed := required_arguments(each.step):
                raise ValueError(
                    f"scheduler: {name}.step needs `{needed[0]}`, which a stepper does not have; "
                    "leave it out, and step it yourself"
                )
            driven = getattr(each, "optimizer", None)
            if isinstance(driven, Optimizer) and innermost(driven) not in self._optimizers:
                raise ValueError(
                    f"scheduler: this {name} drives another optimizer; build it on the stepper's"
                )

    def rates(self) -> list[float | Tensor | None]:
        return [group.get("lr") for optimizer in self._optimizers for group in optimizer.param_groups]

    def kinds(self) -> list[str]:
        return [type(scheduler).__name__ for scheduler in self.schedulers]

    def state(self) -> list[Any]:
        return [s.state_dict() if hasattr(s, "state_dict") else {**vars(s)} for s in self.schedulers]

    def load(self, states: Sequence[Any], orders: Sequence[Sequence[int]] = ()) -> None:
        """`orders` says, for each group of each optimizer, which number it had when `states` were taken."""
        for scheduler, state in zip(self.schedulers, states, strict=True):
            for optimizer, order in zip(self._optimizers, orders, strict=False):
                if innermost(getattr(scheduler, "optimizer", optimizer)) is optimizer:
                    state = _reordered(scheduler, state, order)
            getattr(scheduler, "load_state_dict", vars(scheduler).update)(state)

    def snapshot(self) -> Callable[[], None]:
        """Returns a function that puts the schedulers back as they are now."""
        states = [
            deepcopy(s.state_dict()) if hasattr(s, "state_dict") else {**vars(s)} for s in self.schedulers
        ]
        return lambda: self.load(states)

    def advance(self) -> None:
        for scheduler in self.schedulers:
            scheduler.step()

    def advance_undoably(self) -> Callable[[], None]:
        """Advance before it is known that the update was applied. Returns a function that undoes it."""
        groups = (
            [group for each in self._optimizers for group in each.param_groups] if self.schedulers else []
        )
        undo = self.snapshot()
        before = [
            {k: v.clone() if isinstance(v, Tensor) else v for k, v in group.items()} for group in groups
        ]
        self.advance()
        after = [{**group} for group in groups]

        def take_back() -> None:
            undo()
            for group, old, new in zip(groups, before, after, strict=True):
                for key, value in old.items():
                    if group.get(key) is not new.get(key):
                        continue  # the user has set it since
                    if isinstance(group[key], Tensor):
                        group[key].copy_(value)
                    else:
                        group[key] = value

        return take_back
