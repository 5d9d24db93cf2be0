"""The content of a checkpoint, spread over ranks.

Each rank saves an outline: the content as one process would save it, with a key in the place of each large
tensor. What the ranks share has one key, so it is stored once and can be cut anew for another world size.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from surestep.checkpoint import archive, folder, header
from surestep.checkpoint.matching import Names
from surestep.checkpoint.optimizers import has_blocks
from surestep.errors import CheckpointError
from surestep.parallel import shards
from surestep.parallel.ranks import Ranks
from surestep.training.core import Core

_KEY = "surestep.tensor"  # the only key of a dict that stands for a tensor


def _tables(trained: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each part of a stepper's content that is keyed by the names of parameters and buffers."""
    state = trained["stepper"]
    yield "model", trained["model"]["state"]
    yield "masters", state["masters"]
    for number, record in enumerate(state["optimizers"]):
        yield f"optimizer{number}", record["state"]
    for part in ("gradients", "sums") if state["window"] else ():
        yield part, state["window"][part]
    if "ema" in state:
        yield "ema", state["ema"]["averages"]


def _mapped(value: Any, key: str, change: Callable[[Any, str], Any]) -> Any:
    """`value` with `change` applied to each tensor in it, and to each stand-in for one."""
    if isinstance(value, Tensor) or (type(value) is dict and value.keys() == {_KEY}):
        return change(value, key)
    if type(value) is dict:
        return {name: _mapped(member, f"{key}.{name}", change) for name, member in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_mapped(member, f"{key}.{at}", change) for at, member in enumerate(value))
    return value


def write(path: Path, ranks: Ranks, content: dict[str, Any], cores: Sequence[Core]) -> None:
    """This takes the tensors out of `content`."""
    tensors: dict[str, Tensor] = {}

    def take(tensor: Tensor, key: str) -> Any:
        if not (shards.is_sharded(tensor) or (tensor.layout == torch.strided and tensor.numel())):
            return tensor.to("cpu", copy=True)
        tensors[key] = tensor
        return {_KEY: key}

    def take_large(tensor: Tensor, key: str) -> Any:
        return take(tensor, key) if tensor.ndim or shards.is_sharded(tensor) else tensor.to("cpu", copy=True)

    for number, (trained, core) in enumerate(zip(content["trained"], cores, strict=True)):
        for part, table in _tables(trained):
            differing = (
                _differing_buffers(ranks, table, Names(core.model)) if part in ("model", "ema") else ()
            )
            for name, value in table.items():
                own = name in differing or (part in ("gradients", "sums") and not shards.is_sharded(value))
                key = f"{f'rank{ranks.rank}.' if own else ''}{number}.{part}.{name}"
                table[name] = _mapped(value, key, take if part == "model" else take_large)
        _join_partitions(ranks, trained["stepper"])
    with ranks.together():
        tensors[f"rank{ranks.rank}"] = torch.frombuffer(bytearray(archive.dumps(content)), dtype=torch.uint8)
    folder.write(path, ranks, tensors)


def _differing_buffers(ranks: Ranks, state: dict[str, Any], names: Names) -> set[str]:
    """The entries of the model, other than parameters, in which this rank may differ from rank 0."""

    def mark(name: str, value: Any) -> int:
        if name not in names.tensors or value.layout != torch.strided or value.is_quantized:
            return -ranks.rank
        return zlib.crc32(value.cpu().contiguous().flatten().view(torch.uint8).numpy().data)

    marks = {
        name: mark(name, value)
        for name, value in state.items()
        if not (isinstance(names.tensors.get(name), nn.Parameter) or shards.is_sharded(value))
    }
    first = ranks.value_of(0, marks)
    return {name for name in marks if marks[name] != first.get(name)}


def _join_partitions(ranks: Ranks, state: dict[str, Any]) -> None:
    """Under ZeRO, let every outline list the state of all ranks."""
    for record in state["optimizers"]:
        if record.pop("partition", None) is not None:
            for entries, masters in ranks.values((record["state"], state["masters"])):
                record["state"].update(entries)
                state["masters"].update(masters)
            for averages in ranks.values(state["ema"]["averages"]) if "ema" in state else ():
                state["ema"]["averages"] = (
                    averages | state["ema"]["averages"]
                )  # a buffer's is this rank's own


def outline(path: Path, ranks: Ranks) -> tuple[dict[str, Any], dict[str, Any]]:
    """This rank's outline, or that of rank 0 on another world size; and the index of the tensors."""
    index = folder.verify(path, ranks)
    same = f"rank{ranks.size - 1}" in index and f"rank{ranks.size}" not in index
    with ranks.together():
        if (key := f"rank{ranks.rank if same else 0}") not in index:
            raise CheckpointError(f"in a newer format than {header.FORMAT}; upgrade surestep")
        packed = torch.empty(index[key].size, dtype=torch.uint8, device="cpu")
        folder.fill(path, {key: packed})
        content = archive.loads(packed.numpy().tobytes())
        header.check_format(content, header.FILE)
    return content, index


def read(path: Path, ranks: Ranks, cores: Sequence[Core] = ()) -> dict[str, Any]:
    """The content, on the CPU. Of what `cores` keep in shards or partitions, only this rank's part."""
    content, index = outline(path, ranks)
    targets: dict[str, Tensor] = {}

    def making(like: Tensor | None) -> Callable[[Any, str], Any]:
        def make(value: Any, _: str) -> Any:
            if isinstance(value, Tensor):
                return value
            saved = index[value[_KEY]]
            cut = like if shards.is_sharded(like) and like.shape == saved.size else None
            shape = saved.size if cut is None else shards.local(cut).shape
            target = torch.empty(shape, dtype=saved.properties.dtype, device="cpu")
            return targets.setdefault(value[_KEY], target if cut is None else shards.as_shard_of(cut, target))

        return make

    with ranks.together():
        for number, trained in enumerate(content["trained"]):
            here: dict[str, Tensor] = {}
            if number < len(cores):
                here = Names(cores[number].model).tensors
                _keep_partitions(trained["stepper"], cores[number], here)
            for _, table in _tables(trained):
                for name, value in table.items():
                    table[name] = _mapped(value, name, making(None if has_blocks(value) else here.get(name)))
        folder.fill(path, targets)
        header.check(content, header.FILE)
    return content


def _keep_partitions(state: dict[str, Any], core: Core, here: dict[str, Tensor]) -> None:
    for adapter, record in zip(core.adapters, state["optimizers"], strict=False):
        if adapter.partitions is not None:
            owned = set(map(id, adapter.owned()))
            record["state"] = {k: v for k, v in record["state"].items() if id(here.get(k)) in owned}
            if "ema" in state:
                others, averages = set(map(id, adapter.parameters())) - owned, state["ema"]["averages"]
                state["ema"]["averages"] = {
                    k: v for k, v in averages.items() if id(here.get(k)) not in others
                }
