"""Trainers are optional dependencies, so each integration first checks that its own is installed."""

from __future__ import annotations

from importlib.util import find_spec

# mmcv 1.x has no wheel, and its build imports what later releases of setuptools have dropped.
_FIRST = {"mmcv": 'pip install "setuptools<81" wheel && pip install --no-build-isolation "mmcv<2" && '}


def require(module: str, *, extra: str) -> None:
    if find_spec(module) is None:
        raise ImportError(
            f"this integration needs {module}, which is not installed. It comes with surestep's extra "
            f'"{extra}": in a clone, run {_FIRST.get(extra, "")}pip install ".[{extra}]"',
            name=module,
        )
