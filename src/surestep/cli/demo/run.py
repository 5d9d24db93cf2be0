"""The demo from start to end: check the options, train, and show what came of it."""

from __future__ import annotations

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import typer

import surestep
from surestep.cli.bench.contenders import RULES, ours, tuned, usual
from surestep.cli.bench.timing import race, tensors
from surestep.cli.demo.data import Corpus
from surestep.cli.demo.hardware import fast_precision, find_device, slowdown
from surestep.cli.demo.model import ByteTransformer
from surestep.cli.demo.screen import Screen
from surestep.cli.demo.text import python_manual, read_text
from surestep.cli.demo.training import make_stepper, train

ROUNDS = 51


def run(
    path: Path | None,
    steps: int,
    accumulate: int,
    forced_precision: str | None,
    device_name: str,
    seed: int,
    as_json: bool,
) -> None:
    with _ending_on(ValueError, status=2):
        text = python_manual() if path is None else read_text(path)
        device = find_device(device_name)
        backend = surestep.backend(device)
        precision = fast_precision(device) if forced_precision is None else forced_precision
        if (factor := slowdown(precision, device)) > 2:
            Screen(stderr=True).complain(
                "warning",
                f"--precision {precision}: this CPU multiplies such matrices {factor:.0f} times slower than "
                "fp32, so the run may take minutes; leave the option out for a fast one",
            )

    torch.manual_seed(seed)
    corpus = Corpus(text.lines, seed=seed, device=device)
    model = ByteTransformer().to(device)
    stepper = make_stepper(model, steps=steps, precision=precision, accumulate=accumulate)
    reports = train(model, stepper, corpus, steps)

    with _ending_on(surestep.DivergenceError, status=1):
        if as_json:
            for report in reports:
                typer.echo(json.dumps(report.as_dict()))
            return
        screen = Screen()
        screen.facts(
            {
                "text": f"{text.name}, {len(corpus.lines):,} lines",
                "model": f"byte-level transformer, {sum(p.numel() for p in model.parameters()):,} parameters",
                "window": f"{accumulate} x {corpus.batch_size} lines, weighted by their tokens",
                "precision": precision + ("" if forced_precision else ", picked for this hardware"),
                "device": f"{device}, with the {backend} back end",
            }
        )
        start = time.perf_counter()
        screen.losses(screen.follow(reports, steps), seconds=time.perf_counter() - start)

    with stepper.forward():
        screen.sample(model.sample(6, seed=seed))
    screen.times(_time_update(model), ROUNDS)


def _time_update(model: ByteTransformer) -> dict[str, float]:
    """Median milliseconds of each recipe, on its own copy of the parameters and on the same gradients."""
    weights = [param.detach() for param in model.parameters()]
    _, gradients = tensors([weight.shape for weight in weights], torch.float32, weights[0].device)
    recipes = {"surestep": ours, "usual": usual, "tuned": tuned}
    return race({name: make(weights, RULES["adamw"]) for name, make in recipes.items()}, gradients, ROUNDS)


@contextmanager
def _ending_on(kind: type[Exception], status: int) -> Iterator[None]:
    """Such an error is the user's to mend, so it gets one line and no traceback."""
    try:
        yield
    except kind as error:
        Screen(stderr=True).complain("error", str(error))
        raise typer.Exit(status) from None
