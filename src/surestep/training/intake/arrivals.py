"""Gradients in buckets, as a backward pass makes them. A launch for each tensor would lose to the host."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from surestep.kernels.choice import Recent
from surestep.kernels.table import size_of
from surestep.optim.adapters import Part

# A bucket is full at this share of the elements, within these bounds.
SHARE, LEAST, MOST = 1 / 64, 1 << 18, 1 << 24


class Bucket:
    """Parameters whose gradients arrive together. They usually do in the next pass too, so it is kept."""

    def __init__(self, params: list[Tensor]) -> None:
        self.params = params
        self.recent: Recent = deque(maxlen=2)
        self.parts: dict[int, Part] = {}  # of each optimizer that has been given this bucket, by its number


Take = Callable[[Bucket, list[Tensor]], None]


def _lane(param: Tensor) -> object:
    """A gradient is ready only on the stream that made it, so a bucket holds those of one."""
    return torch.cuda.current_stream(param.device) if param.is_cuda else param.device


class _Filling:
    def __init__(self) -> None:
        self.params: dict[int, Tensor] = {}
        self.gradients: list[Tensor] = []
        self.elements = 0


class Arrivals:
    def __init__(self) -> None:
        self._known: dict[tuple[int, ...], Bucket] = {}

    def __reduce__(self) -> Any:
        return Arrivals, ()

    @contextmanager
    def taking(self, params: Sequence[Tensor], take: Take, singly: bool = False) -> Iterator[None]:
        """In this block the gradients of `params` leave `.grad`, go to `take`, and are freed.

        Reentrant checkpointing may deliver a parameter's gradient in several parts. No bucket has two.
        The hooks last only as long as the block, or they would follow the model into copies and pickles.
        """
        full = 0 if singly else min(max(SHARE * sum(map(size_of, params)), LEAST), MOST)
        known, self._known = self._known, {}
        lanes: dict[object, _Filling] = {}
        lock = threading.Lock()  # each device has its own autograd thread

        def hand_over(filling: _Filling) -> None:
            key = tuple(filling.params)
            bucket = self._known[key] = known.get(key) or Bucket(list(filling.params.values()))
            with torch.no_grad():
                take(bucket, filling.gradients)

        def arrived(param: Tensor) -> None:
            gradient, param.grad = param.grad, None
            if gradient is None:
                return
            lane = _lane(param)
            with lock:
                if lane in lanes and id(param) in lanes[lane].params:
                    hand_over(lanes.pop(lane))
                filling = lanes.get(lane) or lanes.setdefault(lane, _Filling())
                filling.params[id(param)] = param
                filling.gradients.append(gradient.detach())
                filling.elements += param.numel()
                if filling.elements >= full:
                    hand_over(lanes.pop(lane))

        handles = []
        try:
            for param in params:
                handles.append(param.register_post_accumulate_grad_hook(arrived))
            yield
            while lanes:
                hand_over(lanes.popitem()[1])
        finally:
            for handle in handles:
                handle.remove()
