"""A stepper's state under the names of a model that was renamed after it was saved."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

Record = dict[str, Any]


def renamed(state: Record, here: Record) -> Record:
    """`state`, with each name that `here` lacks replaced by the new one in the same position.

    It is for a trainer's checkpoint, whose optimizer state goes by position. A callback may have renamed the
    model in it, as Lightning's does when it makes pruning permanent.
    """
    names = {
        old: new
        for part in ("parameters", "running_stats")
        if isinstance(state.get(part), Mapping) and len(state[part]) == len(here[part])
        for old, new in zip(state[part], here[part], strict=True)
        if old not in here[part] and new not in state[part]
    }
    if not names:
        return state

    def rekeyed(record: Record, *parts: str) -> Record:
        return record | {part: {names.get(k, k): v for k, v in record[part].items()} for part in parts}

    def optimizer(record: Record) -> Record:
        groups = [each | {"params": [names.get(n, n) for n in each["params"]]} for each in record["groups"]]
        return rekeyed(record, "state") | {"groups": groups}

    return rekeyed(state, "parameters", "masters", "running_stats") | {
        "window": state["window"] and rekeyed(state["window"], "gradients", "sums"),
        "optimizers": state["optimizers"] and list(map(optimizer, state["optimizers"])),
        **({"ema": rekeyed(state["ema"], "averages")} if "ema" in state else {}),
    }
