"""The CPU back end: Numba kernels on the tensors' own memory."""

from __future__ import annotations

import math

import numba
import numpy as np
import torch
from torch import Tensor

from surestep.kernels.backend import Partials
from surestep.kernels.choice import fall_back
from surestep.kernels.cpu import programs, wholes
from surestep.kernels.cpu.compiler import target
from surestep.kernels.cpu.formats import NARROW
from surestep.kernels.cpu.launcher import for_each_row, launch
from surestep.kernels.records import GRADIENT, PLAIN, SUMS, Clip, Decision, Layout
from surestep.kernels.reference import Reference
from surestep.kernels.table import Table, doubles
from surestep.kernels.tracing.formula import Groups


class CPU(Reference):
    """Deciding and restoring touch only a few numbers, so they are the reference's."""

    name = "cpu"

    def __init__(self) -> None:
        triple, _, features = target()
        self._converts_fp16 = not triple.startswith(("x86", "i686")) or "+f16c" in features.split(",")

    def refuses(self, dtype: torch.dtype) -> str | None:
        return "fp16 on a CPU without F16C" if dtype == torch.float16 and not self._converts_fp16 else None

    def measure(self, table: Table, factor: float | Tensor, clip: Clip) -> Partials:
        if clip.norm_type not in programs.NORMS:
            return fall_back(f"norms with norm_type={clip.norm_type:g}").measure(table, factor, clip)
        clamped = clip.value < math.inf and clip.norm < math.inf
        program = programs.measure(PLAIN[table.column(GRADIENT)[0].dtype], clip.norm_type, clamped)
        sums = np.empty((len(table.shape.chunks), 2))
        limit = np.array([clip.value / float(factor)])
        # Backwards, so that the update starts on the gradients that the cache still holds.
        launch(program, table.pointers(), table.shape, limit, sums.reshape(-1), backwards=True)
        return Partials(torch.from_numpy(sums), table.shape.owners)

    def apply(
        self, table: Table, layout: Layout, groups: Groups, decision: Tensor, ema_rate: float = 0.0
    ) -> None:
        by = Decision.read(decision)
        if by.reason:
            return
        clamps = not layout.stochastic or by.limit < math.inf
        program, pointers = programs.apply(layout, clamps), table.pointers()
        shared = doubles([by.multiplier, by.limit, ema_rate, *layout.formula.rows(groups)])
        if layout.weight in NARROW:  # `carried` counts on NaNs whose low bits are 0
            shared[np.isnan(shared)] = math.nan
        for_each_row(programs.count_step(), pointers)
        launch(program, pointers, table.shape, shared)

    def average(self, table: Table, weight: str, decision: Tensor, ema_rate: float) -> None:
        if not Decision.read(decision).reason:
            launch(programs.average(weight), table.pointers(), table.shape, np.array([ema_rate]))

    def constants(self, table: Table, layout: Layout, groups: Groups) -> Tensor:
        found = np.empty((len(table.shape.members), len(layout.formula.constants)))
        program, rows = wholes.constants(layout.formula, len(table.columns)), layout.formula.rows(groups)
        for_each_row(program, table.pointers(), doubles(rows), found.reshape(-1))
        return torch.from_numpy(found)

    def add_up(
        self, table: Table, layout: Layout, stage: int, constants: Tensor, decision: Tensor
    ) -> Partials:
        by, shape = Decision.read(decision), table.shape
        sums = np.zeros((len(shape.chunks), len(layout.formula.sums(stage))))
        shared = np.concatenate([(by.multiplier, by.limit), constants.numpy().ravel()])
        if not by.reason:
            program = wholes.add_up(layout, len(table.columns), stage)
            launch(program, table.pointers(), shape, shared, sums.reshape(-1))
        return Partials(torch.from_numpy(sums), shape.owners)

    def add(self, table: Table, factor: float | Tensor) -> None:
        program = programs.add(PLAIN[table.column(GRADIENT)[0].dtype], SUMS[table.column(1)[0].dtype])
        launch(program, table.pointers(), table.shape, np.array([float(factor)]))


def load(kind: str) -> CPU:
    if kind != "cpu":
        raise ImportError("the cpu back end serves only the CPU")
    if numba.config.DISABLE_JIT:
        raise ImportError("NUMBA_DISABLE_JIT is set")
    return CPU()
