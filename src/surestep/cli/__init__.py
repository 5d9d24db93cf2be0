"""The `surestep` command."""

import typer

from surestep.cli import demo
from surestep.cli.bench import bench
from surestep.cli.inspect import inspect
from surestep.cli.report import report

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def main() -> None:
    """Everything between the loss and the new weights in PyTorch training."""


app.command()(demo.demo)
app.command()(bench)
app.command()(inspect)
app.command()(report)
