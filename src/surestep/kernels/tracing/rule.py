"""Tracing an update rule, once for each path that its Python branches take."""

from __future__ import annotations

import math
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch

from surestep.kernels.records import Options, Update
from surestep.kernels.tracing.graph import GRADIENT, STEP, WEIGHT, Node, node
from surestep.kernels.tracing.options import TracedOptions
from surestep.kernels.tracing.source import function_source, indented
from surestep.kernels.tracing.symbols import Elements, Number, Unsupported, as_float, tracing

KINDS = "signed", "positive", "scalar"


@dataclass(frozen=True, eq=False)
class Variant:
    """One path through a rule: the moments that it touches, and the new values of those and the weight."""

    update: Update
    moments: tuple[tuple[str, str], ...]  # keys and kinds, in the order of their declaration
    new_moments: tuple[Node, ...]
    new_weight: Node
    scalars: tuple[tuple[str, Node], ...]  # keys and new values of the moments that are one number


_variant = cache(Variant)  # equal ones are the same object, and so share their kernels


class Rule:
    """An update rule, with the variants that its groups have needed so far."""

    def __init__(self, update: Update, moment_kinds: Mapping[str, str]) -> None:
        for key, kind in moment_kinds.items():
            if kind not in KINDS:
                raise ValueError(
                    f"moment_kinds[{key!r}]={kind!r}: unknown; use 'signed', 'positive' or 'scalar'"
                )
        self._update, self._kinds = update, dict(moment_kinds)
        self._conditions: list[str] = []  # for each trace so far: which groups take the same path
        self._namespace: dict[str, Any] = {"math": math}
        self._look_up: Callable[[Sequence[Options], list[Variant]], None] = lambda groups, found: None

    def variants(self, groups: Sequence[Options]) -> list[Variant]:
        """Each group's variant for its present options. Raises ValueError if no kernel can run one."""
        found: list[Variant] = []
        while len(found) < len(groups):
            self._look_up(groups[len(found) :], found)
            if len(found) < len(groups):
                found.append(self._trace(groups[len(found)]))
        return found

    def variant(self, group: Options) -> Variant:
        return self.variants([group])[0]

    def _trace(self, group: Options) -> Variant:
        options, state = TracedOptions(group, self._namespace), _TracedState(self._kinds)
        try:
            with tracing(getattr(self._update, "__globals__", {}), options.branch):
                update: Callable[..., Any] = self._update
                weight = update(Elements(WEIGHT), Elements(GRADIENT), state, options, Number(STEP))
            if not (isinstance(weight, Elements) and weight.node.per_element):
                raise Unsupported("it must return the new weight, as a tensor")
        except Exception as error:
            raise ValueError(_explained(self._update, error)) from error
        new = {key: as_float(state.touched[key]) for key in self._kinds if key in state.touched}
        moments = tuple((key, self._kinds[key]) for key in new if new[key].per_element)
        scalars = tuple((key, value) for key, value in new.items() if not value.per_element)
        variant = _variant(
            self._update, moments, tuple(new[key] for key, _ in moments), as_float(weight), scalars
        )
        self._remember(variant, " and ".join(options.conditions) or "True")
        return variant

    def _remember(self, variant: Variant, condition: str) -> None:
        """Compile `look_up`, which adds to `found` until it meets a group that has to be traced.

        It runs at every update, over what may be hundreds of groups, so it calls no Python function.
        """
        self._namespace[f"variant_{len(self._conditions)}"] = variant
        self._conditions.append(condition)
        tests = [f"if {x}: found.append(variant_{at}); continue" for at, x in enumerate(self._conditions)]
        loop = ["for group in groups:", *indented([*tests, "return"])]
        body = ["try:", *indented(loop), "except KeyError: return"]  # tracing will name the missing option
        exec(function_source("look_up(groups, found)", body), self._namespace)
        self._look_up = self._namespace["look_up"]


class _TracedState:
    """The moments as a rule sees them. Only those that it touches will have memory."""

    def __init__(self, kinds: Mapping[str, str]) -> None:
        self._kinds = kinds
        self.touched: dict[str, Elements] = {}

    def __getitem__(self, key: str) -> Elements:
        return self.touched.setdefault(
            key, Elements(node("scalar" if self._is_scalar(key) else "moment", key))
        )

    def __setitem__(self, key: str, value: object) -> None:
        if not isinstance(value, Elements):
            raise Unsupported(f"state[{key!r}] must be set to a tensor that is computed from the rule's own")
        if self._is_scalar(key) and value.node.per_element:
            raise Unsupported(f"state[{key!r}] is declared 'scalar'; set it from a sum(), mean() or norm()")
        if not (self._is_scalar(key) or value.node.per_element):
            raise Unsupported(
                f"state[{key!r}] is set to one number for the whole tensor; declare it 'scalar'"
            )
        self.touched[key] = value

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"state has no {name}(); use state[key], where each moment starts at zero")

    def __contains__(self, key: object) -> bool:
        raise Unsupported("there is no need to look for a moment: state[key] starts at zero")

    def _is_scalar(self, key: str) -> bool:
        if key not in self._kinds:
            raise Unsupported(f"{key!r} is not a moment; declare it in moment_kinds")
        return self._kinds[key] == "scalar"


def _explained(update: Update, error: Exception) -> str:
    """What went wrong, with the last line of the rule's own code that ran."""
    ours = Path(__file__).parent, Path(torch.__file__).parent
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not any(map(Path(frame.filename).is_relative_to, ours))
    ]
    why = (
        str(error) if isinstance(error, Unsupported | AttributeError) else f"{type(error).__name__}: {error}"
    )
    message = f"{getattr(update, '__qualname__', 'the update rule')} cannot become a kernel: {why}"
    if frames:
        message += f"\n  {frames[-1].filename}:{frames[-1].lineno}  {frames[-1].line or ''}".rstrip()
    return message
