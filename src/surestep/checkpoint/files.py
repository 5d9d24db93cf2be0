"""`save` and `load`: steppers, their models and the random state, in one file."""

from __future__ import annotations

import os
from collections.abc import Sequence
from copy import deepcopy
from pathlib import Path
from typing import TYPE_CHECKING, Any

from surestep import rng
from surestep.checkpoint import archive, header, weights
from surestep.checkpoint.state import Loading, about, whole_or_absent
from surestep.checkpoint.values import plain, revived
from surestep.errors import CheckpointError

if TYPE_CHECKING:
    from surestep.stepper import Stepper


def save(
    path: str | os.PathLike[str], stepper: Stepper | Sequence[Stepper], extra: Any = None, frozen: bool = True
) -> None:
    """Save all that a run needs to go on exactly, after any micro-batch. The file is replaced atomically.

    Args:
        path: The file. Missing folders are made.
        stepper: One or several. Each is saved with its model.
        extra: What else the run needs, such as its position in the data. `load` returns it.
        frozen: False leaves frozen parameters out, as for LoRA.
    """
    file, trained = _file(path), []
    for each in _steppers(stepper):
        state = each.state_dict()
        stepped = [name for optimizer in state["optimizers"] for name in optimizer["state"]]
        trained.append({"model": weights.gather(each._parts().model, frozen, stepped), "stepper": state})
    random = [plain(rng.state(), "the random state")]
    archive.write(file, {**header.header(header.FILE), "trained": trained, "random": random, "extra": extra})


def load(path: str | os.PathLike[str], stepper: Stepper | Sequence[Stepper]) -> Any:
    """Put the steppers, their models and the random state back as they were saved. Returns `extra`.

    A damaged, foreign, newer or mismatched file raises `CheckpointError`, and changes nothing.
    """
    file, steppers = _file(path), _steppers(stepper)
    with about(file):
        content = archive.read(file)
        if len(content["trained"]) != len(steppers):
            raise CheckpointError(
                f"holds {len(content['trained'])} steppers, but {len(steppers)} were given; "
                "give the same, in the same order"
            )
        pairs = [
            (_checked(each, saved), saved["model"])
            for each, saved in zip(steppers, content["trained"], strict=True)
        ]
        extra = deepcopy(content["extra"])
        with whole_or_absent() as undo:
            for loading, _ in pairs:
                loading.attempt(undo)
            undo.callback(rng.load, rng.state())
            rng.load(revived(content["random"][0]))
            for loading, model in pairs:  # last, since only a copy of the weights could undo this
                weights.restore(loading.parts.model, model)
    for loading, _ in pairs:  # all first: a window clears `.grad` in the whole of a model that may be shared
        loading.parts.window.clear()
    for loading, _ in pairs:
        loading.commit(model_loaded=True)
    return extra


def _checked(stepper: Stepper, saved: dict[str, Any]) -> Loading:
    parts = stepper._parts()
    weights.check(parts.model, saved["model"])
    loading = Loading(parts, saved["stepper"])
    for name in loading.recast:  # a weight that had no master is the best master that there is
        if name in saved["model"]["state"] and loading.params[name].requires_grad:
            loading.masters.setdefault(name, saved["model"]["state"][name])
    return loading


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
