"""Writing Python source, and loading it as a module that Numba and Triton can compile. No file is written."""

from __future__ import annotations

import hashlib
import linecache
import sys
from collections.abc import Iterable
from functools import cache
from types import ModuleType


def indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def tuple_source(items: Iterable[str]) -> str:
    return f"({', '.join(items)},)"


def function_source(signature: str, body: Iterable[str]) -> str:
    return "\n".join([f"def {signature}:", *indented(body), ""])


@cache
def module_from(source: str) -> ModuleType:
    """Named after a hash of its source, so that disk caches find it in any process, and notice any edit.

    `inspect.getsource` shows its functions.
    """
    module = ModuleType(f"surestep_rule_{hashlib.sha256(source.encode()).hexdigest()[:16]}")
    filename = f"<{module.__name__}>"
    linecache.cache[filename] = len(source), None, source.splitlines(keepends=True), filename  # for Triton
    sys.modules[module.__name__] = module  # Numba's cache key then holds the name, and not the objects
    exec(compile(source, filename, "exec"), vars(module))
    return module
