import codecs
import io
import json
import math
import os
import re
import subprocess
import sys
from importlib.metadata import version

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from rich.console import Console
from typer.testing import CliRunner

from surestep.cli import app
from surestep.cli.demo import hardware, text
from surestep.cli.demo.curve import Curve
from surestep.cli.demo.data import CONTEXT, NEWLINE, PADDING, Batch, Corpus, hold_out
from surestep.cli.demo.model import ByteTransformer
from surestep.cli.demo.screen import Screen
from surestep.cli.demo.text import read_text
from surestep.cli.demo.training import make_stepper, one_late, train
from tests.support import fake_gpu

LINES = ["Un café, s'il vous plaît.", "“Voilà”", "the end"]
PLAIN = "\n".join(LINES) + "\n"
CPU = torch.device("cpu")


def demo(*options, charset="utf-8"):
    return CliRunner(charset=charset).invoke(app, ["demo", "--steps", "2", *map(str, options)])


def saved(folder, data, name="text.txt"):
    (folder / name).write_bytes(data)
    return folder / name


def refusal(result):
    assert (result.exit_code, result.stdout) == (2, "")
    (line,) = result.stderr.splitlines()
    return line


SAVED_AS = {
    **{name: PLAIN.encode(name) for name in ("utf-8", "utf-8-sig", "cp1252")},
    **{name: PLAIN.encode(name) for name in ("utf-16", "utf-16-le", "utf-16-be", "utf-32")},
    "utf-16-be with a mark": codecs.BOM_UTF16_BE + PLAIN.encode("utf-16-be"),
    "two encodings": LINES[0].encode() + "\n“Voilà”\nthe end".encode("cp1252"),
    "crlf": PLAIN.replace("\n", "\r\n").encode(),
    "cr": PLAIN.replace("\n", "\r").encode(),
    "blank lines": PLAIN.replace("\n", " \n\n\t\n").encode(),
    "decomposed accents": PLAIN.replace("é", "e\u0301").encode(),
    "end-of-file mark": PLAIN.encode() + b"\x1a",
    "coloured log": PLAIN.replace("end", "\x1b[1;31mend\x1b[0m").encode(),
}


@pytest.mark.parametrize("way", SAVED_AS)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, way):
    assert read_text(saved(tmp_path, SAVED_AS[way])).lines == LINES


def test_a_huge_file_is_cut_between_characters_and_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "MOST_BYTES", 5)
    read = read_text(saved(tmp_path, "éééé".encode()))
    assert read.lines == ["éé"]
    assert "UTF-8, first" in read.name


@pytest.mark.parametrize(
    ("data", "why"),
    [
        (b"", "is empty"),
        (codecs.BOM_UTF8 + b" \r\n\r\n", "is empty"),
        (bytes(range(256)) * 4, "binary"),
        (bytes(100), "binary"),
        (codecs.encode(PLAIN.encode(), "zlib"), "binary"),
    ],
    ids=["nothing", "blank", "every byte", "zeros", "compressed"],
)
def test_a_file_without_text_is_refused_in_one_line(tmp_path, data, why):
    assert why in refusal(demo("--text", saved(tmp_path, data)))


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("--text", "[bold]missing.txt"),
        ("--text", "."),
        ("--precision", "bf16"),
        ("--device", "cuda:99"),
        ("--device", "abacus"),
        ("--device", "meta"),
    ],
)
def test_a_bad_option_is_named_in_one_line(option, value):
    assert refusal(demo(option, value)).startswith(f"error: {option} {value}: ")


@pytest.mark.parametrize("option", ["--steps", "--accumulate"])
def test_a_count_of_zero_is_refused(option):
    result = demo(option, 0)
    assert result.exit_code == 2
    assert "Invalid value" in result.stderr


@given(st.lists(st.text("aé語🙂", min_size=1, max_size=100), min_size=1, max_size=20))
def test_a_long_line_is_wrapped_without_losing_or_splitting_a_character(words):
    pieces = Corpus([" ".join(words)]).lines
    assert all(0 < len(piece) < CONTEXT for piece in pieces)
    assert "".join(piece.decode() for piece in pieces).replace(" ", "") == "".join(words)


def test_held_out_lines_are_never_trained_on_even_if_they_repeat():
    lines = list(map(str, range(1000))) * 2
    trained, held = hold_out(lines)
    assert sorted(trained + held) == sorted(lines) and not {*trained} & {*held}
    assert 20 < len(held) < 80
    assert hold_out(held[:1] * 200) == (held[:1] * 200, [])


def test_the_version_is_the_installed_one():
    result = CliRunner().invoke(app, ["--version"])
    assert (result.exit_code, result.stdout) == (0, f"surestep {version('surestep')}\n")


def test_a_row_predicts_its_line_and_the_newline():
    inputs, targets, tokens = Corpus(["hi"], batch_size=1).batch(0)
    assert inputs[0, :3].tolist() == [NEWLINE, 104, 105]
    assert targets[0].tolist() == [104, 105, NEWLINE] + [PADDING] * (CONTEXT - 3)
    assert tokens == 3


def test_a_batch_depends_on_its_number_and_the_seed_alone():
    lines = list(map(str, range(1000)))
    corpus = Corpus(lines, seed=1)
    in_order = [corpus.batch(n).targets for n in range(4)]
    assert torch.equal(Corpus(lines, seed=1).batch(3).targets, in_order[3])
    assert not torch.equal(in_order[2], in_order[3])
    assert not torch.equal(Corpus(lines, seed=2).batch(3).targets, in_order[3])


def test_the_model_cannot_see_ahead():
    model, inputs = ByteTransformer(), torch.randint(256, (2, CONTEXT))
    torch.testing.assert_close(model(inputs)[:, :20], model(inputs[:, :20]))


def test_a_window_has_the_loss_and_gradient_of_its_lines_in_one_batch():
    model, corpus = ByteTransformer(), Corpus(LINES, batch_size=2)
    inputs, targets, tokens = zip(*map(corpus.batch, range(4)), strict=True)
    assert len(set(tokens)) > 1
    loss = model.loss(Batch(torch.cat(inputs), torch.cat(targets), sum(tokens)))
    norm = torch.nn.utils.get_total_norm(torch.autograd.grad(loss, list(model.parameters())))

    (report,) = train(model, make_stepper(model, steps=1, precision="fp32", accumulate=4), corpus, 1)
    assert (report.loss, report.grad_norm) == pytest.approx((loss.item(), norm.item()), rel=1e-5)


def test_the_model_learns_a_line_by_heart():
    model, corpus = ByteTransformer(), Corpus(["Voilà, a line."], batch_size=1)
    list(train(model, make_stepper(model, steps=40, precision="fp32", accumulate=1), corpus, 40))
    assert model.sample(2) == ["Voilà, a line."] * 2


@pytest.mark.parametrize(("cost", "precision"), [(0.3, "bf16-true"), (1.0, "fp32"), (30.0, "fp32")])
def test_half_precision_is_picked_only_where_it_is_fast(monkeypatch, cost, precision):
    monkeypatch.setattr(hardware, "_matmul_cost", lambda dtype: cost)
    assert hardware.fast_precision(CPU) == precision


def test_json_is_only_reports_and_a_slow_precision_warns_beside_it(monkeypatch):
    monkeypatch.setattr(hardware, "_matmul_cost", lambda dtype: 30.0)
    result = demo("--json", "--accumulate", 3, "--precision", "bf16-mixed")
    reports = [json.loads(line) for line in result.stdout.splitlines()]
    assert [(report["updates"], report["micro_batches"]) for report in reports] == [(1, 3), (2, 3)]
    assert reports[0]["loss"] == pytest.approx(math.log(256), abs=0.5)
    assert "30 times slower" in result.stderr


def test_a_recorded_run_holds_the_reports_that_were_printed(tmp_path):
    printed = demo("--json", "--record", tmp_path / "run.jsonl").stdout.splitlines()
    lines = list(map(json.loads, (tmp_path / "run.jsonl").read_text().splitlines()))
    assert [line["kind"] for line in lines[1:]] == [
        "update",
        "parameters",
        "sample",
        "values",
        "update",
        "values",
    ]
    assert [line["updates"] for line in (lines[4], lines[6])] == [1, 2]
    assert lines[6]["values"]["val_loss"] < lines[4]["values"]["val_loss"] < math.log(256) + 0.5
    assert [lines[1], lines[5]] == [json.loads(each) | {"kind": "update", "clip_norm": 1} for each in printed]


def test_a_record_that_is_another_file_or_cannot_be_made_is_refused_in_one_line(tmp_path):
    notes = saved(tmp_path, b"notes")
    assert "not made by surestep.Recorder" in refusal(demo("--record", notes))
    assert refusal(demo("--record", notes / "run.jsonl")).startswith("error: --record ")
    assert notes.read_bytes() == b"notes"


def test_the_seed_decides_the_run():
    first, again, other = (demo("--json", "--precision", "fp32", "--seed", n).stdout for n in (1, 1, 2))
    assert first == again != other


@pytest.mark.slow
@pytest.mark.parametrize("charset", ["utf-8", "ascii"])
def test_every_part_is_shown_in_any_encoding(tmp_path, charset):
    result = demo("--text", saved(tmp_path, PLAIN.encode(), "[red]語.txt"), charset=charset)
    assert result.exit_code == 0, result.exception
    for part in "[red]", "3 lines", "2 applied", "update 2", "What it writes", "GradScaler", " ms":
        assert part in result.stdout


def test_generated_text_cannot_steer_the_terminal(capsys):
    Screen().sample(["[/b] :smile: \x1b[2J\x9b\u202e\r."])
    assert "[/b] :smile: ?[2J???." in capsys.readouterr().out


@pytest.mark.parametrize("updates", [2, 1000])
def test_a_straight_fall_is_drawn_from_corner_to_corner(updates):
    console = Console(file=io.TextIOWrapper(io.BytesIO(), "ascii"), width=17)
    with console.capture() as drawn:
        console.print(Curve(torch.linspace(9, 1, updates).tolist()))
    rows = drawn.get().splitlines()[:9]
    assert all(row[8 + n] == "*" and row.count("*") <= 2 for n, row in enumerate(rows))


@pytest.mark.slow
def test_the_command_learns_the_manual_beyond_the_frequencies_of_its_bytes():
    command = [sys.executable, "-m", "surestep", "demo", "--steps", "100"]
    done = subprocess.run(command, capture_output=True, env=os.environ | {"PYTHONIOENCODING": "latin-1"})
    assert done.returncode == 0, done.stderr
    data = "\n".join(text.python_manual().lines).encode()
    entropy = torch.distributions.Categorical(torch.tensor(list(data)).bincount().float()).entropy()
    assert float(re.search(rb"Training loss \S+ to (\S+),", done.stdout)[1]) < entropy - 0.5
    assert float(re.search(rb"held-out (\S+)", done.stdout)[1]) < entropy - 0.3


def test_muon_starts_from_the_same_weights_and_makes_other_updates():
    runs = (demo("--json", "--precision", "fp32", "--optimizer", name) for name in ("adamw", "muon"))
    adamw, muon = ([json.loads(line)["loss"] for line in run.stdout.splitlines()] for run in runs)
    assert adamw[1] != muon[1] < muon[0] == adamw[0]
    assert "adamw or muon" in refusal(demo("--optimizer", "lion"))


def test_the_loop_never_reads_the_update_that_a_gpu_has_just_been_given():
    model, made, unread = ByteTransformer(), [], []
    model.register_forward_pre_hook(lambda *_: unread.extend("_read" in vars(each) for each in made[-1:]))
    with fake_gpu.deferring():
        stepper = make_stepper(model, steps=3, precision=None, accumulate=1)
        reports = train(model, stepper, Corpus(["a line"], batch_size=1), 3)
        assert [report.updates for report in one_late(made.append(r) or r for r in reports)] == [1, 2, 3]
    assert unread == [True, True]


def test_a_report_that_is_held_back_comes_before_the_error():
    def failing():
        yield 1
        raise OSError

    late = one_late(failing())
    assert next(late) == 1
    with pytest.raises(OSError):
        next(late)
