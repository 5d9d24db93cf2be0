"""A stepper's state beside a trainer's checkpoint of a sharded model.

Such a trainer saves the optimizer through `torch.distributed.checkpoint.state_dict`, which loads only the
keys that a fresh optimizer has, and fails on any that a stock checkpoint lacks. So the optimizer's state
dict stays like a stock one, and the rest travels apart: the loss scale, the counters, the average and the
open window.

Saving and loading are collectives. Load after the trainer has loaded the model and the optimizer.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from surestep.checkpoint import files, header, spread
from surestep.checkpoint.state import about
from surestep.checkpoint.trainer import KEY, TrainerCheckpoint
from surestep.checkpoint.values import plain
from surestep.common import rng
from surestep.common.containers import map_leaves
from surestep.common.dtypes import HALF
from surestep.errors import listing
from surestep.optim.adapters import adapt
from surestep.optim.foreign import has_torch_layout
from surestep.optim.interception import intercept, own_method
from surestep.parallel.shards import is_sharded


class ShardedTrainerCheckpoint(TrainerCheckpoint):
    """Gives the stepper's state as a folder of shards, or whole for a trainer that saves one file."""

    def _join(self) -> None:
        if not self._core.engine.shards or self._ranks.size != dist.get_world_size():
            raise ValueError(
                f"model: the trainer saves all {dist.get_world_size()} ranks as one sharded model, but it is "
                f"sharded over {self._ranks.size}; call fully_shard with a mesh of them all"
            )
        named = zip(self._core.index.names, self._core.index.optimized, strict=True)
        if halves := [name for name, param in named if param.dtype in HALF and param.requires_grad]:
            raise ValueError(
                f"{listing(halves)}: torch takes a half parameter's master for its whole state, so the "
                "trainer would resume without the moments; keep the sharded model in fp32"
            )
        self.save_like_stock(self._optimizer)

    @staticmethod
    def save_like_stock(optimizer: Optimizer) -> None:
        """Leave our own options out of its state dict, or the trainer would demand them of a checkpoint.

        The constructor does this. Call it earlier if the trainer loads before the stepper exists.
        """
        if hidden := adapt(optimizer).storage_options:
            intercept(optimizer, "state_dict", partial(_without, hidden, own_method(optimizer, "state_dict")))

    def before_save(self) -> None:
        """Call this before the trainer reads the optimizer and the schedulers, or replaces a checkpoint."""
        self._core.status.refuse_if_torn()
        self._core.progress.settle()  # after a skip on a GPU, the rates have yet to go back

    def write(self, folder: Path) -> None:
        """Save each rank's shards, in the format of `surestep.save` without a model or an optimizer."""
        with self._ranks.together():
            state = self._state()
        content = {
            **header.header(header.FILE),
            "trained": [{"model": {"state": {}, "left_out": {}}, "stepper": {**state, "optimizers": []}}],
            "random": [
                plain(rng.state(), "the random state")
            ],  # the format has it; the trainer loads its own
            "extra": self._carried(None),
        }
        spread.write(folder, self._ranks, content, [self._core])

    def read(self, folder: Path) -> None:
        """Load what `write` has saved, on any number of ranks."""
        self._core.rest()
        with about(folder):
            content = files.read(folder, self._ranks, [self._core])
        self._restore(content["extra"] | {"stepper": content["trained"][0]["stepper"]})

    def whole(self, keep: bool) -> dict[str, Any]:
        """Entries to add to the optimizer's whole state dict, which one process can then load too.

        They are gathered onto the CPU, one tensor at a time. A rank that does not `keep` them gets none.
        """

        def gathered(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            if is_sharded(value):
                shard: Any = value.to(value.device_mesh.device_type)  # it may be offloaded
                value = shard.full_tensor()
            return value.cpu() if keep else None

        self.share()
        carried = map_leaves(self._for_all_ranks(), gathered)
        return {KEY: carried} if keep else {}

    def load_whole(self, state_dict: Mapping[str, Any]) -> None:
        """Load what `whole` gave, or what one process has put into its optimizer's state dict, if any."""
        self._optimizer.param_groups[0].pop(KEY, None)  # as torch has handed it on, with keys missing
        first = state_dict["param_groups"][0] if has_torch_layout(state_dict) else {}
        if (saved := state_dict.get(KEY, first.get(KEY))) is not None:
            self._restore(saved)


def _without(options: Collection[str], state_dict: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    packed = state_dict()
    groups = [
        {key: value for key, value in group.items() if key not in options} for group in packed["param_groups"]
    ]
    return packed | {"param_groups": groups}
