"""mmyolo's optimizer constructor, on `surestep.groups.yolov5`."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from copy import deepcopy
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from mmengine.dist import get_world_size
from mmengine.logging import print_log
from mmengine.model import is_model_wrapper
from mmengine.optim import OptimWrapper
from mmengine.registry import OPTIM_WRAPPER_CONSTRUCTORS, OPTIM_WRAPPERS, OPTIMIZERS
from torch import nn

from surestep import groups
from surestep.host_api import count, log

_BASE = "base_total_batch_size"


class _ConfigError(ValueError, AssertionError):
    """Also what mmyolo's constructor raises, which asserts."""


class YOLOv5OptimizerConstructor:
    """Builds an optim wrapper over three groups: decayed weights, norms and biases, in that order.

    Args:
        optim_wrapper_cfg: The wrapper's config, with the optimizer's under `optimizer`. If that has
            `batch_size_per_gpu`, the decay is scaled for the batch of all ranks together.
        paramwise_cfg: `dict(base_total_batch_size=64)`: the batch size that the decay was tuned for.
    """

    def __init__(
        self, optim_wrapper_cfg: dict[str, Any], paramwise_cfg: dict[str, Any] | None = None
    ) -> None:
        if not isinstance(optim_wrapper_cfg, dict):
            raise TypeError(f"optim_wrapper_cfg: got a {type(optim_wrapper_cfg).__name__}; give a dict")
        if not isinstance(optim_wrapper_cfg.get("optimizer"), Mapping):
            raise _ConfigError("optim_wrapper_cfg: it needs the optimizer's config: optimizer=dict(type=...)")
        paramwise_cfg = {_BASE: 64} if paramwise_cfg is None else paramwise_cfg
        if not isinstance(paramwise_cfg, Mapping) or set(paramwise_cfg) != {_BASE}:
            raise _ConfigError(
                f"paramwise_cfg={paramwise_cfg!r}: it must hold {_BASE} and nothing else, since the three "
                "groups are fixed; for rules by name, use DefaultOptimWrapperConstructor"
            )
        self.base_total_batch_size = count(_BASE, paramwise_cfg[_BASE])
        self.optim_wrapper_cfg = deepcopy(optim_wrapper_cfg)
        self.optimizer_cfg = self.optim_wrapper_cfg.pop("optimizer")

    def __call__(self, model: nn.Module) -> OptimWrapper:
        options = dict(deepcopy(self.optimizer_cfg))
        decay, batch_size = options.pop("weight_decay", 0), options.pop("batch_size_per_gpu", None)
        if batch_size is not None:
            batch_size = count("batch_size_per_gpu", batch_size) * get_world_size()
            self._compare_accumulation(batch_size)
        bare: Any = model.module if is_model_wrapper(model) else model
        three = groups.yolov5(bare, decay, batch_size, self.base_total_batch_size)
        sizes = ", ".join(f"{len(group['params'])} {group['name']}" for group in three)
        print_log(f"Optimizer groups: {sizes}", "current")
        if (scaled := three[0]["weight_decay"]) != decay:
            print_log(f"Scaled weight_decay to {scaled}", "current")
        optimizer = OPTIMIZERS.build({**options, "params": three})
        defaults = {"type": "OptimWrapper", "optimizer": optimizer}
        return OPTIM_WRAPPERS.build(deepcopy(self.optim_wrapper_cfg), default_args=defaults)

    def _compare_accumulation(self, batch_size: int) -> None:
        nominal = groups.nominal_accumulate(batch_size, self.base_total_batch_size)
        if nominal != (given := self.optim_wrapper_cfg.get("accumulative_counts", 1)):
            message = (
                f"weight_decay is scaled for windows of {nominal} batches of {batch_size}, but "
                f"accumulative_counts is {given}. That reproduces mmyolo's recipes; for a window near "
                f"{_BASE}={self.base_total_batch_size}, set accumulative_counts={nominal}"
            )
            print_log(message, "current", logging.WARNING)


def register() -> None:
    """With mmengine, and with mmyolo, whose own class would otherwise hide ours in its scope."""
    OPTIM_WRAPPER_CONSTRUCTORS.register_module(force=True, module=YOLOv5OptimizerConstructor)
    if find_spec("mmyolo") is None:
        return
    try:
        registry = import_module("mmyolo.registry").OPTIM_WRAPPER_CONSTRUCTORS
        registry.import_from_location()  # now, since it would fail on our name later
    except (ImportError, AssertionError) as error:  # it asserts the versions of mmcv and mmdet
        log.warning("mmyolo cannot be imported, so its constructor is not replaced: %s", error)
    else:
        registry.register_module(force=True, module=YOLOv5OptimizerConstructor)
