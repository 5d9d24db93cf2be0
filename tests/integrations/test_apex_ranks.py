"""`amp` under torch's DistributedDataParallel and Apex's, on two ranks."""

import copy
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import surestep
from surestep.integrations.apex import amp, optimizers, parallel
from tests.support.apex import LEVELS, PAIRS, backward, point, scales, update
from tests.support.ranks import assert_agreed, collectives, mine, on, step, whole, wrap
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


@pytest.mark.parametrize("wrapper", ["apex", "delayed"])
@on(2)
def test_without_amp_it_averages_each_backward_pass_through_its_outputs(wrapper):
    wrapped = WRAPPERS[wrapper](Point())
    for _ in range(3):
        wrapped.zero_grad()
        first, second = wrapped(mine(1, 3)), wrapped(mine(10, 30))
        first.backward(retain_graph=True)
        first.backward()
        second.backward()
        assert wrapped.module.w.grad.item() == 24


@pytest.mark.parametrize("level", [None, "O1", "O2"])
@pytest.mark.parametrize("wrapper", ["apex", "delayed"])
@pytest.mark.parametrize(
    "layer", ["unused", "frozen later", "thawed later", "only in the loss", "on one rank"]
)
@on(2)
def test_apexs_wrapper_takes_any_use_of_a_layer(level, wrapper, layer):
    model = Point(w=0, other=0)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    amp.initialize(model, optimizer, enabled=level is not None, opt_level=level, loss_scale=8)
    model.other.requires_grad_(layer != "thawed later")
    wrapped = WRAPPERS[wrapper](model)
    for at in range(4):
        if at == 2 and layer.endswith("later"):
            model.other.requires_grad_(layer == "thawed later")
        inside = layer.endswith("later") or (layer == "on one rank" and mine(True, False))
        loss = wrapped(mine(1, 3), **({"other": mine(2, 4)} if inside else {}))
        update(loss + model.other.float().sum() * mine(2, 4) if "loss" in layer else loss, optimizer)
    moved = {"unused": 0, "only in the loss": -12, "on one rank": -4}.get(layer, -6)
    assert (model.w.item(), model.other.item()) == (-8, moved)


@pytest.mark.parametrize("level", [None, "O1", "O2"])
@pytest.mark.parametrize("wrapper", ["apex", "delayed"])
@on(2)
def test_the_allreduce_switch_counts_when_backward_runs(level, wrapper):
    model, optimizer = point(level, enabled=level is not None, max_loss_scale=64)
    wrapped = WRAPPERS[wrapper](model)
    for _ in range(3):
        optimizer.zero_grad()
        wrapped.disable_allreduce()
        before = collectives()
        backward(wrapped(mine(1, 3)), optimizer)
        assert model.w.grad.item() == mine(1, 3) and collectives() == before
        loss = wrapped(mine(2, 4))
        wrapped.enable_allreduce()
        backward(loss, optimizer)
        optimizer.step()
        update(wrapped(mine(1, 3)), optimizer)
    assert model.w.item() == -21


@on(2)
def test_from_its_second_pass_on_a_plain_model_costs_what_it_does_under_torch():
    costs = []
    for wrapped in wrap(Point()), copy.deepcopy(parallel.DistributedDataParallel(Point())):
        for _ in range(4):
            wrapped.zero_grad()
            before = collectives()
            wrapped(mine(1, 3)).backward()
            assert wrapped.module.w.grad.item() == 2
        costs.append(collectives() - before)
    assert costs == [1, 1]


class Checkpointed(nn.Sequential):
    def forward(self, x, box):
        for layer in self:
            x = checkpoint(layer, x, use_reentrant=True)
        return box(x.sum())


@on(2)
def test_reentrant_checkpoints_are_averaged_once_and_hidden_outputs_too():
    model = Checkpointed(nn.Linear(1, 1), nn.Linear(1, 1))
    wrapped, costs = WRAPPERS["delayed"](model), []
    for box in lambda loss: [loss], lambda loss: iter([loss]):
        model.zero_grad()
        before = collectives()
        next(iter(wrapped(torch.tensor([mine(1.0, 3.0)], requires_grad=True), box))).backward()
        costs.append(collectives() - before)
        torch.testing.assert_close(model[0].weight.grad, 2 * model[1].weight.detach())
    assert costs == [2, 4]


@on(2)
def test_a_stepper_takes_apexs_wrapper_for_torchs():
    wrapped = parallel.DistributedDataParallel(Point())
    wrapped(1)
    stepper = surestep.Stepper(wrapped, torch.optim.SGD(wrapped.parameters(), lr=1))
    for _ in range(2):
        step(stepper, wrapped, mine(3, 1), w=mine(1, 5))
    assert wrapped.module.w.item() == -4
    with pytest.raises(RuntimeError, match="accumulate="):
        wrapped.disable_allreduce()


@on(2)
def test_flat_dist_call_broadcasts_and_averages_tensors_of_several_dtypes():
    tensors = [
        torch.full((2, 3), mine(1.0, 3.0)).T,
        torch.tensor(mine(2.0, 4.0)).half(),
        torch.tensor([mine(0.0, 8.0)]),
    ]
    others = copy.deepcopy(tensors)
    parallel.flat_dist_call(tensors, dist.all_reduce)
    parallel.flat_dist_call(others, dist.broadcast, (1,))
    assert [each.unique().item() for each in (*tensors, *others)] == [2, 3, 4, 3, 4, 8]


@on(2)
def test_lambs_own_clip_spans_the_shards_and_is_refused_under_zero():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    torch.manual_seed(0)
    plain, (batch,) = mlp(), batches(1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SURESTEP_BACKEND", "reference")
        for model in (sharded := wrap(copy.deepcopy(plain), "fsdp")), plain:
            mse(model, batch).backward()
            optimizers.FusedLAMB(model.parameters(), lr=0.1, eps=0.01, max_grad_norm=0.1).step()
        torch.testing.assert_close(flat(map(whole, sharded.parameters())), flat(plain.parameters()))
        with pytest.raises(ValueError, match="under ZeRO"):
            surestep.guarded_step(ZeroRedundancyOptimizer(plain.parameters(), optimizers.FusedLAMB))
