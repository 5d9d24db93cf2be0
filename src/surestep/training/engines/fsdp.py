"""FSDP2, which averages every micro-batch into the shards of `.grad` by itself."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from surestep.common.dtypes import HALF
from surestep.common.torch_private import reset_sharding, shard_groups
from surestep.errors import listing
from surestep.optim.sums import Sums
from surestep.parallel.meshes import grid_for, ranks_of
from surestep.parallel.shards import is_sharded
from surestep.training.engines.masking import masking_each, zero_if
from surestep.training.engines.partners import summing_partials
from surestep.training.engines.shared import Shared
from surestep.training.parameter_index import ParameterIndex


class Sharded(Shared):
    name = "fsdp2"
    shards = True

    def __init__(self, model: nn.Module, modules: Sequence[Any]) -> None:
        self._modules = modules
        self._groups = [group for module in modules for group in shard_groups(module)]
        self.rest()
        self.uses_fp16 = any(torch.float16 in group.dtypes for group in self._groups)
        if not self._groups:
            raise ValueError("model: fully_shard manages none of its parameters; leave it unwrapped")
        mesh, params = self._groups[0].mesh, list(model.parameters())
        replicas, managed = ranks_of(mesh), {param for group in self._groups for param in group.sharded()}
        # Tensor parallelism has split these, and `fully_shard` has not been given them.
        self._beside = [param for param in params if is_sharded(param) and param not in managed]
        if any({*ranks_of(group.mesh)} != {*replicas} for group in self._groups) or any(
            len({*ranks_of(param.device_mesh)} & {*replicas}) > 1 for param in self._beside
        ):
            raise ValueError(
                "model: a stepper needs fully_shard to average all its DTensor parameters over the same "
                "ranks; with expert parallelism, call surestep.guarded_step after your own backward"
            )
        super().__init__(grid_for(params, replicas, mesh.get_all_groups(), self._groups[0].device))

    def admit(self, index: ParameterIndex) -> None:
        unmanaged = set(self.unmanaged(index.optimized))
        if names := [
            name
            for name, param in zip(index.names, index.optimized, strict=True)
            if param.dtype in HALF and param.requires_grad and param not in unmanaged
        ]:
            raise ValueError(
                f"{listing(names)}: half parameters under fully_shard would have their gradients summed in "
                "half; keep them fp32, and give fully_shard a MixedPrecisionPolicy(param_dtype=...)"
            )

    def forward(self, last: bool) -> Sequence[AbstractContextManager[None]]:
        return [self._recovering()]

    @contextmanager
    def _recovering(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.recover()
            raise

    def at_rest(self) -> bool:
        return all(group.at_rest() for group in self._groups)

    def rest(self) -> None:
        """An evaluation leaves the root's weights gathered, and an update would not reach those."""
        if not self.at_rest():
            for module in self._modules:
                module.reshard()

    def recover(self) -> None:
        for module in self._modules:
            reset_sharding(module)

    def unmanaged(self, params: Sequence[Tensor]) -> list[Tensor]:
        beside = set(map(id, self._beside))
        return [p for p in params if p.requires_grad and (not is_sharded(p) or id(p) in beside)]

    def ignores(self, param: Tensor) -> bool:
        return any(param is each for module in self._modules for each in module.parameters())

    @contextmanager
    def masking(self, params: Sequence[Tensor], sums: Sums, dropped: Tensor) -> Iterator[None]:
        leaves = self.unmanaged(params)
        with ExitStack() as stack:
            for group in self._groups:
                if group.scatters():
                    stack.enter_context(group.before_scatter(partial(zero_if, dropped)))
                else:
                    leaves += group.unsharded()
            with masking_each(leaves, dropped):
                yield

    def in_graph(self, inputs: Any) -> Any:
        """Autograd never sees a sharded parameter, and would pass over it without a word."""
        stand_ins = {key: leaf for group in self._groups for key, leaf in group.stand_ins().items()}
        given = inputs.values() if isinstance(inputs, Mapping) else inputs
        return [stand_ins.get(id(each), each) for each in ([given] if isinstance(given, Tensor) else given)]

    def backward(self, sums: Sums) -> AbstractContextManager[None]:
        if not all(group.averages() for group in self._groups):
            raise RuntimeError(
                "a stepper needs FSDP2 to average every micro-batch; drop set_requires_gradient_sync(False), "
                "set_requires_all_reduce(False) and set_gradient_divide_factor; use accumulate= and weight="
            )
        return summing_partials(self._beside, sums)
