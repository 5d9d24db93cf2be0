"""`surestep demo --checkpoint`."""

import signal

import pytest
import torch
from typer.testing import CliRunner

import surestep
from surestep.cli import app
from surestep.cli.demo.data import Corpus
from tests.support.tensors import assert_same


def demo(path, *options):
    arguments = ["--steps", "3", "--precision", "fp32", "--checkpoint", str(path), *options]
    return CliRunner().invoke(app, ["demo", *arguments])


def trained(path):
    return torch.load(path, weights_only=True)["trained"]


@pytest.fixture
def stop_at(monkeypatch):
    """Sends this process a signal during one micro-batch."""
    batch = Corpus.batch

    def arrange(position, number):
        def interrupted(corpus, n):
            if n == position:
                signal.raise_signal(number)
            return batch(corpus, n)

        monkeypatch.setattr(Corpus, "batch", interrupted)

    return arrange


@pytest.mark.slow
@pytest.mark.slow
@pytest.mark.parametrize(("number", "position"), [(signal.SIGINT, 2), (signal.SIGTERM, 3)])
def test_a_signal_saves_and_the_same_command_goes_on_exactly(number, position, stop_at, tmp_path):
    whole, handler = demo(tmp_path / "whole.pt", "--json"), signal.getsignal(number)
    stop_at(position, number)
    first = demo(tmp_path / "run.pt", "--json")
    assert first.exit_code == 128 + number and "run the same command" in first.stderr
    assert (trained(tmp_path / "run.pt")[0]["stepper"]["window"] is not None) == (position == 2)
    second = demo(tmp_path / "run.pt", "--json")
    assert (second.exit_code, second.stderr) == (0, "")
    assert first.stdout and first.stdout + second.stdout == whole.stdout
    assert_same(trained(tmp_path / "run.pt"), trained(tmp_path / "whole.pt"))
    assert signal.getsignal(number) == handler


def test_a_finished_run_shows_its_whole_curve_again_and_changed_options_are_named(tmp_path):
    demo(tmp_path / "run.pt", "--json")
    again = demo(tmp_path / "run.pt", "--seed", "1")
    assert again.exit_code == 0 and "3 applied" in again.stdout and "resumed" in again.stdout
    assert "was saved with --seed 0;" in again.stderr


def test_a_path_that_cannot_serve_is_refused_before_training_and_left_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    model = torch.nn.Linear(1, 1)
    surestep.save(tmp_path / "other.pt", surestep.Stepper(model, surestep.SGD(model.parameters())))
    for name in ("notes.txt", "notes.txt/run.pt", "other.pt", ""):
        result = demo(tmp_path / name)
        assert (result.exit_code, result.stdout) == (2, "")
        assert result.stderr.startswith(f"error: --checkpoint {tmp_path / name}: ")
    assert (tmp_path / "notes.txt").read_text() == "mine"
