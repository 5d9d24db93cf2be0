"""Running a program over the chunks of a table, on as many threads as torch uses."""

from __future__ import annotations

import os
import threading
from functools import cache, lru_cache
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import prange, types
from numba.extending import intrinsic
from numpy.typing import NDArray

from surestep.kernels.cpu.compiler import PROGRAM, compiled
from surestep.kernels.cpu.lanes import I64, inline
from surestep.kernels.table import CHUNK, Integers, Shape

Doubles = NDArray[np.float64]

_PER_THREAD = 2 * CHUNK  # with fewer elements than this, waking a thread costs more than it saves
_TURN = 8  # chunks that a thread claims at a time, if there are enough for the threads to end together


# Numba's workqueue threads abort when two Python threads launch at once, and its OpenMP threads kill a
# forked child that launches at all.
_lock = threading.Lock()
_forked = False


def _note_fork() -> None:
    global _forked
    _forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


@intrinsic
def _call(_: Any, program: Any, row: Any, start: Any, stop: Any, shared: Any, out: Any) -> Any:
    """Call a program by its address, so that one threaded loop serves them all. Arrays go by address too."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kinds = [context.get_value_type(kind) for kind in PROGRAM.args]
        pairs = zip(values[1:], kinds, strict=True)
        arguments = [value if kind == I64 else builder.inttoptr(value, kind) for value, kind in pairs]
        builder.call(
            builder.inttoptr(values[0], ir.FunctionType(ir.VoidType(), kinds).as_pointer()), arguments
        )
        return context.get_dummy_value()

    return types.void(*[types.int64] * 6), lower


@intrinsic
def _claim(_: Any, counter: Any, amount: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.atomic_rmw(
            "add", builder.inttoptr(values[0], I64.as_pointer()), values[1], "monotonic"
        )

    return types.int64(types.int64, types.int64), lower


@inline
def _address(array: Any) -> Any:
    return np.int64(array.ctypes.data)


@inline
def _work(
    program: int, pointers: Any, chunks: Any, shared: Any, out: Any, backwards: bool, counter: Any
) -> None:
    """Claim chunks until none is left. No result depends on which thread takes which."""
    turn, room = min(_TURN, 1 + len(chunks) // 128), out.nbytes // max(len(chunks), 1)
    while True:
        first = _claim(_address(counter), turn)
        last = min(first + turn, len(chunks))
        if first >= last:
            return
        if backwards:
            first, last = len(chunks) - last, len(chunks) - first
        for k in range(first, last):
            row = _address(pointers) + pointers.strides[0] * chunks[k, 0]
            _call(program, row, chunks[k, 1], chunks[k, 2], _address(shared), _address(out) + room * k)


def _serial(
    program: int, pointers: Any, chunks: Any, shared: Any, out: Any, backwards: bool, threads: int
) -> None:
    _work(program, pointers, chunks, shared, out, backwards, np.zeros(1, np.int64))


def _parallel(
    program: int, pointers: Any, chunks: Any, shared: Any, out: Any, backwards: bool, threads: int
) -> None:
    counter = np.zeros(1, np.int64)
    for _ in prange(threads):
        _work(program, pointers, chunks, shared, out, backwards, counter)


@cache
def _loop(parallel: bool) -> Any:
    table, doubles = types.int64[:, ::1], types.float64[::1]
    signature = types.void(types.int64, table, table, doubles, doubles, types.boolean, types.int64)
    function = _parallel if parallel else _serial
    return compiled(
        function,
        function.__name__,
        lambda cache: numba.njit(signature, cache=cache, nogil=True, parallel=parallel),
    )


_NOTHING = np.zeros(0)


def launch(
    program: Any,
    pointers: Integers,
    shape: Shape,
    shared: Doubles,
    out: Doubles = _NOTHING,
    backwards: bool = False,
) -> None:
    """Run a program on every chunk. Each gets an equal share of `out` to write to."""
    wanted = torch.get_num_threads()
    threads = min(wanted, numba.config.NUMBA_NUM_THREADS, shape.elements // _PER_THREAD)
    job = program.address, pointers, shape.chunks, shared, out, backwards, threads
    if threads < 2 or _forked:
        _loop(False)(*job)
        return
    with _lock:
        # The whole team, even if some of it idles: OpenMP makes threads anew when a team changes size.
        theirs, team = numba.get_num_threads(), min(wanted, numba.config.NUMBA_NUM_THREADS)
        if team != theirs:
            numba.set_num_threads(team)
        try:
            _loop(True)(*job)
        finally:
            if team != theirs:
                numba.set_num_threads(theirs)
            if torch.get_num_threads() != wanted:  # starting Numba's threads resets OpenMP's count
                torch.set_num_threads(wanted)


def for_each_row(
    program: Any, pointers: Integers, shared: Doubles = _NOTHING, out: Doubles = _NOTHING
) -> None:
    _loop(False)(program.address, pointers, _empty_chunks(len(pointers)), shared, out, False, 1)


@lru_cache(maxsize=64)
def _empty_chunks(rows: int) -> Integers:
    chunks = np.zeros((rows, 3), np.int64)
    chunks[:, 0] = np.arange(rows)
    return chunks
