"""The public functions that take steppers. Each checks its arguments, and hands the cores on."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from surestep.checkpoint import export as exporting
from surestep.checkpoint import files
from surestep.common.signals import uninterrupted
from surestep.insight import diagnosis
from surestep.insight.finding import Finding
from surestep.stepper import Stepper, core_of
from surestep.training.core import Core
from surestep.training.micro_batch import Batch, LossFunction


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
    files.save(_path(path), _cores(stepper), extra, frozen)


def load(path: str | os.PathLike[str], stepper: Stepper | Sequence[Stepper]) -> Any:
    """Put the steppers, their models and the random state back as they were saved. Returns `extra`.

    A damaged, foreign, newer or mismatched file raises `CheckpointError`, and changes nothing.
    """
    return uninterrupted(files.load, _path(path), _cores(stepper))


def export(
    path: str | os.PathLike[str],
    stepper: Stepper,
    *,
    ema: bool = False,
    frozen: bool = True,
    dtype: torch.dtype = torch.float32,
) -> None:
    """Write the model's weights, from the masters, to one safetensors file. It is replaced atomically.

    Args:
        path: The file. With several ranks, all call this and rank 0 writes. Missing folders are made.
        stepper: The one that trains the model.
        ema: Write the average instead.
        frozen: False leaves out the parameters that were never trained, as for LoRA.
        dtype: Of the floating-point tensors.
    """
    exporting.export(_path(path), core_of(stepper), ema, frozen, dtype)


def diagnose(stepper: Stepper, loss_fn: LossFunction[Batch], batch: Batch) -> Finding:
    """Rerun one micro-batch, and say where and why its loss or a gradient stops being finite.

    `loss_fn(batch)` returns a loss or `(loss, weight)`, as for `Stepper.run`. Nothing is changed. Under DDP
    a rank may call it alone. Under FSDP2, or if the pass has collectives of its own, all ranks must call it,
    and they get the same finding.
    """
    core = core_of(stepper)
    if not callable(loss_fn):
        raise ValueError(f"loss_fn: got a {type(loss_fn).__name__}; give a function from a batch to its loss")
    return diagnosis.diagnose(core, loss_fn, batch)


def _path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise ValueError(
            f"path: got a {type(path).__name__}; give the name of a file first, then the stepper"
        )
    return Path(path)


def _cores(stepper: Stepper | Sequence[Stepper]) -> list[Core]:
    cores = list(map(core_of, stepper if isinstance(stepper, Sequence) and stepper else [stepper]))
    if len(set(cores)) < len(cores):
        raise ValueError("stepper: one is listed twice; list it once")
    return cores
