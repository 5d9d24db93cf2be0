"""Layer-wise learning rate decay for fine-tuning: the further below the top, the lower the rate."""

from __future__ import annotations

import difflib
from collections.abc import Iterable

from torch import nn

from surestep.errors import positive
from surestep.groups.builders import Group, group, not_negative
from surestep.groups.roles import Member, members_of

Block = list[nn.Parameter]


def layer_decay(
    model: nn.Module, layers: Iterable[nn.Module | str] | str, lr: float, decay: float, weight_decay: float
) -> list[Group]:
    """Groups from the bottom up, at lr × decay^(distance from the top), each level split as in `no_decay`.

    `layers` are the blocks from input to output, as modules or names, or the name of their container.
    Outside the blocks, embeddings and whatever the model declares before them are one level below the
    first block, and whatever it declares after them is the top. The rest joins the block before it.
    """
    lr, weight_decay = not_negative("lr", lr), not_negative("weight_decay", weight_decay)
    decay = positive("decay", decay)
    if decay > 1:
        raise ValueError(
            f"decay={decay}: would raise the rate towards the input; use at most 1, such as 0.75"
        )
    members = members_of(model)
    blocks = _blocks(layers, members)
    names = ["bottom", *(f"block {number}" for number in range(len(blocks))), "top"]
    levels = _levels(members, blocks)
    top = len(blocks) + bool(levels[-1])  # with nothing above it, the last block is the top

    groups = []
    for height, (name, level) in enumerate(zip(names, levels, strict=True)):
        rate = lr * decay ** (top - height)
        if decayed := [member for member in level if member.decays]:
            groups.append(group(f"{name} decay", decayed, weight_decay, lr=rate))
        if undecayed := [member for member in level if not member.decays]:
            groups.append(group(f"{name} no_decay", undecayed, 0.0, lr=rate))
    return groups


def _levels(members: list[Member], blocks: list[Block]) -> list[list[Member]]:
    """The members below the blocks, in each block, and above them."""
    heights: dict[nn.Parameter, int] = {}
    for height, block in enumerate(blocks, 1):
        for parameter in block:
            heights.setdefault(parameter, height)  # a tied one stays with its lowest block
    last = max(index for index, member in enumerate(members) if member.parameter in heights)
    levels: list[list[Member]] = [[] for _ in range(len(blocks) + 2)]
    height = 0
    for index, member in enumerate(members):
        height = heights.get(member.parameter, height) if index <= last else len(blocks) + 1
        is_input = member.role == "embedding" and member.parameter not in heights
        levels[0 if is_input else height].append(member)
    return levels


def _blocks(layers: Iterable[nn.Module | str] | str, members: list[Member]) -> list[Block]:
    """The parameters of each block. One that has none, such as an activation, is not a level."""
    if not isinstance(layers, Iterable):
        raise ValueError(
            f"layers is a {type(layers).__name__}: must be the blocks in order, as a list or ModuleList"
        )
    inside: dict[str, Block] = {}
    for member in members:
        for name in member.names:
            while name := name.rpartition(".")[0]:
                inside.setdefault(name, []).append(member.parameter)

    def named(name: str) -> Block:
        if name not in inside:
            nearest = difflib.get_close_matches(name, inside, n=1, cutoff=0)
            advice = f"; the nearest is {nearest[0]!r}" if nearest else ""
            raise ValueError(f"layers has {name!r}, but no module of that name holds a parameter{advice}")
        return inside[name]

    if isinstance(layers, str):
        named(layers)
        layers = [name for name in inside if name.rpartition(".")[0] == layers]
    ours = {member.parameter for member in members}
    blocks = []
    for number, layer in enumerate(layers):
        if not isinstance(layer, nn.Module | str):
            raise ValueError(f"layers[{number}] is a {type(layer).__name__}: must be a module or its name")
        block = named(layer) if isinstance(layer, str) else list(layer.parameters())
        if not ours.issuperset(block):
            raise ValueError(f"layers[{number}] is not part of the model: pass the model's own blocks")
        if block:
            blocks.append(block)
    if not blocks:
        raise ValueError("layers has no block with parameters: pass the blocks in order, or their container")
    return blocks
