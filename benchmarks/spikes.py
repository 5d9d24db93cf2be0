"""What the spike guard and quarantine are worth, beside OLMo's rule and ZClip, and how often each is wrong.

`python benchmarks/spikes.py FOLDER` trains the runs that FOLDER lacks, on one thread, then prints the tables
of docs/spikes.md. It needs zclip, and scikit-learn for its handwritten digits.
"""

import argparse
import json
import logging
import random
from functools import cache, partial
from itertools import pairwise
from pathlib import Path
from statistics import mean

import numpy as np
import torch
import torch.nn.functional as F
from quality import Digits
from torch import nn

import surestep
from surestep.cli.demo.data import PADDING, Corpus, hold_out
from surestep.cli.demo.model import ByteTransformer
from surestep.cli.demo.text import python_manual
from surestep.cli.demo.training import CLIP_NORM, LR, make_optimizer

SEEDS = range(3)
WIDTH, DEPTH = 48, 1  # half the demo's, so that the thirty runs take minutes
WINDOWS, PLANTED = 500, 33
FIRST_PLANTED = 70  # after every rule's warm-up
UPDATES = 1000  # of each small task


class MeanAndSigma:
    """OLMo's rule: skip a loss or a norm 6 deviations above the mean of the last 128, skipped ones too."""

    def __init__(self):
        self.seen = []

    def alarms(self, loss, norm):
        earlier = list(zip(*self.seen[-128:], strict=True))
        self.seen.append((loss, norm))
        if len(self.seen) < 64:
            return False
        return any(
            now > np.mean(old) + 6 * np.std(old, ddof=1)
            for now, old in zip((loss, norm), earlier, strict=True)
        )


# The demo's transformer, with two micro-batches in a window


@cache
def manual():
    return hold_out(python_manual().lines)


def random_bytes(batch, draw):
    """Lines of the same lengths, as from a binary file."""
    text = torch.randint(
        256, batch.inputs.shape, generator=torch.Generator().manual_seed(draw.getrandbits(32))
    )
    return with_text(batch, text)


def shuffled_words(batch, draw):
    """Nonsense that looks like the data."""
    text = batch.targets.clamp(min=0)
    for row, targets in zip(text, batch.targets, strict=True):
        words = bytes(targets[targets != PADDING][:-1].tolist()).split(b" ")
        line = b" ".join(draw.sample(words, len(words)))
        row[: len(line)] = torch.tensor(list(line))
    return with_text(batch, text)


def with_text(batch, text):
    real, inputs = batch.targets != PADDING, batch.inputs.clone()
    inputs[:, 1:] = torch.where(real[:, 1:], text[:, :-1], inputs[:, 1:])
    return batch._replace(inputs=inputs, targets=torch.where(real, text, PADDING))


def text_windows(seed, corruption):
    """The windows, and for each that has a corrupt micro-batch its place."""
    corpus, draw = Corpus(manual()[0], seed=seed), random.Random(seed)
    windows = [[corpus.batch(2 * n), corpus.batch(2 * n + 1)] for n in range(WINDOWS)]
    numbers = draw.sample(range(FIRST_PLANTED, WINDOWS), PLANTED) if corruption else []
    planted = {n: draw.randrange(2) for n in numbers}
    for n, place in planted.items():
        windows[n][place] = corruption(windows[n][place], draw)
    return windows, planted


def with_stepper(model, optimizer, spikes=False, quarantine=False):
    """Each contender is a function that trains on a window, and says whether it raised an alarm."""
    stepper = surestep.Stepper(model, optimizer, accumulate=2, clip_norm=CLIP_NORM, spikes=spikes)

    def train(window):
        found = []
        (report,) = stepper.run(
            window,
            lambda batch: (model.loss(batch), batch.tokens),
            quarantine=found.append if quarantine else None,
        )
        return bool(found) or not report.applied, report.loss, report.grad_norm

    return train


def backward(model, window):
    model.zero_grad()
    loss = sum(model.loss(batch) * batch.tokens for batch in window) / sum(each.tokens for each in window)
    loss.backward()
    return loss.item()


def with_mean_and_sigma(model, optimizer):
    rule = MeanAndSigma()

    def train(window):
        loss, norm = backward(model, window), nn.utils.clip_grad_norm_(model.parameters(), CLIP_NORM).item()
        if not (alarm := rule.alarms(loss, norm)):
            optimizer.step()
        return alarm, loss, norm

    return train


def with_zclip(model, optimizer):
    from zclip import ZClip

    rule, watcher = ZClip(max_grad_norm=CLIP_NORM), ZClipAlarms()

    def train(window):
        loss, norm = backward(model, window), rule.step(model)
        optimizer.step()
        return watcher.alarms(loss, norm), loss, norm

    return train


class ZClipAlarms:
    """Whether ZClip would clip a norm below what it is, leaving aside its fixed bound."""

    def __init__(self):
        from zclip import ZClip

        self.rule, self.model = ZClip(max_grad_norm=None), nn.ParameterList([torch.zeros(1)])

    def alarms(self, loss, norm):
        gradient = self.model[0].grad = torch.tensor([norm])
        before = gradient.item()
        self.rule.step(self.model)
        return gradient.item() < before


def transformer(seed, contender=with_stepper, corruption=None, left_out=False, lr=LR):
    """Every contender sees the same windows, each at the demo's rate for its number."""
    torch.manual_seed(seed)
    model = ByteTransformer(WIDTH, DEPTH)
    optimizer, (windows, planted) = make_optimizer(model), text_windows(seed, corruption)
    train, rows = contender(model, optimizer), []
    for n, window in enumerate(windows):
        for group in optimizer.param_groups:
            group["lr"] = lr * min(10 * (n + 1) / WINDOWS, 1, 2 * (1 - n / WINDOWS))
        rows.append(
            train([each for at, each in enumerate(window) if not (left_out and planted.get(n) == at)])
        )
    with torch.no_grad():
        held_out = model.loss(Corpus(manual()[1], batch_size=512).batch(0)).item()
    return {"held out": held_out, "planted": [] if left_out else sorted(planted), "series": [rows]}


# Clean tasks, for false alarms


def guarded(model, **options):
    return surestep.Stepper(model, surestep.AdamW(model.parameters(), **options), spikes=True)


def row(report):
    return not report.applied, report.loss, report.grad_norm


def conv_net(seed):
    torch.manual_seed(seed)
    task = Digits(seed)
    reports = guarded(task.model, lr=1e-3).run(map(task.batch, range(UPDATES)), task.loss)
    return {"series": [list(map(row, reports))]}


def mlp(*sizes):
    layers = [each for a, b in pairwise(sizes) for each in (nn.Linear(a, b), nn.LeakyReLU(0.2))]
    return nn.Sequential(*layers[:-1])


def gan(seed):
    """Two networks with the non-saturating loss, on the digits. Each has a guard."""
    from sklearn.datasets import load_digits

    torch.manual_seed(seed)
    digits = torch.as_tensor(load_digits().data).float() / 8 - 1
    generator, critic = nn.Sequential(mlp(16, 128, 128, 64), nn.Tanh()), mlp(64, 128, 128, 1)
    first, second = (guarded(each, lr=1e-3, betas=(0.5, 0.999)) for each in (critic, generator))
    rows = []
    for _ in range(UPDATES):
        real, fake = digits[torch.randint(len(digits), (32,))], generator(torch.randn(32, 16))
        rows.append(
            row(first.step(F.softplus(-critic(real)).mean() + F.softplus(critic(fake.detach())).mean()))
        )
        rows.append(row(second.step(F.softplus(-critic(fake)).mean(), inputs=list(generator.parameters()))))
    return {"series": [rows[::2], rows[1::2]]}


def heavy_tails(seed):
    """Least squares in batches of 16, on targets whose noise is Student's t with two degrees of freedom."""
    torch.manual_seed(seed)
    model, truth, noise = (
        mlp(16, 64, 1),
        mlp(16, 64, 1).requires_grad_(False),
        torch.distributions.StudentT(2),
    )

    def loss_fn(inputs):
        return F.mse_loss(model(inputs), 10 * truth(inputs) + noise.sample((16, 1)))

    return {"series": [list(map(row, guarded(model, lr=1e-3).run(torch.randn(UPDATES, 16, 16), loss_fn)))]}


with_guard = partial(with_stepper, spikes=True)
with_quarantine = partial(with_guard, quarantine=True)
corrupt = partial(transformer, corruption=random_bytes)
subtle = partial(transformer, corruption=shuffled_words)
unstable = partial(transformer, lr=200 * LR)

TRAINED = {
    "clean, with the guard": partial(transformer, contender=with_guard),
    "the corrupt micro-batches left out": partial(corrupt, left_out=True),
    "only the clip": corrupt,
    "OLMo's rule": partial(corrupt, contender=with_mean_and_sigma),
    "ZClip": partial(corrupt, contender=with_zclip),
    "the guard": partial(corrupt, contender=with_guard),
    "the guard and quarantine": partial(corrupt, contender=with_quarantine),
    "shuffled words, the guard and quarantine": partial(subtle, contender=with_quarantine),
    "200 times the rate, only the clip": unstable,
    "200 times the rate, the guard": partial(unstable, contender=with_guard),
}
CLEAN = {"conv net": conv_net, "GAN": gan, "heavy-tailed regression": heavy_tails}


def losses_table(runs):
    lines = ["| | held-out loss, by seed | mean | caught | other alarms |", "|---|---|---|---|---|"]
    for name in TRAINED:
        losses, caught, planted, others = [run["held out"] for run in runs[name]], 0, 0, 0
        for run in runs[name]:
            alarms = {n for n, (alarm, _, _) in enumerate(run["series"][0]) if alarm}
            caught += len(alarms.intersection(run["planted"]))
            others += len(alarms.difference(run["planted"]))
            planted += len(run["planted"])
        cells = ", ".join(f"{loss:.3f}" for loss in losses), f"{mean(losses):.3f}"
        lines.append(
            f"| {name} | {' | '.join(cells)} | {f'{caught} of {planted}' if planted else ''} | {others} |"
        )
    return "\n".join(lines)


def alarms_table(runs):
    """The other rules are shown the losses and norms of the guard's runs."""
    lines = ["| clean run | windows | the guard | OLMo's rule | ZClip |", "|---|---|---|---|---|"]
    for title, name in {"transformer": "clean, with the guard", **{name: name for name in CLEAN}}.items():
        series = [rows for run in runs[name] for rows in run["series"]]
        counts = [sum(map(len, series)), sum(alarm for rows in series for alarm, _, _ in rows)]
        for kind in MeanAndSigma, ZClipAlarms:
            pairs = [(kind(), rows) for rows in series]
            counts.append(sum(rule.alarms(loss, norm) for rule, rows in pairs for _, loss, norm in rows))
        lines.append(f"| {title} | {' | '.join(f'{count:,}' for count in counts)} |")
    return "\n".join(lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the runs go")
    folder = parser.parse_args().folder
    folder.mkdir(exist_ok=True)
    torch.set_num_threads(1)
    logging.getLogger("surestep").setLevel(logging.ERROR)
    runs = {}
    for seed in SEEDS:
        for name, train in (TRAINED | CLEAN).items():
            if not (path := folder / f"{name}, {seed}.json").exists():
                path.write_text(json.dumps(train(seed)))
            runs.setdefault(name, []).append(json.loads(path.read_text()))
    print(losses_table(runs), alarms_table(runs), sep="\n\n")


if __name__ == "__main__":
    main()
