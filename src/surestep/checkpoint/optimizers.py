"""An optimizer's state, keyed by name. torch's own is keyed by position."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from surestep.checkpoint.matching import Names, match
from surestep.checkpoint.values import plain, revived
from surestep.common.dtypes import HALF
from surestep.errors import CheckpointError
from surestep.optim.base import MASTER, MasterOptimizer, parameters
from surestep.optim.fused import Fused
from surestep.optim.masters import MasterWeights
from surestep.optim.storage import OPTIONS, SCALES, SEED, decoded, untied
from surestep.parallel.ranks import is_partitioned, own_part
from surestep.parallel.shards import cut_like, is_sharded
from surestep.training.schedule import innermost

Record = dict[str, Any]

# These say how an update is computed, not what it is, so the resumed run keeps its own.
_LOCAL = "params", "param_names", "foreach", "fused", "capturable", "differentiable"

# Set while a stepper reads its optimizer. One whose state dict carries that stepper then leaves it out.
gathering = ContextVar("gathering", default=False)


def kind(optimizer: Optimizer) -> str:
    """Ours share the names of torch's, so that each loads what the other saved."""
    return type(innermost(own_part(optimizer))).__name__


def gather(optimizer: Optimizer, names: Names) -> tuple[Record, dict[str, Tensor]]:
    """The optimizer's record, and its masters. Under ZeRO, those of this rank's partition."""
    if not is_partitioned(optimizer):
        return _gather(optimizer, names)
    part = own_part(optimizer)
    _copy_options(optimizer.param_groups, part)
    record, masters = _gather(part, names)
    for saved, group in zip(record["groups"], optimizer.param_groups, strict=True):
        saved["params"] = [names.of[param] for param in group["params"]]
    return {**record, "partition": [names.of[param] for param in parameters(part)]}, masters


def _copy_options(groups: Sequence[Record], optimizer: Optimizer) -> None:
    """ZeRO and the optimizer inside it each have groups. A scheduler writes to the outer ones."""
    for source, target in zip(groups, optimizer.param_groups, strict=True):
        target.update({key: value for key, value in source.items() if key not in ("params", "param_names")})


def _state_dict(optimizer: Optimizer) -> Record:
    token = gathering.set(True)
    try:
        return optimizer._stored_state_dict() if isinstance(optimizer, Fused) else optimizer.state_dict()
    finally:
        gathering.reset(token)


def _gather(optimizer: Optimizer, names: Names) -> tuple[Record, dict[str, Tensor]]:
    other = {**_state_dict(optimizer)}
    entries, groups = {**other.pop("state")}, other.pop("param_groups")
    record: Record = {"kind": kind(optimizer), "groups": [], "state": {}}
    masters = {}
    for group, packed in zip(optimizer.param_groups, groups, strict=True):
        members = [names.of[param] for param in group["params"]]
        storage = {key: packed[key] for key in OPTIONS} if isinstance(optimizer, Fused) else {}
        options = {key: value for key, value in packed.items() if key not in (*_LOCAL, *storage)}
        record["groups"].append({"params": members, "options": options, "storage": storage})
        for name, key in zip(members, packed["params"], strict=True):
            entry = entries.pop(key, {})
            if isinstance(optimizer, MasterOptimizer) and isinstance(entry, dict) and MASTER in entry:
                entry = {**entry}
                masters[name] = entry.pop(MASTER).detach()
            if not isinstance(entry, dict) or entry:
                record["state"][name] = entry
    return plain({**record, "shared": entries, "other": other}, record["kind"]), masters


def check_storage(record: Record) -> None:
    for group in record["groups"]:
        for option, value in group["storage"].items():
            if value not in OPTIONS.get(option, ()):
                raise CheckpointError(
                    f"saved with {option}={value!r}, which this version cannot read; upgrade surestep"
                )


def check_partition(optimizer: Optimizer, record: Record, names: Names, recast: Collection[str]) -> None:
    if "partition" not in record:
        return
    owned = {names.of[param] for param in parameters(own_part(optimizer))}
    if recast or not owned <= set(map(names.current, record["partition"])):
        raise CheckpointError(
            "holds one rank's partition of a ZeroRedundancyOptimizer, for that rank in that precision; "
            "surestep.save and surestep.load can move it"
        )


def has_blocks(entry: Any) -> bool:
    """Whether a parameter's state has 8-bit moments, which have to be decoded before they can be cut."""
    return isinstance(entry, dict) and any(isinstance(key, str) and key.endswith(SCALES) for key in entry)


def _fitted(name: str, param: Tensor | None, entry: Any) -> Any:
    if not (is_sharded(param) and isinstance(entry, dict)):
        return entry
    entry = decoded(name, entry) if has_blocks(entry) else entry
    return {key: cut_like(param, value) for key, value in entry.items()}


def group_order(optimizer: Optimizer, record: Record, names: Names) -> list[int]:
    """For each of the optimizer's groups, the number of the saved one that has the same parameters."""
    here = [[names.of[param] for param in group["params"]] for group in optimizer.param_groups]
    saved = [list(map(names.current, group["params"])) for group in record["groups"]]
    if len(here) != len(saved):
        raise CheckpointError(
            f"saved with {len(saved)} groups in {record['kind']}, which has {len(here)} here; "
            "build the same groups, also any that were added during the run"
        )
    waiting = defaultdict(list)
    for number, members in enumerate(saved):
        waiting[frozenset(members)].append(number)
    order = [numbers.pop(0) if (numbers := waiting[frozenset(members)]) else -1 for members in here]
    if -1 in order:
        number, nearest = order.index(-1), min(set(range(len(saved))) - set(order))
        match(
            f"group {number} of {record['kind']}", dict.fromkeys(here[number]), dict.fromkeys(saved[nearest])
        )
        raise CheckpointError(f"damaged in the groups of {record['kind']}; use an earlier checkpoint")
    return order


def restore(
    optimizer: Optimizer,
    record: Record,
    order: Sequence[int],
    names: Names,
    masters: Mapping[str, Tensor],
    recast: Collection[str],
) -> None:
    """Load a copy of a record, through the optimizer's own `load_state_dict`."""
    if is_partitioned(optimizer):
        restore(own_part(optimizer), record, order, names, masters, recast)
        _copy_options(own_part(optimizer).param_groups, optimizer)
        return
    copy = not isinstance(optimizer, MasterOptimizer)  # torch's would keep the tensors that it is given
    saved = {k: _fitted(k, names.tensors.get(k), v) for k, v in names.rekeyed(record["state"]).items()}
    entries, groups = revived(record["shared"]), []
    keys = {param: key for key, param in enumerate(parameters(optimizer))}
    for own, number in zip(optimizer.param_groups, order, strict=True):
        storage = record["groups"][number]["storage"]
        group = _options(own, record["groups"][number]["options"])
        if isinstance(optimizer, Fused):  # it reads how the state was stored, and keeps its own way
            group |= {**dict.fromkeys(OPTIONS, "fp32"), **storage}
        groups.append({**group, "params": [keys[param] for param in own["params"]]})
        for param in own["params"]:
            name, key = names.of[param], keys[param]
            if name in saved:
                entries[key] = revived(saved[name], copy)
                if storage and not isinstance(optimizer, Fused):  # as the torch namesake keeps it
                    entries[key] = {k: v for k, v in decoded(name, entries[key]).items() if k != SEED}
            if isinstance(optimizer, MasterOptimizer) and param.dtype in HALF and name in masters:
                master = masters[name]
                if storage.get("master") == "split" and (name in recast or not isinstance(optimizer, Fused)):
                    master = untied(master.float(), away=name not in recast)  # only bf16 was really split
                entries[key] = {**entries.get(key, {}), MASTER: master}
    optimizer.load_state_dict({**revived(record["other"]), "state": entries, "param_groups": groups})
    if not isinstance(optimizer, Fused):
        for param, key in keys.items():
            if key in entries and param in optimizer.state and names.of[param] not in recast:
                optimizer.state[param] = _uncast(optimizer.state[param], entries[key])


def undoing(optimizer: Optimizer) -> Callable[[], None]:
    """The way back from a `restore`. Loading replaces tensors and writes to none, so nothing is copied."""
    options, outer = [{**group} for group in optimizer.param_groups], optimizer
    optimizer = own_part(optimizer)
    state, groups = {**optimizer.state}, optimizer.param_groups
    keepers = [optimizer] if isinstance(optimizer, MasterWeights) else []  # ours have theirs in `state`
    masters = [(keeper, p, keeper._master(p)) for keeper in keepers for p in parameters(keeper)]

    def undo() -> None:
        optimizer.state, optimizer.param_groups = defaultdict(dict, state), groups
        _copy_options(options, outer)
        for keeper, param, master in masters:
            keeper._set_master(param, None if master is None else master.detach())

    return undo


def _options(own: Record, saved: Record) -> Record:
    options = {**own, **revived(saved)}
    for key, value in options.items():
        if isinstance(value, Tensor) and isinstance(own.get(key), Tensor):
            options[key] = value.to(own[key].device)
    return options


def _uncast(loaded: Any, saved: Any) -> Any:
    """torch has cast each tensor to its parameter's dtype, integers too, and taken strings apart."""
    if isinstance(loaded, Tensor) and isinstance(saved, Tensor):
        spoilt = loaded.shape == saved.shape and loaded.dtype != saved.dtype
        return saved.to(loaded.device, copy=True) if spoilt else loaded
    if isinstance(loaded, dict) and isinstance(saved, dict):
        loaded.update({k: _uncast(v, saved[k]) for k, v in loaded.items() if k in saved and k != "step"})
    elif type(loaded) in (list, tuple) and type(saved) is type(loaded) and len(saved) == len(loaded):
        return type(loaded)(map(_uncast, loaded, saved))
    return saved if isinstance(saved, str) else loaded
