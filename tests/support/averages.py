"""What the tests of the weight average share."""

import torch
from torch import nn

from tests.support.ranks import whole
from tests.support.steppers import mse


def normed():
    return nn.Sequential(nn.Linear(4, 6, bias=False), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 2))


def gathered(stepper, **options):
    return {name: whole(value) for name, value in stepper.fp32_weights(**options).items()}


class ByHand:
    """The average in float64, with a decay of 0.75."""

    def __init__(self, stepper):
        self.stepper = stepper
        self.restart()

    def restart(self):
        self.values = gathered(self.stepper)

    def update(self):
        for name, value in gathered(self.stepper).items():
            averaged = value.is_floating_point()
            self.values[name] = (
                0.75 * self.values[name].double() + 0.25 * value.double() if averaged else value
            )

    def check(self):
        found = gathered(self.stepper, ema=True)
        torch.testing.assert_close(found, self.values, rtol=1e-6, atol=1e-7, check_dtype=False)


def train(stepper, model, data, precision=None, expected=None):
    for batch in data:
        with stepper.forward():
            loss = mse(model, batch, precision)
        report = stepper.step(loss)
        if expected and report and report.applied:
            expected.update()
