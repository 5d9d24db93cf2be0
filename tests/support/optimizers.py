"""The optimizers that the contract tests run over. A new one is a line in `OPTIMIZERS`."""

import pytest
import torch

import surestep


class Kind:
    """An optimizer of ours, the stock one that it must agree with, and options for both."""

    def __init__(self, ours, stock, **options):
        self.ours, self.stock, self.options = ours, stock, options

    def __repr__(self):
        return "-".join([self.ours.__name__, *self.options])

    def make(self, params, **options):
        return self.ours(params, **self.options | options)

    def make_stock(self, params, **options):
        return self.stock(params, **self.options | options)

    def variant(self, **options):
        """The same optimizer with these options in place of its own."""
        return Kind(self.ours, self.stock, **options)


# Each has options under which it keeps moments. Adam's decay is a power of two: where it cancels the
# gradient, a rounding would set the sign of the step.
OPTIMIZERS = [
    ADAMW := Kind(surestep.AdamW, torch.optim.AdamW),
    ADAM := Kind(surestep.Adam, torch.optim.Adam, weight_decay=0.125, amsgrad=True),
    SGD := Kind(surestep.SGD, torch.optim.SGD, momentum=0.9, dampening=0.3),
    RMSPROP := Kind(surestep.RMSprop, torch.optim.RMSprop, momentum=0.9, eps=1e-3),
]

# The shared tests do not fit these, so each has tests of its own.
UNLISTED = {surestep.MasterWeights, surestep.CustomOptimizer, surestep.Lion, surestep.LAMB, surestep.Muon}


def every_optimizer_and(*variants):
    """Runs a test with each of `OPTIMIZERS`, and each of `variants`, as its `kind`."""
    return pytest.mark.parametrize("kind", [*OPTIMIZERS, *variants], ids=repr)


every_optimizer = every_optimizer_and()
