"""`surestep report`: recordings as a page."""

from __future__ import annotations

import os
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from surestep.checkpoint.atomic import replacing
from surestep.cli.terminal import fail, say

if TYPE_CHECKING:
    from surestep.recording.history import History


def report(
    paths: Annotated[
        list[Path],
        typer.Argument(
            metavar="PATH",
            readable=False,
            help="A file that surestep.Recorder wrote, or several to compare.",
        ),
    ],
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            metavar="FILE",
            readable=False,
            help="The page.",
            show_default="PATH as .html; for several, comparison.html beside the first",
        ),
    ] = None,
) -> None:
    """Turn a recorded run into one HTML page that works offline, or compare several."""
    if find_spec("plotly") is None:
        fail(
            'a report needs Plotly, which comes with the extra "report": in a clone, pip install ".[report]"'
        )
    from surestep.recording.charts import COLOURS  # not at the top: the other commands need none of it
    from surestep.recording.page import page
    from surestep.recording.panels import Run
    from surestep.recording.remarks import remarks

    paths = list({os.path.abspath(path): path for path in paths}.values())
    if len(paths) > len(COLOURS):
        fail(f"{len(paths)} runs cannot be told apart in one chart; give at most {len(COLOURS)}")
    runs = list(map(Run, _names(paths), map(_read, paths)))
    several = len(runs) > 1

    output = output or (paths[0].with_name("comparison.html") if several else paths[0].with_suffix(".html"))
    if output.is_dir() or (output.exists() and any(map(output.samefile, paths))):
        fail(
            f"{output} is {'a folder' if output.is_dir() else 'the recording itself'}; give another --output"
        )
    found = [
        remark._replace(title=f"{name}: {remark.title}") if several else remark
        for name, history in runs
        for remark in remarks(history)
    ]
    try:
        with replacing(output) as file:
            file.write(page(runs, found).encode(errors="replace"))
    except (OSError, ValueError) as error:
        fail(f"{output}: {getattr(error, 'strerror', None) or error}; give another --output")
    for remark in found:
        say(f"{remark.level}: {remark.title}. {remark.text}")
    say(f"wrote {output}")


def _read(path: Path) -> History:
    from surestep.recording.history import read

    try:
        return read(path)
    except OSError as error:
        fail(f"{path}: {error.strerror or error}")
    except ValueError as error:
        fail(f"{path} is {error}")


def _names(paths: list[Path]) -> list[str]:
    """The files' names, with as many of their folders as it takes to tell them apart."""
    parts, depth = [Path(os.path.abspath(path)).parts for path in paths], 1
    while len({each[-depth:] for each in parts}) < len(paths):
        depth += 1
    return [Path(*each[-depth:]).as_posix() for each in parts]
