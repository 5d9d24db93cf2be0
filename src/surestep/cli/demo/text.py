"""The text that the demo learns: Python's own manual, or a file however it was saved."""

from __future__ import annotations

import codecs
import re
import unicodedata
from pathlib import Path
from typing import NamedTuple

MOST_BYTES = 16 * 2**20  # far more than a run gets through

_UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
# A byte that is not UTF-8 is read as Windows-1252, so that a file which mixes the two reads too.
_WESTERN = {0xDC00 + byte: bytes([byte]).decode("cp1252", "replace") for byte in range(0x80, 0x100)}
_JUNK = re.compile(r"[\x00-\x08\x0e-\x1f\x7f-\x9f\ufffd]")
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")


class Text(NamedTuple):
    name: str
    lines: list[str]
    """No line is blank, and words are separated by single spaces."""


def python_manual() -> Text:
    """The pages behind `help()`, without their tables and the rules under their headings."""
    try:
        from pydoc_data.topics import topics
    except ImportError:
        raise ValueError("this Python comes without its manual (pydoc_data); give --text FILE") from None
    lines = _lines("\n".join(topics.values()))
    prose = [line for line in lines if "|" not in line and any(map(str.isalpha, line))]
    return Text("Python's manual", prose)


def read_text(path: Path) -> Text:
    """The lines of a file in UTF-8, UTF-16, UTF-32 or Latin-1, with any line endings."""
    import chardet

    try:
        with path.open("rb") as file:
            data, more = file.read(MOST_BYTES), bool(file.read(1))
    except OSError as error:
        raise ValueError(f"--text {path}: {error.strerror or error}; give a readable text file") from None

    found = chardet.detect(data, include_encodings=_UNICODE, no_match_encoding="utf-8")
    encoding = (found["encoding"] or "utf-8").upper()
    errors = "surrogateescape" if encoding.startswith("UTF-8") else "replace"
    decoded = codecs.getincrementaldecoder(encoding)(errors).decode(data, final=not more)
    content, junk = _JUNK.subn("", _COLOURS.sub("", western := decoded.translate(_WESTERN)))
    if junk > 1 + len(content) // 100:  # a stray one, such as DOS's end-of-file mark, is let through
        raise ValueError(f"--text {path}: holds binary data, not text; unpack it or export it as plain text")
    if not (lines := _lines(content)):
        raise ValueError(f"--text {path}: is empty; give a file with some text in it")
    part = f", first {MOST_BYTES >> 20} MiB" if more else ""
    name = encoding if western == decoded else "Windows-1252"
    return Text(f"{path.name} (read as {name}{part})", lines)


def _lines(content: str) -> list[str]:
    content = unicodedata.normalize("NFC", content.replace("\ufeff", ""))
    return [" ".join(words) for line in content.splitlines() if (words := line.split())]
