"""The `surestep` command."""

from importlib.metadata import version
from typing import Annotated

import typer

from surestep.cli import demo
from surestep.cli.bench import bench
from surestep.cli.inspect import inspect
from surestep.cli.report import report

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"surestep {version('surestep')}")
        raise typer.Exit


@app.callback()
def main(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Everything between the loss and the new weights in PyTorch training."""


app.command()(demo.demo)
app.command()(bench)
app.command()(inspect)
app.command()(report)
