"""Breaks a small transformer in three ways, and lets `surestep.diagnose` find each fault.

Run it with `python examples/find_the_layer.py`.
"""

import torch
from torch import nn

import surestep


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.qkv = nn.Linear(width, 3 * width)
        self.up, self.down = nn.Linear(width, width), nn.Linear(width, width)

    def forward(self, x, padding):
        q, k, v = self.qkv(x).chunk(3, -1)
        scores = (q @ k.mT / q.shape[-1] ** 0.5).masked_fill(padding[:, None], -torch.inf)
        x = x + scores.softmax(-1) @ v
        return x + self.down(self.up(x).relu().square())


class Model(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.embed, self.head = nn.Embedding(100, width, padding_idx=0), nn.Linear(width, 1)
        self.blocks = nn.ModuleList(Block(width) for _ in range(3))

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x, padding=tokens == 0)
        return self.head(x[:, 0]).float()


def main():
    torch.manual_seed(0)
    model = Model()
    stepper = surestep.Stepper(model, surestep.AdamW(model.parameters()), precision="fp16-true")
    tokens, targets = torch.tensor([[5, 8, 2, 0], [7, 1, 0, 0]]), torch.tensor([[1.0], [0.0]])

    def loss_fn(batch):
        tokens, targets = batch
        return (model(tokens) - targets).square().mean()

    def with_penalty(batch):
        lengths = model.embed.weight.float().square().sum(-1).sqrt()
        return loss_fn(batch) + 0.01 * lengths.mean()

    print("A sample that is all padding:")
    print(surestep.diagnose(stepper, loss_fn, (tokens * torch.tensor([[1], [0]]), targets)))

    print("\nA penalty on the length of each embedding, though that of the padding is 0:")
    print(surestep.diagnose(stepper, with_penalty, (tokens, targets)))

    print("\nA weight that has grown:")
    with torch.no_grad():
        model.blocks[2].up.weight *= 300
    print(surestep.diagnose(stepper, loss_fn, (tokens, targets)))


if __name__ == "__main__":
    main()
