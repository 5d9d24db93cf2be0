"""Holding back SIGINT and SIGTERM, so that their handlers cannot stop an update half-way."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` converts to enums, which takes ten times as long
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

_PATIENCE = 5.0  # seconds. torchrun passes on a Ctrl-C that its workers have already had, but sooner


class _Waiting:
    """Stands in for a handler. Once released it only forwards, so it is harmless if it is left in place."""

    def __init__(self, handler: Callable[..., Any]) -> None:
        self.handler, self.released = handler, False
        self.arrival: tuple[float, FrameType | None] | None = None

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if self.released or (self.arrival and time.monotonic() - self.arrival[0] > _PATIENCE):
            self.arrival = None
            self.handler(number, frame)
        elif self.arrival is None:
            self.arrival = time.monotonic(), frame


def uninterrupted(work: Callable[..., Any], *arguments: Any) -> Any:
    """Call `work`, and afterwards the handlers of the signals that came meanwhile.

    A signal that is repeated after some seconds gets through, since the work may hang. This is a function and
    no context manager, because an interrupt can land between a `with` block and its exit.
    """
    held: list[tuple[int, _Waiting]] = []
    try:
        for number in _signal.SIGINT, _signal.SIGTERM:
            handler = _signal.getsignal(number)
            # Only Python's own handlers can raise. The default for SIGTERM leaves no process to be torn.
            if callable(handler) and (type(handler) is not _Waiting or handler.released):
                held.append((number, waiting := _Waiting(handler)))
                try:
                    _signal.signal(number, waiting)
                except ValueError:  # not the main thread, which alone runs handlers
                    held.pop()
                    break
        return work(*arguments)
    finally:
        _release(held)


def _release(held: list[tuple[int, _Waiting]]) -> None:
    if not held:
        return
    number, waiting = held.pop()
    try:
        waiting.released = True
        if _signal.getsignal(number) is waiting:  # or else the work has set a handler of its own
            _signal.signal(number, waiting.handler)
    finally:
        try:
            _release(held)
        finally:
            if waiting.arrival:
                waiting(number, waiting.arrival[1])
