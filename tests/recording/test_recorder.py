import gc
import json
import logging
import math
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn

import surestep
from surestep import Recorder
from surestep.recording import history, logfile, sampling
from tests.support import fake_gpu
from tests.support.processes import python
from tests.support.steppers import (
    INF,
    NAN,
    PRECISIONS,
    Point,
    assert_identical,
    batches,
    descend,
    mlp,
    mse,
    point,
)

FIXTURE = Path(__file__).parents[1] / "data" / "recording-1.jsonl"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.jsonl"


def lines(path, kind):
    def strict(constant):
        raise AssertionError(f"{constant} is not JSON")

    found = [json.loads(line, parse_constant=strict) for line in path.read_text().splitlines()]
    return [line for line in found if line.pop("kind") == kind]


def sampled(path, model, stepper, **gradients):
    with Recorder(stepper, path):
        stepper.step(model(**gradients))
    (sample,) = lines(path, "sample")
    return sample


def test_every_report_is_a_line_of_strict_json(backend, path):
    model, stepper = point(clip_norm=2.0)
    with Recorder(stepper, path):
        windows = [(1.0, 1.0, 1), (INF, 1.0, 1), (1.0, NAN, 1), (1.0, 1.0, 0), (3.0, 1.0, 2)]
        reports = [stepper.step(model(w, loss), weight) for w, loss, weight in windows]
    assert json.loads(path.read_text().splitlines()[0]) == {"kind": "surestep.Recorder", "format": 1}
    assert lines(path, "update") == [report.as_dict() | {"clip_norm": 2.0} for report in reports]
    assert [report.reason for report in reports] == [None, "gradient", "loss", "empty", None]


def test_samples_fall_on_the_first_update_and_on_multiples_whatever_is_skipped(backend, path):
    model, stepper = point()
    with Recorder(stepper, path, every=3):
        for w in INF, 1, 2, INF, 3, 4, 5, 6, 7:
            stepper.step(model(w))
    assert [(s["updates"], s["grad_norm"]) for s in lines(path, "sample")] == [(1, [1]), (3, [3]), (6, [6])]


@pytest.mark.independent_parameters
@pytest.mark.parametrize("kind", [surestep.AdamW, torch.optim.AdamW])
@pytest.mark.parametrize("precision", PRECISIONS)
def test_norms_are_those_of_the_big_batch_in_float64(backend, path, precision, kind):
    model, window = mlp(), batches(3)
    exact = mlp().double()
    exact.load_state_dict(model.state_dict())
    mse(exact, [torch.cat(parts).double() for parts in zip(*window, strict=True)]).backward()

    optimizer = kind(surestep.groups.no_decay(model, 0.1))  # whose order is not the model's
    scale = 256.0 if precision and "fp16" in precision else None
    stepper = surestep.Stepper(
        model, optimizer, precision=precision, accumulate=3, clip_norm=0.01, loss_scale=scale
    )
    with Recorder(stepper, path):
        list(stepper.run(window, lambda batch: mse(model, batch, precision)))

    (sample,), rel = lines(path, "sample"), 1e-3 if precision in (None, "fp32") else 3e-2
    assert lines(path, "parameters") == [{"names": list(exact.state_dict()), "fp16": scale is not None}]
    assert sample["grad_norm"] == pytest.approx([p.grad.norm().item() for p in exact.parameters()], rel=rel)
    assert sample["weight_norm"] == pytest.approx([p.norm().item() for p in exact.parameters()], rel=rel)


@pytest.mark.parametrize(("order", "norm"), [(1, 7), (2, 5), (3, 4.498), (math.inf, 4)])
def test_gradient_norms_have_the_order_of_the_clip(backend, path, order, norm):
    model = Point(w=[6, 8])
    sample = sampled(path, model, descend(model, norm_type=order, clip_value=1.0), w=[3, -4])
    assert (sample["grad_norm"], sample["weight_norm"]) == ([norm], [10])


# At a loss scale of 4: two zeros, three below 2**-14, four in range, and one at 2**15.
SPREAD = [0, -0.0, 2**-24, -(2**-20), 0.99 * 2**-16, 2**-16, 1, -1, 0.99 * 2**13, -(2**13)]


@pytest.mark.parametrize("hook", [False, True])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("precision", ["fp32", "fp16-true"])
def test_shares_are_of_the_gradient_as_the_backward_pass_held_it(backend, path, precision, reduction, hook):
    model = Point(w=[0] * 10)
    stepper = descend(model, precision=precision, reduction=reduction, loss_scale=4.0)
    if hook:  # which unscales the gradients first
        stepper.register_gradient_hook(len)
    with Recorder(stepper, path):
        stepper.step(model(SPREAD), weight=64)
    (sample,) = lines(path, "sample")
    assert (sample["zero"], sample["tiny"], sample["huge"]) == ([0.2], [0.3], [0.1])


def test_a_large_gradient_is_counted_in_pieces(path, monkeypatch):
    monkeypatch.setattr(sampling, "BATCH", 3)
    model = Point(w=[0] * 10)
    sample = sampled(path, model, descend(model, loss_scale=4.0), w=SPREAD)
    assert (sample["zero"], sample["tiny"], sample["huge"]) == ([0.2], [0.3], [0.1])


@pytest.mark.parametrize("kind", [surestep.SGD, torch.optim.SGD])
@pytest.mark.parametrize("precision", ["fp32", "bf16-true"])
def test_a_sparse_gradient_counts_its_repeated_rows_once_and_its_absent_ones_as_zero(path, precision, kind):
    model = nn.Embedding(10, 4, sparse=True)
    stepper = descend(model, kind, precision=precision)
    with Recorder(stepper, path):
        stepper.step(model(torch.tensor([7, 7, 7, 2, 2, 2, 2])).float().sum())
    (sample,) = lines(path, "sample")
    assert (sample["grad_norm"], sample["zero"], sample["tiny"]) == ([10], [0.8], [0])  # 2 × √(3² + 4²)


def test_odd_parameters_are_sampled_too(backend, path):
    model = nn.ParameterDict(
        {
            "complex": torch.tensor([3 + 4j, 0]),
            "doubles": torch.tensor(2.0, dtype=torch.float64),
            "empty": torch.zeros(0),
            "last": torch.ones(1, 2, 2, 1).to(memory_format=torch.channels_last),
        }
    )
    stepper = descend(model)
    with Recorder(stepper, path):
        stepper.step(sum(p.abs().square().sum() for p in model.values()) / 2)  # each is its own gradient
    (sample,) = lines(path, "sample")
    assert sample["grad_norm"] == sample["weight_norm"] == [5, 2, 0, 2]
    assert sample["zero"] == [0.5, 0, None, 0]


def test_an_unused_parameter_has_no_gradient_and_a_frozen_one_joins_when_it_is_thawed(backend, path):
    model = Point(late=3, unused=4, w=0)
    model.late.requires_grad_(False)
    stepper = surestep.Stepper(model, [surestep.SGD([p], lr=0.0) for p in reversed([*model.parameters()])])
    with Recorder(stepper, path, every=1):
        for _ in range(2):
            stepper.step(model(2))
        model.late.requires_grad_(True)
        stepper.step(model(2, late=5))
    assert [line["names"] for line in lines(path, "parameters")] == [["unused", "w"], ["late", "unused", "w"]]
    read = history.read(path)
    assert read.names == ["late", "unused", "w"]
    expected = torch.tensor([[NAN, NAN, 5], [0, 0, 0], [2, 2, 2]])
    torch.testing.assert_close(torch.tensor(read.statistics["grad_norm"]), expected, equal_nan=True)
    assert read.statistics["zero"][1].tolist() == [1, 1, 1]


@pytest.mark.parametrize("precision", ["fp32", "bf16-true", "fp16-mixed"])
def test_recording_changes_no_bit_of_the_training(backend, path, precision):
    def train(record):
        torch.manual_seed(0)
        model = mlp()
        stepper = descend(model, surestep.AdamW, precision=precision, accumulate=2, clip_norm=0.1)
        if record:
            Recorder(stepper, path, every=1)
        list(stepper.run(batches(6), lambda batch: mse(model, batch, precision)))
        return stepper.fp32_weights(), torch.get_rng_state()

    assert_identical(train(record=True), train(record=False))


def test_a_replayed_window_is_one_line(backend, path):
    model, stepper = point(precision="fp16-true")
    with Recorder(stepper, path):
        list(stepper.run([4.0], model))  # 4 × 2**13 is the first to fit
    assert [(u["applied"], u["replays"], u["loss_scale"]) for u in lines(path, "update")] == [
        (True, 3, 2**13)
    ]


def test_the_skips_that_end_a_run_are_in_the_file(backend, path):
    model, stepper = point(max_skips=2)
    with pytest.raises(surestep.DivergenceError), Recorder(stepper, path):
        for _ in range(3):
            stepper.step(model(INF))
    assert [update["culprits"] for update in lines(path, "update")] == [["w"], ["w"]]


def test_it_need_not_be_kept_and_does_not_keep_its_stepper(backend, path):
    model, stepper = point()
    Recorder(stepper, path)
    gc.collect()
    stepper.step(model(1))
    alive = weakref.ref(stepper)
    del stepper
    assert alive() is None
    assert len(lines(path, "update")) == 1


def test_a_second_recorder_takes_the_file_over(backend, path):
    model, stepper = point()
    Recorder(stepper, path)
    stepper.step(model(1))
    with Recorder(stepper, str(path)):
        stepper.step(model(1))
        stepper.step(model(1))
    read = history.read(path)
    assert (read.windows.number.tolist(), read.flaws) == ([1, 2, 3], history.Flaws())


def test_closing_stops_it_and_may_be_repeated(backend, path):
    model, stepper = point()
    with Recorder(stepper, str(path)) as recorder:
        stepper.step(model(1))
    recorder.close()
    stepper.step(model(1))
    assert len(lines(path, "update")) == 1


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_the_host_never_waits_for_the_update_that_it_records(gpu, no_waiting, path, reduction):
    model = Point(w=[3, 4]).to(gpu)
    stepper = descend(model, precision="fp16-true", loss_scale=4.0, reduction=reduction)
    with Recorder(stepper, path, every=1):
        for done, slope in enumerate([1, INF, 2]):
            with no_waiting():
                stepper.step((model.w.float() * slope)[0])
            assert len(lines(path, "update")) == done
    assert [(s["grad_norm"], s["zero"]) for s in lines(path, "sample")] == [([1], [0.5]), ([2], [0.5])]


def test_only_transfers_cross_between_the_host_and_a_device(path):
    with fake_gpu.unreadable() as device:
        model = nn.Linear(2, 2, device=device)
        stepper = descend(model, precision="bf16-true", reduction="sum")
        with Recorder(stepper, path), fake_gpu.Crossings():
            stepper.step(model.weight.sum())
        assert len(lines(path, "sample")) == 1


def session(path, start, stop, checkpoint):
    """Updates from `start` to `stop`, with a skip before the fifth. A checkpoint is saved after the third."""
    model, stepper = point()
    with Recorder(stepper, path, every=2):
        if start:
            surestep.load(checkpoint, stepper)
        for number in range(start + 1, stop + 1):
            if number == 5:
                stepper.step(model(INF))
            stepper.step(model(number, loss=number + start / 10))
            if number == 3:
                surestep.save(checkpoint, stepper)


@pytest.mark.parametrize("reached", [3, 4, 7])
def test_a_resumed_run_keeps_every_line_and_reads_as_one_history(backend, path, tmp_path, reached):
    session(path, 0, reached, tmp_path / "saved.pt")
    before = path.read_bytes()
    session(path, 3, 6, tmp_path / "saved.pt")
    assert path.read_bytes().startswith(before)
    read = history.read(path)
    assert read.windows.number.tolist() == [1, 2, 3, 4, 5, 5, 6]
    assert read.windows.loss.tolist() == pytest.approx([1, 2, 3, 4.3, 1, 5.3, 6.3])
    assert (read.sampled.tolist(), read.skips) == ([1, 2, 4, 6], [(5, "gradient", ("w",))])
    assert read.flaws == history.Flaws(rewinds=[(reached, 3)] if reached > 3 else [])


@pytest.mark.parametrize(("lost", "kept"), [(1, True), (2, False), (40, False)])
def test_a_cut_off_last_line_is_mended_before_more_is_appended(path, tmp_path, monkeypatch, lost, kept):
    monkeypatch.setattr(logfile, "_BLOCK", 7)
    session(path, 0, 3, tmp_path / "saved.pt")
    path.write_bytes(path.read_bytes()[:-lost])
    session(path, 3, 4, tmp_path / "saved.pt")
    assert [update["updates"] for update in lines(path, "update")] == [1, 2, *[3] * kept, 4]


FOREIGN = {
    "text": b"notes, with no newline",
    "another log": b'{"step": 1, "loss": 2.0}\n{"step": 2, "lo',
    "no format": b'{"kind": "surestep.Recorder"}\n',
    "a list": b"[1]\n",
    "nested": b"[" * 5000,
    "binary": bytes(range(256)) * 100,
    "utf-16": '{"kind": "surestep.Recorder", "format": 1}\n'.encode("utf-16"),
    "newer": b'{"kind": "surestep.Recorder", "format": 2}\n{"cut',
}


@pytest.mark.parametrize("name", FOREIGN)
def test_a_foreign_or_newer_file_is_refused_and_not_touched(path, name):
    path.write_bytes(FOREIGN[name])
    model, stepper = point()
    with pytest.raises(ValueError, match="upgrade surestep" if name == "newer" else "not made by surestep"):
        Recorder(stepper, path)
    stepper.step(model(1))
    assert path.read_bytes() == FOREIGN[name]


def test_bad_arguments_are_named_before_a_file_is_made(path, tmp_path):
    model, stepper = point()
    for arguments, message in [
        ((model, path), "stepper: got a Point; give a surestep.Stepper"),
        ((stepper, None), "path=None"),
        ((stepper, tmp_path), "is not a file"),
        ((stepper, path, 0), "every=0"),
        ((stepper, path, 2.5), "every=2.5"),
    ]:
        with pytest.raises(ValueError, match=message):
            Recorder(*arguments)
    assert not path.exists()


def test_an_empty_file_and_a_missing_folder_are_taken(path, tmp_path):
    path.touch()
    for each in path, tmp_path / "new" / "run.jsonl":
        assert sampled(each, *point(), w=2)["grad_norm"] == [2]


def test_a_full_disk_warns_once_and_loses_only_its_own_lines(path, caplog):
    resource = pytest.importorskip("resource")
    model, stepper = point()
    stepper.step(model(1))  # so that no kernel is cached under the limit
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with Recorder(stepper, path, every=1), caplog.at_level(logging.WARNING):
        resource.setrlimit(resource.RLIMIT_FSIZE, (path.stat().st_size + 30, limits[1]))
        try:
            for _ in range(3):
                stepper.step(model(1))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        stepper.step(model(1))
    assert caplog.text.count("unrecorded") == 1
    assert (stepper.updates, history.read(path).sampled.tolist()) == (5, [5])
    assert len(lines(path, "update")) == 1


def test_format_1_opens_and_can_be_continued(path):
    """The fixture is never rewritten: every later version has to pass this."""
    read = history.read(FIXTURE)
    assert read.windows.number.tolist() == [1, 1, 2, 3, 4, 4]
    assert read.windows.loss_scale.tolist() == [1024, 512, 512, 512, 512, 512]
    assert read.windows.loss[read.windows.applied > 0].tolist() == [4, 3, 2.5, 1.5]
    assert read.skips == [(1, "gradient", ("w",)), (4, "loss", ())]
    assert (read.names, read.sampled.tolist(), read.fp16) == (["w", "unused"], [1, 2, 4], True)
    assert read.statistics["grad_norm"].tolist() == [[5, 10, 2], [0, 0, 0]]
    assert read.statistics["zero"].tolist() == [[0, 0, 0.5], [1, 1, 1]]
    assert read.flaws == history.Flaws(rewinds=[(3, 2)], cut_off=True)

    path.write_bytes(FIXTURE.read_bytes())
    model, stepper = point()
    for _ in range(4):
        stepper.step(model(1))
    with Recorder(stepper, path):
        stepper.step(model(1))
    assert history.read(path).windows.number.tolist() == [1, 1, 2, 3, 4, 4, 5]


@pytest.mark.slow
def test_the_end_of_the_process_writes_the_update_that_was_held_back(path):
    script = """
import sys, torch, surestep
from surestep import Recorder
from tests.support import fake_gpu

until_the_end = fake_gpu.deferring()
until_the_end.__enter__()
model = torch.nn.Linear(1, 1)
stepper = surestep.Stepper(model, surestep.SGD(model.parameters()))
Recorder(stepper, sys.argv[1])
stepper.step(model.bias.sum())
assert "update" not in open(sys.argv[1]).read()
assert not {"plotly", "pydantic"} & sys.modules.keys()
"""
    python("-c", script, path)
    assert len(lines(path, "update")) == 1


@pytest.mark.parametrize(
    "tail", [b"[" * 100_000, b'{"a":' * 50_000, bytes(1 << 22)], ids=["lists", "dicts", "NULs"]
)
def test_a_last_line_of_rubbish_is_dropped_however_deep_or_long(path, tmp_path, monkeypatch, tail):
    monkeypatch.setattr(logfile, "_BLOCK", 64)  # at which a quadratic search would take minutes
    session(path, 0, 3, tmp_path / "saved.pt")
    path.write_bytes(path.read_bytes() + tail)
    session(path, 3, 4, tmp_path / "saved.pt")
    assert [update["updates"] for update in lines(path, "update")] == [1, 2, 3, 4]
