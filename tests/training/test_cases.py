"""Smallest cases of faults that are common in training code, each with an answer worked out by hand."""

import pytest
import torch
from pytest import approx
from torch import nn
from torch.optim.lr_scheduler import ExponentialLR

import surestep
from surestep import DynamicLossScale, Stepper
from tests.support.steppers import INF, NAN, Point, descend, point, value

pytestmark = pytest.mark.usefixtures("backend")


def test_a_long_micro_batch_counts_for_more_than_a_short_one():
    model, stepper = point(accumulate=2)
    stepper.step(model(4), weight=1)
    stepper.step(model(0), weight=3)
    assert value(stepper) == -1


def test_the_last_short_window_is_divided_by_its_own_size():
    model, stepper = point(accumulate=2)
    assert len(list(stepper.run([1] * 5, model))) == 3
    assert value(stepper) == -3


def test_a_window_spans_epochs_that_are_shorter_than_it():
    model, stepper = point(accumulate=4)
    reports = [stepper.step(model(gradient)) for _epoch in range(4) for gradient in [1]]
    assert list(map(bool, reports)) == [False, False, False, True]
    assert value(stepper) == -1


def test_a_window_without_a_labelled_token_changes_nothing():
    model, stepper = point(start=1, accumulate=2)
    stepper.step(model(NAN, loss=NAN), weight=0)
    assert stepper.step(model(NAN, loss=NAN), weight=0).reason == "empty"
    assert (value(stepper), stepper.updates) == (1, 0)


def test_the_reported_loss_does_not_shrink_with_the_window():
    model, stepper = point(accumulate=4)
    assert [stepper.step(model(1, loss=4)) for _ in range(4)][-1].loss == 4


def test_a_long_sum_of_bf16_gradients_does_not_stall():
    model, stepper = point(precision="bf16-true", accumulate=512)
    for _ in range(512):
        stepper.step(model(1))
    assert value(stepper) == -1


def test_updates_too_small_for_a_bf16_weight_add_up():
    model, stepper = point(start=1, precision="bf16-true")
    for _ in range(16):
        stepper.step(model(2**-10))
    assert model.w.item() == 1 - 2**-6


@pytest.mark.parametrize("kind", [surestep.Adam, torch.optim.Adam])
def test_the_variance_of_a_bf16_weight_decays(kind):
    model, stepper = point(kind, precision="bf16-true")
    stepper.step(model(1))
    variance = stepper.optimizers[0].state[model.w]["exp_avg_sq"].fill_(1)
    stepper.step(model(0))
    assert variance.item() == approx(0.999)


def test_a_model_that_the_user_cast_to_fp16_trains_under_a_loss_scale():
    model = Point(w=1).half()
    descend(model, loss_scale=1024).step(model(0.5))
    assert model.w.item() == 0.5


@pytest.mark.parametrize("kind", [surestep.SGD, torch.optim.SGD])
def test_weights_loaded_after_the_masters_were_made_are_the_ones_trained(kind):
    model, stepper = point(kind, precision="bf16-true")
    model.load_state_dict({"w": torch.tensor([5.0])})
    stepper.step(model(1))
    assert model.w.item() == 4


def test_a_rate_set_through_the_wrapper_after_a_load_is_used():
    model, stepper = point(torch.optim.SGD, precision="bf16-true")
    (wrapper,) = stepper.optimizers
    wrapper.load_state_dict(wrapper.state_dict())
    wrapper.param_groups[0]["lr"] = 0.5
    assert stepper.step(model(1)).lr == [0.5]
    assert value(stepper) == -0.5


def test_asking_for_the_state_does_not_count_as_a_step():
    model, stepper = point(surestep.Adam)
    stepper.optimizers[0].state_dict()
    stepper.step(model(1))
    assert value(stepper) == approx(-1)


def test_an_overflow_does_not_use_up_a_rate():
    model = Point()
    optimizer = surestep.SGD(model.parameters(), lr=1)
    stepper = Stepper(model, optimizer, scheduler=ExponentialLR(optimizer, 0.5))
    for gradient in 1, INF, 1:
        stepper.step(model(gradient))
    assert value(stepper) == -1.5


def test_a_skip_is_seen_with_torchs_fused_adamw():
    model = Point()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1, fused=True)
    scheduler = ExponentialLR(optimizer, 0.5)
    stepper = Stepper(model, optimizer, scheduler=scheduler)
    assert not stepper.step(model(INF)).applied
    assert (value(stepper), stepper.updates, scheduler.last_epoch) == (0, 0, 0)
    assert not optimizer.state


def test_the_scale_stops_at_its_floor_and_then_the_run_stops():
    model, stepper = point(loss_scale=DynamicLossScale(init_scale=4, min_scale=1), max_skips=5)
    assert [stepper.step(model(INF)).loss_scale for _ in range(4)] == [4, 2, 1, 1]
    with pytest.raises(surestep.DivergenceError):
        for _ in range(2):
            stepper.step(model(INF))
    assert (value(stepper), stepper.loss_scale) == (0, 1)


def test_the_scale_stops_at_its_ceiling():
    model, stepper = point(loss_scale=DynamicLossScale(init_scale=2**23, growth_interval=1))
    assert all(stepper.step(model(0)).applied for _ in range(3))
    assert stepper.loss_scale == 2**24


@pytest.mark.parametrize("kind", [surestep.SGD, torch.optim.SGD])
@pytest.mark.parametrize(("gradient", "clip_norm"), [(1, 10), (0.5, 1)])
def test_gradients_are_unscaled_once_and_before_clipping(kind, gradient, clip_norm):
    model, stepper = point(kind, precision="fp16-true", loss_scale=1024, clip_norm=clip_norm)
    stepper.step(model(gradient))
    assert value(stepper) == -gradient


def test_a_window_discarded_by_hand_leaves_no_trace():
    model, stepper = point(loss_scale=DynamicLossScale())
    stepper.backward(model(100))
    stepper.discard()
    stepper.step(model(1))
    assert value(stepper) == -1


def test_decay_does_not_move_a_parameter_that_was_not_used():
    model = Point(w=0, idle=1)
    stepper = Stepper(model, surestep.AdamW(model.parameters(), lr=0.1, weight_decay=0.1), accumulate=2)
    list(stepper.run([1, 1], model))
    assert value(stepper, "idle") == 1


def test_a_frozen_fp16_weight_stays_while_its_neighbour_trains():
    model = Point(a=0, b=0)
    model.a.requires_grad_(False)
    descend(model, precision="fp16-true", loss_scale=1024).step(model(a=1, b=1))
    assert (model.a.item(), model.b.item()) == (0, -1)


@pytest.mark.parametrize("kind", [surestep.SGD, torch.optim.SGD])
def test_frozen_weights_get_no_masters(kind):
    model = Point(frozen=[0] * 1000, w=[0] * 10)
    model.frozen.requires_grad_(False)
    stepper = descend(model, kind, precision="bf16-true")
    stepper.step(model(1))
    assert sum(state["master"].nbytes for state in stepper.optimizers[0].state_dict()["state"].values()) == 40


def test_each_parameter_has_its_own_bias_correction():
    model = Point(a=0, b=0)
    stepper = descend(model, surestep.Adam)
    stepper.step(model(a=1))
    stepper.step(model(a=1, b=1))
    assert (model.a.item(), model.b.item()) == approx((-2, -1))


def test_a_sparse_gradient_is_checked_and_unscaled():
    table = nn.Embedding.from_pretrained(torch.zeros(3, 2), freeze=False, sparse=True)
    stepper = descend(table, loss_scale=1024)
    stepper.step(table(torch.tensor([1])).sum())
    assert value(stepper, "weight") == [[0, 0], [-1, -1], [0, 0]]


@pytest.mark.parametrize("split", ["groups", "optimizers"])
def test_clipping_uses_one_norm_over_everything(split):
    model = Point(a=0, b=0)
    if split == "groups":
        optimizer = surestep.SGD([{"params": [model.a]}, {"params": [model.b]}], lr=1)
    else:
        optimizer = [surestep.SGD([model.a], lr=1), torch.optim.SGD([model.b], lr=1)]
    assert Stepper(model, optimizer, clip_norm=1).step(model(a=3, b=4)).grad_norm == 5
    assert (model.a.item(), model.b.item()) == approx((-0.6, -0.8))


def test_finite_gradients_whose_squares_overflow_are_clipped():
    model, stepper = point(start=[0] * 100, clip_norm=1)
    stepper.step(model(1e20))
    assert value(stepper) == approx([-0.1] * 100)


def test_only_the_mean_of_a_window_is_clipped():
    model, stepper = point(accumulate=2, clip_norm=1)
    list(stepper.run([10, -9], model))
    assert value(stepper) == -0.5


@pytest.mark.parametrize("scale", [1, 1024])
def test_a_gradient_penalty_does_not_depend_on_the_scale(scale):
    model, x = Point(w=3), torch.ones(1, requires_grad=True)
    stepper = Stepper(model, surestep.SGD(model.parameters(), lr=0.25), loss_scale=scale)
    (slope,) = stepper.grad((model.w * x).sum(), x, create_graph=True)
    stepper.step((slope - 1) ** 2)
    assert value(stepper) == 2


def test_a_weight_with_two_names_is_updated_once_with_both_gradients():
    shared = Point()
    model = nn.ModuleDict({"first": shared, "second": shared})
    descend(model).step(model.first(1) + model.second(1))
    assert shared.w.item() == -2


@pytest.mark.slow
def test_a_recurrent_model_still_saves_as_safetensors(tmp_path):
    from safetensors.torch import load_model, save_model

    model, again = nn.RNN(2, 1, bias=False, device="cpu"), nn.RNN(2, 1, bias=False, device="cpu")
    descend(model).step(model(torch.ones(2, 2, device="cpu"))[0].sum())
    save_model(model, tmp_path / "model.safetensors")
    load_model(again, tmp_path / "model.safetensors")
    assert all(map(torch.equal, again.parameters(), model.parameters()))


def test_a_graph_from_before_the_update_refuses_to_run():
    model, stepper = point(start=2)
    old = model.w * torch.ones(1, requires_grad=True)
    stepper.step(model(1))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        old.backward()


@pytest.mark.parametrize("kind", [surestep.SGD, torch.optim.SGD])
def test_an_autocast_region_around_the_whole_loop_sees_each_update(kind):
    model = nn.Linear(1, 1, bias=False)
    nn.init.ones_(model.weight)
    stepper = Stepper(model, kind(model.parameters(), lr=0.5))
    with torch.autocast(model.weight.device.type, torch.bfloat16):
        for _ in range(2):
            stepper.step(model(torch.ones(1, 1)) ** 2 / 2)
    assert model.weight.item() == 0.25


def test_a_skipped_nan_batch_does_not_poison_batch_norm():
    norm = nn.BatchNorm1d(1)
    assert not descend(norm).step(norm(torch.full((2, 1), NAN)).sum()).applied
    assert (norm.running_mean.item(), norm.running_var.item(), norm.num_batches_tracked.item()) == (0, 1, 0)
