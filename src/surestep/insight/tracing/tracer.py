"""Follows every value that is not finite from the operation that made it.

Such a value is no fault by itself: a mask is full of them. So each tensor that holds one only remembers
its origin, and passes that on to the results that it spoils. What counts is the origin that reaches the loss
or a parameter's gradient.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor

from surestep.common.torch_private import OperationMode, written_arguments
from surestep.insight.tracing.sites import Site, Sites
from surestep.insight.tracing.tensors import Bad, bad_in, extremes, memory, operands

# Their results are uninitialised, or their first argument is overwritten without being read.
_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
_OVERWRITES = {"copy_", "fill_"}
# They are made to take a mask, so whatever goes wrong in them is not the mask's doing.
_TAKES_MASKS = re.compile(r"^(add_?|baddbmm_?)$|attention|softmax_backward")
_EXPONENTIALS = {"exp", "exp2", "expm1", "sinh", "cosh"}


class Origin(NamedTuple):
    cause: str  # as in `Finding`
    site: Site
    bad: Bad
    dtype: torch.dtype
    order: int
    source: str | None = None  # the tensor that held it before the pass
    mask: Site | None = None  # where an infinity came from that was harmless until here
    peak: float | None = None  # of the result, had it been computed in float64

    def depends_on_scale(self) -> bool:
        return self.cause == "overflow" and self.site.phase == "backward"

    def precedence(self) -> tuple[bool, int]:
        """The lowest gets the blame."""
        return self.cause == "unknown", self.order


class Tracer(OperationMode):
    """`name` gives the cause and the name for a tensor that was there before the pass, if it knows them."""

    supports_higher_order_operators = True

    def __init__(self, sites: Sites, name: Callable[[Tensor], tuple[str, str] | None]) -> None:
        super().__init__()
        self._sites, self._name, self._order = sites, name, count()
        self._origins: WeakKeyDictionary[torch.UntypedStorage, Origin] = WeakKeyDictionary()
        self._allocated: WeakSet[torch.UntypedStorage] = WeakSet()
        self._latest: Origin | None = None
        self._paused = False

    @contextmanager
    def pause(self) -> Iterator[None]:
        before, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = before

    def origin(self, tensor: Tensor, site: Site, bad: Bad | None = None) -> Origin | None:
        """That of the values in `tensor` that are not finite, if it has any. `site` is where it is used."""
        bad, key = bad_in(tensor) if bad is None else bad, memory(tensor)
        if not bad or key is None:
            return None
        if key not in self._origins:
            if key in self._allocated and self._latest:  # a kernel that torch does not see has passed it on
                return self._latest
            unnamed = "mask" if bad == Bad.MINUS_INF and key not in self._allocated else "unknown", None
            cause, source = self._name(tensor) or unnamed
            self._origins[key] = Origin(cause, site, bad, tensor.dtype, next(self._order), source)
        return self._origins[key]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.__name__.partition(".")[0]
        if self._paused:
            return func(*args, **kwargs)
        site = self._sites.here(name.strip("_"))
        if only_views(func):
            return func(*args, **kwargs)
        targets = written(func, args, kwargs)
        before = {id(target): target.clone() for target in targets}
        result = func(*args, **kwargs)
        results = operands(*(result if isinstance(result, tuple) else [result]))
        if name in _ALLOCATIONS:
            self._allocated.update(key for key in map(memory, results) if key is not None)
            return result
        outputs = {id(each): each for each in (*results, *targets)}.values()
        if spoilt := [(output, bad) for output in outputs if (bad := bad_in(output))]:
            read = operands(*args[name in _OVERWRITES :], *(v for k, v in kwargs.items() if k != "out"))
            found = [(each, bad_in(before.get(id(each), each))) for each in read]
            inputs = [(origin, bad) for each, bad in found if (origin := self.origin(each, site, bad))]
            for output, bad in spoilt:
                fills = bad == Bad.MINUS_INF and _has_constant(args, kwargs)
                origin = None if fills else self._inherited(inputs, name, site, bad, output.dtype)
                if origin is None:
                    cause, peak = _cause(func, args, kwargs, before, name, bad)
                    origin = Origin(cause, site, bad, output.dtype, next(self._order), peak=peak)
                    self._latest = self._latest if cause == "mask" else origin
                if (key := memory(output)) is not None:
                    self._origins[key] = origin
        return result

    def _inherited(
        self, inputs: Sequence[tuple[Origin, Bad]], name: str, site: Site, bad: Bad, dtype: torch.dtype
    ) -> Origin | None:
        """The origin for a result, or None if its inputs do not account for it."""
        if not inputs:
            return None

        def harmless(origin: Origin, held: Bad) -> bool:
            return held == Bad.MINUS_INF or (origin.cause == "mask" and origin.mask is None)

        if bad == Bad.MINUS_INF:  # whatever else an input held is gone
            inputs = [each for each in inputs if each[1] == bad] or inputs
        origin, held = min(inputs, key=lambda each: (harmless(*each), each[0].precedence()))
        if not harmless(origin, held) or bad in held:
            return origin
        if _TAKES_MASKS.search(name):
            return origin if origin.cause in ("overflow", "weight") else None
        if origin.cause in ("mask", "buffer") or "softmax" in name:
            return Origin("mask", site, bad, dtype, next(self._order), origin.source, origin.site)
        return origin


def only_views(func: Any) -> bool:
    """Whether it neither computes nor writes any value."""
    return getattr(func, "is_view", False) or torch.Tag.inplace_view in getattr(func, "tags", ())


def written(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    places = written_arguments(func) if hasattr(func, "tags") else []  # a higher-order one has no schema
    return operands(*(args[at] if at < len(args) else kwargs.get(name) for at, name in places))


def _has_constant(args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether it was given a number that is not finite, as `masked_fill` is."""
    return any(isinstance(each, float) and not math.isfinite(each) for each in (*args, *kwargs.values()))


def _cause(
    func: Any, args: Any, kwargs: dict[str, Any], before: dict[int, Tensor], name: str, bad: Bad
) -> tuple[str, float | None]:
    """Why finite inputs gave a result that is not. It is an overflow if float64 would have held it."""
    if _has_constant(args, kwargs):
        return "undefined" if bad == Bad.NAN else "mask", None

    def wide(value: Any, on_cpu: bool) -> Any:
        if isinstance(value, list | tuple):
            return [wide(each, on_cpu) for each in value]
        if isinstance(value, Tensor):
            value = before.get(id(value), value)
            value = value.cpu() if on_cpu else value
            return value.double() if value.is_floating_point() else value
        if isinstance(value, torch.device) and on_cpu:
            return torch.device("cpu")
        return torch.float64 if isinstance(value, torch.dtype) and value.is_floating_point else value

    if torch.Tag.nondeterministic_seeded in getattr(func, "tags", ()):  # it would draw again
        return "overflow", None
    for on_cpu in False, True:  # MPS has no float64
        with suppress(RuntimeError, TypeError, ValueError):  # no such kernel, or no memory for it
            options = {key: wide(value, on_cpu) for key, value in kwargs.items()}
            first, *_ = operands(func(*wide(args, on_cpu), **options))
            break
    else:
        return "undefined" if bad == Bad.NAN else "overflow", None
    if bad_in(first) & (bad | Bad.NAN | Bad.INF):  # a -inf beside the fault is a mask's
        return "overflow" if name.strip("_") in _EXPONENTIALS else "undefined", None
    return "overflow", max(map(abs, extremes(first.nan_to_num(neginf=0))))
