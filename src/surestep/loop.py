"""The whole loop, for those who would rather not write it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, TypeVar

from torch import Tensor

from surestep.report import Report

if TYPE_CHECKING:
    from surestep.stepper import Stepper

Batch = TypeVar("Batch")
LossFunction = Callable[[Batch], Tensor | tuple[Tensor, float | Tensor]]


def run(stepper: Stepper, batches: Iterable[Batch], loss_fn: LossFunction[Batch]) -> Iterator[Report]:
    for batch in batches:
        try:
            with stepper.forward():
                result = loss_fn(batch)
        except BaseException:
            stepper.discard()
            raise
        loss, weight = result if isinstance(result, tuple) and len(result) == 2 else (result, 1.0)
        if report := stepper.step(loss, weight):
            yield report
    if report := stepper.flush():
        yield report
