"""The handle that `amp.init` returns, from before there was `amp.initialize`."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from surestep.host_api import count
from surestep.integrations.apex._amp_state import LossScaler
from surestep.integrations.apex._casts import disable_casts, thread_autocast
from surestep.integrations.apex._driver import Driver, driver_of
from surestep.integrations.apex._options import options_for, scale_rule

Scaling = AbstractContextManager[Tensor]


class Handle:
    """While it is active, the thread that made it is under fp16 autocast."""

    def __init__(
        self, scale_loss: Callable[..., Scaling], enabled: bool, loss_scale: Any, verbose: bool
    ) -> None:
        self._options = options_for("O1", loss_scale=loss_scale)
        self._scale_loss, self._active, self.verbose = scale_loss, enabled, verbose
        self._scaler = self._new_scaler()
        if enabled:
            thread_autocast.start()

    def _new_scaler(self) -> LossScaler:
        return LossScaler(scale_rule(self._options, None, 2.0**24, {}))

    def is_active(self) -> bool:
        return self._active

    def _deactivate(self) -> None:
        if self._active:
            thread_autocast.stop()
        self._active = False

    _disable_casts = staticmethod(disable_casts)

    def scale_loss(self, loss: Tensor, optimizer: Optimizer) -> Scaling:
        """`amp.scale_loss`, for an optimizer that need not have been through `amp.initialize`."""
        if not self._active:
            return nullcontext(loss)
        if driver_of(optimizer) is None:
            Driver(optimizer).configure(nn.Module(), self._options, [self._scaler], alone=True)
        return self._scale_loss(loss, optimizer)

    def wrap_optimizer(self, optimizer: Optimizer, num_loss: int = 1) -> Optimizer:
        """The optimizer itself, with a `scale_loss(loss)` that has a scale for each loss of a step."""
        scalers = [self._new_scaler() for _ in range(count("num_loss", num_loss))]
        if self._active:
            (driver_of(optimizer) or Driver(optimizer)).configure(
                nn.Module(), self._options, scalers, alone=True
            )
        vars(optimizer)["scale_loss"] = partial(self._scale_next_loss, optimizer)
        return optimizer

    def _scale_next_loss(self, optimizer: Optimizer, loss: Tensor) -> Scaling:
        if not self._active or (driver := driver_of(optimizer)) is None:
            return nullcontext(loss)
        return self._scale_loss(loss, optimizer, driver.pending % len(driver.scalers))
