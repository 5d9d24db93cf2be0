"""The promises that hold on every engine."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

import surestep
from surestep import DynamicLossScale
from tests.support import stand_in
from tests.support.ranks import (
    assert_agreed,
    assert_equals_big_batch,
    big_batch,
    mine,
    momentum_sgd,
    on,
    step,
    train_and_compare,
    uneven_batches,
    value,
    weights,
    wrap,
)
from tests.support.steppers import INF, NAN, Point, descend, mlp, mse

engines = pytest.mark.parametrize("engine", ["ddp", "fsdp2"])


@on(2)
@engines
@pytest.mark.parametrize("ending", ["last", "unsynced", "no context"])
@pytest.mark.parametrize("kind", [surestep.SGD, torch.optim.SGD], ids=["ours", "foreign"])
def test_a_window_over_the_ranks_equals_the_big_batch(engine, ending, kind):
    train_and_compare(lambda model: wrap(model, engine), ending, functools.partial(momentum_sgd, kind=kind))


@on(3)
@engines
def test_so_it_does_on_three_ranks_under_a_loss_scale(engine):
    train_and_compare(lambda model: wrap(model, engine), "unsynced", loss_scale=1024)


@on(2)
@engines
@pytest.mark.parametrize(("reduction", "expected"), [("mean", -1), ("sum", -4)])
def test_tokens_are_counted_over_the_ranks(engine, reduction, expected):
    model = wrap(Point(), engine)
    stepper = descend(model, reduction=reduction)
    report = step(stepper, model, mine(1, 3), w=mine(4, 0), loss=mine(8, 4))
    assert (value(stepper), report.loss, report.weight) == (expected, 5, 4)


@on(2)
@engines
def test_an_overflow_on_one_rank_is_one_skip_with_one_scale_and_the_same_culprits(engine):
    model = wrap(Point(a=[0, 0], b=[0, 0]), engine)
    stepper = descend(model, loss_scale=DynamicLossScale(init_scale=8))
    report = step(stepper, model, a=1, b=mine([1, INF], [1, 1]))
    assert (report.reason, report.culprits, stepper.loss_scale) == ("gradient", ["b"], 4)
    assert not weights(stepper).any()
    assert step(stepper, model, a=1, b=1).applied
    assert value(stepper, "b") == [-1, -1]


@on(2)
@engines
def test_a_bad_loss_on_one_rank_stops_them_all(engine):
    model = wrap(Point(), engine)
    stepper = descend(model, max_skips=2)
    assert step(stepper, model, w=1, loss=mine(1, NAN)).reason == "loss"
    with pytest.raises(surestep.DivergenceError):
        for _ in range(1 + stand_in.active()):  # a GPU's decision comes one update late
            step(stepper, model, w=1, loss=mine(INF, 1))
    assert value(stepper) == 0


@on(2)
@engines
@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_rank_may_give_weight_0_with_a_nan_loss(engine, accumulate):
    model = wrap(Point(), engine)
    stepper = descend(model, accumulate=accumulate)
    for _ in range(accumulate):
        report = step(stepper, model, mine(0, 1), w=mine(NAN, 2), loss=mine(NAN, 3))
    assert (value(stepper), report.loss) == (-2, 3)
    for _ in range(accumulate):
        report = step(stepper, model, 0, w=NAN, loss=NAN)
    assert (value(stepper), report.reason) == (-2, "empty")


@on(2)
@engines
def test_weights_and_decisions_may_stay_on_the_device(engine):
    with stand_in.accelerator():
        model = wrap(Point(), engine)
        stepper = descend(model, accumulate=2)
        step(stepper, model, torch.tensor(mine(0, 1)), w=mine(NAN, 2), loss=mine(NAN, 1))
        report = step(stepper, model, torch.tensor(mine(3, 0)), w=mine(6, INF))
        assert "_read" in vars(report)
        assert (value(stepper), report.weight) == (-5, 4)
        step(stepper, model, torch.tensor(mine(1, -1)), w=1)
        assert not stepper.flush().applied
        step(stepper, model, 1, w=1)
        assert (stepper.flush().updates, value(stepper)) == (2, -6)


@on(2)
@engines
def test_ranks_with_different_numbers_of_batches_average_what_is_there(engine):
    model = wrap(Point(), engine)
    stepper = descend(model)
    assert [report.weight for report in stepper.run(mine([1, 1], [1]), model)] == [2, 1]
    assert value(stepper) == -2
    assert list(stepper.run([], model)) == []


@on(3)
@engines
@pytest.mark.parametrize("counts", [(7, 2, 0), (0, 6, 3), (1, 0, 0)])
@pytest.mark.parametrize("source", ["list", "iterator", "loader", "mixed"])
def test_run_copes_with_ranks_that_run_out_or_have_nothing(engine, counts, source):
    shares = [own[:count] for own, count in zip(uneven_batches(7), counts, strict=True)]
    plain = mlp()
    expected = big_batch(plain, shares, 3, clip_norm=0.5)
    model = wrap(plain, engine)
    stepper = surestep.Stepper(model, momentum_sgd(model.parameters()), accumulate=3, clip_norm=0.5)
    own = mine(*shares)
    sources = {"list": own, "iterator": iter(own), "loader": DataLoader(own, collate_fn=lambda one: one[0])}
    batches = mine(*sources.values()) if source == "mixed" else sources[source]
    reports = list(stepper.run(batches, lambda batch: (mse(model, batch), len(batch[0]))))
    assert_equals_big_batch(stepper, reports, expected)


@on(2)
@engines
def test_a_gradient_hook_sees_the_true_gradient_of_all_ranks(engine):
    model = wrap(Point(w=[0, 0]), engine)
    stepper = descend(model, loss_scale=64)
    stepper.register_gradient_hook(lambda gradients: gradients["w"].add_(1))
    report = step(stepper, model, mine(1, 3), w=mine([8, 0], [0, 4]))
    assert (value(stepper), report.grad_norm) == ([-3, -4], 5)


@on(2)
@engines
def test_a_module_outside_the_wrapper_is_aligned_and_averaged(engine):
    inside, outside = wrap(Point(), engine), Point(w=mine(10, 20), unused=1)
    stepper = descend(nn.ModuleDict({"inside": inside, "outside": outside}))
    with stepper.forward():
        loss = inside(mine(2, 4)) + (outside(8) if dist.get_rank() else 0)
    assert stepper.step(loss).grad_norm == 5
    assert weights(stepper).tolist() == [-3, 6, 1]


@on(2)
@engines
def test_the_stepper_stays_usable_after_every_rank_has_failed_or_discarded(engine):
    model = wrap(mlp(), engine)
    stepper = descend(model, accumulate=2)
    before, (first, second) = weights(stepper), mine(*uneven_batches(2))
    for fail in (True, False):
        with stepper.forward():
            stepper.step(mse(model, first))
        if fail:
            with stepper.forward():
                inputs = second[0].clone().requires_grad_()
                inputs.register_hook(lambda _: 1 / 0)
                loss = mse(model, (inputs, second[1]))
            with pytest.raises(ZeroDivisionError):
                stepper.step(loss)
        stepper.discard()
    assert torch.equal(weights(stepper), before)
    (report,) = stepper.run([first, second], lambda batch: mse(model, batch))
    assert (report.applied, report.weight) == (True, 4)
    assert_agreed(weights(stepper))


@on(2)
@engines
def test_so_it_does_after_a_forward_pass_that_raises(engine):
    def failing(plain):
        model = wrap(plain, engine)
        with pytest.raises(RuntimeError, match="shapes"):
            list(descend(model).run([torch.ones(1, 5)], model))
        return model

    train_and_compare(failing)


@on(3)
@engines
def test_any_weights_and_cuts_give_the_weighted_mean(engine):
    model, expected = wrap(Point(w=[0, 0]), engine), torch.zeros(2, dtype=torch.float64)
    stepper = descend(model)
    for _ in range(15):
        count, stepper.accumulate = torch.randint(1, 4, ()).item(), 3
        gradients = torch.randn(3, count, 2)
        sizes = 10 ** (12 * torch.rand(3, count, dtype=torch.float64) - 6) * (torch.rand(3, count) < 0.7)
        for gradient, size in zip(mine(*gradients), mine(*sizes), strict=True):
            step(stepper, model, size.item(), w=gradient.tolist() if size else NAN)
        stepper.flush()
        expected -= ((gradients * sizes[..., None]).sum((0, 1)) / sizes.sum()).nan_to_num()
        torch.testing.assert_close(weights(stepper), expected, rtol=0, atol=1e-5)


@on(2)
@engines
def test_a_loss_without_a_graph_is_refused(engine):
    with pytest.raises(ValueError, match="no graph"):
        descend(wrap(Point(), engine)).step(torch.tensor(NAN), weight=0)
