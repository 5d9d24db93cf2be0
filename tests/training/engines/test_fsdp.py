"""FSDP2, and `guarded_step` on sharded gradients."""

import copy
import io

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import surestep
from surestep.kernels.choice import REFERENCE
from tests.support.ranks import (
    assert_agreed,
    collectives,
    mesh,
    mine,
    on,
    step,
    train_and_compare,
    uneven_batches,
    value,
    weights,
    whole,
    wrap,
)
from tests.support.steppers import INF, NAN, Point, descend, flat, mlp, mse


@on(4)
@pytest.mark.parametrize("engine", ["fsdp2", "hsdp"])
def test_uneven_and_empty_shards_equal_the_big_batch(engine):
    train_and_compare(lambda model: wrap(model, engine))


@on(4)
@pytest.mark.parametrize("engine", ["ddp", "fsdp2", "hsdp"])
def test_the_norm_counts_each_element_once(engine):
    model = wrap(Point(w=[0, 0]), engine)
    stepper = descend(model, clip_norm=1)
    assert step(stepper, model, w=[3, 4]).grad_norm == pytest.approx(5)
    assert value(stepper) == pytest.approx([-0.6, -0.8])
    assert step(stepper, model, mine(1, 1, 0, 1), w=mine([1, 1], [1, 1], NAN, [1, INF])).culprits == ["w"]


@on(2)
def test_adamw_runs_the_kernels_on_the_shards_and_matches_torch():
    plain, batches = mlp(), mine(*uneven_batches(3))
    stock, model = wrap(copy.deepcopy(plain), "fsdp2"), wrap(plain, "fsdp2")
    theirs, ours = torch.optim.AdamW(stock.parameters(), lr=0.01), surestep.AdamW(model.parameters(), lr=0.01)
    stepper = surestep.Stepper(model, ours)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SURESTEP_BACKEND", "cpu")
        for stage in ("measure", "apply"):
            patch.setattr(REFERENCE, stage, None)
        list(stepper.run(batches, lambda batch: mse(model, batch)))
    for batch in batches:
        mse(stock, batch).backward()
        theirs.step()
        theirs.zero_grad()
    torch.testing.assert_close(weights(stepper), flat(map(whole, stock.parameters())), rtol=1e-5, atol=1e-6)
    for key, entry in ours.state_dict()["state"].items():
        expected = theirs.state_dict()["state"][key]["exp_avg"]
        torch.testing.assert_close(entry["exp_avg"].full_tensor(), expected.full_tensor())
    ours.load_state_dict(theirs.state_dict())
    assert ours.state[model[0].weight]["exp_avg"].shape == (3, 4)


@on(4)
@pytest.mark.parametrize("engine", ["fsdp2", "hsdp"])
def test_an_update_costs_two_small_collectives_and_one_more_with_a_hook(engine):
    model = wrap(mlp(), engine)
    stepper = descend(model, clip_norm=1)
    for batch, expected in zip(mine(*uneven_batches(2)), (2, 3), strict=True):
        stepper.backward(mse(model, batch))
        before = collectives()
        stepper.flush()
        assert collectives() - before == expected
        stepper.register_gradient_hook(lambda gradients: None)


@on(2)
def test_an_evaluation_does_not_leave_stale_weights():
    model = wrap(nn.Linear(1, 2, bias=False), "fsdp2")
    x = torch.ones(1, 1)

    def evaluate():
        with torch.no_grad():
            return model(x).clone()

    stepper, before = descend(model, accumulate=2), evaluate()
    for updates in (1, 2):
        stepper.step(model(x).sum())
        evaluate()
        assert stepper.flush().applied
        torch.testing.assert_close(evaluate(), before - updates)


@on(2)
@pytest.mark.parametrize(("dtype", "scale"), [(torch.float16, 2**16), (torch.bfloat16, 1)])
def test_an_fp16_policy_turns_the_loss_scale_on(dtype, scale):
    model = wrap(Point(w=[0, 0]), "fsdp2", mp_policy=MixedPrecisionPolicy(dtype, torch.float32))
    stepper = descend(model)
    assert step(stepper, model, mine(1, 0), w=mine(2**-30, NAN)).loss_scale == scale
    assert value(stepper) == [-(2**-30)] * 2


@on(2)
def test_what_cannot_work_is_refused():
    with pytest.raises(ValueError, match="MixedPrecisionPolicy"):
        descend(wrap(mlp().bfloat16(), "fsdp2"))
    model = wrap(Point(), "fsdp2")
    with pytest.raises(ValueError, match="MixedPrecisionPolicy"):
        descend(model, precision="bf16-true")
    model.set_requires_gradient_sync(False)
    with pytest.raises(RuntimeError, match="set_requires_gradient_sync"):
        step(descend(model), model, w=1)


def sharded(gradient, where, *placements):
    gradient = distribute_tensor(torch.tensor(gradient, dtype=torch.float32), where, placements)
    param = nn.Parameter(torch.zeros_like(gradient))
    param.grad = gradient
    return param


@on(4)
@pytest.mark.parametrize("kind", [surestep.SGD, torch.optim.SGD], ids=["ours", "foreign"])
@pytest.mark.parametrize(("norm_type", "clip_value"), [(2, None), (1, None), (INF, None), (2, 5)])
def test_a_guarded_step_takes_one_norm_over_any_placements(kind, norm_type, clip_value):
    grid, gradients = mesh(2, 2), [[1, 2, 3], [4, 5], [6], [7, -8], [4, 8], [9]]
    params = [
        sharded(gradients[0], grid, Replicate(), Shard(0)),
        sharded(gradients[1], grid, Replicate(), Replicate()),
        sharded(gradients[2], grid, Shard(0), Shard(0)),
        sharded(gradients[3], grid["outer"], Shard(0)),
        sharded([0, 0], mesh(4), Replicate()),
        nn.Parameter(torch.zeros(1)),
    ]
    params[4].grad = DTensor.from_local(torch.tensor([1.0, 2.0]), mesh(4), [Partial()])
    params[5].grad = torch.tensor([9.0])
    optimizers = [kind(part, lr=1.0) for part in (params[:2], params[2:])]
    outcome = surestep.guarded_step(
        optimizers, clip_norm=2, norm_type=norm_type, clip_value=clip_value, loss_scale=0.5
    )
    true = 2 * flat(map(torch.tensor, gradients))
    clipped = true.clamp(-(clip_value or INF), clip_value or INF)
    assert outcome.grad_norm == pytest.approx(true.norm(norm_type).item())
    assert_agreed(outcome.grad_norm)
    expected = -2 * clipped / clipped.norm(norm_type)
    torch.testing.assert_close(flat(map(whole, params)), expected, rtol=1e-5, atol=0)


@on(2)
@pytest.mark.parametrize("norm_type", [2, INF])
@pytest.mark.parametrize("where", ["shard", "replica"])
def test_a_guarded_step_skips_everywhere_for_one_ranks_nan(norm_type, where):
    params = {"shard": sharded([1, 1], mesh(2), Shard(0)), "replica": sharded([1], mesh(2), Replicate())}
    if dist.get_rank():
        params[where].grad.to_local().fill_(NAN)
    outcome = surestep.guarded_step(surestep.AdamW(params.items()), norm_type=norm_type)
    assert (outcome.applied, outcome.culprits) == (False, [where])
    assert not flat(map(whole, params.values())).any()


@on(2)
def test_inputs_reach_sharded_parameters():
    plain, batch = mlp(), uneven_batches(1)[0][0]
    model = wrap(copy.deepcopy(plain), "fsdp2")
    stepper, inputs = descend(model), list(model.parameters())
    with stepper.forward():
        loss = mse(model, batch)
    stepper.step(loss, inputs=inputs)
    mse(plain, batch).backward()
    torch.testing.assert_close(weights(stepper), flat(p.detach() - p.grad for p in plain.parameters()))


@on(4)
@pytest.mark.parametrize("engine", ["fsdp2", "hsdp"])
def test_the_state_of_an_open_window_goes_through_torch_save(engine):
    model = wrap(mlp(), engine)
    stepper, file = descend(model, accumulate=2), io.BytesIO()
    with stepper.forward():
        loss = mse(model, mine(*uneven_batches(1))[0])
    stepper.step(loss)
    torch.save(stepper.state_dict(), file)
    saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True)["window"]["gradients"]
    for name, param in model.named_parameters():
        assert torch.equal(saved[name].to_local(), param.grad.to_local())
