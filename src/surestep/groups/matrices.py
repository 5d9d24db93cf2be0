"""Groups for `surestep.Muon`: the hidden layers' matrices for Muon, and the rest for AdamW."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from torch import nn

from surestep.common.names import module_names
from surestep.groups.builders import Group, group, not_negative
from surestep.groups.roles import Member, members_of

_DENSE = nn.MultiheadAttention, nn.RNNBase, nn.RNNCellBase
_CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d
_MAGNITUDES = ".weight_g", ".original0"  # of a weight norm, in its two forms


def muon(model: nn.Module, weight_decay: float, *, adamw: Iterable[str] = ()) -> list[Group]:
    """Muon's groups for a whole model, scaled so that AdamW's learning rate and weight decay carry over.

    Muon gets the matrices of linear, attention and recurrent layers, convolution kernels, and the stacks of
    matrices under `experts`. AdamW gets the rest: embeddings, the output head, depthwise kernels, bare
    parameters, whatever matches a glob in `adamw`, and, without decay, norms and biases.
    """
    weight_decay = not_negative("weight_decay", weight_decay)
    members = members_of(model)
    withheld = {param for head in _heads(model) for param in head.parameters()} | _matching(adamw, members)
    parts: dict[str, list[Member]] = {"muon": [], "muon stacked": [], "adamw": [], "adamw no_decay": []}
    for member in members:
        name = "adamw" if member.role == "embedding" or member.parameter in withheld else _group_name(member)
        parts[name if member.decays else "adamw no_decay"].append(member)
    matched = {"use_muon": True, "adjust_lr_fn": "match_rms_adamw"}
    groups = [
        group("muon", parts["muon"], weight_decay, **matched),
        group("muon stacked", parts["muon stacked"], weight_decay, **matched, stacked=True),
        group("adamw", parts["adamw"], weight_decay, use_muon=False),
        group("adamw no_decay", parts["adamw no_decay"], 0.0, use_muon=False),
    ]
    return [each for each in groups if each["params"]]


def _group_name(member: Member) -> str:
    layer, name = member.layer, f".{member.names[0]}"
    is_weight = "weight" in member.attribute.split("_")
    if member.parameter.is_complex() or name.endswith(_MAGNITUDES):
        return "adamw"
    if is_weight and isinstance(layer, _CONVOLUTIONS):
        return "adamw" if 1 < layer.groups == layer.in_channels else "muon"
    if member.parameter.ndim == 3 and "experts" in name.split("."):
        return "muon stacked"
    dense = _is_linear(layer) or isinstance(layer, _DENSE)
    return "muon" if is_weight and dense and member.parameter.ndim == 2 else "adamw"


def _is_linear(layer: nn.Module) -> bool:
    """By name, because libraries derive theirs from nn.Module (ColumnParallelLinear, GPT-2's Conv1D)."""
    return any(kind.__name__.endswith("Linear") or kind.__name__ == "Conv1D" for kind in type(layer).__mro__)


def _heads(model: nn.Module) -> Sequence[nn.Module]:
    """The layers that the model names as its output, or else the last linear one outside any ModuleList."""
    for root in (module for module, name in module_names(model).items() if not name):  # inside wrappers too
        for method in "get_output_embeddings", "get_classifier":
            found = getattr(root, method, lambda: None)()
            several = found if isinstance(found, tuple | list) else [found]
            if heads := [head for head in several if isinstance(head, nn.Module)]:
                return heads
    listed = {
        layer for each in model.modules() if isinstance(each, nn.ModuleList) for layer in each.modules()
    }
    return [layer for layer in model.modules() if isinstance(layer, nn.Linear) and layer not in listed][-1:]


def _matching(globs: Iterable[str], members: list[Member]) -> set[nn.Parameter]:
    named = {name: member.parameter for member in members for name in member.names}
    matched: set[nn.Parameter] = set()
    for glob in globs if isinstance(globs, Iterable) and not isinstance(globs, str) else [globs]:
        if not isinstance(glob, str):
            raise ValueError(
                f"adamw has a {type(glob).__name__}: it takes globs on names, such as ['*.gate.*']"
            )
        if not (found := {param for name, param in named.items() if fnmatchcase(name, glob)}):
            nearest = difflib.get_close_matches(glob, named, n=1, cutoff=0)[0]
            raise ValueError(
                f"adamw has {glob!r}, which matches nothing: a glob must cover a whole name, and the nearest "
                f"name is {nearest!r}"
            )
        matched |= found
    return matched
