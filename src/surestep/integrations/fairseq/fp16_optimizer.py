"""fairseq's `FP16Optimizer`: its calls, translated into those of a `GradientSum`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from surestep import CheckpointError, DivergenceError
from surestep.host_api import Judgement, cause, check_range, eager, log, positive
from surestep.integrations.fairseq import flat, rules
from surestep.integrations.fairseq.gradients import Gradients
from surestep.integrations.fairseq.options import Base, option, refuse_unsupported
from surestep.integrations.fairseq.scaler import scaler_for

_FORMAT = 1


class FP16Optimizer(Base):  # type: ignore[misc]
    """Trains half parameters through fp32 masters, under a dynamic loss scale. See `build_optimizer`.

    Args:
        args: fairseq's options.
        params: The model's parameters.
        fp32_optimizer: A fairseq or torch optimizer of `[fp32_params]`. From here on it is one of `params`.
        fp32_params: The values of `params` as one flat fp32 parameter, which updates keep current.
    """

    def __init__(self, args: Any, params: Iterable[Tensor], fp32_optimizer: Any, fp32_params: Tensor) -> None:
        self.args, self._params = args, _tensors(params)
        self.fp32_optimizer, self.fp32_params = fp32_optimizer, fp32_params
        refuse_unsupported(args)
        self.scaler = scaler_for(args)
        check_range("min_loss_scale", option(args, "min_loss_scale"))
        if isinstance(fp32_optimizer, Optimizer):
            fp32_optimizer = rules.Configured(fp32_optimizer, {**fp32_optimizer.defaults})
        if not isinstance(getattr(fp32_optimizer, "optimizer", None), Optimizer):
            kind = type(fp32_optimizer).__name__
            raise ValueError(f"fp32_optimizer: got a {kind}; give a fairseq or torch optimizer")
        self._configured = fp32_optimizer
        self._masters = flat.Masters(self.optimizer, fp32_params, self._params)
        self._gradients = Gradients(self._masters.optimizer, getattr(args, "distributed_world_size", None))

    @classmethod
    def build_optimizer(cls, args: Any, params: Iterable[Tensor]) -> FP16Optimizer:
        """The optimizer that `args.optimizer` names. `adam`, `sgd` and `nag` are fused."""
        params = _tensors(params)
        fp32_params = flat.flattened(params)
        return cls(args, params, rules.build(args, [fp32_params]), fp32_params)

    @property
    def params(self) -> list[Tensor]:
        return list(self._params)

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
        self._gradients.backward(loss, self.scaler.loss_scale)

    @eager
    def multiply_grads(self, c: float | Tensor) -> None:
        """Multiply the gradients so far. That takes no pass over them, and does not show in `.grad`."""
        self._gradients.multiply(float(c), self.scaler.loss_scale)

    @eager
    def clip_grad_norm(self, max_norm: float) -> float:
        """Clip the gradients, unless `max_norm` is 0, and return the norm that they had.

        On overflow this drops them, lowers the scale and raises `OverflowError`; or `FloatingPointError`,
        once the scale is at or under `args.min_loss_scale`.
        """
        limit = math.inf if max_norm <= 0 else positive("max_norm", float(max_norm), infinite=True)
        return self._judge(limit).norm

    @eager
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the weights and drop the gradients. An overflow that no clip has seen is a logged skip."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        try:
            judgement = self._judge(math.inf)
        except OverflowError as overflow:  # a caller who does not clip is not ready for it
            log.warning("update skipped: %s", overflow)
            return loss
        judgement.apply()
        self._masters.refresh()
        self._gradients.clear()
        return loss

    def zero_grad(self) -> None:
        self._gradients.clear()

    def _judge(self, max_norm: float) -> Judgement:
        """Check and clip the gradients, and move the loss scale. An overflow raises."""
        judgement = self._gradients.judge(self.scaler.loss_scale, max_norm)
        if judgement.counts:
            self.scaler.update_scale(judgement.overflow)
        if not judgement.overflow:
            return judgement
        culprits = [f"parameter {at}" for at in judgement.culprits]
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
            "streak": self.scaler._streak,
            "window": self._gradients.state(),
        }
        return {**self._masters.optimizer.state_dict(), "loss_scale": self.scaler.loss_scale, "surestep": own}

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
        scale = positive("loss_scale", float(state_dict.get("loss_scale", self.scaler.loss_scale)))
        own, kind = state_dict.get("surestep"), type(self.optimizer).__name__
        if own is None:
            packed, streak, window = flat.unflattened(state_dict, self.optimizer), 0, None
        elif own["format"] > _FORMAT:
            raise CheckpointError(f"state_dict: its format {own['format']} is newer; upgrade surestep")
        elif own["optimizer"] != kind:
            raise CheckpointError(f"state_dict: {own['optimizer']} saved it, so {kind} cannot go on from it")
        else:
            packed, streak, window = {**state_dict}, own["streak"], own["window"]
        groups = [{**group, **(optimizer_overrides or {})} for group in packed["param_groups"]]
        self._gradients.check(window)
        self._masters.load({"state": packed["state"], "param_groups": groups})
        self._gradients.load(window)
        self.scaler.loss_scale, self.scaler._streak = scale, streak


def _tensors(params: Iterable[Tensor]) -> list[Tensor]:
    params = [params] if isinstance(params, Tensor) else list(params)
    for param in params:
        if not isinstance(param, Tensor) or not param.is_floating_point():
            kind = param.dtype if isinstance(param, Tensor) else type(param).__name__
            raise ValueError(f"params: got a {kind}; give floating-point parameters, and no groups")
    return params
