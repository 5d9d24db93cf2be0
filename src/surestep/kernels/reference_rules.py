"""How the reference back end runs a rule on a batch of tensors, in place.

Any rule runs as it is written, one tensor at a time. Adam and SGD also have a version in foreach operations,
which takes far fewer launches, and is an independent check of the traced kernels.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from surestep.kernels.batched import Tensors, constant
from surestep.kernels.records import Options, Update
from surestep.kernels.rules.adam import adam, corrected
from surestep.kernels.rules.sgd import sgd

State = dict[str, Tensors]


def run_rule(
    update: Update, weights: Tensors, gradients: Tensors, state: State, group: Options, step: float
) -> None:
    """The gradients are copies, which this may overwrite and free."""
    if update in BATCHED:
        BATCHED[update](weights, gradients, state, group, step)
        return
    for at, (weight, gradient) in enumerate(zip(weights, _dense(gradients), strict=True)):
        moments = {key: tensors[at] for key, tensors in state.items()}
        stored = [weight, *moments.values()]
        results = [update(weight, gradient, moments, group, step), *moments.values()]
        # A result may be another operand as it was, which is about to be overwritten.
        results = [new.clone() if any(new is old for old in stored) else new for new in results]
        for old, new in zip(stored, results, strict=True):
            old.copy_(new)


def _dense(gradients: Tensors) -> list[Tensor]:
    return [each if each.layout == torch.strided else each.to_dense() for each in gradients]


def _sign_and_decay(weights: Tensors, gradients: Tensors, group: Options, decoupled: bool) -> None:
    if group["maximize"]:
        torch._foreach_neg_(gradients)
    if group["weight_decay"] and decoupled:
        torch._foreach_mul_(weights, constant(1 - group["lr"] * group["weight_decay"], weights))
    elif group["weight_decay"]:
        gradients[:] = _dense(gradients)
        torch._foreach_add_(gradients, weights, alpha=group["weight_decay"])


def _adam(weights: Tensors, gradients: Tensors, state: State, group: Options, step: float) -> None:
    _sign_and_decay(weights, gradients, group, group["decoupled_weight_decay"])
    (beta1, beta2), means, squares = group["betas"], state["exp_avg"], state["exp_avg_sq"]
    torch._foreach_lerp_(means, gradients, 1 - beta1)
    torch._foreach_mul_(squares, constant(beta2, squares))
    torch._foreach_addcmul_(squares, gradients, gradients, 1 - beta2)
    gradients.clear()  # the roots can reuse their memory
    if group["amsgrad"]:
        torch._foreach_maximum_(state["max_exp_avg_sq"], squares)
        squares = state["max_exp_avg_sq"]
    step_size, eps = corrected(group, step)
    roots = torch._foreach_sqrt(squares)
    torch._foreach_add_(
        roots, constant(eps, roots), alpha=1
    )  # without `alpha`, torch reads the constant back
    torch._foreach_addcdiv_(weights, means, roots, -step_size)


def _sgd(weights: Tensors, gradients: Tensors, state: State, group: Options, step: float) -> None:
    _sign_and_decay(weights, gradients, group, group.get("decay_after_momentum", False))
    if state:
        velocities, gradients = state["momentum_buffer"], _dense(gradients)
        torch._foreach_mul_(velocities, constant(group["momentum"], velocities))
        torch._foreach_add_(velocities, gradients, alpha=1 if step == 1 else 1 - group["dampening"])
        if group["nesterov"]:
            torch._foreach_add_(gradients, velocities, alpha=group["momentum"])
        else:
            gradients = velocities
    torch._foreach_add_(weights, gradients, alpha=-group["lr"])


BATCHED: dict[Update, Callable[[Tensors, Tensors, State, Options, float], None]] = {adam: _adam, sgd: _sgd}
