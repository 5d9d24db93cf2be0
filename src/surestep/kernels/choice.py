"""Which back end serves which tensors."""

from __future__ import annotations

import os
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from functools import cache
from importlib import import_module
from itertools import chain
from typing import Any, cast

import torch
from torch import Tensor

from surestep.common.torch_private import is_zero_tensor
from surestep.errors import log_once
from surestep.kernels.backend import Backend
from surestep.kernels.memory import PLAIN_TYPES, Traits, check_storage, traits
from surestep.kernels.records import PLAIN
from surestep.kernels.reference import Reference
from surestep.kernels.table import Shape

REFERENCE: Backend = Reference()

_KERNELS = {"cpu": "cpu", "gpu": "cuda"}  # the kind of device that each compiled back end is for


def forced() -> str:
    return os.environ.get("SURESTEP_BACKEND", "")


def backend(device: torch.device | str | int = "cpu") -> str:
    """The name of the back end that updates the parameters on `device`."""
    try:
        device = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"device={device!r}: not a device; try 'cpu' or 'cuda'") from error
    return backend_for(device).name


def backend_for(device: torch.device) -> Backend:
    return _load(device.type, forced())


@cache
def _load(kind: str, wanted: str) -> Backend:
    if wanted == REFERENCE.name:
        return REFERENCE
    if wanted and wanted not in _KERNELS:
        choices = ", ".join([REFERENCE.name, *_KERNELS])
        raise ValueError(f"SURESTEP_BACKEND={wanted}: no such back end; unset it, or use one of {choices}")
    name = wanted or next((name for name, served in _KERNELS.items() if served == kind), None)
    try:
        if name is None:
            raise ImportError("it has no kernels")
        return cast(Backend, import_module(f"surestep.kernels.{name}").load(kind))
    except ImportError as error:
        if name and wanted and _KERNELS[name] == kind:
            raise RuntimeError(f"SURESTEP_BACKEND={wanted}: that back end cannot load: {error}") from error
        log_once(f"surestep uses its slower reference back end on {kind}: {error}")
        return REFERENCE


def _steps(tensor: Tensor) -> list[tuple[int, int]]:
    return [(stride, size) for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size != 1]


def same_order(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors of one shape keep their elements in the same order in memory."""
    return a.stride() == b.stride() or _steps(a) == _steps(b) or a.numel() == 0


def is_dense(tensor: Tensor) -> bool:
    """Whether the elements fill one run of memory, in any order of dimensions."""
    if tensor.is_contiguous():
        return True
    span = 1
    for stride, size in sorted(_steps(tensor)):
        if stride != span:
            return False
        span *= size
    return True


def _obstacle(tensor: Tensor, first: Tensor, kernels: Backend) -> str | None:
    """Why a kernel cannot read `tensor` as flat memory in the same order as `first`, or None."""
    if type(tensor) not in PLAIN_TYPES:
        return f"tensors of class {type(tensor).__name__}"
    if tensor.layout != torch.strided:
        return "sparse gradients"
    if is_zero_tensor(tensor):
        return "gradients that autograd keeps as a bare zero"
    if tensor.dtype not in PLAIN:
        return f"{tensor.dtype} tensors"
    if tensor.shape != first.shape or tensor.device != first.device:
        return "tensors that differ from their gradient in shape or device"
    if not (is_dense(tensor) and same_order(tensor, first)) or tensor.is_neg():
        return "tensors with gaps, or whose strides differ from their gradient's"
    return kernels.refuses(tensor.dtype)


def serving(*row: Tensor) -> Backend:
    """The back end for one row of a table."""
    kernels = backend_for(row[0].device)
    if kernels is not REFERENCE:
        for tensor in row:
            if obstacle := _obstacle(tensor, row[0], kernels):
                return fall_back(obstacle)
    return kernels


def fall_back(what: str) -> Backend:
    log_once(f"surestep uses its slower reference back end for {what}")
    return REFERENCE


def partition(keys: Iterable[Any]) -> Iterable[tuple[Any, list[int]]]:
    """Each distinct key, in order of appearance, with the positions that have it."""
    members: defaultdict[Any, list[int]] = defaultdict(list)
    for position, key in enumerate(keys):
        members[key].append(position)
    return members.items()


Recent = deque[tuple[Any, Traits, list[Shape]]]  # the last results of `shapes`

_recent: Recent = deque(maxlen=8)


def shapes(*columns: Sequence[Tensor], recent: Recent | None = None) -> list[Shape]:
    """Split rows of tensors into as few tables as can be: one for each back end, device and dtype.

    A caller with many different lists keeps a `recent` for each, or they would push one another out.
    """
    recent = _recent if recent is None else recent
    key, tensors = (forced(), len(columns)), list(chain(*columns))
    candidates = [(known, found) for known_key, known, found in tuple(recent) if known_key == key]
    for known, found in candidates:
        if known.surely_fit(tensors):
            return found
    now = traits(tensors)
    for known, found in candidates:
        if known.fit(tensors, now):
            return found
    for tensor in tensors:
        check_storage(tensor)
    keys = ((serving(*row), row[0].device, row[0].dtype) for row in zip(*columns, strict=True))
    found = [Shape(kind[0], members, columns[0]) for kind, members in partition(keys)]
    recent.appendleft((key, Traits(tensors), found))
    return found
