"""What shows only late in a run, or in a large model."""

import copy
from itertools import accumulate

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import OneCycleLR

import surestep
from surestep.optim import storage
from tests.support.steppers import assert_identical, batches, mlp, mse
from tests.support.tensors import parameter


def counting_from(step, size):
    weight = nn.Parameter(torch.full((size,), 1.5, dtype=torch.bfloat16))
    optimizer, weight.grad = surestep.SGD([weight], lr=1, master="none"), torch.full_like(weight, 2**-10)
    optimizer.state[weight]["step"] = torch.tensor(float(step))
    return weight, optimizer


def test_stochastic_rounding_stays_unbiased_after_2_to_the_24_updates(backend):
    """Each update is an eighth of bf16's gap. Frozen noise moves an eighth of the elements every time."""
    weight, optimizer = counting_from(2**24, 1024)
    for _ in range(32):
        optimizer.step()
    gaps = (1.5 - weight.float()) * 2**7
    assert gaps.mean().item() == pytest.approx(4, abs=0.25) and gaps.max() < 16


def test_the_seed_moves_only_once_the_count_has_stopped_and_is_saved(backend):
    (weight, optimizer), seeds = counting_from(2**24 - 2, 64), []
    for _ in range(4):
        optimizer.step()
        seeds.append(int(optimizer.state[weight]["seed"]))
    assert seeds == [n * 0x3C6EF35F % 2**31 for n in range(4)]

    twin, resumed = counting_from(0, 64)
    twin.data.copy_(weight)
    resumed.load_state_dict(optimizer.state_dict())
    optimizer.step(), resumed.step()
    assert torch.equal(twin, weight)


@pytest.mark.parametrize(
    ("momentum", "layout"), [(0.9, {"moments": "bf16"}), (0, {"master": "none"})], ids=str
)
def test_sgd_resumes_exactly_if_its_layout_turns_stochastic_later(momentum, layout):
    def train(resume):
        torch.manual_seed(0)
        model = mlp()
        optimizer = surestep.SGD(model.parameters(), lr=0.01, momentum=momentum)
        stepper = surestep.Stepper(model, optimizer, precision="bf16-true")
        for number, batch in enumerate(batches(6)):
            if number == 3 and resume:
                stepper.load_state_dict(copy.deepcopy(stepper.state_dict()))
            if number == 4:
                optimizer.param_groups[0].update(layout)
            stepper.step(mse(model, batch, "bf16-true"))
        return stepper.fp32_weights()

    assert_identical(train(True), train(False))


@pytest.mark.parametrize("kind", [surestep.AdamW, surestep.SGD])
def test_the_options_that_a_scheduler_leaves_at_its_end_load_as_in_torch(kind):
    """A linear OneCycleLR overshoots at its end: the rate to below 0, and here the momentum beyond 1."""
    weight = parameter(grad=1.0)
    old, new = kind([weight]), kind([weight])
    scheduler = OneCycleLR(old, 0.1, total_steps=10, anneal_strategy="linear", max_momentum=0.99)
    for _ in range(10):
        old.step(), scheduler.step()
    new.load_state_dict(saved := old.state_dict())
    assert new.param_groups[0]["lr"] == old.param_groups[0]["lr"] < 0

    saved["param_groups"][0]["lr"] = float("nan")
    with pytest.raises(ValueError, match="lr=nan"):
        new.load_state_dict(saved)


def test_a_split_cast_takes_little_more_memory_than_its_result(monkeypatch):
    monkeypatch.setattr(storage, "_PIECE", 1024)
    layer = nn.Conv2d(16, 128, 4, bias=False).to(memory_format=torch.channels_last)
    optimizer, before = surestep.AdamW(layer.parameters(), master="split"), layer.weight.detach().clone()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as run:
        surestep.cast(layer, optimizer, "bf16-true")
    events = [each for each in run.profiler.kineto_results.events() if each.name() == "[memory]"]
    peak = max(accumulate(each.nbytes() for each in sorted(events, key=lambda each: each.start_ns())))
    assert 4 <= peak / before.numel() < 5  # the weight and its residue
    assert torch.equal(optimizer.state_dict()["state"][0]["master"], before)
