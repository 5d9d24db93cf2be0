"""How surestep fails: its exceptions, its log, and the checks that arguments go through."""

from __future__ import annotations

import logging
import math
import unicodedata
from collections.abc import Sequence
from functools import cache
from numbers import Integral, Real

# Controls, invisible formatting such as a change of direction, lone surrogates, and line breaks.
_UNPRINTABLE = "Cc", "Cf", "Cs", "Zl", "Zp"


def printable(text: str, encoding: str = "utf-8") -> str:
    """`text` on one line, with "?" for whatever would steer a terminal, or is beyond its encoding."""
    if not text.isprintable():
        text = "".join("?" if unicodedata.category(each) in _UNPRINTABLE else each for each in text)
    return text.encode(encoding, "replace").decode(encoding)


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.expandtabs(2).split("\n")))


def _make_printable(record: logging.LogRecord) -> bool:
    message = record.getMessage()
    if (harmless := printable(message)) != message:
        record.msg, record.args = harmless, ()
    return True


log = logging.getLogger("surestep")
log.addFilter(_make_printable)


class CheckpointError(ValueError):
    """A checkpoint is damaged, foreign, newer or of another run; or a state could not be loaded if saved."""

    def __str__(self) -> str:
        """The message may quote a file that anyone could have written."""
        return printable_lines(super().__str__())


class DivergenceError(FloatingPointError):
    """Too many updates in a row were not finite. The weights are still the last good ones."""

    def __init__(self, message: str, reason: str | None = None, culprits: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.reason = reason
        self.culprits = list(culprits)


@cache
def log_once(message: str) -> None:
    log.warning(message)


def listing(names: Sequence[str], most: int = 5) -> str:
    """The first few of `names`, for a message."""
    shown = printable(", ".join(names[:most]))
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"


def positive(name: str, value: object, advice: str = "", *, infinite: bool = False) -> float:
    """`value` as a float, if it is a number above zero."""
    number = float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    if not (number > 0 and (infinite or number < math.inf)):
        kind = "a number" if infinite else "a finite number"
        raise ValueError(f"{name}={value!r}: must be {kind} above 0{'; ' if advice else ''}{advice}")
    return number


def count(name: str, value: object, why: str = "must be at least 1") -> int:
    """`value` as an int, if it is a whole number from 1 up."""
    if not isinstance(value, Integral) or isinstance(value, bool):
        raise ValueError(f"{name}={value!r}: must be an int")
    if int(value) < 1:
        raise ValueError(f"{name}={value!r}: {why}")
    return int(value)
