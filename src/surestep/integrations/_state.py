"""A stepper's state inside its optimizer's state dict, so that a host's own checkpoint carries it.

    carrier = Carrier(stepper, optimizer)  # the optimizer that the host saves and loads
    carrier.share()                        # on every rank, before rank 0 may save inside a window

From then on `optimizer.state_dict()` also holds the masters, the loss scale, the counters and the open
window, and `optimizer.load_state_dict()` puts them back.

- They travel as one more option of the first group, `param_groups[0]["surestep"]`. Every optimizer keeps
  the options that it loads, so a load may come before the stepper exists, and even before the model is
  cast: the `Carrier` finds the state there. Stock torch loads such a checkpoint too.
- The moments stay where the optimizer has them, and are not stored twice.
- Saving is no collective. Loading is one: every rank loads rank 0's state dict, and if that came first,
  every rank builds its `Carrier` at the same point.
- An open window differs between the ranks until `share` has averaged it. One that was not shared, or that
  is loaded on another number of ranks, is left out with a warning.
"""

from __future__ import annotations

from copy import deepcopy
from typing import Any

from torch.optim import Optimizer

from surestep.checkpoint import header
from surestep.errors import CheckpointError, log
from surestep.optim.interception import intercept
from surestep.optim.masters import MasterWeights
from surestep.stepper import Stepper, core_of

KEY = "surestep"
_FORMAT = 1
# What still differs between the ranks of a shared window.
_TALLIES = "loss", "weight", "overflows", "passes", "metrics"


class Carrier:
    """Keeps the state of `stepper` in the state dict of `optimizer`, in place of any earlier stepper's.

    `optimizer` is the stepper's only one, or the one inside its `MasterWeights`.

    Attributes:
        extra: The integration's own state, as plain values. It is saved too, and replaced by a load.
        loaded: Whether a stepper's state has been loaded, which a stock optimizer's checkpoint does not do.
    """

    def __init__(self, stepper: Stepper, optimizer: Optimizer) -> None:
        (own,) = stepper.optimizers
        if optimizer is not own and not (isinstance(own, MasterWeights) and optimizer is own.optimizer):
            raise ValueError("optimizer: it is not the stepper's, so its state dict cannot stand for both")
        self.stepper, self.loaded = stepper, False
        self.extra: dict[str, Any] = {}
        self._ranks = core_of(stepper).engine.ranks
        self._tallies: list[dict[str, Any]] = []  # of each rank, when the window was shared
        self._shared_at: tuple[object, int] = None, 0
        self._optimizer = optimizer
        # Not by torch's hooks: the stepper calls these methods again, and those cannot be re-entered.
        self._own_save = intercept(optimizer, "state_dict", self._save)
        self._own_load = intercept(optimizer, "load_state_dict", self._load)
        self._take()

    @property
    def micro_batches(self) -> int:
        """How many the open window holds."""
        return core_of(self.stepper).window.micro_batches

    def share(self) -> None:
        """Average the open window over the ranks, so that each one's state dict can stand for all.

        It is a collective, and holds until the next micro-batch. The update changes by rounding at most.
        In one process, or between windows, it does nothing.
        """
        core = core_of(self.stepper)
        if self._ranks.size == 1 or not self.micro_batches or self._is_shared():
            return
        core.verify_window(average=True)
        state = self.stepper.state_dict()
        own = {key: state["window"][key] for key in _TALLIES}
        self._mark_shared(self._ranks.values({"window": own, "agreement": state["agreement"]}))

    def _mark_shared(self, tallies: list[dict[str, Any]]) -> None:
        self._tallies, self._shared_at = tallies, (core_of(self.stepper).window.loss, self.micro_batches)

    def _is_shared(self) -> bool:
        loss, micro_batches = self._shared_at  # each window makes a new tensor for its loss
        return loss is core_of(self.stepper).window.loss and micro_batches == self.micro_batches

    def _save(self) -> dict[str, Any]:
        state = self.stepper.state_dict()
        packed: dict[str, Any] = self._own_save()
        if self._optimizer is self.stepper.optimizers[0]:  # or else torch would round the moments on a load
            state["optimizers"] = None
        shared = state["window"] is not None and self._is_shared()
        if state["window"] and self._ranks.size > 1 and not shared:
            _drop_window(state, "only one rank was asked to save it")
        packed["param_groups"][0][KEY] = {
            "format": _FORMAT,
            "stepper": state,
            "ranks": deepcopy(self._tallies) if shared else [],
            "extra": deepcopy(self.extra),
        }
        return packed

    def _load(self, state_dict: dict[str, Any]) -> None:
        self._own_load(state_dict)
        self._take()

    def _take(self) -> None:
        if (saved := self._optimizer.param_groups[0].pop(KEY, None)) is None:
            return
        _check(saved)
        self.stepper.discard()
        state, here = {**saved["stepper"]}, self.stepper.state_dict()
        if state["window"] and state["ranks"] != self._ranks.size:
            _drop_window(state, f"it was saved on {state['ranks']} ranks, not {self._ranks.size}")
        elif saved["ranks"]:
            own = saved["ranks"][self._ranks.rank]
            state |= {"window": state["window"] | own["window"], "agreement": own["agreement"]}
        state["masters"] = here["masters"] | state["masters"]
        now = here["optimizers"][0]
        state["optimizers"] = [_with_options(state["optimizers"][0], now) if state["optimizers"] else now]
        self.stepper.load_state_dict(state)
        self.extra, self.loaded = saved["extra"], True
        if state["window"]:
            self._mark_shared(saved["ranks"])


def waiting_extra(optimizer: Optimizer) -> dict[str, Any]:
    """The `extra` of a state that has been loaded and awaits its `Carrier`. Empty if there is none."""
    if (saved := optimizer.param_groups[0].get(KEY)) is None:
        return {}
    _check(saved)
    return {**saved["extra"]}


def _check(saved: Any) -> None:
    if isinstance(saved, dict) and saved.get("format", _FORMAT) != _FORMAT:
        raise CheckpointError(
            f"the optimizer's state is in format {saved['format']!r}, but this version of surestep reads "
            f"format {_FORMAT}; upgrade surestep"
        )
    if not (isinstance(saved, dict) and saved.keys() >= {"format", "stepper", "ranks", "extra"}):
        raise CheckpointError(f"damaged at {KEY!r} in the optimizer's state; use an earlier checkpoint")
    header.check_format(saved["stepper"], header.STATE)


def _drop_window(state: dict[str, Any], reason: str) -> None:
    count, state["window"] = state["window"]["micro_batches"], None
    log.warning("the checkpoint's open window of %d micro-batches is left out, since %s", count, reason)


def _with_options(record: dict[str, Any], current: dict[str, Any]) -> dict[str, Any]:
    """The host may have set a rate since it loaded the optimizer."""
    pairs = zip(record["groups"], current["groups"], strict=True)
    return record | {"groups": [saved | {"options": now["options"]} for saved, now in pairs]}
