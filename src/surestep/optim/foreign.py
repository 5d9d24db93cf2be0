"""What can be known of anyone else's optimizer, which may wrap others and save a state of any shape."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from surestep.common.dtypes import HALF

_PRIVATE = "it replaces .grad with clipped, noisy per-sample gradients, which no scale, clip or check reaches"
_SCALES = "it keeps masters and a loss scale of its own"
_OWN_LOOP = "train it in its own loop"

# Nothing in torch's interface says that an optimizer does not step from `.grad`. These attributes and class
# names do.
_UNGUARDABLE = {
    "privacy_engine": (_PRIVATE, _OWN_LOOP),  # fastDP, private-transformers
    "second_step": ("it needs two backward passes for each update", _OWN_LOOP),  # the SAM family
    "AliG": ("it needs a closure that gives it the loss", _OWN_LOOP),
    "fused_backward": ("it updates during the backward pass", _OWN_LOOP),  # LOMO
    "LayerWiseDummyOptimizer": ("it updates during the backward pass", _OWN_LOOP),  # Transformers'
    "update_main_grads": (_SCALES, "give the optimizer inside it"),
    "update_master_grads": (_SCALES, "give the optimizer inside it"),
}


def family(optimizer: Optimizer) -> list[Optimizer]:
    """The optimizer, and those inside it at any depth, such as the one that a Lookahead holds."""
    found = [optimizer]
    for each in found:
        for value in vars(each).values():
            for member in value if type(value) in (list, tuple) else (value,):
                if isinstance(member, Optimizer) and member not in found:
                    found.append(member)
    return found


def states(optimizer: Optimizer) -> list[dict[Any, Any]]:
    """Each `state` of the family, once. A wrapper may have its own, share one, or have none."""
    found = (vars(each).get("state") for each in family(optimizer))
    return list({id(state): state for state in found if isinstance(state, dict)}.values())


def refuse_unguardable(optimizer: Optimizer) -> None:
    """Raise if the gradient in `.grad` is not what this optimizer, or one inside it, would step from."""
    for each in family(optimizer):
        kind: type = type(each)
        for mark in _marks(kind) or _UNGUARDABLE.keys() & vars(each):
            why, advice = _UNGUARDABLE[mark]
            raise ValueError(f"optimizer: {kind.__name__} cannot be guarded, since {why}; {advice}")


@cache
def _marks(kind: type) -> list[str]:
    names = {base.__name__ for base in kind.__mro__}
    return [mark for mark in _UNGUARDABLE if hasattr(kind, mark) or mark in names]


# Nor does anything say that an optimizer talks to other ranks. These attributes of it, or of its class, do.
_AVERAGING = (
    "averager",  # torch's PostLocalSGDOptimizer
    "reduce_gradients",  # Opacus's distributed optimizers
    "skip_synchronize",  # Horovod and BytePS
    "distributed_process_group",  # Apex's DistributedFusedAdam
    "partition_parameters",  # FairScale's OSS
)


def averages_for_itself(optimizer: Optimizer) -> bool:
    """Whether its `step` averages gradients or weights with other ranks, which must therefore all call it."""
    return any(
        hasattr(type(each), mark) or mark in vars(each) for each in family(optimizer) for mark in _AVERAGING
    )


def is_per_sample(optimizer: Optimizer) -> bool:
    """Whether it steps from per-sample gradients that backward left beside `.grad`, as Opacus's do."""
    return any(hasattr(type(each), "clip_and_accumulate") for each in family(optimizer))


def refuse_per_sample(optimizer: Optimizer, what: str) -> None:
    """Raise if it does. `what` is something that would reach only `.grad`."""
    if is_per_sample(optimizer):
        raise ValueError(
            f"optimizer: {type(optimizer).__name__} steps from per-sample gradients and not from .grad, so "
            f"it cannot be used with {what}; leave that out, or {_OWN_LOOP}"
        )


def is_second_order(optimizer: Optimizer) -> bool:
    """Whether its `step` differentiates the gradients again, as AdaHessian and SophiaH do."""
    return any(
        getattr(each, "is_second_order", False) or _takes_hessian(type(each).step)
        for each in family(optimizer)
    )


@cache
def _takes_hessian(step: Callable[..., Any]) -> bool:
    return "hessian" in inspect.signature(step).parameters


def has_torch_layout(packed: Any) -> bool:
    """Whether a state dict has its `state` and `param_groups` where torch's has them."""
    return (
        isinstance(packed, Mapping)
        and isinstance(packed.get("state"), Mapping)
        and isinstance(groups := packed.get("param_groups"), list | tuple)
        and all(isinstance(group, Mapping) and "params" in group for group in groups)
    )


def widen_state(optimizer: Optimizer, params: Iterable[Tensor]) -> None:
    """Take to fp32 the state that a foreign optimizer made while these parameters were half."""
    everywhere = states(optimizer)
    for param in params:
        for state in everywhere:
            if isinstance(entry := state.get(param), dict):
                entry.update({key: value.float() for key, value in entry.items() if _is_half(value)})


def _is_half(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype in HALF


def snapshot(optimizer: Optimizer) -> Callable[[], None]:
    """Returns a function that undoes a `load_state_dict`. That writes to no tensor, so none is copied."""
    attributes = [
        (each, {k: v for k, v in vars(each).items() if k in ("state", "param_groups") or _is_number(v)})
        for each in family(optimizer)
    ]
    contents = [(each, {**each}) for each in (*states(optimizer), *optimizer.param_groups)]

    def undo() -> None:
        for each, before in attributes:
            vars(each).update(before)
        for container, before in contents:
            container.clear()
            container.update(before)

    return undo


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float)
