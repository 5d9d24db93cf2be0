"""The text that the demo learns: Python's own manual, or a file however it was saved."""

from __future__ import annotations

import codecs
import re
import unicodedata
from pathlib import Path
from typing import NamedTuple

MOST_BYTES = 16 * 2**20  # far more than a run gets through

# UTF-32 comes first, because its little-endian mark begins with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "UTF-32-LE",
    codecs.BOM_UTF32_BE: "UTF-32-BE",
    codecs.BOM_UTF16_LE: "UTF-16-LE",
    codecs.BOM_UTF16_BE: "UTF-16-BE",
}
# From the surrogate that stands for a byte that is not UTF-8, to that byte in Windows' superset of Latin-1.
_WESTERN = {0xDC00 + byte: bytes([byte]).decode("cp1252", "replace") for byte in range(0x80, 0x100)}
_JUNK = re.compile(r"[\x00-\x08\x0e-\x1f\x7f-\x9f\ufffd]")
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")


class Text(NamedTuple):
    name: str
    lines: list[str]
    """None is blank, and each has single spaces between its words."""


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
    try:
        with path.open("rb") as file:
            data, more = file.read(MOST_BYTES), bool(file.read(1))
    except OSError as error:
        raise ValueError(f"--text {path}: {error.strerror or error}; give a readable text file") from None

    content, encoding = _decode(data, whole=not more)
    content, junk = _JUNK.subn("", _COLOURS.sub("", content))
    if junk > 1 + len(content) // 100:  # a stray one, such as DOS's end-of-file mark, is let through
        raise ValueError(f"--text {path}: holds binary data, not text; unpack it or export it as plain text")
    if not (lines := _lines(content)):
        raise ValueError(f"--text {path}: is empty; give a file with some text in it")
    part = f", first {MOST_BYTES >> 20} MiB" if more else ""
    return Text(f"{path.name} (read as {encoding}{part})", lines)


def _decode(data: bytes, whole: bool) -> tuple[str, str]:
    """The characters, and the name of the encoding that they were read in."""
    if wide := _wide_encoding(data):
        return codecs.getincrementaldecoder(wide)("replace").decode(data, whole), wide
    content = codecs.getincrementaldecoder("utf-8")("surrogateescape").decode(data, whole)
    mended = content.translate(_WESTERN)
    return mended, "UTF-8" if mended == content else "Windows-1252"


def _wide_encoding(data: bytes) -> str | None:
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return encoding
    # With no mark, UTF-16 still shows: spaces and Latin letters put their zeros all on one side.
    even, odd = data[0::2].count(0), data[1::2].count(0)
    if max(even, odd) > len(data) // 20 + 10 * min(even, odd):
        return "UTF-16-BE" if even > odd else "UTF-16-LE"
    return None


def _lines(content: str) -> list[str]:
    content = unicodedata.normalize("NFC", content.replace("\ufeff", ""))
    return [" ".join(words) for line in content.splitlines() if (words := line.split())]
