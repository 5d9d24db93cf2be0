import copy
import math

import pytest
import torch
import torch.distributed as dist
from torch import nn

import surestep
from surestep.optim.muon import rounds
from tests.support import ranks
from tests.support.muon import error, trained

# On four ranks, the first has uneven shards, the second empty ones, and the last whole experts on each rank.
CASES = [
    ((7, 5), {}),
    ((2, 9), {}),
    ((6, 2, 2, 2), {}),
    ((9, 4), {"split": [5, 2, 2]}),
    ((5, 4, 3), {"stacked": True, "split": 2}),
]
MATRICES = 1 + 1 + 1 + 3 + 10


class Given(nn.Module):
    """Its gradients are its inputs."""

    def __init__(self, shapes):
        super().__init__()
        self.weights = nn.ParameterList(map(torch.randn, shapes))

    def forward(self, gradients):
        return sum((weight * each).sum() for weight, each in zip(self.weights, gradients, strict=True))


def build(engine, cases=CASES, **options):
    torch.manual_seed(0)
    plain = Given([shape for shape, _ in cases])
    starts, model = (
        [param.detach().clone() for param in plain.parameters()],
        ranks.wrap(plain, engine, **options),
    )
    groups = [{"params": [p], **own} for p, (_, own) in zip(model.parameters(), cases, strict=True)]
    return surestep.Stepper(model, surestep.Muon(groups, lr=0.1, ns_dtype="fp32")), starts


def update(stepper, shapes, factor=1):
    """Returns the mean of the ranks' gradients."""
    shares = [torch.randn(dist.get_world_size(), *shape) for shape in shapes]
    with stepper.forward():
        loss = stepper._core.model([each[dist.get_rank()] * factor for each in shares])
    stepper.step(loss)
    return [each.mean(0) for each in shares]


def follows_one_process(engine, elements, by_columns=False):
    from torch.distributed.tensor import Shard

    cases = [((5, 8), {}), ((6, 4), {"split": 2})] if by_columns else CASES
    options = {"shard_placement_fn": lambda _: Shard(1)} if by_columns else {}
    (stepper, starts), counts, iterate = build(engine, cases, **options), [], rounds.orthogonalize_
    shapes = [start.shape for start in starts]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rounds, "ROUND", elements)
        patch.setattr(rounds, "orthogonalize_", lambda x, *rest: (counts.append(len(x)), iterate(x, *rest)))
        gradients = [update(stepper, shapes)]
        update(stepper, shapes, math.nan if dist.get_rank() else 1)
        gradients.append(update(stepper, shapes))
    found = list(map(ranks.whole, stepper.fp32_weights().values()))
    for weight, start, own, (_, options) in zip(
        found, starts, zip(*gradients, strict=True), cases, strict=True
    ):
        assert error(weight, trained(start, own, **options), start) < 1e-4
        ranks.assert_agreed(weight)
    return sum(counts)


@pytest.mark.slow
@pytest.mark.parametrize("elements", [rounds.ROUND, 10], ids=["one round", "several"])
@pytest.mark.parametrize(("engine", "count"), [("ddp", 2), ("fsdp", 2), ("ddp", 4), ("fsdp", 4), ("hsdp", 4)])
def test_ranks_make_the_update_of_one_process_and_orthogonalize_each_matrix_once(engine, count, elements):
    counts = ranks.call(count, follows_one_process, engine=engine, elements=elements)
    assert sum(counts) == 2 * MATRICES
    assert min(counts) > 0


@pytest.mark.slow
def test_shards_may_be_columns():
    assert (
        sum(ranks.call(2, follows_one_process, engine="fsdp", elements=rounds.ROUND, by_columns=True))
        == 2 * 3
    )


@pytest.mark.parametrize(
    ("engine", "stacked", "expected"), [("ddp", False, 1), ("fsdp", False, 2), ("fsdp", True, 0)]
)
@ranks.on(2)
def test_the_collectives_do_not_grow_with_the_matrices(engine, stacked, expected):
    def collectives(count, **options):
        cases = [((4, 3, side), {"stacked": stacked, **options}) for side in (2, 5) for _ in range(count)]
        stepper, starts = build(engine, cases)
        for _ in range(3):  # DDP makes its buckets anew in the second pass
            before = ranks.collectives()
            update(stepper, [start.shape for start in starts])
        return ranks.collectives() - before

    assert [collectives(count) - collectives(count, use_muon=False) for count in (1, 8)] == [expected] * 2


@pytest.mark.parametrize("engine", ["ddp", "fsdp"])
@ranks.on(2)
def test_a_resume_is_exact(engine, tmp_path):
    (first, starts), (second, _) = build(engine), build(engine)
    shapes = [start.shape for start in starts]
    update(first, shapes)
    surestep.save(tmp_path / "run", first)
    surestep.load(tmp_path / "run", second)
    for stepper in first, second:
        torch.manual_seed(1)
        update(stepper, shapes)
    assert torch.equal(ranks.weights(first), ranks.weights(second))


@ranks.on(2)
def test_outside_its_stepper_a_replica_steps_alone():
    stepper, starts = build("ddp")
    update(stepper, [start.shape for start in starts])
    before = ranks.collectives()
    for param in stepper._core.model.parameters():
        param.grad = torch.ones_like(param)
    stepper.optimizers[0].step()
    assert ranks.collectives() == before


@ranks.on(2)
def test_zero_gives_each_parameter_to_one_rank():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = ranks.wrap(Given([(4, 6), (6, 4), (3, 3)]))
    starts = copy.deepcopy(list(model.parameters()))
    zero = ZeroRedundancyOptimizer(model.parameters(), surestep.Muon, lr=0.1, ns_dtype="fp32")
    gradients = update(surestep.Stepper(model, zero), [start.shape for start in starts])
    for param, start, gradient in zip(model.parameters(), starts, gradients, strict=True):
        assert error(param, trained(start, [gradient]), start) < 1e-4


@ranks.on(4)
def test_tensor_parallel_shards_under_fsdp2_are_put_together():
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import distribute_tensor
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    model, mesh = nn.Sequential(nn.Linear(6, 12, False), nn.Linear(12, 6, False)), ranks.mesh(2, 2)
    starts = copy.deepcopy(list(model.parameters()))
    parallelize_module(model, mesh["inner"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
    params = list(fully_shard(model, mesh=mesh["outer"]).parameters())
    gradients = list(map(torch.randn_like, starts))
    for param, gradient in zip(params, gradients, strict=True):
        param.grad = distribute_tensor(gradient, mesh, param.placements)
    assert surestep.guarded_step(surestep.Muon(params, lr=0.1, split=3, ns_dtype="fp32")).applied
    for param, start, gradient in zip(params, starts, gradients, strict=True):
        assert error(param.full_tensor(), trained(start, [gradient], split=3), start) < 1e-4
