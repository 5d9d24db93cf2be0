"""The arithmetic of split masters, stochastic rounding and 8-bit moments, on every back end."""

import math
from functools import partial

import pytest
import torch
from torch import nn

import surestep
from surestep.kernels.records import Decision
from surestep.kernels.table import CHUNK
from tests.support.layouts import (
    BF16,
    LAYOUTS,
    LEAN,
    bits_of,
    every,
    from_bits,
    options,
    stepped,
    with_masters,
)
from tests.support.optimizers import SGD, every_optimizer_and
from tests.support.tensors import assert_same, full_values, give_gradients, snapshot, twins

every_rule = every_optimizer_and(SGD.variant(momentum=0.9, nesterov=True))


def zeros(*shape, dtype=BF16):
    return nn.Parameter(torch.zeros(shape, dtype=dtype))


# Split masters


def test_a_split_master_holds_every_low_half_under_every_kind_of_weight(backend):
    """Zero and subnormals, an odd and an even weight, a carry into the exponent, and one into infinity."""
    tops = torch.tensor(
        [0, 0x3F81, 0xBF80, 0xBFFF] if backend == "gpu" else [0, 1, 0x7F, 0x3F80, 0x3F81, 0x7F7F]
    )
    tops = tops if backend == "gpu" else torch.cat([tops, tops + 0x8000])
    lows = torch.arange(0, 2**16, 64 if backend == "gpu" else 1)
    values = from_bits((tops[:, None] << 16) + lows)
    param, optimizer = with_masters(values, "split")
    assert optimizer.state[param]["residue"].dtype == torch.int16
    assert torch.equal(bits_of(stepped(optimizer)["master"]), bits_of(values))
    assert torch.equal(stepped(optimizer, 0)["master"], values)
    untied = lows != 0x8000
    assert_same(param.detach()[:, untied], values.to(BF16)[:, untied])
    assert_same(param.detach()[:, ~untied], from_bits(bits_of(values) + 1).to(BF16)[:, ~untied])


@pytest.mark.slow
@pytest.mark.parametrize("sign", [1, -1])
def test_split_and_whole_masters_agree_after_an_update_of_every_mantissa(backend, sign):
    values = sign * from_bits(0x3F800000 + torch.arange(0, 2**23, 1021 if backend == "gpu" else 1))
    gradient = torch.randn(len(values))
    split, whole = (stepped(with_masters(values, m, lr=0.01)[1], gradient) for m in ("split", "fp32"))
    assert torch.equal(bits_of(split["master"]), bits_of(whole["master"]))


@every_rule
def test_split_state_is_that_of_fp32_bit_for_bit(backend, kind):
    start, gradients = torch.randn(2500).to(BF16), torch.randn(4, 2500)
    make = partial(kind.make, lr=0.01)
    assert_same(
        *(stepped(make([nn.Parameter(start.clone())], master=m), *gradients) for m in ("split", "fp32"))
    )


@pytest.mark.parametrize("written", [0.0, -0.0, 3.0])
def test_a_weight_written_over_its_residue_is_the_one_that_is_trained(backend, written):
    param, optimizer = with_masters(torch.randn(100), "split")
    param.detach().fill_(written)
    assert_same(stepped(optimizer)["master"].to(BF16), param.detach())
    stepped(optimizer, 1)
    torch.testing.assert_close(param.float(), torch.full((100,), written - 1), rtol=2**-8, atol=0)


# Stochastic rounding


def test_weights_round_without_bias_and_independently(backend):
    """Each update is a sixteenth of the gap, so an element's count of steps down is binomial."""
    param = nn.Parameter(torch.ones(4096, dtype=BF16))
    stepped(surestep.SGD([param], lr=2**-12, master="none"), *[1] * 32)
    counts = (1 - param.detach().double()) * 2**8
    assert counts.mean() == pytest.approx(2, abs=0.07)
    assert counts.var() == pytest.approx(32 * 15 / 256, rel=0.08)
    assert abs(torch.corrcoef(torch.stack([counts[1:], counts[:-1]]))[0, 1]) < 0.05


def test_a_value_that_bf16_holds_is_not_moved_and_a_nan_stays_one(backend):
    values = from_bits(torch.arange(0, 2**16, 7) << 16).to(BF16)
    values = values[~values.isinf()]
    param = nn.Parameter(values.clone())
    stepped(surestep.SGD([param], master="none"), 0)
    assert_same(param.detach(), values)


@every(LAYOUTS)
@pytest.mark.parametrize("source", ["bf16 gradient", "fp32 gradient", "rate"])
def test_no_rounding_carries_a_nan_into_a_number(backend, layout, source):
    """With all its bits set, a NaN is one carry away from zero."""
    nans, param = from_bits([0x7FFFFFFF, 0xFFFFFFFF] * 25), zeros(50)
    optimizer, held = surestep.AdamW([param], **options(layout)), {}
    param.grad = torch.ones_like(param)
    if source == "rate":
        optimizer.param_groups[0]["lr"] = nans[0]
    elif source == "fp32 gradient":
        held[id(param)] = nans
    else:
        param.grad = (bits_of(nans) >> 16).short().view(BF16)
    optimizer._apply(optimizer._prepare(held), torch.tensor(Decision(), dtype=torch.float64))
    assert param.isnan().all()


@every(LEAN)
def test_a_windows_fp32_sums_round_as_bf16_gradients_do(backend, layout):
    """The CPU holds the lanes of these two kernels in different orders."""
    gradient, found = (torch.randn(1100) * (3 * torch.randn(1100)).exp()).to(BF16), []
    for accumulate in 1, 2:
        model = nn.ParameterList([torch.ones(1100, dtype=BF16)])
        optimizer = surestep.AdamW(model.parameters(), **options(layout))
        stepper = surestep.Stepper(model, optimizer, accumulate=accumulate)
        for _ in range(3 * accumulate):
            stepper.step((model[0] * gradient).sum())
        found.append(snapshot(optimizer))
    assert_same(*found)


def test_fp16_with_no_master_rounds_to_nearest(backend):
    param = nn.Parameter(torch.randn(50).half())
    gradient = torch.randn(50).half()
    expected = (param.detach().float() - gradient.float() / 64).half()
    optimizer = surestep.SGD([param], lr=1 / 64, master="none")
    param.grad = gradient
    optimizer.step()
    assert_same(param.detach(), expected)
    assert "master" not in optimizer.state[param]


@pytest.mark.parametrize("moments", ["bf16", "int8"])
def test_moments_decay_by_less_than_their_own_gaps(backend, moments):
    optimizer = surestep.Adam([zeros(4096)], betas=(0.999, 0.999), moments=moments)
    before, after = stepped(optimizer, 3), stepped(optimizer, *[0] * 40)
    for key in "exp_avg", "exp_avg_sq":
        assert after[key].mean() / before[key].mean() == pytest.approx(0.999**40, abs=0.003)


def test_noise_differs_between_parameters_and_ignores_the_generator_and_the_threads(backend):
    def train(seed, threads):
        torch.manual_seed(seed)
        params = [nn.Parameter(torch.ones(500 if backend == "gpu" else 5 * CHUNK, dtype=BF16)) for _ in "ab"]
        for param in params:
            param.grad = torch.ones_like(param)
        before, generator = torch.get_num_threads(), torch.get_rng_state()
        torch.set_num_threads(threads)
        try:
            surestep.AdamW(params, master="none", moments="int8").step()
        finally:
            torch.set_num_threads(before)
        assert torch.equal(torch.get_rng_state(), generator)
        return [param.detach() for param in params]

    first = train(0, 1)
    assert_same(train(1, 2), first)
    assert not torch.equal(*first)


# The stored bits, against docs/reference/layout-bits.md in Python's own integers


def mix(x):
    for shift, multiplier in (16, 0x85EBCA6B), (13, 0xC2B2AE35):
        x = (x ^ x >> shift) * multiplier % 2**32
    return x ^ x >> 16


def noise(seed, step, element):
    key = mix((mix(seed) + step) % 2**32)
    return mix(element // 32 ^ key) * (1 + element % 32 * 0x9E3779BA) % 2**32


def value_of(code, scale, signed):
    exponent, mantissa = (code & 0x7F if signed else code) >> 3, code & 7
    size = 0 if signed and not code & 0x7F else 8 + mantissa
    return math.ldexp(-size if signed and code & 0x80 else size, scale + exponent - 130)


def test_bf16_is_rounded_with_the_documented_noise(backend):
    gradient, params = torch.randn(1100).to(BF16), [zeros(1), zeros(1100)]
    optimizer = surestep.SGD(params, lr=1, momentum=0.5, master="none", moments="bf16")
    params[1].grad = gradient
    surestep.guarded_step(optimizer, loss_scale=3)
    exact = bits_of(gradient.float() * torch.tensor(1 / 3)).long()
    noises = torch.tensor([noise(1, 1, element) for element in range(1100)])
    momentum = optimizer.state[params[1]]["momentum_buffer"]
    assert_same(momentum.float(), from_bits((exact + (noises >> 16)) & ~0xFFFF))
    assert_same(params[1].detach().float(), -from_bits((exact + (noises >> 16)) & ~0xFFFF))


def test_codes_are_the_documented_neighbours_of_the_exact_moments(backend):
    gradient, param = torch.randn(1100) * (3 * torch.randn(1100)).exp(), zeros(1100, dtype=torch.float32)
    optimizer = surestep.Adam([param], betas=(0.0, 0.0), moments="int8")
    decoded, state = stepped(optimizer, gradient), optimizer.state[param]
    for key, exact, signed in ("exp_avg", gradient, True), ("exp_avg_sq", gradient * gradient, False):
        assert (state[key].dtype, len(state[f"{key}_scales"])) == (torch.int8 if signed else torch.uint8, 35)
        scales, codes = state[f"{key}_scales"].tolist(), state[key].view(torch.uint8).tolist()
        assert decoded[key].tolist() == [value_of(c, scales[i // 32], signed) for i, c in enumerate(codes)]
        for i, x in enumerate(exact.tolist()):
            grid = [value_of(code, scales[i // 32], signed) for code in range(128 if signed else 256)]
            below = max((v for v in grid if v <= abs(x)), default=grid[0])
            above = min((v for v in grid if v >= abs(x)), default=math.inf)
            luck, share = (noise(0, 1, i) >> 12) / 2**20, (abs(x) - below) / ((above - below) or math.inf)
            if below == 0:  # nothing lies between zero and the least code, which only its neighbour reaches
                share = (abs(x) - above * 8 / 9) / (above / 9)
            assert decoded[key][i].item() == math.copysign(above if luck + share >= 1 else below, x)
        tops = [
            max(code & 0x7F if signed else code for code in codes[i : i + 32]) for i in range(0, 1100, 32)
        ]
        assert {top >> 3 for top in tops} == {15 if signed else 31}


@pytest.mark.parametrize("moments", ["bf16", "int8"])
@pytest.mark.parametrize("shape", [(2065,), (), (0, 3), (5, 3, 3, 3)], ids=str)
def test_every_back_end_stores_the_bytes_of_the_reference(backend, monkeypatch, moments, shape):
    """Over all of fp32. With these betas the rule's own arithmetic rounds alike everywhere."""
    gradients = (torch.randn(2, *shape) * (20 * torch.randn(2, *shape)).exp2()).clamp(-1e18, 1e18)
    if shape == (2065,):
        gradients[:, :800] = torch.randn(2, 800) * torch.linspace(-150, 60, 800).exp2()
        gradients[:, 800:840] = 0
        gradients[1, [950, 1000]] = torch.tensor([math.nan, 3e38])
    found = []
    for name in backend, "reference":
        monkeypatch.setenv("SURESTEP_BACKEND", name)
        layout = torch.channels_last if len(shape) == 4 else torch.contiguous_format
        param = nn.Parameter(torch.zeros(shape).to(memory_format=layout))
        adam = surestep.Adam([param], betas=(0.75, 0.75), moments=moments)
        sgd = surestep.SGD([param], momentum=0.5, moments=moments)
        stepped(adam, gradients[1])
        stepped(sgd, *gradients)
        scales = [v for each in (adam, sgd) for k, v in each.state[param].items() if k.endswith("scales")]
        found.append([stepped(adam), stepped(sgd), scales])  # as values, since a zero may have either sign
    assert_same(*found)


# 8-bit moments in use


@pytest.mark.parametrize("ratio", [1e2, 1e4, 1e6, 1e12])
def test_a_small_variance_beside_a_large_one_never_blows_up_the_step(backend, ratio):
    param = zeros(32, 16, dtype=torch.float32)
    optimizer = surestep.Adam([param], lr=1, eps=1e-30, moments="int8")
    gradient = torch.full((32, 16), 1e-3)
    gradient[:, 0] *= ratio
    for step in range(20):
        before = param.detach().clone()
        state = stepped(optimizer, gradient * (step < 10))
        assert state["exp_avg_sq"].min() > 0
        assert (param - before).abs().max() < 2  # exact Adam's is at most 1
        if step == 9 and ratio <= 1e4:  # and within the range of the codes, the small ones keep their pace
            assert param[:, 1:].mean().item() == pytest.approx(-10, rel=0.03)


@every([*LEAN, ("fp32", "int8"), ("split", "bf16"), ("none", "fp32")])
@every_rule
def test_a_layout_moves_the_weights_as_stock_torch_does(backend, layout, kind):
    params, others = twins(BF16, [(40, 30), (3,), (), (0, 2)])
    for param in *params, *others:
        param.detach().zero_()
    ours = kind.make(params, lr=0.01, **options(layout))
    theirs = kind.make_stock(others, lr=0.01)
    for _ in range(5):
        give_gradients(params, others)
        ours.step()
        theirs.step()
    found, expected = (torch.cat([p.detach().float().flatten() for p in ps]) for ps in (params, others))
    assert (found - expected).norm() < (0.06 if "int8" in layout else 0.01) * expected.norm()


@every(LEAN)
def test_a_skip_moves_nothing(backend, layout):
    params, others = twins(BF16)
    optimizer = surestep.AdamW(params, **options(layout))
    give_gradients(params, others)
    optimizer.step()
    before = snapshot(optimizer)
    params[1].grad[0] = math.inf
    assert not surestep.guarded_step(optimizer).applied
    assert_same(snapshot(optimizer), before)


@every(LEAN)
def test_a_parameter_with_gaps_gets_the_state_of_a_dense_one(backend, layout):
    gradients = torch.randn(3, 7, 9)
    params = nn.Parameter(torch.ones(7, 18, dtype=BF16)[:, ::2]), nn.Parameter(torch.ones(7, 9, dtype=BF16))
    make = partial(surestep.SGD, lr=0.5, momentum=0.5, **options(layout))
    assert_same(*([stepped(make([param]), *gradients), param.detach()] for param in params))


def test_a_sparse_gradient_feeds_an_8_bit_momentum(backend):
    param = zeros(5, 4)
    optimizer = surestep.SGD([param], lr=1, momentum=0.5, master="split", moments="int8")
    param.grad = torch.sparse_coo_tensor(
        [[1, 1]], torch.ones(2, 4, dtype=BF16), (5, 4), check_invariants=True
    )
    optimizer.step()
    optimizer.step()
    assert full_values(optimizer)[0][:, 0].tolist() == [0, -5, 0, 0, 0]


@pytest.mark.parametrize(
    ("layout", "size"), [*zip(LEAN, (14, 8.0625, 8, 6.0625), strict=True), (("fp32", "fp32"), 16)], ids=str
)
def test_bytes_per_parameter(backend, layout, size):
    param = zeros(1600)
    optimizer = surestep.AdamW([param], **options(layout))
    stepped(optimizer, 1)
    tensors = param, param.grad, *optimizer.state[param].values()
    assert sum(tensor.untyped_storage().nbytes() for tensor in tensors if tensor.ndim) == size * 1600
