"""`save` and `load`: steppers, their models and the random state, in one file or folder."""

from __future__ import annotations

from collections.abc import Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch

from surestep.checkpoint import archive, folder, header, optimizers, spread, weights
from surestep.checkpoint.atomic import watching
from surestep.checkpoint.mapped import paging_out
from surestep.checkpoint.state import (
    Loading,
    about,
    gather,
    has_same_ranks,
    tearing_on_failure,
    whole_or_absent,
)
from surestep.checkpoint.values import plain, revived
from surestep.common import rng
from surestep.errors import CheckpointError
from surestep.parallel.ranks import Ranks
from surestep.parallel.shards import any_sharded
from surestep.training.core import Core

_ATTEMPTS = 20  # to read a checkpoint that another process keeps replacing


def save(file: Path, cores: Sequence[Core], extra: Any, frozen: bool) -> None:
    ranks, trained = _at_rest(cores), []
    with ranks.together():
        states = list(map(gather, cores))
        for core, state in zip(cores, states, strict=True):
            for record in state["optimizers"]:
                optimizers.check_storable(record, core.engine.shards)
    for core, state in zip(cores, states, strict=True):
        own = [name for optimizer in state["optimizers"] for name in optimizer["state"]]
        stepped = own if frozen else {name for each in ranks.values(own) for name in each}
        trained.append({"model": weights.gather(core.model, frozen, stepped), "stepper": state})
    random = [plain(rng.state(_devices(cores)), "the random state")]
    content = {**header.header(header.FILE), "trained": trained, "random": random, "extra": extra}
    if ranks.size > 1 or folder.is_ours(file) or any(any_sharded(core.index.everything) for core in cores):
        spread.write(file, ranks, content, cores)
    else:
        archive.write(file, content)


def read(path: Path, ranks: Ranks, cores: Sequence[Core] = ()) -> dict[str, Any]:
    """The checked content of a file or a folder, all from one save.

    torch opens a path several times, so a read that another process's save has overtaken starts again.
    """
    for _ in range(_ATTEMPTS):
        is_folder = any(ranks.values(path.is_dir()))
        with watching(folder.index_of(path) if is_folder else path) as replaced:
            try:
                content = _read_once(path, is_folder, ranks, cores)
            except Exception:  # on every rank
                if not any(ranks.values(replaced())):
                    raise
            else:
                if not any(ranks.values(replaced())):
                    return content
                del content
    raise CheckpointError(f"replaced during each of {_ATTEMPTS} attempts to read it; save it less often")


def _read_once(path: Path, is_folder: bool, ranks: Ranks, cores: Sequence[Core]) -> dict[str, Any]:
    if is_folder:
        return spread.read(path, ranks, cores)
    with ranks.together():
        return archive.read(path)


def load(file: Path, cores: Sequence[Core]) -> Any:
    ranks = _at_rest(cores)
    with about(file):
        content = read(file, ranks, cores)
        if len(content["trained"]) != len(cores):
            raise CheckpointError(
                f"holds {len(content['trained'])} steppers, but {len(cores)} were given; "
                "give the same, in the same order"
            )
        with ranks.together():
            pairs = [
                (_checked(core, saved), saved["model"])
                for core, saved in zip(cores, content["trained"], strict=True)
            ]
        extra = deepcopy(content["extra"])
        pages = paging_out(content["trained"] if file.is_file() else ())
        with pages, whole_or_absent() as undo:
            with ranks.together():
                for loading, _ in pairs:
                    loading.attempt(undo)
                undo.callback(rng.load, rng.state())
                # On other ranks, one rank's generators would give them all the same draws.
                if ranks.size == 1 or has_same_ranks(cores[0], pairs[0][0].state):
                    rng.load(revived(content["random"][0]), _devices(cores))
            with ranks.together():
                for loading, model in pairs:  # last, since only a copy of the weights could undo this
                    weights.restore(loading.core.model, model)
    for loading, _ in pairs:  # all first: a window clears `.grad` in the whole of a model that may be shared
        loading.core.window.clear()
    with pages, tearing_on_failure(cores):
        for loading, _ in pairs:
            loading.commit(model_loaded=True)
    return extra


def _checked(core: Core, saved: dict[str, Any]) -> Loading:
    weights.check(core.model, saved["model"])
    loading = Loading(core, saved["stepper"])
    for name in loading.recast:  # a weight that had no master is the best master that there is
        if name in saved["model"]["state"] and loading.params[name].requires_grad:
            loading.masters.setdefault(name, saved["model"]["state"][name])
    return loading


def _devices(cores: Sequence[Core]) -> list[torch.device]:
    """Those that the models compute on. FSDP2 may keep the parameters on the CPU."""
    found = [param.device for core in cores for param in core.index.everything]
    return [*found, *(core.engine.ranks.device for core in cores)]


def _at_rest(cores: Sequence[Core]) -> Ranks:
    """Bring the cores to rest. Returns the ranks that they share."""
    first, *others = (core.engine.ranks for core in cores)
    if any((other.rank, other.size) != (first.rank, first.size) for other in others):
        raise ValueError("stepper: these span different ranks, so they cannot share a checkpoint; save each")
    for core in cores:
        core.rest()
    return first
