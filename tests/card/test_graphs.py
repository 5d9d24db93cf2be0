"""On the CPU nothing is graphed, and it is the stand-in that hands the gradients over in static buffers."""

import pytest
import torch

from tests.support.card import batches, compare, feed, network, result, stepper_for, vector


def graphed(model, sample):
    return torch.cuda.make_graphed_callables(model, (sample.clone(),)) if sample.is_cuda else model


def compiled(model, sample):
    if not sample.is_cuda:
        return model
    replayed = torch.compile(model, mode="reduce-overhead")

    def call(x):
        torch.compiler.cudagraph_mark_step_begin()
        return replayed(x)

    return call


def train(device, capture, precision):
    model = network(device)
    stepper = stepper_for(model, accumulate=3, precision=precision)
    start = vector(stepper.fp32_weights().values())
    data = [(x[:4], y[:4], factor) for x, y, factor in batches(12, device)]
    reports = feed(stepper, capture(model, data[0][0].to(model[0].weight.dtype)), data, precision)
    return result(vector(stepper.fp32_weights().values()) - start, reports)


@pytest.mark.parametrize("precision", ["fp32", "bf16-true"])
def test_make_graphed_callables(precision):
    compare(lambda device: train(device, graphed, precision), rough=precision != "fp32")


def test_compile_with_reduce_overhead():
    compare(lambda device: train(device, compiled, "fp32"))
