"""The training itself. This is the file to copy from."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

import surestep
from surestep.cli.demo.data import Batch, Corpus
from surestep.cli.demo.model import loss_of

LR, BETAS, WEIGHT_DECAY, CLIP_NORM = 6e-3, (0.9, 0.95), 0.1, 1.0


def make_optimizer(model: nn.Module, name: str = "adamw") -> Optimizer:
    if name == "muon":  # these groups let AdamW's learning rate and weight decay carry over
        return surestep.Muon(surestep.groups.muon(model, WEIGHT_DECAY), lr=LR, adam_betas=BETAS)
    return surestep.AdamW(surestep.groups.no_decay(model, WEIGHT_DECAY), lr=LR, betas=BETAS)


def make_scheduler(optimizer: Optimizer, steps: int) -> LambdaLR:
    """The learning rate warms up over the first tenth, holds, and decays to zero over the second half."""
    return LambdaLR(optimizer, lambda k: min(10 * (k + 1) / steps, 1, 2 * (1 - k / steps)))


def make_stepper(
    model: nn.Module,
    optimizer: Optimizer | None = None,
    *,
    steps: int,
    precision: str | None,
    accumulate: int,
) -> surestep.Stepper:
    optimizer = optimizer or make_optimizer(model)
    scheduler = make_scheduler(optimizer, steps)
    return surestep.Stepper(
        model, optimizer, precision=precision, accumulate=accumulate, clip_norm=CLIP_NORM, scheduler=scheduler
    )


def train(
    model: nn.Module,
    stepper: surestep.Stepper,
    corpus: Corpus,
    steps: int,
    start: int = 0,
    between: Callable[[int], None] = lambda n: None,
) -> Iterator[surestep.Report]:
    """Train from micro-batch `start` until `steps` updates are applied. A skipped one is reported too.

    `between` gets the number of the next micro-batch. That is the place to save, even in an open window.
    """
    n, left = start, 0
    while left or (left := max(steps - stepper.updates, 0)):  # `updates` waits for a GPU, so ask it seldom
        batch = corpus.batch(n)
        with stepper.forward():
            loss = loss_of(model, batch)
        # Lines differ in length. With the sample weight, every token of a window counts the same.
        if report := stepper.step(loss, weight=batch.tokens):
            left -= 1
            yield report
        n += 1
        between(n)


def one_late(reports: Iterable[surestep.Report]) -> Iterator[surestep.Report]:
    """Each report once the next update is queued. Reading the newest would leave a GPU with nothing to do."""
    held: list[surestep.Report] = []
    try:
        for report in reports:
            earlier, held = held, [report]
            yield from earlier
    except Exception:
        yield from held
        raise
    yield from held


@torch.no_grad()
def evaluate(model: nn.Module, stepper: surestep.Stepper, batch: Batch) -> float:
    """The loss on held-out lines. Under `no_grad`, `forward` only sets the precision."""
    with stepper.forward():
        return loss_of(model, batch).item()
