"""The state of other people's objects, as values that `torch.load(weights_only=True)` reads."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from surestep.errors import CheckpointError

_ARRAY = "numpy.ndarray"  # the only key of a dict that stands for an array
_NUMBERS: tuple[Any, ...] = bool, int, float, complex


def plain(value: Any, where: str, keep_objects: bool = False) -> Any:
    """`value` in new containers, around the same tensors. `where` names it in an error.

    Any other object is refused. With `keep_objects` it stays as it is, for a file that is pickled anyway.
    """
    if isinstance(value, np.generic):  # a rate that came from np.cos or np.interp
        value = value.item()
    if value is None or isinstance(value, torch.dtype | torch.device | torch.Size | bytes):
        return value
    if isinstance(value, Tensor):
        return value.detach()
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return {_ARRAY: torch.from_numpy(value.copy())}
    if isinstance(value, str):
        return str.__str__(value)  # `str` would give an enum's name
    for kind in _NUMBERS:
        if isinstance(value, kind):
            return kind(value)
    if isinstance(value, Mapping) and not any(isinstance(key, Tensor) for key in value):
        items = {
            plain(k, where, keep_objects): plain(v, f"{where}[{k!r}]", keep_objects)
            for k, v in value.items()
            if not _is_code(v)
        }
        return Counter(items) if isinstance(value, Counter) else items
    if isinstance(value, Sequence | set) and not isinstance(value, deque):
        members = [plain(member, f"{where}[{at}]", keep_objects) for at, member in enumerate(value)]
        return (
            tuple(members)
            if isinstance(value, tuple)
            else set(members)
            if isinstance(value, set)
            else members
        )
    if keep_objects:
        return value
    raise CheckpointError(
        f"{where} is a {type(value).__name__}, which could not be loaded without running code; "
        "have its owner's state_dict() give tensors, numbers, strings, lists and dicts"
    )


def revived(value: Any, copy: bool = True) -> Any:
    """The reverse of `plain`. With `copy`, it shares nothing with `value`."""
    if isinstance(value, Tensor):
        return value.detach().clone() if copy else value
    if isinstance(value, dict):
        if value.keys() == {_ARRAY}:
            return value[_ARRAY].numpy(force=True).copy()
        items = {key: revived(member, copy) for key, member in value.items()}
        return Counter(items) if isinstance(value, Counter) else items
    if type(value) in (list, tuple, set):
        return type(value)(revived(member, copy) for member in value)
    return deepcopy(value) if copy else value


def _is_code(value: Any) -> bool:
    """Whether it is something that a constructor was given, and that the resumed run will have again."""
    if isinstance(value, list | tuple):
        return bool(value) and all(map(_is_code, value))
    return callable(value) or isinstance(value, Optimizer)
