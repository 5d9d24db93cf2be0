"""Names of modules and parameters, the same with and without DDP, Fabric or `torch.compile` around them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from surestep.common.fabric import FORWARD_CHILD, ORIGINAL_CHILD, is_fabric_module
from surestep.common.torch_private import COMPILED_CHILD

_REPLICATORS = (nn.parallel.DistributedDataParallel, nn.DataParallel)


def _walk(model: nn.Module) -> Iterator[tuple[tuple[str, str], str, nn.Module]]:
    """Every path to every module: torch's prefix and the state dict's, our prefix, and the module."""
    seen: dict[str, tuple[str, str, nn.Module, nn.Module | None]] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        key, prefix, awaited = "", "", None  # `awaited` is the user's model, inside Fabric's wrapper
        if path:
            parent_path, _, child = path.rpartition(".")
            key, prefix, parent, awaited = seen[parent_path]
            if awaited is None:
                wrapped = child == COMPILED_CHILD or (child == "module" and isinstance(parent, _REPLICATORS))
                key, prefix = f"{key}{child}.", prefix if wrapped else f"{prefix}{child}."
        awaited = getattr(module, ORIGINAL_CHILD) if is_fabric_module(module) else awaited
        seen[path] = key, prefix, module, None if module is awaited else awaited
        yield (f"{path}." if path else "", key), prefix, module


def owners(model: nn.Module) -> Iterator[tuple[str, nn.Module, nn.Parameter]]:
    """Every name of every parameter, with the module that holds it. A tied one comes once per name."""
    for prefix, module in dict.fromkeys((prefix, module) for _, prefix, module in _walk(model)):
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            yield prefix + name, module, parameter


def module_names(model: nn.Module) -> dict[nn.Module, str]:
    """Each module once, with its first name. That of the model itself is empty."""
    names: dict[nn.Module, str] = {}
    for _, prefix, module in _walk(model):
        names.setdefault(module, prefix[:-1])
    return names


def parameter_names(model: nn.Module) -> dict[Tensor, str]:
    """Each parameter once, in the model's order, with its first name."""
    names: dict[Tensor, str] = {}
    for name, _, parameter in owners(model):
        names.setdefault(parameter, name)
    return names


def state_names(model: nn.Module, keys: Sequence[str]) -> list[str]:
    """Our name for each of the keys of `model.state_dict()`, or for torch's names of its tensors."""
    ours = {each: prefix for theirs, prefix, _ in _walk(model) for each in theirs}

    def rename(key: str) -> str:
        cut = key.rfind(".") + 1
        while key[:cut] not in ours:  # a state-dict hook may invent deeper keys
            cut = key.rfind(".", 0, cut - 1) + 1
        return ours[key[:cut]] + key[cut:]

    return [rename(key) for key in keys]


def group_names(groups: Sequence[dict[str, Any]]) -> list[str]:
    """A name for each parameter of some groups: from `param_names`, or else by position."""
    names = [
        group["param_names"][index] if "param_names" in group else f"group {number}, parameter {index}"
        for number, group in enumerate(groups)
        for index in range(len(group["params"]))
    ]
    names = [name.replace(f"{COMPILED_CHILD}.", "").replace(f"{FORWARD_CHILD}.", "") for name in names]
    if all(name.startswith("module.") for name in names):  # with no model at hand, that is DDP's mark
        names = [name.removeprefix("module.") for name in names]
    return names


def optimizer_names(optimizers: Sequence[Sequence[dict[str, Any]]]) -> list[str]:
    """`group_names` over the groups of several optimizers. A position then says which one is meant."""
    several = len(optimizers) > 1
    return [
        f"optimizer {number}, {name}" if several and "param_names" not in groups[0] else name
        for number, groups in enumerate(optimizers)
        for name in group_names(groups)
    ]
