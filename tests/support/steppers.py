"""Small models and shortcuts that the stepper's tests share. Tensors are made on the default device."""

import copy
import math

import torch
from torch import nn

import surestep
from tests.support import stand_in

INF, NAN = math.inf, math.nan

HALF_STORED = ["bf16-weights", "fp16-weights", "bf16-true", "fp16-true"]
PRECISIONS = [None, "fp32", "bf16-mixed", "fp16-mixed", *HALF_STORED]
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def dtype_of(precision):
    """The dtype that a precision computes in."""
    return DTYPES[(precision or "fp32")[:4]]


def as_input(tensor, precision):
    return tensor.to(dtype_of(precision)) if precision and precision.endswith("true") else tensor


class Point(nn.Module):
    """Named vectors, with a loss whose gradient the test dictates. There is one, `w` = 0, by default."""

    def __init__(self, **values):
        super().__init__()
        for name, value in (values or {"w": 0}).items():
            self.register_parameter(name, nn.Parameter(torch.tensor(value, dtype=torch.float32).reshape(-1)))

    def forward(self, w=None, loss=1.0, **gradients):
        """A loss of that value with these gradients. Either may be infinite without the other."""
        total = torch.tensor(loss, dtype=torch.float32)
        for name, gradient in (gradients | ({} if w is None else {"w": w})).items():
            param = getattr(self, name)
            total = total + _Slope.apply(param, torch.tensor(gradient, dtype=torch.float32).expand_as(param))
        return total


class _Slope(torch.autograd.Function):
    @staticmethod
    def forward(ctx, param, slope):
        ctx.slope = slope
        return slope.new_zeros(())

    @staticmethod
    def backward(ctx, seed):
        return seed * ctx.slope, None


def descend(model, kind=surestep.SGD, **options):
    """A stepper over plain SGD at rate 1, so that an update subtracts the gradient."""
    return surestep.Stepper(model, kind(model.parameters(), lr=1.0), **options)


def point(kind=surestep.SGD, start=0, **options):
    model = Point(w=start)
    return model, descend(model, kind, **options)


def value(stepper, name="w"):
    """A parameter at full precision: a number, or a list of several."""
    return stepper.fp32_weights()[name].squeeze().tolist()


def mlp():
    return nn.Sequential(nn.Linear(4, 6), nn.LayerNorm(6), nn.Tanh(), nn.Linear(6, 2))


def batches(count, size=4):
    return [(torch.randn(size, 4), torch.randn(size, 2)) for _ in range(count)]


def mse(model, batch, precision=None):
    inputs, targets = batch
    return nn.functional.mse_loss(model(as_input(inputs, precision)).to(targets.dtype), targets)


def flat(tensors):
    return torch.cat([tensor.detach().double().flatten() for tensor in tensors])


def snapshot(stepper):
    """All that a skip must leave alone."""
    updates = stepper.updates
    return copy.deepcopy(
        {
            "updates": updates,
            "weights": stepper.fp32_weights(),
            "state": [optimizer.state_dict()["state"] for optimizer in stepper.optimizers],
            "rates": [group["lr"] for optimizer in stepper.optimizers for group in optimizer.param_groups],
            "schedule": [scheduler.last_epoch for scheduler in stepper.schedulers],
        }
    )


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def defers(backend):
    """Whether decisions stay on the device, where the host learns of them one update late."""
    return backend == "gpu" or stand_in.active()
