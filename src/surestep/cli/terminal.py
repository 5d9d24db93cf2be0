"""Printing lines that quote a file."""

from __future__ import annotations

import sys
from typing import NoReturn

import typer

from surestep.errors import printable


def say(line: str, err: bool = False) -> None:
    typer.echo(printable(line, (sys.stderr if err else sys.stdout).encoding or "utf-8"), err=err)


def fail(message: str) -> NoReturn:
    say(f"error: {message}", err=True)
    raise typer.Exit(1) from None
