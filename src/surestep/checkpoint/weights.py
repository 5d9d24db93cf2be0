"""A model's state dict, under names that no wrapper changes."""

from __future__ import annotations

from collections.abc import Collection
from copy import deepcopy
from typing import Any

from torch import Tensor, nn

from surestep.checkpoint.matching import match, shapes
from surestep.common.fabric import without_inner_wrappers
from surestep.common.names import state_names
from surestep.parallel.shards import cut_like


def _named(model: nn.Module) -> dict[str, Any]:
    state = model.state_dict(keep_vars=True)
    return dict(zip(state_names(model, list(state)), state.values(), strict=True))


def gather(model: nn.Module, frozen: bool, trained: Collection[str]) -> dict[str, Any]:
    """A parameter that was `trained` before it was frozen is never left out: it exists nowhere else."""
    state = _named(model)
    kept = {id(state[name]) for name in trained if name in state}
    left_out = {
        name: list(value.shape)
        for name, value in state.items()
        if not frozen
        and isinstance(value, nn.Parameter)
        and not value.requires_grad
        and id(value) not in kept
    }
    return {
        "state": {
            name: value.detach() if isinstance(value, Tensor) else value
            for name, value in state.items()
            if name not in left_out
        },
        "left_out": left_out,
    }


def check(model: nn.Module, saved: dict[str, Any]) -> None:
    here = {name: None if _is_extra(name) else shape for name, shape in shapes(_named(model)).items()}
    match("the model", here, {**saved["left_out"], **shapes(saved["state"])})


def restore(model: nn.Module, saved: dict[str, Any]) -> None:
    state = model.state_dict()  # for its keys, and the versions of the layers that it carries
    for key, name in zip(list(state), state_names(model, list(state)), strict=True):
        if name not in saved["state"]:
            del state[key]
        else:  # a module keeps its extra state as it is given, and copies the rest
            value = saved["state"][name]
            state[key] = deepcopy(value) if _is_extra(name) else cut_like(state[key], value)
    with without_inner_wrappers(model):
        model.load_state_dict(state, strict=not saved["left_out"])


def _is_extra(name: str) -> bool:
    return name.rpartition(".")[2] == "_extra_state"
