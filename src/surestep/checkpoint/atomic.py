"""Replacing a file so that, wherever the process or the machine stops, the old one or the new is whole."""

from __future__ import annotations

import os
import secrets
import shutil
import sys
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

if sys.platform != "win32":
    import fcntl

_IDLE = 600  # seconds without a write, after which the draft of any file counts as abandoned


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A draft, which takes the place of `path` if the block ends without an error."""
    path = Path(os.path.realpath(path))  # a link stays a link
    if path.exists() and not path.is_file():
        raise ValueError(f"path={str(path)!r}: exists and is not a file; one process saves to one file")
    path.parent.mkdir(parents=True, exist_ok=True)
    prefix = f".surestep-{zlib.crc32(os.fsencode(path.name)):08x}-"
    _sweep(path.parent, prefix)  # first, since the disk may be full of them
    _uncache(path)
    draft = path.with_name(f"{prefix}{secrets.token_hex(4)}.tmp")
    try:
        with open(draft, "xb") as file:
            _lock(file)
            with suppress(OSError):
                shutil.copymode(path, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
            if sys.platform == "win32":  # elsewhere the lock is held until the draft has its name
                file.close()
            os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)
    with suppress(OSError):  # not every system can sync a folder
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


@contextmanager
def watching(path: Path) -> Iterator[Callable[[], bool]]:
    """A function that says whether another file has taken the place of `path` since the block began."""
    with ExitStack() as stack:

        def identity() -> tuple[int, int] | None:
            try:  # it stays open, or the system could give its number to a later draft
                status = os.fstat(stack.enter_context(open(path, "rb")).fileno())
            except OSError:
                return None
            return status.st_dev, status.st_ino

        before = identity()
        yield lambda: identity() != before


def _uncache(path: Path) -> None:
    """Free the memory that caches the old file, as overwriting it would. Fresh pages can triple the time."""
    if sys.platform == "linux":
        with suppress(OSError), open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _lock(file: BinaryIO) -> bool:
    """False if a living process holds the file. Windows needs no lock: it will not delete an open file."""
    if sys.platform != "win32":
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return not isinstance(error, BlockingIOError)
    return True


def _sweep(folder: Path, prefix: str) -> None:
    """Delete the drafts of killed saves.

    On a network file system, another machine's lock may not show. So the drafts of other files also have
    to be idle.
    """
    for draft in folder.glob(".surestep-????????-????????.tmp"):
        with suppress(OSError):
            if draft.name.startswith(prefix) or time.time() - draft.stat().st_mtime > _IDLE:
                with open(draft, "r+b") as file:
                    abandoned = _lock(file)
                if abandoned:
                    draft.unlink()
