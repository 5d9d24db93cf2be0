"""What lets a batch run through the user's model, in its precision or in fp32, and leave no trace."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn

from surestep.common.dtypes import HALF
from surestep.common.torch_private import (
    AROUND_FORWARD,
    OperationMode,
    in_sharding_code,
    own_buffers,
    registries,
    replications,
    running_node,
    set_version,
    tensor_hooks,
    version,
)
from surestep.insight.tracing.failure_sync import FailureSync
from surestep.insight.tracing.tensors import memory, operands
from surestep.insight.tracing.tracer import Tracer, only_views, written
from surestep.optim.precision import full_values
from surestep.parallel.ranks import replicators
from surestep.training.core import Core


@contextmanager
def stand_ins(core: Core, fp32: bool) -> Iterator[dict[Tensor, Tensor]]:
    """Gives the model new parameters over the same memory, or its masters, and copies of its buffers.

    Autograd then reaches neither `.grad` nor DDP's hooks, and each gradient is dropped as it arrives. Yields
    the stand-in for each parameter that has one: FSDP2 makes its own.
    """
    model = core.model
    swapped: dict[Tensor, Tensor] = {}
    full_value = full_values(core.adapters)
    for param in model.parameters():
        widen = fp32 and param.dtype in HALF
        if type(param) is nn.Parameter and (param.requires_grad or widen):
            value = full_value(param).float() if widen else param.data
            stand_in = swapped[param] = nn.Parameter(value, param.requires_grad)
            vars(stand_in).update(vars(param))
            if param.requires_grad:
                for hook in tensor_hooks(param):
                    stand_in.register_hook(hook)
                stand_in.register_post_accumulate_grad_hook(lambda leaf: setattr(leaf, "grad", None))
    copies = {each: each.float() if fp32 and each.dtype in HALF else each.clone() for each in model.buffers()}
    replacements: dict[Any, Tensor] = {**swapped, **copies}
    with ExitStack() as undo:
        for module in model.modules():
            undo.enter_context(_restored(vars(module)))  # its mode, counters and caches
            own: Any
            for own in (registries(module)[0], own_buffers(module)):
                if isinstance(own, dict):
                    undo.enter_context(_restored(own))
                    own.update({name: replacements.get(value, value) for name, value in own.items()})
        for wrapper in replicators(model):
            vars(wrapper)["forward"] = partial(_without_replicas, wrapper)
        for hidden in filter(None, (each.wrapper for each in replications(model))):
            undo.enter_context(_restored(vars(hidden)))
            vars(hidden).update(zip(AROUND_FORWARD, (partial(_moved, hidden), lambda out: out), strict=True))
        yield swapped


@contextmanager
def _restored(entries: dict[str, Any]) -> Iterator[None]:
    saved = dict(entries)
    try:
        yield
    finally:
        entries.clear()
        entries.update(saved)


def _without_replicas(wrapper: nn.parallel.DistributedDataParallel, *args: Any, **kwargs: Any) -> Any:
    """DDP's own forward pass may talk to the other ranks, even under `no_sync`."""
    args, kwargs = _moved(wrapper, *args, **kwargs)
    return wrapper.module(*args, **kwargs)


def _moved(wrapper: nn.parallel.DistributedDataParallel, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
    if wrapper.device_ids and (args or kwargs):
        (args,), (kwargs,) = wrapper.to_kwargs(args, kwargs, wrapper.device_ids[0])
    return args, kwargs


class Sandbox(OperationMode):
    """Covers what stand-ins cannot: writes to weights, and whatever the loss function reaches by itself.

    `undo` takes back each write to a tensor that is older than the pass. With `fp32`, half inputs are widened
    and casts to half are ignored, which also overrules the user's own autocast.
    """

    supports_higher_order_operators = True

    def __init__(self, undo: ExitStack, tracer: Tracer, sync: FailureSync, fp32: bool, sharded: bool) -> None:
        super().__init__()
        self._undo, self._tracer, self._sync, self._fp32, self._sharded = undo, tracer, sync, fp32, sharded
        self._made: WeakSet[torch.UntypedStorage] = WeakSet()
        self._leaves: set[Tensor] = set()

    def spare(self, leaves: Iterable[Tensor]) -> None:
        """Put their gradients aside."""
        for leaf in set(leaves) - self._leaves:
            self._leaves.add(leaf)
            self._undo.callback(setattr, leaf, "grad", leaf.grad)
            leaf.grad = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        talks = "c10d" in func.namespace
        if talks or (self._sharded and _called_by_sharding()):
            with self._tracer.pause():
                if talks and not any(part in func.__name__ for part in ("send", "recv", "wait", "wrap")):
                    self._sync.before_collective()
                return func(*args, **kwargs)
        inputs = operands(*args, *kwargs.values())
        # No graph shows those inside a reentrant checkpoint.
        self.spare(each for each in inputs if isinstance(each, nn.Parameter))
        if only_views(func):
            return func(*args, **kwargs)
        if (generator := kwargs.get("generator")) is not None:
            self._undo.callback(generator.set_state, generator.get_state())
        targets = written(func, args, kwargs)
        for target in targets:
            if (key := memory(target)) is not None and key not in self._made:
                self._undo.callback(_putting_back(target))
        if self._fp32 and not targets:
            args = _widened(args)
            if running_node() is None or torch.is_grad_enabled():  # a half tensor must get a half gradient
                kwargs = dict(zip(kwargs, _widened(list(kwargs.values())), strict=True))
        result = func(*args, **kwargs)
        made = {*map(memory, operands(result))} - {*map(memory, inputs)}
        self._made.update(key for key in made if key is not None)
        return result


def _putting_back(target: Tensor) -> Callable[[], None]:
    alias, value, writes = target.detach(), target.clone(), None if target.is_inference() else version(target)

    def put_back() -> None:
        with torch.inference_mode(writes is None):
            alias.data.copy_(value)
        if writes is not None:
            set_version(target, writes)

    return put_back


def _widened(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(_widened, value))
    if isinstance(value, Tensor):
        return value.float() if value.dtype in HALF else value
    return torch.float32 if isinstance(value, torch.dtype) and value in HALF else value


def _called_by_sharding() -> bool:
    frame: Any = sys._getframe(1)
    while frame is not None and not in_sharding_code(frame.f_code.co_filename):
        frame = frame.f_back
    return frame is not None
