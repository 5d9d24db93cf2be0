"""How many collectives a stepper adds to a window. They grow with neither the ranks nor the tensors."""

import functools

import pytest
import torch
import torch.distributed as dist

import surestep
from tests.support.ranks import call, mesh, on, wrap
from tests.support.tensor_parallel import Language, Run, loss_of, shares

pytestmark = pytest.mark.slow


def started():
    """In all the groups that this rank is in."""
    size = dist.get_world_size()
    groups = {dist.group.WORLD, mesh(size).get_group(), *(mesh(2, 2).get_all_groups() if size == 4 else ())}
    return sum(group._get_sequence_number_for_group() for group in groups)


def count(work):
    before = started()
    work()
    return started() - before


def added(layout, depth):
    """For a window of two micro-batches: what its passes start beyond torch's own, and its update."""
    run = Run(Language(depth), layout, clip_norm=1, accumulate=2)
    batch = shares(1, 1)[0][0]

    def stock():
        with run.context():
            run.loss(batch)[0].backward()
        run.model.zero_grad()

    def passes():
        with run.context():
            for _ in range(2):
                run.stepper.backward(*run.loss(batch))

    passes()
    run.stepper.flush()
    ours, update = count(passes), count(run.stepper.flush)
    return ours - 2 * count(stock), update


def counts(layout):
    return {added(layout, depth) for depth in (1, 2)}


@pytest.mark.parametrize(
    ("layout", "sizes", "expected"),
    [("tensor", (2, 4), (2, 2)), ("fsdp2+tensor", (4,), (0, 2)), ("replicas+tensor", (4,), (2, 4))],
)
def test_under_tensor_parallelism(layout, sizes, expected):
    for size in sizes:
        assert call(size, counts, layout=layout) == [{expected}] * size


def updates(engine):
    found = set()
    for depth in 1, 2:
        model = Language(depth) if engine == "replicas" else wrap(Language(depth), engine)
        replicas = dist.group.WORLD if engine == "replicas" else None
        stepper = surestep.Stepper(model, surestep.SGD(model.parameters()), clip_norm=1, replicas=replicas)
        for batch in shares(1, 2)[0]:
            stepper.backward(*loss_of(model, batch))
            found.add(count(stepper.flush))
    return found


@pytest.mark.parametrize(("engine", "expected"), [("ddp", 1), ("fsdp2", 2), ("replicas", 3)])
@pytest.mark.parametrize("size", [2, 4])
def test_with_data_parallelism_alone(engine, expected, size):
    assert call(size, updates, engine=engine) == [{expected}] * size


@on(2)
@pytest.mark.parametrize("depth", [1, 2])
def test_a_guarded_step_adds_up_all_partial_gradients_at_once(depth):
    run = Run(Language(depth), "tensor")
    with run.context():
        run.loss(shares(1, 1)[0][0])[0].backward()
    assert sum(param.grad.placements[0].is_partial() for param in run.model.parameters()) >= 2 * depth + 2
    optimizer = torch.optim.SGD(run.model.parameters())
    assert count(functools.partial(surestep.guarded_step, optimizer, clip_norm=1)) == 2
