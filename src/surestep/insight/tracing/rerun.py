"""One forward and backward pass that changes nothing, and tells the origin of what would skip its window."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from surestep.common import rng
from surestep.common.graphs import leaves_of
from surestep.common.names import parameter_names, state_names
from surestep.insight.tracing.failure_sync import FailureSync
from surestep.insight.tracing.sandbox import Sandbox, stand_ins
from surestep.insight.tracing.sites import Site, Sites
from surestep.insight.tracing.tensors import memory, tensors_in
from surestep.insight.tracing.tracer import Origin, Tracer
from surestep.replay.rewind import Kept, random_state_kept
from surestep.training.core import Core
from surestep.training.micro_batch import LossFunction, check_loss, loss_and_weight
from surestep.training.window import span_of


class Result(NamedTuple):
    origin: Origin | None = None
    loss: float = 0.0
    culprits: tuple[str, ...] = ()
    dropped: bool = False  # by its weight of 0
    rank: int | None = None


def rerun(
    core: Core, loss_fn: LossFunction[Any], kept: Kept[Any], sync: FailureSync, scale: float, fp32: bool
) -> Result:
    engine, autocast = core.engine, None if fp32 else core.precision.autocast
    with sync.one_pass(), ExitStack() as undo:
        for context in _conditions(core, scale):
            undo.enter_context(context)
        swapped = undo.enter_context(stand_ins(core, fp32))
        undo.callback(engine.rest)
        undo.callback(torch.clear_autocast_cache)
        batch, sites = kept.batch(), Sites(core.model, rerun.__code__)
        undo.enter_context(sites.count_calls())
        tracer = Tracer(sites, partial(_name, core, batch))
        sandbox = Sandbox(undo, tracer, sync, fp32, sharded=engine.shards)
        sandbox.spare(core.index.everything)
        if engine.shards:
            undo.push(lambda error, *_: engine.recover() if error else None)

        rng.load(kept.random)
        with ExitStack() as forward:
            for kind in core.index.device_types if autocast else ():
                forward.enter_context(torch.autocast(kind, autocast))
            with tracer, sandbox:
                loss, weight = loss_and_weight(loss_fn(batch))
        check_loss(loss)
        of_loss = tracer.origin(loss, Site())

        of_gradients = undo.enter_context(_watching(core, swapped, tracer))
        sandbox.spare(leaves_of(loss))
        seed = torch.full_like(loss, scale / span_of(core.accumulate), dtype=torch.float32)
        sites.in_backward = True
        if loss.requires_grad:
            with core.without_autocast(), tracer:
                seed = seed.to(loss.dtype)  # the scale itself may be too much for an fp16 loss
                core.window.seed = seed
                with sandbox:  # the batch may bring a graph, which its owner still needs
                    torch.autograd.backward(loss, seed, retain_graph=True)
    if weight == 0:
        return Result(dropped=True)
    origin = of_loss or min(of_gradients.values(), key=Origin.precedence, default=None)
    culprits = tuple(name for name in core.index.names if name in of_gradients)
    return Result(origin, float(loss.detach()), culprits)


def _conditions(core: Core, scale: float) -> Iterator[AbstractContextManager[Any]]:
    yield random_state_kept()
    yield torch.inference_mode(False)
    yield torch.enable_grad()
    yield torch.autograd.set_multithreading_enabled(False)
    yield torch.compiler.set_stance("force_eager")
    yield core.in_diagnosis(scale)


@contextmanager
def _watching(core: Core, swapped: dict[Tensor, Tensor], tracer: Tracer) -> Iterator[dict[str, Origin]]:
    """Collects the origin for each gradient that is not finite, before any other rank's is added to it."""
    engine, index = core.engine, core.index
    origins: dict[str, Origin] = {}

    def arrived(name: str, gradient: Tensor | None) -> None:
        with tracer.pause():
            if gradient is not None and (origin := tracer.origin(gradient, Site("backward"))):
                origins.setdefault(name, origin)

    with ExitStack() as hooks:
        params = engine.in_graph(index.optimized)
        for name, param in zip(index.names, params, strict=True):
            # A loss function may hold the parameter itself, for a penalty.
            for leaf in {param, swapped.get(param, param)} if param.requires_grad else ():
                hooks.enter_context(leaf.register_hook(partial(arrived, name)))
        yield origins


def _name(core: Core, batch: Any, tensor: Tensor) -> tuple[str, str] | None:
    """The cause and the name for a tensor, if it is the batch's or the model's."""
    model, key = core.model, memory(tensor)
    buffers = dict(model.named_buffers())
    known = {
        "batch": tensors_in(batch),
        "weight": ((name, param) for param, name in parameter_names(model).items()),
        "buffer": zip(state_names(model, list(buffers)), buffers.values(), strict=True),
    }
    for cause, entries in known.items():
        for name, each in entries:
            if memory(each) is key:
                return cause, name
    return None
