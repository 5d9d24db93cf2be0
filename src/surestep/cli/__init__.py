"""The `surestep` command."""

import typer

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def main() -> None:
    """Everything between the loss and the new weights in PyTorch training."""
