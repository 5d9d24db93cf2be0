"""Lists a model's parameters, each once, with its names and its role. Every builder starts here."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Literal, get_args

from torch import nn
from torch.nn.utils import parametrize

from surestep.common.names import owners
from surestep.common.torch_private import is_flattened
from surestep.errors import listing, log

Role = Literal["bias", "norm", "embedding", "weight"]
ROLES: tuple[Role, ...] = get_args(Role)

# By name, because most libraries derive their norms from nn.Module (LlamaRMSNorm, T5LayerNorm).
_NORM_CLASS = re.compile(r"(Batch|Instance|Layer|Group|RMS)Norm(\dd)?$")


@dataclass
class Member:
    """A parameter with its names and its role. A tied one has several names."""

    parameter: nn.Parameter
    names: list[str]
    role: Role
    layer: nn.Module  # that holds it under its first name
    attribute: str  # its name in that layer

    @property
    def decays(self) -> bool:
        return self.role in ("weight", "embedding")


def members_of(model: nn.Module) -> list[Member]:
    """Every parameter of `model` once, in the model's order."""
    if not isinstance(model, nn.Module):
        raise ValueError(
            f"model is a {type(model).__name__}: roles are read from the layers, so pass the nn.Module "
            "itself, or an nn.ModuleDict of several"
        )
    # A parametrization moves a layer's parameter into a list of its own, under the name `original`.
    moved = {
        holder: (layer, attribute)
        for layer in model.modules()
        if parametrize.is_parametrized(layer)
        for attribute, holder in layer.get_submodule("parametrizations").named_children()
    }
    members: dict[nn.Parameter, Member] = {}
    lazy: list[str] = []
    for name, module, parameter in owners(model):
        if nn.parameter.is_lazy(parameter):
            lazy.append(name)
            continue
        layer, attribute = moved.get(module, (module, name.rpartition(".")[2]))
        role = _role(layer, attribute, parameter)
        member = members.setdefault(parameter, Member(parameter, [], role, layer, attribute))
        member.names.append(name)
        # An embedding tied to a head is an embedding, whichever of the two was declared first.
        member.role = min(member.role, role, key=ROLES.index)
    if lazy:
        raise ValueError(
            f"{listing(lazy)}: a lazy parameter has no shape yet, and so no role; "
            "run one forward pass before building the groups"
        )
    if not members:
        raise ValueError(f"model is a {type(model).__name__} without parameters: there is nothing to group")
    if {parameter.ndim for parameter in members if is_flattened(parameter)} == {1}:
        log.warning(
            "FullyShardedDataParallel has flattened the parameters, so the role of each but a bias is taken "
            "to be 'norm'; build the groups before wrapping the model, with use_orig_params=True"
        )
    return list(members.values())


def _role(layer: nn.Module, attribute: str, parameter: nn.Parameter) -> Role:
    words = attribute.split("_")
    if "bias" in (words[0], words[-1]):
        return "bias"
    if parameter.ndim <= 1 or any(_NORM_CLASS.search(kind.__name__) for kind in type(layer).__mro__):
        return "norm"
    return "embedding" if isinstance(layer, nn.Embedding | nn.EmbeddingBag) else "weight"
