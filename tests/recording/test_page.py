"""From a recording to its page: reading, findings, thinning and the command."""

import codecs
import json
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from surestep.cli import app
from surestep.recording import history, thinning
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


def written(folder, lines):
    path = folder / "run.jsonl"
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
    path = written(tmp_path, samples({}, DEAD, names=["é", "語"]))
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
        (trace,) = charts.curves(read)[title].select_traces({"name": name})
        assert len(trace.x) < 2100
        return set(zip(trace.x, trace.hovertext or trace.y, strict=True))

    assert {(4321, 50), (4322, 0.25)} < points("Loss", "loss")
    assert (77, 2) in points("Gradient norm", "norm")
    assert (7001, 0.5) in points("Loss scale", "scale")
    assert points("Loss", "skipped") == {(7001, "update 7,001: 1 skip<br>a gradient was not finite<br>a")}
    cells = charts.heat_map(read).data[0]
    ((row, column),) = np.argwhere(cells.customdata == 1000)
    assert cells.z.size <= charts.CELLS
    assert (cells.y[row], cells.z[row, column]) == ("p448 and 1 more", 3)
    assert cells.x[column] < 950 < cells.x[column + 1]


def test_crowded_skips_share_marks_that_count_them_all(tmp_path):
    charts = pytest.importorskip("surestep.recording.charts")
    lines = [line for number in range(1, 1001) for line in (*overflows(number, 1, 1), update(number))]
    (marks,) = charts.curves(history.read(written(tmp_path, lines)))["Loss"].select_traces(
        {"name": "skipped"}
    )
    assert len(marks.x) <= charts.MARKS
    assert sum(int(text.split(": ")[1].split()[0]) for text in marks.hovertext) == 2000


@pytest.fixture
def plotly():
    pytest.importorskip("plotly")


ODD_RUNS = {
    "one update": updates(1, 1),
    "only skips": [update(1, "loss", loss=None, grad_norm=None)] * 2,
    "no rate": updates(1, 2, lr=[None]),
    "zeros": [*samples({"grad_norm": [0, 0], "weight_norm": [None, 0]}), update(2, loss=0, grad_norm=0)],
    "vast": [*samples({"grad_norm": [1e300, 1e-300]}), update(2, loss=-1e300, grad_norm=1e300)],
}


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("name", ODD_RUNS)
def test_an_odd_run_still_gets_its_page(plotly, tmp_path, name):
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
        (json.dumps(HEADER | {"format": 2}).encode(), "upgrade surestep"),
        (
            "\n".join(map(json.dumps, [HEADER, update(1), HEADER | {"format": 2}])).encode(),
            "upgrade surestep",
        ),
    ],
    ids=["empty", "csv", "reports", "compressed", "just begun", "damaged", "newer", "newer later"],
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
