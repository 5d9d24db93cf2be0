"""Format 1, which every later version must read. docs/checkpoints.md says what each key means.

A `dict[str, ...]` is keyed by the name of a parameter or buffer, unless it is someone else's record.
Unknown keys are ignored.
"""

from __future__ import annotations

from functools import cache
from typing import Annotated, Any

from pydantic import Field, InstanceOf, TypeAdapter, ValidationError
from torch import Tensor
from typing_extensions import NotRequired, TypedDict  # pydantic does not take typing's before Python 3.12

from surestep.errors import CheckpointError, listing

Count = Annotated[int, Field(ge=0)]
Natural = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Tensors = dict[str, InstanceOf[Tensor]]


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
    weightless: NotRequired[Count]
    loss: float
    weight: float
    overflows: Count
    gradients: Tensors
    divisor: InstanceOf[Tensor] | float
    sums: Tensors
    sums_divisor: Positive
    metrics: NotRequired[dict[str, Annotated[list[float], Field(min_length=2, max_length=2)]]]


class Agreement(TypedDict):
    rank: Count
    engine: str
    divisor: Positive | None
    span: NotRequired[float]
    weighty: Count
    wrappers: dict[str, list[bool]]


class Average(TypedDict):
    since: Count
    averages: Tensors


class Spikes(TypedDict):
    log_norms: list[Annotated[float, Field(gt=-746, lt=710)]]  # the range of a float's logarithm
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
    torch: InstanceOf[Tensor]
    devices: Tensors


class Trained(TypedDict):
    model: Model
    stepper: State


class File(TypedDict):
    format: Natural
    trained: list[Trained]
    random: Annotated[list[Random], Field(min_length=1)]
    extra: Any


@cache
def _adapter(record: Any) -> TypeAdapter[Any]:
    return TypeAdapter(record)


def validate(saved: Any, record: type) -> None:
    try:
        _adapter(record).validate_python(saved, strict=True)
    except ValidationError as error:
        faults = [f"{'.'.join(map(str, fault['loc']))} ({fault['msg'].lower()})" for fault in error.errors()]
        raise CheckpointError(f"damaged at {listing(faults)}; use an earlier checkpoint") from None
