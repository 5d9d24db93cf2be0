"""A model that injects a gradient in its backward pass, and knows nothing of surestep."""

import torch
from torch import nn


class Inject(torch.autograd.Function):
    @staticmethod
    def forward(ctx, loss, balance, share):
        ctx.share = share
        return loss.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient, torch.tensor(ctx.share), None


class Routed(nn.Module):
    """The gradient of `expert` is the input. `router` gets `share` from each backward pass."""

    def __init__(self, share, dtype=torch.float32):
        super().__init__()
        self.expert, self.router = (nn.Parameter(torch.zeros(1, dtype=dtype)) for _ in range(2))
        self.share = share

    def forward(self, x):
        return {"loss": Inject.apply((self.expert.float() * x).mean(), self.router.float().sum(), self.share)}

    def values(self):
        return [self.expert.item(), self.router.item()]
