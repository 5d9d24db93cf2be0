"""`guarded_step(pipeline=)` under torch's own pipeline schedules."""

import copy
import math
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch import nn

import surestep
from tests.support.fake_gpu import deferring
from tests.support.ranks import assert_agreed, everyones, mesh, mine, momentum_sgd, on, whole
from tests.support.steppers import NAN, Point, flat

CHUNKS, ROWS, CLIP = 4, 2, 0.05


def layers(count):
    return [nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 4)) for _ in range(count)]


def batch(replicas):
    """Inputs, and targets whose last column is the sample's weight, for each data-parallel rank."""
    inputs, targets = torch.randn(replicas, CHUNKS * ROWS, 4), torch.randn(replicas, CHUNKS * ROWS, 5)
    targets[..., -1] = torch.randint(0, 9, targets.shape[:-1])
    return inputs, targets


def weighted_sum(outputs, targets):
    return ((outputs - targets[..., :-1]).square().mean(-1) * targets[..., -1]).sum()


def schedule_of(modules, group, kind="ScheduleGPipe"):
    """`modules` are this rank's stages, by their numbers."""
    from torch.distributed import pipelining

    count, example = len(modules) * group.size(), torch.zeros(ROWS, 4)
    stages = [
        pipelining.PipelineStage(
            module,
            at,
            count,
            torch.device("cpu"),
            input_args=(example.clone().requires_grad_(at > 0),),
            output_args=(example.clone().requires_grad_(),),
            group=group,
        )
        for at, module in modules.items()
    ]
    given = stages if len(stages) > 1 else stages[0]
    return getattr(pipelining, kind)(given, CHUNKS, loss_fn=weighted_sum, scale_grads=False)


def run(schedule, group, inputs, targets):
    first, last = group.rank() == 0, group.rank() == group.size() - 1
    schedule.step(*[inputs] * first, **{"target": targets} if last else {})


def train_and_compare(group, data=None, wrap=None, kind="ScheduleGPipe", each=1, norm_type=2.0, sgd=None):
    """Three batches, of which the second has a NaN on one rank, against one process in float64."""
    parts = layers(each * group.size())
    reference = copy.deepcopy(nn.Sequential(*parts)).double()
    stock = momentum_sgd(reference.parameters(), torch.optim.SGD)
    own = {at: parts[at] for at in range(group.rank(), len(parts), group.size())}
    schedule = schedule_of({at: wrap(part) if wrap else part for at, part in own.items()}, group, kind)
    optimizers = [momentum_sgd(part.parameters(), sgd or surestep.SGD) for part in own.values()]
    replicas, replica = (data.size(), data.rank()) if data else (1, 0)
    for spoiled in False, True, False:
        inputs, targets = batch(replicas)
        if spoiled and dist.get_rank() == dist.get_world_size() - 1:
            inputs_here, targets_here = inputs[replica], targets[replica] * NAN
        else:
            inputs_here, targets_here = inputs[replica], targets[replica]
        run(schedule, group, inputs_here, targets_here)
        total = targets[..., -1].sum().item()
        outcome = surestep.guarded_step(
            optimizers, clip_norm=CLIP, norm_type=norm_type, loss_scale=total / replicas, pipeline=group
        )
        assert outcome.applied != spoiled
        for optimizer in *optimizers, stock:
            optimizer.zero_grad()
        if not spoiled:
            (weighted_sum(reference(inputs.double()), targets.double()) / total).backward()
            norm = nn.utils.clip_grad_norm_(reference.parameters(), CLIP, norm_type).item()
            stock.step()
            assert norm > CLIP and outcome.grad_norm == pytest.approx(norm, rel=1e-5)
            assert_agreed(outcome.grad_norm)
    for at, part in own.items():
        found, wanted = flat(map(whole, part.parameters())), flat(reference[at].parameters())
        assert (found - wanted).norm() / wanted.norm() < 1e-6


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"kind": "Schedule1F1B", "norm_type": math.inf, "sgd": torch.optim.SGD},
        {"kind": "ScheduleInterleaved1F1B", "each": 2, "norm_type": 1.0},
    ],
    ids=lambda options: options.get("kind", "ScheduleGPipe"),
)
@on(2)
def test_a_pipeline_makes_the_update_of_the_big_batch(options):
    train_and_compare(dist.group.WORLD, **options)


@on(2)
def test_it_does_so_when_decisions_reach_the_host_late():
    with deferring():
        train_and_compare(dist.group.WORLD)


def sharded(module):
    from torch.distributed.fsdp import fully_shard

    return fully_shard(module, mesh=mesh(2, 2)["inner"])


def replicated(module):
    return nn.parallel.DistributedDataParallel(module, process_group=mesh(2, 2).get_group("inner"))


@pytest.mark.parametrize("wrap", [sharded, replicated])
@on(4)
def test_so_does_a_pipeline_of_data_parallel_stages(wrap):
    train_and_compare(mesh(2, 2).get_group("outer"), mesh(2, 2).get_group("inner"), wrap, "Schedule1F1B")


@pytest.mark.parametrize("norm_type", [2.0, math.inf])
@pytest.mark.parametrize("late", [False, True])
@on(2)
def test_each_rank_names_its_own_culprits(norm_type, late):
    model = mine(Point(a=0), Point(b=0, c=0))
    optimizer = surestep.SGD(model.named_parameters(), lr=1)
    for gradients, culprits in [
        (({"a": 1}, {"b": 1, "c": NAN}), [[], ["c"]]),
        (({"a": NAN}, {"b": 1}), [["a"], []]),
        (({"a": math.inf}, {"b": NAN, "c": 1}), [["a"], ["b"]]),
    ]:
        optimizer.zero_grad()
        model(**mine(*gradients)).backward()
        with deferring() if late else nullcontext():
            outcome = surestep.guarded_step(optimizer, norm_type=norm_type, pipeline=dist.group.WORLD)
        assert not outcome.applied and everyones(outcome.culprits) == culprits
    assert not flat(model.parameters()).any()


@on(2)
def test_the_clip_by_value_comes_first_and_a_stage_may_have_no_parameters():
    model = Point(w=[0, 0])
    optimizer = surestep.SGD([{"params": mine([], [model.w])}], lr=1)
    model([3, 100]).backward()
    outcome = surestep.guarded_step(optimizer, clip_value=4, clip_norm=1, pipeline=dist.group.WORLD)
    assert outcome.grad_norm == pytest.approx(math.hypot(3, 100))
    assert model.w.tolist() == pytest.approx(mine([0, 0], [-0.6, -0.8]))


@pytest.mark.parametrize("depth", [1, 20])
@pytest.mark.parametrize("stages", [2, 4])
@on(4)
def test_a_step_sends_once_along_the_pipeline_and_once_across_the_shards(depth, stages):
    model = nn.Sequential(*layers(depth + dist.get_rank() * stages // 4))
    groups = [dist.group.WORLD, *mesh(2, 2).get_all_groups()]
    model, group = (sharded(model), groups[1]) if stages == 2 else (model, groups[0])
    optimizer = surestep.AdamW(model.parameters())
    for _ in range(2):
        model(torch.ones(4)).sum().backward()
        before = [each._get_sequence_number_for_group() for each in groups]
        assert surestep.guarded_step(optimizer, clip_norm=1, pipeline=group).applied
        sent = [each._get_sequence_number_for_group() - at for each, at in zip(groups, before, strict=True)]
        assert sent == ([0, 1, 1] if stages == 2 else [1, 0, 0])


@on(4)
def test_a_stage_is_refused_without_its_group_or_with_a_wrong_one():
    along, across = mesh(2, 2).get_all_groups()
    for wrap in sharded, replicated:
        (model,), (inputs, targets) = layers(1), batch(1)
        schedule = schedule_of({along.rank(): wrap(model)}, along)
        run(schedule, along, inputs[0], targets[0])
        optimizer, before = surestep.AdamW(model.parameters()), flat(map(whole, model.parameters()))
        for group, message in [
            (None, "pipeline: it was not given, but these parameters are a stage"),
            (across, "pipeline: it has only the ranks"),
            (dist.group.WORLD, "which hold this same stage"),
        ]:
            with pytest.raises(ValueError, match=message):
                surestep.guarded_step(optimizer, pipeline=group)
        assert torch.equal(flat(map(whole, model.parameters())), before)
        assert surestep.guarded_step(optimizer, pipeline=along).applied

        other = Point()  # a model beside the pipeline is none of its business
        other(1).backward()
        assert surestep.guarded_step(surestep.SGD(other.parameters())).applied


@pytest.mark.parametrize("given", [True, "pp", [0, 1], -100])
def test_what_is_no_process_group_is_refused(given):
    with pytest.raises(ValueError, match=r"pipeline=.*must be the process group"):
        surestep.guarded_step(surestep.SGD(Point().parameters()), pipeline=given)
