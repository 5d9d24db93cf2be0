"""A stepper on a model that Accelerate or Fabric has sharded with FSDP2."""

import os
from unittest import mock

import pytest
import torch
from accelerate import Accelerator, FullyShardedDataParallelPlugin
from lightning.fabric import Fabric
from lightning.fabric.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard

import surestep
from surestep.errors import log
from tests.support import ranks
from tests.support.lightning import StartedRanks
from tests.support.steppers import NAN, mlp, mse
from tests.support.transformers import launched_for_fsdp


def with_accelerate(model, make, half=False):
    accelerator = Accelerator(cpu=True, fsdp_plugin=FullyShardedDataParallelPlugin(fsdp_version=2))
    return accelerator.prepare(model.bfloat16() if half else model, make(model.parameters()))


def sharding_fabric(**options):
    strategy = ModelParallelStrategy(lambda model, mesh: fully_shard(model, mesh=mesh["data_parallel"]), 2, 1)
    fabric = Fabric(accelerator="cpu", strategy=strategy, devices=2, plugins=StartedRanks(), **options)
    fabric.launch()
    return fabric


def with_fabric(model, make, half=False):
    fabric = sharding_fabric(precision="bf16-true" if half else "32-true")
    model = fabric.setup_module(model)  # first, since it replaces the parameters
    return model, fabric.setup_optimizers(make(model.parameters()))


@pytest.mark.parametrize("kind", [surestep.SGD, torch.optim.SGD], ids=["ours", "foreign"])
@pytest.mark.parametrize("setup", [with_accelerate, with_fabric])
@ranks.on(2)
def test_it_makes_the_update_of_the_big_batch_and_resumes_from_our_checkpoint(setup, kind, tmp_path):
    def build():
        model, optimizer = setup(mlp(), lambda params: ranks.momentum_sgd(params, kind))
        with mock.patch.object(log, "warning") as warning:
            stepper = surestep.Stepper(model, optimizer, accumulate=2, clip_norm=0.5)
        assert "lacks the stepper's state; use surestep.save" in warning.call_args.args[0]
        return stepper, lambda batch: (mse(model, batch), len(batch[0]))

    shares = ranks.uneven_batches(4)
    own = ranks.mine(*shares)
    with launched_for_fsdp():
        torch.manual_seed(1)
        expected = ranks.big_batch(mlp(), shares, 2, clip_norm=0.5)
        torch.manual_seed(1)
        stepper, loss_fn = build()
        reports = list(stepper.run(own[:2], loss_fn))
        (skip,) = stepper.run([(own[0][0] * ranks.mine(1, NAN), own[0][1])], loss_fn)
        surestep.save(tmp_path / "run", stepper)
        stepper, loss_fn = build()
        surestep.load(tmp_path / "run", stepper)
        reports += stepper.run(own[2:], loss_fn)
    assert not skip.applied
    ranks.assert_equals_big_batch(stepper, reports, expected)


@pytest.mark.parametrize("setup", [with_accelerate, with_fabric])
@ranks.on(2)
def test_half_shards_are_refused(setup):
    with launched_for_fsdp(), pytest.raises(ValueError, match="half parameters under fully_shard"):
        surestep.Stepper(*setup(mlp(), surestep.SGD, half=True))


@ranks.on(2)
def test_an_optimizer_that_fabric_has_left_with_the_unsharded_parameters_is_refused():
    with mock.patch.dict(os.environ):
        fabric, model = sharding_fabric(), mlp()
        with pytest.raises(ValueError, match="in the optimizer but not in the model"):
            surestep.Stepper(*fabric.setup(model, surestep.SGD(model.parameters())))
