"""Compiling kernels with Numba: each once per machine, through its disk cache."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba import types
from numba.core.registry import cpu_target

from surestep.errors import log_once

_DOUBLES = types.CPointer(types.float64)
PROGRAM = types.void(types.CPointer(types.int64), types.int64, types.int64, _DOUBLES, _DOUBLES)


def target() -> tuple[str, str, str]:
    """The triple, CPU and features that Numba compiles for."""
    triple, cpu, features = cpu_target.target_context.codegen().magic_tuple()
    return triple, cpu, features


@cache
def _fingerprint() -> str:
    """A hash of all of `kernels/`: Numba notices edits to a kernel's own file, but not to what it calls."""
    digest = hashlib.sha256(repr(target()).encode())
    for source in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


def compiled(function: Any, name: str, decorator: Callable[..., Any]) -> Any:
    """Compile `function` with `decorator(cache=...)`, or load it from the cache.

    Numba names a cache file after its function. A name for each variant keeps processes that fill the
    cache at the same moment from writing different kernels to one file.
    """
    function.__name__ = function.__qualname__ = f"{name}_{_fingerprint()}"
    try:
        return decorator(cache=True)(function)
    except Exception as error:  # no folder to write to, a full disk, a damaged file
        kernel = decorator(cache=False)(function)
        log_once(
            f"surestep cannot use Numba's cache ({type(error).__name__}), so every process compiles its "
            "kernels anew; set NUMBA_CACHE_DIR to an empty folder that it may write to"
        )
        return kernel


def program(function: Callable[..., None], name: str) -> Any:
    return compiled(function, name, lambda cache: numba.cfunc(PROGRAM, cache=cache, error_model="numpy"))
