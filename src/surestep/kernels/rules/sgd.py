"""Stochastic gradient descent."""

from __future__ import annotations

from torch import Tensor

from surestep.kernels.records import Moments, Options
from surestep.kernels.rules.decay import with_l2

MOMENT_KINDS = {"momentum_buffer": "signed"}


def sgd(weight: Tensor, gradient: Tensor, state: Moments, group: Options, step: float) -> Tensor:
    """torch's SGD, with one more option: `decay_after_momentum` keeps weight decay out of the momentum."""
    lr: float = group["lr"]
    momentum: float = group["momentum"]
    if group["maximize"]:
        gradient = -gradient
    if group.get("decay_after_momentum"):
        weight = weight * (1 - lr * group["weight_decay"])
    else:
        gradient = with_l2(gradient, weight, group["weight_decay"])

    if momentum:
        share = 1 - group["dampening"] * (step > 1)  # the first gradient is not dampened
        velocity = state["momentum_buffer"] = state["momentum_buffer"] * momentum + gradient * share
        gradient = gradient + velocity * momentum if group["nesterov"] else velocity
    return weight - gradient * lr
