"""DTensors, FSDP, pipeline stages and distributed checkpoints."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import attrgetter
from typing import Any, cast

import torch
from torch import Tensor, nn

# The module and the name of the class from which every pipeline stage derives.
PIPELINE_STAGE = "torch.distributed.pipelining.stage", "_PipelineStageBase"

# The plain tensor inside a DTensor. Unlike `to_local()`, it is the same object each time, and costs nothing.
local_shard: Callable[[Tensor], Tensor] = attrgetter("_local_tensor")


def shard_like(sharded: Any, part: Tensor) -> Tensor:
    """A DTensor around `part`, cut as `sharded` is. `from_local` would move it to the mesh's device."""
    spec = sharded._spec
    spec = type(spec)(spec.mesh, spec.placements, spec.tensor_meta._replace(dtype=part.dtype))
    return cast(Tensor, type(sharded)(part, spec, requires_grad=False))


def set_shard(sharded: Any, value: Any) -> None:
    """`sharded.data = value` for DTensors, where that alone changes the dtype and keeps the old shard."""
    sharded.data = value
    sharded._local_tensor, sharded._spec = value._local_tensor.detach(), value._spec


def in_sharding_code(filename: str) -> bool:
    """Whether it is the file through which FSDP2 gathers all weights and reduces all gradients."""
    return filename.endswith("_fsdp_param_group.py")


class ShardGroup:
    """The parameters that FSDP2 gathers and reduces together."""

    def __init__(self, group: Any) -> None:
        self._group = group
        self.mesh, self.device = group.mesh_info.mesh, group.device
        self.dtypes = {group.mp_policy.param_dtype, group.mp_policy.reduce_dtype}

    def sharded(self) -> list[Tensor]:
        return [param.sharded_param for param in self._group.fsdp_params]

    def unsharded(self) -> list[Tensor]:
        """What autograd sees in their place, from the first forward pass on."""
        return [p._unsharded_param for p in self._group.fsdp_params if hasattr(p, "_unsharded_param")]

    def stand_ins(self) -> dict[int, Tensor]:
        """The same, by the `id` of the sharded parameter."""
        gathered = [p for p in self._group.fsdp_params if hasattr(p, "_unsharded_param")]
        return {id(p.sharded_param): p._unsharded_param for p in gathered}

    def at_rest(self) -> bool:
        return bool(self._group.is_sharded)

    def averages(self) -> bool:
        """Whether the next backward pass will leave the mean over the ranks in `.grad`."""
        group = self._group
        plain = group.gradient_divide_factor in (None, self.mesh.size())
        return bool(group.reduce_grads and group.all_reduce_grads and plain)

    def scatters(self) -> bool:
        """Whether its gradients go through a reduce-scatter. With one shard, FSDP2 only copies them."""
        return bool(getattr(self._group.mesh_info, "shard_mesh_size", 1) > 1)

    @contextmanager
    def before_scatter(self, edit: Callable[[Tensor], object]) -> Iterator[None]:
        """A block in which `edit` gets this rank's gradients, as one flat tensor, before they are reduced."""
        own = self._group._reduce_scatter_comm
        self._group._reduce_scatter_comm = _EditedScatter(own, edit)
        try:
            yield
        finally:
            self._group._reduce_scatter_comm = own


class _EditedScatter:
    def __init__(self, scatter: Any, edit: Callable[[Tensor], object]) -> None:
        self._scatter, self._edit, self.allocate = scatter, edit, scatter.allocate

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **options: Any) -> Any:
        self._edit(input_tensor)
        return self._scatter(output_tensor=output_tensor, input_tensor=input_tensor, **options)


def shard_groups(module: Any) -> list[ShardGroup]:
    return list(map(ShardGroup, _parameter_groups(module._get_fsdp_state())))


def gathered_dtypes(model: nn.Module) -> set[torch.dtype]:
    """The dtypes into which FSDP2's policies turn the model's parameters for a pass."""
    sharded: list[Any] = [module for module in model.modules() if hasattr(module, "_get_fsdp_state")]
    states = [module._get_fsdp_state() for module in sharded]
    return {group.mp_policy.param_dtype for state in states for group in _parameter_groups(state)} - {None}


def _parameter_groups(state: Any) -> list[Any]:
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return [group for group in groups if group is not None]


def reset_sharding(module: Any) -> None:
    """Make FSDP2 forget a pass that stopped half-way."""
    root = module._get_fsdp_state()
    if not root._is_root:
        return
    if hasattr(module, "reset_iter_state"):
        module.reset_iter_state()
        return
    # Older releases have no such method. Once the device is done, nothing in flight needs to be kept.
    root._device_handle.synchronize()
    shared, traffic, idle = root._state_ctx, root._comm_ctx, type(root._training_state).IDLE
    shared.iter_forward_root, shared.post_backward_final_callback_queued = None, False
    traffic.all_gather_state = traffic.reduce_scatter_state = None
    traffic.post_forward_order.clear()
    for state in shared.all_states:
        state._training_state = idle
        state._modules_to_run_forward.clear()
        for group in _parameter_groups(state):
            group._training_state, group._partial_reduce_output = idle, None
            group.finalize_backward()
            group.reshard()


def is_flattened(param: Tensor) -> bool:
    """Whether it is one of FSDP1's flat parameters, or a view of one."""
    return bool(getattr(param, "_fsdp_flattened", False))


class FlatShards:
    """The parameters that one `FullyShardedDataParallel` wrapper has flattened together."""

    def __init__(self, wrapper: Any) -> None:
        self._wrapper, self._handle = wrapper, vars(wrapper).get("_handle")

    @property
    def device(self) -> torch.device:
        """Where its groups take their tensors, also if the parameters are offloaded."""
        return cast(torch.device, self._wrapper.compute_device)

    def parameters(self) -> list[Tensor]:
        """The flat one, and under `use_orig_params` its views."""
        if self._handle is None:
            return []
        flat = self._handle.flat_param
        return [flat, *(flat._params or ()), *(flat._shared_params or ())]

    def groups(self) -> list[Any]:
        """The group that shards them; and with hybrid sharding, the one that holds copies of the shards."""
        copies = vars(self._wrapper).get("_inter_node_pg")
        return [self._handle.process_group, *([] if copies is None else [copies])]

    def is_cut(self) -> bool:
        return bool(self._handle.uses_sharded_strategy)

    def holds_dtensors(self) -> bool:
        return any(each is not None for each in self._handle.flat_param._param_extensions)


def stored_files(index: Any, into: str) -> set[str]:
    """Make a distributed checkpoint's metadata look for its files in a subfolder. Returns their paths."""
    for key, entry in index.storage_data.items():
        index.storage_data[key] = dataclasses.replace(entry, relative_path=f"{into}/{entry.relative_path}")
    return {entry.relative_path for entry in index.storage_data.values()}
