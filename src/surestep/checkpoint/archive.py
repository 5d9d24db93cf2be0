"""The file that `torch.save` writes: a zip archive, with a CRC-32 for each tensor that torch never checks."""

from __future__ import annotations

import io
import pickle
import zipfile
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch.utils.serialization import config

from surestep.checkpoint import header
from surestep.checkpoint.atomic import replacing
from surestep.errors import CheckpointError, listing

_CHUNK = 1 << 20  # small enough to be still in the cache when it is summed
_FOLDER = 0x10  # the attribute that marks a zip entry as a folder, which torch would then not read
_KEEP_IT_PLAIN = "keep to tensors, Python's own numbers, strings, lists, tuples and dicts"


def write(path: Path, content: dict[str, Any]) -> None:
    with replacing(path) as file:
        _dump(content, file)
        file.flush()
        _try_out(file.name)


def dumps(content: dict[str, Any]) -> bytes:
    buffer = io.BytesIO()
    _dump(content, buffer)
    _try_out(buffer.getvalue())
    return buffer.getvalue()


def _try_out(source: str | bytes) -> None:
    """Now, while the last checkpoint is still there. Of a file, this reads no tensor's bytes."""
    try:
        _open(source)
    except pickle.UnpicklingError as error:
        raise CheckpointError(
            f"extra, or a module's extra state, holds {_unreadable(source)}, which could not be "
            f"loaded without running code; {_KEEP_IT_PLAIN}"
        ) from error


def read(path: Path) -> dict[str, Any]:
    """The content of a whole checkpoint. Its tensors are mapped from the file, so copy what is to be kept."""
    with open(path, "rb") as file:
        _verify(file)
    content = loads(str(path))
    header.check(content, header.FILE)
    return content


def loads(source: str | bytes) -> dict[str, Any]:
    """What a file, or the result of `dumps`, holds."""
    try:
        content: dict[str, Any] = _open(source)
    except pickle.UnpicklingError as error:
        raise CheckpointError(
            f"holds {_unreadable(source)}, which could not be loaded without running code; "
            "if it is yours, allow it with torch.serialization.add_safe_globals"
        ) from error
    except (OSError, MemoryError):
        raise
    except Exception as error:  # an archive of something else can fail in any way
        raise CheckpointError(f"not made by {header.FILE}: torch cannot open it") from error
    return content


def _dump(content: dict[str, Any], file: BinaryIO) -> None:
    try:
        with config.patch({"save.compute_crc32": True}):  # type: ignore[attr-defined]
            torch.save(content, file)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise CheckpointError(
            f"extra, or a module's extra state, cannot be saved ({error}); {_KEEP_IT_PLAIN}"
        ) from error
    except RuntimeError as error:
        # After a full disk or a Ctrl-C, torch tries to finish the archive, and reports that failure instead.
        cause = error.__context__
        if isinstance(cause, OSError | KeyboardInterrupt | SystemExit):
            raise cause from None
        raise


def _readable(source: str | bytes) -> str | BinaryIO:
    return source if isinstance(source, str) else io.BytesIO(source)


def _open(source: str | bytes) -> Any:
    return torch.load(_readable(source), map_location="cpu", weights_only=True, mmap=isinstance(source, str))


def _unreadable(source: str | bytes) -> str:
    try:
        unsafe = torch.serialization.get_unsafe_globals_in_checkpoint(_readable(source))
        return listing(sorted(unsafe)) or "an object"
    except pickle.UnpicklingError:
        return "an object"


def _verify(file: BinaryIO) -> None:
    try:
        with zipfile.ZipFile(file) as archive:
            for entry in archive.infolist():
                if entry.compress_type != zipfile.ZIP_STORED or entry.external_attr & _FOLDER:
                    raise zipfile.BadZipFile(f"{entry.filename} is not stored as torch stores it")
                with archive.open(entry) as member:  # which checks the sum at its end
                    while member.read(_CHUNK):
                        pass
    except (zipfile.BadZipFile, EOFError, ValueError, RuntimeError, OverflowError, OSError) as error:
        raise CheckpointError(
            f"cut short, damaged or not made by {header.FILE} ({error}); use an earlier checkpoint"
        ) from error
