"""Parameters that are one rank's own, such as its experts, are kept or refused."""

import logging
from logging.handlers import BufferingHandler

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import surestep
from tests.support.ranks import mine, on, step, value, wrap
from tests.support.steppers import Point, descend


def with_an_expert(engine, expert):
    """A model whose `expert` the engine is told to ignore, and a stepper for the rest of it."""
    model = Point(w=[0, 0], expert=expert)
    if engine == "ddp":
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["expert", ".expert"])
    wrapped = wrap(model, engine, **({} if engine == "ddp" else {"ignored_params": {model.expert}}))
    model.expert.requires_grad_(False)
    return wrapped, surestep.Stepper(wrapped, surestep.SGD([model.w], lr=1.0), ema=0.5)


@on(2)
@pytest.mark.parametrize("engine", ["ddp", "fsdp2"])
@pytest.mark.parametrize("experts", [([1, 2], [2, 1]), ([1, 2], [3, 4, 5])], ids=["values", "shapes"])
def test_a_checkpoint_keeps_them_and_refuses_other_ranks(engine, experts, tmp_path):
    own = mine(*experts)
    model, stepper = with_an_expert(engine, own)
    step(stepper, model, w=1)
    surestep.save(tmp_path / "run", stepper)
    _, resumed = with_an_expert(engine, [0] * len(own))
    surestep.load(tmp_path / "run", resumed)
    assert (value(resumed, "expert"), value(resumed)) == (own, [-1, -1])

    with pytest.raises(ValueError, match="expert: each rank has its own"):
        surestep.export(tmp_path / "model.safetensors", stepper)
    model = Point(w=[0, 0], expert=[0, 0])
    model.expert.requires_grad_(False)
    alone = surestep.Stepper(model, surestep.SGD([model.w], lr=1.0), ema=0.5, replicas=False)
    with pytest.raises(surestep.CheckpointError, match="each rank saved its own expert"):
        surestep.load(tmp_path / "run", alone)

    surestep.save(tmp_path / "run", with_an_expert(engine, [6, 7])[1])  # equal, so any ranks may load it
    surestep.load(tmp_path / "run", alone)
    assert value(alone, "expert") == [6, 7]


@on(2)
def test_what_fully_shard_ignores_is_averaged_if_it_is_equal_and_refused_if_not():
    model = Point(w=[0, 0], expert=mine(1, 2))
    wrap(model, "fsdp2", ignored_params={model.expert})
    with pytest.raises(ValueError, match="expert: these differ between the ranks"):
        descend(model)
    assert model.expert.item() == mine(1, 2)
    model.expert.data.fill_(5)
    step(descend(model), model, w=1, expert=mine(2, 4))
    assert model.expert.item() == 2


@on(2)
def test_beside_the_wrapper_other_shapes_are_refused_and_other_values_draw_a_warning():
    def build(head):
        return descend(nn.ModuleDict({"body": wrap(Point()), "head": Point(w=head)}))

    with pytest.raises(ValueError, match=r"head\.w: these differ between the ranks"):
        build(mine([0, 0], [0]))
    logger, handler = logging.getLogger("surestep"), BufferingHandler(10)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(logger, "handlers", [handler])
        level = logger.level
        logger.setLevel(logging.WARNING)
        build(1)
        build(mine(1, 2))
        logger.setLevel(level)
    (record,) = handler.buffer
    assert record.getMessage().startswith("head.w: these are outside the wrapper and differ")


@on(2)
def test_the_stepper_of_their_own_that_the_refusal_advises_trains_them():
    body, head = wrap(Point()), Point(w=mine([1, 1], [2]))
    shared, own = descend(body), descend(head, replicas=False)
    step(shared, body, w=mine(1, 3))
    step(own, head, w=dist.get_rank() + 1)
    assert (value(shared), torch.equal(head.w, torch.zeros_like(head.w))) == (-2, True)
