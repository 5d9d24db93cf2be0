"""What the Transformers Trainer needs when Accelerate shards its model with FSDP2."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
from torch import nn

from surestep.host_api import HALF, ShardedTrainerCheckpoint, quantized

# In a checkpoint's folder. The Trainer takes any name with "optimizer" in it for its own.
_FILE, _FOLDER = "surestep.pt", "surestep"


def widen_for_sharding(model: nn.Module, plugin: Any) -> None:
    """Make the shards of half weights their fp32 masters, and have FSDP2 gather them in half."""
    from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy

    halves = [param for param in model.parameters() if param.requires_grad and param.dtype in HALF]
    if not halves or any(isinstance(module, FSDPModule) for module in model.modules()):
        return
    if getattr(plugin.mixed_precision_policy, "param_dtype", None) is None:
        packed = quantized(model)
        dtypes = {p.dtype for p in model.parameters() if p.is_floating_point() and p not in packed}
        if len(dtypes) > 1:
            raise ValueError(
                f"model: its parameters are in {' and '.join(sorted(map(str, dtypes)))}, but FSDP2 gathers "
                "them in one dtype; cast the model to one, or pass bf16=True"
            )
        plugin.mixed_precision_policy = MixedPrecisionPolicy(
            halves[0].dtype, reduce_dtype=torch.float32, cast_forward_inputs=False
        )
    for param in halves:
        param.data = param.detach().float()


def save_beside(checkpoint: ShardedTrainerCheckpoint, folder: Path, plugin: Any, writes: bool) -> None:
    """In one file or in shards, as the optimizer is saved. One file is saved by each rank that `writes`."""
    if "FULL_STATE_DICT" not in str(plugin.state_dict_type):
        checkpoint.write(folder / _FOLDER)
    elif entries := checkpoint.whole(keep=writes):
        folder.mkdir(parents=True, exist_ok=True)
        torch.save(entries, folder / _FILE)


def load_beside(checkpoint: ShardedTrainerCheckpoint, folder: Path) -> None:
    """The stock Trainer's checkpoint has neither the file nor the shards."""
    if (folder / _FOLDER).is_dir():
        checkpoint.read(folder / _FOLDER)
    elif (folder / _FILE).is_file():
        checkpoint.load_whole(torch.load(folder / _FILE, "cpu", weights_only=True, mmap=True))
