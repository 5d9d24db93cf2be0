"""Schedulers, advanced once for each applied update."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from surestep.optim.base import innermost, required_arguments
from surestep.training.scheduler_state import family, numbered, put, resolved, snapshot_schedulers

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


def _takes_count(scheduler: Any) -> bool:
    """Whether it advances by `step_update(updates)`, as timm's do, or by `step()`. Refuses any other."""
    name = type(scheduler).__name__
    if not callable(getattr(scheduler, "step", None)):
        raise ValueError(f"scheduler: a {name} has no step(); give a torch scheduler, or a list of them")
    if not (needed := required_arguments(scheduler.step)):
        return False
    step_update = getattr(scheduler, "step_update", None)
    if not callable(step_update) or len(required_arguments(step_update)) != 1:
        raise ValueError(
            f"scheduler: {name}.step needs `{needed[0]}`, which a stepper does not have; "
            "leave it out, and step it yourself"
        )
    if getattr(scheduler, "t_in_epochs", False):
        raise ValueError(
            f"scheduler: this {name} counts epochs, so updates would never move it; build it with "
            "t_in_epochs=False (step_on_epochs=False in timm's factory), or leave it out and step it yourself"
        )
    return True


class Schedule:
    def __init__(self, scheduler: Any, optimizers: Sequence[Optimizer], model: nn.Module) -> None:
        self.schedulers: list[Any] = (
            [] if scheduler is None else list(scheduler) if isinstance(scheduler, Sequence) else [scheduler]
        )
        self._optimizers, self._model = list(map(innermost, optimizers)), model
        if len(set(map(id, self.schedulers))) < len(self.schedulers):
            raise ValueError("scheduler: one is listed twice, so it would advance twice; list it once")
        self._counted = list(map(_takes_count, self.schedulers))
        for each in self.schedulers:
            driven = getattr(each, "optimizer", None)
            if isinstance(driven, Optimizer) and innermost(driven) not in self._optimizers:
                raise ValueError(
                    f"scheduler: this {type(each).__name__} drives another optimizer; "
                    "build it on the stepper's"
                )

    def rates(self) -> list[float | Tensor | None]:
        return [group.get("lr") for optimizer in self._optimizers for group in optimizer.param_groups]

    def kinds(self) -> list[str]:
        """Of the schedulers, and then of those that they hold. `state` has the same order."""
        return [type(scheduler).__name__ for scheduler, _ in family(self.schedulers)]

    def state(self) -> list[Any]:
        return numbered(family(self.schedulers))

    def load(self, states: Sequence[Any], orders: Sequence[Sequence[int]] = ()) -> None:
        """`orders` says, for each group of each optimizer, which number it had when `states` were taken."""
        members = [scheduler for scheduler, _ in family(self.schedulers)]
        for scheduler, state in zip(members, states, strict=True):
            for optimizer, order in zip(self._optimizers, orders, strict=False):
                if innermost(getattr(scheduler, "optimizer", optimizer)) is optimizer:
                    state = _reordered(scheduler, state, order)
            put(scheduler, resolved(state, members))

    def snapshot(self) -> Callable[[], None]:
        """Returns a function that puts the schedulers back as they are now."""
        return snapshot_schedulers(self.schedulers, [self._model, *self._optimizers])

    def advance(self, updates: int) -> None:
        """`updates` counts the applied ones, with that which has just been made."""
        for scheduler, counted in zip(self.schedulers, self._counted, strict=True):
            if counted:
                scheduler.step_update(updates)
            else:
                scheduler.step()

    def advance_undoably(self, updates: int) -> Callable[[], None] | None:
        """Advance before it is known that the update was applied. Returns what undoes it, if anything."""
        if not self.schedulers:
            return None
        groups = [group for each in self._optimizers for group in each.param_groups]
        undo = self.snapshot()
        before = [
            {k: v.clone() if isinstance(v, Tensor) else v for k, v in group.items()} for group in groups
        ]
        self.advance(updates)
        return _TakeBack(undo, groups, before)


class _TakeBack:
    """Undoes the advance that has just been made. It is no closure, so that a stepper's copy has its own."""

    def __init__(
        self, undo: Callable[[], None], groups: list[dict[str, Any]], before: list[dict[str, Any]]
    ) -> None:
        self._undo, self._groups, self._before, self._after = undo, groups, before, list(map(dict, groups))

    def __call__(self) -> None:
        self._undo()
        for group, old in zip(self._groups, self._unedited(), strict=True):
            for key, value in old.items():
                if isinstance(group[key], Tensor):
                    group[key].copy_(value)
                else:
                    group[key] = value

    def _unedited(self) -> list[dict[str, Any]]:
        """Each group's old options, but for those that the user has set since."""
        return [
            {key: value for key, value in old.items() if group.get(key) is new.get(key)}
            for group, old, new in zip(self._groups, self._before, self._after, strict=True)
        ]

    def __reduce__(self) -> Any:
        """A pickle does not keep the identity of numbers, which tells the user's edits."""
        return _TakeBack, (self._undo, self._groups, self._unedited())
