"""Spikes and dropped batches, from a run to its log and its page."""

import json

import pytest

import surestep
from tests.recording.test_page import report
from tests.support.steppers import INF, point


def test_the_log_and_the_page_name_a_spike_and_a_dropped_batch(tmp_path):
    pytest.importorskip("plotly")
    model, stepper = point(accumulate=2, spikes=surestep.SpikeGuard(warmup=1))
    with surestep.Recorder(stepper, path := tmp_path / "run.jsonl", every=1):
        list(stepper.run([1, 1, 1, INF, 50, 50, 2.5, 2.5, 1, 1], model, quarantine=print))
    header, *lines = map(json.loads, path.read_text().splitlines())
    found = [(u["updates"], u["reason"], u["dropped"], u["replays"]) for u in lines if u["kind"] == "update"]
    assert found == [
        (1, None, 0, 0),
        (2, None, 1, 0),
        (2, "spike", 2, 0),
        (2, "spike", 0, 0),
        (3, None, 0, 0),
    ]
    assert header["format"] == 1  # its readers take any reason for a skip, and pass over a new key

    assert report(path).stdout.splitlines()[:-1] == [
        "warning: 2 skips: the gradient norm spiked. At update 3. Culprits: w (2×). The spike guard kept "
        "them out of the weights.",
        "warning: 3 micro-batches dropped. Quarantine found them at update 2, 3. 1 of 2 windows made an "
        "update without them.",
    ]
    page = path.with_suffix(".html").read_text(encoding="utf-8")
    assert "<dt>dropped</dt><dd>3</dd>" in page and "update 3: 2 dropped by quarantine" in page


def test_one_dropped_batch_is_singular(tmp_path):
    pytest.importorskip("plotly")
    model, stepper = point(accumulate=2)
    with surestep.Recorder(stepper, path := tmp_path / "run.jsonl"):
        list(stepper.run([1, INF], model, quarantine=print))
    assert report(path).stdout.splitlines()[0] == (
        "warning: 1 micro-batch dropped. Quarantine found it at update 1. 1 of 1 window made an update "
        "without it."
    )
