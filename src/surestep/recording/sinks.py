"""Hands a recorder's numbers to TensorBoard, or to a function such as `wandb.log`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

from surestep.errors import log


class ScalarWriter(Protocol):
    """The part of TensorBoard's `SummaryWriter` that is used."""

    def add_scalar(self, tag: str, value: float, step: int, /) -> object: ...


Sink = ScalarWriter | Callable[..., object]


class Sinks:
    """A sink that raises must not stop the training, least of all on one rank alone."""

    def __init__(self, sinks: Sequence[Sink]) -> None:
        if not isinstance(sinks, Sequence):
            raise ValueError(f"sinks: got a {type(sinks).__name__}; give a list, even of one")
        for sink in sinks:
            if not (hasattr(sink, "add_scalar") or callable(sink)) or isinstance(sink, type):
                raise ValueError(
                    f"sinks: {sink!r} is not one; give a SummaryWriter(), or a function that takes "
                    "(values, step=), such as wandb.log"
                )
        self._sinks: list[Any] = list(sinks)
        self._warned: set[int] = set()

    def __bool__(self) -> bool:
        return bool(self._sinks)

    def send(self, values: Mapping[str, float], step: int) -> None:
        finite = {name: value for name, value in values.items() if math.isfinite(value)}
        for sink in self._sinks if finite else ():
            with self._guarded(sink):
                if hasattr(sink, "add_scalar"):
                    for name, value in finite.items():
                        sink.add_scalar(name, value, step)
                else:
                    sink({**finite}, step=step)

    def flush(self) -> None:
        """A writer stays open, since it is the user's."""
        for sink in self._sinks:
            if hasattr(sink, "add_scalar") and hasattr(sink, "flush"):
                with self._guarded(sink):
                    sink.flush()

    @contextmanager
    def _guarded(self, sink: Sink) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if id(sink) not in self._warned:
                self._warned.add(id(sink))
                log.warning(
                    "the sink %s raised %s: %s. Training goes on; it is still called, with no more warnings",
                    getattr(sink, "__qualname__", type(sink).__name__),
                    type(error).__name__,
                    error,
                )
