"""What a group is, and the builders that split a model by role alone."""

from __future__ import annotations

import math
from collections.abc import Iterable
from numbers import Real
from typing import Any

from torch import nn

from surestep.errors import count
from surestep.groups.roles import Member, members_of

Group = dict[str, Any]


def group(name: str, members: Iterable[Member], weight_decay: float, **options: Any) -> Group:
    """Make a parameter group. It always sets `weight_decay`, or AdamW would fill in its own default."""
    members = list(members)
    return {
        "name": name,
        # Not (name, parameter) pairs: torch refuses an empty group beside those.
        "params": [member.parameter for member in members],
        "param_names": [member.names[0] for member in members],
        "weight_decay": weight_decay,
        **options,
    }


def not_negative(name: str, value: object) -> float:
    """`value` as a float, if it is finite and not negative."""
    if not isinstance(value, Real) or isinstance(value, bool) or not 0 <= float(value) < math.inf:
        raise ValueError(f"{name}={value!r}: must be a finite number, 0 or above")
    return float(value)


def no_decay(model: nn.Module, weight_decay: float) -> list[Group]:
    """Two groups: weights and embeddings with `weight_decay`, then norms and biases with none."""
    weight_decay = not_negative("weight_decay", weight_decay)
    members = members_of(model)
    return [
        group("decay", (member for member in members if member.decays), weight_decay),
        group("no_decay", (member for member in members if not member.decays), 0.0),
    ]


def yolov5(
    model: nn.Module, weight_decay: float, batch_size: int | None = None, base_batch_size: int = 64
) -> list[Group]:
    """YOLOv5's three groups, even if one is empty: decayed weights and embeddings, norms, biases.

    With `batch_size`, the samples in one micro-batch of all ranks together, the decay is multiplied by
    batch_size × accumulate / base_batch_size, for `accumulate=nominal_accumulate(batch_size)`. That keeps
    it in proportion to a gradient that is summed over the window (`reduction="sum"`).
    """
    weight_decay = not_negative("weight_decay", weight_decay)
    count("base_batch_size", base_batch_size)
    if batch_size is not None:
        accumulate = nominal_accumulate(batch_size, base_batch_size)
        weight_decay *= float(batch_size * accumulate / base_batch_size)
    members = members_of(model)
    return [
        group("weights", (member for member in members if member.decays), weight_decay),
        group("norms", (member for member in members if member.role == "norm"), 0.0),
        group("biases", (member for member in members if member.role == "bias"), 0.0),
    ]


def nominal_accumulate(batch_size: int, base_batch_size: int = 64) -> int:
    """How many micro-batches of `batch_size` make the window nearest to `base_batch_size` samples."""
    return max(round(count("base_batch_size", base_batch_size) / count("batch_size", batch_size)), 1)
