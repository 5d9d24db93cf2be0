"""Metrics, `Recorder.log` and a spike's layers: in the file, and in the sinks."""

import json
import logging

import pytest
import torch

import surestep
from surestep import Recorder
from surestep.recording import history
from surestep.recording.remarks import remarks
from tests.support.steppers import INF, NAN, Point, descend, point


class Calls(list):
    def __call__(self, values, *, step):
        self.append((step, {**values}))
        values.clear()  # which must not reach the next sink


def train(path, sinks):
    """Two applied updates around a skip, with values logged before, between and after them."""
    model = Point(w=0, b=0)
    optimizer = surestep.SGD([{"params": [model.w]}, {"params": [model.b], "lr": 0.5}], lr=0.25)
    stepper = surestep.Stepper(model, optimizer)
    with Recorder(stepper, path, sinks=sinks) as recorder:
        recorder.log(val_loss=9)
        for w, accuracy in (3, 0.5), (INF, 0.0), (4, NAN):
            stepper.log(accuracy=accuracy)
            stepper.step(model(w, loss=2))
            recorder.log(val_loss=torch.tensor(w))


SENT = [
    (0, {"val_loss": 9}),
    (1, {"loss": 2, "grad_norm": 3, "lr": 0.5, "accuracy": 0.5}),
    (1, {"val_loss": 3}),
    (2, {"loss": 2, "grad_norm": 4, "lr": 0.5}),
    (2, {"val_loss": 4}),
]


def test_the_file_has_metrics_and_values_in_their_order(backend, tmp_path):
    train(tmp_path / "run.jsonl", ())
    lines = map(json.loads, (tmp_path / "run.jsonl").read_text().splitlines())
    assert [
        (x["updates"], x.get("metrics") or x["values"]) for x in lines if x["kind"] in ("update", "values")
    ] == [
        (0, {"val_loss": 9}),
        (1, {"accuracy": 0.5}),
        (1, {"val_loss": 3}),
        (1, {"accuracy": 0}),
        (1, {"val_loss": None}),
        (2, {"accuracy": None}),
        (2, {"val_loss": 4}),
    ]


def test_each_function_gets_the_finite_numbers_of_applied_updates(backend):
    train(None, sinks := [Calls(), Calls()])
    assert sinks == [SENT, SENT]


@pytest.mark.slow
def test_tensorboard_reads_back_what_a_writer_was_given(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(tmp_path) as writer:
        train(None, [writer])
        read = events.EventAccumulator(str(tmp_path)).Reload()
    found = [(each.step, tag, each.value) for tag in read.Tags()["scalars"] for each in read.Scalars(tag)]
    assert sorted(found) == sorted((step, *item) for step, values in SENT for item in values.items())


def test_a_sink_that_raises_warns_once_and_stops_nothing(backend, tmp_path, caplog):
    def flaky(values, step):
        if step < 2:
            raise ConnectionError("no route")
        late(values, step=step)

    late, sound = Calls(), Calls()
    with caplog.at_level(logging.WARNING, "surestep"):
        train(tmp_path / "run.jsonl", [flaky, sound])
    (warning,) = [message for message in caplog.messages if "sink" in message]
    assert "flaky raised ConnectionError: no route" in warning
    assert (late, sound) == (SENT[3:], SENT)
    assert history.read(tmp_path / "run.jsonl").windows.applied.sum() == 2


@pytest.mark.parametrize("sinks", [print, "tensorboard", [None], [Calls]], ids=str)
def test_what_is_no_list_of_sinks_is_refused_before_a_file_is_made(tmp_path, sinks):
    with pytest.raises(ValueError, match=r"^sinks: "):
        Recorder(point()[1], tmp_path / "run.jsonl", sinks=sinks)
    assert not list(tmp_path.iterdir())


def test_a_bad_value_or_a_closed_recorder_is_refused():
    with Recorder(point()[1], None, sinks=[calls := Calls()]) as recorder:
        with pytest.raises(ValueError, match=r"^loss=: "):
            recorder.log(a=1, loss=1)
        with pytest.raises(ValueError, match=r"^a=: .* shape \(2,\)"):
            recorder.log(a=torch.ones(2))
    with pytest.raises(RuntimeError, match="closed"):
        recorder.log(a=1)
    assert calls == []


def test_values_after_a_load_are_of_the_loaded_update(backend, tmp_path):
    model, stepper = point()
    stepper.step(model(1))
    surestep.save(tmp_path / "run.pt", stepper)
    with Recorder(stepper, None, sinks=[calls := Calls()]) as recorder:
        stepper.step(model(1))
        surestep.load(tmp_path / "run.pt", stepper)
        recorder.log(a=1)
    assert [step for step, _ in calls] == [2, 1]


@pytest.mark.parametrize("norm_type", [2.0, INF])
def test_a_spike_between_samples_is_traced_to_its_layers(backend, tmp_path, norm_type):
    model = Point(calm=0, big=[0, 0], bigger=0, unused=0)
    stepper = descend(model, norm_type=norm_type, loss_scale=8.0)
    with Recorder(stepper, tmp_path / "run.jsonl"):
        for number in range(1, 13):
            size = 100 if number == 11 else 0
            stepper.step(model(calm=1, big=[3 * size, 4 * size], bigger=12 * size))
    read, big = history.read(tmp_path / "run.jsonl"), 500 if norm_type == 2 else 400
    assert read.largest == {11: {"bigger": 1200, "big": big, "calm": 1}}
    assert f"are in bigger (1.2e+03), big ({big}). " in remarks(read)[0].text


def test_values_sinks_and_a_spike_never_wait_for_a_gpu(gpu, no_waiting, tmp_path):
    model = Point().to(gpu)
    stepper = descend(model)
    with Recorder(stepper, tmp_path / "run.jsonl", sinks=[calls := Calls()]) as recorder:
        for slope in 1, 50, INF:
            with no_waiting():
                stepper.step(model.w.sum() * slope)
                recorder.log(w=model.w.sum())
    assert [(step, values["w"]) for step, values in calls if "w" in values] == [(1, -1), (2, -51), (2, -51)]
    assert history.read(tmp_path / "run.jsonl").largest == {2: {"w": 50}}
