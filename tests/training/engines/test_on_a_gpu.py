"""What several ranks have to get right on GPUs, and could get wrong on CPUs without a trace."""

import itertools
from contextlib import contextmanager

import pytest
import torch
from torch import nn

from surestep.parallel.ranks import Ranks
from tests.support import stand_in
from tests.support.ranks import assert_agreed, mine, on, step, value, weights, wrap
from tests.support.steppers import NAN, Point, descend
from tests.training.engines.test_ddp import cast_and_wrap, every_option


@pytest.mark.parametrize(("device", "index"), [("cuda:3", 3), ("cuda", None), ("cpu", None), ("xla:1", None)])
def test_the_guard_is_for_the_ranks_own_card(monkeypatch, device, index):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
    assert Ranks(None, device).on_device().idx == index


@contextmanager
def counting_hooks():
    with pytest.MonkeyPatch.context() as patch:
        hooked, register = [], torch.Tensor.register_hook
        patch.setattr(nn.Parameter, "register_hook", lambda p, hook: hooked.append(p) or register(p, hook))
        yield hooked


def every_pattern(model, stepper):
    """Windows of three, in which each rank drops each micro-batch or not. `early` is used only at first."""
    for kept in itertools.product([0, 1], repeat=3):
        before, ours = weights(stepper), mine(kept, (1, 0, kept[0]))
        for at, keep in enumerate(ours):
            gradient = mine(6, 12) * (at + 1) if keep else NAN
            early = {"early": gradient} if at == 0 or not getattr(model, "find_unused_parameters", 0) else {}
            step(stepper, model, torch.tensor(keep), w=gradient, loss=gradient, **early)
        given = [(6 * k, 12 * other) for k, other in zip(kept, (1, 0, kept[0]), strict=True)]
        total = sum(sum(pair) * (at + 1) for at, pair in enumerate(given))
        assert (before - weights(stepper)).tolist() == pytest.approx(
            [total, total if early else sum(given[0])]
        )
    assert_agreed(weights(stepper))


@on(2)
@every_option
@pytest.mark.parametrize("precision", ["fp32", "bf16-true"])
def test_ddp_masks_a_weight_on_the_device_without_a_hook_for_each_parameter(options, precision):
    with stand_in.accelerator(), counting_hooks() as hooked:
        arguments = {"options": options, "accumulate": 3, "reduction": "sum"}
        model, stepper = cast_and_wrap(Point(w=0, early=0), precision, **arguments)
        step(stepper, model, w=0, early=0)  # a static graph syncs its first pass
        stepper.flush()
        every_pattern(model, stepper)
        assert not hooked


@on(2)
def test_so_does_fsdp2():
    with stand_in.accelerator(), counting_hooks() as hooked:
        model = wrap(Point(w=0, early=0), "fsdp2")
        every_pattern(model, descend(model, accumulate=3, reduction="sum"))
        assert not hooked


@on(2)
@pytest.mark.parametrize("precision", ["fp32", "bf16-true"])
@pytest.mark.parametrize("views", [False, True])
@pytest.mark.parametrize("slip", ["always synced", "never synced", "half synced", "own hook"])
def test_a_weight_on_the_device_is_masked_however_the_window_is_synced(precision, views, slip):
    options = {"bucket_cap_mb": 1e-6, "gradient_as_bucket_view": views}
    with stand_in.accelerator():
        arguments = {"hooked": slip == "own hook", "options": options, "accumulate": 3, "reduction": "sum"}
        model, stepper = cast_and_wrap(Point(a=0, b=0), precision, **arguments)
        for windows in 1, 2:  # DDP splits its buckets after the first
            for at, gradient in enumerate(mine([1, NAN, 2], [NAN, 4, NAN])):
                inputs = [model.module.a] if slip == "half synced" and at == 2 and windows == 2 else None
                with torch.enable_grad() if slip == "always synced" else stepper.forward():
                    loss = (model.module if slip == "never synced" else model)(a=gradient, b=gradient)
                stepper.step(loss, torch.tensor(gradient == gradient), inputs=inputs)
        assert (value(stepper, "a"), value(stepper, "b")) == (-14, -12 if slip == "half synced" else -14)


@on(2)
def test_masking_keeps_a_memory_format_and_sparse_gradients():
    def train(weight):
        torch.manual_seed(0)
        layers = nn.ModuleList([nn.Conv2d(2, 3, 2), nn.Embedding(4, 1, sparse=True)])
        layers.forward = lambda x: layers[0](x).square().sum() * layers[1](torch.tensor([1])).sum()
        model = wrap(layers.to(memory_format=torch.channels_last))
        stepper = descend(model, accumulate=2)
        for keep, x in zip(mine([1, 1], [1, 0]), mine(*torch.randn(2, 2, 1, 2, 3, 3)), strict=True):
            with stepper.forward():
                loss = model(x if keep else x * NAN)
            report = stepper.step(loss, weight(keep))
        assert report.applied
        return weights(stepper)

    with stand_in.accelerator():
        assert torch.equal(train(torch.tensor), train(float))
