"""Looking inside the containers that hold a batch, or a model's arguments and results.

torch's pytree would treat any class that has not been registered with it as a leaf: a dataclass, or a
subclass of `dict`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, MutableMapping
from copy import copy
from dataclasses import fields, is_dataclass
from typing import Any


def members(value: Any) -> dict[Any, Any] | None:
    """What a mapping, list, tuple or dataclass holds, by key, position or field. None for anything else."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in fields(value)}
    return None


def with_members(container: Any, items: dict[Any, Any]) -> Any:
    """A copy of the container that holds `items`. A read-only mapping becomes a dict."""
    kind = type(container)
    if kind is list or isinstance(container, tuple):
        return getattr(kind, "_make", kind)(list(items.values()))
    if kind is dict or (isinstance(container, Mapping) and not isinstance(container, MutableMapping)):
        return items
    result = copy(container)
    for key, item in items.items():
        if isinstance(result, MutableMapping | list):
            result[key] = item
        else:
            object.__setattr__(result, key, item)  # the dataclass may be frozen
    return result


def leaves(value: Any) -> list[Any]:
    """Everything in `value`, at any depth, that is not itself a container."""
    items = members(value)
    return [value] if items is None else [leaf for item in items.values() for leaf in leaves(item)]


def map_leaves(value: Any, change: Callable[[Any], Any]) -> Any:
    """`value` with `change` applied to its leaves. A container is copied only if one of them changes."""
    return _mapped(value, change)[0]


def _mapped(value: Any, change: Callable[[Any], Any]) -> tuple[Any, bool]:
    """Also says whether it changed, since `torch.compile` cannot compare containers by identity."""
    items = members(value)
    if items is None:
        new = change(value)
        return new, new is not value
    found = {key: _mapped(item, change) for key, item in items.items()}
    if not any(changed for _, changed in found.values()):
        return value, False
    return with_members(value, {key: item for key, (item, _) in found.items()}), True
