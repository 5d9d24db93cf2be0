"""Runs a test on every rank of a group of processes. A group lives until a test fails or the run ends."""

import atexit
import copy
import functools
import gc
import importlib
import logging
import multiprocessing
import os
import shutil
import sys
import tempfile
import traceback
import warnings
from contextlib import nullcontext
from datetime import timedelta
from multiprocessing.connection import wait

import pytest
import torch
import torch.distributed as dist
from torch import nn

import surestep
from tests.support import stand_in
from tests.support.steppers import flat, mlp, mse

TIMEOUT = timedelta(seconds=90)  # of each collective
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"

_groups = {}


def _serve(rank, size, folder, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
    torch.set_num_threads(1)
    importlib.import_module("tests.conftest")  # which readies Triton's interpreter, if that is asked for
    logging.getLogger("surestep").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", "a Stepper was dropped")
    store = dist.FileStore(os.path.join(folder, "store"), size)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=TIMEOUT)
    while True:
        module, name, arguments, accelerated = pipe.recv()
        try:
            torch.manual_seed(0)
            if module not in sys.modules:
                importlib.import_module(module)
                gc.freeze()  # as in conftest.py
            function = getattr(sys.modules[module], name)
            with stand_in.accelerator() if accelerated else nullcontext():
                result = getattr(function, "__wrapped__", function)(**arguments)
            pipe.send((None, result))
        except BaseException:
            pipe.send((f"on rank {rank}:\n{traceback.format_exc()}", None))


class Group:
    def __init__(self, size):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch._dynamo", "torch.distributed.fsdp", "surestep"])
        self.folder = tempfile.mkdtemp()
        self.pipes, ends = zip(*(context.Pipe() for _ in range(size)), strict=True)
        self.workers = [
            context.Process(target=_serve, args=(rank, size, self.folder, end), daemon=True)
            for rank, end in enumerate(ends)
        ]
        for worker, end in zip(self.workers, ends, strict=True):
            worker.start()
            end.close()
        atexit.register(self.close)

    def call(self, function, arguments):
        for pipe in self.pipes:
            pipe.send((function.__module__, function.__name__, arguments, stand_in.active()))
        results = {}
        while waiting := [pipe for pipe in self.pipes if pipe not in results]:
            ready = wait(waiting, 2 * TIMEOUT.seconds)
            assert ready, "the ranks hang"
            for pipe in ready:
                failure, results[pipe] = pipe.recv()
                if failure:
                    pytest.fail(failure, pytrace=False)
        return [results[pipe] for pipe in self.pipes]

    def close(self):
        for worker in self.workers:
            worker.kill()
            worker.join()
        shutil.rmtree(self.folder, ignore_errors=True)


def call(size, function, **arguments):
    """What a function of a module returns on each of `size` ranks."""
    if size not in _groups:
        _groups[size] = Group(size)
    try:
        return _groups[size].call(function, arguments)
    except BaseException:
        _groups.pop(size).close()
        raise


def on(size):
    """Marks a test that is run by each of `size` ranks. Its arguments have to pickle."""

    def decorate(function):
        @functools.wraps(function)
        def test(**arguments):
            call(size, function, **arguments)

        return pytest.mark.slow(test)

    return decorate


def mine(*values):
    """This rank's, of one value for each."""
    return values[dist.get_rank()]


def everyones(value):
    found = [None] * dist.get_world_size()
    dist.all_gather_object(found, value)
    return found


def assert_agreed(value):
    first, *others = everyones(value)
    for other in others:
        if isinstance(first, torch.Tensor):
            assert torch.equal(first, other)
        else:
            assert first == other


def collectives():
    """How many the default group has started so far."""
    return dist.group.WORLD._get_sequence_number_for_group()


@functools.cache
def mesh(*shape):
    from torch.distributed.device_mesh import init_device_mesh

    return init_device_mesh("cpu", shape, mesh_dim_names=("outer", "inner")[: len(shape)])


def wrap(model, engine="ddp", **options):
    if engine == "none":
        return model
    if engine == "ddp":
        return nn.parallel.DistributedDataParallel(model, **options)
    from torch.distributed.fsdp import fully_shard

    options["mesh"] = mesh(2, 2) if engine == "hsdp" else mesh(dist.get_world_size())
    if isinstance(model, nn.Sequential):
        fully_shard(model[0], **options)
    return fully_shard(model, **options)


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def weights(stepper):
    """Everything in the model, from the masters and the shards, as one vector."""
    return flat(map(whole, stepper.fp32_weights().values()))


def value(stepper, name="w"):
    return whole(stepper.fp32_weights()[name]).squeeze().tolist()


def uneven_batches(count):
    """`count` micro-batches for each rank, of unequal sizes. Every rank draws them all."""
    sizes = torch.randint(1, 9, (dist.get_world_size(), count)).tolist()
    return [[(torch.randn(size, 4), torch.randn(size, 2)) for size in own] for own in sizes]


def big_batch(model, shares, accumulate, clip_norm):
    """Stock torch in float64 on each window as one batch: the weights, and each loss and norm."""
    model, seen = copy.deepcopy(model).double(), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3, momentum=0.9, weight_decay=0.01)
    for start in range(0, max(map(len, shares)), accumulate):
        window = [batch for own in shares for batch in own[start : start + accumulate]]
        loss = mse(model, [torch.cat(parts).double() for parts in zip(*window, strict=True)])
        optimizer.zero_grad()
        loss.backward()
        seen.append((loss.item(), nn.utils.clip_grad_norm_(model.parameters(), clip_norm).item()))
        optimizer.step()
    return flat(model.state_dict().values()), seen


def momentum_sgd(params, kind=surestep.SGD):
    return kind(params, lr=0.3, momentum=0.9, weight_decay=0.01)


def assert_equals_big_batch(stepper, reports, expected, tolerance=1e-5):
    found, (wanted, seen) = weights(stepper), expected
    assert (found - wanted).norm() / wanted.norm() < tolerance
    for report, (loss, norm) in zip(reports, seen, strict=True):
        assert (report.loss, report.grad_norm) == pytest.approx((loss, norm), rel=tolerance)
    assert_agreed(found)
    assert_agreed([report.as_dict() for report in reports])


def train_and_compare(wrapper, ending="last", optimizer=momentum_sgd, **options):
    """Two full windows and a short one, against the big batch."""
    plain, shares = mlp(), uneven_batches(8)
    expected = big_batch(plain, shares, 3, clip_norm=0.5)
    model = wrapper(plain)
    stepper = surestep.Stepper(model, optimizer(model.parameters()), accumulate=3, clip_norm=0.5, **options)
    reports = []
    for at, batch in enumerate(mine(*shares)):
        if ending == "no context":
            loss = mse(model, batch)
        else:
            with stepper.forward(last=ending == "last" and at == 7):
                loss = mse(model, batch)
        reports.append(stepper.step(loss, len(batch[0])))
    assert_equals_big_batch(stepper, [*filter(None, reports), stepper.flush()], expected)
    return stepper


def step(stepper, model, weight=1.0, **gradients):
    """One micro-batch of a `Point`."""
    with stepper.forward():
        loss = model(**gradients)
    return stepper.step(loss, weight)
