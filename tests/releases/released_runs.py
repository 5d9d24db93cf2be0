"""Small runs that both a release and the tests make. They use public names only, and no random numbers."""

import hashlib
import math
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn

import surestep

DATA = Path(__file__).parent / "data"
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32

# Relative. A half weight may round the other way on another CPU, so its master is what counts.
_TOLERANCES = {"torch.bfloat16": 2**-7, "torch.float16": 2**-10}


def stored(pattern):
    """What each release wrote, as parameters of a test."""
    paths = sorted(DATA.glob(f"*/{pattern}"))
    assert paths, f"no release has {pattern}"
    return [pytest.param(path, id=f"{path.relative_to(DATA).parts[0]}-{path.stem}") for path in paths]


def numbers(shape, key):
    """Values between -1 and 1 that fp32 holds exactly."""
    index = torch.arange(math.prod(shape)) + 131 * key
    return ((index * index * 7919 + index * 104729) % 65521 - 32760).float().reshape(shape) / 2**15


def filled(model, key=0):
    with torch.no_grad():
        for at, param in enumerate(model.parameters()):
            param.copy_(numbers(param.shape, key + at))
    return model


def layer(dtype=FP32, key=0):
    """Its weight is more than one block of 8-bit moments."""
    return filled(nn.Linear(12, 3), key).to(dtype)


def network(key=0):
    return filled(nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)), key)


def loss(params, step):
    """Its gradients are the same on every CPU."""
    return sum((p.float() * numbers(p.shape, 10 * step + at)).sum() for at, p in enumerate(params))


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def train(optimizer, steps, step=lambda optimizer: optimizer.step()):
    for number in steps:
        optimizer.zero_grad()
        loss(params_of(optimizer), number).backward()
        step(optimizer)
    return optimizer


def plain(value):
    """`value` in Python's own types."""
    if isinstance(value, torch.Tensor):
        return {"dtype": str(value.dtype), "shape": list(value.shape), "values": value.flatten().tolist()}
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    return list(map(plain, value)) if isinstance(value, list | tuple) else value


def assert_kept(found, expected, where="", tolerance=1e-5):
    """Both are plain. A dict may have gained keys."""
    if isinstance(expected, dict):
        tolerance = _TOLERANCES.get(expected.get("dtype"), tolerance)
        for key, item in expected.items():
            assert key in found, f"{where}/{key} is gone"
            assert_kept(found[key], item, f"{where}/{key}", tolerance)
    elif isinstance(expected, list):
        assert len(found) == len(expected), where
        for at, pair in enumerate(zip(found, expected, strict=True)):
            assert_kept(*pair, f"{where}/{at}", tolerance)
    elif isinstance(expected, float):
        assert found == pytest.approx(expected, rel=tolerance, abs=1e-7, nan_ok=True), where
    else:
        assert found == expected, where


LAYOUTS = {
    "fp32": (FP32, "fp32", "fp32"),
    "fp32-int8": (FP32, "fp32", "int8"),
    "fp16": (FP16, "fp32", "fp32"),
    "fp16-none": (FP16, "none", "fp32"),
    "bf16": (BF16, "fp32", "fp32"),
    "bf16-split": (BF16, "split", "fp32"),
    "bf16-split-bf16": (BF16, "split", "bf16"),
    "bf16-split-int8": (BF16, "split", "int8"),
    "bf16-none-bf16": (BF16, "none", "bf16"),
    "bf16-none-int8": (BF16, "none", "int8"),
}

_BETAS = 13 / 16, 61 / 64  # their first powers are exact, so the platform's `pow` has no say
RULES = {
    "adamw": partial(surestep.AdamW, betas=_BETAS, weight_decay=0.1),
    "adam-l2": partial(surestep.Adam, betas=_BETAS, weight_decay=0.1),
    "adam-amsgrad": partial(surestep.Adam, betas=_BETAS, amsgrad=True),
    "adam-maximize": partial(surestep.Adam, betas=_BETAS, weight_decay=0.1, maximize=True),
    "sgd": surestep.SGD,
    "sgd-momentum": partial(surestep.SGD, momentum=0.9, weight_decay=0.1),
    "sgd-nesterov": partial(surestep.SGD, momentum=0.9, nesterov=True),
    "sgd-dampening": partial(surestep.SGD, momentum=0.9, dampening=0.3, maximize=True),
}


def bits(rule, layout):
    """Hashes of the weights and of each kind of state, after five updates."""
    dtype, master, moments = LAYOUTS[layout]
    params = [nn.Parameter(numbers(shape, 7).to(dtype)) for shape in [(1,), (32,), (37, 29)]]
    optimizer = train(RULES[rule](params, lr=0.03, master=master, moments=moments), range(5))
    columns = {"weight": params}
    for _, entry in sorted(optimizer.state_dict()["state"].items()):
        for key, value in entry.items():
            columns.setdefault(key, []).append(torch.as_tensor(value))
    return {key: _digest(tensors) for key, tensors in sorted(columns.items())}


def _digest(tensors):
    joined = torch.cat([tensor.detach().flatten() for tensor in tensors])
    assert joined.isfinite().all()
    return hashlib.sha256(joined.view(torch.uint8).numpy().tobytes()).hexdigest()[:12]
