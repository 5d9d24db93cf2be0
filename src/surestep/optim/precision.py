"""Precisions: the dtype that each parameter is stored in, and the one that autocast computes in."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import NamedTuple, overload

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.optim import Optimizer

from surestep.common.dtypes import HALF
from surestep.common.names import owners, parameter_names
from surestep.common.quantized import quantized
from surestep.common.torch_private import RunningNorm, own_buffers, replications
from surestep.errors import listing
from surestep.optim.adapters import Adapter, adapt_all, adapter_by_parameter
from surestep.optim.base import Changes
from surestep.parallel.ranks import replicators, sharders
from surestep.parallel.shards import is_sharded, set_data

Model = nn.Module | Sequence[nn.Module] | Mapping[str, nn.Module]


class Precision(NamedTuple):
    """Dtypes by role. None leaves the parameters as they are, or autocast off."""

    trainable: torch.dtype | None = None
    frozen: torch.dtype | None = None
    autocast: torch.dtype | None = None

    def dtype_for(self, param: Tensor) -> torch.dtype | None:
        return self.trainable if param.requires_grad else self.frozen

    def uses_fp16(self, params: Sequence[Tensor]) -> bool:
        """Whether anything is computed or stored in fp16, once these parameters are cast."""
        return torch.float16 in {self.autocast, *(self.dtype_for(param) or param.dtype for param in params)}


PRECISIONS = {
    None: Precision(),
    "fp32": Precision(torch.float32, torch.float32),
    "bf16-mixed": Precision(torch.float32, None, torch.bfloat16),
    "fp16-mixed": Precision(torch.float32, None, torch.float16),
    "bf16-weights": Precision(torch.bfloat16, torch.bfloat16, torch.bfloat16),
    "fp16-weights": Precision(torch.float16, torch.float16, torch.float16),
    "bf16-true": Precision(torch.bfloat16, torch.bfloat16),
    "fp16-true": Precision(torch.float16, torch.float16),
}


def precision_named(name: str | None) -> Precision:
    if (name is None or isinstance(name, str)) and name in PRECISIONS:
        return PRECISIONS[name]
    raise ValueError(f"precision={name!r}: unknown; use one of {', '.join(map(repr, PRECISIONS))}")


def as_module(model: Model) -> nn.Module:
    """A module as it is; a list or a dict of modules in torch's container for it."""
    if not isinstance(model, nn.Module):
        members = model.values() if isinstance(model, Mapping) else model
        if not (isinstance(model, Mapping | Sequence) and all(isinstance(m, nn.Module) for m in members)):
            raise ValueError(f"model: got a {type(model).__name__}; give a module, or a list or dict of them")
        model = nn.ModuleDict(model) if isinstance(model, Mapping) else nn.ModuleList(model)
    if lazy := [
        name
        for name, value in (*model.named_parameters(), *model.named_buffers())
        if nn.parameter.is_lazy(value)
    ]:
        raise ValueError(f"{listing(lazy)}: lazy, and not initialised yet; run one forward pass first")
    return model


@overload
def cast(
    model: Model,
    optimizer: Optimizer,
    precision: str | None,
    keep_fp32: Sequence[str] = (),
    *,
    foreign_masters: bool = True,
) -> Optimizer: ...
@overload
def cast(
    model: Model,
    optimizer: Sequence[Optimizer],
    precision: str | None,
    keep_fp32: Sequence[str] = (),
    *,
    foreign_masters: bool = True,
) -> list[Optimizer]: ...


def cast(
    model: Model,
    optimizer: Optimizer | Sequence[Optimizer],
    precision: str | None,
    keep_fp32: Sequence[str] = (),
    *,
    foreign_masters: bool = True,
) -> Optimizer | list[Optimizer]:
    """Cast the model's parameters in place for a precision, and return the optimizer to use from now on.

    Masters start from the values before the cast. A foreign optimizer over half parameters comes back in
    a `MasterWeights`, unless `foreign_masters` is False. `keep_fp32` are globs on the names of parameters
    that must not be narrowed.
    """
    adapters = cast_with(as_module(model), adapt_all(optimizer, foreign_masters), precision, keep_fp32)
    optimizers = [adapter.outer for adapter in adapters]
    return optimizers if isinstance(optimizer, Sequence) else optimizers[0]


def cast_with(
    model: nn.Module, adapters: Sequence[Adapter], precision: str | None, keep_fp32: Sequence[str]
) -> list[Adapter]:
    """`cast`, on adapters. Whatever it refuses, it refuses before a parameter has changed."""
    chosen = precision_named(precision)
    changes = _changes(model, chosen, keep_fp32)
    _refuse_wrapped(model, changes, precision)
    _refuse_overflow(model, changes)
    names = parameter_names(model)
    for adapter in adapters:
        adapter.check_cast(changes, names)
    adapters = [adapter.with_masters(changes) for adapter in adapters]
    keeping = [adapter.with_masters({}) for adapter in adapters]  # also one that is leaving half
    for param in changes:
        param.grad = None
    for adapter in keeping:
        adapter.cast(changes)
    for param, dtype in changes.items():
        if param.dtype != dtype:
            set_data(param, param.detach().to(dtype))
    for adapter in adapters:
        adapter.fit_state(changes)
    _follow(model, changes, everything=chosen.frozen == torch.float32)
    return adapters


def _refuse_wrapped(model: nn.Module, changes: Changes, precision: str | None) -> None:
    wrappers = *replicators(model), *filter(None, (each.wrapper for each in replications(model)))
    if any(param in changes for wrapper in wrappers for param in wrapper.parameters()):
        raise ValueError(
            f"precision={precision!r}: DistributedDataParallel has already fixed the parameters' dtypes; "
            f"call `optimizer = surestep.cast(model, optimizer, {precision!r})` before wrapping the model"
        )
    if any(is_sharded(p) and p in changes for module in sharders(model) for p in module.parameters()):
        raise ValueError(
            f"precision={precision!r}: fully_shard's parameters cannot be cast; shard an fp32 model, and "
            "give fully_shard a MixedPrecisionPolicy(param_dtype=...)"
        )


def _changes(model: nn.Module, precision: Precision, keep_fp32: Sequence[str]) -> dict[Tensor, torch.dtype]:
    """The parameters whose dtype has to change, with the new one."""
    globs = [keep_fp32] if isinstance(keep_fp32, str) else list(keep_fp32)
    entries = list(owners(model))
    names = [name for name, _, _ in entries]
    for glob in globs:
        if not (isinstance(glob, str) and any(fnmatchcase(name, glob) for name in names)):
            near = get_close_matches(str(glob), names, 1, cutoff=0) or ["none"]
            raise ValueError(f"keep_fp32: {glob!r} matches no parameter; the nearest name is {near[0]!r}")
    # Without autocast, an fp32 layer norm on half input is an error on CUDA.
    norms = (RunningNorm, nn.LayerNorm, nn.GroupNorm) if precision.autocast else (RunningNorm,)
    kept = {
        param
        for name, module, param in entries
        if param.ndim == 0 or isinstance(module, norms) or any(fnmatchcase(name, glob) for glob in globs)
    }
    if precision.autocast:
        kept.update(param for _, module, param in entries if _meets_buffers(module, param))
    changes: dict[Tensor, torch.dtype] = {}
    packed = quantized(model)
    for _, _, param in entries:
        dtype = precision.dtype_for(param)
        if dtype is not None and param.dtype in (*HALF, torch.float32, torch.float64) and param not in packed:
            changes[param] = torch.float32 if param in kept else dtype
    return {param: dtype for param, dtype in changes.items() if dtype != param.dtype}


def _refuse_overflow(model: nn.Module, changes: Changes) -> None:
    narrowed = [param for param, dtype in changes.items() if dtype == torch.float16 and not param.is_meta]
    if large := [param for param in narrowed if (param.detach().half().isinf() & param.isfinite()).any()]:
        names = parameter_names(model)
        raise ValueError(
            f"{listing([names[param] for param in large])}: values beyond 65504 would be infinite in fp16; "
            "name them in keep_fp32, or use bf16"
        )


def _meets_buffers(module: nn.Module, param: Tensor) -> bool:
    """Whether it is multiplied with fp32 buffers where autocast does not reach, as by a spectral norm."""
    if isinstance(module, parametrize.ParametrizationList):
        return any(buffer.is_floating_point() for buffer in module.buffers())
    return "weight_u" in own_buffers(module) and param is getattr(module, "weight_orig", None)


def _follow(model: nn.Module, changes: Changes, everything: bool) -> None:
    """Mend what the new dtypes would break. Half buffers are widened if `everything` is fp32 now."""
    packed = quantized(model) if everything else ()
    for module in model.modules():
        changed = any(param in changes for param in module.parameters(recurse=False))
        norm = changed and isinstance(module, RunningNorm)  # its statistics must match its parameters
        for name, buffer in own_buffers(module).items():
            if buffer is not None and (
                (norm and buffer.is_floating_point())
                or (everything and buffer.dtype in HALF and buffer not in packed)
            ):
                setattr(module, name, buffer.float())
        if changed and isinstance(module, nn.RNNBase):
            module.flatten_parameters()


def full_values(adapters: Sequence[Adapter]) -> Callable[[Tensor], Tensor]:
    """A function from any tensor of the model to its value at full precision, as far as this rank has it."""
    owners = adapter_by_parameter(adapters)
    return lambda tensor: owners[tensor].full_value(tensor) if tensor in owners else tensor.detach()
