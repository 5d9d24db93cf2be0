"""Our optimizer in place of the torch namesake that a trainer has built."""

import copy

import pytest
import torch
from torch import nn

import surestep
from surestep.host_api import swap_for_fused

OPTIONS = {
    "Adam": {"amsgrad": True, "weight_decay": 0.1},
    "AdamW": {"betas": (0.8, 0.9)},
    "SGD": {"momentum": 0.9, "nesterov": True},
}


def build(model, kind):
    groups = [{"params": [model.weight], "name": "weights"}, {"params": [model.bias], "lr": 0.3}]
    optimizer = getattr(torch.optim, kind)(groups, lr=0.1, **OPTIONS[kind])
    return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)


def train(model, optimizer, scheduler):
    for _ in range(2):
        optimizer.zero_grad()
        model(torch.ones(3)).square().sum().backward()
        optimizer.step()
        scheduler.step()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", OPTIONS)
def test_it_goes_on_as_torch_would_under_the_scheduler_of_the_old_one(kind):
    model = nn.Linear(3, 2)
    twin = copy.deepcopy(model)
    stock, (old, scheduler) = build(twin, kind), build(model, kind)
    train(model, old, scheduler)
    ours = swap_for_fused(old)
    assert type(ours) is getattr(surestep, kind)
    assert ours.param_groups[0]["name"] == "weights"
    for loader in (ours, old):
        loader.load_state_dict(copy.deepcopy(loader.state_dict()))
        train(model, ours, scheduler)
    for _ in range(3):
        train(twin, *stock)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_a_group_that_is_added_to_the_old_one_is_trained():
    first, second = nn.Parameter(torch.zeros(1)), nn.Parameter(torch.zeros(1))
    old = torch.optim.SGD([first], lr=0.5)
    ours = swap_for_fused(old)
    old.add_param_group({"params": [second]})
    (first + 2 * second).backward()
    ours.step()
    assert (first.item(), second.item()) == (-0.5, -1)


def test_an_optimizer_with_anything_of_the_users_stays():
    class Mine(torch.optim.SGD):
        pass

    params = list(nn.Linear(1, 1).parameters())
    stepped, saved = torch.optim.SGD(params), torch.optim.SGD(params)
    stepped.register_step_post_hook(print)
    saved.register_state_dict_post_hook(print)
    for optimizer in (Mine(params), stepped, saved, torch.optim.SGD(params, fused=False)):
        assert swap_for_fused(optimizer) is optimizer
