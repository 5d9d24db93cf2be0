"""Where an operation stands in the user's program: its module, its line, and which pass it belongs to."""

from __future__ import annotations

import os
import sys
from bisect import bisect_right
from collections import Counter
from contextlib import ExitStack
from importlib.resources import files
from types import CodeType, FrameType
from typing import Any, Literal, NamedTuple

import torch
from torch import nn

from surestep.common import names
from surestep.common.torch_private import node_number, running_node

# Frames in these folders are not the user's.
_LIBRARIES = tuple(f"{files(package)}{os.sep}" for package in ("torch", "surestep"))


class Site(NamedTuple):
    phase: Literal["forward", "backward"] = "forward"
    operation: str = ""
    module: str | None = None  # None is the loss function, outside the model
    kind: str = ""  # the module's class
    call: int = 1  # which call of the module it is
    line: str | None = None


class Sites:
    """Reads the place from Python's stack, which also sees a module's helper methods and recomputation.

    A backward pass has no such stack, so its nodes are looked up by their number. They must run on the
    thread that made them.
    """

    def __init__(self, model: nn.Module, top: CodeType) -> None:
        self._modules = {id(module): (name, module) for module, name in names.module_names(model).items()}
        self._tops = top, torch.autograd.backward.__code__, torch.autograd.grad.__code__  # of a pass's stack
        self._calls: Counter[int] = Counter()
        self._numbers: list[int] = []
        self._makers: list[Site] = []
        self.in_backward = False

    def count_calls(self) -> ExitStack:
        hooks = ExitStack()
        for _, module in self._modules.values():
            if not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(
                    module.register_forward_pre_hook(lambda called, _: self._calls.update([id(called)]))
                )
        return hooks

    def here(self, operation: str) -> Site:
        node, frames = running_node(), self._frames()
        if node is None and self.in_backward:
            return Site("backward", operation)
        site = Site(operation=operation) if node is None else self.of(node)
        recomputed = self.in_backward and torch.is_grad_enabled()
        if node is not None and not (recomputed or any(f.f_code.co_name == "forward" for f in frames)):
            return site
        site = site._replace(phase="forward", operation=operation)
        for frame in frames:
            if frame.f_code.co_varnames[:1] == ("self",):
                key = id(frame.f_locals.get("self"))
                if key in self._modules:
                    name, module = self._modules[key]
                    call = self._calls[key] if node is None else 1
                    site = site._replace(module=name, kind=type(module).__name__, call=call)
                    break
        for frame in frames:
            if not frame.f_code.co_filename.startswith(_LIBRARIES):
                site = site._replace(line=f"{frame.f_code.co_filename}:{frame.f_lineno}")
                break
        if not self._numbers or self._numbers[-1] < node_number():
            self._numbers.append(node_number())
            self._makers.append(site)
        return site

    def of(self, node: Any) -> Site:
        """That of a node, which is where the forward pass made it."""
        at = bisect_right(self._numbers, node_number(node))
        return (self._makers[at - 1] if at else Site())._replace(phase="backward", operation=node.name())

    def _frames(self) -> list[FrameType]:
        """From the innermost outwards, up to the start of the pass."""
        frames: list[FrameType] = []
        frame: FrameType | None = sys._getframe(2)  # `here` would come to hold its own frame
        while frame is not None and frame.f_code not in self._tops:
            frames.append(frame)
            frame = frame.f_back
        return frames
