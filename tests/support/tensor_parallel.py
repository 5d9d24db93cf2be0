"""A small language model, the ways to split it over ranks, and what one process makes of its batches."""

import contextlib
import copy

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    loss_parallel,
    parallelize_module,
)

import surestep
from tests.support.ranks import mesh, momentum_sgd
from tests.support.steppers import flat

WORDS, WIDTH, LENGTH = 11, 8, 4  # 11 leaves the shards uneven


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 16), nn.Linear(16, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Language(nn.Module):
    def __init__(self, depth=1):
        super().__init__()
        self.embed, self.blocks = nn.Embedding(WORDS, WIDTH), nn.Sequential(*(Block() for _ in range(depth)))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WORDS)

    def forward(self, tokens):
        return self.head(self.norm(self.blocks(self.embed(tokens))))


def plan(style):
    """The style "layers" splits two layers of each block, and "sequence" all, with sequence parallelism."""
    if style == "layers":
        return {"blocks.*.up": ColwiseParallel(), "blocks.*.down": RowwiseParallel()}
    return {
        "embed": RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
        "blocks.*.norm": SequenceParallel(),
        "blocks.*.up": ColwiseParallel(input_layouts=Shard(1)),
        "blocks.*.down": RowwiseParallel(output_layouts=Shard(1)),
        "norm": SequenceParallel(),
        "head": ColwiseParallel(input_layouts=Shard(1), use_local_output=False),
    }


class Run:
    """A model on all ranks. `layout` is "tensor", "fsdp2", "fsdp2+tensor" or "replicas+tensor"."""

    def __init__(self, plain, layout, style="sequence", optimizer=momentum_sgd, sharding=None, **options):
        self.model, size = copy.deepcopy(plain), dist.get_world_size()
        data, tensor = {"tensor": (None, mesh(size)), "fsdp2": (mesh(size), None)}.get(layout, (None, None))
        if "+" in layout:
            data, tensor = mesh(2, 2)["outer"], mesh(2, 2)["inner"]
        if tensor is not None:
            parallelize_module(self.model, tensor, plan(style))
        if layout.startswith("fsdp2"):
            for module in *self.model.blocks, self.model:
                fully_shard(module, mesh=data, **sharding or {})
        elif data is not None:
            options["replicas"] = data.get_group()
        self.replica, self.replicas = (0, 1) if data is None else (data.get_local_rank(), data.size())
        self.context = loss_parallel if tensor is not None and style == "sequence" else contextlib.nullcontext
        self.stepper = surestep.Stepper(self.model, optimizer(self.model.parameters()), **options)

    def loss(self, batch):
        return loss_of(self.model, batch)

    def run(self, batches, loss_fn=None, **options):
        with self.context():
            return list(self.stepper.run(batches, loss_fn or self.loss, **options))

    def step(self, batch, weight=None, factor=1.0):
        with self.context():
            with self.stepper.forward():
                loss, tokens = self.loss(batch)
            return self.stepper.step(loss * factor, tokens if weight is None else weight)


def loss_of(model, batch):
    inputs, targets = batch
    logits = model(inputs).flatten(0, 1)
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return nn.functional.cross_entropy(wide, targets.flatten()), targets.numel()


def shares(replicas, count):
    """`count` micro-batches for each replica, of unequal sizes. Every rank draws them all."""
    # Only two sizes: DTensor takes long over each new shape.
    sizes = [[2 + 3 * ((replica + at // 2 + at) % 2) for at in range(count)] for replica in range(replicas)]
    return [[tuple(torch.randint(WORDS, (2, size, LENGTH))) for size in own] for own in sizes]


def windows(shares, accumulate):
    """Each window of all the replicas, as one batch."""
    for start in range(0, max(map(len, shares)), accumulate):
        window = [batch for own in shares for batch in own[start : start + accumulate]]
        yield [torch.cat(parts) for parts in zip(*window, strict=True)]


def big_batch(model, shares, accumulate, clip_norm):
    """Stock torch in float64: the weights, and each loss and norm."""
    model, seen = copy.deepcopy(model).double(), []
    optimizer = momentum_sgd(model.parameters(), torch.optim.SGD)
    for batch in windows(shares, accumulate):
        loss, _ = loss_of(model, batch)
        optimizer.zero_grad()
        loss.backward()
        seen.append((loss.item(), nn.utils.clip_grad_norm_(model.parameters(), clip_norm).item()))
        optimizer.step()
    return flat(model.state_dict().values()), seen
