"""Hosts are extras, so each integration first checks that its own is there."""

from __future__ import annotations

from importlib.util import find_spec


def require(module: str, *, extra: str) -> None:
    if find_spec(module) is None:
        raise ImportError(
            f"this integration needs {module}, which is not installed. It comes with surestep's extra "
            f'"{extra}": in a clone, run pip install ".[{extra}]"',
            name=module,
        )
