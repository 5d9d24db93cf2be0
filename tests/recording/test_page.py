"""From a recording to its page: reading, findings, thinning and the command."""

import codecs
import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from surestep.cli import app
from surestep.recording import history, thinning
from surestep.recording.panels import Run, panels
from surestep.recording.remarks import remarks

FIXTURE = Path(__file__).parents[1] / "data" / "recording-1.jsonl"
HEADER = {"kind": "surestep.Recorder", "format": 1}


def update(number, reason=None, **fields):
    usual = {"culprits": [], "loss": 1.0, "grad_norm": 0.5, "clip_norm": 1.0, "loss_scale": 1.0, "lr": [0.1]}
    return (
        {"kind": "update", "updates": number - bool(reason), "reason": reason, "replays": 0} | usual | fields
    )


def updates(first, last, **fields):
    return [update(number, **fields) for number in range(first, last + 1)]


def sample(number, size=2, **columns):
    usual = dict.fromkeys(["grad_norm", "weight_norm"], [1] * size)
    return (
        {"kind": "sample", "updates": number}
        | usual
        | dict.fromkeys(history.STATISTICS[2:], [0] * size)
        | columns
    )


def samples(*columns, names=("a", "b"), fp16=False):
    """An update and a sample for each entry."""
    lines = [{"kind": "parameters", "names": names, "fp16": fp16}]
    for number, given_columns in enumerate(columns, 1):
        lines += [update(number), sample(number, len(names), **given_columns)]
    return lines


def logged(number, **values):
    return {"kind": "values", "updates": number, "values": values}


def drawn(*histories):
    """The figure of each panel that is not constant, by title."""
    charts = pytest.importorskip("surestep.recording.charts")
    runs = [Run(f"run {at}", each) for at, each in enumerate(histories)]
    return {panel.title: charts.line_chart(panel, runs) for panel in panels(runs) if not panel.constant}


def written(folder, lines, name="run.jsonl"):
    path = folder / name
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(f"{json.dumps(line)}\n" for line in [HEADER, *lines]))
    return path


def said(folder, lines):
    return [f"{r.level}: {r.title}. {r.text}" for r in remarks(history.read(written(folder, lines)))]


def report(*arguments):
    return CliRunner().invoke(app, ["report", *map(str, arguments)])


def refusal(result):
    assert (result.exit_code, result.stdout) == (1, "")
    (line,) = result.stderr.splitlines()
    return line


def overflows(number, *scales):
    return [update(number, "gradient", culprits=["a"], loss_scale=scale) for scale in scales]


DEAD, FAINT = {"grad_norm": [1, 0], "zero": [0, 1]}, {"tiny": [0.1, 0.3], "zero": [0, 0.6]}

CALM = {
    "a plain run": updates(1, 100),
    "clipped at first": updates(1, 20, grad_norm=2) + updates(21, 100),
    "a norm that starts large": [update(n, grad_norm=0.5 + 99 / n**2, clip_norm=None) for n in range(1, 99)],
    "no clip": updates(1, 100, grad_norm=2, clip_norm=None),
    "too short to say": updates(1, 3, grad_norm=2),
    "no gradient at first": samples(DEAD, {}, {}, {}),
    "no gradient in the only sample": samples(DEAD),
    "tiny outside fp16": samples(FAINT, FAINT),
    "a small static scale": updates(1, 20, loss_scale=0.5),
}


@pytest.mark.parametrize("name", CALM)
def test_a_healthy_run_has_no_findings(tmp_path, name):
    assert said(tmp_path, CALM[name]) == []


PLANTED = {
    "warning: The gradient is always clipped. 20 of 20 updates were, at a median norm of 7 against a "
    "clip_norm of 1.": updates(1, 20, grad_norm=7),
    "almost always clipped. 19 of 20": [update(1), *updates(2, 20, grad_norm=7)],
    "alarm: The loss scale is collapsing. It fell from 65,536 at update 1 to 128.": [
        *updates(1, 5, loss_scale=2**16),
        update(6, loss_scale=2**7),
    ],
    "collapsing. It fell from 4 at update 1 to 0.25.": overflows(1, 4, 0.25),
    "alarm: The run ends in skips. Update 3 was skipped 4 times, the last because a gradient was not finite "
    "(a).": updates(1, 2) + overflows(3, 1, 1, 1, 1),
    "warning: 2 skips: the loss was not finite. From update 1 to 2. Culprits: b (2×), a (1×).": [
        update(1, "loss", culprits=["a", "b"]),
        update(1),
        update(2, "loss", culprits=["b"]),
    ],
    "warning: 1 parameter with no gradient. b: none in any sample.": samples(DEAD, DEAD),
    "b: none after update 2.": samples({}, {}, DEAD, DEAD, DEAD),
    "warning: Gradients underflow in 1 parameter. b (75%)": samples(FAINT, FAINT, fp16=True),
    "1 spike in the gradient norm. The sharpest is 20 at update 61, which is 40 times": [
        *updates(1, 60),
        update(61, grad_norm=20),
        *updates(62, 200),
    ],
    "around it. The largest gradients are in a (19), b (6). Look for bad data in that update's batches. "
    "It was clipped": [*updates(1, 60), update(61, grad_norm=20, largest={"a": 19, "b": 6, "c": 0.1})],
    "The largest gradients are in b (20). Look for bad data in that update's batches. Limit it": [
        *samples(*[{}] * 20),
        update(21, grad_norm=20, clip_norm=None),
        sample(21, grad_norm=[0.5, 20]),
    ],
    "note: 1 line of an unknown kind. Left out, from line 3 on.": [update(1), {"kind": "x"}, update(2)],
    "note: 1 window replayed": [update(1, replays=3), update(2)],
    "warning: 1 skip: a gradient was not finite. At update 201.": [
        *updates(1, 200, loss_scale=2**16),
        update(201, "gradient", loss_scale=2**-14, replays=30),
    ],
    "note: The run went back. It went from update 9 to 4.": updates(1, 9) + updates(5, 6),
    "note: 3 updates not recorded. The first gap is before update 6.": updates(1, 2) + updates(6, 7),
}


@pytest.mark.parametrize("words", PLANTED, ids=lambda words: words[:40])
def test_a_planted_fault_is_the_first_finding(tmp_path, words):
    assert words in said(tmp_path, PLANTED[words])[0]


def test_a_scale_that_finds_its_level_is_not_collapsing(tmp_path):
    lines = overflows(1, *(2**k for k in range(16, 4, -1))) + updates(1, 20, loss_scale=16)
    (only,) = said(tmp_path, lines)
    assert only.startswith("note: 12 skips")


@given(st.lists(st.sampled_from(["apply", "skip"]) | st.integers(1, 5), min_size=1, max_size=40))
def test_however_often_a_run_goes_back_the_last_attempt_at_each_update_stands(tmp_path, moves):
    lines, kept = [], []
    for at, move in enumerate([*moves, "apply"]):
        if isinstance(move, int):
            del kept[-move:]
            continue
        lines.append(update(len(kept) + 1, "loss" if move == "skip" else None, loss=at))
        kept += [at] * (move == "apply")
    windows = history.read(written(tmp_path, lines)).windows
    assert windows.loss[windows.applied > 0].tolist() == kept
    assert (np.diff(windows.number) >= 0).all()


SAVED_AS = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "marked": lambda text: codecs.BOM_UTF8 + text.encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "blank lines": lambda text: ("\n" + text.replace("\n", " \n\n")).encode(),
    "no last newline": lambda text: text.rstrip().encode(),
    "new keys": lambda text: text.replace('"lr"', '"x": 1, "lr"').encode(),
}


@pytest.mark.parametrize("way", SAVED_AS)
def test_a_recording_reads_the_same_however_it_was_saved(tmp_path, way):
    path = written(tmp_path, [*samples({}, DEAD, names=["é", "語"]), logged(2, é=1)])
    expected = history.read(path)
    path.write_bytes(SAVED_AS[way](path.read_text()))
    np.testing.assert_equal(history.read(path), expected)


def test_a_file_may_be_cut_at_any_byte_of_its_last_line(tmp_path):
    path = written(tmp_path, updates(1, 2))
    whole = path.read_bytes()
    for lost in range(2, len(whole.splitlines()[-1]) + 1):
        path.write_bytes(whole[:-lost])
        read = history.read(path)
        assert (read.windows.number.tolist(), read.flaws) == ([1], history.Flaws(cut_off=True))


def test_damaged_lines_are_left_out_and_named(tmp_path):
    damaged = [[1], {}, update(2, loss="x"), sample(1, size=3), sample(9), update(2, loss_scale=0)]
    lines = [*samples({}), *damaged, update(2)]
    assert said(tmp_path, lines) == ["warning: 6 damaged lines. Left out: line 5, 6, 7, 8, 9 and 1 more."]


@pytest.mark.slow
@given(st.lists(st.floats(-9, 9) | st.just(np.nan), max_size=200), st.integers(1, 20))
def test_thinning_keeps_the_extremes_and_both_ends(values, runs):
    values = np.array(values)
    known, kept = values[~np.isnan(values)], values[thinning.extremes(values, runs)]
    assert len(kept) <= 2 * runs + 2
    for pick in (np.min, np.max, lambda v: v[0], lambda v: v[-1]) if len(known) else ():
        assert pick(kept) == pick(known)


def test_a_long_run_keeps_its_one_spike_dip_skip_and_hot_cell(tmp_path):
    charts = pytest.importorskip("surestep.recording.charts")
    lines = [{"kind": "parameters", "names": [f"p{n}" for n in range(450)], "fp16": False}]
    for number in range(1, 20_001):
        lines += overflows(number, 0.5) * (number == 7001)
        lines.append(update(number, loss={4321: 50, 4322: 0.25}.get(number, 1), grad_norm=1 + (number == 77)))
        if number % 50 == 0:
            lines.append(sample(number, 450, grad_norm=[1] * 449 + [1000 if number == 950 else 1]))
    read = history.read(written(tmp_path, lines))

    def points(title, name):
        (trace,) = drawn(read)[title].select_traces({"name": name})
        assert len(trace.x) < 2100
        return set(zip(trace.x, trace.hovertext or trace.y, strict=True))

    assert {(4321, 50), (4322, 0.25)} < points("Loss", "loss")
    assert (77, 2) in points("Gradient norm", "norm")
    assert (7001, 0.5) in points("Loss scale", "scale")
    assert points("Loss", "skipped") == {(7001, "update 7,001: 1 skip<br>a gradient was not finite<br>a")}
    cells = charts.heat_map(read, (1, 20_000)).data[0]
    ((row, column),) = np.argwhere(cells.customdata == 1000)
    assert cells.z.size <= charts.CELLS
    assert (cells.y[row], cells.z[row, column]) == ("p448 and 1 more", 3)
    assert cells.x[column] < 950 < cells.x[column + 1]


def test_crowded_skips_share_marks_that_count_them_all(tmp_path):
    charts = pytest.importorskip("surestep.recording.charts")
    lines = [line for number in range(1, 1001) for line in (*overflows(number, 1, 1), update(number))]
    (marks,) = drawn(history.read(written(tmp_path, lines)))["Loss"].select_traces({"name": "skipped"})
    assert len(marks.x) <= charts.MARKS
    assert sum(int(text.split(": ")[1].split()[0]) for text in marks.hovertext) == 2000


@given(st.lists(st.floats(-9, 9) | st.just(1e300), min_size=1, max_size=40), st.integers(1, 12))
def test_a_trailing_mean_is_of_the_latest_values_even_after_a_vast_one(values, length):
    expected = [np.mean(values[max(at + 1 - length, 0) : at + 1]) for at in range(len(values))]
    assert thinning.trailing_means(np.array(values), length) == pytest.approx(expected)


@pytest.mark.parametrize("length", [600, 6000])
def test_the_mean_line_does_not_rise_before_a_spike(tmp_path, length):
    lines = [update(number, loss=100 if number == 310 else 1) for number in range(1, length + 1)]
    (mean,) = drawn(history.read(written(tmp_path, lines)))["Loss"].select_traces({"name": "mean"})
    first = np.flatnonzero(mean.y > 1.001)[0]
    assert mean.x[first] == 310
    assert mean.line.shape == "hv" or mean.x[first - 1] == 309


def test_metrics_and_values_go_back_with_the_run(tmp_path):
    lines = [logged(0, v=9), *(update(n, metrics={"a": n, "b": None}) for n in (1, 2)), logged(2, v=8, w=1)]
    lines += [
        update(3, metrics={"a": 3, "gone": 1}, largest={"w": 1}),
        logged(3, v=7, gone=1),
        logged(2, v=6),
    ]
    lines += [update(3, "loss", metrics={"a": 99}), update(3, metrics={"a": 4})]
    read = history.read(written(tmp_path, lines))
    np.testing.assert_equal(read.metrics, {"a": ([1, 2, 3], [1, 2, 4]), "b": ([1, 2], [np.nan] * 2)})
    np.testing.assert_equal(read.values, {"v": ([0, 2], [9, 6]), "w": ([2], [1])})
    assert read.largest == {}


def test_validation_is_drawn_with_what_it_validates_and_a_constant_is_told_in_words(plotly, tmp_path):
    lines = [logged(0, val_loss=3, bleu=1, **{"eval/acc": 0})]
    lines += [update(n, metrics={"acc": n, "Loss": n, "tokens": 64}, lr=[0.1, 0.01]) for n in (1, 2)]
    path = written(tmp_path, [*lines, logged(2, val_loss=2, bleu=5)])
    found = [(p.title, [c.name for c in p.curves]) for p in panels([Run("", history.read(path))])]
    assert found[0] == ("Loss", ["loss", "val_loss"])
    assert found[2:6] == [
        ("acc", ["acc", "eval/acc"]),
        *((name, [name]) for name in ("Loss", "tokens", "bleu")),
    ]
    assert report(path).exit_code == 0
    page = (tmp_path / "run.html").read_text("utf-8")
    assert re.findall("<h2>(.*?)</h2>", page) == ["Loss", "Gradient norm", "acc", "Loss", "bleu"]
    assert "not drawn: tokens 64, loss scale 1, learning rate 0.1 (lowest group 0.01)." in page


def test_metrics_beyond_the_most_are_named(plotly, tmp_path, monkeypatch):
    monkeypatch.setattr("surestep.recording.page.METRICS", 1)
    report(written(tmp_path, [update(n, metrics={"a": n, "b": n}) for n in (1, 2)]))
    page = (tmp_path / "run.html").read_text("utf-8")
    assert "<h2>a</h2>" in page and "<h2>b</h2>" not in page and "and not b." in page


def test_runs_are_compared_in_shared_charts_under_names_that_differ(plotly, tmp_path):
    first = written(tmp_path, updates(1, 20, grad_norm=7), "a/run.jsonl")
    second = written(tmp_path, [update(n, loss=n, lr=[0.2], metrics={"m": n}) for n in (1, 2)], "b/run.jsonl")
    result = report(first, second, first)
    assert result.stdout.startswith("warning: a/run.jsonl: The gradient is always clipped")
    assert "0.1 in a/run.jsonl but 0.2 in b/run.jsonl" in (first.parent / "comparison.html").read_text(
        "utf-8"
    )
    figures = drawn(history.read(first), history.read(second))
    one, two = figures["Loss"].data
    assert (one.name, len(one.y), two.name, two.y.tolist()) == ("run 0", 20, "run 1", [1, 2])
    assert one.line.color != two.line.color == figures["m"].data[0].line.color
    assert "the recording itself" in refusal(report(first, second, "-o", second))
    assert "missing.jsonl: No such file" in refusal(report(first, tmp_path / "missing.jsonl"))
    assert "at most 8" in refusal(report(*range(9)))


@pytest.fixture
def plotly():
    pytest.importorskip("plotly")


ODD_RUNS = {
    "one update": updates(1, 1),
    "only skips": [update(1, "loss", loss=None, grad_norm=None)] * 2,
    "no finite metric": [update(1, metrics={"a": None}), logged(1, val_loss=None, b=None)],
    "no rate": updates(1, 2, lr=[None]),
    "zeros": [*samples({"grad_norm": [0, 0], "weight_norm": [None, 0]}), update(2, loss=0, grad_norm=0)],
    "vast": [*samples({"grad_norm": [1e300, 1e-300]}), update(2, loss=-1e300, grad_norm=1e300)],
}


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("name", ODD_RUNS)
def test_an_odd_run_still_gets_its_page(plotly, tmp_path, name):
    assert report(written(tmp_path, ODD_RUNS[name]), FIXTURE).exit_code == 0
    result = report(written(tmp_path, ODD_RUNS[name]))
    assert result.exit_code == 0, result.exception
    assert 'id="gradient-norm"' in (tmp_path / "run.html").read_text("utf-8")


def test_the_command_prints_the_findings_and_writes_where_it_is_told(plotly, tmp_path):
    result = report(FIXTURE, "-o", tmp_path / "new" / "page.html")
    assert "unused: none in any sample" in result.stdout
    assert result.stdout.endswith(f"wrote {tmp_path / 'new' / 'page.html'}\n")
    assert "unused: none in any sample" in (tmp_path / "new" / "page.html").read_text("utf-8")


def test_a_name_cannot_steer_the_terminal_or_exceed_its_encoding(plotly, tmp_path):
    path = written(tmp_path, samples(DEAD, DEAD, names=["", "a語\x1b[2J"]))
    assert "a??[2J: none" in CliRunner(charset="cp1252").invoke(app, ["report", str(path)]).stdout


@pytest.mark.parametrize(
    ("content", "why"),
    [
        (b"", "is empty"),
        (b"step,loss\n1,2\n", "is not made by surestep.Recorder"),
        (json.dumps(update(1)).encode(), "is not made by surestep.Recorder"),
        (codecs.encode(b"{}" * 99, "zlib"), "is not made by surestep.Recorder"),
        (json.dumps(HEADER).encode(), "without an update"),
        (f"{json.dumps(HEADER)}\n???\n".encode(), "damaged from line 2"),
        (f'{json.dumps(HEADER)}\n{{"kind": "Update"}}\n'.encode(), "damaged from line 2"),
        (json.dumps(HEADER | {"format": 2}).encode(), "upgrade surestep"),
        (
            "\n".join(map(json.dumps, [HEADER, update(1), HEADER | {"format": 2}])).encode(),
            "upgrade surestep",
        ),
    ],
    ids=["empty", "csv", "reports", "compressed", "just begun", "damaged", "edited", "newer", "newer later"],
)
def test_a_file_that_cannot_be_shown_is_refused_in_one_line(plotly, tmp_path, content, why):
    (tmp_path / "run.jsonl").write_bytes(content)
    assert why in refusal(report(tmp_path / "run.jsonl"))
    assert not (tmp_path / "run.html").exists()


def test_a_bad_path_is_named_and_the_recording_is_never_overwritten(plotly, tmp_path):
    path = written(tmp_path, updates(1, 2)).rename(tmp_path / "run.html")
    before = path.read_bytes()
    assert "missing.jsonl: No such file" in refusal(report(tmp_path / "missing.jsonl"))
    assert "the recording itself" in refusal(report(path))
    assert "a folder" in refusal(report(path, "-o", tmp_path))
    assert "--output" in refusal(report(path, "-o", path / "page.html"))
    assert path.read_bytes() == before


def test_without_plotly_it_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "plotly", None)
    assert '".[report]"' in refusal(report(FIXTURE))
