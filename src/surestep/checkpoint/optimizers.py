"""An optimizer's state, keyed by name. torch's own is keyed by position."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from torch import Tensor

from surestep.checkpoint.matching import Names, match
from surestep.checkpoint.values import plain, revived
from surestep.errors import CheckpointError
from surestep.optim.adapters import WHOLE, Adapter, Saved, SavedGroup
from surestep.optim.storage import OPTIONS, SCALES, decoded
from surestep.parallel.shards import cut_like, is_sharded

Record = dict[str, Any]


def gather(adapter: Adapter, names: Names) -> tuple[Record, dict[str, Tensor]]:
    """The optimizer's record, and its masters. Under ZeRO, those of this rank's partition."""
    saved = adapter.save()
    record = {
        "kind": adapter.kind,
        "groups": [{**each._asdict(), "params": [names.of[p] for p in each.params]} for each in saved.groups],
        "state": {
            names.of[p]: entry for p, entry in saved.state.items() if not isinstance(entry, dict) or entry
        },
        "shared": saved.shared,
        "other": saved.other,
    }
    if adapter.partitions is not None:
        record["partition"] = [names.of[param] for param in adapter.owned()]
    masters = {names.of[param]: master for param, master in saved.masters.items()}
    return plain(record, adapter.kind, keep_objects=True), masters


def check_storable(record: Record, sharded: bool) -> None:
    """Raise if a file of ours could not hold the record. A stepper's state dict can."""
    advice = "or save the state_dict() of the model and of the stepper with torch.save"
    try:
        plain(record, record["kind"])
    except CheckpointError as error:
        raise CheckpointError(f"{error}, {advice}") from None
    if sharded and WHOLE in record["other"]:
        raise CheckpointError(
            f"{record['kind']}: its state dict is not laid out as torch's, so its shards cannot be put "
            f"together; use the optimizer without its wrapper, {advice} on each rank"
        )


def _by_position(value: Any) -> bool:
    """Whether it has a dict that knows parameters by their numbers."""
    return isinstance(value, dict) and any(
        isinstance(key, int | tuple) or key == WHOLE or _by_position(each) for key, each in value.items()
    )


def check_storage(record: Record) -> None:
    for group in record["groups"]:
        for option, value in group["storage"].items():
            if value not in OPTIONS.get(option, ()):
                raise CheckpointError(
                    f"saved with {option}={value!r}, which this version cannot read; upgrade surestep"
                )


def check_partition(adapter: Adapter, record: Record, names: Names, recast: Collection[str]) -> None:
    if "partition" not in record:
        return
    owned = {names.of[param] for param in adapter.owned()}
    if recast or not owned <= set(map(names.current, record["partition"])):
        raise CheckpointError(
            "holds one rank's partition of a ZeroRedundancyOptimizer, for that rank in that precision; "
            "surestep.save and surestep.load can move it"
        )


def has_blocks(entry: Any) -> bool:
    """Whether a parameter's state has 8-bit moments, which have to be decoded before they can be cut."""
    return isinstance(entry, dict) and any(isinstance(key, str) and key.endswith(SCALES) for key in entry)


def _fitted(name: str, param: Tensor, entry: Any) -> Any:
    if not (is_sharded(param) and isinstance(entry, dict)):
        return entry
    entry = decoded(name, entry) if has_blocks(entry) else entry
    return {key: cut_like(param, value) for key, value in entry.items()}


def group_order(adapter: Adapter, record: Record, names: Names) -> list[int]:
    """For each of the optimizer's groups, the number of the saved one that has the same parameters."""
    here = [[names.of[param] for param in group["params"]] for group in adapter.optimizer.param_groups]
    saved = [list(map(names.current, group["params"])) for group in record["groups"]]
    if len(here) != len(saved):
        raise CheckpointError(
            f"saved with {len(saved)} groups in {record['kind']}, which has {len(here)} here; "
            "build the same groups, also any that were added during the run"
        )
    reordered = here != saved and sorted(map(sorted, here)) == sorted(map(sorted, saved))
    if reordered and (_by_position(record["shared"]) or _by_position(record["other"])):
        raise CheckpointError(
            f"the state of this {record['kind']} knows its parameters by position, and they were saved in "
            "another order; build the groups in the same order"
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
    adapter: Adapter,
    record: Record,
    order: Sequence[int],
    names: Names,
    masters: Mapping[str, Tensor],
    recast: Collection[str],
) -> list[Callable[[], None]]:
    """Load a copy of a record, through the optimizer's own `load_state_dict`. Returns what is left to do."""
    owned, entries = {names.of[param]: param for param in adapter.owned()}, names.rekeyed(record["state"])
    groups = [
        SavedGroup(own["params"], revived(record["groups"][at]["options"]), record["groups"][at]["storage"])
        for own, at in zip(adapter.optimizer.param_groups, order, strict=True)
    ]
    state = {
        param: revived(_fitted(name, param, entries[name]), copy=not adapter.copies_on_load)
        for name, param in owned.items()
        if name in entries
    }
    own_masters = {param: masters[name] for name, param in owned.items() if name in masters}
    saved = Saved(groups, state, own_masters, revived(record["shared"]), revived(record["other"]))
    changed = {param for name, param in owned.items() if name in recast}
    return adapter.start_restoring(saved, names.of, changed)
