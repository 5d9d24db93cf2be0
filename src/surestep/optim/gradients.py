"""Finding and editing gradients, which are in `.grad` or in fp32 tensors that stand in for it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from operator import attrgetter

import torch
from torch import Tensor

from surestep.kernels.batched import scale_
from surestep.optim.overlap import overlapping
from surestep.parallel.shards import local, set_data

# Tensors that stand in for `.grad`, by the `id` of their parameter: hashing a tensor is a Python call.
Held = Mapping[int, Tensor]

grad_of = attrgetter("grad")


def gradients_of(params: Sequence[Tensor], held: Held) -> list[Tensor | None]:
    """Each parameter's gradient: its entry in `held`, or else its `.grad`."""
    gradients = map(grad_of, params)
    return list(map(held.get, map(id, params), gradients) if held else gradients)


def unalias_gradients(params: Iterable[Tensor]) -> None:
    """Give each `.grad` its own memory. Autograd gives both terms of `a.view(n) + b.view(n)` the same."""
    params = [param for param in params if param.grad is not None]
    gradients = list(map(grad_of, params))
    for row in overlapping(gradients):
        params[row].grad = gradients[row].clone()


@torch.no_grad()
def multiply_gradients(params: Sequence[Tensor], held: Held, factor: float, limit: float = math.inf) -> None:
    """Clamp each gradient to `limit`, and multiply it by `factor`, in place and once."""
    in_grad = [param for param in params if id(param) not in held]
    for param in in_grad:
        if param.grad is not None and param.grad.is_sparse:
            param.grad = param.grad.coalesce()
    unalias_gradients(in_grad)
    scale_([local(each) for each in gradients_of(params, held) if each is not None], factor, limit)


@contextmanager
def nan_as_zero(params: Iterable[Tensor]) -> Iterator[None]:
    """A block whose backward passes add 0 to these parameters' gradients where they would add NaN."""

    def clean(gradient: Tensor | None) -> Tensor | None:
        if gradient is None:
            return None
        return (gradient.coalesce() if gradient.is_sparse else gradient).nan_to_num(0, math.inf, -math.inf)

    with ExitStack() as hooks:
        for param in params:
            if param.requires_grad:
                hooks.enter_context(param.register_hook(clean))  # type: ignore[no-untyped-call]
        yield


def set_gradient(param: Tensor, saved: Tensor) -> None:
    """Make `.grad` a copy of a saved gradient, in the parameter's dtype, device and memory format."""
    param.grad = saved.to(param, copy=True) if saved.is_sparse else torch.empty_like(param).copy_(saved)


def _grad_dtype(param: Tensor) -> torch.dtype:
    return param.grad_dtype or param.dtype  # type: ignore[attr-defined]


def show_as_grad(param: Tensor, gradient: Tensor) -> None:
    """Make `gradient` the parameter's `.grad`, whatever its dtype. An assignment would be refused."""
    dtype = _grad_dtype(param)
    param.grad = gradient.to(dtype, copy=True) if gradient.is_sparse else torch.empty_like(param, dtype=dtype)
    set_data(param.grad, gradient)


@contextmanager
def shown_as_grad(params: Sequence[Tensor], held: Held) -> Iterator[None]:
    """Show the held gradients in `.grad` for a while. Afterwards it has its usual dtype again."""
    shown = [param for param in params if held.get(id(param), param.grad) is not param.grad]
    for param in shown:
        show_as_grad(param, held[id(param)])
    try:
        yield
    finally:
        for param in shown:
            if param.grad is not None:
                param.grad = param.grad.to(_grad_dtype(param))


@contextmanager
def edited_as_grad(params: Sequence[Tensor], held: dict[int, Tensor]) -> Iterator[None]:
    """Show the held gradients in `.grad`, and keep what is done to them there. Afterwards it is None."""
    shown = [param for param in params if id(param) in held]
    for param in shown:
        show_as_grad(param, held[id(param)])
    yield
    for param in shown:
        if param.grad is None:
            del held[id(param)]
        else:
            held[id(param)].copy_(param.grad)  # nothing is copied if it is still the same memory
        param.grad = None
