"""`surestep report`: a recording as a page."""

from __future__ import annotations

import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from surestep.checkpoint.atomic import replacing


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
        _fail(
            'a report needs Plotly, which comes with the extra "report": in a clone, pip install ".[report]"'
        )
    from surestep.recording.history import read  # not at the top: the other commands need none of it
    from surestep.recording.page import page
    from surestep.recording.remarks import remarks

    try:
        history = read(path)
    except OSError as error:
        _fail(f"{path}: {error.strerror or error}")
    except ValueError as error:
        _fail(f"{path} is {error}")

    output = output or path.with_suffix(".html")
    if output.is_dir() or (output.exists() and output.samefile(path)):
        _fail(
            f"{output} is {'a folder' if output.is_dir() else 'the recording itself'}; give another --output"
        )
    found = remarks(history)
    try:
        with replacing(output) as file:
            file.write(page(path.name, history, found).encode(errors="replace"))
    except (OSError, ValueError) as error:
        _fail(f"{output}: {getattr(error, 'strerror', None) or error}; give another --output")
    for remark in found:
        typer.echo(_printable(f"{remark.level}: {remark.title}. {remark.text}"))
    typer.echo(_printable(f"wrote {output}"))


def _printable(text: str) -> str:
    """`text` with "?" for whatever would steer the terminal, or is beyond its encoding."""
    harmless = "".join(character if character.isprintable() else "?" for character in text)
    encoding = sys.stdout.encoding or "utf-8"
    return harmless.encode(encoding, "replace").decode(encoding)


def _fail(message: str) -> NoReturn:
    typer.echo(_printable(f"error: {message}"), err=True)
    raise typer.Exit(1)
