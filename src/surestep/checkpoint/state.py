"""A stepper's state: what `Stepper.state_dict` gives, and `load_state_dict` takes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from surestep.checkpoint import header, optimizers
from surestep.checkpoint.matching import Names, match, match_kinds, shapes
from surestep.checkpoint.values import plain, revived
from surestep.common.dtypes import HALF
from surestep.common.signals import uninterrupted
from surestep.errors import CheckpointError
from surestep.parallel.shards import cut_like, local
from surestep.training.core import Core
from surestep.training.engines import Engine


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


_HALF = {dtype_name(dtype): dtype for dtype in HALF}


def gather(core: Core, even_if_torn: bool = False) -> dict[str, Any]:
    """The state. Its large tensors are the live ones, not copies."""
    if not even_if_torn:
        core.status.refuse_if_torn()
    core.rest()
    core.verify_window()
    state = gather_but_window(core)
    if window := core.window.state(core.index):
        state["window"], names = window | {"metrics": core.metrics.state()}, Names(core.model)
        if others := core.stats.others.state():
            state["buffers"] = {names.of[buffer]: saved for buffer, saved in others.items()}
    return state


def gather_but_window(core: Core) -> dict[str, Any]:
    """The state as if no window were open. That much is whole inside a gradient hook too."""
    names, index = Names(core.model), core.index
    gathered = [optimizers.gather(adapter, names) for adapter in core.adapters]
    return {
        **header.header(header.STATE),
        "ranks": core.engine.ranks.size,
        **({"agreement": agreement} if (agreement := core.window.agreement()) else {}),
        **core.progress.state(),
        "parameters": {
            name: {"shape": list(param.shape), "dtype": dtype_name(param.dtype)}
            for name, param in zip(index.names, index.optimized, strict=True)
        },
        "masters": {name: master for _, masters in gathered for name, master in masters.items()},
        "optimizers": [record for record, _ in gathered],
        "schedulers": [
            {"kind": kind, "state": plain(state, kind)}
            for kind, state in zip(
                core.progress.schedule.kinds(), core.progress.schedule.state(), strict=True
            )
        ],
        "loss_scale": core.scaler.state(),
        "window": None,
        "running_stats": {names.of[buffer]: saved for buffer, saved in core.stats.state().items()},
        **({"ema": _average(core, names)} if core.average.exists else {}),
        **({"spikes": spikes} if (spikes := core.spikes.state()) else {}),
    }


def _average(core: Core, names: Names) -> dict[str, Any]:
    averages = {names.of[key]: value for key, value in core.average.values().items() if key in names.of}
    return {"since": core.average.since, "averages": averages}


def has_same_ranks(core: Core, state: dict[str, Any]) -> bool:
    """Whether it was saved on as many ranks, of which the same ones saw the same batches."""
    leaders = state.get("agreement", {}).get("leaders", list(range(state["ranks"])))
    return bool(leaders == core.engine.leaders)


def restore(core: Core, state: Any) -> None:
    uninterrupted(_restore, core, state)


def _restore(core: Core, state: Any) -> None:
    core.rest()
    with about("state"):
        with core.engine.ranks.together():
            loading = Loading(core, state)
        with whole_or_absent() as undo, core.engine.ranks.together():
            loading.attempt(undo)
    with tearing_on_failure([core]):
        loading.commit(model_loaded=False)


@contextmanager
def about(source: object) -> Iterator[None]:
    """Begin the message of a `CheckpointError` with what was being loaded."""
    try:
        yield
    except CheckpointError as error:
        error.args = (f"{source}: {error}",)
        raise


@contextmanager
def whole_or_absent() -> Iterator[ExitStack]:
    """For steps that run other people's code. If one fails, those before it are undone."""
    try:
        with ExitStack() as undo:
            yield undo
            undo.pop_all()
    except (ValueError, TypeError, LookupError, AttributeError, RuntimeError) as error:
        raise CheckpointError(f"refused while loading: {type(error).__name__}: {error}") from error


@contextmanager
def tearing_on_failure(cores: Sequence[Core]) -> Iterator[None]:
    """For the commits, which can still run out of memory. By then every core's old state is freed."""
    try:
        yield
    except BaseException as error:
        for core in cores:
            core.status.tear("a load", error)
        raise


class Loading:
    """A state on its way into a stepper: checked at once, then attempted, then committed."""

    def __init__(self, core: Core, state: Any) -> None:
        header.check(state, header.STATE)
        self.core, self.state, self.names = core, state, Names(core.model)
        self.params = dict(zip(core.index.names, core.index.optimized, strict=True))
        self.described, self.masters, self.stats = (
            self.names.rekeyed(state[key]) for key in ("parameters", "masters", "running_stats")
        )
        self.window = state["window"] and {
            **state["window"],
            **{key: self.names.rekeyed(state["window"][key]) for key in ("gradients", "sums")},
        }
        averages = self.names.rekeyed(state["ema"]["averages"]) if "ema" in state else {}
        self.averages = {name: value for name, value in averages.items() if name in self.names.tensors}
        self._check()
        self._copies: list[Callable[[], None]] = []  # that wait until the old state is freed
        self.masters = {name: cut_like(self.params[name], master) for name, master in self.masters.items()}
        self.orders = [
            optimizers.group_order(adapter, record, self.names)
            for adapter, record in zip(core.adapters, state["optimizers"], strict=True)
        ]
        # The parameters that were saved in another dtype than they have here, with that dtype.
        self.recast = {
            name: dtype
            for name, param in self.params.items()
            if (dtype := self.described[name]["dtype"]) != dtype_name(param.dtype)
        }
        for adapter, record in zip(core.adapters, state["optimizers"], strict=True):
            optimizers.check_partition(adapter, record, self.names, self.recast)

    def _check(self) -> None:
        core, state, here = self.core, self.state, shapes(self.params)
        match(
            "the optimized parameters", here, {name: each["shape"] for name, each in self.described.items()}
        )
        buffers = {self.names.of[buffer]: buffer for buffer in core.stats.current()}
        match("the running statistics", shapes(buffers), shapes(self.stats))
        match_kinds("optimizers", [adapter.kind for adapter in core.adapters], state["optimizers"])
        match_kinds("schedulers", core.progress.schedule.kinds(), state["schedulers"])
        for record in state["optimizers"]:
            optimizers.check_storage(record)
        held = [self.window["gradients"], self.window["sums"]] if self.window else []
        for tensors in (self.masters, {k: v for k, v in self.averages.items() if k in here}, *held):
            match("its own list of parameters", {k: here[k] for k in tensors if k in here}, shapes(tensors))
        if self.window:
            self._check_ranks()

    def _check_ranks(self) -> None:
        """An open window holds gradients that are one rank's, in its engine's form."""
        engine, size = self.core.engine, self.state["ranks"]
        saved = self.state.get("agreement", {"rank": 0, "engine": Engine.name})
        if size != engine.ranks.size:
            raise CheckpointError(f"saved in an open window on {size} ranks; resume it on as many")
        if saved["engine"] != engine.name:
            raise CheckpointError(
                f"saved in an open window with the engine {saved['engine']!r}, not {engine.name!r}; "
                "resume it with the same, or save between windows"
            )
        if not has_same_ranks(self.core, self.state):
            raise CheckpointError(
                "saved in an open window on another mesh; resume it on the same, or save between windows"
            )
        if saved["rank"] != engine.ranks.rank:
            raise CheckpointError(f"the open window of rank {saved['rank']}; give each rank its own state")

    def attempt(self, undo: ExitStack) -> None:
        """Load the optimizers and the schedulers, which may still refuse."""
        core, state = self.core, self.state
        for adapter, record, order in zip(core.adapters, state["optimizers"], self.orders, strict=True):
            undo.callback(adapter.snapshot())
            self._copies += optimizers.restore(adapter, record, order, self.names, self.masters, self.recast)
        schedule = core.progress.schedule
        undo.callback(schedule.snapshot())
        schedule.load([revived(each["state"]) for each in state["schedulers"]], self.orders)

    def commit(self, model_loaded: bool) -> None:
        """Load the rest, which cannot be refused."""
        core, state = self.core, self.state
        for copy in self._copies:
            copy()
        core.progress.load(state)
        core.spikes.load(state.get("spikes"))
        core.scaler.load(state["loss_scale"])
        rescale = float(core.scaler.scale) / state["loss_scale"]["scale"]
        core.window.load(self.window, core.index, rescale, bool(self.recast))
        core.metrics.load(self.window.get("metrics", {}) if self.window else {})
        core.window.agree(state.get("agreement"))
        stats = {self.names.tensors[name]: saved for name, saved in self.stats.items()}
        core.stats.load(stats, bool(self.window), model_loaded)
        others = {self.names.tensors.get(name): saved for name, saved in state.get("buffers", {}).items()}
        core.stats.others.load({key: saved for key, saved in others.items() if key is not None}, model_loaded)
        averages = {self.names.tensors[name]: value for name, value in self.averages.items()}
        if "ema" in state:
            core.average.load(averages, state["ema"]["since"], core.adapters)
        else:
            core.average.load(None, state["updates"], core.adapters)
        core.stats.others.may_overflow = core.window.masking or core.window.passes < core.window.micro_batches
        core.status.torn = None
        core.pending_masters.start(
            (local(self.params[name]), local(self.masters[name]), _HALF[dtype])
            for name, dtype in self.recast.items()
            if dtype in _HALF and name in self.masters
        )
        if model_loaded:
            core.pending_masters.finish()
