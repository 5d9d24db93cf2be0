"""A `torch.distributed.checkpoint` folder, made atomic and given checksums.

torch overwrites a folder file by file. So each save writes a subfolder of its own, and then replaces the one
file that says where the tensors are: `.metadata`, at the top, where torch's own tools look for it.
"""

from __future__ import annotations

import json
import os
import pickle
import secrets
import shutil
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor

from surestep.checkpoint import header
from surestep.checkpoint.atomic import replacing
from surestep.common.torch_private import stored_files
from surestep.errors import CheckpointError
from surestep.parallel.ranks import Ranks

_INDEX, _SUMS, _PREFIX = ".metadata", "checksums.json", "surestep-"
_SAVES = _PREFIX + "[0-9a-f]" * 16
_CHUNK = 1 << 20


def is_ours(path: Path) -> bool:
    return path.is_dir() and any(path.glob(_SAVES))


def index_of(path: Path) -> Path:
    """The file that each save replaces."""
    return path / _INDEX


def write(path: Path, ranks: Ranks, tensors: dict[str, Tensor]) -> None:
    """Of a plain tensor that several ranks give under one key, any one copy is kept."""
    import torch.distributed.checkpoint as dcp

    draft = path / ranks.value_of(0, _PREFIX + secrets.token_hex(8))
    with ranks.together():
        if path.exists() and not path.is_dir():
            raise ValueError(
                f"path={str(path)!r}: exists and is not a folder; several ranks save to a folder"
            )
        for old in path.glob(_SAVES) if ranks.rank == 0 else ():
            if not (old / _SUMS).exists():  # of a killed save, and the disk may be full of them
                shutil.rmtree(old, ignore_errors=True)
    with _unwrapped(), ranks.on_device():
        dcp.save(tensors, checkpoint_id=draft, process_group=ranks.group, no_dist=ranks.size == 1)
    with ranks.together():
        own = {f"{draft.name}/{file.name}": _checksum(file) for file in draft.glob(f"__{ranks.rank}_*")}
    sums = {name: value for each in ranks.values(own) for name, value in each.items()}
    with ranks.together():
        if ranks.rank == 0:
            # From the disk: the metadata that torch 2.11's `save` returns does not name the files.
            _commit(path, draft, dcp.FileSystemReader(draft).read_metadata(), sums)


def _commit(path: Path, draft: Path, index: Any, sums: dict[str, int]) -> None:
    if not all(name in sums and (path / name).exists() for name in stored_files(index, into=draft.name)):
        raise CheckpointError(
            f"{path}: rank 0 does not see what the others wrote; give every rank the same path, on a file "
            "system that they share"
        )
    pickled = pickle.dumps(index)
    with replacing(draft / _SUMS) as file:
        file.write(json.dumps({"index": zlib.crc32(pickled), "files": sums}).encode())
    with replacing(path / _INDEX) as file:
        file.write(pickled)
    for old in path.glob(_SAVES):
        if old != draft:
            shutil.rmtree(old, ignore_errors=True)


def verify(path: Path, ranks: Ranks) -> dict[str, Any]:
    """Check the folder, each rank a share of it. Returns the size and properties of each tensor, by key."""
    with ranks.together():
        if not (is_ours(path) and (path / _INDEX).exists()):
            raise CheckpointError(f"a folder, but not one that {header.FILE} has finished")
        pickled = (path / _INDEX).read_bytes()
        # The index is a pickle, so it is opened only once a save is found that vouches for its bytes.
        vouched = (each for each in _manifests(path) if each["index"] == zlib.crc32(pickled))
        if (manifest := next(vouched, None)) is None:
            raise CheckpointError(f"damaged in {_INDEX} or {_SUMS}; use an earlier checkpoint")
        for name, expected in sorted(manifest["files"].items())[ranks.rank :: ranks.size]:
            if not (path / name).is_file() or _checksum(path / name) != expected:
                raise CheckpointError(f"{name} is missing, cut short or damaged; use an earlier checkpoint")
        return dict(pickle.loads(pickled).state_dict_metadata)


def fill(path: Path, targets: dict[str, Tensor]) -> None:
    """Read into tensors, which may be cut in another way than the saved ones. This is no collective."""
    import torch.distributed.checkpoint as dcp

    with _unwrapped():
        dcp.load(targets, checkpoint_id=path, no_dist=True)


def size(path: Path) -> int:
    return sum(file.stat().st_size for file in path.glob(f"{_SAVES}/*"))


def _manifests(path: Path) -> Iterator[dict[str, Any]]:
    for file in path.glob(f"{_SAVES}/{_SUMS}"):
        try:
            manifest = json.loads(file.read_bytes())
        except ValueError:
            continue
        if isinstance(manifest, dict) and manifest.keys() >= {"index", "files"}:
            yield manifest


def _checksum(path: str | os.PathLike[str]) -> int:
    value = 0
    with open(path, "rb") as file:
        while chunk := file.read(_CHUNK):
            value = zlib.crc32(chunk, value)
    return value


@contextmanager
def _unwrapped() -> Iterator[None]:
    """torch reports a full disk, like any failure of a rank, in an exception that is no `Exception`."""
    from torch.distributed.checkpoint import CheckpointException

    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is ")  # "... disabled", as was asked for
            yield
    except CheckpointException as error:
        first, _ = error.failures[min(error.failures)]
        raise first from error
