"""`Stepper.log` and `Report.metrics`."""

import copy
import json
import logging
import math
import pickle
from contextlib import nullcontext
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import surestep
from surestep.host_api import EmbeddedStepper
from surestep.training import metric_sums
from tests.support import stand_in
from tests.support.ranks import assert_agreed, collectives, everyones, mine, on, wrap
from tests.support.steppers import INF, NAN, Point, descend, point

pytestmark = pytest.mark.filterwarnings("ignore:a Stepper was dropped")


def step(stepper, model, weight=1, w=1, **values):
    with stepper.forward():
        stepper.log(**values)
        loss = model(w)
    return stepper.step(loss, weight)


WINDOWS = st.lists(
    st.tuples(st.integers(0, 1000), st.dictionaries(st.sampled_from("abc"), st.floats(-9, 9, width=32))),
    min_size=1,
    max_size=6,
)


@given(WINDOWS, st.sampled_from([float, torch.tensor]), st.sampled_from(["mean", "sum"]))
def test_a_metric_is_the_weighted_mean_of_the_micro_batches_that_gave_it(backend, window, kind, reduction):
    model, stepper = point(accumulate=len(window), reduction=reduction)
    step(stepper, model, earlier=1)
    stepper.flush()
    for weight, values in window:
        report = step(stepper, model, kind(weight), **{name: kind(v) for name, v in values.items()})
    gave = {name: [(values[name], w) for w, values in window if w and name in values] for name in "abc"}
    expected = {
        name: np.average(x[:, 0], weights=x[:, 1]) for name, g in gave.items() if len(x := np.array(g))
    }
    assert report.metrics == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize("kind", [float, torch.tensor])
def test_weight_0_drops_even_nan_and_any_other_weight_shows_it(backend, kind):
    model, stepper = point(accumulate=2)
    step(stepper, model, kind(0.0), a=kind(NAN), b=kind(1.0))
    report = step(stepper, model, kind(2.0), a=kind(3.0), c=kind(NAN))
    assert report.applied and math.isnan(report.metrics["c"])
    assert json.loads(json.dumps(report.as_dict(), allow_nan=False))["metrics"] == {"a": 3, "c": None}


def test_a_value_is_copied_as_it_is_logged_and_the_last_of_a_name_stands(backend):
    model, stepper = point()
    counter = torch.tensor(2)
    stepper.log(a=1, counter=counter, self=np.float32(0.5), hit=torch.tensor(True), miss=np.False_)
    counter += 1
    report = step(stepper, model, a=model.w.sum().bfloat16() + 4)
    assert report.metrics == {"a": 4, "counter": 2, "hit": 1, "miss": 0, "self": 0.5}
    assert "loss 1  a 4  counter 2" in str(report)
    assert pickle.loads(pickle.dumps(report)).metrics == report.metrics
    assert step(stepper, model).metrics == {}
    assert "  ?[2J? 1  " in str(step(stepper, model, **{"\x1b[2J\n": 1}))


@pytest.mark.parametrize(
    "values",
    [{"loss": 1}, {"grad_norm": 1}, {"lr": 1}, {"a": "1"}, {"a": None}, {"a": 1j}, {"a": torch.ones(2)}],
    ids=str,
)
def test_a_bad_value_is_refused_by_name_and_loses_nothing(values):
    model, stepper = point(accumulate=2)
    step(stepper, model, b=1)
    with pytest.raises(ValueError, match=f"^{min(values)}=: "):
        stepper.log(b=9, **values)
    assert step(stepper, model).metrics == {"b": 1}


def test_a_skip_has_its_metrics_and_a_dropped_window_leaves_none(backend):
    model, stepper = point(accumulate=2)
    step(stepper, model, a=1)
    assert step(stepper, model, w=INF, a=3).metrics == {"a": 2}
    step(stepper, model, b=1)
    stepper.log(c=1)
    stepper.discard()
    step(stepper, model, d=1)
    stepper.log(e=1)
    assert stepper.flush().metrics == {"d": 1}
    step(stepper, model)
    assert stepper.flush().metrics == {"e": 1}


def test_only_a_training_pass_counts(backend):
    model, stepper = point()
    stepper.register_gradient_hook(torch.enable_grad()(lambda _: stepper.log(hook=1)))

    def loss_fn(name):
        with torch.no_grad():
            stepper.log(**{name: 1})
        with stepper.forward():
            stepper.log(**{f"nested {name}": 1})
        return model(1)

    for context in torch.no_grad, torch.inference_mode:
        with context(), stepper.forward():
            loss_fn("evaluation")
    surestep.diagnose(stepper, loss_fn, "diagnosis")
    reports = list(stepper.run("ab", loss_fn))
    with torch.no_grad():
        stepper.log(afterwards=1)
    reports.append(step(stepper, model))
    assert [list(report.metrics) for report in reports] == [["a", "nested a"], ["b", "nested b"], []]


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_layer_that_backward_runs_again_counts_once(reentrant):
    model, stepper = point(start=1)
    calls = []

    def layer(w):
        calls.append(len(calls) + 1)
        stepper.log(call=calls[-1])
        return w.square().sum()

    with stepper.forward():
        loss = checkpoint(layer, model.w, use_reentrant=reentrant)
    if not reentrant:
        stepper.grad(loss, model.w, retain_graph=True)
    assert stepper.step(loss).metrics == {"call": 1} and len(calls) > 1
    assert step(stepper, model).metrics == {}


def test_a_replay_counts_each_micro_batch_once_and_only_those_that_it_keeps(backend):
    model, stepper = point(precision="fp16-true", accumulate=3)
    seen = []

    def loader():
        for batch in 1, 2, 6:
            stepper.log(fetched=batch)
            yield batch

    def loss_fn(batch):
        seen.append(batch)
        stepper.log(size=batch, attempt=seen.count(batch))
        return model(16), 0 if batch == 6 and seen.count(6) > 1 else batch

    (report,) = stepper.run(loader(), loss_fn)
    assert report.applied and report.replays > 1
    assert report.metrics == {"attempt": report.replays + 1, "fetched": 5 / 3, "size": 5 / 3}


def test_a_checkpoint_inside_a_window_has_its_sums(backend, tmp_path):
    model, stepper = point(accumulate=2)
    surestep.save(tmp_path / "between.pt", stepper)
    step(stepper, model, torch.tensor(3), a=torch.tensor(0.1), b=0.7)
    surestep.save(tmp_path / "inside.pt", stepper)
    twin_model, twin = copy.deepcopy((model, stepper))
    expected = step(stepper, model, a=0.3).metrics
    assert step(twin, twin_model, a=0.3).metrics == expected

    step(stepper, model, stale=1)
    stepper.log(pending=1)
    surestep.load(tmp_path / "inside.pt", stepper)
    assert step(stepper, model, a=0.3).metrics == expected
    step(stepper, model, stale=1)
    surestep.load(tmp_path / "between.pt", stepper)
    assert [report.metrics for report in stepper.run([1, 1], model)] == [{}]


def test_damaged_sums_are_refused():
    model, stepper = point(accumulate=2)
    step(stepper, model, a=1)
    state = stepper.state_dict()
    state["window"]["metrics"]["a"].pop()
    with pytest.raises(surestep.CheckpointError, match=r"window\.metrics\.a"):
        stepper.load_state_dict(state)


@pytest.mark.slow
def test_a_compiled_loss_function_logs_in_one_graph():
    torch.compiler.reset()
    model = nn.Linear(1, 1)
    stepper = descend(model, accumulate=2)

    @torch.compile(backend="aot_eager", fullgraph=True)
    def loss_fn(x):
        with torch.no_grad():
            stepper.log(mean=x.mean())
        stepper.log(rows=len(x), half=0.5)
        return model(x).sum(), len(x)

    batches = [torch.full((rows, 1), rows + 1.0) for rows in (2, 6, 3, 3)]
    assert [report.metrics for report in stepper.run(batches, loss_fn)] == [
        {"half": 0.5, "mean": 6, "rows": 5},
        {"half": 0.5, "mean": 4, "rows": 3},
    ]
    with torch.no_grad():
        loss_fn(batches[0])
    stepper.backward(model.bias.sum())
    assert stepper.flush().metrics == {}


def test_logging_never_waits_for_a_gpu(gpu, no_waiting):
    model = nn.Linear(1, 1, device=gpu)
    stepper, numbers = descend(model, accumulate=2), torch.arange(4, device=gpu)
    reports = []
    for _ in range(2):
        with no_waiting():
            for number in numbers[1], numbers[3]:
                stepper.log(tensor=number, plain=2)
                report = stepper.step(model.bias.sum(), number)
        reports.append(report)
    assert [report.metrics for report in reports] == [{"plain": 2, "tensor": 2.5}] * 2


# Several ranks

devices = pytest.mark.parametrize("device", ["cpu", "gpu"])


def on_device(device):
    return stand_in.accelerator() if device == "gpu" else nullcontext()


@on(2)
@devices
@pytest.mark.parametrize("engine", ["ddp", "fsdp2"])
def test_means_span_the_ranks_without_a_collective_of_their_own(engine, device):
    with on_device(device):
        model = wrap(Point(), engine)
        stepper = descend(model)

        def window(weight=1, **values):
            before = collectives()
            return step(stepper, model, weight, **values), collectives() - before

        window(), window()
        _, usual = window()
        first, _ = window(mine(1, 3), **mine({"a": 4, "b": 1}, {"b": 5, "a": torch.tensor(8)}))
        second, count = window(torch.tensor(mine(0, 2)), a=mine(NAN, 2))
        third, _ = window(**mine({}, {"b": 7}))
        assert count == usual
        assert [each.metrics for each in (first, second, third)] == [{"a": 7, "b": 4}, {"a": 2}, {"b": 7}]


@on(2)
@devices
@pytest.mark.parametrize("theirs", [{}, {"b": 5}], ids=["none", "others"])
def test_ranks_may_log_different_names(device, theirs):
    with on_device(device), patch.object(logging.getLogger("surestep"), "warning") as warning:
        model = wrap(Point())
        stepper = descend(model)
        first, second = (step(stepper, model, **mine({"a": 2}, theirs)).metrics for _ in range(2))
    assert second == {"a": 2} | theirs
    assert first == (second if device == "cpu" else {})
    assert warning.call_count == (device == "gpu" and bool(mine(True, theirs)))


@on(2)
def test_on_a_gpu_names_beyond_the_spare_places_come_one_window_late():
    values = {f"layer{n:03}": n for n in range(metric_sums._SPARE + 1)}
    with stand_in.accelerator():
        model = wrap(Point())
        stepper = descend(model)
        assert step(stepper, model, **values).metrics == values
        values = {f"other {name}": value for name, value in values.items()}
        first, second = (step(stepper, model, **values).metrics for _ in range(2))
    assert (first, second) == (dict(list(values.items())[:-1]), values)


@on(2)
def test_a_rank_that_has_run_out_of_batches_adds_nothing():
    model = wrap(Point())
    stepper = descend(model)

    def loss_fn(batch):
        stepper.log(a=batch)
        return model(1)

    assert [report.metrics["a"] for report in stepper.run(mine([1, 5], [3]), loss_fn)] == [2, 5]


@on(2)
def test_a_dtensor_is_refused():
    model = wrap(Point(w=[1, 2]), "fsdp2")
    with pytest.raises(ValueError, match="full_tensor"):
        descend(model).log(norm=model.w.norm())


@on(2)
@pytest.mark.parametrize("by", ["save", "trainer"])
def test_each_rank_gets_its_own_sums_back_from_a_checkpoint(by, tmp_path):
    def build():
        model = wrap(Point())
        stepper = descend(model, accumulate=2)
        return model, stepper, EmbeddedStepper(stepper, stepper.optimizers[0])

    model, stepper, embedded = build()
    step(stepper, model, mine(1, 2), **mine({"a": 8}, {"b": 1}))
    again, resumed, _ = build()
    if by == "save":
        surestep.save(tmp_path / "run", stepper)
        surestep.load(tmp_path / "run", resumed)
    else:
        embedded.checkpoint.share()
        resumed.optimizers[0].load_state_dict(everyones(stepper.optimizers[0].state_dict())[0])
    metrics = step(resumed, again, a=2, b=3).metrics
    assert metrics == {"a": 4, "b": 2}
    assert_agreed(metrics)
