"""`surestep report`: a recording as a page."""

from __future__ import annotations

from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from surestep.checkpoint.atomic import replacing
from surestep.cli.terminal import fail, say


def report(
    path: Annotated[Path, typer.Argument(readable=False, help="A file that surestep.Recorder wrote.")],
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="FILE", readable=False, help="The page.", show_default="PATH, as .html"
        ),
    ] = None,
) -> None:
    """Turn a recorded run into one HTML page that works offline."""
    if find_spec("plotly") is None:
        fail(
            'a report needs Plotly, which comes with the extra "report": in a clone, pip install ".[report]"'
        )
    from surestep.recording.history import read  # not at the top: the other commands need none of it
    from surestep.recording.page import page
    from surestep.recording.remarks import remarks

    try:
        history = read(path)
    except OSError as error:
        fail(f"{path}: {error.strerror or error}")
    except ValueError as error:
        fail(f"{path} is {error}")

    output = output or path.with_suffix(".html")
    if output.is_dir() or (output.exists() and output.samefile(path)):
        fail(
            f"{output} is {'a folder' if output.is_dir() else 'the recording itself'}; give another --output"
        )
    found = remarks(history)
    try:
        with replacing(output) as file:
            file.write(page(path.name, history, found).encode(errors="replace"))
    except (OSError, ValueError) as error:
        fail(f"{output}: {getattr(error, 'strerror', None) or error}; give another --output")
    for remark in found:
        say(f"{remark.level}: {remark.title}. {remark.text}")
    say(f"wrote {output}")
