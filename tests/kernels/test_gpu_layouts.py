"""Lean layouts on the gpu back end against the CPU: on a card, or under the interpreter."""

import copy

import torch
from torch import nn

import surestep
from tests.support.layouts import BF16, LEAN, every, options, stepped
from tests.support.tensors import assert_same


@every(LEAN)
def test_a_run_moves_between_the_gpu_and_the_cpu_bit_for_bit(gpu, monkeypatch, layout):
    """Whole blocks and a tail. With a momentum of a half and a rate of 1, SGD rounds alike everywhere."""
    gradients = torch.randn(4, 2100) * (3 * torch.randn(2100)).exp()
    params = [nn.Parameter(torch.ones(2100, dtype=BF16, device=device)) for device in (gpu, "cpu", "cpu")]
    first, second, whole = (surestep.SGD([p], lr=1, momentum=0.5, **options(layout)) for p in params)
    state = stepped(first, *gradients[:2])
    decoded = ["master"] * (layout[0] == "split") + ["momentum_buffer"] * (layout[1] != "fp32")
    assert all(state[key].is_cpu for key in decoded)

    monkeypatch.setenv("SURESTEP_BACKEND", "reference")
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    params[1].detach().copy_(params[0])
    found, expected = stepped(second, *gradients[2:]), stepped(whole, *gradients)
    assert_same(found.get("master"), expected.get("master"))
    assert_same(found["momentum_buffer"], expected["momentum_buffer"])
    assert_same(params[1].detach(), params[2].detach())


@every(LEAN)
def test_adams_variance_is_the_references(gpu, monkeypatch, layout):
    gradient, found = torch.randn(2100) * (3 * torch.randn(2100)).exp(), []
    for name, device in ("gpu", gpu), ("reference", "cpu"):
        monkeypatch.setenv("SURESTEP_BACKEND", name)
        param = nn.Parameter(torch.ones(2100, dtype=BF16, device=device))
        optimizer = surestep.Adam([param], betas=(0.75, 0.75), amsgrad=True, **options(layout))
        state = stepped(optimizer, gradient)
        found.append([state[key].cpu() for key in ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")])
    assert_same(*found)
