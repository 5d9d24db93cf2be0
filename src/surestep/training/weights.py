"""The weights at full precision, or their average: reading them, and lending the average to the model."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from surestep.common.dtypes import HALF, wide
from surestep.common.names import parameter_names, state_names
from surestep.common.quantized import quantized
from surestep.common.torch_private import own_buffers, set_version, version
from surestep.errors import listing
from surestep.optim.adapters import Adapter
from surestep.optim.precision import full_values
from surestep.parallel.ranks import Ranks
from surestep.parallel.shards import local
from surestep.training.average import Place, is_writable, saved_buffers


def on_any_rank(
    adapters: Sequence[Adapter], ranks: Ranks, chosen: Callable[[Tensor], bool]
) -> dict[Tensor, int]:
    """Under ZeRO, the parameters that their owners have chosen, each with its owner. It is a collective."""
    found: dict[Tensor, int] = {}
    for adapter in adapters:
        if adapter.partitions is not None:
            params, owned = adapter.parameters(), set(adapter.owned())
            own = [at for at, param in enumerate(params) if param in owned and chosen(param)]
            found |= {params[at]: rank for rank, places in enumerate(ranks.values(own)) for at in places}
    return found


def _refuse_rewritten(model: nn.Module, state: Iterable[Any]) -> None:
    """If a state dict has copies in the place of parameters, their averages cannot be put into it."""
    listed = {each for each in state if isinstance(each, Tensor)}
    absent = [
        name for param, name in parameter_names(model).items() if param.requires_grad and param not in listed
    ]
    if absent and any(each.is_floating_point() for each in listed - {*model.parameters(), *model.buffers()}):
        raise ValueError(
            f"ema=True: the model's state_dict() gives other tensors in the place of {listing(absent)}, so "
            "the average cannot be put in; call model.state_dict() inside stepper.use_ema(), and copy that"
        )


class Weights:
    """A model's state dict, whose tensors are read one at a time. Under ZeRO all ranks read together.

    Args:
        averages: What stands in for some of the tensors.
        left_out: Parameters that `state` does not list.
    """

    def __init__(
        self,
        model: nn.Module,
        adapters: Sequence[Adapter],
        ranks: Ranks,
        averages: Mapping[Tensor, Tensor],
        left_out: Collection[Tensor],
    ) -> None:
        state = model.state_dict(keep_vars=True)
        named = zip(state_names(model, list(state)), state.values(), strict=True)
        self.state = {
            name: each for name, each in named if not (isinstance(each, Tensor) and each in left_out)
        }
        self.quantized = quantized(model)
        self._ranks, self._averages, self._full_value = ranks, averages, full_values(adapters)
        self._owners = on_any_rank(adapters, ranks, lambda param: param.dtype in HALF or param in averages)
        if averages:
            _refuse_rewritten(model, state.values())

    def read(self, tensor: Tensor, copy: bool = False) -> Tensor:
        """The value of a tensor of `state`. What is half is widened, unless it is quantized."""
        value = self._averages[tensor] if tensor in self._averages else self._full_value(tensor)
        if value.dtype in HALF and tensor not in self.quantized:
            value = value.to(wide(value.dtype))
        elif copy or tensor in self._owners:
            value = value.clone()
        if tensor in self._owners:
            self._ranks.copy_from(self._owners[tensor], value)
        return value

    def copies(self) -> dict[str, Any]:
        """The whole state dict. Ties stay."""
        tensors = dict.fromkeys(each for each in self.state.values() if isinstance(each, Tensor))
        copies = {tensor: self.read(tensor, copy=True) for tensor in tensors}
        return {name: copies[each] if isinstance(each, Tensor) else each for name, each in self.state.items()}


@torch.inference_mode()  # in which any tensor may be written
def lend(
    model: nn.Module,
    adapters: Sequence[Adapter],
    ranks: Ranks,
    averages: Mapping[Tensor, Tensor],
    undo: ExitStack,
) -> None:
    """Write the averages into the model, in place. `undo` takes that back, and what is written to buffers."""
    owners, packed = on_any_rank(adapters, ranks, averages.__contains__), quantized(model)
    buffers = {
        place: buffer
        for place, buffer in saved_buffers(list(model.modules()))
        if is_writable(buffer) and buffer not in packed
    }
    tensors = list(dict.fromkeys([*averages, *owners, *buffers.values()]))
    versions = {tensor: version(tensor) for tensor in tensors if not tensor.is_inference()}
    undo.callback(
        _put_back, {tensor: local(tensor).detach().clone() for tensor in tensors}, versions, buffers
    )
    torch.clear_autocast_cache()
    for tensor, average in averages.items():
        local(tensor).data.copy_(local(average))
    for param, owner in owners.items():
        ranks.copy_from(owner, param.data)
    for tensor, number in versions.items():  # so that autograd refuses a graph that crosses the block's edge
        set_version(tensor, number + 1)


@torch.inference_mode()
def _put_back(
    copies: Mapping[Tensor, Tensor], versions: Mapping[Tensor, int], buffers: Mapping[Place, Tensor]
) -> None:
    """A buffer that has changed its shape is a cache, and is left as it is."""
    for tensor, copy in copies.items():
        if local(tensor).shape == copy.shape:
            local(tensor).data.copy_(copy)
    for tensor, number in versions.items():
        set_version(tensor, number)
    for (module, name), buffer in buffers.items():
        now = own_buffers(module).get(name)
        if now is not None and now is not buffer and (now.shape, now.device) == (buffer.shape, buffer.device):
            setattr(module, name, buffer)
    torch.clear_autocast_cache()
