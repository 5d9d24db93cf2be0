"""The content of a checkpoint, spread over ranks.

Each rank saves an outline: the content as one process would save it, with a key in the place of each large
tensor. What the ranks share has one key, so it is stored once and can be cut anew for another world size.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from surestep.checkpoint import archive, folder, header
from surestep.checkpoint.matching import Names
from surestep.checkpoint.optimizers import has_blocks
from surestep.checkpoint.state import has_same_ranks
from surestep.errors import CheckpointError, listing
from surestep.parallel import shards
from surestep.parallel.checksums import checksum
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
        here = Names(core.model).tensors
        for part, table in _tables(trained):
            owners = _owners(core, part, table, here)
            for name, value in table.items():
                key = f"{f'rank{owners[name]}.' if name in owners else ''}{number}.{part}.{name}"
                table[name] = _mapped(value, key, take if part == "model" else take_large)
        _join_partitions(ranks, trained["stepper"])
    with ranks.together():
        tensors[f"rank{ranks.rank}"] = torch.frombuffer(bytearray(archive.dumps(content)), dtype=torch.uint8)
    folder.write(path, ranks, tensors)


def _owners(core: Core, part: str, table: Mapping[str, Any], here: Mapping[str, Tensor]) -> dict[str, int]:
    """The entries of a table that not all ranks share, each with the rank that its key names."""
    engine, rank = core.engine, core.engine.ranks.rank
    if part in ("model", "ema"):
        return dict.fromkeys(differing(core, table, here), rank)
    if part not in ("gradients", "sums"):
        return {}
    # Partners hold the shards of one gradient, which may not yet be averaged with the other replicas'.
    return {
        name: engine.partners[0] if shards.is_sharded(value) else rank
        for name, value in table.items()
        if not shards.is_sharded(value) or engine.unmanaged([here[name]])
    }


def differing(core: Core, state: Mapping[str, Any], here: Mapping[str, Tensor]) -> set[str]:
    """The entries of the model in which this rank may differ from rank 0: buffers, or its own experts.

    It is a collective. `here` has the model's parameters and buffers by name.
    """
    ranks = core.engine.ranks
    if ranks.size == 1:
        return set()
    equal = core.engine.kept_equal(core.index)

    def mark(name: str, value: Any) -> tuple[object, ...]:
        if name in here and (found := checksum(value)) is not None:
            return value.shape, found
        return () if isinstance(here.get(name), nn.Parameter) else (ranks.rank,)

    marks = {
        name: mark(name, value)
        for name, value in state.items()
        if not (here.get(name) in equal or shards.is_sharded(value))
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
        return _outline_of(path, ranks.rank if same else 0, index), index


def _outline_of(path: Path, rank: int, index: dict[str, Any]) -> dict[str, Any]:
    if (key := f"rank{rank}") not in index:
        raise CheckpointError(f"in a newer format than {header.FORMAT}; upgrade surestep")
    packed = torch.empty(index[key].size, dtype=torch.uint8, device="cpu")
    folder.fill(path, {key: packed})
    content: dict[str, Any] = archive.loads(packed.numpy().tobytes())
    header.check_format(content, header.FILE)
    return content


def _refuse_own_parameters(index: dict[str, Any], cores: Sequence[Core]) -> None:
    """On other ranks than saved it, all would get those of rank 0."""
    for number, core in enumerate(cores):
        found = filter(None, (re.fullmatch(rf"rank\d+\.{number}\.model\.(.*)", key) for key in index))
        here = Names(core.model).tensors
        if own := sorted({each[1] for each in found if isinstance(here.get(each[1]), nn.Parameter)}):
            raise CheckpointError(
                f"each rank saved its own {listing(own)}, which cannot be dealt out anew; load it on as many "
                "ranks, on the same mesh"
            )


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
        pairs = zip(cores, content["trained"], strict=False)
        if not all(has_same_ranks(core, trained["stepper"]) for core, trained in pairs):
            _refuse_own_parameters(index, cores)
            content = _outline_of(path, 0, index)  # on another mesh of as many ranks too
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
