"""What each back end computes, element by element, against torch's conversions and float64."""

import math

import pytest
import torch
from torch import nn

import surestep
from surestep.kernels.choice import backend_for
from surestep.kernels.records import Decision, Reason
from surestep.kernels.table import CHUNK
from surestep.optim.sums import Sums
from tests.support.tensors import DTYPES, HALF, assert_same, short

every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=short)
every_half = pytest.mark.parametrize("dtype", HALF, ids=short)

# Around one and two vectors, and around a chunk.
SIZES = [1, 7, 15, 16, 17, 31, 32, 33, 47, CHUNK - 1, CHUNK + 1]


def every_value(dtype):
    return torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)


def with_gradient(gradient):
    param = nn.Parameter(torch.zeros_like(gradient))
    param.grad = gradient
    return param


def summed(params, *factors):
    sums = Sums()
    for factor in factors:
        sums.add(params, factor)
    return [sums.held[id(param)] for param in params]


# Half conversions


@every_half
def test_every_half_gradient_is_read_exactly(backend, dtype):
    values = every_value(dtype)
    assert_same(summed([with_gradient(values)], 1.0), [values.float()])


@every_half
def test_every_half_weight_is_read_and_written_back_exactly(backend, dtype):
    param = with_gradient(torch.zeros(2**16, dtype=dtype))
    optimizer = surestep.SGD([param], lr=1)
    optimizer.step()
    param.data.copy_(every_value(dtype))
    optimizer.step()
    assert_same(param.detach(), every_value(dtype))
    assert_same(optimizer.state[param]["master"], every_value(dtype).float())


def stored(values, dtype):
    """The half weights and masters after a step from 0 to exactly these fp32 values."""
    param = with_gradient(torch.zeros(len(values), dtype=dtype))
    optimizer = surestep.SGD([param], lr=1, momentum=1)
    optimizer.step()
    optimizer.state[param]["momentum_buffer"].copy_(-values)
    optimizer.step()
    return param.detach(), optimizer.state[param]["master"]


@every_half
@pytest.mark.parametrize("offset", [-1, 0, 1], ids=["below", "tie", "above"])
def test_every_midpoint_of_two_half_values_rounds_to_the_nearest_or_to_even(backend, dtype, offset):
    ladder = every_value(dtype)[2**15 :].double()
    ladder = ladder[ladder.isfinite()]
    ladder = torch.cat([ladder, 2 * ladder[-1:] - ladder[-2]])  # the step beyond the largest is infinity
    midpoints = ((ladder[:-1] + ladder[1:]) / 2).float()
    values = (midpoints.view(torch.int32) + offset).view(torch.float32)
    lower = torch.arange(len(values))
    expected = (lower + (lower % 2 if offset == 0 else offset > 0)).to(torch.int16).view(dtype)
    signs = torch.where(lower % 3 == 0, -1, 1)
    assert_same(stored(values * signs, dtype), (expected * signs, values * signs))


@every_half
def test_no_nan_is_rounded_into_a_number(backend, dtype):
    nans = torch.tensor([0x7F800001, 0x7FC00000, 0x7FFFFFFF, -1], dtype=torch.int32).view(torch.float32)
    assert stored(nans, dtype)[0].isnan().all()


# Tails and alignment


class Fenced:
    """Views of every size at odd addresses, with a known value on both sides of each."""

    def __init__(self, dtype, fence):
        self.fence = fence
        self.wholes = [torch.full((size + 40,), fence, dtype=dtype) for size in SIZES]
        self.views = [whole[19:-21].normal_() for whole in self.wholes]

    def assert_intact(self):
        fences = torch.cat([part for whole in self.wholes for part in (whole[:19], whole[-21:])])
        assert_same(fences, torch.full_like(fences, self.fence))


@every_dtype
def test_an_update_reads_and_writes_each_element_of_a_misaligned_view_and_no_other(backend, dtype):
    weights, gradients, moments = Fenced(dtype, 7), Fenced(dtype, math.nan), Fenced(torch.float32, 7)
    params = list(map(nn.Parameter, weights.views))
    optimizer = surestep.SGD(params, lr=0.5, momentum=0.5)
    expected = []
    for param, gradient, moment in zip(params, gradients.views, moments.views, strict=True):
        param.grad = gradient
        optimizer.state[param].update(momentum_buffer=moment, step=torch.ones(()))
        after = moment * 0.5 + gradient.float()
        expected.append(((param.detach().float() - after * 0.5).to(dtype), after))
    norm = torch.cat(gradients.views).double().norm().item()

    assert surestep.guarded_step(optimizer).grad_norm == pytest.approx(norm, rel=1e-6)
    assert_same(list(zip(weights.views, moments.views, strict=True)), expected)
    for each in weights, gradients, moments:
        each.assert_intact()


@every_dtype
def test_an_overflow_is_found_in_every_lane_and_at_the_edges_of_a_chunk(backend, dtype):
    places = [(49, at) for at in range(49)] + [(CHUNK + 2, at) for at in (CHUNK - 1, CHUNK, CHUNK + 1)]
    params = [with_gradient(torch.ones(size, dtype=dtype)) for size, _ in places]
    for param, (_, at) in zip(params, places, strict=True):
        param.grad[at] = math.inf if at % 2 else math.nan
    optimizer = surestep.SGD(params)
    for norm_type in 2.0, math.inf:
        assert len(surestep.guarded_step(optimizer, norm_type=norm_type).culprits) == len(params)


# The options that only other libraries' versions of Adam and SGD set


def adam64(w, gradients, uncorrected=False, early_eps=False):
    m = v = 0
    for t, g in enumerate(gradients, 1):
        m, v = 0.9 * m + 0.1 * g, 0.8 * v + 0.2 * g * g
        first, root = (1, 1) if uncorrected else (1 - 0.9**t, math.sqrt(1 - 0.8**t))
        d = (v.sqrt() + 0.1) / root if early_eps else v.sqrt() / root + 0.1
        w = (1 - 0.1 * 0.3) * w - 0.1 / first * m / d
    return w


def sgd64(w, gradients, decay_after_momentum, momentum=0.9, nesterov=False):
    m = 0
    for g in gradients:
        m = momentum * m + g
        w = (1 - 0.1 * 0.3) * w - 0.1 * (g + momentum * m if nesterov else m)
    return w


VARIANTS = {
    "eps before the bias correction": (adam64, {"early_eps": True}),
    "no bias correction": (adam64, {"uncorrected": True}),
    "decay after momentum": (sgd64, {"decay_after_momentum": True}),
    "the same with Nesterov": (sgd64, {"decay_after_momentum": True, "nesterov": True}),
    "the same without momentum": (sgd64, {"decay_after_momentum": True, "nesterov": True, "momentum": 0}),
}


@pytest.mark.parametrize(("formula", "options"), VARIANTS.values(), ids=VARIANTS)
def test_a_variant_gives_its_formula(backend, formula, options):
    param, gradients = nn.Parameter(torch.randn(21)), torch.randn(3, 21)
    groups = [{"params": [param], "lr": 0.1, "weight_decay": 0.3, **options}]
    if formula is adam64:
        optimizer = surestep.AdamW(groups, betas=(0.9, 0.8), eps=0.1)
    else:
        optimizer = surestep.SGD(groups, momentum=0.9)
    expected = formula(param.detach().double(), gradients.double(), **options)
    for param.grad in gradients:
        optimizer.step()
    torch.testing.assert_close(param.detach(), expected.float())


# Adding gradients into sums


@every_dtype
@pytest.mark.parametrize("factor", [float, torch.tensor], ids=["number", "tensor"])
def test_a_sum_is_the_weighted_gradients_in_fp32(backend, dtype, factor):
    gradients = Fenced(dtype, math.nan)
    totals = summed(list(map(with_gradient, gradients.views)), factor(256.0), factor(0.5), factor(0.0))
    assert_same(totals, [gradient.float() * 256.5 for gradient in gradients.views])


def test_a_sum_keeps_what_bf16_would_round_away(backend):
    assert summed([with_gradient(torch.ones(1, dtype=torch.bfloat16))], 256.0, 1.0)[0].item() == 257


@every_dtype
def test_a_factor_of_zero_masks_what_is_not_finite(backend, dtype):
    old, new = (with_gradient(torch.ones(19, dtype=dtype)) for _ in range(2))
    sums = Sums()
    sums.add([old])
    old.grad.fill_(math.nan)
    new.grad.fill_(math.inf)
    sums.add([old, new], 0.0)
    assert_same([sums.held[id(old)], sums.held[id(new)]], [torch.ones(19), torch.zeros(19)])


def test_a_cleared_sum_starts_afresh_in_the_same_memory(backend):
    param, sums = with_gradient(torch.full((19,), math.nan, dtype=torch.bfloat16)), Sums()
    sums.add([param])
    first = sums.held[id(param)]
    sums.clear()
    param.grad.fill_(2)
    sums.add([param])
    assert_same(sums.held[id(param)], torch.full((19,), 2.0))
    assert sums.held[id(param)].data_ptr() == first.data_ptr()


def test_a_sum_takes_gradients_in_any_order_of_memory_and_sparse_ones(backend):
    param, sums, values = (
        nn.Parameter(torch.zeros(3, 4, dtype=torch.float16)),
        Sums(),
        torch.randn(3, 4).half(),
    )
    for param.grad in values.to_sparse(), values, values.t().contiguous().t(), values.to_sparse():
        sums.add([param])
    assert_same(sums.held[id(param)], values.float() * 4)


# Restoring buffers


@every_dtype
@pytest.mark.parametrize(("reason", "expected"), [(Reason.LOSS, [5, 6, 7]), (Reason.NONE, [1, 6, 7])])
def test_a_skip_restores_a_buffer_and_an_update_only_what_is_not_finite(backend, dtype, reason, expected):
    buffer, saved = torch.tensor([1, math.nan, math.inf], dtype=dtype), torch.tensor([5, 6, 7], dtype=dtype)
    backend_for(buffer.device).restore([buffer], [saved], torch.tensor(Decision(reason), dtype=torch.float64))
    assert (buffer.tolist(), saved.tolist()) == (expected, [5, 6, 7])
