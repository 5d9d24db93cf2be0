"""A rule that is written once runs on every back end as it does in float64, with all that AdamW has."""

import copy
import math
import pickle

import pytest
import torch
from torch import nn

import surestep
from surestep.kernels import reference_rules
from surestep.kernels.choice import backend_for
from tests.kernels.toy_rules import OPERATIONS, Float64, FourMoments, NoMoment, OneMoment, rule_of, toy
from tests.support.layouts import BF16, stepped
from tests.support.tensors import assert_same, full_values, listed, parameter, short, snapshot

every_toy = pytest.mark.parametrize("kind", [NoMoment, OneMoment, FourMoments])


def two_groups(kind, dtype=torch.float32, **options):
    """Whole blocks and tails. One group has decay, and so takes another branch than the other."""
    first, second = (nn.Parameter(torch.randn(size, dtype=dtype)) for size in (1061, 45))
    return kind([{"params": [first], "decay": 0.1}, {"params": [second], "lr": 0.3}], **options)


def draw_gradients(optimizer):
    for param in listed(optimizer):
        param.grad = torch.randn_like(param)


@every_toy
@pytest.mark.parametrize("dtype", [torch.float32, BF16], ids=short)
def test_a_rule_gives_what_its_code_gives_in_float64_under_a_clip_and_a_schedule(backend, kind, dtype):
    optimizer = two_groups(kind, dtype)
    exact = [Float64(optimizer, group) for group in optimizer.param_groups]
    for _ in range(3):
        draw_gradients(optimizer)
        norm = torch.cat([param.grad for param in listed(optimizer)]).double().norm().item()
        for each in exact:
            each.step(20 / norm)
        assert surestep.guarded_step(optimizer, clip_norm=20).applied
        optimizer.param_groups[0]["lr"] *= 0.5
    torch.testing.assert_close(full_values(optimizer), [each.weight.float() for each in exact])
    for each in exact:
        state = {key: x for key, x in optimizer.state[each.param].items() if key not in ("step", "master")}
        torch.testing.assert_close(state, {key: moment.float() for key, moment in each.state.items()})
    assert [table.shape.backend.name for table, _ in optimizer._prepare({}).tables] == [backend]


@every_toy
def test_a_skip_moves_nothing(backend, kind):
    optimizer = two_groups(kind)
    draw_gradients(optimizer)
    optimizer.step()
    before = snapshot(optimizer)
    listed(optimizer)[1].grad[-1] = math.nan
    assert not surestep.guarded_step(optimizer).applied
    assert_same(snapshot(optimizer), before)


def through_a_checkpoint(optimizer, path):
    fresh = two_groups(type(optimizer), BF16, master="split", moments="int8")
    saved, loaded = (surestep.Stepper(nn.ParameterList(listed(each)), each) for each in (optimizer, fresh))
    surestep.save(path, saved)
    surestep.load(path, loaded)
    return fresh


def through_a_state_dict(optimizer, path):
    fresh = copy.deepcopy(optimizer)
    fresh.state.clear()
    fresh.load_state_dict(optimizer.state_dict())
    return fresh


def through_a_pickle(optimizer, path):
    return pickle.loads(pickle.dumps(optimizer))


@every_toy
@pytest.mark.parametrize("resume", [through_a_checkpoint, through_a_state_dict, through_a_pickle])
def test_a_lean_layout_resumes_bit_for_bit(backend, tmp_path, kind, resume):
    optimizer = two_groups(kind, BF16, master="split", moments="int8")
    draw_gradients(optimizer)
    optimizer.step()
    resumed = resume(optimizer, tmp_path / "run.pt")
    for each in optimizer, resumed:
        torch.manual_seed(1)
        draw_gradients(each)
        each.step()
    assert_same(snapshot(resumed), snapshot(optimizer))


def test_a_moments_kind_picks_its_8_bit_format(backend):
    optimizer = two_groups(FourMoments, BF16, master="split", moments="int8")
    exact = Float64(optimizer, optimizer.param_groups[0])
    draw_gradients(optimizer)
    exact.step()
    optimizer.step()
    stored, decoded = optimizer.state[exact.param], optimizer.state_dict()["state"][0]
    for key, moment in exact.state.items():
        assert stored[key].dtype == (torch.uint8 if key in ("var", "peak") else torch.int8)
        floor = 2**-15 * moment.abs().max().item()
        torch.testing.assert_close(decoded[key], moment.float(), rtol=1 / 8, atol=floor)


def test_neither_padding_nor_a_negative_zero_raises_the_scale_of_a_block(backend):
    def update(weight, gradient, state, group, step):
        state["inverse"], state["product"] = 1 / gradient, weight * gradient
        return weight

    param = parameter([-0.0, 1.0, 2.0])
    optimizer = toy(update, inverse="signed", product="positive")([param], moments="int8")
    state = stepped(optimizer, [1.0, 2.0, 4.0])
    assert state["inverse"].tolist() == [1, 0.5, 0.25]
    assert state["product"].tolist() == pytest.approx([0, 2, 8], abs=2**-28)


def test_a_moment_has_memory_only_where_a_branch_touches_it(backend):
    optimizer = two_groups(FourMoments)
    optimizer.param_groups[1]["mode"] = "spare"
    plain, spare = listed(optimizer)
    before = spare.detach().clone()
    draw_gradients(optimizer)
    optimizer.step()
    assert optimizer.state[plain].keys() == {"step", "var", "mean", "peak", "old"}
    assert_same(optimizer.state[spare]["spare"], before)


def test_numbers_compile_nothing_and_a_branch_follows_its_option(backend):
    param = parameter([8.0], grad=[1.0])
    optimizer, formulas = NoMoment([param]), []
    exact = Float64(optimizer, optimizer.param_groups[0])
    for lr, decay in (0.1, 0), (2, 0.0), (torch.tensor(0.25), 0.5), (0.5, 0.25), (1.0, 0):
        optimizer.param_groups[0].update(lr=lr, decay=decay)
        exact.step()
        optimizer.step()
        formulas += [layout.formula for _, layout in optimizer._prepare({}).tables]
    assert param.item() == pytest.approx(exact.weight.item())
    assert list(map(formulas.index, formulas)) == [0, 0, 2, 2, 0]


def test_arithmetic_on_options_and_the_step_is_done_in_float64(backend):
    def update(weight, gradient, state, group, step):
        one = (math.exp(step) - math.e) * 2.0**20 + 1
        return gradient * ((1 - group["lr"] ** step) * 2.0**40 * one)

    param = parameter([0.0], grad=[1.0])
    toy(update)([param], lr=1 - 2.0**-40).step()  # in fp32 this rate is 1
    assert param.item() == pytest.approx(1)


def test_a_rule_needs_no_source_file_and_no_option(backend):
    cell = {}
    exec("from math import log\nupdate = lambda w, g, state, group, step: w - g * log(step + 1)", cell)
    param = parameter([0.0], grad=[1.0])
    toy(cell["update"])([param]).step()
    assert param.item() == pytest.approx(-math.log(2))
    assert cell["log"] is math.log and type(math.log) is type(math.floor)


@pytest.mark.parametrize("expressions", OPERATIONS.values(), ids=OPERATIONS)
def test_each_operation_is_torchs_also_for_zeros_infinities_and_nan(backend, expressions):
    values = torch.tensor([0.0, -0.0, 1.0, -1.0, 0.25, -2.5, 3.0, math.inf, -math.inf, math.nan])
    weight, gradient = torch.cartesian_prod(values, values).T.contiguous()
    param = nn.Parameter(weight)
    param.grad = gradient
    optimizer = rule_of(expressions)([param], a=1.5, b=-2)
    exact = Float64(optimizer, optimizer.param_groups[0])
    exact.step()
    optimizer.step()
    found = {key: optimizer.state[param][key] for key in expressions}
    torch.testing.assert_close(found, {key: x.float() for key, x in exact.state.items()}, equal_nan=True)


def test_a_rule_runs_on_what_only_the_reference_takes():
    """float64, complex numbers as pairs of real ones, and a sparse gradient."""

    class Sparse(OneMoment):
        _takes_sparse = True

    params = [nn.Parameter(torch.zeros(2, dtype=dtype)) for dtype in (torch.float64, torch.complex64)]
    params[0].grad = torch.tensor([0, 0.75], dtype=torch.float64).to_sparse()
    params[1].grad = torch.tensor([0.75j, -0.75])
    Sparse(params, lr=1).step()
    assert params[0].tolist() == pytest.approx([0, -0.6])
    assert params[1].tolist() == pytest.approx([-0.6j, 0.6])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("AdamW", {}),
        ("Adam", {"amsgrad": True, "maximize": True, "weight_decay": 0.1}),
        ("SGD", {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
        ("SGD", {"momentum": 0.9, "nesterov": True, "maximize": True}),
    ],
)
def test_adam_and_sgd_as_they_are_written_are_torchs(monkeypatch, name, options):
    monkeypatch.setattr(reference_rules, "BATCHED", {})
    param = nn.Parameter(torch.randn(9, dtype=torch.float64))
    twin = copy.deepcopy(param)
    ours = getattr(surestep, name)([param], lr=0.1, **options)
    theirs = getattr(torch.optim, name)([twin], lr=0.1, **options)
    for gradient in torch.randn(4, 9, dtype=torch.float64):
        param.grad, twin.grad = gradient, gradient.clone()
        ours.step()
        theirs.step()
    torch.testing.assert_close(param, twin, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("decay", [0.0, 0.5])
def test_a_weight_decay_in_a_tensor_is_not_read_by_the_host(backend, monkeypatch, decay):
    param = parameter([-math.inf if decay == 0 else 0.0, 4.0], grad=[0.0, 1.0])
    optimizer = surestep.SGD([param], lr=1, weight_decay=torch.tensor(decay))
    with monkeypatch.context() as patch:
        if backend_for(param.device).defers:
            for read in "__bool__", "__float__":
                patch.setattr(torch.Tensor, read, None)
        optimizer.step()
    assert param.tolist() == ([0, 1] if decay else [-math.inf, 3])


def test_groups_that_differ_in_a_number_being_zero_share_a_launch(backend):
    params = [parameter([1.0], grad=[1.0]) for _ in range(4)]
    optimizer = surestep.SGD(
        [{"params": [p], "weight_decay": at % 2 * at} for at, p in enumerate(params)], lr=1
    )
    optimizer.step()
    assert [param.item() for param in params] == [0, -1, 0, -3]
    assert len(optimizer._prepare({}).tables) == 1
