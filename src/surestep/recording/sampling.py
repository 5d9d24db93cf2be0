"""What each parameter looks like at one update. It is worked out where the gradients are, and read later."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from surestep.common.scalars import Number, on_device
from surestep.common.transfer import Readback, send
from surestep.kernels.batched import BATCH, widened
from surestep.kernels.choice import shapes
from surestep.kernels.records import Clip
from surestep.kernels.table import Table
from surestep.optim.gradients import gradients_of
from surestep.parallel import norms, shards
from surestep.training.watchers import Update

TINY, HUGE = 2.0**-14, 2.0**15  # fp16's least normal number, and its last power of two


class Sample:
    """Of every trainable parameter, in the model's order. With shards, making one is a collective.

    `gain` turns a true gradient into the one that the backward pass had to hold.
    """

    @torch.no_grad()
    def __init__(self, update: Update, gain: Number) -> None:
        params, measurement, home = update.parameters.optimized, update.measurement, update.decision.device
        gradients = gradients_of(params, update.gradients[0].held)
        factor = measurement.factor
        unit = 1 / on_device(gain * factor, home).float()  # what is held, for each 1 in the backward pass

        own = torch.cat([send(_squares(params), home), _counts(gradients, unit, home)], dim=1)
        if update.gradients[0].freed:
            own[:, 1:] = math.nan
        if shards.any_sharded(params):
            own = norms.across_shards(params, own, largest=False)
        sums = torch.cat([send(measurement.by_parameter()[:, :1], home), own], dim=1)
        self._copy = Readback(sums.flatten(), factor)

        order = measurement.clip.norm_type
        self._root = 1.0 if order == math.inf else 1 / order
        place = {id(p): at for at, p in enumerate(params) if p.requires_grad or gradients[at] is not None}
        self._rows = [place[id(param)] for param in update.parameters.everything if id(param) in place]
        self._sizes = np.array([params[row].numel() for row in self._rows])
        self.names = [update.parameters.names[row] for row in self._rows]

    def read(self) -> dict[str, list[Any]]:
        """As strict JSON, to four digits. It waits for the device."""
        *sums, factor = self._copy.wait()
        powers, squares, nonzero, normal, huge = np.reshape(sums, (-1, 5))[self._rows].T
        with np.errstate(all="ignore"):
            columns = {
                "grad_norm": powers**self._root * factor,
                "weight_norm": np.sqrt(squares),
                "zero": (self._sizes - nonzero) / self._sizes,
                "tiny": (nonzero - normal) / self._sizes,
                "huge": huge / self._sizes,
            }
        return {name: list(map(_short, column.tolist())) for name, column in columns.items()}


def _short(value: float) -> float | None:
    return (float(f"{value:.4g}") or 0) if math.isfinite(value) else None


def _squares(params: Sequence[Tensor]) -> Tensor:
    """A column of the weights' sums of squares, by the kernel that measures gradients."""
    weights, parts = list(map(shards.local, params)), []
    for shape in shapes(weights):
        partials = shape.backend.measure(Table(shape, [shape.pick(weights)]), 1.0, Clip())
        parts.append((np.array(shape.members), partials))
    return norms.by_parameter(len(params), parts, largest=False)[:, :1]


def _counts(gradients: Sequence[Tensor | None], unit: Tensor, home: torch.device) -> Tensor:
    """For each gradient, the elements that are not zero, that are not tiny either, and that are huge."""
    counts = torch.zeros(len(gradients), 3, dtype=torch.float64, device=home)
    low, high = unit * TINY, unit * HUGE
    for row, gradient in enumerate(gradients):
        if gradient is None:
            continue
        low, high = send(low, gradient.device), send(high, gradient.device)
        for piece in _entries(shards.local(gradient)).split(BATCH):  # which bounds the temporaries
            sizes = widened(piece).abs()
            found = [torch.count_nonzero(each) for each in (sizes, sizes >= low, sizes >= high)]
            counts[row] += send(torch.stack(found), home)
    return counts


def _entries(gradient: Tensor) -> Tensor:
    return (gradient if gradient.layout == torch.strided else widened(gradient).values()).reshape(-1)
