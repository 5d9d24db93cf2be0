"""The values of `Stepper.log`, averaged over a window by the sample weights of its micro-batches."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from surestep.common.scalars import Number, weighted
from surestep.common.torch_private import running_node
from surestep.common.transfer import send
from surestep.parallel.ranks import Ranks
from surestep.parallel.shards import is_sharded
from surestep.training.metric_sums import Sums, exchange_for
from surestep.training.parameter_index import ParameterIndex

RESERVED = "loss", "grad_norm", "lr"  # a sink gets these beside the metrics, in one flat dict


def checked_values(values: Mapping[str, Any]) -> dict[str, Number]:
    """The arguments of a `log`, as numbers and detached copies of tensors. No device is read."""
    return {name: _checked(name, value) for name, value in values.items()}


def _checked(name: str, value: Any) -> Number:
    if name in RESERVED:
        raise ValueError(f"{name}=: every report has this name already; choose another, such as my_{name}")
    if isinstance(value, Tensor):
        if value.ndim or value.is_complex():
            raise ValueError(
                f"{name}=: got a {value.dtype} tensor of shape {tuple(value.shape)}; give one real number, "
                "such as its mean()"
            )
        if not torch.compiler.is_compiling() and is_sharded(value):
            raise ValueError(f"{name}=: got a DTensor, which may be one rank's part; give its full_tensor()")
        return value.detach().clone()
    if isinstance(value, (np.generic, np.ndarray)) and not value.ndim:
        value = value.item()
    if not isinstance(value, Real):
        raise ValueError(f"{name}=: got a {type(value).__name__}; give a number or a 0-dim tensor")
    return float(value)


class Metrics:
    """A value waits in `pending` for the next backward pass, and then joins the sums of the open window.

    The sums go whenever the window does. So a replay counts only the micro-batches that it runs again.
    """

    def __init__(self, ranks: Ranks) -> None:
        self.pending: dict[str, Number] = {}
        self._sums: Sums = {}
        self._exchange = exchange_for(ranks)
        self.in_forward = False  # one with gradients, inside which `no_grad` does not mean evaluation

    def log(self, values: Mapping[str, Any], muted: Callable[[], bool]) -> None:
        """`torch.compile` traces this without a graph break. What it logs during backward, `count` drops."""
        checked = checked_values(values)
        if not torch.compiler.is_compiling() and (muted() or running_node() is not None):
            return
        if torch.is_grad_enabled() or self.in_forward:
            self.pending.update(checked)

    def count(self, values: Mapping[str, Number], weight: Number, index: ParameterIndex) -> None:
        """Add a micro-batch after its backward pass. `values` is what was pending before that pass."""
        self.pending = {}
        for name, value in values.items():
            if isinstance(value, Tensor):
                stays = index.defers and value.device.type == index.home.type
                value = send(value, index.home).double() if stays else float(value)
            total, weights = self._sums.get(name, (0.0, 0.0))
            self._sums[name] = total + weighted(value, weight), weights + weight

    def outgoing(self, index: ParameterIndex) -> Tensor | None:
        """A vector for the window to sum over the ranks, with its own totals."""
        return self._exchange.outgoing(self._sums, index)

    def means(self, summed: Tensor | None, index: ParameterIndex) -> Callable[[], dict[str, float]]:
        """Given that sum, a function that returns the means. Only calling it waits for a device."""
        return self._exchange.means(self._sums, summed, index)

    def close(self) -> None:
        """The window has ended. What is pending belongs to the next."""
        self._sums = {}

    def discard(self) -> None:
        self.pending, self._sums = {}, {}

    def state(self) -> dict[str, list[float]]:
        return {name: list(map(float, pair)) for name, pair in self._sums.items()}

    def load(self, saved: Mapping[str, Sequence[float]]) -> None:
        self.pending, self._sums = {}, {name: (total, weights) for name, (total, weights) in saved.items()}
