"""A stepper's state inside its optimizer's state dict, so that a trainer's own checkpoint carries it.

    checkpoint = TrainerCheckpoint(core, optimizer)  # the optimizer that the trainer saves and loads
    checkpoint.share()                               # on every rank, before rank 0 may save inside a window

From then on `optimizer.state_dict()` also holds the masters, the loss scale, the counters and the open
window, and `optimizer.load_state_dict()` puts them back.

- They travel as one more option of the first group, `param_groups[0]["surestep"]`. Every optimizer keeps
  the options that it loads, so a load may come before the stepper exists, and even before the model is
  cast: the state waits there. Stock torch loads such a checkpoint too. A state dict in another layout has
  them wherever it has that group, and one with no groups has them at its top.
- The moments stay where the optimizer has them, and are not stored twice.
- Saving is no collective. Loading is one: every rank loads rank 0's state dict, and if that came first,
  every rank builds its `TrainerCheckpoint` at the same point.
- An open window differs between the ranks until `share` has averaged it. One that was not shared, or that
  is loaded on another number of ranks, is left out with a warning.
"""

from __future__ import annotations

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from torch.optim import Optimizer

from surestep.checkpoint import header
from surestep.checkpoint.matching import match_kinds
from surestep.checkpoint.renaming import renamed
from surestep.checkpoint.state import gather, gather_but_window, restore
from surestep.errors import CheckpointError, log
from surestep.optim.base import MASTER
from surestep.optim.foreign import has_torch_layout
from surestep.optim.interception import intercept, own_method
from surestep.optim.stand_ins import MASTERS, with_masters_apart
from surestep.parallel.shards import cut_like
from surestep.training.core import Core

KEY = "surestep"
_FORMAT = 1
# What still differs between the ranks of a shared window.
_TALLIES = "loss", "weight", "overflows", "passes", "metrics"


class TrainerCheckpoint:
    """Keeps a stepper's state in the state dict of `optimizer`, in place of any earlier stepper's.

    `optimizer` is one of the stepper's, or the one inside its `MasterWeights`. The trainer saves any others
    beside it.

    Attributes:
        extra: The integration's own state, as plain values. It is saved too, and replaced by a load.
        loaded: Whether a stepper's state has been loaded, which a stock optimizer's checkpoint does not do.
    """

    def __init__(self, core: Core, optimizer: Optimizer) -> None:
        if not any(adapter.stands_for(optimizer) for adapter in core.adapters):
            raise ValueError("optimizer: it is not the stepper's, so its state dict cannot stand for both")
        if core.average.exists and any(adapter.partitions is not None for adapter in core.adapters):
            raise ValueError(
                "ema: the trainer saves from one rank, which under ZeroRedundancyOptimizer holds only a part "
                "of the average; use the optimizer inside it, or a loop of your own with surestep.save"
            )
        self._core, self.loaded = core, False
        self.extra: dict[str, Any] = {}
        self._ranks = core.engine.ranks
        self._tallies: list[dict[str, Any]] = []  # of each rank, when the window was shared
        self._shared_at: tuple[object, int] = None, 0
        self._optimizer = optimizer
        self._join()

    def _join(self) -> None:
        # Not by torch's hooks: the stepper calls these methods again, and those cannot be re-entered.
        self._own_save = intercept(self._optimizer, "state_dict", self._save)
        self._own_load = intercept(self._optimizer, "load_state_dict", self._load)
        self._take()

    @staticmethod
    def is_in(state_dict: Any) -> bool:
        """Whether an optimizer's state dict has a stepper's state in it."""
        if has_torch_layout(state_dict):
            return KEY in state_dict or KEY in state_dict["param_groups"][0]
        if isinstance(state_dict, Mapping):
            return KEY in state_dict or TrainerCheckpoint.is_in(list(state_dict.values()))
        return isinstance(state_dict, list | tuple) and any(map(TrainerCheckpoint.is_in, state_dict))

    @staticmethod
    def waiting_extra(optimizer: Optimizer) -> dict[str, Any]:
        """The `extra` of a state that was loaded before its stepper exists. Empty if there is none."""
        if (saved := optimizer.param_groups[0].get(KEY)) is None:
            return {}
        _check(saved)
        return {**saved["extra"]}

    def with_masters(self, stock: dict[str, Any]) -> dict[str, Any]:
        """A stock optimizer's state dict with the current masters added, so that loading it keeps them."""
        here = own_method(self._core.adapters[0].optimizer, "state_dict")()
        if MASTERS in here:
            return with_masters_apart(stock, here[MASTERS])
        if not has_torch_layout(here):
            return stock
        state, entries = stock["state"], {k: v for k, v in here["state"].items() if isinstance(v, dict)}
        masters = {key: {MASTER: entry[MASTER]} for key, entry in entries.items() if MASTER in entry}
        return stock | {"state": state | {key: entry | state.get(key, {}) for key, entry in masters.items()}}

    def share(self) -> None:
        """Average the open window over the ranks, so that each one's state dict can stand for all.

        It is a collective, and holds until the next micro-batch. The update changes by rounding at most.
        In one process, or between windows, it does nothing.
        """
        core = self._core
        if self._ranks.size == 1 or not core.window.micro_batches or self._is_shared():
            return
        core.verify_window(average=True)
        state = gather(core)
        own = {key: state["window"][key] for key in _TALLIES}
        self._mark_shared(self._ranks.values({"window": own, "agreement": state["agreement"]}))

    def _mark_shared(self, tallies: list[dict[str, Any]]) -> None:
        self._tallies, self._shared_at = tallies, (self._core.window.loss, self._core.window.micro_batches)

    def _is_shared(self) -> bool:
        loss, micro_batches = self._shared_at  # each window makes a new tensor for its loss
        return loss is self._core.window.loss and micro_batches == self._core.window.micro_batches

    def _save(self) -> Any:
        return self._saved_with(self._for_all_ranks())

    def _state(self) -> dict[str, Any]:
        """This rank's, without what the optimizer's own state dict is sure to bring back."""
        if self._core.hooks.running:
            state = gather_but_window(self._core)
            log.warning("the checkpoint's open window is left out, since it is saved from inside an update")
        else:
            state = gather(self._core)
        if not self._load_may_round():
            state["optimizers"] = None
        return state

    def _for_all_ranks(self) -> dict[str, Any]:
        """What one rank saves for all of them to load."""
        state = self._state()
        shared = state["window"] is not None and self._is_shared()
        if state["window"] and self._ranks.size > 1 and not shared:
            _drop_window(state, "only one rank was asked to save it")
        return self._carried(state) | {"ranks": deepcopy(self._tallies) if shared else []}

    def _carried(self, state: dict[str, Any] | None) -> dict[str, Any]:
        return {"format": _FORMAT, "stepper": state, "ranks": [], "extra": deepcopy(self.extra)}

    def _load_may_round(self) -> bool:
        """Whether a foreign optimizer may load past its masters: it is saved bare, or gets them later."""
        adapters = self._core.adapters
        bare = all(adapter.optimizer is not self._optimizer for adapter in adapters)
        return bare or any(adapter.wrapper and adapter.masters_are_outside for adapter in adapters)

    def _saved_with(self, carried: dict[str, Any]) -> Any:
        """The optimizer's own state dict, with `carried` in its first group."""
        packed = self._own_save()
        if has_torch_layout(packed):
            first, *others = packed["param_groups"]
            return {**packed, "param_groups": [{**first, KEY: carried}, *others]}
        group = self._optimizer.param_groups[0]  # only the optimizer knows where it puts that
        try:
            group[KEY] = carried
            packed = self._own_save()
        finally:
            del group[KEY]
        if self.is_in(packed):
            return packed
        if not isinstance(packed, Mapping):
            raise CheckpointError(
                f"{type(self._optimizer).__name__}: its state dict has no groups and is no dict, so it "
                "cannot carry the loss scale and the counters; have its state_dict() give a dict"
            )
        return {**packed, KEY: carried}

    def _load(self, state_dict: Any) -> None:
        if isinstance(state_dict, Mapping) and KEY in state_dict:
            self._own_load({key: value for key, value in state_dict.items() if key != KEY})
            self._optimizer.param_groups[0][KEY] = state_dict[KEY]
        else:
            self._own_load(state_dict)
        self._take()

    def _take(self) -> None:
        if (saved := self._optimizer.param_groups[0].pop(KEY, None)) is not None:
            self._restore(saved)

    def _restore(self, saved: Any) -> None:
        _check(saved)
        self._core.discard()
        state, here = {**saved["stepper"]}, gather(self._core, even_if_torn=True)
        state = renamed(state, here)
        if state["window"] and state["ranks"] != self._ranks.size:
            _drop_window(state, f"it was saved on {state['ranks']} ranks, not {self._ranks.size}")
        elif saved["ranks"]:
            own = saved["ranks"][self._ranks.rank]
            state |= {"window": state["window"] | own["window"], "agreement": own["agreement"]}
        state["window"] = state["window"] and _cut_for(self._core, state["window"])
        state["masters"] = here["masters"] | state["masters"]
        records = state["optimizers"] or here["optimizers"]
        match_kinds("optimizers", [adapter.kind for adapter in self._core.adapters], records)
        state["optimizers"] = [
            _with_options(record, now) if adapter.stands_for(self._optimizer) else record
            for adapter, record, now in zip(self._core.adapters, records, here["optimizers"], strict=True)
        ]
        restore(self._core, state)
        self.extra, self.loaded = saved["extra"], True
        if state["window"] and saved["ranks"]:
            self._mark_shared(saved["ranks"])


def join_trainer(core: Core) -> None:
    """Put the stepper's state into Accelerate's `save_state` and Fabric's `save`, if it is under one."""
    wrappers = [adapter.wrapper for adapter in core.adapters if adapter.wrapper]
    if not wrappers:
        return
    if core.engine.shards or any(adapter.partitions is not None for adapter in core.adapters):
        log.warning(
            "%s's own checkpoint of a sharded optimizer lacks the stepper's state; use surestep.save",
            wrappers[0].trainer,
        )
        return
    TrainerCheckpoint(core, wrappers[0].inner)  # the optimizer keeps it alive


def _check(saved: Any) -> None:
    if isinstance(saved, dict) and saved.get("format", _FORMAT) != _FORMAT:
        raise CheckpointError(
            f"the optimizer's state is in format {saved['format']!r}, but this version of surestep reads "
            f"format {_FORMAT}; upgrade surestep"
        )
    if not (isinstance(saved, dict) and saved.keys() >= {"format", "stepper", "ranks", "extra"}):
        raise CheckpointError(f"damaged at {KEY!r} in the optimizer's state; use an earlier checkpoint")
    header.check_format(saved["stepper"], header.STATE)


def _cut_for(core: Core, window: dict[str, Any]) -> dict[str, Any]:
    """A saved window, with this rank's shard of each gradient that was saved whole."""
    params = dict(zip(core.index.names, core.index.optimized, strict=True))
    return window | {
        part: {name: cut_like(params.get(name), value) for name, value in window[part].items()}
        for part in ("gradients", "sums")
    }


def _drop_window(state: dict[str, Any], reason: str) -> None:
    count, state["window"] = state["window"]["micro_batches"], None
    log.warning("the checkpoint's open window of %d micro-batches is left out, since %s", count, reason)


def _with_options(record: dict[str, Any], current: dict[str, Any]) -> dict[str, Any]:
    """The trainer may have set a rate since it loaded the optimizer."""
    pairs = zip(record["groups"], current["groups"], strict=True)
    return record | {"groups": [saved | {"options": now["options"]} for saved, now in pairs]}
