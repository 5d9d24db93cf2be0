"""Gradient hooks: the user's look at the true gradient, before it is clipped."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from surestep.common.dtypes import HALF
from surestep.errors import printable
from surestep.optim.gradients import gradients_of, unalias_gradients
from surestep.optim.sums import Sums
from surestep.parallel.shards import local
from surestep.training.parameter_index import ParameterIndex

GradientHook = Callable[[dict[str, Tensor]], object]


class GradientHooks:
    def __init__(self) -> None:
        self._hooks: OrderedDict[int, GradientHook] = OrderedDict()
        self.running = False

    def __bool__(self) -> bool:
        return bool(self._hooks)

    def register(self, hook: GradientHook) -> RemovableHandle:
        if not callable(hook):
            raise ValueError(f"fn={hook!r}: a gradient hook must be callable, with a dict of gradients")
        handle = RemovableHandle(self._hooks)
        self._hooks[handle.id] = hook
        return handle

    @torch.no_grad()
    def run(self, index: ParameterIndex, sums: Sums, factor: float) -> None:
        """Turn what the window holds into true gradients, in at least fp32, and let the hooks edit them.

        Their memory is used again, so a hook that keeps one must copy it.
        """
        unalias_gradients(index.optimized)
        sums.add(p for p in index.optimized if p.dtype in HALF and id(p) not in sums.held)
        sums.widen()
        found = zip(index.names, gradients_of(index.optimized, sums.held), strict=True)
        true = {name: gradient for name, gradient in found if gradient is not None}
        if true and factor != 1:
            torch._foreach_mul_(list(map(local, true.values())), factor)
        for hook in list(self._hooks.values()):
            given = {**true}
            try:
                self.running = True
                hook(given)
            finally:
                self.running = False
            if given.keys() != true.keys():
                raise RuntimeError(
                    "a gradient hook added or removed an entry; it may only change their values"
                )
            for name, gradient in given.items():
                if gradient is true[name]:
                    continue
                if not (isinstance(gradient, Tensor) and gradient.shape == true[name].shape):
                    raise RuntimeError(
                        f"a gradient hook replaced {printable(name)} with something other than a tensor of "
                        f"shape {tuple(true[name].shape)}; edit it in place, with zero_() to cancel it"
                    )
                true[name].copy_(gradient)
