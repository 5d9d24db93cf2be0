"""Gradients that come in the static buffers of a CUDA graph."""

import importlib

import pytest
import torch
from torch import nn

import surestep
from surestep.optim import static_buffers
from surestep.training.gradient_sum import GradientSum
from tests.support import fake_gpu, ranks
from tests.support.steppers import batches, descend, mlp, mse, value


class Graphed(nn.Module):
    """Its gradient is its input. Each replay, forward or backward, overwrites the one buffer."""

    def __init__(self, dtype=torch.float32):
        super().__init__()
        self.w, self.static = nn.Parameter(torch.zeros(1, dtype=dtype)), torch.zeros(1, dtype=dtype)

    def forward(self, x):
        return _Replay.apply(self.w, x, self.static)


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx, w, x, static):
        ctx.x, ctx.static = x, static
        static.data.fill_(torch.nan)  # a replay bumps no version
        return w.float().sum() * x

    @staticmethod
    def backward(ctx, seed):
        ctx.static.data.copy_(seed * ctx.x)
        return ctx.static.detach(), None, None


dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])


@dtypes
@pytest.mark.parametrize("weight", [1, torch.tensor(1)], ids=["number", "tensor"])
@pytest.mark.parametrize("loop", ["step", "backward", "run"])
def test_a_window_outlasts_the_next_replay(dtype, weight, loop):
    with fake_gpu.deferring():
        model = Graphed(dtype)
        stepper = descend(model, accumulate=1 if loop == "backward" else 3)
        if loop == "run":
            list(stepper.run([1, 10], lambda x: (model(x), weight)))
        else:
            for x in 1, 10:
                getattr(stepper, loop)(model(x), weight)
            model(0)  # an evaluation
            stepper.flush()
        assert value(stepper) == -5.5


@dtypes
def test_so_does_a_sum_of_gradients(dtype):
    model = Graphed(dtype)
    gradients = GradientSum(surestep.SGD(model.parameters(), lr=1))
    for x in 1, 10:
        gradients.backward(model(x), scale=4)
    gradients.judge(scale=4).apply()
    assert model.w.item() == -11


def test_only_what_has_to_outlast_a_replay_is_copied():
    with fake_gpu.deferring():
        model = Graphed()
        stepper, seen = descend(model), []
        surestep.stepper.core_of(stepper).watchers.register(lambda _: seen.append(model.w.grad.data_ptr()))
        stepper.step(model(1))
        assert seen == [model.static.data_ptr()]
    model = mlp()
    mse(model, *batches(1)).backward()
    assert not static_buffers.own_gradients(model.parameters())


def test_the_compilers_graphs_show_no_alias_so_each_new_gradient_on_a_device_is_copied_once():
    importlib.import_module("torch._inductor.cudagraph_trees")  # as the mode reduce-overhead does
    params = [nn.Parameter(torch.ones(1, device=device)) for device in ("cpu", "meta")]
    before = [torch.ones_like(param) for param in params]
    params[0].grad, params[1].grad = before
    assert static_buffers.own_gradients(params)
    assert [param.grad is old for param, old in zip(params, before, strict=True)] == [True, False]
    assert not static_buffers.own_gradients(params)


@ranks.on(2)
@dtypes
@pytest.mark.parametrize("views", [False, True])
def test_ranks_keep_their_windows_and_ddp_its_bucket_views(dtype, views):
    with fake_gpu.deferring():
        model = ranks.wrap(Graphed(dtype), gradient_as_bucket_view=views)
        stepper = descend(model, accumulate=2)
        for x in ranks.mine([1, 10], [3, 2]):
            with stepper.forward():
                loss = model(x)
            stepper.backward(loss)
        assert dtype != torch.float32 or model.module.w.grad._is_view() == views
        stepper.flush()
        assert ranks.value(stepper) == -4
