"""`ModelParallelStrategy`, under which the module has sharded itself and the strategy loads the optimizer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import nn

from surestep import CheckpointError
from surestep.host_api import HALF, ShardedTrainerCheckpoint, gathered_dtypes, log, precision_named

_FOLDER = "surestep"  # inside a distributed checkpoint
_MARK = "surestep_shards"  # the key in the checkpoint which says that the folder belongs to it
_MIXED = {torch.bfloat16: "bf16-mixed", torch.float16: "fp16-mixed"}


def precision_for_shards(module: nn.Module, name: str | None, keep_fp32: Sequence[str]) -> str | None:
    """The stepper's precision. Under FSDP2 the shards stay fp32, and its policy makes the half weights."""
    dtypes = precision_named(name)
    if dtypes.trainable is None or dtypes.trainable not in HALF:
        return name
    if dtypes.trainable not in gathered_dtypes(module):
        raise ValueError(
            f"precision={name!r}: the module is already sharded, and its shards are the fp32 masters; give "
            f"fully_shard mp_policy=MixedPrecisionPolicy({dtypes.trainable}, reduce_dtype=torch.float32)"
        )
    if keep_fp32:
        raise ValueError(
            "keep_fp32: under fully_shard the policy says which weights are half; shard those layers on "
            "their own, without one"
        )
    return _MIXED[dtypes.trainable] if dtypes.autocast else None


class ShardedSaves:
    """Adds a stepper's state to the strategy's checkpoints, and takes it from them."""

    def __init__(self, trainer: Trainer, state: ShardedTrainerCheckpoint, before: Callable[[], None]) -> None:
        """`before` is called before each save."""
        self._trainer, self._state, self._before = trainer, state, before
        vars(trainer.strategy).update(optimizer_state=self._optimizer_state, save_checkpoint=self._save)

    def release(self) -> None:
        for name in "optimizer_state", "save_checkpoint":
            del vars(self._trainer.strategy)[name]

    def _optimizer_state(self, optimizer: Any) -> Any:
        self._before()
        self._state.before_save()
        return type(self._trainer.strategy).optimizer_state(self._trainer.strategy, optimizer)

    def _save(self, checkpoint: dict[str, Any], filepath: Any, *args: Any, **kwargs: Any) -> None:
        strategy: Any = self._trainer.strategy
        if optimizers := checkpoint.get("optimizer_states"):  # not under `weights_only`
            if strategy._save_distributed_checkpoint:
                progress = self._trainer.fit_loop.epoch_loop.batch_progress.total
                checkpoint[_MARK] = self._state.extra[_MARK] = [progress.ready, self._trainer.global_step]
            else:
                optimizers[0] = optimizers[0] | self._state.whole(keep=strategy.is_global_zero)
        type(strategy).save_checkpoint(strategy, checkpoint, filepath, *args, **kwargs)
        if _MARK in checkpoint:
            self._state.write(Path(strategy.broadcast(filepath)) / _FOLDER)

    def load(self, checkpoint: dict[str, Any]) -> None:
        """Called once the strategy has loaded the model and the optimizer."""
        path = Path(self._trainer.strategy.broadcast(str(self._trainer.ckpt_path)))
        if _MARK in checkpoint and path.is_dir():
            self._state.read(path / _FOLDER)
            if self._state.extra.get(_MARK) != checkpoint[_MARK]:
                raise CheckpointError(
                    f"{path}: its save was cut short, and {_FOLDER}/ is of an earlier one; use another "
                    "checkpoint"
                )
        elif checkpoint.get("optimizer_states"):
            warn_if_left_behind(checkpoint)
            self._state.load_whole(checkpoint["optimizer_states"][0])


def warn_if_left_behind(checkpoint: dict[str, Any]) -> None:
    """For a single file, which Lightning's own command may have made of a distributed checkpoint."""
    if _MARK in checkpoint:
        log.warning(
            "the checkpoint was consolidated without its folder %s/, so the loss scale, the counters and the "
            "weight average start anew; resume from the distributed checkpoint to keep them",
            _FOLDER,
        )
