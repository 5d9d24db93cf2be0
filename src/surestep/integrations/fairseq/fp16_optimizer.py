"""fairseq's `FP16Optimizer`: its calls, translated into those of a `GradientSum`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.optim import Optimizer

from surestep import CheckpointError, DivergenceError
from surestep.host_api import Group, Judgement, cause, check_range, eager, log, positive
from surestep.integrations.fairseq import flat, rules
from surestep.integrations.fairseq.gradients import Gradients
from surestep.integrations.fairseq.options import (
    Base,
    given,
    is_modern,
    is_nested,
    option,
    refuse_unsupported,
)
from surestep.integrations.fairseq.scaler import scaler_for

_FORMAT = 1
_Aggregate = Callable[[Tensor], Tensor]


class _assignable:
    """A property that an instance may override, since a subclass may keep an attribute of that name."""

    def __init__(self, read: Callable[[Any], Any]) -> None:
        self._read, self.__doc__ = read, read.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else self._read(instance)


class FP16Optimizer(Base):  # type: ignore[misc]
    """Trains half parameters through fp32 masters, under a dynamic loss scale. See `build_optimizer`.

    Args:
        args: fairseq's options: a `Namespace`, or the nested config of the releases after 0.10.
        params: The model's parameters.
        fp32_optimizer: A fairseq or torch optimizer of `[fp32_params]`. From here on it is one of `params`.
        fp32_params: The values of `params` as one flat fp32 parameter, which updates keep current.
    """

    def __init__(self, args: Any, params: Iterable[Tensor], fp32_optimizer: Any, fp32_params: Tensor) -> None:
        self.args, self._params = args, _tensors(params)
        self.fp32_optimizer, self.fp32_params = fp32_optimizer, fp32_params
        refuse_unsupported(args, self._params)
        if not isinstance(fp32_params, Tensor):
            kind = type(fp32_params).__name__
            raise ValueError(f"fp32_params: got a {kind}; give one flat parameter, or use build_optimizer")
        self.scaler = scaler_for(args)
        check_range("min_loss_scale", option(args, "min_loss_scale"))
        if isinstance(fp32_optimizer, Optimizer):
            fp32_optimizer = rules.Configured(fp32_optimizer, {**fp32_optimizer.defaults})
        if not isinstance(getattr(fp32_optimizer, "optimizer", None), Optimizer):
            kind = type(fp32_optimizer).__name__
            raise ValueError(f"fp32_optimizer: got a {kind}; give a fairseq or torch optimizer")
        self._configured = fp32_optimizer
        self._masters = flat.Masters(self.optimizer, fp32_params, self._params)
        self._gradients = Gradients(self._masters.optimizer, given(args, "distributed_world_size"))
        if not isinstance(fp32_optimizer, rules.Configured):
            fp32_optimizer.step = _refuse_step

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__  # fairseq's base class would pickle the torch optimizer alone

    @classmethod
    def build_optimizer(cls, args: Any, params: Iterable[Tensor]) -> FP16Optimizer:
        """The optimizer that `args.optimizer` names. `adam`, `sgd` and `nag` are fused."""
        params = _tensors(params)
        refuse_unsupported(args, params)  # before fairseq fails on them in its own way
        fp32_params = flat.flattened(params)
        return cls(args, params, rules.build(args, [fp32_params]), fp32_params)

    @property
    def params(self) -> list[Tensor]:
        return list(self._params)

    @_assignable
    def fp16_params(self) -> list[Tensor]:
        return list(self._params)

    @_assignable
    def param_groups(self) -> list[Group]:
        return self.optimizer.param_groups

    @_assignable
    def cfg(self) -> Any:
        """The optimizer's section of a nested config, or else all of `args`."""
        return self.args.optimizer if is_nested(self.args) else self.args

    @property
    def fp32_optimizer(self) -> Any:
        """The one that was given or built. A fused one has fairseq's members, which act as these do."""
        held = self.__dict__["fp32_optimizer"]
        return _Fp32Optimizer(self) if isinstance(held, rules.Configured) else held

    @fp32_optimizer.setter
    def fp32_optimizer(self, optimizer: Any) -> None:
        self.__dict__["fp32_optimizer"] = optimizer

    @_assignable
    def lr_scheduler(self) -> Any:
        """The optimizer's own, if it has one."""
        return getattr(self._configured, "lr_scheduler", None)

    @_assignable
    def supports_flat_params(self) -> bool:
        return getattr(self._configured, "supports_flat_params", True)

    @property
    def optimizer(self) -> Optimizer:
        """The torch optimizer. Its group lists the model's parameters."""
        optimizer: Optimizer = self._configured.optimizer
        return optimizer

    @property
    def optimizer_config(self) -> dict[str, Any]:
        """The options that it was built with."""
        return {**self._configured.optimizer_config}

    def get_lr(self) -> Any:
        return self._configured.get_lr()

    def set_lr(self, lr: float) -> None:
        check_range("lr", lr)
        self._configured.set_lr(lr)

    @eager
    def backward(self, loss: Tensor) -> None:
        """Add a micro-batch's gradients to those since the last update."""
        self._gradients.backward(loss, self._scale())

    def all_reduce_grads(self, module: Any) -> None:
        """Have a wrapper that waits for this call, as `legacy_ddp` does, average `.grad` over the ranks."""
        if hasattr(module, "all_reduce_grads"):
            self._gradients.expect_edit()
            module.all_reduce_grads()

    @eager
    def multiply_grads(self, c: float | Tensor) -> None:
        """Multiply the gradients so far. That takes no pass over them, and does not show in `.grad`."""
        self._gradients.multiply(float(c), self._scale())

    @eager
    def clip_grad_norm(self, max_norm: float, *, aggregate_norm_fn: _Aggregate | None = None) -> Any:
        """Clip the gradients, unless `max_norm` is 0, and return the norm that they had.

        The norm is a float, or a tensor with the options of fairseq 0.10 or later. `aggregate_norm_fn` makes
        the whole model's norm from that of these parameters.

        On overflow this drops them, lowers the scale and raises `OverflowError`; or `FloatingPointError`,
        once the scale is at or under `args.min_loss_scale`. Without a scaler the norm is then not finite.
        """
        limit = math.inf if max_norm <= 0 else positive("max_norm", float(max_norm), infinite=True)
        judgement = self._judge(limit, aggregate_norm_fn)
        norm = math.inf if judgement.overflow else judgement.norm
        return self._tensor(norm) if is_modern(self.args) else norm

    @eager
    def step(self, closure: Callable[[], Any] | None = None, *, groups: Any = None) -> Any:
        """Update the weights and drop the gradients. An overflow that no clip has seen is a logged skip.

        As in fairseq, `groups` chooses among the parts of a composite optimizer, and means nothing to others.
        """
        with torch.enable_grad():
            loss = None if closure is None else closure()
        try:
            judgement = self._judge(math.inf)
        except OverflowError as overflow:  # a caller who does not clip is not ready for it
            log.warning("update skipped: %s", overflow)
            return loss
        if judgement.overflow:
            log.warning("update skipped: %s", cause("gradient", _culprits(judgement)))
            return loss
        judgement.apply()
        self._masters.refresh()
        self._gradients.clear()
        return loss

    def zero_grad(self) -> None:
        self._gradients.clear()

    def _scale(self) -> float:
        return 1.0 if self.scaler is None else self.scaler.loss_scale

    def _tensor(self, norm: float) -> Tensor:
        return torch.full((), norm, dtype=torch.float32, device=self.fp32_params.device)

    def _judge(self, max_norm: float, aggregate: _Aggregate | None = None) -> Judgement:
        """Check and clip the gradients, and move the loss scale. Under a scaler, an overflow raises."""
        if aggregate is None:
            judgement = self._gradients.judge(self._scale(), max_norm)
        else:
            judgement = self._gradients.judge_as_part(
                self._scale(), max_norm, lambda norm: float(aggregate(self._tensor(norm)))
            )
        if self.scaler is None:
            return judgement
        if judgement.counts:
            self.scaler.update_scale(judgement.overflow)
        if not judgement.overflow:
            return judgement
        culprits = _culprits(judgement)
        why, least = cause("gradient", culprits), option(self.args, "min_loss_scale")
        if self.scaler.loss_scale <= least:
            raise DivergenceError(
                f"Minimum loss scale reached ({least}): {why}. The weights are the last good ones; lower "
                "the learning rate, or look for the source of the NaN",
                "gradient",
                culprits,
            )
        raise OverflowError(f"{why}; setting loss scale to: {self.scaler.loss_scale}")

    def state_dict(self) -> dict[str, Any]:
        """The optimizer's state with the masters, `loss_scale`, and all else that an exact resume needs."""
        own = {
            "format": _FORMAT,
            "optimizer": type(self.optimizer).__name__,
            **({"streak": 0} if self.scaler is None else self.scaler._counts()),
            "window": self._gradients.state(),
        }
        scale = {} if self.scaler is None else {"loss_scale": self.scaler.loss_scale}
        return {**self._masters.optimizer.state_dict(), **scale, "surestep": own}

    def load_state_dict(
        self, state_dict: Mapping[str, Any], optimizer_overrides: Mapping[str, Any] | None = None
    ) -> None:
        """Load a copy of a state, ours or fairseq's. On an error nothing has changed.

        `optimizer_overrides`, such as `{"lr": 0.1}`, take the place of the saved options.
        """
        if not {"state", "param_groups"} <= state_dict.keys():
            raise CheckpointError(
                "state_dict: it lacks 'state' or 'param_groups'; of a checkpoint, give 'last_optimizer_state'"
            )
        scale = positive("loss_scale", float(state_dict.get("loss_scale", self._scale())))
        own, kind = state_dict.get("surestep"), type(self.optimizer).__name__
        if own is None:
            packed, window = flat.from_fairseq(state_dict, self.optimizer), None
        elif own["format"] > _FORMAT:
            raise CheckpointError(f"state_dict: its format {own['format']} is newer; upgrade surestep")
        elif own["optimizer"] != kind:
            raise CheckpointError(f"state_dict: {own['optimizer']} saved it, so {kind} cannot go on from it")
        else:
            packed, window = {**state_dict}, own["window"]
        groups = [{**group, **(optimizer_overrides or {})} for group in packed["param_groups"]]
        self._gradients.check(window)
        self._masters.load({"state": packed["state"], "param_groups": groups})
        self._gradients.load(window)
        if self.scaler is not None:
            self.scaler._resume(scale, own or {})


class _Fp32Optimizer:
    """What fairseq has around a torch optimizer. There are no separate fp32 gradients for it to work on."""

    _ATTRIBUTES = "cfg", "optimizer", "optimizer_config", "param_groups", "params", "supports_flat_params"
    _METHODS = (
        *("get_lr", "set_lr", "state_dict", "load_state_dict"),
        *("backward", "all_reduce_grads", "multiply_grads", "clip_grad_norm", "step", "zero_grad"),
    )

    def __init__(self, owner: FP16Optimizer) -> None:
        self._owner = owner

    def __getattr__(self, name: str) -> Any:
        if name in self._ATTRIBUTES:
            return getattr(self._owner, name)
        if name in self._METHODS:  # not a subclass's, which may be the caller
            return partial(getattr(FP16Optimizer, name), self._owner)
        raise AttributeError(f"fp32_optimizer has no attribute {name!r}")


def _refuse_step(*_: Any, **__: Any) -> NoReturn:
    raise RuntimeError(
        "fp32_optimizer.step: it would use gradients that still have the loss scale; call the step of the "
        "FP16Optimizer"
    )


def _culprits(judgement: Judgement) -> list[str]:
    return [f"parameter {at}" for at in judgement.culprits]


def _tensors(params: Iterable[Tensor]) -> list[Tensor]:
    params = [params] if isinstance(params, Tensor) else list(params)
    for param in params:
        if not isinstance(param, Tensor) or not param.is_floating_point():
            kind = param.dtype if isinstance(param, Tensor) else type(param).__name__
            raise ValueError(f"params: got a {kind}; give floating-point parameters, and no groups")
    return params
