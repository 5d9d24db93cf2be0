"""Checks a loaded record against its annotations. A run must be able to resume with only torch installed."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import cache, partial
from types import UnionType
from typing import Annotated, Any, NamedTuple, Union, get_args, get_origin

from typing_extensions import NotRequired, get_type_hints, is_typeddict

Fault = tuple[tuple[object, ...], str]  # the keys that lead to a value, and what is wrong with it


class Must(NamedTuple):
    """A condition in `Annotated`, on a value that has the right type."""

    holds: Callable[[Any], bool]
    be: str


def at_least(low: int) -> Must:
    return Must(lambda number: number >= low, f"at least {low}")


def between(low: float, high: float = math.inf) -> Must:
    return Must(lambda number: low < number < high, f"above {low:g} and below {high:g}")


_fields = cache(partial(get_type_hints, include_extras=True))
_origin: Callable[[Any], Any] = get_origin  # its own annotations leave out the special forms


def faults(value: Any, kind: Any, path: tuple[object, ...] = ()) -> Iterator[Fault]:
    """Nothing is converted, but an integer is a float too. Unknown keys of a `TypedDict` are ignored."""
    origin, arguments = _origin(kind), get_args(kind)
    if kind is Any:
        return
    if origin is NotRequired:
        yield from faults(value, arguments[0], path)
    elif origin is Annotated:
        found = list(faults(value, arguments[0], path))
        yield from found or ((path, f"must be {must.be}") for must in arguments[1:] if not must.holds(value))
    elif origin in (Union, UnionType):
        choices = [list(faults(value, choice, path)) for choice in arguments]
        yield from choices[0] if all(choices) else ()
    elif not _is(value, wanted := dict if is_typeddict(kind) else origin or kind):
        yield path, f"must be of type {wanted.__name__}, not {type(value).__name__}"
    elif is_typeddict(kind):
        for key, field in _fields(kind).items():
            if key in value:
                yield from faults(value[key], field, (*path, key))
            elif _origin(field) is not NotRequired:
                yield (*path, key), "missing"
    elif origin is dict:
        for key, member in value.items():
            yield from faults(key, arguments[0], (*path, key))
            yield from faults(member, arguments[1], (*path, key))
    elif origin in (list, tuple):
        for at, member in enumerate(value):
            yield from faults(member, arguments[0], (*path, at))


def _is(value: Any, kind: type) -> bool:
    if kind in (int, float):
        return isinstance(value, (int, kind)) and not isinstance(value, bool)
    return isinstance(value, kind)
