"""`guarded_step` under the older `FullyShardedDataParallel`, whose shards are plain tensors."""

import copy
import gc
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import surestep
from surestep.errors import log
from tests.support.ranks import assert_agreed, collectives, mesh, mine, momentum_sgd, on
from tests.support.steppers import batches, flat, mlp, mse


def wrap(model, strategy="FULL_SHARD", **options):
    from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy

    options |= {"device_id": torch.device("cpu"), "sharding_strategy": ShardingStrategy[strategy]}
    return FullyShardedDataParallel(model, **options)


def train_and_compare(model, reference, norm_type=2.0, kind=surestep.SGD):
    """Three batches, of which the second leaves a NaN in the last rank's gradients alone."""
    optimizer = momentum_sgd(model.parameters(), kind)
    stock = momentum_sgd(reference.parameters(), torch.optim.SGD)
    for spoiled in False, True, False:
        shares = batches(dist.get_world_size())
        mse(model, mine(*shares)).backward()
        for param in model.parameters():
            if param.grad is not None and not getattr(param, "_fsdp_flattened", False):
                dist.all_reduce(param.grad.div_(dist.get_world_size()))
        if spoiled and dist.get_rank() == dist.get_world_size() - 1:
            next(p.grad for p in model.parameters() if p.grad is not None).view(-1)[0] = math.nan
        outcome = surestep.guarded_step(optimizer, clip_norm=0.05, norm_type=norm_type)
        optimizer.zero_grad()
        assert outcome.applied != spoiled
        assert bool(outcome.culprits) == (spoiled and dist.get_rank() == dist.get_world_size() - 1)
        if not spoiled:
            stock.zero_grad()
            mse(reference, [torch.cat(parts).double() for parts in zip(*shares, strict=True)]).backward()
            norm = nn.utils.clip_grad_norm_(reference.parameters(), 0.05, norm_type).item()
            stock.step()
            assert norm > 0.05 and outcome.grad_norm == pytest.approx(norm, rel=1e-5)
            assert_agreed(outcome.grad_norm)
    with model.summon_full_params(model):
        found, wanted = flat(model.parameters()), flat(reference.parameters())
    assert (found - wanted).norm() / wanted.norm() < 1e-6


@pytest.mark.parametrize("original", [False, True])
@pytest.mark.parametrize(
    ("strategy", "norm_type", "kind"),
    [
        ("FULL_SHARD", 2.0, surestep.SGD),
        ("SHARD_GRAD_OP", math.inf, torch.optim.SGD),
        ("NO_SHARD", 2.0, surestep.SGD),
    ],
)
@on(2)
def test_the_ranks_make_the_update_of_the_big_batch(original, strategy, norm_type, kind):
    model = mlp()
    reference = copy.deepcopy(model).double()
    model[0] = wrap(model[0], use_orig_params=original)
    model = wrap(model, strategy, use_orig_params=original, ignored_states=[model[1]])
    train_and_compare(model, reference, norm_type, kind)


@pytest.mark.parametrize("original", [False, True])
@on(4)
def test_with_hybrid_sharding_each_element_counts_once(original):
    model, (copies, shards) = mlp(), mesh(2, 2).get_all_groups()
    reference = copy.deepcopy(model).double()
    model[0] = wrap(model[0], use_orig_params=original)  # over all four
    model = wrap(model, "HYBRID_SHARD", use_orig_params=original, process_group=(shards, copies))
    train_and_compare(model, reference)


@on(4)
def test_the_stages_of_a_pipeline_may_be_flattened():
    along, across = mesh(2, 2).get_all_groups()
    model = wrap(nn.Linear(2, 1, bias=False), process_group=across)
    model(torch.tensor([[3.0, 4], [0.0, 12]][along.rank()])).sum().backward()
    optimizer = surestep.SGD(model.parameters())
    with pytest.raises(ValueError, match="which hold this same stage"):
        surestep.guarded_step(optimizer, pipeline=dist.group.WORLD)
    assert surestep.guarded_step(optimizer, pipeline=along).grad_norm == pytest.approx(13)


@pytest.mark.parametrize("depth", [1, 10])
@on(2)
def test_a_step_takes_one_collective(depth):
    model = wrap(nn.Sequential(*(wrap(nn.Linear(4, 4)) for _ in range(depth))))
    model(torch.ones(4)).sum().backward()
    before = collectives()
    assert surestep.guarded_step(surestep.AdamW(model.parameters()), clip_norm=1).applied
    assert collectives() - before == 1


@pytest.mark.parametrize("kind", [surestep.LAMB, surestep.Muon])
@on(2)
def test_a_rule_that_looks_at_whole_tensors_is_refused(kind):
    model = nn.Linear(4, 4, bias=False)
    optimizer = kind(model.parameters())
    model = wrap(model, use_orig_params=True)
    model(torch.ones(4)).sum().backward()
    with pytest.raises(ValueError, match=f"{kind.__name__} looks at whole tensors"):
        surestep.guarded_step(optimizer)


@on(2)
def test_groups_that_are_built_after_the_wrapping_draw_a_warning():
    model = mlp()
    with mock.patch.object(log, "warning") as warning:
        surestep.groups.no_decay(model, 0.1)
        assert not warning.called
        surestep.groups.no_decay(wrap(model, use_orig_params=True), 0.1)
    assert "build the groups before wrapping" in warning.call_args.args[0]


@on(2)
def test_a_wrapper_that_cannot_be_found_is_no_silent_fault():
    model = wrap(nn.Linear(4, 4))
    model(torch.ones(4)).sum().backward()
    known, unknown = surestep.SGD(model.parameters()), surestep.SGD(model.parameters())
    surestep.guarded_step(known)
    gc.freeze()
    assert surestep.guarded_step(known).applied
    with pytest.raises(ValueError, match=r"gc.freeze\(\) only after the first step"):
        surestep.guarded_step(unknown)
