"""Tensors that look like the last update's, and are not: kernels must never walk the wrong memory."""

import pytest
import torch
from torch import nn

import surestep
from tests.support.tensors import parameter

KINDS = pytest.mark.parametrize("kind", [surestep.SGD, torch.optim.SGD], ids=["ours", "foreign"])


def negative_view(values):
    """A dense tensor of these values, whose memory holds their negatives."""
    return torch._neg_view(-values)


def test_a_gradient_that_turns_into_a_negative_view_keeps_its_sign(backend):
    def train(library):
        phase = parameter(1.0)
        optimizer = library.SGD([phase], lr=0.1)
        for loss in phase.square, lambda: (torch.complex(torch.tensor(1.0), phase).conj() * (2 + 3j)).real:
            optimizer.zero_grad()
            loss().backward()
            optimizer.step()
        return phase.item()

    assert train(surestep) == pytest.approx(train(torch.optim))


def test_a_weight_that_turns_into_a_negative_view_of_itself_is_refused(backend):
    weight = parameter([3.0], grad=[1.0])
    optimizer = surestep.SGD([weight], lr=1)
    optimizer.step()
    weight.data = torch._neg_view(weight.data)
    with pytest.raises(RuntimeError, match="parameter 0 is a negative view"):
        optimizer.step()


@KINDS
def test_a_negative_view_is_summed_with_its_sign(backend, kind):
    layer = nn.ParameterList([parameter([0.0, 0.0], torch.bfloat16)])
    stepper = surestep.Stepper(layer, kind(layer.parameters(), lr=1), accumulate=3, reduction="sum")
    for view in torch.clone, negative_view, torch.clone:
        handle = layer[0].register_hook(view)
        stepper.step(layer[0].float().sum())
        handle.remove()
    assert layer[0].tolist() == [-3, -3]


@KINDS
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("accumulate", [1, 2])
def test_the_bare_zero_gradient_of_sgn_is_zero(backend, kind, dtype, accumulate):
    layer = nn.ParameterList([parameter([4.0], dtype)])
    optimizer = kind(layer.parameters(), lr=1, momentum=0.5)
    stepper = surestep.Stepper(layer, optimizer, accumulate=accumulate, clip_norm=9, loss_scale=2)
    for function in torch.clone, torch.sgn:
        for _ in range(accumulate):
            report = stepper.step(function(layer[0]).sum())
    assert (report.grad_norm, layer[0].item()) == (0, 2.5)


@KINDS
def test_a_bare_zero_in_a_guarded_step(backend, kind):
    weight = parameter([4.0])
    optimizer = kind([weight], lr=1, momentum=0.5)
    for function in torch.clone, torch.sgn, torch.clone:
        optimizer.zero_grad()
        function(weight).sum().backward()
        surestep.guarded_step(optimizer, loss_scale=2)
    assert weight.item() == 4 - 0.5 - 0.25 - 0.625


@pytest.mark.parametrize(
    ("which", "left", "warm"),
    [
        (which, left, warm)
        for which in ("weight", "gradient", "moment")
        for left in (0, 64)
        for warm in (False, True)
        if (which, left, warm) != ("gradient", 64, True)  # that one would cost a look at each update
    ],
)
def test_a_view_into_freed_or_shrunk_storage_is_refused(which, left, warm, monkeypatch):
    monkeypatch.setenv("SURESTEP_BACKEND", "cpu")
    views = {name: torch.ones(64)[32:] for name in ("weight", "gradient", "moment")}
    weight = nn.Parameter(views["weight"])
    optimizer, weight.grad = surestep.SGD([weight], momentum=0.5), views["gradient"]
    optimizer.state[weight]["momentum_buffer"] = views["moment"]
    if warm:
        optimizer.step()
    views[which].untyped_storage().resize_(left)
    with pytest.raises(RuntimeError, match="freed or shrunk"):
        optimizer.step()


@pytest.mark.parametrize(
    "view", [torch.t, torch._neg_view, lambda m: m[:1].expand(2, 2)], ids=["t", "neg", "row"]
)
def test_a_moment_that_is_replaced_by_a_view_of_itself_is_read_as_that(backend, view):
    weight = parameter([[0.0, 0.0], [0.0, 0.0]], grad=[[1.0, 2.0], [3.0, 4.0]])
    optimizer = surestep.SGD([weight], lr=1, momentum=0.5)
    optimizer.step()
    moment = optimizer.state[weight]["momentum_buffer"] = view(optimizer.state[weight]["momentum_buffer"])
    expected = weight - 0.5 * moment - weight.grad
    optimizer.step()
    assert torch.equal(weight, expected)
