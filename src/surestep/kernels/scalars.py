"""A step's arithmetic on single numbers: plain Python on floats, and one launch on a GPU's."""

from __future__ import annotations

from functools import wraps
from typing import TypeVar, cast

import torch
from torch import Tensor

from surestep.common.scalars import Arithmetic, Number
from surestep.kernels.choice import backend_for
from surestep.kernels.records import Reason

Function = TypeVar("Function", bound=Arithmetic)

_FLOATS = frozenset({float, int, bool, Reason})


def one_launch(function: Function) -> Function:
    """For a function from numbers to a tuple of numbers, written with operators and `common/scalars.py`.

    An argument may be a tensor of one element in any real dtype. A result that depends on one is a 0-dim
    tensor, and the others are floats.
    """

    @wraps(function)
    def call(*numbers: Number) -> tuple[Number, ...]:
        if _FLOATS.issuperset(map(type, numbers)):
            return function(*numbers)
        devices = [each.device for each in numbers if isinstance(each, Tensor)]
        device = next((each for each in devices if each.type != "cpu"), torch.device("cpu"))
        return backend_for(device).compute(function, numbers, device)

    return cast(Function, call)
