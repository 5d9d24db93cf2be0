"""torch's optimizers that we have a fused version of, and swapping ours in for one that is already built."""

from __future__ import annotations

from collections.abc import Callable
from itertools import chain

import torch
from torch.optim import Optimizer

from surestep.common.torch_private import (
    load_state_dict_hooks,
    mark_stepped,
    state_dict_hooks,
    step_is_hooked,
    step_is_replaced,
)
from surestep.optim.adam import Adam, AdamW
from surestep.optim.fused import Fused
from surestep.optim.lamb import LAMB
from surestep.optim.lion import Lion
from surestep.optim.masters import _widen_half_state
from surestep.optim.muon import Muon
from surestep.optim.rmsprop import RMSprop
from surestep.optim.sgd import SGD

NAMESAKES: dict[type[Optimizer], type[Fused]] = {
    torch.optim.Adam: Adam,
    torch.optim.AdamW: AdamW,
    torch.optim.SGD: SGD,
}

# Our other optimizers, by their `type` in a config. Where torch has the name, the bare name stays torch's.
OPTIMIZER_TYPES: dict[str, Callable[..., Optimizer]] = {
    "Lion": Lion,
    "LAMB": LAMB,
    "surestep.Muon": Muon,
    "surestep.RMSprop": RMSprop,
}


def swap_for_fused(optimizer: Optimizer) -> Optimizer:
    """The optimizer to use from now on: ours, if `optimizer` is a plain Adam, AdamW or SGD.

    The two then share their groups and state, so a scheduler or a script that holds the old one still
    steers the new one. A subclass, one with hooks and one built with `fused=False` come back as they are.
    """
    kind = NAMESAKES.get(type(optimizer))
    if kind is None or not _is_plain(optimizer):
        return optimizer
    ours = kind([{"params": group["params"]} for group in optimizer.param_groups])  # type: ignore[call-arg]
    ours.defaults.update(optimizer.defaults)
    optimizer.defaults = ours.defaults  # for a group that is added to the old one

    def take(_: object = None) -> None:
        ours.load_state_dict(optimizer.state_dict())

    def share(_: object) -> None:
        optimizer.param_groups, optimizer.state = ours.param_groups, ours.state

    ours.register_load_state_dict_post_hook(share)  # a load replaces both
    take()
    optimizer.register_load_state_dict_post_hook(take)
    mark_stepped(optimizer)
    return ours


def _is_plain(optimizer: Optimizer) -> bool:
    own_step = getattr(type(optimizer).step, "__wrapped__", type(optimizer).step)
    hooks = chain(*state_dict_hooks(optimizer), *load_state_dict_hooks(optimizer))
    return not (
        step_is_replaced(optimizer, own_step)
        or step_is_hooked(optimizer)
        or any(hook is not _widen_half_state for hook in hooks)  # that one is of `MasterWeights`
        or optimizer.defaults.get("fused") is False
        or optimizer.defaults.get("differentiable")
    )
