"""Every private name of torch's that surestep relies on, so that a torch release breaks one file.

The `torch._foreach_*` operations are not listed: they are documented, despite the underscore.
"""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from operator import attrgetter
from types import MethodType
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils._python_dispatch import TorchDispatchMode

Function = TypeVar("Function", bound=Callable[..., Any])

# Batch and instance norms, with their lazy and synchronized forms.
RunningNorm = nn.modules.batchnorm._NormBase

# The attribute under which `torch.compile` keeps the module that it wraps.
COMPILED_CHILD = "_orig_mod"

# The method with which `DataParallel` makes a shallow copy of a module for each device.
REPLICATE = "_replicate_for_data_parallel"

# How many times a tensor has been written in place.
version: Callable[[Tensor], int] = attrgetter("_version")


# Whether it is all zeros and has no memory, as the gradient of `sgn` is. It cannot be written to.
is_zero_tensor: Callable[[Tensor], bool] = Tensor._is_zerotensor


def is_alias(tensor: Tensor) -> bool:
    """Whether another tensor holds its storage. A view that says so, as of a bucket of DDP's, is no alias."""
    storage = tensor.untyped_storage()  # which is one user more
    return torch._C._storage_Use_Count(storage._cdata) > 2 and not tensor._is_view()


def compiles_cuda_graphs() -> bool:
    """Whether `torch.compile` may have recorded one, as it does in the mode `reduce-overhead`."""
    return "torch._inductor.cudagraph_trees" in sys.modules


def cards_in_use() -> list[int]:
    """Those on which this process has a context. Making one takes hundreds of megabytes."""
    return [at for at in range(torch.cuda.device_count()) if cast(Any, torch._C)._cuda_hasPrimaryContext(at)]


def set_version(tensor: Tensor, number: int) -> None:
    """For writes that have been taken back, so that a graph which saved the tensor still accepts it."""
    torch._C._autograd._unsafe_set_version_counter((tensor,), (number,))


def exchange_contents(first: Tensor, second: Tensor) -> None:
    """Each object becomes the other tensor: its data, `.grad` and place in a graph. Attributes stay.

    Unlike `torch.utils.swap_tensors`, this allows graphs that hold them. It refuses weak references.
    """
    torch._C._swap_tensor_impl(first, second)


def eager(function: Function) -> Function:
    """`torch.compiler.disable`, without importing the compiler until the first call."""
    return cast(Function, torch._disable_dynamo(function))


def tensor_guard(tensors: Sequence[Tensor]) -> Callable[..., bool] | None:
    """A quick test that as many tensors are like these dense ones in class, dtype, device, shape and strides.

    It also tells negative views and zero tensors apart. It holds none of them, and may say no in error.
    None if this torch has no such test.
    """
    try:
        guards = torch._C._dynamo.guards.TensorGuards  # type: ignore[attr-defined]
        check = guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    except (AttributeError, TypeError):
        return None
    return cast(Callable[..., bool], check)


def registries(module: nn.Module) -> tuple[Mapping[str, Any], ...]:
    """The live mappings in which a module keeps its own parameters and its children."""
    return module._parameters, module._modules


# Sees every operation after autograd and autocast have, in the backward pass too.
OperationMode = TorchDispatchMode


def written_arguments(operation: Any) -> list[tuple[int, str]]:
    """The places and names of those that it writes to. Batch norms do not declare their statistics."""
    return [
        (at, each.name)
        for at, each in enumerate(operation._schema.arguments)
        if (each.alias_info and each.alias_info.is_write) or each.name in ("running_mean", "running_var")
    ]


def running_node() -> Any:
    """The node of the graph that autograd is running, or None outside a backward pass."""
    return torch._C._current_autograd_node()


def node_number(node: Any = None) -> int:
    """A thread numbers the nodes that it makes. Without `node`, the number of the latest."""
    return int(torch.autograd._get_sequence_nr() - 1 if node is None else node._sequence_nr())


def tensor_hooks(tensor: Tensor) -> list[Callable[..., Any]]:
    """What was given to its `register_hook`."""
    return list((tensor._backward_hooks or {}).values())


def sparse_values(tensor: Tensor) -> Tensor:
    """The stored values of a sparse COO tensor, coalesced or not."""
    return tensor._values()


def in_sharding_code(filename: str) -> bool:
    """Whether it is the file through which FSDP2 gathers all weights and reduces all gradients."""
    return filename.endswith("_fsdp_param_group.py")


# What schedulers write on the function with which they count calls of `step`: torch's, mmengine's, and those
# that were copied from an older torch.
_COUNTER_MARKS = "_wrapped_by_lr_sched", "_with_counter", "with_counter"


def has_own_mark(wrapper: Any, mark: str) -> bool:
    """Whether a wrapper has an attribute that `functools.wraps` did not copy from the function inside."""
    return hasattr(wrapper, mark) and not hasattr(getattr(wrapper, "__wrapped__", wrapper), mark)


def step_is_replaced(
    optimizer: torch.optim.Optimizer,
    own_step: Callable[..., Any],
    transparent: Callable[[Any], bool] = lambda _: False,
) -> bool:
    """Whether a subclass or a patch stands between `optimizer.step` and `own_step`.

    A scheduler's call counter does not count, and neither does a patch that is `transparent`.
    """
    step = type(optimizer).step
    if getattr(step, "__wrapped__", None) is not own_step:  # torch wraps it once, to run the hooks
        return True
    patch = vars(optimizer).get("step", step)
    while patch is not step:
        if isinstance(patch, MethodType) and patch.__self__ is optimizer:
            patch = patch.__func__
        elif transparent(patch) or any(has_own_mark(patch, mark) for mark in _COUNTER_MARKS):
            patch = patch.__wrapped__
        else:
            return True
    return False


def step_is_hooked(optimizer: torch.optim.Optimizer) -> bool:
    """Whether step hooks, a profiler or a patch wait for a call of `optimizer.step`.

    The patch of torch's schedulers does not: `mark_stepped` does all that it would.
    """
    patch = vars(optimizer).get("step")
    by_torch = hasattr(patch, "_wrapped_by_lr_sched") and (
        getattr(patch, "__wrapped__", None) is type(optimizer).step
    )
    return bool(
        (patch is not None and not by_torch)
        or optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or _global_optimizer_pre_hooks
        or _global_optimizer_post_hooks
        or torch.autograd.profiler._is_profiler_enabled
    )


def is_profiling() -> bool:
    return bool(torch.autograd.profiler._is_profiler_enabled)


def mark_stepped(optimizer: torch.optim.Optimizer) -> None:
    """Keep a scheduler from warning that `optimizer.step()` was forgotten."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def reset_reducer(wrapper: nn.parallel.DistributedDataParallel) -> None:
    """Make DDP forget a backward pass that stopped half-way. It refuses the next forward pass otherwise."""
    wrapper.reducer._reset_state()


def after_backward(callback: Callable[[], None]) -> None:
    """Inside a hook: call this when the running backward pass has delivered all its gradients."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def move_storage(tensor: Tensor, memory: torch.UntypedStorage) -> None:
    """Point the tensor, and every alias of it, at other memory of the same size. Nothing is copied."""
    if not hasattr(memory, "_swap_data_ptr_"):
        raise RuntimeError(f"torch {torch.__version__} cannot move a tensor with its aliases; upgrade it")
    cast(Any, tensor.untyped_storage())._swap_data_ptr_(memory)


def enclosing_ddp() -> nn.parallel.DistributedDataParallel | None:
    """The wrapper whose forward pass is running."""
    return nn.parallel.DistributedDataParallel._active_ddp_module


def own_buffers(module: nn.Module) -> Mapping[str, Tensor | None]:
    buffers = module._buffers
    return buffers if isinstance(buffers, dict) else dict(buffers.items())  # TorchScript has its own kind


# The names of a module's buffers that its state dict leaves out.
unsaved_buffers: Callable[[nn.Module], set[str]] = attrgetter("_non_persistent_buffers_set")

Hooks = list[Callable[..., Any]]


def has_load_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """False for a wrapper that has skipped `Optimizer.__init__`."""
    return "_optimizer_load_state_dict_post_hooks" in vars(optimizer)


def is_unscaled(scaler: torch.amp.GradScaler, optimizer: torch.optim.Optimizer) -> bool:
    """Whether `scaler.unscale_(optimizer)` has been called since the scaler's last update."""
    return bool(scaler._per_optimizer_states[id(optimizer)]["stage"].name != "READY")


def state_dict_hooks(optimizer: torch.optim.Optimizer) -> tuple[Hooks, Hooks]:
    """The hooks to run before and after `state_dict`."""
    before, after = optimizer._optimizer_state_dict_pre_hooks, optimizer._optimizer_state_dict_post_hooks
    return list(before.values()), list(after.values())


def load_state_dict_hooks(optimizer: torch.optim.Optimizer) -> tuple[Hooks, Hooks]:
    """The hooks to run before and after `load_state_dict`."""
    before, after = (
        optimizer._optimizer_load_state_dict_pre_hooks,
        optimizer._optimizer_load_state_dict_post_hooks,
    )
    return list(before.values()), list(after.values())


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


def synced_in_full(wrapper: nn.parallel.DistributedDataParallel) -> bool:
    """False if the last backward pass gave DDP some of the gradients that it waits for, but not all."""
    try:
        wrapper._check_reducer_finalized()
    except RuntimeError:
        return False
    return True


def has_comm_hook(wrapper: nn.parallel.DistributedDataParallel) -> bool:
    """Whether the user has registered one, of Python's or built in."""
    return bool(wrapper._get_ddp_logging_data().get("comm_hook"))


def hook_reducer(wrapper: nn.parallel.DistributedDataParallel, hook: Callable[..., Any]) -> None:
    """`register_comm_hook`, but leaving nothing on the wrapper to follow it into copies and pickles."""
    torch.distributed._register_comm_hook(wrapper.reducer, None, hook)


def reducer_parameters(wrapper: nn.parallel.DistributedDataParallel) -> list[Tensor]:
    """Those that were trainable when the model was wrapped. DDP never learns of any others."""
    try:
        return [p for bucket in wrapper.reducer._get_zeros_like_grad_buckets() for p in bucket.parameters()]
    except RuntimeError:  # a sparse bucket has no tensor to copy
        return [param for param in wrapper.parameters() if param.requires_grad]


def reducer_clock(wrapper: nn.parallel.DistributedDataParallel) -> list[int]:
    """When each gradient last reached DDP, in nanoseconds. It stands still in a pass that is not synced."""
    return wrapper.reducer.get_backward_stats()


def must_sync(wrapper: nn.parallel.DistributedDataParallel) -> bool:
    """A static graph is recorded by its first backward pass, which fails under `no_sync`."""
    return bool(wrapper.static_graph and not wrapper._static_graph_delay_allreduce_enqueued)


class Replication:
    """What the composable `replicate` keeps for a module. It builds its DDP wrapper only when it must."""

    def __init__(self, module: nn.Module, state: Any) -> None:
        self.module, self._state = module, state

    @property
    def wrapper(self) -> nn.parallel.DistributedDataParallel | None:
        """It is no part of the model, and holds only a list of the parameters."""
        return getattr(self._state, "_ddp", None)

    def start(self) -> nn.parallel.DistributedDataParallel:
        """Build the wrapper, as the first forward pass would. That is a collective."""
        if self.wrapper is None:
            self._state.lazy_init()
        return cast(nn.parallel.DistributedDataParallel, self._state._ddp)

    def group(self) -> torch.distributed.ProcessGroup:
        if self.wrapper is not None:
            return self.wrapper.process_group
        mesh, group = map(self._state._init_kwargs.get, ("device_mesh", "process_group"))
        given = group if mesh is None else mesh.get_group(0)
        return cast(torch.distributed.ProcessGroup, given or torch.distributed.group.WORLD)

    def ignored(self) -> set[Tensor]:
        if self.wrapper is not None:
            return set[Tensor](self.module.parameters()).difference(self.wrapper.parameters())
        return {param for module in self._state._init_args[1] for param in module.parameters()}

    def averaged(self) -> list[Tensor]:
        if self.wrapper is not None:
            return reducer_parameters(self.wrapper)
        ignored = self.ignored()
        return [param for param in self.module.parameters() if param.requires_grad and param not in ignored]

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """The wrapper's own would be overruled by each forward pass."""
        before, self._state._no_sync = self._state._no_sync, True
        try:
            yield
        finally:
            self._state._no_sync = before


def replications(model: nn.Module) -> list[Replication]:
    if (api := sys.modules.get("torch.distributed._composable.replicate")) is None:  # not loaded, not in use
        return []
    return [
        Replication(each, api.replicate.state(each)) for each in model.modules() if isinstance(each, api.DDP)
    ]


# The methods of DDP that `replicate` calls before and after a module's forward pass.
AROUND_FORWARD = "_pre_forward", "_post_forward"


def is_localized(param: Tensor) -> bool:
    """Whether it is the shard of a DTensor that DDP or `replicate` has taken apart for tensor parallelism."""
    return hasattr(param, "_st_info")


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


def stored_files(index: Any, into: str) -> set[str]:
    """Make a distributed checkpoint's metadata look for its files in a subfolder. Returns their paths."""
    for key, entry in index.storage_data.items():
        index.storage_data[key] = dataclasses.replace(entry, relative_path=f"{into}/{entry.relative_path}")
    return {entry.relative_path for entry in index.storage_data.values()}


# The module and the name of the class from which every pipeline stage derives.
PIPELINE_STAGE = "torch.distributed.pipelining.stage", "_PipelineStageBase"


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
