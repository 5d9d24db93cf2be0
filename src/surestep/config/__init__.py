"""A stepper from a config."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from surestep.errors import printable_lines
from surestep.optim.precision import Model, as_module
from surestep.stepper import Stepper

__all__ = ["build"]


def build(model: Model, config: Mapping[str, Any] | str | os.PathLike[str]) -> Stepper:
    """Make the groups, optimizer, scheduler and stepper that `config` describes.

    `config` is a mapping or the path of a YAML, TOML or JSON file. Its keys are `Stepper`'s arguments and
    `groups`. A bad one raises a ValueError that names the file and the key, and leaves `model` as it was.
    """
    # Imported here, so that only those who use a config wait for pydantic and the parsers.
    from surestep.config import assembly, files

    model = as_module(model)
    is_file = isinstance(config, str | os.PathLike)
    try:
        content = files.read(Path(config)) if isinstance(config, str | os.PathLike) else config
        return assembly.stepper(model, files.plain(content))
    except ValueError as error:
        message = printable_lines(f"{config if is_file else 'config'}: {error}")  # it may quote the file
        raise ValueError(message) from error.__cause__
