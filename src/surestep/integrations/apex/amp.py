"""`apex.amp`: `initialize`, `scale_loss`, and the loss scales' checkpoint."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from contextlib import ExitStack, contextmanager
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from surestep import CheckpointError
from surestep.host_api import adapter_for, as_module, count, log, positive, refuse_shared
from surestep.integrations.apex import _models
from surestep.integrations.apex._amp_state import LossScaler, amp_state
from surestep.integrations.apex._casts import (
    disable_casts,
    float_function,
    half_function,
    promote_function,
    register_float_function,
    register_half_function,
    register_promote_function,
    thread_autocast,
)
from surestep.integrations.apex._ddp import averaging
from surestep.integrations.apex._driver import Driver, check, driver_of, drivers
from surestep.integrations.apex._handle import Handle
from surestep.integrations.apex._options import DISABLED, flag, float_dtype, options_for, scale_rule

__all__ = [
    "_amp_state",
    "disable_casts",
    "float_function",
    "half_function",
    "init",
    "initialize",
    "load_state_dict",
    "master_params",
    "promote_function",
    "register_float_function",
    "register_half_function",
    "register_promote_function",
    "scale_loss",
    "state_dict",
]

_amp_state = amp_state


def initialize(
    models: nn.Module | Sequence[nn.Module],
    optimizers: Optimizer | Sequence[Optimizer] | None = None,
    enabled: bool | str | None = True,
    opt_level: str = "O1",
    cast_model_type: torch.dtype | bool | None = None,
    patch_torch_functions: bool | str | None = None,
    keep_batchnorm_fp32: bool | str | None = None,
    master_weights: bool | str | None = None,
    loss_scale: float | str | None = None,
    cast_model_outputs: torch.dtype | None = None,
    num_losses: int = 1,
    verbosity: int = 1,
    min_loss_scale: float | str | None = None,
    max_loss_scale: float | str = 2.0**24,
    **ascend: Any,
) -> Any:
    """Ready models and optimizers for an opt level, in place, and return them as they were given.

    O0 is fp32. O1 autocasts the model's forward. O2 has fp16 weights with fp32 masters and batch norms, and
    O3 has only fp16. The arguments that follow `opt_level` override its choices. `ascend` takes the keywords
    of Ascend's Apex. A refused argument leaves everything as it was.
    """
    returned = models if optimizers is None else (models, optimizers)
    if enabled is None or not flag("enabled", enabled):
        amp_state.opt_properties = DISABLED
        for optimizer in _listed(optimizers):
            vars(optimizer).setdefault("_amp_disabled", True)
        return returned
    options = options_for(
        opt_level,
        cast_model_type=cast_model_type,
        patch_torch_functions=patch_torch_functions,
        keep_batchnorm_fp32=keep_batchnorm_fp32,
        master_weights=master_weights,
        loss_scale=loss_scale,
    )
    rule = scale_rule(options, min_loss_scale, max_loss_scale, ascend)
    scalers = [LossScaler(rule) for _ in range(count("num_losses", num_losses))]
    outputs = None if cast_model_outputs is None else float_dtype("cast_model_outputs", cast_model_outputs)
    whole = as_module(models)
    trained = _listed(optimizers)
    adapters = list(map(adapter_for, trained))
    changes = _models.changes(whole, options.cast_model_type, options.keep_batchnorm_fp32)
    for adapter in adapters:
        adapter.with_masters(changes)  # for what it refuses

    for model in [models] if isinstance(models, nn.Module) else models:
        _models.prepare(model, options, outputs)
    for optimizer in trained:
        (driver_of(optimizer) or Driver(optimizer)).configure(whole, options, scalers)
    amp_state.opt_properties, amp_state.verbosity = options, verbosity
    if trained or not amp_state.loss_scalers:
        amp_state.loss_scalers = scalers
        for driver in drivers:  # earlier optimizers share the new scales, unless those would not suit them
            if not driver.alone and driver.scalers[0].rule == rule and len(driver.scalers) <= len(scalers):
                driver.scalers = scalers
    return returned


def init(
    enabled: bool = True,
    loss_scale: float | str = "dynamic",
    enable_caching: bool = True,
    verbose: bool = False,
    allow_banned: bool = False,
) -> Handle:
    """Apex's first interface: put the rest of this thread under fp16 autocast, and return a handle.

    `enable_caching` and `verbose` change nothing. Which functions are banned is autocast's choice.
    """
    if allow_banned:
        raise ValueError(
            "allow_banned=True: autocast cannot allow them; use binary_cross_entropy_with_logits, "
            "or amp.register_float_function(torch.nn.functional, 'binary_cross_entropy')"
        )
    return Handle(scale_loss, flag("enabled", enabled), loss_scale, verbose)


def _listed(optimizers: Any) -> list[Any]:
    return (
        [] if optimizers is None else list(optimizers) if isinstance(optimizers, Sequence) else [optimizers]
    )


def _drivers_for(optimizers: list[Any]) -> list[Driver]:
    """None of them if amp was disabled."""
    if optimizers and all(driver_of(each) is None and hasattr(each, "_amp_disabled") for each in optimizers):
        return []
    found = [driver for driver in map(driver_of, optimizers) if driver is not None]
    if not found or len(found) < len(optimizers):
        raise RuntimeError(
            "amp.scale_loss needs optimizers that have been through amp.initialize; call "
            "`model, optimizer = amp.initialize(model, optimizer, opt_level=...)` first"
        )
    if any(driver.open for driver in found):
        raise RuntimeError("amp.scale_loss is already open for this optimizer; end that block first")
    if len(found) > 1:
        params = [param for driver in found for param in driver.parameters()]
        refuse_shared(params, lambda: [name for driver in found for name in driver.names()])
    return found


@contextmanager
def scale_loss(
    loss: Tensor,
    optimizers: Optimizer | Sequence[Optimizer],
    loss_id: int = 0,
    model: nn.Module | None = None,
    delay_unscale: bool = False,
    delay_overflow_check: bool = False,
) -> Iterator[Tensor]:
    """Gives the scaled loss, to call `backward` on. Afterwards `.grad` holds the sum of the true gradients.

    An overflow makes the next `step()` of these optimizers do nothing. `delay_unscale` leaves `.grad` scaled,
    and `delay_overflow_check` leaves it unchecked, until a later block or `step()`. As in Apex, `model` has
    no use.
    """
    sharing = _drivers_for(_listed(optimizers))
    if not sharing:
        yield loss
        return
    scalers = sharing[0].scalers
    if not (isinstance(loss_id, Integral) and 0 <= loss_id < len(scalers)):
        raise ValueError(
            f"loss_id={loss_id!r}: must be from 0 to {len(scalers) - 1}; "
            "for more, give amp.initialize num_losses="
        )
    scaler = scalers[loss_id]
    scaled = loss.float() * scaler.loss_scale()
    with ExitStack() as stack:
        for driver in sharing:
            driver.before_backward(scaler, delay_unscale)
            stack.callback(driver.after_backward, delay_unscale)
        trained = {param for driver in drivers if driver.open for param in driver.parameters()}
        for other in [driver for driver in drivers if not driver.open]:
            other.gradients.set_aside(but=trained)
            # Apex's masters never get what another optimizer's loss leaves.
            stack.callback(other.gradients.put_back, drop=other.options.master_weights and not other.alone)
        with averaging(trained), thread_autocast.paused():
            yield scaled
    # Ranks that have not shared their gradients could disagree about an overflow, and so about the scale.
    if not (delay_unscale or delay_overflow_check or any(driver.unsynced for driver in sharing)):
        check(sharing, scaler)


def master_params(optimizer: Optimizer) -> Iterator[Tensor]:
    """The parameters whose `.grad` the update uses. At every level they are the model's own."""
    return iter([param for group in optimizer.param_groups for param in group["params"]])


def state_dict(destination: MutableMapping[str, Any] | None = None) -> MutableMapping[str, Any]:
    """Each loss's scale, and its clean backward passes since that last moved, in Apex's layout."""
    state = {} if destination is None else destination
    state.update({f"loss_scaler{k}": scaler.state() for k, scaler in enumerate(amp_state.loss_scalers)})
    return state


def load_state_dict(state_dict: Mapping[str, Any]) -> None:
    """Load what `state_dict`, ours or Apex's, gave. A `CheckpointError` changes nothing."""
    scalers, saved = amp_state.loss_scalers, {}
    for key, entry in state_dict.items():
        try:
            number = int(key.removeprefix("loss_scaler"))
            saved[number] = {
                "loss_scale": positive(key, entry["loss_scale"]),
                "unskipped": int(entry["unskipped"]),
            }
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise CheckpointError(
                f"state_dict: {key!r} is not a loss_scalerN with a positive loss_scale and a count of "
                "unskipped; give amp.load_state_dict what amp.state_dict() returned"
            ) from error
    if len(saved) != len(scalers):
        advice = "" if scalers else ", since amp.initialize has not been called or was disabled"
        log.warning(
            "amp.load_state_dict: it has %d loss scales, but %d are in use%s",
            len(saved),
            len(scalers),
            advice,
        )
    for number, scaler in enumerate(scalers):
        if number in saved:
            scaler.load(saved[number])
