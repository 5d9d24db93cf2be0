"""The charts of a recording, as Plotly figures whose size does not grow with the run."""

from __future__ import annotations

import html
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from plotly import graph_objects as go

from surestep.errors import listing
from surestep.recording import thinning
from surestep.recording.history import Floats, History, Skip, Windows
from surestep.recording.panels import LOSS, NORM, RATE, SCALE, Curve, Panel, Run
from surestep.recording.remarks import some, why

BUCKETS = 1000  # a curve is cut into this many buckets, each drawn by its minimum and maximum
MARKS = 300  # the most skip markers in a chart
POINTS = 100  # the most recorded values that get a marker each
ROWS, CELLS, COLUMNS = 400, 50_000, 500  # of the heat map

FAINT = 0.35  # the opacity of a line in the background
BLUE, RED, AMBER, GREEN, GREY, GRID = "#2563eb", "#dc2626", "#d97706", "#059669", "#566173", "#edf0f4"
# One for each run of a comparison.
COLOURS = BLUE, "#ea580c", GREEN, "#9333ea", "#db2777", "#0891b2", "#a16207", "#334155"

TITLES = {
    "grad_norm": "gradient norm",
    "weight_norm": "weight norm",
    "zero": "zero",
    "tiny": "tiny for fp16",
    "huge": "huge for fp16",
}


Extent = tuple[float, float]  # the first and the last update of every chart on a page


def extent_of(runs: Sequence[Run]) -> Extent:
    columns = [history.windows.number for _, history in runs]
    columns += [series.number for _, history in runs for series in history.values.values()]
    return min(column[0] for column in columns), max(column[-1] for column in columns)


def line_chart(panel: Panel, runs: Sequence[Run]) -> go.Figure:
    """A single run has a colour for each curve. In a comparison each run has one, and one legend entry."""
    traces = []
    for run, (name, history) in enumerate(runs):
        colour = COLOURS[run] if len(runs) > 1 else None
        own = [trace for curve in panel.curves if curve.run == run for trace in _traces(curve, colour)]
        if not panel.logged and panel.title != RATE:
            own += _skip_marks(history.skips, colour or RED) + _drop_marks(history.windows, colour or AMBER)
        if colour and own:
            for trace in own:
                trace.update(legendgroup=str(run), showlegend=False)
            entry = next(trace for trace in own if trace.opacity is None)
            entry.update(name=_text(shortened(name, 24)), showlegend=True)
        traces += own
    return _figure(extent_of(runs), traces, _y_axis(panel))


def _y_axis(panel: Panel) -> dict[str, Any]:
    values = np.concatenate([curve.y for curve in panel.curves if curve.style != "limit"])
    if panel.logged or panel.title == LOSS:
        return _axis(values, logarithmic=_span(values) > (100 if panel.logged else 10))
    if panel.title == NORM:
        return _axis(values, logarithmic=True)
    return _powers_of_two(values) if panel.title == SCALE else {"rangemode": "tozero", "tickformat": ".3~g"}


def heat_map(history: History, extent: Extent) -> go.Figure:
    """Parameter × time, with a button for each statistic. A cell shows the largest value that it covers."""
    rows = thinning.starts(len(history.names), ROWS)
    columns = thinning.starts(len(history.sampled), min(CELLS // len(rows), COLUMNS))
    names = [listing(history.names[a:b], 1) for a, b in pairwise([*rows, len(history.names)])]
    labels = list(map(_text, names))
    ends = history.sampled[np.append(columns[1:], len(history.sampled)) - 1]
    edges = np.append(history.windows.number[0] - 1, ends) + 0.5
    maps = [
        _cells(statistic, thinning.peaks(table, rows, columns)).update(x=edges, y=labels, visible=not at)
        for at, (statistic, table) in enumerate(history.statistics.items())
    ]
    buttons = [
        {"label": each.name, "method": "restyle", "args": [{"visible": [other is each for other in maps]}]}
        for each in maps
    ]
    ticks = thinning.starts(len(rows), 60)
    figure = _figure(
        extent,
        maps,
        {
            "type": "category",
            "autorange": "reversed",
            "domain": [0, 1],
            "showgrid": False,
            "tickvals": [labels[tick] for tick in ticks],
            "ticktext": [_text(shortened(names[tick], 44)) for tick in ticks],
            "tickfont": {"size": 10},
        },
    )
    menu = {"type": "buttons", "direction": "right", "x": 1, "y": 1, "yanchor": "bottom", "pad": {"b": 8}}
    return figure.update_layout(
        height=max(200, 90 + 13 * len(ticks)),
        margin={"t": 44},
        updatemenus=[menu | {"buttons": buttons, "bordercolor": "#d5dae2", "xanchor": "right"}],
    )


def shortened(name: str, most: int) -> str:
    return name if len(name) <= most else f"…{name[1 - most :]}"


def _text(text: str) -> str:
    """Escape a label, since Plotly reads HTML tags and entities in it."""
    return html.escape(text, quote=False)


def _cells(statistic: str, values: Any) -> go.Heatmap:
    bar: dict[str, Any] = {"thickness": 10, "outlinewidth": 0}
    cells = go.Heatmap(name=TITLES[statistic], hoverongaps=False, colorscale="Viridis")
    where = "%{y}<br>near update %{x:,.0f}<br>" + TITLES[statistic]
    if not statistic.endswith("norm"):
        bar |= {"tickformat": ".0%"}
        return cells.update(
            z=values, zmin=0, zmax=1, colorbar=bar, hovertemplate=where + ": %{z:.1%}<extra></extra>"
        )
    # A norm of 0 is left blank. In fp32, some CPUs miss the exponent of a power of ten.
    exponents = np.log10(np.where(values > 0, values, np.nan), dtype=np.float64).astype(np.float32)
    known = exponents[~np.isnan(exponents)]
    low, high = (int(np.floor(known.min())), int(np.ceil(known.max()))) if len(known) else (0, 0)
    ticks = range(low, high + 1, (high - low) // 8 + 1)
    bar |= {"tickvals": list(ticks), "ticktext": [f"{10.0**tick:g}" for tick in ticks]}
    hover = where + ": %{customdata:.3~g}<extra></extra>"
    return cells.update(
        z=exponents, zmin=low, zmax=high, customdata=values, colorbar=bar, hovertemplate=hover
    )


def _traces(curve: Curve, colour: str | None) -> list[go.Scatter]:
    name, x, y = _text(shortened(curve.name, 30)), curve.x, curve.y
    if curve.style == "noisy":
        return _smoothed_line(name, x, y, colour or BLUE)
    if curve.style == "points":
        mode = "lines+markers" if len(curve.known) <= POINTS else "lines"
        return [_line(name, x, y, colour or GREEN, dash="dot").update(mode=mode, cliponaxis=False)]
    if curve.style == "limit":
        return [_line(name, x, y, colour or AMBER, dash="dash")]
    if curve.style == "minor":
        return [_line(name, x, y, colour or BLUE).update(opacity=FAINT)]
    return [_line(name, x, y, colour or BLUE, shape="hv" if curve.style == "steps" else "linear")]


def _smoothed_line(name: str, x: Floats, y: Floats, colour: str) -> list[go.Scatter]:
    """Draw a line. One with many points is drawn pale, behind the mean of its latest values."""
    known = ~np.isnan(y)
    if (count := int(known.sum())) < 200:
        return [_line(name, x, y, colour)]
    means = thinning.trailing_means(y[known], max(10, count // 200))
    # Between the points that thinning keeps, a slope would start to rise before a spike does.
    mean = _line("mean", x[known], means, colour, shape="hv" if count > 2 * BUCKETS else "linear")
    return [_line(name, x, y, colour, width=1).update(opacity=FAINT), mean]


def _line(name: str, x: Floats, y: Floats, colour: str, width: float = 1.75, **style: str) -> go.Scatter:
    kept = thinning.extremes(y, BUCKETS)
    return go.Scatter(
        name=name,
        x=x[kept],
        y=y[kept],
        mode="lines+markers" if len(kept) < 3 else "lines",
        line={"color": colour, "width": width, "simplify": False, **style},
        meta=[name],  # in the template itself, a name could pass for a field
        hovertemplate="update %{x:,}<br>%{meta[0]} %{y:,.5~g}<extra></extra>",
    )


def _skip_marks(skips: Sequence[Skip], colour: str) -> list[go.Scatter]:
    """Mark skips in a strip above a chart. Close skips share one mark, which counts them."""
    if not skips:
        return []
    first, width = skips[0].number, (skips[-1].number - skips[0].number) // MARKS + 1
    near: dict[int, list[Skip]] = {}
    for skip in skips:
        near.setdefault((skip.number - first) // width, []).append(skip)
    texts = {each[0].number: _hover_text(each) for each in near.values()}
    return [_marks("skipped", texts, colour, "triangle-down")]


def _drop_marks(windows: Windows, colour: str) -> list[go.Scatter]:
    """Mark, in the same strip, the windows of which quarantine dropped micro-batches."""
    rows = np.flatnonzero(windows.dropped)
    if not len(rows):
        return []
    numbers = windows.number[rows].astype(np.int64)
    near = (numbers - numbers[0]) // ((numbers[-1] - numbers[0]) // MARKS + 1)
    texts = {}
    for start, stop in pairwise([*np.unique(near, return_index=True)[1], len(rows)]):
        first, last, count = (
            int(numbers[start]),
            int(numbers[stop - 1]),
            windows.dropped[rows[start:stop]].sum(),
        )
        texts[first] = f"{_updates(first, last)}: {count:,.0f} dropped by quarantine"
    return [_marks("dropped", texts, colour, "diamond-open")]


def _marks(name: str, texts: dict[int, str], colour: str, symbol: str) -> go.Scatter:
    return go.Scatter(
        name=name,
        x=list(texts),
        y=[0] * len(texts),
        yaxis="y2",
        mode="markers",
        marker={"color": colour, "symbol": symbol, "size": 9},
        hovertext=list(texts.values()),
        hoverinfo="text",
        cliponaxis=False,
    )


def _updates(first: int, last: int) -> str:
    return f"update {first:,}" if first == last else f"updates {first:,} to {last:,}"


def _hover_text(skips: list[Skip]) -> str:
    where = _updates(skips[0].number, skips[-1].number)
    reasons = list(dict.fromkeys(skip.reason for skip in skips))[:3]
    culprits = list(dict.fromkeys(name for each in dict.fromkeys(s.culprits for s in skips) for name in each))
    more = [f"and {len(culprits) - 4} more"] if len(culprits) > 4 else []
    lines = [f"{where}: {some(len(skips), 'skip')}", *(why(r, ()) for r in reasons), *culprits[:4], *more]
    return "<br>".join(_text(shortened(line, 80)) for line in lines)


def _span(values: Floats) -> float:
    known = values[~np.isnan(values)]
    return float(known.max() / known.min()) if len(known) and known.min() > 0 else 1.0


def _axis(values: Floats, logarithmic: bool) -> dict[str, Any]:
    if not logarithmic:
        return {}
    return {"type": "log", "tickformat": ".3~g"} | ({"dtick": "D2"} if 5 < _span(values) < 300 else {})


def _powers_of_two(scales: Floats) -> dict[str, Any]:
    low, high = int(np.floor(np.log2(scales.min()))) - 1, int(np.ceil(np.log2(scales.max()))) + 1
    ticks = range(low + 1, high, (high - low) // 7 + 1)
    return {
        "type": "log",
        "range": [low * np.log10(2), high * np.log10(2)],
        "tickvals": [2.0**tick for tick in ticks],
        "ticktext": [f"2<sup>{tick}</sup>" if tick else "1" for tick in ticks],
    }


def _figure(extent: Extent, traces: Sequence[Any], yaxis: dict[str, Any]) -> go.Figure:
    first, last = extent
    axis = {"gridcolor": GRID, "zeroline": False, "automargin": True, "ticklabelstandoff": 4}
    layout = {
        "template": "none",
        "height": 220,
        "margin": {"l": 48, "r": 12, "t": 30, "b": 24},
        "font": {"family": "system-ui, sans-serif", "size": 11, "color": GREY},
        "legend": {"orientation": "h", "x": 1, "xanchor": "right", "y": 1, "yanchor": "bottom"},
        "hovermode": "closest",
        "hoverlabel": {"bgcolor": "white", "align": "left", "font": {"color": "#111827"}},
        "xaxis": axis | {"range": [first - 0.5, last + 0.5]},
        "yaxis": axis | {"domain": [0, 0.92]} | yaxis,
        "yaxis2": {"domain": [0.92, 1], "range": [-1, 1], "visible": False, "fixedrange": True},
    }
    return go.Figure(list(traces), layout)
