"""The GPU back end: Triton kernels that the host queues, and never waits for."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from surestep.common.scalars import Arithmetic, Number
from surestep.common.transfer import refuse_capture, send
from surestep.kernels.backend import Partials
from surestep.kernels.choice import fall_back, forced, partition
from surestep.kernels.gpu import common, norms, updates, wholes
from surestep.kernels.gpu.codegen import code_for, terms_for
from surestep.kernels.gpu.launcher import INTERPRETED, POINTERS, Kernel, stream_of
from surestep.kernels.gpu.probe import check_cards
from surestep.kernels.gpu.scalars import traced
from surestep.kernels.memory import PLAIN_TYPES
from surestep.kernels.records import GRADIENT, NO_LIMIT, PLAIN, SUMS, Clip, Decision, Layout, SpikeLimit
from surestep.kernels.table import CHUNK, Integers, Shape, Table, addresses, doubles, size_of
from surestep.kernels.tracing.formula import Formula, Groups

_NORMS = {2.0: "2", 1.0: "1", math.inf: "inf"}
_BLOCK: int = common.BLOCK.value

# For `restore`: the integer as wide as a dtype, and the bits of its exponent.
_BITS = {
    torch.int64: (tl.int64, 0),
    torch.float64: (tl.int64, 0x7FF << 52),
    torch.float32: (tl.int32, 0xFF << 23),
    torch.bfloat16: (tl.int16, 0xFF << 7),
    torch.float16: (tl.int16, 0x1F << 10),
}


@cache
def _measuring(gradient: str, norm: str) -> Kernel:
    return Kernel(norms.measure, gradient, norm, warps=8, fma=True)  # or the squares would need registers too


@cache
def _deciding(norm: str) -> Kernel:
    return Kernel(norms.decide, norm, warps=16)


@cache
def _applying(layout: Layout, columns: int) -> tuple[Kernel, Kernel]:
    formula, formats = layout.formula, (layout.gradient, layout.weight, layout.moments)
    code = code_for(formula)
    return (
        Kernel(updates.prepare, columns, len(formula.fields), code.prepare),
        Kernel(updates.apply, *formats, code.update, len(formula.constants), layout.stochastic),
    )


@cache
def _averaging(weight: str) -> Kernel:
    return Kernel(updates.average, weight)


@cache
def _working_out(formula: Formula, columns: int) -> Kernel:
    return Kernel(wholes.work_out, columns, len(formula.fields), code_for(formula).prepare)


@cache
def _adding_up(layout: Layout, columns: int, stage: int) -> Kernel:
    formula, formats = layout.formula, (layout.gradient, layout.weight, layout.moments)
    return Kernel(wholes.add_up, columns, *formats, terms_for(formula, stage).terms, len(formula.constants))


@cache
def _adding(gradient: str, into: str) -> Kernel:
    return Kernel(updates.add, gradient, into)


@cache
def _restoring(dtype: torch.dtype) -> Kernel:
    return Kernel(updates.restore, *_BITS[dtype])


def _blocks(shape: Shape) -> int:
    """Every chunk has a program for each block that it could hold, but for the last."""
    if not len(shape.chunks):
        return 0
    _, start, stop = shape.chunks[-1].tolist()
    return -(-((len(shape.chunks) - 1) * CHUNK + int(stop - start)) // _BLOCK)


def _upload(array: Integers, device: torch.device) -> Tensor:
    refuse_capture()
    return send(torch.from_numpy(array), device)


def _on_device(value: object) -> bool:
    """Whether reading it would mean waiting. To the interpreter, the CPU is the device."""
    return isinstance(value, Tensor) and (INTERPRETED or not value.is_cpu)


def _number(value: float | Tensor, device: torch.device) -> float | Tensor:
    return send(value, device) if isinstance(value, Tensor) and _on_device(value) else float(value)


def _with_options(pointers: Integers, values: list[float], device: torch.device) -> Tensor:
    """A table followed by rows of float64, in one copy. Options on a device are filled in there."""
    on_device: dict[int, Any] = {}
    if any(issubclass(kind, Tensor) for kind in set(map(type, values))):
        on_device = {at: value for at, value in enumerate(values) if _on_device(value)}
        values = [0.0 if at in on_device else float(value) for at, value in enumerate(values)]
    parts = pointers.ravel(), doubles(values).view(np.int64), np.fromiter(on_device, np.int64)
    table = _upload(np.concatenate(parts), device)
    if on_device:
        _, options, places = table.split(list(map(len, parts)))
        found = torch.cat([send(value.detach(), device).view(1) for value in on_device.values()])
        options.view(torch.float64)[places] = found.double()
    return table


def _with_rows(table: Table, formula: Formula, groups: Groups) -> Tensor:
    """A table followed by the formula's rows. The wholes are on the device, and are filled in there."""
    pointers, numbers = table.pointers(), formula.option_rows(groups)
    uploaded = _with_options(pointers, numbers, table.shape.device)
    if groups.wholes is not None and formula.wholes:
        rows = uploaded[pointers.size :][: len(numbers)].view(torch.float64).view(len(pointers), -1)
        rows[:, -len(formula.wholes) :] = groups.wholes
    return uploaded


def _restorable(buffer: Tensor, saved: Tensor) -> tuple[torch.device, torch.dtype | None]:
    """A pair's device, and its dtype if the kernel can run on it."""
    plain = type(buffer) in PLAIN_TYPES and buffer.is_contiguous() and saved.is_contiguous()
    alike = buffer.nbytes == saved.nbytes and buffer.dtype == saved.dtype and buffer.device == saved.device
    return buffer.device, buffer.dtype if plain and alike and buffer.dtype in _BITS else None


class GPU:
    name = "gpu"
    defers = True

    def __init__(self, kind: str) -> None:
        self._kind = kind
        self._uploaded: WeakKeyDictionary[Shape, tuple[int, Tensor]] = WeakKeyDictionary()

    def refuses(self, dtype: torch.dtype) -> str | None:
        return None

    def _chunks(self, shape: Shape) -> Tensor:
        """A shape's chunks on its device. A new stream uploads them again, or it might read them early."""
        stream, known = stream_of(shape.device), self._uploaded.get(shape)
        if known is None or known[0] != stream:
            known = self._uploaded[shape] = stream, _upload(shape.chunks, shape.device)
        return known[1]

    def measure(self, table: Table, factor: float | Tensor, clip: Clip) -> Partials:
        if clip.norm_type not in _NORMS:
            return fall_back(f"norms with norm_type={clip.norm_type:g}").measure(table, factor, clip)
        shape, device = table.shape, table.shape.device
        pointers = _upload(table.pointers()[:, GRADIENT].copy(), device)
        sums = torch.empty(len(shape.chunks), 2, dtype=torch.float64, device=device)
        clamped = clip.value < math.inf and clip.norm < math.inf
        limit = (_number(factor, device), float(clip.value)) if clamped else (None, None)
        kernel = _measuring(PLAIN[table.column(GRADIENT)[0].dtype], _NORMS[clip.norm_type])
        kernel.launch(device, len(shape.chunks), self._chunks(shape), pointers, sums, *limit)
        return Partials(sums, shape.owners)

    def decide(
        self,
        sums: Sequence[Tensor],
        factor: float | Tensor,
        veto: int | Tensor,
        clip: Clip,
        spike: SpikeLimit = NO_LIMIT,
    ) -> Tensor:
        places = (t.device for t in (factor, *sums) if isinstance(t, Tensor) and t.device.type == self._kind)
        device = next(places, None) or torch.empty(0, device=self._kind).device
        parts = [send(part, device) for part in sums] or [torch.empty(0, dtype=torch.float64, device=device)]
        joined = parts[0].contiguous() if len(parts) == 1 else torch.cat(parts)
        decision = torch.empty(len(Decision._fields), dtype=torch.float64, device=device)
        numbers = _number(factor, device), _number(veto, device), *map(float, clip)
        limit = [_number(each, device) for each in spike] if spike.norm < math.inf else [None] * len(spike)
        kernel = _deciding(_NORMS.get(clip.norm_type, "other"))
        kernel.launch(device, 1, joined, joined.shape[0], decision, *numbers, *limit)
        return decision

    def apply(
        self, table: Table, layout: Layout, groups: Groups, decision: Tensor, ema_rate: float = 0.0
    ) -> None:
        shape, device, count = table.shape, table.shape.device, len(table.shape.members)
        pointers = _with_rows(table, layout.formula, groups)
        decision, width = send(decision, device), updates.SHARED.value + len(layout.formula.constants)
        constants = torch.empty(count, width, dtype=torch.float32, device=device)
        prepare, update = _applying(layout, len(table.columns))
        prepare.launch(device, -(-count // updates.ROWS.value), pointers, count, decision, constants)
        rate = ema_rate if layout.averaged else None
        update.launch(device, _blocks(shape), self._chunks(shape), pointers, decision, constants, rate)

    def average(self, table: Table, weight: str, decision: Tensor, ema_rate: float) -> None:
        shape, device = table.shape, table.shape.device
        arguments = self._chunks(shape), _upload(table.pointers(), device), send(decision, device), ema_rate
        _averaging(weight).launch(device, _blocks(shape), *arguments)

    def constants(self, table: Table, layout: Layout, groups: Groups) -> Tensor:
        formula, device, count = layout.formula, table.shape.device, len(table.shape.members)
        found = torch.empty(count, len(formula.constants), dtype=torch.float32, device=device)
        kernel = _working_out(formula, len(table.columns))
        kernel.launch(
            device, -(-count // updates.ROWS.value), _with_rows(table, formula, groups), count, found
        )
        return found

    def add_up(
        self, table: Table, layout: Layout, stage: int, constants: Tensor, decision: Tensor
    ) -> Partials:
        shape, device = table.shape, table.shape.device
        size = len(shape.chunks), CHUNK // _BLOCK, len(layout.formula.sums(stage))
        sums = torch.zeros(size, dtype=torch.float64, device=device)
        arguments = (
            self._chunks(shape),
            _upload(table.pointers(), device),
            send(decision, device),
            constants,
            sums,
        )
        _adding_up(layout, len(table.columns), stage).launch(device, _blocks(shape), *arguments)
        return Partials(sums.sum(1), shape.owners)

    def add(self, table: Table, factor: float | Tensor) -> None:
        shape, device = table.shape, table.shape.device
        pointers = _upload(table.pointers(), device)
        kernel = _adding(PLAIN[table.column(GRADIENT)[0].dtype], SUMS[table.column(1)[0].dtype])
        kernel.launch(device, _blocks(shape), self._chunks(shape), pointers, _number(factor, device))

    def compute(
        self, function: Arithmetic, numbers: Sequence[Number], device: torch.device
    ) -> tuple[Number, ...]:
        if not all(type(each) in PLAIN_TYPES for each in numbers if isinstance(each, Tensor)):
            return fall_back("a loss of a tensor subclass").compute(function, numbers, device)
        kernel, sources = traced(function, len(numbers))
        given = [_number(each, device) for each in numbers]
        unknown = {at for at, each in enumerate(given) if isinstance(each, Tensor)}
        found = torch.empty(len(sources), dtype=torch.float64, device=device)
        readable = (x.double() if isinstance(x, Tensor) and x.dtype not in POINTERS else x for x in given)
        kernel.launch(device, 1, found, *readable)
        known = function(*(math.nan if at in unknown else each for at, each in enumerate(given)))
        results = zip(sources, found.unbind(), known, strict=True)
        return tuple(theirs if source & unknown else ours for source, theirs, ours in results)

    def restore(self, buffers: Sequence[Tensor], saved: Sequence[Tensor], decision: Tensor) -> None:
        for (device, dtype), members in partition(map(_restorable, buffers, saved)):
            own, before = [buffers[at] for at in members], [saved[at] for at in members]
            if dtype is None:
                skipped = send(decision, device)[0] != 0
                for buffer, old in zip(own, before, strict=True):
                    buffer.copy_(torch.where(buffer.isfinite() & ~skipped, buffer, old))
                continue
            rows = np.array([addresses(own), addresses(before), list(map(size_of, own))], np.int64).T.copy()
            _restoring(dtype).launch(device, len(rows), _upload(rows, device), send(decision, device))


def load(kind: str) -> GPU:
    """The tables hold bare addresses, so whatever runs the kernels must share the tensors' memory."""
    if INTERPRETED and kind != "cpu":
        raise ImportError("TRITON_INTERPRET is set, and the interpreter can reach only the CPU's memory")
    if INTERPRETED:
        return GPU(kind)
    if kind != "cuda":
        raise ImportError("the gpu back end serves only CUDA, or the CPU with TRITON_INTERPRET=1")
    if not torch.cuda.is_available():
        raise ImportError("there is no GPU")
    if torch.version.hip and forced() != GPU.name:
        raise ImportError("its kernels have never run on ROCm; set SURESTEP_BACKEND=gpu to try them")
    check_cards()
    return GPU(kind)
