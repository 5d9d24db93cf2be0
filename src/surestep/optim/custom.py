"""The public base for an optimizer of one's own."""

from __future__ import annotations

from collections.abc import Mapping
from inspect import Parameter, Signature
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from surestep.optim import storage
from surestep.optim.fused import Fused, Group
from surestep.optim.gradients import Held
from surestep.optim.plan import Prepared
from surestep.optim.storage import State
from surestep.optim.wholes import Wholes


class CustomOptimizer(Fused):
    """An optimizer whose rule is a few lines of plain torch, which become a fused CPU and GPU kernel.

    A subclass has three things: `options`, with their defaults; `moment_kinds`, which says "signed",
    "positive" or "scalar" for each key of the state; and the static method `update`. Its constructor is
    `(params, <options in order>, *, master="fp32", moments="fp32")`. docs/custom.md says what a rule may do.
    """

    options: ClassVar[Mapping[str, Any]] = {}
    __signature__: ClassVar[Signature | None] = None  # for `help`, configs and trainers

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        cls.__signature__ = _signature(cls.options) if cls.__init__ is CustomOptimizer.__init__ else None

    def __init__(self, params: ParamsT, *options: Any, **named: Any) -> None:
        try:
            given = _signature(self.options).bind(params, *options, **named)
        except TypeError as error:
            known = ", ".join([*self.options, *storage.OPTIONS])
            raise TypeError(f"{type(self).__name__}() {error}; its options are {known}") from None
        given.apply_defaults()
        defaults = {
            key: tuple(x) if isinstance(x, list) else x
            for key, x in given.arguments.items()
            if key != "params"
        }
        super().__init__(params, defaults)

    def _prepare(self, held: Held, whole: Optimizer | None = None) -> Prepared:
        if whole is not None and self._norm_pools() is not None:
            raise ValueError(
                f"optimizer: {type(self).__name__} clips by the norm of all its gradients, and under ZeRO it "
                "sees only this rank's; turn its own clip off, and use clip_norm"
            )
        return super()._prepare(held, whole)

    def _apply(self, prepared: Prepared, decision: Tensor, *rest: Any, **named: Any) -> None:
        if not any(layout.formula.wholes for _, layout in prepared.tables):
            super()._apply(prepared, decision, *rest, **named)
            return
        options = self._rule_options(self.param_groups)
        wholes = Wholes(self, prepared, self._rule.variants(options), options, decision, self._norm_pools())
        super()._apply(wholes.prepared, decision, *rest, **named)
        wholes.store_scalars()

    def _imported(self, name: str, param: Tensor, group: Group, saved: State, was_split: bool) -> State:
        state = super()._imported(name, param, group, saved, was_split)
        if "step" not in state:  # never updated
            return state
        for key, _ in self._rule.variant(*self._rule_options([group])).scalars:
            if key not in state or torch.as_tensor(state[key]).numel() != 1:
                raise ValueError(
                    f"state_dict: {name} has no {key} that is one number; another kind of optimizer saved it"
                )
            state[key] = storage.counter(param, state[key], torch.float32).view(())
        return state


def _signature(options: Mapping[str, Any]) -> Signature:
    for key in options:
        if key in ("params", "param_names", *storage.OPTIONS) or not str(key).isidentifier():
            raise ValueError(f"options has {key!r}, which is taken, or cannot name an argument; rename it")

    def argument(name: str, kind: Any, default: Any) -> Parameter:
        return Parameter(name, kind, default=default, annotation=_type_of(default))

    return Signature(
        [
            Parameter("params", Parameter.POSITIONAL_OR_KEYWORD),
            *(argument(key, Parameter.POSITIONAL_OR_KEYWORD, default) for key, default in options.items()),
            *(argument(key, Parameter.KEYWORD_ONLY, "fp32") for key in storage.OPTIONS),
        ]
    )


def _type_of(default: object) -> Any:
    """What a config may give for an option with this default."""
    if isinstance(default, tuple | list) and default:
        container: Any = tuple
        return container[tuple(map(_type_of, default))]
    if isinstance(default, bool | str):
        return type(default)
    if isinstance(default, int | float):
        return float
    return float | bool | str | None if default is None else Any
