"""Muon as its paper states it, in float64, one matrix at a time."""

import math

import torch

DEFAULT = [(3.4445, -4.7750, 2.0315)] * 5


def orthogonalized(matrix, steps=DEFAULT):
    """From the singular values, so that it shares no product with the code under test."""
    u, s, vh = torch.linalg.svd(matrix.double(), full_matrices=False)
    s = s / s.norm().clamp(min=1e-7)
    for a, b, c in steps:
        s = a * s + b * s**3 + c * s**5
    return u * s @ vh


def factor(rows, columns, adjust_lr_fn=None):
    if adjust_lr_fn == "match_rms_adamw":
        return 0.2 * math.sqrt(max(rows, columns))
    return math.sqrt(rows / columns if adjust_lr_fn == "spectral_unclamped" else max(1, rows / columns))


def direction(tensor, split=None, stacked=False, adjust_lr_fn=None):
    if stacked and tensor.ndim > 2:
        return torch.stack([direction(each, split, True, adjust_lr_fn) for each in tensor])
    matrix = tensor.flatten(1)
    blocks = matrix.split(split) if isinstance(split, list) else matrix.chunk(split or 1)
    return torch.cat([orthogonalized(x) * factor(*x.shape, adjust_lr_fn) for x in blocks]).view(tensor.shape)


def trained(weight, gradients, lr=0.1, weight_decay=0.1, momentum=0.95, nesterov=True, **options):
    weight, mean = weight.detach().double(), 0
    for gradient in map(torch.Tensor.double, gradients):
        mean = momentum * mean + (1 - momentum) * gradient
        ahead = momentum * mean + (1 - momentum) * gradient if nesterov else mean
        weight = weight * (1 - lr * weight_decay) - lr * direction(ahead, **options)
    return weight


def error(found, wanted, start=0):
    """Relative to how far the weights have moved."""
    return ((found.double() - wanted).norm() / (wanted - start).norm()).item()
