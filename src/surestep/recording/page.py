"""Renders one or several recordings as one self-contained HTML page."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from html import escape
from importlib.resources import files
from string import Template

import numpy as np
from plotly import graph_objects as go
from plotly.offline import get_plotlyjs

from surestep.errors import listing
from surestep.recording import charts
from surestep.recording.history import History
from surestep.recording.panels import Panel, Run, panels, validated
from surestep.recording.remarks import Remark

TABLE_ROWS = 2000
METRICS = 40  # the most charts of logged names

_NO_REMARKS = Remark(
    "note", "Nothing stands out", "No skip, spike, steady clipping or lost gradient was recorded."
)


def page(runs: Sequence[Run], remarks: Sequence[Remark]) -> str:
    template, every = Template(files(__package__).joinpath("page.html").read_text("utf-8")), panels(runs)
    surplus = [panel.title for panel in every if panel.logged and not panel.constant][METRICS:]
    drawn = [panel for panel in every if not (panel.constant or (panel.logged and panel.title in surplus))]
    constants = [_constant(panel, runs) for panel in every if panel.constant]
    notes = [f"Constant, so not drawn: {listing(constants, METRICS)}."] if constants else []
    notes += [f"Only {METRICS} metrics are drawn, and not {listing(surplus)}."] if surplus else []
    return template.substitute(
        title=escape(runs[0].name) if len(runs) == 1 else f"{len(runs)} runs compared",
        facts=_fact_list(runs[0].history) if len(runs) == 1 else _fact_table(runs),
        remarks="".join(
            f'<li class="{level}"><strong>{escape(heading)}</strong> {escape(text)}</li>'
            for level, heading, text in remarks or [_NO_REMARKS]
        ),
        curves="".join(_line_card(at, panel, runs) for at, panel in enumerate(drawn)),
        left_out=f'<p id="left-out">{escape(" ".join(notes))}</p>' if notes else "",
        layers="".join(_layers(at, runs) for at, run in enumerate(runs) if run.history.names),
        plotly=get_plotlyjs(),
    )


def _constant(panel: Panel, runs: Sequence[Run]) -> str:
    """Such as "learning rate 0.001", or "learning rate 0.001 in a.jsonl but 0.01 in b.jsonl"."""
    parts: dict[str, list[str]] = {}
    for run in dict.fromkeys(curve.run for curve in panel.curves):
        curves = [curve for curve in panel.curves if curve.run == run]
        values = [f"{curve.known[0]:g}" if len(curve.known) else "unknown" for curve in curves]
        others = [f"({curve.name} {value})" for curve, value in zip(curves[1:], values[1:], strict=True)]
        parts.setdefault(" ".join([values[0], *others]), []).append(runs[run].name)
    told = [
        value + (f" in {' and '.join(names)}" if len(names) < len(runs) else "")
        for value, names in parts.items()
    ]
    return f"{panel.title if panel.logged else panel.title.lower()} {' but '.join(told)}"


def _fact_list(history: History) -> str:
    facts = (f"<div><dt>{escape(label)}</dt><dd>{fact}</dd></div>" for label, fact in _facts(history))
    return f"<dl>{''.join(facts)}</dl>"


def _fact_table(runs: Sequence[Run]) -> str:
    facts = [dict(_facts(run.history)) for run in runs]
    labels = list(dict.fromkeys(label for each in facts for label in each))
    head = "".join(f"<th>{escape(label)}" for label in ("run", *labels))
    body = "".join(
        f'<tr><td style="border-left-color: {colour}">{escape(run.name)}'
        + "".join(f"<td>{own.get(label, '')}" for label in labels)
        for run, own, colour in zip(runs, facts, charts.COLOURS, strict=False)
    )
    return f'<div class="card" id="runs"><table><thead><tr>{head}</thead><tbody>{body}</tbody></table></div>'


def _facts(history: History) -> Iterator[tuple[str, str]]:
    windows = history.windows
    applied = windows.applied > 0
    yield "applied", f"{applied.sum():,}"
    yield "skipped", f"{len(history.skips):,}"
    if windows.dropped.any():
        yield "dropped", f"{windows.dropped.sum():,.0f}"
    if not np.isnan(windows.clip_norm[applied]).all():
        yield "clipped", f"{np.mean(windows.grad_norm[applied] > windows.clip_norm[applied]):.0%}"
    if len(losses := windows.loss[applied & ~np.isnan(windows.loss)]):
        last = losses[-max(len(losses) // 20, 1) :]  # one window alone is too noisy to go by
        yield "loss", f"{losses[0]:.3g} → {last.mean():.3g}"
    for name, series in history.values.items():
        if validated(name) == "loss":
            yield name, f"{series.value[-1]:.3g}"


def _line_card(at: int, panel: Panel, runs: Sequence[Run]) -> str:
    key = f"metric-{at}" if panel.logged else panel.title.lower().replace(" ", "-")
    dotted = dict.fromkeys(c.name for c in panel.curves if c.style == "points" and c.name != panel.title)
    aside = (
        f"dotted: {listing(list(dotted), 2)}" if dotted and len(runs) > 1 else ""
    )  # the legend has the runs
    return _card(key, panel.title, aside, charts.line_chart(panel, runs))


def _layers(at: int, runs: Sequence[Run]) -> str:
    (name, history), several = runs[at], len(runs) > 1
    figure = charts.heat_map(history, charts.extent_of(runs))
    return _card(f"layers-{at}" if at else "layers", "Layers", name if several else "", figure) + _table(
        history
    )


def _card(key: str, title: str, aside: str, figure: go.Figure) -> str:
    data = figure.to_json().replace("<", "\\u003c")
    small = f" <small>{escape(charts.shortened(aside, 40))}</small>" if aside else ""
    return (
        f'<section class="card" id="{key}"><h2>{escape(charts.shortened(title, 40))}{small}</h2>'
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
