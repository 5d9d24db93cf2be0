"""The spike guard, against its rule written out in NumPy and numbers worked out by hand."""

import copy
import math
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import surestep
from surestep import SpikeGuard
from surestep.training.spikes import Spikes
from tests.support import fake_gpu, ranks, stand_in
from tests.support.steppers import NAN, Point, assert_identical, descend, point, snapshot, value

QUICK = SpikeGuard(warmup=3, patience=2)  # after equal norms, its limit is twice as much
either_path = pytest.mark.parametrize("path", [nullcontext, stand_in.accelerator], ids=["host", "deferred"])


def feed(stepper, model, *gradients):
    """A full window for each gradient. Returns the reasons."""
    reports = [stepper.step(model(each)) for each in gradients for _ in range(stepper.accumulate)]
    return [report.reason for report in reports if report]


def warm(**options):
    model, stepper = point(**{"spikes": QUICK} | options)
    assert feed(stepper, model, 1, 1, 1) == [None] * 3
    return model, stepper


def by_the_rule(guard, norms):
    logs, streak = [], 0
    for norm in norms:
        x, limit = np.array(logs[-guard.history :]), math.inf
        if len(x) >= guard.warmup:
            spread = 1.4826 * np.median(np.abs(x - np.median(x)))
            limit = np.exp(np.median(x) + max(guard.deviations * spread, np.log(guard.ratio)))
        if math.isnan(norm):
            yield "gradient"
        elif norm > limit and streak < guard.patience:
            streak += 1
            yield "spike"
        else:
            logs, streak = ([] if norm > limit else logs) + ([math.log(norm)] if norm else []), 0
            yield None


@either_path
@settings(max_examples=8)
@given(seed=st.integers(0, 999), history=st.integers(4, 9), patience=st.integers(1, 3), summed=st.booleans())
def test_the_decisions_follow_the_rule(path, seed, history, patience, summed):
    draw = np.random.default_rng(seed)
    guard = SpikeGuard(deviations=3, ratio=1.5, history=history, warmup=4, patience=patience)
    jumps = draw.choice([1, 1, 1, 1, 1, 1, 3, 30, 0, NAN], 40) * np.repeat([1, 20], 20)
    norms = (draw.lognormal(0, 0.2, 40) * jumps).astype(np.float32).tolist()
    with path():
        model, stepper = point(spikes=guard, reduction="sum" if summed else "mean", clip_norm=0.01)
        reports = [stepper.step(model(norm), weight=2.0 ** draw.integers(5)) for norm in norms]
        assert [report.reason for report in reports] == list(by_the_rule(guard, norms))


def test_the_limit_is_that_of_numpy_for_any_history_also_with_ties():
    draw, guard = np.random.default_rng(0), SpikeGuard(deviations=1, ratio=1, warmup=1)
    for size in [*range(1, 9), 127, 128] * 20:
        x, spikes = draw.exponential(2, size).round(draw.integers(3)), Spikes(guard, mean=True, ranks=1)
        spikes.load({"log_norms": x.tolist(), "streak": 0})
        expected = np.exp(np.median(x) + 1.4826 * np.median(np.abs(x - np.median(x))))
        assert spikes.limit_for(1, accumulate=1).value() == pytest.approx(expected, rel=1e-12)


def test_the_defaults_start_after_32_norms_that_are_not_zero(backend):
    for calm, reason in (31, None), (32, "spike"):
        model, stepper = point(spikes=True)
        assert feed(stepper, model, 0, *[1] * calm, 2.01)[-1] == reason


def test_a_spike_moves_nothing_and_names_the_three_largest_gradients(backend, caplog):
    model = Point(a=0, b=0, c=0, d=0, e=0)
    model.norm = nn.BatchNorm1d(1, affine=False)
    optimizer = surestep.AdamW(model.parameters())
    options = {"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5), "ema": 0.5}
    stepper = surestep.Stepper(model, optimizer, spikes=QUICK, **options)

    def step(**gradients):
        with stepper.forward():
            model.norm(torch.randn(4, 1))
        return stepper.step(model(**gradients))

    assert all(step(a=1).applied for _ in range(3))
    before = snapshot(stepper), stepper.fp32_weights(ema=True)
    report = step(a=1, b=-4, c=2, e=10)
    assert_identical((snapshot(stepper), stepper.fp32_weights(ema=True)), before)
    line = "update 4 skipped: the gradient norm spiked (e, b, c)  loss 1  grad norm 11"
    assert (report.applied, report.reason, str(report), caplog.messages) == (False, "spike", line, [line])
    assert step(a=0, d=5).culprits == ["d"]


@either_path
def test_a_spike_is_no_overflow_and_no_divergence(path):
    with path():
        model, stepper = warm(loss_scale=surestep.DynamicLossScale(8.0), max_skips=2)
        assert feed(stepper, model, 5, 5) == ["spike"] * 2
        assert (stepper.loss_scale, stepper.state_dict()["skips"], value(stepper)) == (8, 0, -3)


@either_path
def test_a_new_level_is_taken_with_a_warning_and_a_return_to_the_old_one_is_not(path, caplog):
    with path():
        model, stepper = warm()
        assert feed(stepper, model, 9, 9, 1, 9, NAN, 9) == [
            "spike",
            "spike",
            None,
            "spike",
            "gradient",
            "spike",
        ]
        assert "level" not in caplog.text
        assert feed(stepper, model, 9) == [None]
        assert stepper.state_dict()["spikes"] == {"log_norms": [math.log(9)], "streak": 0}
        assert "update 5 is applied although its gradient norm, 9, follows 2 spikes" in caplog.text


@either_path
@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("kind", [float, torch.tensor])
@pytest.mark.parametrize(
    ("weights", "limit"), [([3], 4), ([0, 2, 0, 0], 4), ([1, 2, 3, 4], 2), ([1] * 9, 2)], ids=str
)
def test_a_short_window_has_a_larger_limit(path, reduction, kind, weights, limit):
    with path():
        model, stepper = warm(accumulate=4, reduction=reduction)
        for factor, reason in (1.01, "spike"), (0.99, None):
            for weight in weights:
                stepper.backward(model(limit * factor), kind(weight))
                stepper.load_state_dict(copy.deepcopy(stepper.state_dict()))
            assert stepper.flush().reason == reason


@either_path
def test_the_norm_before_the_hooks_is_judged_and_remembered(path):
    with path():
        (model, stepper), seen = point(spikes=QUICK), []
        stepper.register_gradient_hook(lambda found: seen.append(found["w"].mul_(100).item()))
        assert feed(stepper, model, 1, 1, 1, 3, 1.5) == [None, None, None, "spike", None]
        assert seen == [100, 100, 100, 150]


@either_path
def test_resume_is_exact_after_every_update(path, tmp_path):
    gradients = [1, 1.5, 1.25, 1, 50, 50, 50, 45, 55, 1000, 50]
    with path():
        model, stepper = point(spikes=QUICK)
        expected, found = feed(stepper, model, *gradients), []
        assert expected.count("spike") == 3
        for at, gradient in enumerate(gradients):
            model, resumed = point(spikes=QUICK)
            if at:
                surestep.load(tmp_path / "run.pt", resumed)
            report = resumed.step(model(gradient))
            surestep.save(tmp_path / "run.pt", resumed)
            found.append(report.reason)
        assert (found, resumed.state_dict()["spikes"]) == (expected, stepper.state_dict()["spikes"])


def test_a_guard_may_be_added_removed_or_shortened_on_resume():
    model, guarded = warm()
    feed(guarded, model, 1.5, 1.75)
    (_, plain), (_, short) = point(spikes=False), point(spikes=SpikeGuard(history=2, warmup=2))
    for each in plain, short:
        each.load_state_dict(guarded.state_dict())
    assert short.state_dict()["spikes"]["log_norms"] == [math.log(1.5), math.log(1.75)]
    assert "spikes" not in plain.state_dict()
    with pytest.raises(surestep.CheckpointError, match=r"damaged at spikes\.log_norms\.0"):
        guarded.load_state_dict(plain.state_dict() | {"spikes": {"log_norms": [NAN], "streak": 0}})
    guarded.load_state_dict(plain.state_dict())
    assert feed(guarded, model, 1000) == [None]


def test_the_guard_adds_no_launch():
    def launches(spikes):
        with fake_gpu.unreadable() as device, pytest.MonkeyPatch.context() as patch:
            from surestep.kernels.gpu import Kernel

            model, names = nn.Linear(2, 2, device=device), []
            stepper = descend(model, accumulate=2, spikes=spikes)
            stepper.load_state_dict(stepper.state_dict() | {"spikes": {"log_norms": [0.0] * 3, "streak": 0}})
            patch.setattr(Kernel, "launch", lambda kernel, *_: names.append(kernel.program.__name__))
            with Operations(names):
                for _ in range(2):
                    stepper.step(model.bias.sum(), torch.ones((), device=device))
            return names

    assert launches(QUICK) == launches(None)


class Operations(torch.utils._python_dispatch.TorchDispatchMode):
    def __init__(self, names):
        super().__init__()
        self.names = names

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.append(str(func))
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_on_a_gpu_the_guard_never_waits(gpu, no_waiting, reduction):
    model, reports = nn.Linear(1, 1, bias=False, device=gpu), []
    stepper = descend(model, accumulate=2, spikes=QUICK, reduction=reduction)
    for gradient, *weights in *[(1, 1, 2)] * 3, (2.5, 1, 1), (2.5, 0, 3), (9, 2, 0), (9, 1, 1), (9, 1, 1):
        weights = [torch.tensor(weight, device=gpu) for weight in weights]
        with no_waiting():
            reports += [stepper.step(model.weight.sum() * gradient, weight) for weight in weights]
    assert [each.reason for each in reports[7::2]] == ["spike", None, "spike", "spike", None]
    assert stepper.state_dict()["spikes"]["log_norms"] == pytest.approx([math.log(9)])


@pytest.mark.parametrize("engine", ["ddp", "fsdp2"])
@ranks.on(2)
def test_ranks_decide_alike_and_count_each_others_micro_batches(engine):
    model = ranks.wrap(Point(w=[0]), engine)
    stepper = descend(model, accumulate=2, spikes=QUICK)

    def window(gradient, *weights):
        return [ranks.step(stepper, model, weight, w=gradient) for weight in weights][-1].reason

    assert [window(1, 1, 1) for _ in range(3)] == [None] * 3
    assert window(ranks.mine(1, 3.1), 1, 1) == "spike"
    assert [window(each, *ranks.mine([0, 0], [0, 1])) for each in (4.1, 3.9)] == ["spike", None]
    ranks.assert_agreed(stepper.state_dict()["spikes"])


@pytest.mark.parametrize(
    "wrong",
    [
        {"deviations": -1},
        {"deviations": NAN},
        {"ratio": 0.5},
        {"ratio": True},
        {"history": 0},
        {"warmup": 129},
        {"patience": 1.5},
    ],
    ids=str,
)
def test_a_bad_option_is_refused_by_name(wrong):
    with pytest.raises(ValueError, match=f"^{next(iter(wrong))}="):
        SpikeGuard(**wrong)


def test_a_config_takes_a_flag_or_the_options():
    def reason(spikes):
        model = Point()
        return feed(surestep.build(model, {"optimizer": "AdamW", "spikes": spikes}), model, *[1] * 32, 3)[-1]

    assert [reason(each) for each in (True, False, None, {"ratio": "4"}, QUICK)] == [
        "spike",
        None,
        None,
        None,
        "spike",
    ]
    for wrong, words in (
        (6, "spikes: got 6"),
        ({"ration": 3}, "did you mean 'ratio'"),
        ({"ratio": 0}, "spikes: ratio="),
    ):
        with pytest.raises(ValueError, match=words):
            reason(wrong)
    with pytest.raises(ValueError, match=r"^spikes=6\.0: must be True"):
        point(spikes=6.0)
