"""A window equals the big batch, and the stepper owns `.grad` while it is open."""

import copy
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx
from torch import nn

import surestep
from tests.support.steppers import (
    NAN,
    PRECISIONS,
    Point,
    batches,
    descend,
    dtype_of,
    flat,
    mlp,
    mse,
    point,
    value,
)

pytestmark = pytest.mark.usefixtures("backend")

KINDS = [surestep.SGD, torch.optim.SGD]
FP16 = ["fp16-mixed", "fp16-weights", "fp16-true"]


@pytest.mark.parametrize("precision", PRECISIONS)
@settings(max_examples=8)
@given(
    sizes=st.lists(st.integers(1, 9), min_size=1, max_size=5),
    accumulate=st.sampled_from([1, 3, 8]),
    unit=st.sampled_from([1, 1e-9, 7e8]),
    weight_as=st.sampled_from([float, torch.tensor]),
    kind=st.sampled_from(KINDS),
)
def test_any_cut_of_a_batch_gives_the_big_batchs_update(precision, sizes, accumulate, unit, weight_as, kind):
    torch.manual_seed(0)
    model, [(inputs, targets)] = mlp(), batches(1, sum(sizes))
    exact = copy.deepcopy(model).double()
    loss = mse(exact, (inputs.double(), targets.double()))
    gradient = flat(torch.autograd.grad(loss, list(exact.parameters())))

    stepper = descend(model, kind, precision=precision, accumulate=accumulate, loss_scale=256)
    for size, *batch in zip(sizes, inputs.split(sizes), targets.split(sizes), strict=True):
        with stepper.forward():
            part = mse(model, batch, precision)
        stepper.backward(part, weight_as(size * unit))
    report = stepper.flush()

    rounding = 8 * torch.finfo(dtype_of(precision)).eps  # the model's own, through four layers and back
    update = flat(exact.parameters()) - flat(stepper.fp32_weights().values())
    assert (update - gradient).norm() <= rounding * gradient.norm()
    assert (report.loss, report.grad_norm) == approx((loss.item(), gradient.norm().item()), rel=rounding)
    assert (report.weight, report.micro_batches) == (approx(sum(sizes) * unit), len(sizes))


@pytest.mark.parametrize("precision", ["fp32", "bf16-true", "fp16-true"])
@given(
    window=st.lists(
        st.tuples(
            st.sampled_from([0, 1e-6, 0.3, 1, 3, 1000, 1e9]),
            st.sampled_from([float, float, torch.tensor]),
            st.dictionaries(st.sampled_from(["w", "kept"]), st.integers(1, 8), min_size=1),
        ),
        min_size=1,
        max_size=6,
    ),
    accumulate=st.integers(1, 9),
    reduction=st.sampled_from(["mean", "sum"]),
)
def test_gradients_are_weighted_to_fp32_accuracy_in_any_dtype(precision, window, accumulate, reduction):
    """These gradients are exact in half, so any error beyond fp32's is the window's own."""
    model = Point(w=0, kept=0)
    options = {"accumulate": accumulate, "reduction": reduction, "loss_scale": 64}
    stepper = descend(model, precision=precision, keep_fp32=["kept"], **options)
    for weight, weight_as, gradients in window:
        stepper.backward(model(**gradients), weight_as(weight))
    total = sum(weight for weight, _, _ in window)
    assert stepper.flush().applied == (total > 0)
    for name in "w", "kept":
        weighted = sum(weight * gradients.get(name, 0) for weight, _, gradients in window)
        expected = weighted / total if total and reduction == "mean" else weighted
        assert -value(stepper, name) == approx(expected, rel=2e-6, abs=1e-9 * (reduction == "mean"))


@pytest.mark.parametrize("precision", FP16)
@pytest.mark.parametrize(
    "windows",
    [[[1e6, 1e6], [1, 1]], [[1, 1], [4096, 4096]], [[1e6, 1, 1e6]], [[1, 4096, 1e12]], [[1e-30], [1e30, 1]]],
    ids=str,
)
def test_the_size_of_the_weights_does_not_matter_in_fp16(precision, windows):
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    stepper = descend(model, precision=precision, accumulate=3)
    for window in windows:
        for weight in window:
            with stepper.forward():
                loss = model(torch.ones(1, 1).half()).float() * 2**-20  # too small for fp16 without a scale
            report = stepper.step(loss, weight)
        assert (report or stepper.flush()).grad_norm == approx(2**-20, rel=2**-10)
    assert value(stepper, "weight") == approx(-len(windows) * 2**-20, rel=2**-10)


def test_a_bf16_loss_does_not_round_the_weights():
    model, stepper = point(precision="bf16-mixed", accumulate=2)
    stepper.step(model(1).bfloat16(), weight=257)
    stepper.step(model(0).bfloat16(), weight=743)
    assert value(stepper) == approx(-0.257)


def test_a_huge_accumulate_that_flush_cuts_short_loses_no_fp16_gradient():
    model, stepper = point(precision="fp16-true", accumulate=10**9)
    stepper.step(model(2**-14))
    stepper.flush()
    assert value(stepper) == -(2**-14)


@pytest.mark.parametrize("precision", ["fp32", "fp16-true"])
@pytest.mark.parametrize("weight_as", [int, np.float32, torch.tensor])
@pytest.mark.parametrize("position", range(3))
def test_weight_0_drops_a_micro_batch_even_if_it_is_nan(precision, weight_as, position):
    model, stepper = point(precision=precision, accumulate=3, loss_scale=8)
    window = [(model(4, loss=2), 1), (model(8, loss=6), 3)]
    window.insert(position, (model(NAN, loss=NAN), 0))
    report = [stepper.step(loss, weight_as(weight)) for loss, weight in window][-1]
    assert (value(stepper), report.loss, report.weight, report.micro_batches) == (-7, 5, 4, 3)


def test_sum_leaves_out_the_division_but_still_reports_the_mean_loss():
    model, stepper = point(accumulate=2, reduction="sum")
    stepper.step(model(1, loss=8), weight=1)
    report = stepper.step(model(2, loss=4), weight=3)
    assert (value(stepper), report.grad_norm, report.loss) == (-7, 7, 5)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("accumulate", [1, 2])
def test_gradients_that_autograd_put_in_one_memory_stay_apart(kind, accumulate):
    model = Point(a=[0, 0], b=[0, 0])
    stepper = descend(model, kind, accumulate=accumulate, loss_scale=4)
    for _ in range(accumulate):
        stepper.step(((model.a.view(1, 2) + model.b.view(1, 2)) * torch.ones(1, 2)).sum())
    assert value(stepper, "a") == value(stepper, "b") == [-1, -1]


def test_a_half_parameter_thawed_inside_a_window_is_summed_in_fp32():
    model = Point(a=0, b=0)
    stepper = descend(model, precision="fp16-true", loss_scale=1024)
    model.b.requires_grad_(False)
    stepper.backward(model(a=1, b=1), weight=1)
    model.b.requires_grad_(True)
    stepper.backward(model(b=1), weight=999)
    stepper.flush()
    assert (value(stepper, "a"), value(stepper, "b")) == approx((-0.001, -0.999))


def test_accumulate_may_change_at_any_time():
    model, stepper = point(accumulate=2)
    stepper.step(model(1))
    stepper.accumulate = 4
    assert stepper.step(model(2)) is None
    stepper.accumulate = 1
    assert stepper.step(model(6)).micro_batches == 3
    assert stepper.step(model(1)).micro_batches == 1
    assert value(stepper) == -4


def test_backward_never_ends_a_window_and_an_empty_one_has_no_report():
    model, stepper = point()
    assert stepper.flush() is None
    stepper.backward(model(1))
    stepper.backward(model(3))
    assert value(stepper) == 0
    assert stepper.flush().micro_batches == 2
    assert stepper.flush() is None
    assert value(stepper) == -2


def test_retain_graph_and_inputs_go_to_autograd():
    model = Point(a=1, b=1)
    stepper, loss = descend(model, reduction="sum"), (model.a * model.b).sum()
    stepper.backward(loss, retain_graph=True, inputs=[model.a])
    stepper.step(loss)
    assert (model.a.item(), model.b.item()) == (-1, 0)


def test_the_loss_and_the_weight_are_neither_changed_nor_kept():
    model, stepper = point(accumulate=2, loss_scale=8)
    loss, weight = model(4, loss=2).reshape(1, 1), torch.tensor(1.0, dtype=torch.float64)
    stepper.step(loss, weight)
    assert (loss.item(), weight.item()) == (2, 1)
    loss.detach().fill_(NAN)
    report = stepper.step(model(8, loss=6), weight.fill_(3))
    assert (value(stepper), report.loss) == (-7, 5)


@pytest.mark.parametrize("precision", ["fp32", "bf16-true"])
@pytest.mark.parametrize("gradient", [1, NAN])
def test_stale_gradients_are_discarded_and_none_outlives_an_update(precision, gradient):
    model = Point(w=0, idle=0)
    stepper = descend(model, precision=precision)
    model(100, idle=100).backward()
    stepper.step(model(gradient))
    assert (value(stepper), value(stepper, "idle")) == (-1 if gradient == 1 else 0, 0)
    assert model.w.grad is None and model.idle.grad is None


MEDDLING = {
    "zero_grad": lambda model: model.zero_grad(),
    "zero in place": lambda model: model.zero_grad(set_to_none=False),
    "clip": lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.1),
    "another backward": lambda model: model(1).backward(),
    "replace": lambda model: setattr(model.w, "grad", model.w.grad * 2),
}


@pytest.mark.parametrize("precision", ["fp32", "bf16-true"])
@pytest.mark.parametrize("meddle", MEDDLING.values(), ids=MEDDLING)
@pytest.mark.parametrize("then", ["step", "flush"])
def test_changing_gradients_in_an_open_window_raises(precision, meddle, then):
    model, stepper = point(precision=precision, accumulate=4)
    stepper.step(model(1))
    stepper.step(model(1))
    meddle(model)
    with pytest.raises(RuntimeError, match="gradients of w were changed"):
        stepper.step(model(1)) if then == "step" else stepper.flush()
    assert value(stepper) == 0


def test_zero_grad_between_windows_is_harmless():
    model, stepper = point()
    for _ in range(2):
        model.zero_grad()
        stepper.step(model(1))
    assert value(stepper) == -2


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation_leaves_the_window_alone(mode):
    model, stepper = point(precision="bf16-weights", accumulate=2)
    for gradient in 1, 3:
        with mode(), stepper.forward():
            model(NAN, loss=NAN)
        report = stepper.step(model(gradient))
    assert (value(stepper), report.micro_batches) == (-2, 2)


@pytest.mark.parametrize("precision", ["fp32", "bf16-true"])
def test_a_backward_that_raises_discards_the_window(precision):
    def out_of_memory(_):
        raise torch.OutOfMemoryError

    model, stepper = point(precision=precision, accumulate=3)
    stepper.step(model(100))
    stepper.step(model(100))
    with model.w.register_post_accumulate_grad_hook(out_of_memory), pytest.raises(torch.OutOfMemoryError):
        stepper.step(model(100))
    assert stepper.flush() is None
    list(stepper.run([1, 3], model))
    assert value(stepper) == -2


def test_a_stepper_dropped_with_an_open_window_warns():
    model, stepper = point(accumulate=2)
    stepper.step(model(1))
    with pytest.warns(RuntimeWarning, match=r"flush\(\) was not called"):
        del stepper


def test_a_stepper_dropped_after_a_flush_is_silent():
    model, stepper = point(accumulate=2)
    stepper.step(model(1))
    stepper.flush()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        del stepper
    assert not caught
