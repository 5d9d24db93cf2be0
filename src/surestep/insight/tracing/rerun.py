"""One forward and backward pass that changes nothing, and tells the origin of what would skip its window."""

from __future__ import annotations

import copy
import dataclasses
import sys
from collections.abc import Iterator, MutableMapping
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from surestep.engines.fsdp import Sharded
from surestep.insight.tracing.pact import Pact
from surestep.insight.tracing.sandbox import Sandbox, lent, stand_ins
from surestep.insight.tracing.sites import Site, Sites
from surestep.insight.tracing.tensors import memory, tensors_in
from surestep.insight.tracing.tracer import Origin, Tracer
from surestep.micro_batch import check_loss
from surestep.names import parameter_names, state_names
from surestep.window import _MAX_SPAN, _power_of_two

if TYPE_CHECKING:
    from surestep.loop import LossFunction
    from surestep.stepper import Stepper


class Result(NamedTuple):
    origin: Origin | None = None
    loss: float = 0.0
    gradients: tuple[str, ...] = ()  # the parameters whose gradient was not finite
    dropped: bool = False  # by its weight of 0


def rerun(
    stepper: Stepper, loss_fn: LossFunction[Any], batch: Any, pact: Pact, scale: float, fp32: bool = False
) -> Result:
    """It leaves the random state where the pass has taken it."""
    engine, roster = stepper._engine, stepper._roster
    sharded = isinstance(engine, Sharded)
    with pact.one_pass(), ExitStack() as undo:
        for context in _conditions():
            undo.enter_context(context)
        undo.enter_context(lent(stepper, scale))
        swapped = undo.enter_context(stand_ins(stepper, fp32))
        undo.callback(engine.rest)
        undo.callback(torch.clear_autocast_cache)
        sites = Sites(stepper._model, sys._getframe())
        undo.enter_context(sites.count_calls())
        tracer = Tracer(sites, partial(_name, stepper, batch))
        sandbox = Sandbox(undo, tracer, pact, fp32, sharded)
        for param in roster.everything:
            sandbox.spare(param)
        if sharded:
            undo.push(lambda kind, *_: engine.recover() if kind else None)

        with ExitStack() as forward:
            autocast = stepper._precision.autocast
            for kind in roster.device_types if autocast and not fp32 else ():
                forward.enter_context(torch.autocast(kind, autocast))
            with tracer, sandbox:
                result = loss_fn(_shallow_copy(batch))
        loss, weight = result if isinstance(result, tuple) and len(result) == 2 else (result, 1.0)
        check_loss(loss)
        of_loss = tracer.origin(loss, Site())

        of_gradients: dict[str, Origin] = {}

        def arrived(name: str, gradient: Tensor | None) -> None:
            tracer.paused = True
            if gradient is not None and (origin := tracer.origin(gradient, Site("backward"))):
                of_gradients.setdefault(name, origin)
            tracer.paused = False

        leaves = engine.in_graph(roster.optimized) if isinstance(engine, Sharded) else roster.optimized
        for name, param in zip(roster.names, leaves, strict=True):
            for leaf in {param, swapped.get(param, param)} if param.requires_grad else ():
                undo.enter_context(leaf.register_hook(partial(arrived, name)))
        for stand_in in swapped.values():
            if stand_in.requires_grad:  # or it would take the memory of a second set of gradients
                stand_in.register_post_accumulate_grad_hook(lambda leaf: setattr(leaf, "grad", None))
        for leaf in _leaves(loss):
            sandbox.spare(leaf)

        if loss.requires_grad:
            span = _power_of_two(min(stepper.accumulate, _MAX_SPAN))
            seed = loss.new_full(loss.shape, 1, dtype=torch.float32) * (scale / span)
            with stepper._without_autocast(), tracer:
                seed = seed.to(loss.dtype)  # the scale itself may be too much for an fp16 loss
                sites.in_backward = True
                with sandbox:  # the batch may bring a graph, which its owner still needs
                    torch.autograd.backward(loss, seed, retain_graph=True)
        value = float(loss.detach())
    if weight == 0:
        return Result(loss=value, dropped=True)
    origin = of_loss or min(of_gradients.values(), key=Origin.precedence, default=None)
    return Result(origin, value, tuple(name for name in roster.names if name in of_gradients))


def _conditions() -> Iterator[Any]:
    yield torch.inference_mode(False)
    yield torch.enable_grad()
    yield torch.autograd.set_multithreading_enabled(False)
    yield torch.compiler.set_stance("force_eager")


def _shallow_copy(batch: Any) -> Any:
    """A loss function may take the labels out of its batch, and there are several passes."""
    mutable = isinstance(batch, MutableMapping | list) or dataclasses.is_dataclass(batch)
    return copy.copy(batch) if mutable else batch


def _name(stepper: Stepper, batch: Any, tensor: Tensor) -> tuple[str, str] | None:
    """The cause and the name for a tensor, if it is the batch's or the model's."""
    model, key = stepper._model, memory(tensor)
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


def _leaves(loss: Tensor) -> Iterator[Tensor]:
    waiting, seen = [loss.grad_fn], {None}
    if loss.is_leaf and loss.requires_grad:
        yield loss
    while waiting:
        node: Any = waiting.pop()
        if node not in seen:
            seen.add(node)
            waiting.extend(following for following, _ in node.next_functions)
            if isinstance(leaf := getattr(node, "variable", None), Tensor):
                yield leaf
