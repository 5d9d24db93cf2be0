"""A rule that looks at whole tensors makes the update of one process, however the ranks share them."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import surestep
from tests.support.custom import Layered, exact_twins
from tests.support.ranks import (
    assert_agreed,
    collectives,
    mesh,
    mine,
    on,
    uneven_batches,
    weights,
    whole,
    wrap,
)
from tests.support.steppers import NAN, flat, mlp, mse
from tests.support.tensors import assert_same


def two_groups(params):
    params = list(params)
    return [{"params": params[::2]}, {"params": params[1::2], "centered": False}]


def stepper_on(engine, plain):
    model = wrap(copy.deepcopy(plain), "ddp" if engine == "zero" else engine)
    groups = two_groups(model.parameters())
    optimizer = ZeroRedundancyOptimizer(groups, Layered, lr=0.1) if engine == "zero" else Layered(groups)
    return model, surestep.Stepper(model, optimizer)


def train(model, stepper, batches):
    reports = stepper.run(batches, lambda batch: (mse(model, batch), len(batch[0])))
    assert all(report.applied for report in list(reports))


def check_against_float64_and_resume(engine, tmp_path):
    plain, shares = mlp(), uneven_batches(3)
    model, stepper = stepper_on(engine, plain)
    train(model, stepper, mine(*shares)[:2])
    surestep.save(tmp_path / "run", stepper)
    train(model, stepper, mine(*shares)[2:])

    other, resumed = stepper_on(engine, mlp())
    surestep.load(tmp_path / "run", resumed)
    train(other, resumed, mine(*shares)[2:])
    assert_same(weights(resumed), weights(stepper))
    assert_agreed(weights(stepper))

    groups = two_groups(plain.double().parameters())
    params, twins = [param for group in groups for param in group["params"]], exact_twins(Layered(groups))
    for window in zip(*shares, strict=True):
        plain.zero_grad()
        mse(plain, [torch.cat(parts).double() for parts in zip(*window, strict=True)]).backward()
        for param, twin in zip(params, twins, strict=True):
            twin.step(param.grad)
            param.data.copy_(twin.weight)
    torch.testing.assert_close(weights(stepper).float(), flat(plain.parameters()).float())


@on(2)
@pytest.mark.parametrize("engine", ["ddp", "zero"])
def test_replicas_match_float64_and_resume_exactly(engine, tmp_path):
    check_against_float64_and_resume(engine, tmp_path)


@on(4)
@pytest.mark.parametrize("engine", ["fsdp2", "hsdp"])
def test_uneven_and_empty_shards_match_float64_and_resume_exactly(engine, tmp_path):
    check_against_float64_and_resume(engine, tmp_path)


@on(4)
@pytest.mark.parametrize("repeats", [1, 5])
def test_a_pass_takes_one_collective_for_any_placements_and_a_skip_moves_nothing(repeats):
    placements = [(Shard(0), Shard(1)), (Replicate(), Shard(0)), (Replicate(), Replicate()), None] * repeats

    def placed(tensor, how):
        return tensor.clone() if how is None else distribute_tensor(tensor, mesh(2, 2), how)

    params = [nn.Parameter(placed(torch.randn(1 + at % 3, 3), how)) for at, how in enumerate(placements)]
    optimizer = Layered([{"params": params[:-2]}, {"params": params[-2:], "centered": False}])
    twins = exact_twins(optimizer, whole)
    for param, twin, how in zip(params, twins, placements, strict=True):
        twin.step(gradient := torch.randn(param.shape))
        param.grad = placed(gradient, how)
    before = collectives()
    optimizer.step()
    assert collectives() - before == 2
    params[1].grad.to_local().mul_(mine(NAN, 1, 1, 1))
    assert not surestep.guarded_step(optimizer).applied
    for param, twin in zip(params, twins, strict=True):
        torch.testing.assert_close(whole(param.detach()), twin.weight.float())
        torch.testing.assert_close(optimizer.state[param]["power"], twin.state["power"].float())
