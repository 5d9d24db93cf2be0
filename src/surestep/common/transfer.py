"""Moving a few numbers between the host and a device without waiting for it."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


def refuse_capture() -> None:
    """Raise inside `torch.cuda.graph`, whose replays would skip all that the host does for an update."""
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "surestep cannot be captured in a CUDA graph: a replay would use stale addresses and rates, and "
            "count no update. Capture the model alone (torch.cuda.make_graphed_callables), and step outside"
        )


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor` on `device`. Only the way to the CPU, or to a device other than a CUDA one, waits."""
    if tensor.device == device or device.type != "cuda":
        return tensor.to(device)
    if tensor.is_cpu:
        # A new pinned tensor each time. torch reuses its memory only once the copy has run, whereas a buffer
        # of our own would be overwritten whenever the host is an update ahead.
        tensor = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True).copy_(tensor)
    return tensor.to(device, non_blocking=True)


class Readback:
    """A copy of a small vector, and of any further numbers, on its way to the host.

    `wait` waits for the work that was queued before the copy, and for none that was queued since.
    """

    def __init__(self, vector: Tensor, *numbers: float | Tensor) -> None:
        self._numbers = [None if isinstance(number, Tensor) else float(number) for number in numbers]
        if tensors := [number.detach() for number in numbers if isinstance(number, Tensor)]:
            vector = torch.cat([vector, *(send(tensor, vector.device).view(1) for tensor in tensors)])
        self._values = vector
        self._arrived: torch.cuda.Event | None = None
        if vector.is_cuda:
            self._values = vector.to("cpu", non_blocking=True)
            self._arrived = torch.cuda.current_stream(vector.device).record_event()

    def __getstate__(self) -> dict[str, Any]:
        """An event cannot be copied, so a copy waits for it."""
        return vars(self) | {"_values": self.arrival(), "_arrived": None}

    def arrival(self) -> Tensor:
        refuse_capture()
        if self._arrived is not None:
            self._arrived.synchronize()
        return self._values

    def wait(self) -> list[float]:
        """The elements of the vector, then the numbers."""
        values: list[float] = self.arrival().tolist()
        length = len(values) - self._numbers.count(None)
        copied = iter(values[length:])
        return values[:length] + [next(copied) if number is None else number for number in self._numbers]


def fetch(tensor: Tensor) -> NDArray[Any]:
    """Read a tensor that the device is known to have finished, without queuing behind its later work."""
    with torch.cuda.stream(torch.cuda.Stream(tensor.device)) if tensor.is_cuda else nullcontext():
        return Readback(tensor).arrival().numpy(force=True)
