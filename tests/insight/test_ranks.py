"""Diagnoses on two real ranks."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy

import surestep
from surestep import diagnose
from tests.support.ranks import assert_agreed, collectives, mine, on, weights, wrap
from tests.support.steppers import NAN, assert_identical, batches, descend, mlp, mse

FP16 = {"mp_policy": MixedPrecisionPolicy(param_dtype=torch.float16)}


def spoilt(batch, value=NAN):
    return torch.full_like(batch[0], value), batch[1]


@pytest.mark.parametrize(
    ("engine", "options"),
    [
        ("ddp", {}),
        ("ddp", {"find_unused_parameters": True, "gradient_as_bucket_view": True}),
        ("ddp", {"static_graph": True}),
        ("fsdp", {}),
        ("fsdp", FP16),
    ],
)
@on(2)
def test_a_run_is_the_same_bit_for_bit_with_diagnoses_in_it(engine, options):
    def train(interrupted):
        torch.manual_seed(0)
        model = wrap(mlp(), engine, **options)
        stepper = descend(model, accumulate=2, loss_scale=4)
        for batch in mine(batches(6), batches(6)):
            if interrupted and (engine == "fsdp" or dist.get_rank() == 1):
                finding = diagnose(stepper, lambda b: mse(model, b), spoilt(batch))
                assert (finding.cause, finding.in_fp32) == ("batch", True)
            with stepper.forward():
                loss = mse(model, batch)
            stepper.step(loss)
        assert stepper.updates == 3
        return weights(stepper)

    assert_identical(train(True), train(False))


@on(2)
def test_under_ddp_each_rank_gets_its_own_finding_without_a_collective():
    plain = mlp()
    optimizer = surestep.cast(plain, surestep.SGD(plain.parameters()), "fp16-weights")
    model, (batch,) = wrap(plain), batches(1)
    stepper = surestep.Stepper(model, optimizer, precision="fp16-weights", loss_scale=4)
    before = collectives()
    finding = diagnose(stepper, lambda b: mse(model, b), mine(batch, spoilt(batch, 1e6)))
    assert (finding.cause, finding.module, finding.in_fp32) == mine((None,) * 3, ("overflow", "0", False))
    assert collectives() == before


@on(2)
def test_under_fsdp_all_ranks_learn_of_the_fault_on_one():
    model, (batch,) = wrap(mlp(), "fsdp", **FP16), batches(1)
    stepper = descend(model, loss_scale=1024)
    finding = diagnose(stepper, lambda b: mse(model, b), mine(batch, spoilt(batch, 1e6)))
    assert (finding.cause, finding.rank, finding.in_fp32) == ("overflow", 1, False)
    assert_agreed(str(finding))

    finding = diagnose(stepper, lambda b: mse(model, b) * mine(1, 1e3), batch)
    assert (finding.phase, finding.rank, finding.in_fp32) == ("backward", 1, False)
    assert finding.cause == "loss scale" and "0.weight" in finding.culprits

    model[0].weight.to_local().data[0, 0] = mine(1.0, NAN)
    finding = diagnose(stepper, lambda b: mse(model, b), batch)
    assert (finding.cause, finding.module, finding.bad_weights) == ("weight", "0", ["0.weight"])
    assert_agreed(str(finding))


@on(2)
def test_a_loss_with_a_collective_of_its_own_keeps_the_ranks_together():
    model, (batch,) = wrap(mlp()), batches(1)

    def loss_fn(batch):
        loss = mse(model, batch)
        dist.all_reduce(total := loss.detach().clone())
        return loss / total

    finding = diagnose(descend(model), loss_fn, mine(batch, spoilt(batch)))
    assert (finding.cause, finding.rank, finding.in_fp32) == ("batch", 1, True)


class Failing(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: {}["planted"])


@pytest.mark.parametrize("moment", ["before", "inside", "after", "backward"])
@on(2)
def test_an_error_on_one_rank_is_raised_on_all_and_training_goes_on(moment):
    model, (batch,) = wrap(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2)), "fsdp"), batches(1)
    stepper = descend(model)

    def fail(now):
        if now == moment and dist.get_rank() == 1:
            raise KeyError("planted")

    def loss_fn(batch):
        fail("before")
        with model[0].register_forward_pre_hook(lambda *_: fail("inside"), prepend=True):
            loss = mse(model, batch)
        fail("after")
        return Failing.apply(loss) if moment == "backward" and dist.get_rank() == 1 else loss

    with pytest.raises(KeyError, match="planted"):
        diagnose(stepper, loss_fn, batch)
    assert stepper.step(mse(model, batch)).applied


@pytest.mark.parametrize("engine", ["ddp", "fsdp"])
@on(2)
def test_run_tells_every_rank_of_the_first_fault_of_any(engine):
    model, (good,) = wrap(mlp(), engine), batches(1)
    window = mine([good, good, spoilt(good)], [good, spoilt(good), good])
    text = divergence(descend(model, accumulate=3, max_skips=1), window, lambda b: mse(model, b))
    assert "micro-batch 2 of 3" in text and "forward pass of 0 (" in text and "on rank 1" in text


@on(2)
def test_run_does_not_blame_the_batch_that_a_rank_repeats_when_it_has_run_out():
    model, (good,) = wrap(mlp()), batches(1)
    own = mine([spoilt(good)], [good, spoilt(good)])
    assert "on rank 1" in divergence(descend(model, max_skips=2), own, lambda b: mse(model, b))


@pytest.mark.parametrize("engine", ["ddp", "fsdp"])
@on(2)
def test_run_tells_every_rank_of_a_rerun_that_failed_on_one(engine):
    model, (good,) = wrap(mlp(), engine), batches(1)
    factors = mine([1.0, 1.0], [NAN])
    text = divergence(descend(model, max_skips=1), [good], lambda b: factors.pop() * mse(model, b))
    assert "could not be rerun" in text and "IndexError: on rank 1" in text


def divergence(stepper, own, loss_fn):
    with pytest.raises(surestep.DivergenceError) as caught:
        list(stepper.run(own, loss_fn))
    assert_agreed(str(caught.value))
    return str(caught.value)
