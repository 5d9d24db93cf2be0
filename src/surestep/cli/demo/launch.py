"""The demo under `torchrun`: the process group, and the model on one of torch's engines."""

from __future__ import annotations

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

import surestep
from surestep.cli.demo.model import ByteTransformer
from surestep.cli.demo.training import make_optimizer
from surestep.optim.precision import PRECISIONS
from surestep.parallel.ranks import Ranks

ENGINES = "ddp", "fsdp2"


def _launched() -> bool:
    return {"RANK", "LOCAL_RANK", "WORLD_SIZE"} <= os.environ.keys()


@contextmanager
def first_rank_printing() -> Iterator[None]:
    """Silence every rank but the first. A traceback still shows, since it is printed afterwards."""
    if not _launched() or os.environ["RANK"] == "0":
        yield
        return
    with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere), redirect_stderr(nowhere):
        yield


def find_engine(name: str | None) -> str | None:
    if name not in (None, *ENGINES):
        raise ValueError(f"--engine {name}: unknown; use {' or '.join(ENGINES)}")
    if name and not _launched():
        raise ValueError(
            f"--engine {name}: start the ranks with torchrun --nproc-per-node 2 -m surestep demo"
        )
    return name or ("ddp" if _launched() else None)


def own_device(name: str) -> str:
    return f"cuda:{os.environ['LOCAL_RANK']}" if name == "cuda" and _launched() else name


@contextmanager
def joined(device: torch.device) -> Iterator[Ranks]:
    if not _launched():
        yield Ranks()
        return
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group(dist.get_default_backend_for_device(device))
    try:
        yield Ranks(dist.group.WORLD, device)
    finally:
        gc.collect()  # leftover references to the process group would keep its threads alive at exit
        dist.destroy_process_group()


def prepare(
    model: ByteTransformer, engine: str | None, precision: str, optimizer_name: str
) -> tuple[nn.Module, Optimizer, str | None]:
    """The model to call, its optimizer, and the precision for its stepper."""
    if engine != "fsdp2":  # cast first, since DDP fixes the dtypes
        optimizer = surestep.cast(model, make_optimizer(model, optimizer_name), precision)
        return nn.parallel.DistributedDataParallel(model) if engine else model, optimizer, precision

    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    # The shards stay fp32, so they are the masters. FSDP2 casts the weights as it gathers them.
    policy = MixedPrecisionPolicy(PRECISIONS[precision].trainable, reduce_dtype=torch.float32)
    mesh = init_device_mesh(model.positions.device.type, (dist.get_world_size(),))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    return (
        model,
        make_optimizer(model, optimizer_name),
        f"{precision[:4]}-mixed" if PRECISIONS[precision].autocast else None,
    )
