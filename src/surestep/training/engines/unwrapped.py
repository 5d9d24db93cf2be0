"""A model that none of torch's engines averages: one with `replicas=`, tensor parallelism, or both."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager

import torch.distributed as dist
from torch import Tensor, nn

from surestep.errors import listing
from surestep.kernels.memory import is_plain
from surestep.optim.adapters import Adapter
from surestep.optim.sums import Sums
from surestep.parallel.meshes import grid_for, tensor_dims
from surestep.parallel.shards import any_sharded, is_sharded, local
from surestep.training.engines.partners import summing_partials
from surestep.training.engines.shared import Shared
from surestep.training.parameter_index import ParameterIndex


class Unwrapped(Shared):
    """The window averages every gradient over the `replicas` when it ends."""

    name = "unwrapped"

    def __init__(self, model: nn.Module, replicas: dist.ProcessGroup | None) -> None:
        self._model, params = model, list(model.parameters())
        members = [dist.get_rank()] if replicas is None else dist.get_process_group_ranks(replicas)
        for mesh in {param.device_mesh for param in params if is_sharded(param)}:
            dims = tensor_dims(mesh, members)
            if any(size > 1 and dim not in dims for dim, size in enumerate(mesh.shape)):
                raise ValueError(
                    f"replicas: the model's DTensors are already spread over its ranks {members}; give the "
                    'group of the other dimension, such as mesh.get_group("dp"), or leave it out'
                )
        groups = [] if replicas is None else [replicas]
        super().__init__(grid_for(params, members, groups, local(params[0]).device))
        self.shards = any_sharded(params)

    def admit(self, index: ParameterIndex) -> None:
        self._split: list[Tensor] = list(filter(is_sharded, index.everything))

    def check_replicas(self, index: ParameterIndex) -> None:
        """The user has said that they are replicas, so only their values may differ."""
        named = *self._model.named_parameters(), *self._model.named_buffers()
        first, *others = self.replicas.values({name: (each.shape, each.dtype) for name, each in named})
        if unlike := {name for other in others for name, _ in first.items() ^ other.items()}:
            raise ValueError(
                f"replicas: its ranks differ in the names, shapes or dtypes of {listing(sorted(unlike))}; "
                "build the same model on each"
            )

    def align(self, index: ParameterIndex, adapters: Sequence[Adapter]) -> None:
        """As DDP does, start from the first rank's buffers and frozen parameters too."""
        super().align(index, adapters)
        aligned = set(self.unmanaged(index.optimized))
        for tensor in *index.everything, *self._model.buffers():
            if tensor not in aligned and is_plain(part := local(tensor)) and not part.is_meta:
                self.replicas.copy_from(0, part)

    def backward(self, sums: Sums) -> AbstractContextManager[None]:
        return summing_partials(self._split, sums)
