"""An update is whole or absent, and a skip is loud."""

import copy
import logging
import pickle

import pytest
import torch
from pytest import approx
from torch import nn
from torch.optim.lr_scheduler import ExponentialLR, OneCycleLR
from torch.utils.checkpoint import checkpoint

import surestep
from surestep import DivergenceError, Stepper
from tests.support.steppers import (
    INF,
    NAN,
    PRECISIONS,
    Point,
    assert_identical,
    batches,
    defers,
    descend,
    mse,
    point,
    snapshot,
    value,
)

pytestmark = pytest.mark.usefixtures("backend")

NORMS = {
    "batch": lambda: nn.BatchNorm1d(2),
    "cumulative": lambda: nn.BatchNorm1d(2, momentum=None),
    "instance": lambda: nn.InstanceNorm1d(2, affine=True, track_running_stats=True),
}


def statistics(model):
    return {name: buffer.clone() for name, buffer in model.named_buffers()}


def norm_loss(stepper, model, factor=1.0, fill=None):
    with stepper.forward():
        inputs = torch.randn(4, 2, 3) if fill is None else torch.full((4, 2, 3), fill)
        return model(inputs).square().mean() * factor


@pytest.mark.independent_parameters
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("reason", ["loss", "gradient", "empty"])
@pytest.mark.parametrize("second", [surestep.AdamW, torch.optim.AdamW])
def test_a_skip_moves_nothing_and_the_run_goes_on_as_without_it(precision, reason, second):
    def train(spoil):
        torch.manual_seed(0)
        model, data = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Linear(3, 2)), batches(2)
        optimizers = [surestep.AdamW(model[:2].parameters()), second(model[2].parameters())]
        schedulers = [OneCycleLR(optimizers[0], 0.1, total_steps=10), ExponentialLR(optimizers[1], 0.5)]
        options = {"precision": precision, "accumulate": 2, "loss_scale": 16, "scheduler": schedulers}
        stepper = Stepper(model, optimizers, **options)

        def bad(batch):
            loss = mse(model, batch, precision)
            if reason == "gradient" and batch is data[0]:
                loss = loss + (model[0].bias - model[0].bias.detach()).sqrt().sum()
            return loss + (INF if reason == "loss" else 0), int(reason != "empty")

        for _ in range(2):
            if spoil:
                before = snapshot(stepper)
                (report,) = stepper.run(data, bad)
                assert (report.applied, report.reason) == (False, reason)
                assert report.culprits == (["0.bias"] if reason == "gradient" else [])
                assert_identical(snapshot(stepper), before)
            list(stepper.run(data, lambda batch: mse(model, batch, precision)))
        return snapshot(stepper)

    assert_identical(train(spoil=True), train(spoil=False))


@pytest.mark.parametrize("bad", [INF, -INF, NAN])
@pytest.mark.parametrize("clip", [{}, {"clip_value": 1}, {"clip_norm": 1, "norm_type": INF}], ids=str)
def test_clipping_does_not_hide_a_gradient_that_is_not_finite(bad, clip):
    model, stepper = point(start=[0, 0], **clip)
    assert stepper.step(model([1, bad])).reason == "gradient"
    assert value(stepper) == [0, 0]


def test_a_skip_names_its_reason_and_parameters_in_the_report_and_the_log(caplog):
    model = Point(idle=0, first=0, good=0, last=0)
    stepper = descend(model, precision="bf16-true", keep_fp32=["first"])
    with caplog.at_level(logging.WARNING, "surestep"):
        report = stepper.step(model(first=NAN, good=1, last=INF))
        assert stepper.updates == 0
    assert report.culprits == ["first", "last"]
    (line,) = [message for message in caplog.messages if "skipped" in message]
    assert "gradient" in line and "first, last" in line and line == str(report)


@pytest.mark.parametrize(("reason", "gradient", "loss"), [("gradient", INF, 1), ("loss", NAN, NAN)])
def test_endless_skipping_stops_the_run_at_the_last_good_weights(backend, reason, gradient, loss):
    model, stepper = point(max_skips=3)
    stepper.step(model(1))
    for _ in range(2 + defers(backend)):
        stepper.step(model(gradient, loss=loss))
    with pytest.raises(DivergenceError, match=rf"3 updates in a row.*{reason}.*\(w\)") as caught:
        stepper.step(model(gradient, loss=loss))
    error = pickle.loads(pickle.dumps(caught.value))
    assert isinstance(error, FloatingPointError)
    assert (error.reason, error.culprits, value(stepper)) == (reason, ["w"], -1)
    assert stepper.step(model(1)).updates == 2


def test_only_skips_in_a_row_count():
    model, stepper = point(max_skips=2)
    list(stepper.run([INF, 1, INF, 1, INF, 1], model))
    assert stepper.updates == 3


def test_empty_windows_are_not_divergence():
    model, stepper = point(max_skips=1)
    assert [stepper.step(model(1), weight=0).reason for _ in range(3)] == ["empty"] * 3


@pytest.mark.parametrize("make", NORMS.values(), ids=NORMS)
def test_running_statistics_are_torchs_over_the_applied_windows_only(make):
    model = make()
    twin, stepper = copy.deepcopy(model), descend(model, accumulate=2)
    for factor in 1, NAN, 1:
        for _ in range(2):
            inputs = torch.randn(4, 2, 3)
            with stepper.forward():
                loss = model(inputs).sum() * factor
            stepper.step(loss)
            if factor == 1:
                twin(inputs)
    assert_identical(statistics(model), statistics(twin))


@pytest.mark.parametrize("make", NORMS.values(), ids=NORMS)
def test_statistics_go_back_past_repeated_and_recomputed_forward_passes(make):
    model = make()
    stepper, before = descend(model, accumulate=2), statistics(model)
    for factor in 1, NAN:
        first = norm_loss(stepper, model)
        second = norm_loss(stepper, lambda x: checkpoint(lambda x: model(x).sin(), x, use_reentrant=False))
        stepper.step((first + second) * factor)
    assert_identical(statistics(model), before)


def test_discard_takes_the_statistics_back():
    model = nn.BatchNorm1d(2)
    stepper, before = descend(model), statistics(model)
    stepper.backward(norm_loss(stepper, model))
    stepper.discard()
    assert_identical(statistics(model), before)


def test_a_dropped_nan_micro_batch_does_not_poison_an_applied_window():
    model = nn.BatchNorm1d(2)
    stepper = descend(model, accumulate=2)
    stepper.step(norm_loss(stepper, model, fill=NAN), weight=0)
    assert stepper.step(norm_loss(stepper, model)).applied
    assert model.running_mean.isfinite().all() and model.running_var.isfinite().all()


@pytest.mark.parametrize("window_is_open", [False, True])
@pytest.mark.parametrize("then", ["skip", "discard"])
def test_statistics_that_the_user_loaded_are_not_taken_back(window_is_open, then):
    model = nn.BatchNorm1d(2)
    stepper = descend(model)
    if window_is_open:
        stepper.backward(norm_loss(stepper, model))
    model.load_state_dict(model.state_dict() | {"running_mean": torch.full((2,), 7.0)})
    stepper.step(norm_loss(stepper, model, NAN)) if then == "skip" else stepper.discard()
    assert model.running_mean.tolist() == [7, 7]


def test_statistics_recalibrated_between_windows_are_not_taken_back():
    model = nn.BatchNorm1d(2)
    stepper = descend(model)
    with torch.no_grad():
        model(torch.full((4, 2), 10.0))
    stepper.step(norm_loss(stepper, model, NAN))
    assert model.running_mean.tolist() == approx([1, 1])


def test_a_generators_nan_does_not_poison_the_discriminators_statistics():
    generator, discriminator = Point(), nn.BatchNorm1d(1)
    first, second = descend(generator), descend(discriminator)
    with first.forward():
        loss = discriminator(generator.w * torch.full((2, 1), NAN)).sum()
    assert not first.step(loss, inputs=[generator.w]).applied
    with second.forward():
        loss = discriminator(torch.full((2, 1), 10.0)).sum()
    assert second.step(loss).applied
    assert discriminator.running_mean.item() == approx(1)
