"""`surestep demo`: train a small transformer on real text. `training.py` is the part to learn from."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer


def demo(
    text: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", readable=False, help="A text file to learn.", show_default="Python's manual"
        ),
    ] = None,
    steps: Annotated[int, typer.Option(min=1, metavar="N", help="Updates to apply.")] = 500,
    accumulate: Annotated[int, typer.Option(min=1, metavar="N", help="Micro-batches in each update.")] = 2,
    optimizer: Annotated[str, typer.Option(metavar="NAME", help="adamw or muon.")] = "adamw",
    precision: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="fp32; or bf16 or fp16, followed by -mixed, -weights or -true.",
            show_default="one that is fast here",
        ),
    ] = None,
    device: Annotated[str, typer.Option(metavar="NAME", help="cpu, cuda or cuda:N.")] = "cpu",
    engine: Annotated[
        str | None, typer.Option(metavar="NAME", help="Under torchrun: ddp or fsdp2.", show_default="ddp")
    ] = None,
    seed: Annotated[
        int, typer.Option(min=0, max=2**32 - 1, metavar="N", help="Of the weights, batches and sample.")
    ] = 0,
    checkpoint: Annotated[
        Path | None,
        typer.Option(
            metavar="PATH", readable=False, help="Save here on Ctrl-C or SIGTERM, and go on from here."
        ),
    ] = None,
    record: Annotated[
        Path | None,
        typer.Option(metavar="FILE", readable=False, help="Record the run here, for `surestep report`."),
    ] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print only the reports, one JSON object on each line.")
    ] = False,
) -> None:
    """Train a small byte-level transformer on real text, in under a minute."""
    from surestep.cli.demo.run import run  # not at the top: --help needs none of it

    run(
        text,
        steps,
        accumulate,
        optimizer.lower(),
        precision,
        device,
        engine,
        seed,
        checkpoint,
        record,
        as_json,
    )
