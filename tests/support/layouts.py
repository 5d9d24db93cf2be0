"""What the tests of layouts share."""

import pytest
import torch
from torch import nn

import surestep

BF16 = torch.bfloat16
LEAN = [("split", "fp32"), ("split", "int8"), ("none", "bf16"), ("none", "int8")]
LAYOUTS = [("fp32", "fp32"), *LEAN]


def every(layouts, name="layout"):
    return pytest.mark.parametrize(name, layouts, ids="-".join)


def options(layout):
    return dict(zip(("master", "moments"), layout, strict=True))


def from_bits(bits):
    return torch.as_tensor(bits, dtype=torch.int64).to(torch.int32).view(torch.float32)


def bits_of(tensor):
    return tensor.detach().float().view(torch.int32)


def stepped(optimizer, *gradients):
    """The decoded state of an optimizer's only parameter, after an update with each gradient."""
    (param,) = optimizer.param_groups[0]["params"]
    for gradient in gradients:
        param.grad = torch.empty_like(param).copy_(torch.as_tensor(gradient))
        optimizer.step()
    return optimizer.state_dict()["state"][0]


def with_masters(values, master, **arguments):
    """SGD at rate 1 over one bf16 parameter, cast from `values`."""
    model = nn.ParameterList([values.clone()])
    optimizer = surestep.SGD(model.parameters(), **{"lr": 1.0, **arguments}, master=master)
    return model[0], surestep.cast(model, optimizer, "bf16-true")
