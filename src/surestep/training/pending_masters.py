"""Masters from a checkpoint in another precision, which restore the digits that its weights lack."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

from surestep.common.dtypes import wide
from surestep.kernels.formats import split


class PendingMasters:
    """The model may be loaded after the stepper, so the masters are kept until the weights are first used."""

    def __init__(self) -> None:
        self._waiting: list[tuple[Tensor, Tensor, torch.dtype]] = []

    def start(self, entries: Iterable[tuple[Tensor, Tensor, torch.dtype]]) -> None:
        """Each entry is a parameter, its saved master, and the half dtype in which its weight was saved."""
        self._waiting = [(param, master.to("cpu", copy=True), dtype) for param, master, dtype in entries]
        self.apply()

    def apply(self) -> None:
        """Copy the masters in. A weight that its master does not round to was edited, and stays."""
        for param, master, dtype in self._waiting:
            if param.shape == master.shape:
                weight, master = param.data, master.to(param.device)  # `.data`: a graph may already hold it
                untouched = master.to(dtype).to(weight.dtype) == weight
                if dtype == torch.bfloat16:  # a split master's weight is the other neighbour at some ties
                    untouched |= split(master)[0].to(weight.dtype) == weight
                weight.copy_(torch.where(untouched, master, weight.to(wide(weight.dtype))))

    def finish(self) -> None:
        if self._waiting:
            self.apply()
            self._waiting = []
