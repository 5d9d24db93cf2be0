"""A look at each update from the inside, for the recorder."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from surestep.report import Report
from surestep.training.parameter_index import ParameterIndex
from surestep.update.stages import Measurement, Source


class Update(NamedTuple):
    """An update that is decided and not yet applied. A watcher may read its tensors, and not change them."""

    report: Report  # on a GPU, reading a field waits
    index: ParameterIndex
    sources: list[Source]  # times `measurement.factor`, their gradients are the true ones
    measurement: Measurement
    decision: Tensor
    loss_scale: Tensor
    weight: Tensor


class Watchers:
    """Each hears of a window once, however often it is replayed, and on every rank."""

    def __init__(self) -> None:
        self._watchers: OrderedDict[int, Callable[[Update], object]] = OrderedDict()

    def register(self, watcher: Callable[[Update], object]) -> RemovableHandle:
        handle = RemovableHandle(self._watchers)
        self._watchers[handle.id] = watcher
        return handle

    def tell(self, update: Update) -> None:
        for watcher in list(self._watchers.values()):
            watcher(update)
