"""`replicas=`, the composable `replicate`, and the engines that must not pass for one process."""

import functools
import warnings
from unittest import TestCase

import pytest
import torch
import torch.distributed as dist
from torch import nn

import surestep
from tests.support.ranks import (
    assert_agreed,
    collectives,
    mesh,
    mine,
    momentum_sgd,
    on,
    step,
    train_and_compare,
    uneven_batches,
    value,
    weights,
)
from tests.support.steppers import INF, NAN, Point, descend, mlp, mse

ways = pytest.mark.parametrize("way", ["replicas", "replicate"])


def replicate(model, **options):
    from torch.distributed._composable import replicate

    return replicate(model, **options)


def spread(way, model, **options):
    if way == "replicas":
        return descend(model, replicas=dist.group.WORLD, **options)
    return descend(replicate(model), **options)


@on(3)
@pytest.mark.parametrize("kind", [surestep.SGD, torch.optim.SGD], ids=["ours", "foreign"])
def test_replicas_of_an_unwrapped_model_equal_the_big_batch(kind):
    optimizer = functools.partial(momentum_sgd, kind=kind)
    train_and_compare(lambda model: model, optimizer=optimizer, replicas=dist.group.WORLD, loss_scale=64)


@on(2)
@pytest.mark.parametrize("ending", ["last", "unsynced", "no context"])
def test_so_does_replicate(ending):
    train_and_compare(replicate, ending)


@on(2)
def test_and_the_replicate_that_is_built_on_fsdp2():
    module = pytest.importorskip("torch.distributed._composable.replicate_with_fsdp")
    train_and_compare(functools.partial(module.replicate, mesh=mesh(2)))


@on(2)
@ways
def test_a_nan_on_one_rank_is_one_skip_unless_it_weighs_0(way):
    model = Point(a=0, b=0)
    stepper = spread(way, model, loss_scale=surestep.DynamicLossScale(8))
    report = step(stepper, model, a=1, b=mine(INF, 1))
    assert (report.reason, report.culprits, stepper.loss_scale) == ("gradient", ["b"], 4)
    step(stepper, model, mine(0, 3), a=mine(NAN, 2), b=1, loss=mine(NAN, 1))
    assert weights(stepper).tolist() == [-2, -1]


@on(2)
@ways
def test_all_start_from_the_masters_of_rank_0_and_sum_half_gradients_in_fp32(way):
    model = Point(w=mine(1 + 2**-12, 5), frozen=mine(3, 4))
    model.frozen.requires_grad_(False)
    model.register_buffer("count", torch.tensor(mine(7.0, 8.0) if way == "replicas" else 7.0))
    stepper = spread(way, model, precision="bf16-true", reduction="sum")
    step(stepper, model, w=mine(256, 1))
    assert model.w.dtype == torch.bfloat16
    assert weights(stepper).tolist() == [2**-12 - 256, 3, 7]


@on(2)
def test_replicate_syncs_only_the_last_micro_batch():
    model = replicate(mlp())
    stepper, sent = descend(model, accumulate=2), []
    for batch in mine(*uneven_batches(6)):
        before = collectives()
        with stepper.forward():
            loss = mse(model, batch)
        stepper.step(loss)
        sent.append(collectives() - before)
    assert sent[4:] == [0, 2]  # its one bucket, and the tallies


@on(2)
@ways
def test_a_run_resumes_inside_a_window_and_a_diagnosis_needs_no_other_rank(way, tmp_path):
    models, batches = [mlp(), mlp()], mine(*uneven_batches(2))
    first, second = (spread(way, model, accumulate=2) for model in models)
    with first.forward():
        first.step(mse(models[0], batches[0]))
    surestep.save(tmp_path / "run", first)
    surestep.load(tmp_path / "run", second)
    if dist.get_rank():
        bad = batches[0][0] * NAN, batches[0][1]
        assert "batch" in str(surestep.diagnose(second, functools.partial(mse, models[1]), bad))
    for model, stepper in zip(models, (first, second), strict=True):
        assert len(list(stepper.run(batches[1:], functools.partial(mse, model)))) == 1
    assert torch.equal(weights(first), weights(second))
    assert_agreed(weights(second))


@on(4)
def test_groups_of_replicas_train_apart():
    model = Point()
    stepper = descend(model, replicas=mesh(2, 2).get_group("inner"))
    step(stepper, model, w=mine(1, 3, 10, 30))
    assert value(stepper) == mine(-2, -2, -20, -20)


@on(2)
def test_an_unwrapped_model_draws_one_warning_unless_the_ranks_train_apart():
    for options, expected in ({}, 1), ({"replicas": False}, 0):
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            model = Point()
            stepper = descend(model, **options)
            for _ in range(2):
                step(stepper, model, w=mine(1, 2))
        assert sum("replicas=False" in str(each.message) for each in seen) == expected
        assert value(stepper) == mine(-2, -4)


def test_replicas_is_a_group_or_false():
    with pytest.raises(ValueError, match="replicas=True: must be a process group"):
        descend(Point(), replicas=True)


@on(2)
def test_what_cannot_work_is_refused():
    from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
    from torch.distributed.optim import PostLocalSGDOptimizer

    for replicas in False, dist.group.WORLD:
        with pytest.raises(ValueError, match="replicas: the model is wrapped"):
            descend(replicate(Point()), replicas=replicas)
    with pytest.raises(ValueError, match="shapes or dtypes of w"):
        descend(Point(w=mine([0], [0, 0])), replicas=dist.group.WORLD)
    model = mlp()
    with pytest.raises(ValueError, match=r"3\.weight, 3\.bias: .* ignore"):
        descend(replicate(model, ignored_modules=[model[3]]))
    model = replicate(mlp())
    model(torch.ones(1, 4))
    with pytest.raises(ValueError, match="before wrapping"):
        descend(model, precision="bf16-true")

    model = Point()
    local = PostLocalSGDOptimizer(torch.optim.SGD(model.parameters()), PeriodicModelAverager(2))
    with pytest.raises(ValueError, match="PostLocalSGDOptimizer averages with other ranks"):
        surestep.Stepper(model, local)


@on(2)
def test_a_guarded_step_warns_of_an_optimizer_that_averages_for_itself():
    from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
    from torch.distributed.optim import PostLocalSGDOptimizer

    model = Point()
    local = PostLocalSGDOptimizer(torch.optim.SGD(model.parameters(), lr=1), PeriodicModelAverager(2))
    model(mine(1, 3)).backward()
    with TestCase().assertLogs("surestep") as seen:
        assert surestep.guarded_step(local).applied
    assert "PostLocalSGDOptimizer averages with other ranks" in seen.output[0]
    assert model.w.item() == -2


@on(2)
def test_a_pipeline_stage_is_refused_even_if_it_is_made_after_the_stepper():
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    model = nn.Linear(4, 4)
    stepper = descend(model, replicas=False)
    stage = PipelineStage(model, dist.get_rank(), 2, torch.device("cpu"))
    schedule = ScheduleGPipe(stage, 2, nn.functional.mse_loss)
    with pytest.raises(ValueError, match=r"pipeline stage.*guarded_step\(optimizer, pipeline=group\)"):
        descend(model)
    schedule.step(target=torch.ones(2, 4)) if dist.get_rank() else schedule.step(torch.ones(2, 4))
    with pytest.raises(ValueError, match="pipeline stage"):
        stepper.flush()
