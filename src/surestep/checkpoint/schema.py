"""Format 1, which every later version must read. docs/reference/checkpoint-format.md explains each key.

A `dict[str, ...]` is keyed by the name of a parameter or buffer, unless it is someone else's record.
Unknown keys are ignored.
"""

from __future__ import annotations

from typing import Annotated, Any

from torch import Tensor
from typing_extensions import NotRequired, TypedDict

from surestep.checkpoint.validation import Must, at_least, between, faults
from surestep.errors import CheckpointError, listing

Count = Annotated[int, at_least(0)]
Natural = Annotated[int, at_least(1)]
Positive = Annotated[float, between(0)]
Pair = Annotated[list[float], Must(lambda numbers: len(numbers) == 2, "a pair")]
Tensors = dict[str, Tensor]


class Parameter(TypedDict):
    shape: list[int]
    dtype: str


class Group(TypedDict):
    params: list[str]
    options: dict[str, Any]
    storage: dict[str, str]


class Optimizer(TypedDict):
    kind: str
    groups: list[Group]
    state: dict[str, Any]
    shared: dict[Any, Any]
    other: dict[Any, Any]
    partition: NotRequired[list[str]]


class Scheduler(TypedDict):
    kind: str
    state: Any


class LossScale(TypedDict):
    scale: Positive
    dynamic: bool
    streak: Count
    overflows: Count


class Window(TypedDict):
    micro_batches: Natural
    passes: Count
    span: Natural
    masking: bool
    loss: float
    weight: float
    overflows: Count
    weighty: NotRequired[Count]
    gradients: Tensors
    divisor: Tensor | float
    sums: Tensors
    sums_divisor: Positive
    metrics: NotRequired[dict[str, Pair]]


class Agreement(TypedDict):
    rank: Count
    engine: str
    leaders: NotRequired[list[Count]]
    divisor: Positive | None
    span: NotRequired[float]
    weighty: Count
    wrappers: dict[str, list[bool]]


class Average(TypedDict):
    since: Count
    averages: Tensors


class Spikes(TypedDict):
    log_norms: list[Annotated[float, between(-746, 710)]]  # the range of a float's logarithm
    streak: Count


class State(TypedDict):
    format: Natural
    ranks: Natural
    updates: Count
    skips: Count
    parameters: dict[str, Parameter]
    masters: Tensors
    optimizers: list[Optimizer]
    schedulers: list[Scheduler]
    loss_scale: LossScale
    window: Window | None
    running_stats: Tensors
    buffers: NotRequired[Tensors]
    agreement: NotRequired[Agreement]
    ema: NotRequired[Average]
    spikes: NotRequired[Spikes]


class Model(TypedDict):
    state: dict[str, Any]
    left_out: dict[str, list[int]]


class Random(TypedDict):
    python: tuple[Any, ...]
    numpy: dict[str, Any]
    torch: Tensor
    devices: Tensors
    used: NotRequired[list[str]]


class Trained(TypedDict):
    model: Model
    stepper: State


class File(TypedDict):
    format: Natural
    trained: list[Trained]
    random: Annotated[list[Random], Must(bool, "not empty")]
    extra: Any


def validate(saved: Any, record: type) -> None:
    if found := [f"{'.'.join(map(str, path))} ({what})" for path, what in faults(saved, record)]:
        raise CheckpointError(f"damaged at {listing(found)}; use an earlier checkpoint")
