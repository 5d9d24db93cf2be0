"""A small transformer that predicts the next byte of a line. It is plain PyTorch."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from surestep.cli.demo.data import CONTEXT, NEWLINE, PADDING, Batch

BYTES = 256


def loss_of(model: nn.Module, batch: Batch) -> Tensor:
    """The mean cross entropy over the batch's tokens. Under DDP, pass the wrapper."""
    logits = model(batch.inputs)
    return F.cross_entropy(logits.flatten(0, 1), batch.targets.flatten(), ignore_index=PADDING)


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.GELU(), nn.Linear(3 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        # Written out, because on a CPU torch's fused attention has a slow bf16 backward for short lines.
        future = q.new_full((x.shape[1], x.shape[1]), -torch.inf).triu(1)
        attention = (q * q.shape[-1] ** -0.5 @ k.mT + future).softmax(-1)
        x = x + self.out((attention @ v).transpose(1, 2).flatten(2))
        return torch.add(x, self.mlp(x))


class ByteTransformer(nn.Module):
    """Each position embeds the last `recent` bytes, so that spelling is learned in seconds, not minutes."""

    def __init__(self, width: int = 96, depth: int = 2, heads: int = 2, recent: int = 8) -> None:
        super().__init__()
        self.recent = recent
        self.bytes = nn.Embedding(BYTES, 32)
        self.merge = nn.Linear(32 * recent, width)
        self.positions = nn.Parameter(0.02 * torch.randn(CONTEXT, width))
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(depth)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, BYTES))

    def forward(self, inputs: Tensor) -> Tensor:
        recent = F.pad(inputs, (self.recent - 1, 0), value=NEWLINE).unfold(1, self.recent, 1)
        x = self.merge(self.bytes(recent).flatten(2)) + self.positions[: inputs.shape[1]]
        logits: Tensor = self.head(self.blocks(x))
        return logits.float()

    def loss(self, batch: Batch) -> Tensor:
        return loss_of(self, batch)

    @torch.no_grad()
    def sample(self, lines: int, *, temperature: float = 0.5, seed: int = 0) -> list[str]:
        """Generate lines with no prompt, without using torch's global random generator."""
        generator = torch.Generator().manual_seed(seed)
        rows = torch.full((lines, 1), NEWLINE)
        for _ in range(CONTEXT - 1):
            logits = self(rows.to(self.positions.device))[:, -1].cpu()
            chosen = torch.multinomial((logits / temperature).softmax(-1), 1, generator=generator)
            rows = torch.cat([rows, chosen], dim=1)
        return [bytes(row[1:]).partition(b"\n")[0].decode(errors="replace") for row in rows.tolist()]
