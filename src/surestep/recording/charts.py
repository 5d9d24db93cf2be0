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
from surestep.recording.history import Floats, History, Skip
from surestep.recording.remarks import some, why

BUCKETS = 1000  # a curve is cut into this many buckets, each drawn by its minimum and maximum
MARKS = 300  # the most skip markers in a chart
ROWS, CELLS, COLUMNS = 400, 50_000, 500  # of the heat map

BLUE, PALE, RED, AMBER, GREY, GRID = "#2563eb", "#a9c3f7", "#dc2626", "#d97706", "#566173", "#edf0f4"

TITLES = {
    "grad_norm": "gradient norm",
    "weight_norm": "weight norm",
    "zero": "zero",
    "tiny": "tiny for fp16",
    "huge": "huge for fp16",
}


def curves(history: History) -> dict[str, go.Figure]:
    """The line charts, by title. The loss and the gradient norm are those of applied updates only."""
    windows = history.windows
    x, applied, skips = windows.number, windows.applied > 0, _skip_marks(history.skips)
    loss, norm = np.where(applied, windows.loss, np.nan), np.where(applied, windows.grad_norm, np.nan)

    losses = _smoothed_line("loss", x, loss)
    norms = [*_smoothed_line("norm", x, norm), _line("clip_norm", x, windows.clip_norm, AMBER, dash="dash")]
    rates = [_line("rate", x, windows.highest_lr, BLUE)]
    if (windows.lowest_lr < windows.highest_lr).any():
        rates = [_line("highest", x, windows.highest_lr, BLUE), _line("lowest", x, windows.lowest_lr, PALE)]
    scales = [_line("scale", x, windows.loss_scale, BLUE, shape="hv")]
    return {
        "Loss": _figure(history, [*losses, *skips], _axis(loss, logarithmic=_span(loss) > 100)),
        "Gradient norm": _figure(history, [*norms, *skips], _axis(norm, logarithmic=True)),
        "Loss scale": _figure(history, [*scales, *skips], _powers_of_two(windows.loss_scale)),
        "Learning rate": _figure(history, rates, {"rangemode": "tozero", "tickformat": ".3~g"}),
    }


def heat_map(history: History) -> go.Figure:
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
        history,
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


def _smoothed_line(name: str, x: Floats, y: Floats) -> list[go.Scatter]:
    """Draw a line. One with many points is drawn pale, behind its smoothed mean."""
    known = ~np.isnan(y)
    if (runs := min(int(known.sum()) // 10, 200)) < 20:
        return [_line(name, x, y, BLUE)]
    mean = _line("mean", thinning.means(x[known], runs).round(), thinning.means(y[known], runs), BLUE)
    return [_line(name, x, y, PALE, width=1), mean]


def _line(name: str, x: Floats, y: Floats, colour: str, width: float = 1.75, **style: str) -> go.Scatter:
    kept = thinning.extremes(y, BUCKETS)
    return go.Scatter(
        name=name,
        x=x[kept],
        y=y[kept],
        mode="lines+markers" if len(kept) < 3 else "lines",
        line={"color": colour, "width": width, "simplify": False, **style},
        hovertemplate=f"update %{{x:,}}<br>{name} %{{y:,.5~g}}<extra></extra>",
    )


def _skip_marks(skips: Sequence[Skip]) -> list[go.Scatter]:
    """Mark skips in a strip above a chart. Close skips share one mark, which counts them."""
    if not skips:
        return []
    first, width = skips[0].number, (skips[-1].number - skips[0].number) // MARKS + 1
    near: dict[int, list[Skip]] = {}
    for skip in skips:
        near.setdefault((skip.number - first) // width, []).append(skip)
    marks = go.Scatter(
        name="skipped",
        x=[each[0].number for each in near.values()],
        y=[0] * len(near),
        yaxis="y2",
        mode="markers",
        marker={"color": RED, "symbol": "triangle-down", "size": 9},
        hovertext=list(map(_hover_text, near.values())),
        hoverinfo="text",
        cliponaxis=False,
    )
    return [marks]


def _hover_text(skips: list[Skip]) -> str:
    first, last = skips[0].number, skips[-1].number
    where = f"update {first:,}" if first == last else f"updates {first:,} to {last:,}"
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


def _figure(history: History, traces: Sequence[Any], yaxis: dict[str, Any]) -> go.Figure:
    first, last = history.windows.number[[0, -1]]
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
