"""Callbacks that see each update before it is applied. The recorder is one."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from surestep.common.scalars import Number
from surestep.optim.adapters import GradientTables
from surestep.report import Report
from surestep.training.parameter_index import ParameterIndex
from surestep.update.stages import Measurement


class Update(NamedTuple):
    """An update that is decided and not yet applied. A watcher may read its tensors, and not change them."""

    report: Report  # on a GPU, reading a field waits
    parameters: ParameterIndex
    gradients: list[GradientTables]  # times `measurement.factor`, they are the true ones
    measurement: Measurement
    decision: Tensor
    loss_scale: Number
    weight: Number

    @property
    def deferred(self) -> bool:
        """Whether the decision is on a GPU, where the host learns of it one update late."""
        return self.measurement.decider.defers


class Watchers:
    """Each is called once for a window, however often it is replayed, and on every rank."""

    def __init__(self) -> None:
        self._watchers: OrderedDict[int, Callable[[Update], object]] = OrderedDict()

    def register(self, watcher: Callable[[Update], object]) -> RemovableHandle:
        handle = RemovableHandle(self._watchers)
        self._watchers[handle.id] = watcher
        return handle

    def tell(self, update: Update) -> None:
        for watcher in list(self._watchers.values()):
            watcher(update)
