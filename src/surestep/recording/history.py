"""Reads a recording into arrays. Updates that were undone by loading a checkpoint are left out."""

from __future__ import annotations

import codecs
import math
from array import array
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal, NamedTuple, TextIO

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, TypeAdapter, ValidationError
from typing_extensions import NotRequired, TypedDict

from surestep.recording.logfile import FIRST_LINE, KIND, NewerFormat, check_header

Floats = NDArray[np.float64]

STATISTICS = "grad_norm", "weight_norm", "zero", "tiny", "huge"

_Count = Annotated[int, Field(ge=0, lt=2**53)]


class _Header(TypedDict):
    kind: Literal["surestep.Recorder"]


class _Update(TypedDict):
    kind: Literal["update"]
    updates: _Count
    reason: str | None
    culprits: list[str]
    loss: float | None
    grad_norm: float | None
    clip_norm: float | None
    loss_scale: Annotated[float, Field(gt=0, allow_inf_nan=False)]
    lr: list[float | None]
    replays: _Count
    metrics: NotRequired[dict[str, float | None]]
    dropped: NotRequired[_Count]
    largest: NotRequired[dict[str, float | None]]


class _Values(TypedDict):
    kind: Literal["values"]
    updates: _Count
    values: dict[str, float | None]


class _Parameters(TypedDict):
    kind: Literal["parameters"]
    names: list[str]
    fp16: bool


class _Sample(TypedDict):
    kind: Literal["sample"]
    updates: _Count
    grad_norm: list[float | None]
    weight_norm: list[float | None]
    zero: list[float | None]
    tiny: list[float | None]
    huge: list[float | None]


_Line = _Header | _Update | _Values | _Parameters | _Sample
_parse = TypeAdapter(Annotated[_Line, Field(discriminator="kind")]).validator.validate_json


class Windows(NamedTuple):
    """Columns, with an entry for each report. NaN stands for what is missing or not finite."""

    number: Floats  # of the update that it made, or would have made
    applied: Floats
    loss: Floats
    grad_norm: Floats
    clip_norm: Floats
    loss_scale: Floats
    lowest_lr: Floats
    highest_lr: Floats
    replays: Floats
    dropped: Floats


class Series(NamedTuple):
    """One logged name. NaN stands for what is not finite."""

    number: Floats  # of the update
    value: Floats


class Skip(NamedTuple):
    number: int
    reason: str
    culprits: tuple[str, ...]


@dataclass
class Flaws:
    """What the reader left out, which the page reports."""

    rewinds: list[tuple[int, int]] = field(default_factory=list)  # the update reached, and gone back to
    damaged: list[int] = field(default_factory=list)  # line numbers
    unknown: list[int] = field(default_factory=list)  # of a kind that a later version may have added
    cut_off: bool = False


class History(NamedTuple):
    windows: Windows
    skips: list[Skip]
    names: list[str]
    sampled: NDArray[np.int64]  # the updates that have a sample
    statistics: dict[str, NDArray[np.float32]]  # parameter × sample; NaN where it was frozen or not finite
    fp16: bool
    flaws: Flaws
    metrics: dict[str, Series]  # of the applied updates
    values: dict[str, Series]  # from `Recorder.log`
    largest: dict[int, dict[str, float | None]]  # where the gradient norm jumped: the parameters' norms


def read(path: Path) -> History:
    """Read a recording. Raises `ValueError` if the file is not one, has a newer format, or has no update."""
    reader = _Reader()
    with _open(path) as file:
        while (first := file.readline(FIRST_LINE)).isspace():
            pass
        try:
            check_header(first)
        except NewerFormat:
            raise
        except ValueError as error:
            why = f"{error}; give a recording as it was written, in plain JSON Lines"
            raise ValueError(why if first else f"empty; give a file that {KIND} wrote") from None
        file.seek(0)
        for number, line in enumerate(file, 1):
            reader.take(number, line)
    return reader.history()


def _open(path: Path) -> TextIO:
    """Open a recording. A copy saved by an editor or PowerShell may have a BOM, or be UTF-16."""
    with path.open("rb") as file:
        wide = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    return path.open(encoding="utf-16" if wide else "utf-8-sig", errors="replace")


class _Reader:
    def __init__(self) -> None:
        self._windows = array("d")  # row by row
        self._numbers = array("q")
        self._reached = 0  # applied updates
        self._skips: list[Skip] = []
        self._culprits: dict[tuple[str, ...], tuple[str, ...]] = {}  # each list is kept once
        self._names: list[str] = []
        self._samples: list[tuple[int, list[str], NDArray[np.float32]]] = []
        self._metrics: dict[str, tuple[array[int], array[float]]] = {}
        self._values: dict[str, dict[int, float | None]] = {}
        self._largest: list[tuple[int, dict[str, float | None]]] = []
        self._fp16 = False
        self._flaws = Flaws()

    def take(self, number: int, text: str) -> None:
        try:
            line = _parse(text)
        except ValidationError as error:
            if text.isspace():
                return
            if error.errors()[0]["type"] == "union_tag_invalid":
                self._flaws.unknown.append(number)
            elif text.endswith("\n"):
                self._flaws.damaged.append(number)
            else:
                self._flaws.cut_off = True
            return
        if line["kind"] == "update":
            self._update(line)
        elif line["kind"] == "values":
            for name, value in line["values"].items():
                self._values.setdefault(name, {})[line["updates"]] = value
        elif line["kind"] == "parameters":
            self._names, self._fp16 = line["names"], line["fp16"]
        elif line["kind"] == KIND:
            check_header(text)
        elif line["updates"] == self._reached and {len(line[s]) for s in STATISTICS} == {len(self._names)}:
            with np.errstate(over="ignore"):
                values = np.array([line[statistic] for statistic in STATISTICS], np.float32)
            self._samples.append((line["updates"], self._names, values))
        else:
            self._flaws.damaged.append(number)

    def _update(self, line: _Update) -> None:
        reason, updates = line["reason"], line["updates"]
        number = updates + (reason is not None)
        if number <= self._reached or (self._numbers and number < self._numbers[-1]):
            self._rewind(number)
        self._reached = updates
        self._numbers.append(number)
        if reason is not None:
            culprits = tuple(line["culprits"])
            self._skips.append(Skip(number, reason, self._culprits.setdefault(culprits, culprits)))
        else:
            self._applied(line)
        loss, norm, clip = line["loss"], line["grad_norm"], line["clip_norm"]
        rates = [rate for rate in line["lr"] if rate is not None] or [math.nan]
        self._windows.extend(
            (
                number,
                reason is None,
                math.nan if loss is None else loss,
                math.nan if norm is None else norm,
                math.nan if clip is None else clip,
                line["loss_scale"],
                min(rates),
                max(rates),
                line["replays"],
                line.get("dropped", 0),
            )
        )

    def _applied(self, line: _Update) -> None:
        for name, mean in line.get("metrics", {}).items():
            if name not in self._metrics:
                self._metrics[name] = array("q"), array("d")
            numbers, means = self._metrics[name]
            numbers.append(line["updates"])
            means.append(math.nan if mean is None else mean)
        if "largest" in line:
            self._largest.append((line["updates"], line["largest"]))

    def _rewind(self, number: int) -> None:
        """Drop the updates that were undone when the run went back to a checkpoint."""
        self._flaws.rewinds.append((self._reached, number - 1))
        kept = bisect_left(self._numbers, number)
        del self._numbers[kept:], self._windows[kept * len(Windows._fields) :]
        for entries in self._skips, self._samples, self._largest:
            while entries and entries[-1][0] >= number:
                entries.pop()
        for numbers, means in self._metrics.values():
            kept = bisect_left(numbers, number)
            del numbers[kept:], means[kept:]
        for name, values in self._values.items():
            self._values[name] = {at: value for at, value in values.items() if at < number}

    def history(self) -> History:
        if not self._numbers:
            damaged = sorted(self._flaws.damaged + self._flaws.unknown)
            raise ValueError(f"damaged from line {damaged[0]} on" if damaged else "without an update so far")
        columns = np.frombuffer(self._windows).reshape(-1, len(Windows._fields)).T
        columns[np.isinf(columns)] = np.nan

        lists = {id(names): names for _, names, _ in self._samples}
        # The longest first, so that layers that were unfrozen later keep the model's order.
        names = list(dict.fromkeys(n for each in sorted(lists.values(), key=len, reverse=True) for n in each))
        row_of = {name: row for row, name in enumerate(names)}
        rows = {key: np.array([row_of[name] for name in each], np.int64) for key, each in lists.items()}
        table = np.full((len(self._samples), len(STATISTICS), len(names)), np.nan, np.float32)
        for sample, (_, own, values) in zip(table, self._samples, strict=True):
            sample[:, rows[id(own)]] = values
        table[np.isinf(table)] = np.nan
        statistics = dict(zip(STATISTICS, table.transpose(1, 2, 0), strict=True))
        sampled = np.array([number for number, _, _ in self._samples], np.int64)
        return History(
            Windows(*columns),
            self._skips,
            names,
            sampled,
            statistics,
            self._fp16,
            self._flaws,
            metrics={name: _series(*pair) for name, pair in self._metrics.items() if pair[0]},
            values={name: _series([*each], [*each.values()]) for name, each in self._values.items() if each},
            largest=dict(self._largest),
        )


def _series(numbers: Sequence[int], values: Sequence[float | None]) -> Series:
    order, found = np.argsort(numbers, kind="stable"), np.array(values, np.float64)
    return Series(np.array(numbers, np.float64)[order], np.where(np.isinf(found), np.nan, found)[order])
