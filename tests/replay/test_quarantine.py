"""Quarantine in one process: the update is that of the big batch without the guilty micro-batches."""

from contextlib import nullcontext

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import surestep
from tests.support import stand_in
from tests.support.quarantine import (
    FAULTS,
    GUARD,
    assert_near,
    big_batch,
    data,
    descent,
    loss_of,
    net,
    seeded,
)
from tests.support.steppers import INF, NAN, assert_identical, point, snapshot, value

QUICK = surestep.SpikeGuard(warmup=1)  # after a norm of 1, the limit for one of four micro-batches is 4
either_path = pytest.mark.parametrize("path", [nullcontext, stand_in.accelerator], ids=["host", "deferred"])


@either_path
@settings(max_examples=8)
@given(
    faults=st.dictionaries(st.sampled_from([8, 9, 11, 12, 13, 17]), st.sampled_from(FAULTS), min_size=1),
    reduction=st.sampled_from(["mean", "sum"]),
    kind=st.sampled_from([int, torch.tensor]),
)
def test_the_update_is_that_of_the_big_batch_without_the_guilty(path, faults, reduction, kind):
    torch.manual_seed(0)
    model, batches, found = net(), data(18, faults), []
    windows = [batches[at : at + 4] for at in range(0, 18, 4)]
    expected, seen = big_batch(model, windows, reduction)

    def loss_fn(batch):
        stepper.log(number=batch.number)
        return loss_of(model, batch), kind(len(batch.inputs))

    with path():
        stepper = surestep.Stepper(model, descent(model), accumulate=4, reduction=reduction, spikes=GUARD)
        reports = list(stepper.run(seeded(batches), loss_fn, quarantine=found.append))
    assert [batch.number for batch in found] == sorted(faults)
    assert_near(model.state_dict().values(), expected.state_dict().values())
    assert [each for r in reports for each in (r.loss, r.weight)] == pytest.approx(seen, rel=1e-5)
    for report, window in zip(reports, windows, strict=True):
        left = [batch for batch in window if not batch.fault]
        assert (report.micro_batches, report.dropped, report.replays) == (
            len(left),
            len(window) - len(left),
            0,
        )
        mean = sum(batch.number * len(batch.inputs) for batch in left) / report.weight
        assert report.metrics == {"number": pytest.approx(mean)}


OPTIMIZERS = {
    "adamw": lambda model: surestep.AdamW(model.parameters()),
    "muon": lambda model: surestep.Muon(surestep.groups.muon(model, 0.1), ns_dtype=torch.float32),
    "foreign": lambda model: torch.optim.Adagrad(model.parameters()),
}


@either_path
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize(
    ("precision", "optimizer"), [("fp16-true", "adamw"), ("fp16-mixed", "muon"), ("bf16-true", "foreign")]
)
def test_all_is_bit_for_bit_as_if_the_batch_had_never_come(path, fault, precision, optimizer):
    """In fp16 the first scale is too high, and it grows again at once: innocent windows overflow too."""

    def train(quarantine):
        torch.manual_seed(0)
        model, batches = net(), data(12, {7: fault})
        scale = surestep.DynamicLossScale(2.0**20, 64.0, growth_interval=2) if "fp16" in precision else None
        options = {"precision": precision, "accumulate": 3, "loss_scale": scale, "ema": 0.5, "spikes": GUARD}
        stepper = surestep.Stepper(model, OPTIMIZERS[optimizer](model), **options)
        dtype, reports = next(model.parameters()).dtype, []
        for at in range(0, 12, 3):
            window = [batch for batch in batches[at : at + 3] if quarantine or not batch.fault]
            reports += stepper.run(
                seeded(window), lambda b: (loss_of(model, b, dtype), len(b.inputs)), quarantine=quarantine
            )
        scales = [report.loss_scale for report in reports]
        return reports, (snapshot(stepper), stepper.fp32_weights(ema=True), scales, stepper.loss_scale)

    with path():
        (reports, ours), (plain, expected) = train(lambda batch: None), train(None)
    assert [report.dropped for report in reports] == [0, 0, 1, 0]
    assert bool(plain[2].replays) == ("fp16" in precision)
    assert_identical(ours, expected)


def run(gradients, history=(), **options):
    """One window of a `Point`, whose batches are their gradients. Returns what was found, too."""
    model, stepper = point(**{"accumulate": len(gradients), "spikes": QUICK} | options)
    list(stepper.run([each for each in history for _ in gradients], model))
    found = []
    (report,) = stepper.run(gradients, model, quarantine=found.append)
    return stepper, report, found


@pytest.mark.parametrize("options", [{}, {"precision": "bf16-true", "sums": "fp32"}], ids=["fp32", "sums"])
def test_a_micro_batch_is_judged_by_the_limit_for_one(backend, caplog, options):
    stepper, report, found = run([1, 4.125, 3.875, 1], history=[1], clip_norm=100, **options)
    assert (found, report.dropped, value(stepper)) == ([4.125], 1, pytest.approx(-1 - 5.875 / 3))
    assert caplog.messages == ["update 2  loss 1  grad norm 1.96  lr 1  dropped 1"]


@either_path
@pytest.mark.parametrize(
    ("gradients", "guilty", "reason"),
    [
        ([3, 3, 3, 3], [], "spike"),
        ([5, 6, 7, 8], [5, 6, 7, 8], "spike"),
        ([INF, 5, -INF, 5], [INF, 5, -INF, 5], "gradient"),
        ([3, 3, INF, 3], [INF], "spike"),
    ],
    ids=["none", "all", "all, not finite", "the rest is bad"],
)
def test_otherwise_the_window_is_skipped_once(path, caplog, gradients, guilty, reason):
    with path():
        stepper, report, found = run(
            gradients, history=[1], loss_scale=surestep.DynamicLossScale(4.0, min_scale=1)
        )
        assert (found, report.dropped, report.reason, report.culprits) == (guilty, len(guilty), reason, ["w"])
        state = stepper.state_dict()
    assert (value(stepper), state["updates"], caplog.messages) == (-1, 1, [str(report)])
    counts = (1, 0, 2) if reason == "gradient" else (0, 1, 4)
    assert (state["skips"], state["spikes"]["streak"], stepper.loss_scale) == counts


def test_a_spike_that_overflows_first_leaves_the_loss_scale():
    model, stepper = point(precision="fp16-true", loss_scale=surestep.DynamicLossScale(1024.0), spikes=QUICK)
    _, report = stepper.run([1, 1000], model)
    assert (report.reason, report.replays, stepper.loss_scale) == ("spike", 4, 1024)


def test_without_a_guard_only_what_is_not_finite_is_guilty_and_weight_0_never_is():
    (model, stepper), found = point(accumulate=3), []
    batches = [(1e6, 1), (NAN, 0), (INF, 2), (NAN, 0), (INF, 2), (0, 0), (NAN, 0)]
    reports = list(stepper.run(batches, lambda b: (model(b[0]), b[1]), quarantine=found.append))
    assert [(each.reason, each.dropped) for each in reports] == [(None, 1), ("gradient", 1), ("empty", 0)]
    assert (found, value(stepper)) == ([(INF, 2)] * 2, -1e6)


def test_a_clean_window_is_run_once_and_a_bad_one_leaves_the_random_state_as_its_first_pass_did():
    (model, stepper), drawn = point(accumulate=2), []

    def loss_fn(gradient):
        drawn.append(torch.rand(()).item())
        return model(gradient)

    assert len(list(stepper.run([1, 1, 1, NAN, 1, 1], loss_fn, quarantine=print))) == 3
    torch.manual_seed(0)
    a, b, c, d, e, f = (torch.rand(()).item() for _ in range(6))
    assert drawn == [a, b, c, d, c, d, c, e, f]


def test_the_batch_comes_back_as_it_was_and_what_was_logged_for_the_others_stays():
    (model, stepper), found = point(accumulate=2), []

    def batches():
        for gradient in 3.0, INF:
            stepper.log(outside=gradient)
            yield {"x": torch.tensor(gradient)}

    (report,) = stepper.run(
        batches(), lambda batch: model(batch.pop("x").neg_().item()), quarantine=found.append
    )
    assert (found, report.metrics, value(stepper)) == ([{"x": INF}], {"outside": 3}, 3)


def test_hooks_see_only_the_final_gradient_and_a_fault_of_theirs_blames_no_batch():
    (model, stepper), seen, found = point(accumulate=2), [], []
    stepper.register_gradient_hook(lambda true: seen.append(true["w"].div_(true["w"] - 2).item()))
    reports = list(stepper.run([INF, 4, 2, 2], model, quarantine=found.append))
    assert ([each.reason for each in reports], seen, found) == ([None, "gradient"], [2, INF], [INF])


def test_a_window_that_cannot_be_replayed_is_skipped():
    (model, stepper), found = point(accumulate=2), []
    stepper.step(model(1))
    attached = [model(1), model(INF)]
    reports = [*stepper.run([INF], model, quarantine=found.append)]
    reports += stepper.run(attached, lambda loss: loss, quarantine=found.append)
    assert ([(each.reason, each.dropped) for each in reports], found) == ([("gradient", 0)] * 2, [])


@either_path
def test_endless_skips_still_stop_the_run_and_say_where(path):
    model, found = nn.Linear(1, 1), []
    with (
        path(),
        pytest.raises(surestep.DivergenceError, match=r"2 updates in a row(.|\n)*micro-batch 1 of 2"),
    ):
        stepper = surestep.Stepper(model, descent(model), accumulate=2, max_skips=2)
        list(stepper.run(torch.full((9, 1), NAN), lambda x: model(x).sum(), quarantine=found.append))
    assert len(found) == 4


@pytest.mark.parametrize(
    "failing", [4, 7, 12, None], ids=["alone", "at a lower scale", "the rest", "quarantine"]
)
def test_an_error_on_the_way_loses_only_the_window(failing):
    model, calls = net(), []
    stepper = surestep.Stepper(
        model, descent(model), accumulate=3, loss_scale=surestep.DynamicLossScale(2.0**6)
    )
    batches, before = data(3, {1: "loss", 2: "gradient"}), snapshot(stepper)

    def loss_fn(batch):
        calls.append(loss_of(model, batch))
        if len(calls) == failing:
            raise KeyboardInterrupt
        return calls[-1]

    def quarantine(batch):
        if failing is None:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        list(stepper.run(batches, loss_fn, quarantine=quarantine))
    assert_identical(snapshot(stepper), before)
    assert (stepper.loss_scale, stepper.flush()) == (2**6, None)


def test_what_is_no_function_is_refused_at_once():
    model, stepper = point()
    with pytest.raises(ValueError, match=r"^quarantine: got a list"):
        stepper.run([1], model, quarantine=[])
