"""A real signal, at a chosen point inside surestep."""

import inspect
import os
import signal
import sys
from contextlib import contextmanager

import surestep

_PACKAGE = os.path.dirname(surestep.__file__)


@contextmanager
def signal_at(call, number=signal.SIGINT):
    """Raises the signal at that call of a function of surestep's, from 1. Yields a list of the calls."""
    calls = []

    def count(frame, event, _):
        is_generator = frame.f_code.co_flags & inspect.CO_GENERATOR  # closing one would swallow the error
        if event == "call" and not is_generator and frame.f_code.co_filename.startswith(_PACKAGE):
            calls.append(frame.f_code.co_name)
            if len(calls) == call:
                signal.raise_signal(number)

    previous = signal.signal(number, signal.default_int_handler)
    sys.setprofile(count)
    try:
        yield calls
    finally:
        sys.setprofile(None)
        left = signal.signal(number, previous)
    assert left is signal.default_int_handler
