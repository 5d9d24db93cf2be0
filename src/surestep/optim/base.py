"""The base of every optimizer of ours, and helpers that work on any optimizer."""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, cached_property
from types import MappingProxyType
from typing import Any, NamedTuple, overload

import torch
from torch import Tensor
from torch.optim import Optimizer

from surestep.common.dtypes import HALF, wide
from surestep.common.names import group_names
from surestep.common.torch_private import eager
from surestep.errors import listing, printable
from surestep.kernels.choice import same_order
from surestep.kernels.formats import healed
from surestep.kernels.records import PLAIN
from surestep.optim.averaging import Averaging, Stored
from surestep.optim.gradients import Held
from surestep.optim.sums import Sums
from surestep.parallel.ranks import ALONE, Ranks
from surestep.parallel.shards import as_shard_of, local

MASTER = "master"  # the key of a master in a parameter's state


Changes = Mapping[Tensor, torch.dtype]  # the parameters that are about to be cast, with their new dtypes


class StepRequest(NamedTuple):
    """What a guarded update passes to `step`. Without a decision, the gradients are used as they are."""

    decision: Tensor | None = None
    held: Held = MappingProxyType({})  # the tensors that stand in for `.grad`
    whole: Optimizer | None = None  # under ZeRO, the optimizer of which this one is a partition
    averaging: Averaging | None = None  # the weight average, for an optimizer whose own pass can move it
    replicas: Ranks = ALONE  # the ranks that make this same update, and so can share its work


_PLAIN_STEP = StepRequest()


class MasterOptimizer(Optimizer):
    """An optimizer that keeps the masters of its half parameters. Adapters use its private methods."""

    @overload
    def step(self, closure: None = None, *, _request: StepRequest = ...) -> None: ...
    @overload
    def step(self, closure: Callable[[], Any], *, _request: StepRequest = ...) -> Any: ...

    @eager
    def step(self, closure: Callable[[], Any] | None = None, *, _request: StepRequest = _PLAIN_STEP) -> Any:
        """Update every parameter that has a gradient. Like torch's, this checks and clips nothing."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            self._update(_request)
        torch.clear_autocast_cache()  # an enclosing autocast region would go on serving the old weights
        return loss

    def _update(self, request: StepRequest) -> None:
        raise NotImplementedError

    @cached_property
    def _wide_gradients(self) -> Sums:
        return Sums()

    def _widened(self, held: Held) -> Held:
        """`held`, with the gradient of every half parameter in fp32."""
        found = [(p, held.get(id(p), p.grad)) for p in parameters(self) if p.dtype in HALF]
        wide = {id(p): g for p, g in found if g is not None and g.dtype not in HALF}
        if lacking := [(p, g) for p, g in found if g is not None and g.dtype in HALF]:
            self._wide_gradients.clear()
            self._wide_gradients.add_pairs(lacking)
            wide |= self._wide_gradients.held
        return {**held, **wide}

    def _master(self, param: Tensor) -> Tensor | None:
        """The master in fp32, which is stale wherever the weight has been written since."""
        raise NotImplementedError

    def _set_master(self, param: Tensor, master: Tensor | None) -> None:
        raise NotImplementedError

    def _stored(self, param: Tensor) -> Stored | None:
        """How a kernel reads what `_value` gives. None if that is the weight itself."""
        master = self._master(param) if param.dtype in HALF else None
        if master is None or local(master).shape != (weight := local(param)).shape:
            return None
        return Stored(f"{PLAIN[param.dtype]}_master", laid_out_like(weight, local(master)))

    def _value(self, param: Tensor) -> Tensor:
        """What the next update starts from: the master, but for the elements that have been written since."""
        if param.dtype not in HALF or (master := self._master(param)) is None:
            return param.detach()
        weight = local(param).detach()
        return as_shard_of(param, healed(laid_out_like(weight, local(master).detach()), weight))


def parameters(optimizer: Optimizer) -> list[Tensor]:
    params: list[Tensor] = []
    for group in optimizer.param_groups:
        params += group["params"]
    return params


def innermost(optimizer: Any) -> Any:
    """The optimizer inside any wrappers, which is the one that schedulers are built on."""
    while isinstance(getattr(optimizer, "optimizer", None), Optimizer):
        optimizer = optimizer.optimizer
    return optimizer


def any_half(params: Sequence[Tensor], changes: Changes) -> bool:
    return any(changes.get(param, param.dtype) in HALF for param in params)


def laid_out_like(param: Tensor, tensor: Tensor, copy: bool = False) -> Tensor:
    """`tensor` as state for `param`: dense, in at least fp32, on its device and in its memory format."""
    dtype, tensor = wide(param.dtype), tensor.to_dense() if tensor.is_sparse else tensor
    if not copy and (tensor.dtype, tensor.device) == (dtype, param.device) and same_order(tensor, param):
        return tensor.resolve_neg()
    return torch.empty_like(param, dtype=dtype).copy_(tensor.detach())


def saved_entries(
    optimizer: Optimizer, packed: dict[str, Any]
) -> Iterator[tuple[str, Tensor, int, dict[str, Any]]]:
    """For each parameter that has state in a state dict: its name, itself, its group's number, and that."""
    if not {"state", "param_groups"} <= packed.keys():
        raise ValueError("state_dict: it lacks 'state' or 'param_groups', so it is not an optimizer's state")
    ours, theirs = ([len(g["params"]) for g in gs] for gs in (optimizer.param_groups, packed["param_groups"]))
    if ours != theirs:
        raise ValueError(f"state_dict: its groups have {theirs} parameters, but the optimizer's have {ours}")
    keys = [(number, key) for number, group in enumerate(packed["param_groups"]) for key in group["params"]]
    for name, param, (number, key) in zip(
        group_names(optimizer.param_groups), parameters(optimizer), keys, strict=True
    ):
        if packed["state"].get(key):
            yield printable(name), param, number, packed["state"][key]


def check_shape(name: str, key: str, saved: Tensor, param: Tensor) -> None:
    if saved.shape != param.shape:
        raise ValueError(
            f"state_dict: the {key} of {name} has shape {tuple(saved.shape)}, but the parameter has "
            f"{tuple(param.shape)}; the state is of another model, or its parameters are in another order"
        )


def refuse_shared(params: Sequence[Tensor], names: Callable[[], Sequence[str]]) -> None:
    """Refuse a parameter that would be updated twice."""
    keys = list(map(id, params))
    if len(set(keys)) < len(keys):
        times = Counter(keys)
        twice = list(dict.fromkeys(name for name, key in zip(names(), keys, strict=True) if times[key] > 1))
        raise ValueError(
            f"{listing(twice)}: listed twice by the optimizers; give each parameter to one, once"
        )


def required_arguments(function: Callable[..., Any]) -> list[str]:
    arguments = inspect.signature(function).parameters.values()
    variadic = inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD
    return [a.name for a in arguments if a.default is a.empty and a.kind not in variadic]


@cache
def _needs_closure(step: Callable[..., Any]) -> bool:
    return len(required_arguments(step)) > 1


def optimizer_list(optimizer: Optimizer | Sequence[Optimizer]) -> list[Optimizer]:
    """One optimizer or several as a list, if they can share an update."""
    optimizers = list(optimizer) if isinstance(optimizer, Sequence) else [optimizer]
    if not optimizers:
        raise ValueError(f"optimizer={optimizer!r}: an update needs at least one optimizer")
    for each in optimizers:
        if not isinstance(each, Optimizer):
            raise ValueError(
                f"optimizer: got a {type(each).__name__}; give a torch optimizer, or a list of them"
            )
        if _needs_closure(type(each).step):
            raise ValueError(
                f"optimizer: {type(each).__name__} needs a closure to evaluate the loss again, so its update "
                "cannot be checked beforehand; call its own step(closure)"
            )
    return optimizers
