"""NCCL takes only one rank on a card. Two share it over gloo."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

import surestep
from tests.support.card import REAL, batches, card, compare, feed, network, stepper_for, trained
from tests.support.ranks import LOOPBACK, on


def mesh_of(model):
    """`init_device_mesh` would make an NCCL group, which refuses two ranks on one card."""
    return DeviceMesh.from_group(dist.group.WORLD, next(model.parameters()).device.type)


def ddp(model):
    """On a side stream, as Lightning builds it."""
    if not next(model.parameters()).is_cuda:
        return nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.01)
    with torch.cuda.stream(torch.cuda.Stream()):
        wrapper = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.01)
    torch.cuda.synchronize()
    return wrapper


def fsdp2(model):
    from torch.distributed.fsdp import fully_shard

    return fully_shard(model, mesh=mesh_of(model))


def resume(wrap, path):
    with card() as device:
        data, runs = batches(6, device, dist.get_rank()), []
        for resumed in False, True:
            model = wrap(network(device))
            stepper = stepper_for(model)
            if resumed:
                surestep.load(path, stepper)
            else:
                feed(stepper, model, data[:3])
                surestep.save(path, stepper)
            runs.append([report.as_dict() for report in feed(stepper, model, data[3:])])
    assert runs[0] == runs[1]


@pytest.fixture
def one_rank(monkeypatch):
    for name in "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME":
        monkeypatch.setenv(name, LOOPBACK)
    dist.init_process_group("nccl" if REAL else "gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize("wrap", [ddp, fsdp2])
def test_one_nccl_rank(one_rank, tmp_path, wrap):
    scenarios = iter([trained, partial(trained, wrap=wrap)])  # NCCL cannot serve the CPU's run
    compare(lambda device: next(scenarios)(device))
    resume(wrap, tmp_path / "run")


@on(2)
@pytest.mark.parametrize("precision", ["fp32", "bf16-true"])
def test_two_gloo_ranks_under_ddp(precision):
    def wrap(model):
        return ddp(model.bfloat16() if precision == "bf16-true" else model)

    compare(partial(trained, wrap=wrap, seed=dist.get_rank(), precision=precision), rough=precision != "fp32")


@on(2)
def test_two_gloo_ranks_resume(tmp_path):
    resume(ddp, tmp_path / "run")


@on(2)
def test_two_gloo_ranks_under_fsdp2():
    compare(partial(trained, wrap=fsdp2, seed=dist.get_rank()))


@on(2)
def test_two_gloo_ranks_with_replicas():
    compare(partial(trained, replicas=dist.group.WORLD, seed=dist.get_rank()))


@on(2)
def test_two_gloo_ranks_under_replicate():
    from torch.distributed._composable.replicate import replicate

    compare(partial(trained, wrap=replicate, seed=dist.get_rank()))


@on(2)
def test_two_gloo_ranks_in_tensor_parallel():
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    def wrap(model):
        plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
        return parallelize_module(model, mesh_of(model), plan, src_data_rank=None)

    compare(partial(trained, wrap=wrap, ema=0.5))
