"""`guarded_step` against float64, and against torch's unscale, clip and step."""

import logging
import math
import warnings
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import surestep
from surestep import guarded_step
from tests.support.optimizers import Kind, every_optimizer, every_optimizer_and
from tests.support.tensors import (
    DTYPES,
    assert_same,
    assert_trained_alike,
    full_values,
    give_gradients,
    listed,
    parameter,
    short,
    snapshot,
    twins,
    twins_of,
)

every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=short)
ours_and_foreign = pytest.mark.parametrize("library", [surestep, torch.optim], ids=["ours", "foreign"])


def norm64(params, norm_type=2.0):
    entries = torch.cat([param.grad.flatten().double() for param in params])
    return torch.linalg.vector_norm(entries, norm_type).item()


def torchs_step(optimizer, clip_norm=None, norm_type=2.0, clip_value=None):
    params = [param for param in listed(optimizer) if param.numel()]
    if clip_value:
        nn.utils.clip_grad_value_(params, clip_value)
    if clip_norm:
        nn.utils.clip_grad_norm_(params, clip_norm, norm_type)
    optimizer.step()


# The norm


@every_dtype
@pytest.mark.parametrize("norm_type", [1.0, 2.0, 3.0, math.inf])
def test_the_norm_is_that_of_the_true_gradient_before_any_clipping(backend, norm_type, dtype):
    params, others = twins(dtype, [(5, 7), (), (0,), (16384 + 37,)])
    give_gradients(params, others, scale=64)
    outcome = guarded_step(surestep.SGD(params), norm_type=norm_type, loss_scale=64, clip_value=0.1)
    assert outcome.applied is True and outcome.culprits == []
    assert type(outcome.grad_norm) is float
    assert outcome.grad_norm == pytest.approx(norm64(others, norm_type), rel=1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=short)
@pytest.mark.parametrize("size", [3e38, 1e20, 1e-25])
def test_the_norm_is_right_where_squares_leave_the_range_of_fp32(backend, size, dtype):
    param = parameter([0.0] * 100, dtype, grad=[size] * 100)
    expected = norm64([param])
    outcome = guarded_step(surestep.SGD([param], lr=0))
    assert outcome.applied and outcome.grad_norm == pytest.approx(expected, rel=1e-6, abs=0)


@ours_and_foreign
def test_huge_finite_gradients_are_clipped_and_not_skipped(backend, library):
    param = parameter([0.0] * 100, grad=[1e20] * 100)
    guarded_step(library.SGD([param], lr=1), clip_norm=1)
    assert param.tolist() == pytest.approx([-0.1] * 100)


def test_a_high_power_of_finite_gradients_is_not_taken_for_an_overflow(backend):
    param = parameter([0.0, 0.0], grad=[65536.0, 1.0])
    outcome = guarded_step(surestep.SGD([param], lr=1), norm_type=16, clip_norm=1, loss_scale=1024)
    assert outcome.grad_norm == pytest.approx(64) and param[0].item() == pytest.approx(-1)


@ours_and_foreign
def test_no_gradient_at_all_is_an_update_of_norm_zero(backend, library):
    outcome = guarded_step(library.SGD([parameter()]), clip_norm=1)
    assert (outcome.applied, outcome.grad_norm, outcome.culprits) == (True, 0, [])


# Unscaling and clipping

CLIPS = [
    {},
    {"clip_norm": 1.0},
    {"clip_norm": 1000.0},
    {"clip_value": 0.5},
    {"clip_norm": 1.0, "clip_value": 0.5},
    {"clip_norm": 1.0, "norm_type": 1.0, "clip_value": 0.5},
    {"clip_norm": 0.3, "norm_type": math.inf, "clip_value": 0.5},
    {"clip_norm": 1.0, "norm_type": 3.0, "clip_value": 0.5},
]


@pytest.mark.independent_parameters
@pytest.mark.parametrize("clip", CLIPS, ids=lambda clip: "-".join(f"{k}={v}" for k, v in clip.items()))
@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        (partial(surestep.SGD, momentum=0.9), torch.float32),
        (partial(surestep.SGD, momentum=0.9), torch.float16),
        (partial(surestep.Adam, eps=0.1), torch.bfloat16),  # with a small eps, Adam would hide the scale
        (partial(torch.optim.SGD, momentum=0.9), torch.float32),
    ],
    ids=["SGD", "SGD-fp16", "Adam-bf16", "foreign"],
)
def test_the_update_is_torchs_unscale_clip_and_step(backend, kind, dtype, clip):
    params, others = twins(dtype)
    ours = kind(params, lr=0.1, weight_decay=0.1)
    theirs = getattr(torch.optim, kind.func.__name__)(others, lr=0.1, weight_decay=0.1, **kind.keywords)
    for scale in 1024, 2:
        give_gradients(params, others, scale)
        guarded_step(ours, loss_scale=scale, **clip)
        torchs_step(theirs, **clip)
    assert_trained_alike(ours, theirs)


@settings(max_examples=12)
@given(
    members=st.lists(st.tuples(st.integers(1, 70), st.sampled_from(DTYPES)), min_size=2, max_size=4),
    clip=st.sampled_from(CLIPS),
    power=st.integers(0, 12),
)
def test_any_cut_into_optimizers_gives_the_update_of_one(backend, members, clip, power):
    torch.manual_seed(0)
    params = [nn.Parameter(torch.randn(size, dtype=dtype)) for size, dtype in members]
    theirs = torch.optim.SGD(twins_of(params), lr=1)
    ours = [surestep.MasterWeights(torch.optim.SGD(params[:1], lr=1))]
    ours += [surestep.SGD([param], lr=1) for param in params[1:]]
    give_gradients(params, listed(theirs), 2.0**power)
    guarded_step(ours, loss_scale=2.0**power, **clip)
    torchs_step(theirs, **clip)
    torch.testing.assert_close([full_values(each)[0] for each in ours], full_values(theirs))


@pytest.mark.parametrize("cut", ["groups", "optimizers"])
def test_groups_and_optimizers_share_one_norm(backend, cut):
    a, b = parameter(grad=3.0), parameter(grad=4.0)
    optimizer = surestep.SGD([{"params": a}, {"params": b}], lr=1)
    if cut == "optimizers":
        optimizer = surestep.SGD([a], lr=1), torch.optim.SGD([b], lr=1)
    assert guarded_step(optimizer, clip_norm=1).grad_norm == 5
    assert (a.item(), b.item()) == pytest.approx((-0.6, -0.8))


@ours_and_foreign
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=short)
def test_the_scale_is_removed_once_and_before_clipping(backend, library, dtype):
    param = parameter(1.0, dtype, grad=512.0)
    guarded_step(library.SGD([param], lr=1), clip_norm=1, loss_scale=1024)
    assert param.item() == 0.5
    assert param.grad is not None


def test_the_scale_may_be_a_tensor_which_is_not_changed(backend):
    param, scale = parameter(grad=8.0), torch.tensor(4.0)
    assert guarded_step(surestep.SGD([param], lr=1), loss_scale=scale).grad_norm == 2
    assert (param.item(), scale.item()) == (-2, 4)


def test_a_plain_step_after_a_guarded_one_is_neither_scaled_nor_skipped(backend):
    param = parameter(grad=math.inf)
    optimizer = surestep.SGD([param], lr=1)
    guarded_step(optimizer, loss_scale=4)
    param.grad = torch.ones(())
    optimizer.step()
    assert param.item() == -1


@ours_and_foreign
def test_a_sparse_gradient_is_summed_by_row_then_measured_and_clipped(backend, library):
    table = parameter([[0.0]] * 3)
    (nn.functional.embedding(torch.tensor([1, 1]), table, sparse=True).sum() * 1024).backward()
    outcome = guarded_step(library.SGD([table], lr=1), loss_scale=1024, clip_value=1, clip_norm=5)
    assert outcome.grad_norm == 2
    assert table.flatten().tolist() == [0, -1, 0]


@ours_and_foreign
@pytest.mark.parametrize("lazy", [False, True], ids=["plain", "lazy conjugate"])
def test_a_complex_gradient_is_unscaled_and_clipped(backend, library, lazy):
    param = parameter([0.0], torch.complex64)
    param.grad = torch.tensor([6 - 8j]).conj() if lazy else torch.tensor([6 + 8j])
    assert guarded_step(library.SGD([param], lr=1), loss_scale=2, clip_norm=1).grad_norm == pytest.approx(5)
    assert param.item() == pytest.approx(-0.6 - 0.8j)


@ours_and_foreign
def test_gradients_that_share_memory_are_unscaled_once(backend, library):
    a, b = parameter([0.0, 0.0]), parameter([0.0, 0.0])
    ((a.view(1, 2) + b.view(1, 2)) * 4).sum().backward()  # autograd hands both a view of one tensor
    guarded_step(library.SGD([a, b], lr=1), loss_scale=4)
    assert a.tolist() == b.tolist() == [-1, -1]


# Skips


@every_dtype
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("clip", [{}, {"clip_value": 1, "clip_norm": 1}, {"norm_type": math.inf}], ids=str)
def test_one_element_that_is_not_finite_moves_nothing_and_is_named(backend, dtype, bad, clip):
    params, others = twins(dtype, [(3,), (37,), (2,)])
    optimizer = surestep.AdamW(zip("abc", params, strict=True))
    give_gradients(params, others)
    guarded_step(optimizer)
    before = snapshot(optimizer)
    params[1].grad[-1] = bad
    outcome = guarded_step(optimizer, **clip)
    assert (outcome.applied, outcome.culprits) == (False, ["b"])
    assert not math.isfinite(outcome.grad_norm)
    assert_same(snapshot(optimizer), before)


@every_optimizer_and(
    Kind(torch.optim.AdamW, torch.optim.AdamW, fused=True),
    Kind(torch.optim.SGD, torch.optim.SGD, momentum=0.9, dampening=0.5, fused=True),
)
def test_a_skipped_first_update_leaves_no_trace(backend, kind):
    params, others = twins(shapes=[(5,), (3,)])
    ours, theirs = kind.make(params, lr=0.1), kind.make_stock(others, lr=0.1)
    before = snapshot(ours)
    give_gradients(params, others)
    params[0].grad[0] = math.inf
    assert not guarded_step(ours).applied
    assert_same(snapshot(ours), before)
    for _ in range(2):
        give_gradients(params, others)
        guarded_step(ours)
        theirs.step()
    assert_trained_alike(ours, theirs)


@pytest.mark.parametrize("culprit", [0, 1, 2])
def test_an_overflow_in_one_optimizer_skips_them_all(backend, culprit):
    params, others = twins(shapes=[(2, 2)] * 3)
    optimizers = [surestep.AdamW(params[:1]), torch.optim.Muon(params[1:2]), surestep.SGD(params[2:])]
    give_gradients(params, others)
    params[culprit].grad[0, 0] = math.nan
    before = snapshot(*optimizers)
    assert guarded_step(optimizers).culprits == [f"optimizer {culprit}, group 0, parameter 0"]
    assert_same(snapshot(*optimizers), before)


def test_culprits_are_exact_and_in_order_across_dtypes_chunks_and_missing_gradients(backend):
    dtypes = torch.bfloat16, torch.float32, torch.float64, torch.float32, torch.float16, torch.float32
    params = [nn.Parameter(torch.zeros(16384 + 1 if at == 3 else 2, dtype=d)) for at, d in enumerate(dtypes)]
    for param in params[1:]:
        param.grad = torch.full_like(param, 60000 if param.dtype == torch.float16 else 1e30)
    for param in params[2:5]:
        param.grad[-1] = math.inf
    outcome = guarded_step(surestep.SGD([{"params": params[:3]}, {"params": params[3:]}]))
    assert outcome.culprits == ["group 0, parameter 2", "group 1, parameter 0", "group 1, parameter 1"]


def test_culprits_are_named_without_the_compilers_prefix(backend):
    optimizer = surestep.SGD([("block._orig_mod.weight", parameter(grad=math.nan))])
    assert guarded_step(optimizer).culprits == ["block.weight"]


@ours_and_foreign
def test_a_gradient_that_overflows_only_once_unscaled_is_a_skip(backend, library):
    optimizer = library.SGD([("small", parameter(grad=1.0)), ("large", parameter(grad=1e38))], lr=1)
    outcome = guarded_step(optimizer, loss_scale=2.0**-10)
    assert (outcome.applied, outcome.culprits) == (False, ["large"])
    assert [param.item() for param in listed(optimizer)] == [0, 0]


def test_a_skip_is_logged_once_with_its_culprits(backend, caplog):
    with caplog.at_level(logging.WARNING, "surestep"):
        optimizer = surestep.SGD([("head", parameter(grad=math.inf))])
        guarded_step(optimizer)
        optimizer.zero_grad()
        guarded_step(optimizer)  # a back end that defers logs a skip one update late
    (line,) = (message for message in caplog.messages if "skipped" in message)
    assert "head" in line


def test_an_outcome_read_after_later_updates_is_still_its_own(backend):
    param = parameter()
    optimizer, outcomes = surestep.SGD([param], lr=1), []
    for gradient in 1.0, math.inf, 3.0:
        param.grad = torch.tensor(gradient)
        outcomes.append(guarded_step(optimizer))
    assert [(o.applied, o.grad_norm) for o in outcomes] == [(True, 1), (False, math.inf), (True, 3)]
    assert param.item() == -4


@ours_and_foreign
@pytest.mark.parametrize("gradient", [1.0, math.inf])
def test_a_scheduler_does_not_warn_of_a_missing_step(backend, library, gradient):
    optimizer = library.SGD([parameter(grad=gradient)])
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    guarded_step(optimizer)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        scheduler.step()


# Refusals


def test_an_outcome_has_no_truth_value(backend):
    with pytest.raises(TypeError, match=r"\.applied"):
        bool(guarded_step(surestep.SGD([parameter(grad=1.0)])))


@pytest.mark.parametrize("argument", ["clip_norm", "clip_value", "norm_type", "loss_scale"])
@pytest.mark.parametrize("value", [0, -1.0, math.nan, "1", True, torch.ones(2)], ids=str)
def test_a_bad_argument_is_refused_by_name(argument, value):
    param = parameter(grad=1.0)
    with pytest.raises(ValueError, match=argument):
        guarded_step(surestep.SGD([param]), **{argument: value})
    assert param.item() == 0


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        (lambda p: torch.optim.LBFGS([p]), "LBFGS needs a closure"),
        (lambda p: [], "at least one"),
        (lambda p: nn.Linear(1, 1), "Linear"),
        (lambda p: [surestep.SGD([p]), torch.optim.SGD([p])], "twice"),
        (lambda p: [surestep.SGD([p])] * 2, "twice"),
    ],
)
def test_what_cannot_share_an_update_is_refused(optimizer, message):
    with pytest.raises(ValueError, match=message):
        guarded_step(optimizer(parameter(grad=1.0)))


def test_a_refusal_by_the_last_optimizer_comes_before_the_first_has_stepped(backend):
    a, b, table = parameter(grad=1.0), parameter(grad=1.0), parameter([0.0])
    table.grad = torch.ones(1).to_sparse()
    with pytest.raises(RuntimeError, match="sparse"):
        guarded_step([torch.optim.SGD([a]), surestep.SGD([b]), surestep.Adam([table])])
    assert (a.item(), b.item()) == (0, 0)


# Beside the rest of torch


def test_the_step_of_a_subclass_is_called_and_obeys_the_decision(backend):
    class Counting(surestep.SGD):
        calls = 0

        def step(self, closure=None):
            self.calls += 1
            return super().step(closure)

    param = parameter(grad=8.0)
    optimizer = Counting([param], lr=1)
    guarded_step(optimizer, loss_scale=4)
    assert (optimizer.calls, param.item()) == (1, -2)
    param.grad.fill_(math.nan)
    guarded_step(optimizer)
    assert param.item() == -2


def test_a_step_hook_may_move_a_parameter_and_change_the_rate(backend):
    param = parameter([0.0], grad=[8.0])
    optimizer, old = surestep.SGD([param], lr=1), param.data

    def hook(*_):
        param.data, optimizer.param_groups[0]["lr"] = old.clone(), 0.5

    optimizer.register_step_pre_hook(hook)
    guarded_step(optimizer, loss_scale=4)
    assert (param.item(), old.item()) == (-1, 0)


@every_optimizer
@pytest.mark.parametrize("options", [{}, {"fused": True}], ids=str)
def test_our_optimizers_are_plain_ones_to_gradscaler(backend, kind, options):
    if kind.ours is surestep.RMSprop and "fused" in options:
        pytest.skip("torch has no fused RMSprop")
    params, others = twins(shapes=[(5,)])
    ours, theirs = kind.ours(params, lr=0.1, **options), kind.stock(others, 0.1)
    assert not getattr(ours, "_step_supports_amp_scaling", False)
    for optimizer in ours, theirs:
        (param,) = listed(optimizer)
        scaler = torch.amp.GradScaler(param.device.type, init_scale=8)
        for factor in 1, math.inf, 3:
            optimizer.zero_grad()
            scaler.scale(param.square().sum() * factor).backward()
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 4
    assert_trained_alike(ours, theirs)


def test_an_enclosing_autocast_region_sees_a_foreign_update(backend):
    layer = nn.Linear(1, 1, bias=False)
    nn.init.ones_(layer.weight)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.5)
    with torch.autocast(layer.weight.device.type, torch.bfloat16):
        for _ in range(2):
            optimizer.zero_grad()
            (layer(torch.ones(1, 1)).square().sum() / 2).backward()
            guarded_step(optimizer)
    assert layer.weight.item() == 0.25


@pytest.mark.slow
@pytest.mark.parametrize("guarded", [False, True], ids=["step", "guarded_step"])
def test_an_update_inside_a_compiled_function_is_the_eager_one(backend, guarded):
    params, others = twins(shapes=[(5,)])
    ours, theirs = surestep.AdamW(params, lr=0.1), torch.optim.AdamW(others, lr=0.1)

    def iteration(param, update):
        param.grad = None
        param.square().sum().backward()
        update()
        return param * 2

    torch.compiler.reset()
    compiled = torch.compile(iteration, backend="aot_eager")
    for _ in range(3):
        doubled = compiled(*params, partial(guarded_step, ours, clip_norm=1) if guarded else ours.step)
        expected = iteration(*others, partial(torchs_step, theirs, clip_norm=1 if guarded else None))
        torch.testing.assert_close(doubled, expected)
