"""The loss scale: when there is one, how it moves, and that it changes no result."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

import surestep
from surestep import DynamicLossScale, Stepper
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
    value,
)

pytestmark = pytest.mark.usefixtures("backend")


def scales(events, **rule):
    """The scale after each update: + is applied, g a bad gradient, l a bad loss and e an empty window."""
    model, stepper = point(loss_scale=DynamicLossScale(**rule))
    found = []
    for event in events:
        stepper.step(model({"g": INF, "l": NAN}.get(event, 1), loss=NAN if event == "l" else 1), event != "e")
        found.append(stepper.loss_scale)
    return found


@pytest.mark.parametrize("precision", PRECISIONS)
def test_auto_scales_only_where_fp16_is_computed(precision):
    _, stepper = point(precision=precision)
    assert type(stepper.loss_scale) is float
    assert stepper.loss_scale == (2**16 if "fp16" in str(precision) else 1)


@pytest.mark.parametrize(("precision", "scale"), [(None, 2**16), ("bf16-mixed", 2**16), ("bf16-true", 1)])
def test_auto_scales_where_fp16_is_stored_even_if_frozen(precision, scale):
    model = Point(w=0, base=0)
    model.base.requires_grad_(False).data = model.base.half()
    assert descend(model, precision=precision).loss_scale == scale


@pytest.mark.parametrize(("loss_scale", "scale"), [(None, 1), (100, 100)])
def test_a_static_scale_never_moves(loss_scale, scale):
    model, stepper = point(precision="fp16-true", loss_scale=loss_scale)
    assert [report.loss_scale for report in stepper.run([INF, 1], model)] == [scale, scale]
    assert value(stepper) == approx(-1)


@pytest.mark.parametrize(("loss_scale", "expected"), [("auto", -(2**-30)), (None, 0)])
def test_the_scale_saves_a_gradient_that_fp16_would_lose(loss_scale, expected):
    model, stepper = point(precision="fp16-true", loss_scale=loss_scale)
    stepper.step(model(2**-30))
    assert value(stepper) == expected


def test_a_real_overflow_backs_off_until_the_gradient_fits():
    model, stepper = point(precision="fp16-true")
    reports = [stepper.step(model(3)) for _ in range(3)]
    assert [(r.loss_scale, r.applied) for r in reports] == [(2**16, False), (2**15, False), (2**14, True)]
    assert (value(stepper), reports[-1].grad_norm) == (-3, 3)


def test_a_gradient_beyond_fp16_is_reached_with_a_scale_below_1():
    model, stepper = point(precision="fp16-true", loss_scale=DynamicLossScale(init_scale=1), clip_norm=1)
    assert [stepper.step(model(2**16)) for _ in range(2)][-1].grad_norm == 2**16
    assert value(stepper) == approx(-1)


def test_a_gradient_that_overflows_only_when_unscaled_is_a_skip():
    model, stepper = point(loss_scale=2**-10)
    report = stepper.step(model(3e38) * 4)
    assert (report.reason, report.culprits, value(stepper)) == ("gradient", ["w"], 0)


@settings(max_examples=10)
@given(events=st.text("+g", max_size=10), interval=st.integers(1, 3))
def test_the_scale_moves_as_torchs_gradscaler_does(events, interval):
    rule = {"init_scale": 64.0, "growth_factor": 3.0, "backoff_factor": 0.5, "growth_interval": interval}
    model, expected = Point(), []
    scaler, optimizer = torch.amp.GradScaler(model.w.device.type, **rule), torch.optim.SGD(model.parameters())
    for event in events:
        optimizer.zero_grad()
        scaler.scale(model(INF if event == "g" else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        expected.append(scaler.get_scale())
    assert scales(events, **rule) == expected


def test_a_bad_loss_or_an_empty_window_neither_lowers_nor_raises_the_scale():
    assert scales("+lele+", init_scale=8, growth_interval=2) == [8, 8, 8, 8, 8, 16]


def test_hysteresis_waits_for_so_many_overflows_since_the_last_growth():
    assert scales("g+gg++g", init_scale=8, growth_interval=2, hysteresis=2) == [8, 8, 4, 2, 2, 4, 4]


def test_a_report_read_late_has_the_scale_that_it_used():
    model, stepper = point(loss_scale=DynamicLossScale(init_scale=2, growth_interval=1))
    reports = [stepper.step(model(slope)) for slope in (1, 1, INF, 1)]
    assert [report.loss_scale for report in reports] == [2, 4, 8, 4]
    assert value(stepper) == -3


def test_one_rule_serves_two_steppers_independently():
    rule = DynamicLossScale()
    (model, first), (_, second) = point(loss_scale=rule), point(loss_scale=rule)
    first.step(model(INF))
    assert (first.loss_scale, second.loss_scale, rule) == (2**15, 2**16, DynamicLossScale())


@pytest.mark.parametrize("kind", [surestep.AdamW, torch.optim.AdamW])
def test_a_power_of_two_changes_no_bit_in_fp32(kind):
    def train(loss_scale):
        torch.manual_seed(0)
        model = mlp()
        options = {"accumulate": 2, "clip_norm": 0.5, "clip_value": 0.25, "loss_scale": loss_scale}
        stepper = Stepper(model, kind(model.parameters()), **options)
        list(stepper.run(batches(4), lambda batch: mse(model, batch)))
        return stepper.fp32_weights()

    assert_identical(train(DynamicLossScale(growth_interval=1)), train(None))
