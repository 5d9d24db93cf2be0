"""An optimizer's state keyed by parameter, and the way from and to torch's, which is keyed by position."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from surestep.optim.base import parameters
from surestep.optim.foreign import has_torch_layout, states
from surestep.optim.interception import own_method
from surestep.optim.storage import SEED, decoded

# These say how an update is computed, not what it is, so the resumed run keeps its own.
_NOT_SAVED = "params", "param_names", "foreach", "fused", "capturable", "differentiable"

# In `Saved.other`: a state dict whose layout is not torch's, and which is therefore kept in one piece.
WHOLE = "whole state dict"


class SavedGroup(NamedTuple):
    params: list[Tensor]
    options: dict[str, Any]
    storage: dict[str, str]  # the `master` and `moments` options, if one of our optimizers saved it


class Saved(NamedTuple):
    groups: list[SavedGroup]
    state: dict[Tensor, Any]
    masters: dict[Tensor, Tensor]
    shared: dict[Any, Any]  # entries of the state that belong to no parameter
    other: dict[Any, Any]  # whatever the state dict holds beside its state and its groups

    def as_torch_stores_it(self, names: Mapping[Tensor, str]) -> Saved:
        """With the lean moments of one of our optimizers decoded, for its torch namesake."""
        state = {**self.state}
        for group in self.groups:
            for param in state.keys() & group.params if group.storage else ():
                state[param] = {k: v for k, v in decoded(names[param], state[param]).items() if k != SEED}
        return self._replace(state=state)


def save(optimizer: Optimizer, packed: Any, storage_options: Collection[str] = ()) -> Saved:
    """`packed` is the optimizer's state dict."""
    if not (has_torch_layout(packed) and _sizes(packed["param_groups"]) == _sizes(optimizer.param_groups)):
        kept = [{k: v for k, v in group.items() if k not in _NOT_SAVED} for group in optimizer.param_groups]
        pairs = zip(optimizer.param_groups, kept, strict=True)
        whole = [SavedGroup(list(group["params"]), options, {}) for group, options in pairs]
        return Saved(whole, {}, {}, {}, {WHOLE: packed})
    other = {**packed}
    entries, groups, state = {**other.pop("state")}, [], {}
    for own, group in zip(optimizer.param_groups, other.pop("param_groups"), strict=True):
        storage = {key: group[key] for key in storage_options}
        options = {key: value for key, value in group.items() if key not in (*_NOT_SAVED, *storage)}
        groups.append(SavedGroup(list(own["params"]), options, storage))
        for param, key in zip(own["params"], group["params"], strict=True):
            if key in entries:
                state[param] = entries.pop(key)
    return Saved(groups, state, {}, entries, other)


def _sizes(groups: Any) -> list[int]:
    return [len(group["params"]) for group in groups]


def load(
    optimizer: Optimizer,
    saved: Saved,
    keep_dtypes: Collection[Tensor] = (),
    amend: Callable[[Any], Any] = lambda packed: packed,
    load_state_dict: Callable[[Any], object] | None = None,
) -> None:
    """Call the optimizer's `load_state_dict`, and undo its casts in the state of `keep_dtypes`."""
    load_state_dict = load_state_dict or own_method(optimizer, "load_state_dict")
    if WHOLE in saved.other:
        load_state_dict(amend(saved.other[WHOLE]))
        for own, group in zip(optimizer.param_groups, saved.groups, strict=True):
            own.update(_options(own, group.options))
        return
    keys = {param: key for key, param in enumerate(parameters(optimizer))}
    groups = [
        {**_options(own, group.options), "params": [keys[param] for param in own["params"]]}
        for own, group in zip(optimizer.param_groups, saved.groups, strict=True)
    ]
    entries = {key: saved.state[param] for param, key in keys.items() if param in saved.state}
    load_state_dict(amend({**saved.other, "state": {**saved.shared, **entries}, "param_groups": groups}))
    for state in states(optimizer):
        for param in keep_dtypes:
            if param in saved.state and param in state:
                state[param] = _uncast(state[param], saved.state[param])


def _options(own: dict[str, Any], saved: dict[str, Any]) -> dict[str, Any]:
    options = {**own, **saved}
    for key, value in options.items():
        if isinstance(value, Tensor) and isinstance(own.get(key), Tensor):
            options[key] = value.to(own[key].device)
    return options


def _uncast(loaded: Any, saved: Any) -> Any:
    """torch casts each tensor to its parameter's dtype, integers too, and takes strings apart."""
    if isinstance(loaded, Tensor) and isinstance(saved, Tensor):
        spoilt = loaded.shape == saved.shape and loaded.dtype != saved.dtype
        return saved.to(loaded.device, copy=True) if spoilt else loaded
    if isinstance(loaded, dict) and isinstance(saved, dict):
        loaded.update({k: _uncast(v, saved[k]) for k, v in loaded.items() if k in saved and k != "step"})
    elif type(loaded) in (list, tuple) and type(saved) is type(loaded) and len(saved) == len(loaded):
        return type(loaded)(map(_uncast, loaded, saved))
    return saved if isinstance(saved, str) else loaded
