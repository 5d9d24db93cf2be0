"""Entering a list of contexts, which is usually empty."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

Context = AbstractContextManager[Any]

_NOTHING = nullcontext()


def together(contexts: Sequence[Context]) -> Context:
    """They are entered in order. Even an empty `ExitStack` would show in the time of a small model's step."""
    return _stacked(contexts) if contexts else _NOTHING


@contextmanager
def _stacked(contexts: Sequence[Context]) -> Iterator[None]:
    with ExitStack() as stack:
        for context in contexts:
            stack.enter_context(context)
        yield
