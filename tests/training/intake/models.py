"""A small model with all that makes taking gradients early hard, and runs of it to compare."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import surestep
from tests.support.steppers import flat

STYLES = ["plain", "reentrant", "not reentrant", "compiled", "penalty"]


class Net(nn.Module):
    """Its head is tied to its embedding, and one layer is never used."""

    def __init__(self, style="plain"):
        super().__init__()
        self.embed, self.unused, self.head = nn.Embedding(11, 8), nn.Linear(2, 2), nn.Linear(8, 11)
        self.head.weight = self.embed.weight
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(0.1)) for _ in range(2)
        )
        self.style = style
        for block in self.blocks if style == "compiled" else ():
            block.compile(backend="aot_eager")

    def forward(self, tokens):
        x = self.embedded = self.embed(tokens)
        for block in self.blocks:
            recomputed = self.style.endswith("reentrant")
            x = x + (
                checkpoint(block, x, use_reentrant=self.style == "reentrant") if recomputed else block(x)
            )
        return nn.functional.cross_entropy(self.head(x).float(), tokens.roll(1))


def sgd(model):
    return surestep.SGD(model.named_parameters(), lr=0.1, momentum=0.9, weight_decay=0.01)


def build(style="plain", optimizer=sgd, **options):
    torch.manual_seed(0)
    model = Net(style)
    return model, surestep.Stepper(model, optimizer(model), **options)


def data(count):
    generator = torch.Generator().manual_seed(1)
    return [torch.randint(11, (4 + at % 3 * 5,), generator=generator) for at in range(count)]


def loss_of(model, stepper, tokens):
    loss = model(tokens)
    if model.style == "penalty":
        (slope,) = stepper.grad(loss, model.embedded, create_graph=True)
        loss = loss + slope.float().square().sum()
    del model.embedded
    return loss


def train(model, stepper, batches, weight=len):
    reports = []
    for tokens in batches:
        with stepper.forward():
            loss = loss_of(model, stepper, tokens)
        reports.append(stepper.step(loss, weight(tokens)))
    return list(filter(None, reports))


def outcome(model, stepper, batches, **options):
    """The weights, buffers and any average, and each report's numbers."""
    reports = train(model, stepper, batches, **options)
    weights = flat(stepper.fp32_weights().values())
    numbers = [(each.applied, each.loss, each.grad_norm, each.loss_scale) for each in reports]
    return weights, torch.tensor(numbers, dtype=torch.float64)


def watch_gradients(model):
    """Returns a list that gets the number of gradients in `.grad` whenever the first layer's is made."""
    counts = []
    model.embed.weight.register_hook(
        lambda _: counts.append(sum(p.grad is not None for p in model.parameters()))
    )
    return counts
