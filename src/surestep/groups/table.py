"""Groups as a table, to see at a glance what trains how."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from surestep.errors import listing, printable

_COLUMNS = ("group", "tensors", "elements", "frozen", "lr", "weight_decay", "parameters")


def describe(groups_or_optimizer: Sequence[Mapping[str, Any]] | torch.optim.Optimizer) -> str:
    """A table with one row per group and a total. `frozen` counts the elements that take no gradient."""
    groups = getattr(groups_or_optimizer, "param_groups", groups_or_optimizer)
    if not isinstance(groups, Sequence) or not all(isinstance(group, Mapping) for group in groups):
        raise ValueError(
            f"describe got a {type(groups_or_optimizer).__name__}: it takes an optimizer or a list of groups"
        )
    rows: list[tuple[str, ...]] = [_COLUMNS]
    everything: list[Tensor] = []
    for number, group in enumerate(groups):
        tensors, names = _contents(number, group)
        everything += tensors
        rates = (f"{float(group[key]):g}" if group.get(key) is not None else "-" for key in _COLUMNS[4:6])
        name = printable(str(group.get("name", number)))
        rows.append((name, *_counts(tensors), *rates, listing(names, 2)))
    rows.append(("total", *_counts(everything), "", "", ""))

    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([name.ljust(widths[0]), *map(str.rjust, numbers, widths[1:]), examples]).rstrip()
        for name, *numbers, examples in rows
    )


def _contents(number: int, group: Mapping[str, Any]) -> tuple[list[Tensor], list[str]]:
    """The tensors and names of a group, in any of the forms that torch takes."""
    entries = group.get("params")
    entries = [entries] if isinstance(entries, Tensor) else entries
    if not isinstance(entries, Sequence):
        raise ValueError(
            f"group {number} has no list under 'params', and reading a generator would use it up: "
            "make it a list, or describe the optimizer"
        )
    tensors = [entry[1] if isinstance(entry, tuple) else entry for entry in entries]
    return tensors, group.get("param_names") or [entry[0] for entry in entries if isinstance(entry, tuple)]


def _counts(tensors: list[Tensor]) -> list[str]:
    elements = sum(tensor.numel() for tensor in tensors)
    frozen = sum(tensor.numel() for tensor in tensors if not tensor.requires_grad)
    return [f"{number:,}" for number in (len(tensors), elements, frozen)]
