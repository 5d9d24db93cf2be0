"""What a reader of the charts should notice, in plain words."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from surestep.errors import listing
from surestep.recording.history import History
from surestep.report import cause

ENOUGH = 10  # updates, before anything is called "always" or "typical"
CLIPPED = 0.9  # the share of updates that is "always"
COLLAPSE = 256  # the factor by which the loss scale must fall from one that had worked
SPIKE, BLOCK = 10, 50  # a spike is SPIKE times the median of BLOCK neighbouring updates
PART = 0.05  # a layer with a smaller share of a spike's norm is not named
SKIPPING = 0.01  # a larger share of overflows is more than dynamic loss scaling explains
SAMPLES = 3  # how many of the last samples must agree
UNDERFLOW = 0.5  # the share of a gradient's nonzero elements that is tiny

_SEARCH = "Look for bad data: stepper.run(quarantine=) finds the batch that is to blame."


class Remark(NamedTuple):
    level: Literal["alarm", "warning", "note"]
    title: str
    text: str


def remarks(history: History) -> list[Remark]:
    """Everything worth a remark, the most serious first."""
    faults = _stall, _collapse, _skips, _dropped, _clipping, _no_gradient, _underflow, _spikes
    found = [remark for check in (*faults, _replays, _flaws) for remark in check(history)]
    return sorted(found, key=lambda remark: ("alarm", "warning", "note").index(remark.level))


def some(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def why(reason: str, culprits: tuple[str, ...]) -> str:
    return cause(reason, list(culprits)) if reason in ("gradient", "loss", "empty", "spike") else reason


def _stall(history: History) -> Iterator[Remark]:
    last = history.windows.number[-1]
    stuck = [skip for skip in history.skips if skip.number == last and skip.reason != "empty"]
    if len(stuck) >= 3 and not history.windows.applied[-1]:
        advice = _SEARCH if stuck[-1].reason == "spike" else "surestep.diagnose finds the layer."
        yield Remark(
            "alarm",
            "The run ends in skips",
            f"Update {last:,.0f} was skipped {len(stuck):,} times, the last because "
            f"{why(stuck[-1].reason, stuck[-1].culprits)}. {advice}",
        )


def _collapse(history: History) -> Iterator[Remark]:
    """Warn of a collapsing loss scale. The fall before the first applied update is normal."""
    windows = history.windows
    lone = len(windows.replays) > 1 and windows.replays[-1] and not windows.replays[-2]  # it went back up
    last, worked = windows.loss_scale[-2 if lone else -1], np.flatnonzero(windows.applied)
    peak = worked[np.argmax(windows.loss_scale[worked])] if len(worked) else 0
    if last < min(1, windows.loss_scale[0]):
        peak = peak if windows.loss_scale[peak] > last else 0
    elif not len(worked) or last * COLLAPSE > windows.loss_scale[peak]:
        return
    yield Remark(
        "alarm",
        "The loss scale is collapsing",
        f"It fell from {windows.loss_scale[peak]:,.10g} at update {windows.number[peak]:,.0f} to "
        f"{last:,.6g}. The gradients are growing, or are not finite at any scale. Look at the culprits of "
        "the skips; lower the rate, or keep those layers in fp32.",
    )


def _skips(history: History) -> Iterator[Remark]:
    windows = history.windows
    for reason in dict.fromkeys(skip.reason for skip in history.skips):
        skips = [skip for skip in history.skips if skip.reason == reason]
        blamed: Counter[str] = Counter()
        for culprits, times in Counter(skip.culprits for skip in skips).items():
            blamed.update(dict.fromkeys(culprits, times))
        first, last = skips[0].number, skips[-1].number
        text = f"At update {first:,}." if first == last else f"From update {first:,} to {last:,}."
        if blamed:
            text += f" Culprits: {listing([f'{name} ({n:,}×)' for name, n in blamed.most_common()], 3)}."
        if reason == "spike":
            text += " The spike guard kept them out of the weights."
            text += "" if windows.dropped.any() else f" {_SEARCH}"
        late = sum(skip.number > windows.number[0] for skip in skips)
        moving = windows.loss_scale.min() < windows.loss_scale.max()
        incurable = windows.replays[windows.applied == 0].any()  # replayed down to the lowest scale, in vain
        usual = reason == "gradient" and moving and not incurable and late <= SKIPPING * len(windows.number)
        yield Remark(
            "note" if usual or reason == "empty" else "warning",
            f"{some(len(skips), 'skip')}: {why(reason, ())}",
            text + (" So few are usual while a loss scale finds its level." if usual else ""),
        )


def _dropped(history: History) -> Iterator[Remark]:
    windows = history.windows
    if len(rows := np.flatnonzero(windows.dropped)):
        count, numbers = int(windows.dropped.sum()), dict.fromkeys(windows.number[rows])
        them = "it" if count == 1 else "them"
        yield Remark(
            "warning",
            f"{count:,} micro-batch{'' if count == 1 else 'es'} dropped",
            f"Quarantine found {them} at update {listing([f'{number:,.0f}' for number in numbers])}. "
            f"{windows.applied[rows].sum():,.0f} of {some(len(rows), 'window')} made an update "
            f"without {them}.",
        )


def _clipping(history: History) -> Iterator[Remark]:
    windows = history.windows
    norms, clips = windows.grad_norm[windows.applied > 0], windows.clip_norm[windows.applied > 0]
    clipped = norms > clips
    if len(norms) >= ENOUGH and clipped.mean() >= CLIPPED:
        yield Remark(
            "warning",
            "The gradient is always clipped" if clipped.all() else "The gradient is almost always clipped",
            f"{clipped.sum():,} of {len(norms):,} updates were, at a median norm of "
            f"{np.median(norms[clipped]):.3g} against a clip_norm of {clips[clipped][-1]:.3g}. The clip then "
            "sets the size of every gradient. Unless you mean it to, raise clip_norm.",
        )


def _no_gradient(history: History) -> Iterator[Remark]:
    """One sample is not enough: a layer behind weights that start at 0 gets none in the first update."""
    if len(history.sampled) < 2:
        return
    norms = history.statistics["grad_norm"]
    if len(rows := np.flatnonzero((norms[:, -SAMPLES:] == 0).all(axis=1))):
        alive = np.flatnonzero((norms[rows] > 0).any(axis=0))
        when = f"after update {history.sampled[alive[-1]]:,}" if len(alive) else "in any sample"
        yield Remark(
            "warning",
            f"{some(len(rows), 'parameter')} with no gradient",
            f"{listing([history.names[row] for row in rows])}: none {when}. Look for a layer that is unused, "
            f"detached or behind dead activations{', or for underflow in fp16' if history.fp16 else ''}.",
        )


def _underflow(history: History) -> Iterator[Remark]:
    if not (history.fp16 and len(history.sampled)):
        return
    tiny, zero = (history.statistics[name][:, -SAMPLES:] for name in ("tiny", "zero"))
    shares = (tiny / np.maximum(1 - zero, np.maximum(tiny, 1e-30))).min(axis=1)
    if rows := sorted(np.flatnonzero(shares >= UNDERFLOW), key=lambda row: -shares[row]):
        yield Remark(
            "warning",
            f"Gradients underflow in {some(len(rows), 'parameter')}",
            f"{listing([f'{history.names[row]} ({shares[row]:.0%})' for row in rows], 3)}: that share of the "
            "nonzero elements lies below fp16's normal range, even at a loss scale of "
            f"{history.windows.loss_scale[-1]:,.10g}. Use a higher scale, or bf16.",
        )


def _spikes(history: History) -> Iterator[Remark]:
    windows = history.windows
    good = (windows.applied > 0) & (windows.grad_norm > 0)
    norms, numbers = windows.grad_norm[good], windows.number[good]
    if len(norms) < ENOUGH:
        return
    blocks = np.array_split(norms, max(len(norms) // BLOCK, 1))
    heights = np.concatenate([block / np.median(block) for block in blocks])
    heights[: len(blocks[0])] *= blocks[0] > norms[0]  # the fall from a large first norm is healthy
    if count := int((heights >= SPIKE).sum()):
        at = np.argmax(heights)
        yield Remark(
            "warning",
            f"{some(count, 'spike')} in the gradient norm",
            f"The sharpest is {norms[at]:.3g} at update {numbers[at]:,.0f}, which is {heights[at]:,.0f} "
            f"times the median around it.{_largest(history, int(numbers[at]), norms[at])} "
            f"{_spike_advice(history, int(numbers[at]))}",
        )


def _largest(history: History, number: int, whole: float) -> str:
    """Name the layers of a spike. In a file from release 0.1.0, only a sample of that update has them."""
    norms = {name: norm for name, norm in history.largest.get(number, {}).items() if norm}
    if not norms and number in history.sampled:
        column = history.statistics["grad_norm"][:, np.searchsorted(history.sampled, number)]
        norms = {history.names[row]: float(column[row]) for row in np.argsort(-column)[:3]}
    named = [f"{name} ({norm:.3g})" for name, norm in norms.items() if norm >= whole * PART]
    return f" The largest gradients are in {listing(named, 3)}." if named else ""


def _spike_advice(history: History, number: int) -> str:
    windows = history.windows
    at = np.searchsorted(windows.number, number, side="right") - 1
    clipped = windows.grad_norm[at] > windows.clip_norm[at]
    cure = "It was clipped; if the loss stays up, lower the rate" if clipped else "Limit it with clip_norm"
    guarded = any(skip.reason == "spike" for skip in history.skips)
    guard = "The spike guard let it pass" if guarded else "spikes=True skips such updates"
    return f"Look for bad data in that update's batches. {cure}. {guard}."


def _replays(history: History) -> Iterator[Remark]:
    if count := np.count_nonzero(history.windows.replays):
        title = f"{some(int(count), 'window')} replayed"
        yield Remark("note", title, "Each had overflowed, and was run again at a lower loss scale.")


def _flaws(history: History) -> Iterator[Remark]:
    flaws = history.flaws
    if flaws.rewinds:
        jumps = listing([f"from update {reached:,} to {back:,}" for reached, back in flaws.rewinds], 3)
        yield Remark("note", "The run went back", f"It went {jumps}. Only what it kept is shown.")
    steps = np.diff(history.windows.number) - history.windows.applied[:-1]
    if (gaps := steps > 0).any():
        first = history.windows.number[1:][gaps][0]
        title = f"{some(int(steps[gaps].sum()), 'update')} not recorded"
        yield Remark("note", title, f"The first gap is before update {first:,.0f}.")
    if flaws.damaged:
        numbers = listing(list(map(str, flaws.damaged)))
        yield Remark("warning", f"{some(len(flaws.damaged), 'damaged line')}", f"Left out: line {numbers}.")
    if flaws.unknown:
        text = f"Left out, from line {flaws.unknown[0]} on. A later version of surestep may show more."
        yield Remark("note", f"{some(len(flaws.unknown), 'line')} of an unknown kind", text)
    if flaws.cut_off:
        yield Remark("note", "The last line is cut off", "The run was killed, or is still writing.")
