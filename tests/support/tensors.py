"""Helpers that several test files share. Tensors are made on the default device."""

import copy

import pytest
import torch
from torch import nn

HALF = [torch.float16, torch.bfloat16]
DTYPES = [torch.float32, *HALF]

# A matrix, less than a vector register, a scalar, and nothing at all.
SHAPES = [(5, 7), (3,), (), (0, 2)]


def short(value):
    """A test's id for a dtype."""
    return str(value).removeprefix("torch.") if isinstance(value, torch.dtype) else None


def parameter(value=0.0, dtype=torch.float32, grad=None):
    param = nn.Parameter(torch.tensor(value, dtype=dtype))
    if grad is not None:
        param.grad = torch.tensor(grad, dtype=dtype)
    return param


def wide(tensor):
    """A copy in at least fp32."""
    return tensor.detach().to(torch.float32 if tensor.dtype in HALF else tensor.dtype, copy=True)


def twins_of(params):
    """Parameters of equal value for stock torch to train, in fp32 where ours are half."""
    return [nn.Parameter(wide(param)) for param in params]


def twins(dtype=torch.float32, shapes=SHAPES):
    params = [nn.Parameter(torch.randn(shape, dtype=dtype)) for shape in shapes]
    return params, twins_of(params)


def give_gradients(params, others, scale=1.0):
    """The same random gradients for both lists, times `scale` (a power of two) for the first."""
    for param, other in zip(params, others, strict=True):
        gradient = torch.randn_like(param)
        param.grad, other.grad = gradient * scale, wide(gradient).to(other.dtype)


def listed(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def train(ours, theirs, steps=3):
    """Step two optimizers on the same gradients."""
    for _ in range(steps):
        give_gradients(listed(ours), listed(theirs))
        ours.step()
        theirs.step()


def full_values(optimizer):
    """Each parameter's master, which must round to it, or else the parameter itself."""
    state = optimizer.state_dict()["state"]
    values = [state.get(at, {}).get("master", param.detach()) for at, param in enumerate(listed(optimizer))]
    for value, param in zip(values, listed(optimizer), strict=True):
        assert_same(value.to(param.dtype), param.detach())
    return list(map(wide, values))


def assert_trained_alike(ours, theirs):
    torch.testing.assert_close(full_values(ours), full_values(theirs))


def assert_same(actual, expected):
    """Exact equality of nested containers of tensors and plain values. A NaN equals a NaN."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key in expected:
            assert_same(actual[key], expected[key])
    elif isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, torch.Tensor):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    else:
        assert actual == expected


def snapshot(*optimizers):
    """A copy of all that an update may move."""
    return copy.deepcopy([([p.detach() for p in listed(each)], each.state_dict()) for each in optimizers])


moves_storage = pytest.mark.skipif(
    not hasattr(torch.UntypedStorage, "_swap_data_ptr_"),
    reason="this torch cannot move a tensor with its aliases",
)
