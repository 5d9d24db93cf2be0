"""A group's options as a rule sees them: traced, or as plain Python values."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
from torch import Tensor

from surestep.kernels.records import Options
from surestep.kernels.tracing.graph import PYTHON, STEP, Node, literal, needed, node
from surestep.kernels.tracing.symbols import Number, Unsupported


def _is_setting(value: object) -> bool:
    """Whether the value is compiled into a kernel. A number is not."""
    return value is None or isinstance(value, bool | str)


def _is_sequence(value: Any) -> bool:
    if isinstance(value, Tensor | np.ndarray):
        return math.prod(value.shape) != 1
    return isinstance(value, Sequence)


def _expression(number: Node) -> str:
    """Python that computes a number from `group`."""
    operands = [f"({_expression(x)})" if isinstance(x, Node) else x for x in number.operands]
    return operands[0] if number.op == "option" else PYTHON[number.op].format(*operands)


class _TensorOption(Number):
    """It has this one attribute, so that a rule can tell a tensor from a Python number."""

    device = None


class TracedOptions(Mapping[str, Any]):
    """Hands a rule its options, and notes what must be true of a group for the rule to take the same path.

    `conditions` are Python expressions, in the order in which they are safe to test. They use `group`,
    `math`, and the values that they add to `namespace`.
    """

    def __init__(self, group: Options, namespace: dict[str, Any]) -> None:
        self._group, self._namespace = group, namespace
        self.conditions: dict[str, None] = {}

    def _require(self, condition: str) -> None:
        self.conditions[condition] = None

    def _name(self, value: object) -> str:
        name = f"value_{id(value)}"
        self._namespace[name] = value
        return name

    def _traced(self, source: str, value: Any) -> Any:
        if _is_setting(value):
            self._require(
                f"{source} == {self._name(value)}" if isinstance(value, str) else f"{source} is {value}"
            )
            return value
        self._require(f"type({source}) is {self._name(type(value))}")
        if _is_sequence(value):
            self._require(f"len({source}) == {len(value)}")
            return tuple(self._traced(f"{source}[{at}]", item) for at, item in enumerate(value))
        if not hasattr(value, "__float__"):
            raise Unsupported(
                f"{source} is a {type(value).__name__}; "
                "an option is a number, a bool, a str, None, or a sequence of those"
            )
        return (_TensorOption if isinstance(value, Tensor) else Number)(node("option", source))

    def __getitem__(self, key: str) -> Any:
        if key not in self._group:
            raise Unsupported(f"the group has no option {key!r}")
        return self._traced(f"group[{key!r}]", self._group[key])

    def __contains__(self, key: object) -> bool:
        self._require(f"{key!r} {'in' if key in self._group else 'not in'} group")
        return key in self._group

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def __iter__(self) -> NoReturn:
        raise Unsupported("a group cannot be listed or copied; read each option by its name")

    __len__ = __iter__

    def branch(self, number: Node) -> bool:
        """Decide an `if` for this group."""
        if STEP in needed([number]):
            raise Unsupported(
                "Python cannot branch on step, which differs among the tensors of one launch; "
                "multiply by the comparison instead, as in dampening * (step > 1)"
            )
        if number.is_flag and not _tests_zero(number):
            raise Unsupported(
                "Python can branch only on whether a number is zero; "
                "multiply by the comparison instead, or use a bool option or torch.where"
            )
        source = _expression(number)
        taken = bool(eval(source, self._namespace, {"group": self._group}))
        self._require(f"({source})" if taken else f"not ({source})")
        return taken


def _tests_zero(flag: Node) -> bool:
    return all(map(_tests_zero, flag.inputs)) if flag.op in ("and", "or") else literal(0) in flag.inputs


def _plain(value: Any) -> Any:
    if _is_setting(value):
        return value
    return tuple(map(_plain, value)) if _is_sequence(value) else float(value)


class PlainOptions(Mapping[str, Any]):
    """A group whose numbers read as Python's floats, so that arithmetic on them is done in float64."""

    def __init__(self, group: Options) -> None:
        self._group = group

    def __getitem__(self, key: str) -> Any:
        return _plain(self._group[key])

    def __iter__(self) -> Iterator[str]:
        return iter(self._group)

    def __len__(self) -> int:
        return len(self._group)
