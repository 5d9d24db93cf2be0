"""Ascend's combined tensors. Our kernels need none, so tensors are moved only when a script asks for one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NoReturn

import torch
from torch import Tensor

from surestep.host_api import HALF, Adapter, laid_out_like, move_storage


def get_aligned_storage_size(tensor: Tensor, align: int = 16, pad: int = 32) -> int:
    """How many elements a tensor takes in a combined one. Those beyond its own are zero."""
    return -(-tensor.numel() // align) * align + pad


class _Vector:
    """Zeros, with a slot for each tensor that has its shape and its order in memory."""

    def __init__(self, tensors: Sequence[Tensor], dtype: torch.dtype) -> None:
        *starts, size = accumulate(map(get_aligned_storage_size, tensors), initial=0)
        memory = torch.zeros(size, dtype=dtype, device=tensors[0].device).untyped_storage()
        # A slice, so that nothing the script does to it can free the memory under the slots.
        self.whole = tensors[0].new_empty(0, dtype=dtype).set_(memory[:])
        self.memory, strides = memory, (torch.empty_like(each, device="meta").stride() for each in tensors)
        self.slots = list(map(self.whole.as_strided, (each.shape for each in tensors), strides, starts))

    @torch.no_grad()
    def take(self, tensors: Sequence[Tensor], copy: bool = True) -> None:
        """Move each tensor into its slot, with its aliases, such as the parameter of a state dict's entry."""
        for tensor, slot in zip(tensors, self.slots, strict=True):
            if copy:
                slot.copy_(tensor)
            if tensor.untyped_storage().nbytes() == tensor.nbytes and tensor.stride() == slot.stride():
                start = slot.storage_offset() * slot.itemsize
                move_storage(tensor, self.memory[start : start + slot.nbytes])
            else:  # a view, which leaves the rest of its base where it is
                tensor.data = slot


def _check_alike(tensors: Sequence[Tensor]) -> None:
    if len(kinds := {f"{each.dtype} on {each.device}" for each in tensors}) > 1:
        raise ValueError(f"one vector cannot hold {' and '.join(sorted(kinds))}; combine each kind apart")


def combine_npu(list_of_tensor: Sequence[Tensor], require_copy_value: bool = True) -> Tensor | None:
    """Move tensors of one dtype and device into one vector, and return it. None if there are none."""
    if not (tensors := list(list_of_tensor)):
        return None
    _check_alike(tensors)
    vector = _Vector(tensors, tensors[0].dtype)
    vector.take(tensors, require_copy_value)
    return vector.whole


def get_part_combined_tensor(combined_tensor: Tensor | None, index: int, size: int) -> Tensor | None:
    """A view of `size` elements from `index` on."""
    return None if combined_tensor is None or not size else combined_tensor.narrow(0, index, size)


def is_combined_tensor_valid(combined_tensor: Tensor | None, list_of_tensor: Sequence[Tensor | None]) -> bool:
    """Whether all these tensors still lie in it."""
    if combined_tensor is None:
        return not list_of_tensor
    inside = range(start := combined_tensor.data_ptr(), start + combined_tensor.nbytes)
    return all(each is not None and each.data_ptr() in inside for each in list_of_tensor)


def _places(tensors: Sequence[Tensor]) -> list[Any]:
    return [(each.data_ptr(), each.shape) for each in tensors if each.numel()]


class Combined:
    """The methods that Ascend's `amp.initialize` gives every optimizer.

    A list has one vector, or under O2 two: for the half parameters, and for the others. One that would be
    empty is None. A parameter is in it once it has had a gradient.
    """

    def __init__(self, adapter: Callable[[], Adapter], settle: Callable[[], None]) -> None:
        self._adapter, self._settle = adapter, settle
        self._used: set[Tensor] = set()
        self._weights: dict[tuple[int, bool], _Vector] = {}
        self._gradients: dict[int, tuple[list[Any], _Vector]] = {}

    def methods(self) -> dict[str, Callable[..., Any]]:
        return {
            "get_model_combined_params": self.weights,
            "get_optimizer_combined_params": self.masters,
            "get_model_combined_grads": self.gradients,
            "get_optimizer_combined_grads": self.gradients,
            "get_model_combined_grad_masks": self.masks,
            "get_optimizer_combined_grad_masks": self.masks,
            "clip_model_grad_norm_fused": self.clip,
            "clip_optimizer_grad_norm_fused": self.clip,
            "_check_already_combined_params_and_grads": self.refuse,
            "_combine_params_and_grads_by_group": self.refuse,
        }

    def _parameters(self) -> list[list[Tensor]]:
        adapter = self._adapter()
        params = [param for param in adapter.parameters() if param.requires_grad]
        self._used.update(p for p in params if p.grad is not None or adapter.has_updated(p))
        params = [param for param in params if param in self._used] or params
        halves, others = ([p for p in params if (p.dtype in HALF) == half] for half in (True, False))
        return [halves, others] if halves else [others]

    def _holding(self, key: tuple[int, bool], tensors: list[Tensor]) -> Tensor | None:
        if not tensors:
            return None
        if key not in self._weights or _places(self._weights[key].slots) != _places(tensors):
            _check_alike(tensors)
            self._weights[key] = _Vector(tensors, tensors[0].dtype)
            self._weights[key].take(tensors)
        return self._weights[key].whole

    def weights(self) -> list[Tensor | None]:
        return [self._holding((at, False), params) for at, params in enumerate(self._parameters())]

    def masters(self) -> list[Tensor | None]:
        adapter, (*halves, others) = self._adapter(), self._parameters()
        found = [self._holding((0, True), [_master(adapter, p) for p in params]) for params in halves]
        return [*found, self._holding((len(halves), False), others)]

    def gradients(self) -> list[Tensor | None]:
        self._settle()
        return self._gather()

    def after_backward(self) -> None:
        """A script may keep the vectors that it has asked for, and then expects each new gradient there."""
        if self._gradients:
            self._gather()

    @torch.no_grad()
    def _gather(self) -> list[Tensor | None]:
        found: list[Tensor | None] = []
        for at, params in enumerate(self._parameters()):
            if not params:
                found.append(None)
                continue
            layout = [(id(p), p.shape, p.stride(), p.device) for p in params]
            if at not in self._gradients or self._gradients[at][0] != layout:
                self._gradients[at] = (
                    layout,
                    _Vector(params, torch.promote_types(params[0].dtype, torch.float)),
                )
            vector = self._gradients[at][1]
            for param, slot in zip(params, vector.slots, strict=True):
                if param.grad is None:
                    slot.zero_()
                elif param.grad.is_sparse:
                    raise RuntimeError("a sparse gradient cannot be combined; read each parameter's .grad")
                elif param.grad.data_ptr() != slot.data_ptr():
                    param.grad.data = slot.copy_(param.grad)
            found.append(vector.whole)
        return found

    def masks(self) -> list[Tensor | None]:
        """Ones where `gradients` has an element of a gradient, and zeros in the gaps."""
        vectors = [_Vector(params, torch.float32) if params else None for params in self._parameters()]
        for slot in (slot for vector in vectors if vector for slot in vector.slots):
            slot.fill_(1)
        return [vector.whole if vector else None for vector in vectors]

    def clip(self, max_norm: float, norm_type: float = 2) -> Tensor:
        self._settle()
        return torch.nn.utils.clip_grad_norm_(self._adapter().parameters(), max_norm, norm_type)

    def refuse(self) -> NoReturn:
        raise RuntimeError(
            "this optimizer steps the combined tensors inside Ascend's amp, which surestep does not have; "
            "use its namesake in apex.optimizers or torch.optim, or write it as a surestep.CustomOptimizer"
        )


def _master(adapter: Adapter, param: Tensor) -> Tensor:
    """The tensor that the optimizer updates, made if need be, and with any edit of the weight in it."""
    value = adapter.full_value(param)
    if (master := adapter.master(param)) is None:
        adapter.set_master(param, laid_out_like(param, value, copy=True))
        master = adapter.master(param)
    if master is None or master is not adapter.master(param):
        raise RuntimeError("the optimizer keeps no fp32 masters to combine; use get_model_combined_params()")
    return master.detach().copy_(value)
