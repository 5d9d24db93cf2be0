"""mmengine's `EMAHook` over half weights. Its average is kept in fp32, and follows the masters."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

from torch import Tensor, nn

from surestep.host_api import HALF, Adapter, adapter_for
from surestep.integrations.mmengine.wrapper import SurestepOptimWrapper


def follow_masters(hook: Any, wrappers: Sequence[SurestepOptimWrapper]) -> None:
    """Adjust an `EMAHook`, of any subclass, once its `before_run` has copied the model."""
    averaged = hook.ema_model
    if not wrappers or isinstance(vars(averaged).get("update_parameters"), _Update):
        return
    for tensor in _tensors(averaged.module):  # half if the model came so; a half average would not move
        tensor.data = _wide(tensor.data)
    if averaged.update_buffers:
        averaged.avg_parameters = averaged.module.state_dict()
    averaged.update_parameters = _Update(averaged, wrappers)
    hook._swap_ema_parameters = _Swap(hook)


class _Update:
    """The averaged model's own `update_parameters`, which is shown the masters."""

    def __init__(self, averaged: Any, wrappers: Sequence[SurestepOptimWrapper]) -> None:
        self._averaged, self._wrappers = averaged, wrappers

    def __call__(self, model: nn.Module) -> None:
        averaged = self._averaged
        if not any(param.dtype in HALF for param in model.parameters()):
            type(averaged).update_parameters(averaged, model)
            return
        adapters = [adapter_for(each.stepper.optimizers[0]) for each in self._wrappers if each._embedded]
        source = _FullPrecision(model, adapters)
        # mmyolo's ignores its argument, and reads the tensors that the model had before the cast.
        cached = getattr(averaged, "src_parameters", None)
        if cached is not None:
            averaged.src_parameters = (
                source.state_dict() if averaged.update_buffers else dict(source.named_parameters())
            )
        try:
            type(averaged).update_parameters(averaged, source)
        finally:
            if cached is not None:
                averaged.src_parameters = model.state_dict(keep_vars=True)  # which holds on to no copy


class _FullPrecision:
    """A model as an averaged model reads it, with fp32 values in place of its half tensors."""

    def __init__(self, model: nn.Module, adapters: Sequence[Adapter]) -> None:
        self._model = model
        self._adapters = {id(param): adapter for adapter in adapters for param in adapter.parameters()}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def _value(self, tensor: Any) -> Any:
        if not isinstance(tensor, Tensor):  # a module's extra state
            return tensor
        adapter = self._adapters.get(id(tensor))
        return _wide(tensor.detach() if adapter is None else adapter.full_value(tensor))

    def state_dict(self) -> dict[str, Any]:
        return {name: self._value(each) for name, each in self._model.state_dict(keep_vars=True).items()}

    def named_parameters(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, self._value(param)) for name, param in self._model.named_parameters())

    def parameters(self) -> Iterator[Tensor]:
        return map(self._value, self._model.parameters())


class _Swap:
    """The hook's own exchange of average and weights, after which the average is not left rounded."""

    def __init__(self, hook: Any) -> None:
        self._hook = hook
        self._exact: list[tuple[Tensor, Tensor]] | None = None  # while the model has the average

    def __call__(self) -> None:
        hook, exact = self._hook, self._exact
        if exact is None:
            pairs = zip(_tensors(hook.ema_model.module), _tensors(hook.src_model), strict=False)
            self._exact = [(mean, mean.detach().clone()) for mean, own in pairs if own.dtype in HALF]
        type(hook)._swap_ema_parameters(hook)
        if exact is not None:
            for mean, value in exact:
                mean.data.copy_(value)
            self._exact = None


def _tensors(module: nn.Module) -> Iterator[Tensor]:
    return chain(module.parameters(), module.buffers())


def _wide(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in HALF else tensor
