"""Renders a recording as one self-contained HTML page."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from html import escape
from importlib.resources import files
from string import Template

import numpy as np
from plotly import graph_objects as go
from plotly.offline import get_plotlyjs

from surestep.recording import charts
from surestep.recording.history import History
from surestep.recording.remarks import Remark

TABLE_ROWS = 2000

_NO_REMARKS = Remark(
    "note", "Nothing stands out", "No skip, spike, steady clipping or lost gradient was recorded."
)


def page(title: str, history: History, remarks: Sequence[Remark]) -> str:
    template = Template(files(__package__).joinpath("page.html").read_text("utf-8"))
    return template.substitute(
        title=escape(title),
        facts="".join(f"<div><dt>{label}</dt><dd>{fact}</dd></div>" for label, fact in _facts(history)),
        remarks="".join(
            f'<li class="{level}"><strong>{escape(heading)}</strong> {escape(text)}</li>'
            for level, heading, text in remarks or [_NO_REMARKS]
        ),
        curves="".join(_card(name, figure) for name, figure in charts.curves(history).items()),
        layers=_card("Layers", charts.heat_map(history)) + _table(history) if history.names else "",
        plotly=get_plotlyjs(),
    )


def _facts(history: History) -> Iterator[tuple[str, str]]:
    windows = history.windows
    applied = windows.applied > 0
    yield "applied", f"{applied.sum():,}"
    yield "skipped", f"{len(history.skips):,}"
    if not np.isnan(windows.clip_norm[applied]).all():
        yield "clipped", f"{np.mean(windows.grad_norm[applied] > windows.clip_norm[applied]):.0%}"
    if len(losses := windows.loss[applied & ~np.isnan(windows.loss)]):
        last = losses[-max(len(losses) // 20, 1) :]  # one window alone is too noisy to go by
        yield "loss", f"{losses[0]:.3g} → {last.mean():.3g}"


def _card(title: str, figure: go.Figure) -> str:
    data = figure.to_json().replace("<", "\\u003c")
    return (
        f'<section class="card" id="{title.lower().replace(" ", "-")}"><h2>{title}</h2>'
        f'<div class="chart"></div><script type="application/json">{data}</script></section>'
    )


def _table(history: History) -> str:
    def cell(statistic: str, value: float) -> str:
        return "" if np.isnan(value) else format(value, ".3g" if statistic.endswith("norm") else ".1%")

    head = "".join(f"<th>{title}</th>" for title in ("parameter", *charts.TITLES.values()))
    body = "".join(
        f"<tr><td>{escape(charts.shortened(name, 120))}"
        + "".join(f"<td>{cell(key, table[row, -1])}" for key, table in history.statistics.items())
        for row, name in enumerate(history.names[:TABLE_ROWS])
    )
    which = "Each parameter" if len(history.names) <= TABLE_ROWS else f"The first {TABLE_ROWS:,} parameters"
    return (
        f'<details class="card"><summary>{which} at update {history.sampled[-1]:,}</summary>'
        f"<table><thead><tr>{head}</thead><tbody>{body}</tbody></table></details>"
    )
