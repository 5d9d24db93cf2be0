"""A recording on disk: JSON Lines that are only ever appended. See docs/reference/run-log-format.md."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any, BinaryIO

from surestep.errors import log

# Raise it for any change that an earlier version would misread. A new key or kind of line is safe.
FORMAT = 1
KIND = "surestep.Recorder"

FIRST_LINE = 4096  # the most of a file that is read to learn what it is
_BLOCK = 1 << 16


def check_header(line: str | bytes) -> None:
    """Raise unless `line` begins a recording, in a format that this version knows."""
    try:
        header = json.loads(line)
    except (ValueError, RecursionError):
        header = None
    if not (isinstance(header, dict) and header.get("kind") == KIND):
        raise ValueError(f"not made by {KIND}")
    if type(number := header.get("format")) is not int:
        raise ValueError(f"not made by {KIND}, which would not give the format as {number!r}")
    if number > FORMAT:
        raise NewerFormat(
            f"in format {number}, but this version of surestep knows up to format {FORMAT}; upgrade surestep"
        )


class NewerFormat(ValueError):
    pass


class Appender:
    """Adds whole lines to a recording. Nothing is buffered, so a process that is killed loses none."""

    def __init__(self, path: Path) -> None:
        if path.exists():
            _check_ours(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        self._path, self._failing = path, False
        self._file = open(path, "a+b", buffering=0)  # noqa: SIM115
        try:
            _repair_last_line(self._file)
            self._put([{"kind": KIND, "format": FORMAT}])
        except BaseException:
            self.close()
            raise

    def write(self, lines: list[dict[str, Any]]) -> bool:
        """Append lines, and return whether it worked. A full disk must not stop training on any rank."""
        try:
            if self._failing:
                _repair_last_line(self._file)
            self._put(lines)
        except OSError as error:
            if not self._failing:
                log.warning("%s: %s; updates go unrecorded until it can be written again", self._path, error)
            self._failing = True
        else:
            self._failing = False
        return not self._failing

    def close(self) -> None:
        self._file.close()

    def _put(self, lines: list[dict[str, Any]]) -> None:
        data = "".join(f"{_encode(line)}\n" for line in lines).encode()
        while data:
            data = data[self._file.write(data) :]


_encode = json.JSONEncoder(allow_nan=False, separators=(",", ":")).encode


def _check_ours(path: Path) -> None:
    try:
        if not path.is_file():
            raise ValueError("not a file")
        with path.open("rb") as file:
            if first := file.readline(FIRST_LINE):
                check_header(first.decode("utf-8-sig", "replace"))
    except ValueError as error:
        advice = "" if isinstance(error, NewerFormat) else ", and is left as it is; give another path"
        raise ValueError(f"path={str(path)!r}: is {error}{advice}") from None


def _repair_last_line(file: BinaryIO) -> None:
    """Drop a last line that was cut off, or end one that lacks only its newline."""
    start = file.seek(_last_line(file))
    if last := file.read():
        try:
            json.loads(last)
        except (ValueError, RecursionError):
            file.truncate(start)
        else:
            file.write(b"\n")


def _last_line(file: BinaryIO) -> int:
    """Where the text after the last newline starts. A crash can leave megabytes of NULs there."""
    for stop in range(file.seek(0, os.SEEK_END), 0, -_BLOCK):
        start = file.seek(max(stop - _BLOCK, 0))
        if (at := file.read(stop - start).rfind(b"\n")) >= 0:
            return start + at + 1
    return 0
