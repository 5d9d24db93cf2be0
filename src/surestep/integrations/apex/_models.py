"""What `amp.initialize` does to a model: its dtypes, its forward and its state dict."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from copy import copy, deepcopy
from itertools import chain
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from surestep.host_api import HALF, REPLICATE, RunningNorm, leaves, log_once, map_leaves, quantized
from surestep.integrations.apex._casts import floats_to, is_float, switch, widened
from surestep.integrations.apex._ddp import notice_forward
from surestep.integrations.apex._hooked_outputs import accept_hooked_outputs
from surestep.integrations.apex._options import Options


class Forward:
    """Stands in for a model's `forward`, since trainers also call that directly, past any hook.

    It is no closure, so a copy or a pickle of the model calls its own layers.
    """

    __name__ = "forward"

    def __init__(self, model: nn.Module, options: Options, outputs: torch.dtype | None) -> None:
        inner = model.forward
        self.__wrapped__: Callable[..., Any] = inner.__wrapped__ if isinstance(inner, Forward) else inner
        self.model, self.outputs = model, outputs
        self.inputs, self.autocast = options.cast_model_type, options.patch_torch_functions

    @property
    def __signature__(self) -> inspect.Signature:
        """Trainers read it to choose how to pass a batch."""
        return inspect.signature(self.__wrapped__)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            notice_forward()
        if self.autocast:
            accept_hooked_outputs(self.model)
        if self._casts_inputs():
            args, kwargs = map_leaves((args, kwargs), self._input)
        with self._region(args, kwargs):
            result = self.__wrapped__(*args, **kwargs)
        return map_leaves(result, widened) if self.outputs is None else floats_to(result, self.outputs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Forward:
        if self.inputs in HALF and self._casts_inputs():
            log_once(
                "a copy of a model that amp has cast has half weights, and writing to its state_dict() does "
                "not reach them; for an average of weights (EMA), call .float() on the copy"
            )
        memo[id(self)] = twin = copy(self)
        vars(twin).update(deepcopy(vars(self), memo))
        return twin

    def attach(self) -> None:
        vars(self.model).update({"forward": self, REPLICATE: self.replicate})

    def replicate(self) -> nn.Module:
        """`DataParallel`'s copy of the model, whose forward must not lead back to the first device."""
        if self.autocast:  # on the original, whose tables of hooks the copies share
            accept_hooked_outputs(self.model)
        twin, inner = copy(self), self.__wrapped__
        replica: nn.Module = getattr(type(self.model), REPLICATE)(self.model)
        twin.model = replica
        if isinstance(inner, MethodType) and inner.__self__ is self.model:
            twin.__wrapped__ = MethodType(inner.__func__, replica)
        twin.attach()
        return replica

    def _casts_inputs(self) -> bool:
        """Not once the user has cast the model to something else, as with `.float()`."""
        if self.inputs is None:
            return False
        found = True  # a replica lists no parameters
        for tensor in chain(self.model.parameters(), self.model.buffers()):
            if tensor.dtype == self.inputs:
                return True
            found = found and not isinstance(tensor, nn.Parameter)
        return found

    def _region(self, *arguments: Any) -> AbstractContextManager[Any]:
        if not self.autocast or switch.off:
            return nullcontext()
        first = next(self.model.parameters(), None)  # a replica lists none
        found = leaves(arguments) if first is None else [first]
        kind = next((each.device.type for each in found if isinstance(each, Tensor)), "cpu")
        return torch.autocast(kind, torch.float16)

    def _input(self, leaf: Any) -> Any:
        """As in Apex, a batch class of the user's is cast by its own `to`."""
        batch = hasattr(leaf, "to") and not isinstance(leaf, Tensor | nn.Module | type)
        return leaf.to(self.inputs) if batch or is_float(leaf) else leaf


def _buffers(module: nn.Module) -> list[tuple[str, Tensor]]:
    return list(module.named_buffers(recurse=False, remove_duplicate=False))


def _save_in_fp32(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    """`keep_vars=True` asks for the parameters themselves, and gets them."""
    packed = quantized(module)
    for name, own in chain(module.named_parameters(recurse=False, remove_duplicate=False), _buffers(module)):
        if (
            prefix + name in state
            and own not in packed
            and not isinstance(state[prefix + name], nn.Parameter)
        ):
            state[prefix + name] = widened(state[prefix + name])


def _dtype_in(module: nn.Module, dtype: torch.dtype, keep_norms: bool) -> torch.dtype:
    return torch.float32 if keep_norms and isinstance(module, RunningNorm) else dtype


def changes(model: nn.Module, dtype: torch.dtype | None, keep_norms: bool) -> dict[Tensor, torch.dtype]:
    """The parameters that a cast would change, with their new dtypes."""
    if dtype is None:
        return {}
    found: dict[Tensor, torch.dtype] = {}
    packed = quantized(model)
    for module in model.modules():
        wanted = _dtype_in(module, dtype, keep_norms)
        floats = (p for p in module.parameters(recurse=False) if is_float(p) and p not in packed)
        found |= {p: wanted for p in floats if p.dtype != wanted}
    wrappers = [each for each in model.modules() if isinstance(each, nn.parallel.DistributedDataParallel)]
    if any(param in found for wrapper in wrappers for param in wrapper.parameters()):
        raise ValueError(
            "models: DistributedDataParallel has already fixed the parameters' dtypes; "
            "call amp.initialize before wrapping the model"
        )
    return found


def convert(model: nn.Module, dtype: torch.dtype, keep_norms: bool) -> None:
    """Cast in place. Unlike `surestep.cast` this narrows buffers, which models written for Apex count on."""
    for param, wanted in changes(model, dtype, keep_norms).items():
        param.grad, param.data = None, param.data.to(wanted)
    packed = quantized(model)
    for module in model.modules():
        for name, buffer in _buffers(module):
            if buffer.is_floating_point() and buffer not in packed:
                setattr(module, name, buffer.to(_dtype_in(module, dtype, keep_norms)))
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters()


def prepare(model: nn.Module, options: Options, outputs: torch.dtype | None) -> None:
    while isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        model = model.module
    if options.cast_model_type is not None:
        convert(model, options.cast_model_type, options.keep_batchnorm_fp32)
    if options.cast_model_type in HALF:
        for module in model.modules():
            if not isinstance(module, torch.jit.ScriptModule):  # it takes no hook, and is saved as it is
                module.register_state_dict_post_hook(_save_in_fp32)
    Forward(model, options, outputs).attach()
