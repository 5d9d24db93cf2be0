"""`amp` under torch's DistributedDataParallel and Apex's, on two ranks."""

from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch import nn

from surestep.integrations.apex import amp, parallel
from tests.support.apex import LEVELS, PAIRS, backward, point, scales, update
from tests.support.ranks import assert_agreed, mine, on, wrap
from tests.support.steppers import INF, Point, batches, flat, mlp, mse

WRAPPERS = {
    "torch": wrap,
    "views": lambda model: wrap(model, gradient_as_bucket_view=True),
    "apex": lambda model: parallel.DistributedDataParallel(model, 250_000_000, gradient_predivide_factor=2),
    "delayed": lambda model: parallel.DistributedDataParallel(model, delay_allreduce=True),
    "fp32": lambda model: parallel.DistributedDataParallel(model, allreduce_always_fp32=True),
}


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("wrapper", WRAPPERS)
@on(2)
def test_accumulated_gradients_are_averaged_with_or_without_no_sync(level, wrapper):
    model, optimizer = point(level, max_loss_scale=64)
    model = WRAPPERS[wrapper](model)
    for pauses in [False, False, False], [True, True, False], [False, True, False]:
        optimizer.zero_grad(set_to_none=not pauses[0])
        for pause, gradient in zip(pauses, mine([1, 2, 3], [3, 4, 5]), strict=True):
            with model.no_sync() if pause else nullcontext():
                backward(model(gradient), optimizer)
        optimizer.step()
    assert model.module.w.item() == -27


@pytest.mark.parametrize("level", ["O1", "O2"])
@on(2)
def test_one_ranks_unsynced_overflow_skips_both_and_halves_both_scales(level):
    model, optimizer = point(level, max_loss_scale=64)
    model = wrap(model)
    with model.no_sync():
        backward(model(mine(INF, 1)), optimizer)
    backward(model(1), optimizer)
    optimizer.step()
    update(model(mine(1, 3)), optimizer)
    assert scales() == [32] and model.module.w.item() == -2


@pytest.mark.parametrize("name", ["Adam", "FusedAdam"])
@on(2)
def test_ranks_that_began_with_other_weights_keep_the_same_masters(name):
    torch.manual_seed(dist.get_rank())
    model = mlp()
    optimizer = PAIRS[name][0](model.parameters())
    model = parallel.DistributedDataParallel(amp.initialize(model, optimizer, opt_level="O2")[0])
    start = flat(model.parameters())
    for batch in batches(8):
        update(mse(model, batch), optimizer)
    assert_agreed(flat(entry["master"] for entry in optimizer.state_dict()["state"].values()))
    assert not torch.equal(flat(model.parameters()), start)


@on(2)
def test_a_generators_pass_may_go_through_a_wrapped_critic():
    (critic, for_c), (generator, for_g) = point("O2", loss_scale=8), point("O2", loss_scale=8)
    critic, generator = wrap(critic), wrap(generator)
    backward(critic(mine(1, 3)), for_c)
    backward(critic(100) + generator(mine(2, 4)), for_g)
    for_c.step()
    for_g.step()
    assert (critic.module.w.item(), generator.module.w.item()) == (-2, -3)


@on(2)
def test_apexs_wrapper_allows_unused_parameters_and_leaves_buffers_to_each_rank():
    model = Point(w=0, idle=1)
    model.register_buffer("own", torch.zeros(1))
    optimizer = torch.optim.SGD(model.parameters(), lr=1, weight_decay=0.5)
    amp.initialize(model, optimizer, opt_level="O2", loss_scale=8)
    wrapped = parallel.DistributedDataParallel(model, delay_allreduce=True)
    model.own += dist.get_rank()
    for _ in range(2):
        update(wrapped(mine(1, 3)), optimizer)
    assert (model.w.item(), model.idle.item(), model.own.item()) == (-3, 1, dist.get_rank())


@on(2)
def test_what_cannot_work_across_ranks_is_refused():
    with pytest.raises(ValueError, match="before wrapping"):
        amp.initialize(wrap(mlp()), opt_level="O2")
    for option in {"gradient_average": False}, {"retain_allreduce_buffers": True}, {"shared_param": True}:
        with pytest.raises(ValueError, match=next(iter(option))):
            parallel.DistributedDataParallel(mlp(), **option)


@on(2)
def test_batch_norms_can_be_synced_in_groups():
    group = parallel.create_syncbn_process_group(1)
    assert dist.get_process_group_ranks(group) == [dist.get_rank()]
    assert parallel.convert_syncbn_model(nn.BatchNorm1d(2), process_group=group).process_group is group
    assert parallel.create_syncbn_process_group(0) is None
    dist.destroy_process_group(group)


@pytest.mark.parametrize("level", ["O1", "O2"])
@on(2)
def test_a_script_that_reduces_for_itself_skips_on_every_rank(level):
    model, optimizer = point(level, max_loss_scale=64)
    backward(model(mine(INF, 1)), optimizer)
    backward(model(1), optimizer)
    dist.all_reduce(model.w.grad)
    optimizer.step()
    assert model.w.item() == 0


@on(2)
def test_one_ranks_evaluation_is_not_taken_for_no_sync():
    model, optimizer = point("O2", max_loss_scale=64)
    model = wrap(model)
    for _ in range(2):
        loss = model(1)
        if dist.get_rank() == 0:
            with torch.no_grad():
                model(1)
        backward(loss, optimizer)
    optimizer.step()
    assert amp.state_dict() == {"loss_scaler0": {"loss_scale": 64, "unskipped": 2}}


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("wrapper", ["apex", "delayed"])
@on(2)
def test_apexs_wrapper_averages_passes_that_have_no_forward_of_their_own(level, wrapper):
    model, optimizer = point(level, max_loss_scale=64)
    wrapped = WRAPPERS[wrapper](model)
    for _ in range(2):
        optimizer.zero_grad()
        loss = wrapped(mine(1, 3))
        for _ in range(2):
            with amp.scale_loss(loss, optimizer) as scaled:
                scaled.backward(retain_graph=True)
        backward(model(mine(2, 4)), optimizer)
        optimizer.step()
    assert model.w.item() == -14
