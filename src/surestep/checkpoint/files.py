"""`save` and `load`: steppers, their models and the random state, in one file or folder."""

from __future__ import annotations

import os
from collections.abc import Sequence
from copy import deepcopy
from pathlib import Path
from typing import TYPE_CHECKING, Any

from surestep.checkpoint import archive, folder, header, spread, weights
from surestep.checkpoint.state import Loading, Parts, about, whole_or_absent
from surestep.checkpoint.values import plain, revived
from surestep.common import rng
from surestep.errors import CheckpointError
from surestep.parallel.ranks import Ranks
from surestep.parallel.shards import any_sharded

if TYPE_CHECKING:
    from surestep.stepper import Stepper


def save(
    path: str | os.PathLike[str], stepper: Stepper | Sequence[Stepper], extra: Any = None, frozen: bool = True
) -> None:
    """Save all that a run needs to go on exactly, after any micro-batch. The file is replaced atomically.

    Args:
        path: The file; with several ranks, which all call this, a folder. Missing folders are made.
        stepper: One or several. Each is saved with its model.
        extra: What else the run needs, such as its position in the data. `load` returns it.
        frozen: False leaves frozen parameters out, as for LoRA.
    """
    file, steppers = _file(path), _steppers(stepper)
    ranks, parts, trained = _ranks(steppers), [each._parts() for each in steppers], []
    with ranks.together():
        states = [each.state_dict() for each in steppers]
    for part, state in zip(parts, states, strict=True):
        own = [name for optimizer in state["optimizers"] for name in optimizer["state"]]
        stepped = own if frozen else {name for each in ranks.values(own) for name in each}
        trained.append({"model": weights.gather(part.model, frozen, stepped), "stepper": state})
    random = [plain(rng.state(), "the random state")]
    content = {**header.header(header.FILE), "trained": trained, "random": random, "extra": extra}
    if ranks.size > 1 or folder.is_ours(file) or any(any_sharded(part.index.everything) for part in parts):
        spread.write(file, ranks, content, parts)
    else:
        archive.write(file, content)


def read(path: Path, ranks: Ranks, steppers: Sequence[Parts] = ()) -> dict[str, Any]:
    """The checked content of a file or a folder."""
    if any(ranks.values(path.is_dir())):
        return spread.read(path, ranks, steppers)
    with ranks.together():
        return archive.read(path)


def load(path: str | os.PathLike[str], stepper: Stepper | Sequence[Stepper]) -> Any:
    """Put the steppers, their models and the random state back as they were saved. Returns `extra`.

    A damaged, foreign, newer or mismatched file raises `CheckpointError`, and changes nothing.
    """
    file, steppers = _file(path), _steppers(stepper)
    ranks, parts = _ranks(steppers), [each._parts() for each in steppers]
    with about(file):
        content = read(file, ranks, parts)
        if len(content["trained"]) != len(steppers):
            raise CheckpointError(
                f"holds {len(content['trained'])} steppers, but {len(steppers)} were given; "
                "give the same, in the same order"
            )
        with ranks.together():
            pairs = [
                (_checked(part, saved), saved["model"])
                for part, saved in zip(parts, content["trained"], strict=True)
            ]
        extra = deepcopy(content["extra"])
        with whole_or_absent() as undo:
            with ranks.together():
                for loading, _ in pairs:
                    loading.attempt(undo)
                undo.callback(rng.load, rng.state())
                # On another number of ranks, one rank's generators would give them all the same draws.
                if ranks.size in (1, pairs[0][0].state["ranks"]):
                    rng.load(revived(content["random"][0]))
            with ranks.together():
                for loading, model in pairs:  # last, since only a copy of the weights could undo this
                    weights.restore(loading.parts.model, model)
    for loading, _ in pairs:  # all first: a window clears `.grad` in the whole of a model that may be shared
        loading.parts.window.clear()
    for loading, _ in pairs:
        loading.commit(model_loaded=True)
    return extra


def _checked(parts: Parts, saved: dict[str, Any]) -> Loading:
    weights.check(parts.model, saved["model"])
    loading = Loading(parts, saved["stepper"])
    for name in loading.recast:  # a weight that had no master is the best master that there is
        if name in saved["model"]["state"] and loading.params[name].requires_grad:
            loading.masters.setdefault(name, saved["model"]["state"][name])
    return loading


def _ranks(steppers: Sequence[Stepper]) -> Ranks:
    first, *others = (each._engine.ranks for each in steppers)
    if any((other.rank, other.size) != (first.rank, first.size) for other in others):
        raise ValueError("stepper: these span different ranks, so they cannot share a checkpoint; save each")
    return first


def _file(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise ValueError(
            f"path: got a {type(path).__name__}; give the name of a file first, then the stepper"
        )
    return Path(path)


def _steppers(stepper: Stepper | Sequence[Stepper]) -> list[Stepper]:
    steppers = list(stepper) if isinstance(stepper, Sequence) else [stepper]
    if not steppers or not all(hasattr(each, "_parts") for each in steppers):
        raise ValueError(f"stepper: got a {type(stepper).__name__}; give a Stepper, or a list of them")
    if len(set(map(id, steppers))) < len(steppers):
        raise ValueError("stepper: one is listed twice; list it once")
    return steppers
