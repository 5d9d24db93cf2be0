"""The demo from start to end: check the options, train, and show the results."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path

import torch
import typer

import surestep
from surestep.cli.bench.contenders import RULES, ours, tuned, usual
from surestep.cli.bench.timing import tensors, time_interleaved
from surestep.cli.demo import launch
from surestep.cli.demo.data import Corpus, hold_out
from surestep.cli.demo.hardware import fast_precision, find_device, slowdown
from surestep.cli.demo.model import ByteTransformer
from surestep.cli.demo.resuming import CannotSave, ResumableRun, Stopped
from surestep.cli.demo.screen import Screen
from surestep.cli.demo.text import python_manual, read_text
from surestep.cli.demo.training import evaluate, make_stepper, one_late
from surestep.parallel.ranks import Ranks
from surestep.parallel.shards import is_sharded

OPTIMIZERS = {"adamw": "AdamW", "muon": "Muon for the hidden matrices, AdamW for the rest"}
ROUNDS = 51
HELD_OUT_LINES, VALIDATE_EVERY = 128, 50


def run(
    path: Path | None,
    steps: int,
    accumulate: int,
    optimizer_name: str,
    forced_precision: str | None,
    device_name: str,
    engine: str | None,
    seed: int,
    checkpoint: Path | None,
    record: Path | None,
    as_json: bool,
) -> None:
    with launch.first_rank_printing(), ExitStack() as stack:
        with _exit_on(ValueError, status=2):
            if optimizer_name not in OPTIMIZERS:
                raise ValueError(f"--optimizer {optimizer_name}: unknown; use {' or '.join(OPTIMIZERS)}")
            engine, device = launch.find_engine(engine), find_device(launch.own_device(device_name))
            ranks = stack.enter_context(launch.joined(device))
        _run(
            path,
            steps,
            accumulate,
            optimizer_name,
            forced_precision,
            device,
            engine,
            ranks,
            seed,
            checkpoint,
            record,
            as_json,
        )


def _run(
    path: Path | None,
    steps: int,
    accumulate: int,
    optimizer_name: str,
    forced_precision: str | None,
    device: torch.device,
    engine: str | None,
    ranks: Ranks,
    seed: int,
    checkpoint: Path | None,
    record: Path | None,
    as_json: bool,
) -> None:
    with _exit_on(ValueError, status=2):
        text = python_manual() if path is None else read_text(path)
        backend = surestep.backend(device)
        resumable = ResumableRun(checkpoint, ranks)
        precision = forced_precision
        if precision is None:  # a resumed run keeps its precision, since a new timing might pick another
            precision = resumable.options.get("precision") or ranks.value_of(0, fast_precision(device))
        if (factor := slowdown(precision, device)) > 2:
            Screen(stderr=True).complain(
                "warning",
                f"--precision {precision}: this CPU multiplies such matrices {factor:.0f} times slower than "
                "fp32, so the run may take minutes; leave the option out for a fast one",
            )

    torch.manual_seed(seed)
    lines, held_out = hold_out(text.lines)
    corpus = Corpus(lines, seed=seed, device=device, share=(ranks.rank, ranks.size))
    model = ByteTransformer().to(device)
    wrapped, optimizer, stepped_in = launch.prepare(model, engine, precision, optimizer_name)
    stepper = make_stepper(wrapped, optimizer, steps=steps, precision=stepped_in, accumulate=accumulate)
    options = {
        "text": text.name,
        "steps": steps,
        "accumulate": accumulate,
        "optimizer": optimizer_name,
        "precision": precision,
        "seed": seed,
    }
    with _exit_on(ValueError, status=2):
        if changed := resumable.begin(stepper, options):
            Screen(stderr=True).complain("warning", f"{checkpoint} was saved with {changed}; going on anyway")
        recorder = _recorder(stepper, record, ranks)
    reports = resumable.train(wrapped, stepper, corpus, steps)
    validate = None
    if held_out:
        unseen = Corpus(held_out, batch_size=HELD_OUT_LINES, device=device).batch(0)
        validate = partial(evaluate, wrapped, stepper, unseen)
        reports = _validating(reports, validate, recorder, steps, stepper.updates) if recorder else reports
    if backend == "gpu":
        reports = one_late(reports)

    with (
        _exit_on((surestep.DivergenceError, CannotSave), status=1),
        _exit_when_stopped(),
        recorder or nullcontext(),
    ):
        if as_json:
            for report in reports:
                typer.echo(json.dumps(report.as_dict()))
            return
        screen = Screen()
        screen.facts(
            {
                "text": f"{text.name}, {len(corpus.lines):,} lines"
                + (", and more held out" if validate else ""),
                "model": f"byte-level transformer, {sum(p.numel() for p in model.parameters()):,} parameters",
                "window": f"{accumulate} x {corpus.batch_size} lines, weighted by their tokens",
                "optimizer": OPTIMIZERS[optimizer_name],
                "precision": precision + ("" if forced_precision else ", picked for this hardware"),
                "device": f"{device}, with the {backend} back end",
            }
            | ({"ranks": f"{ranks.size} under {engine}, each with such a window"} if engine else {})
            | ({"resumed": f"{checkpoint}, at update {stepper.updates}"} if resumable.position else {})
            | ({"record": f"{record}, for `surestep report`"} if record else {})
        )
        screen.follow(reports, steps)
        screen.losses(resumable.reports, resumable.seconds, validate() if validate else None)

    weights = [(p.full_tensor() if is_sharded(p) else p).detach() for p in model.parameters()]
    with stepper.forward():
        screen.sample(model.sample(6, seed=seed))
    if ranks.rank == 0:
        screen.times(_time_update(weights), ROUNDS)


def _validating(
    reports: Iterator[surestep.Report],
    validate: Callable[[], float],
    recorder: surestep.Recorder,
    steps: int,
    start: int,
) -> Iterator[surestep.Report]:
    previous = None  # reading the newest report waits for a GPU, so the one before says whether it is due
    for report in reports:
        number = (previous.updates if previous else start) + 1
        if (number in (1, steps) or number % VALIDATE_EVERY == 0) and report.applied:
            recorder.log(val_loss=validate())
        previous = report
        yield report


def _recorder(stepper: surestep.Stepper, path: Path | None, ranks: Ranks) -> surestep.Recorder | None:
    if path is None:
        return None
    with ranks.together():  # only the first rank opens the file
        try:
            return surestep.Recorder(stepper, path)
        except OSError as error:
            raise ValueError(f"--record {path}: {error.strerror or error}") from None


def _time_update(weights: list[torch.Tensor]) -> dict[str, float]:
    """Median milliseconds of each recipe, on its own copy of the parameters and on the same gradients."""
    _, gradients = tensors([weight.shape for weight in weights], torch.float32, weights[0].device)
    recipes = {"surestep": ours, "usual": usual, "tuned": tuned}
    return time_interleaved(
        {name: make(weights, RULES["adamw"]) for name, make in recipes.items()}, gradients, ROUNDS
    )


@contextmanager
def _exit_on(kind: type[Exception] | tuple[type[Exception], ...], status: int) -> Iterator[None]:
    """Exit with one line and no traceback on an error that the user can fix."""
    try:
        yield
    except kind as error:
        Screen(stderr=True).complain("error", str(error))
        raise typer.Exit(status) from None


@contextmanager
def _exit_when_stopped() -> Iterator[None]:
    try:
        yield
    except Stopped as stop:
        Screen(stderr=True).complain("stopped", str(stop))
        raise typer.Exit(stop.status) from None
