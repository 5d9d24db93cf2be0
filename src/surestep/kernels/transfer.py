"""Moving a few numbers between the host and a device without waiting for it."""

from __future__ import annotations

import torch
from torch import Tensor


class Readback:
    """A copy of a small tensor on its way to the host.

    `wait` waits for the work that was queued before the copy, and for none that was queued since.
    """

    def __init__(self, tensor: Tensor) -> None:
        self._values = tensor
        self._arrived: torch.cuda.Event | None = None
        if tensor.is_cuda:
            self._values = tensor.to("cpu", non_blocking=True)
            self._arrived = torch.cuda.current_stream(tensor.device).record_event()

    def wait(self) -> list[float]:
        if self._arrived is not None:
            self._arrived.synchronize()
        return self._values.tolist()
