import copy
import inspect
import math
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import surestep
from surestep.optim.muon import rounds
from tests.support import fake_gpu, layouts, stand_in
from tests.support.muon import error, orthogonalized, trained

FP32 = {"lr": 0.1, "ns_dtype": torch.float32}


def matrices(*shapes, dtype=torch.float32):
    return [nn.Parameter(torch.randn(shape).to(dtype)) for shape in shapes]


def drawn(params, count=3):
    return [[torch.randn_like(param) for param in params] for _ in range(count)]


def train(optimizer, gradients, **guard):
    params = [param for group in optimizer.param_groups for param in group["params"]]
    for each in gradients:
        for param, gradient in zip(params, each, strict=True):
            param.grad = None if gradient is None else gradient.clone()
        outcome = surestep.guarded_step(optimizer, **guard)
    return outcome


def assert_follows_float64(params, tolerance=1e-4, **options):
    starts, gradients = [param.detach().clone() for param in params], drawn(params)
    train(surestep.Muon(params, **FP32, **options), gradients)
    for param, start, own in zip(params, starts, zip(*gradients, strict=True), strict=True):
        assert error(param, trained(start, own, **options), start) < tolerance


@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        ([(8, 8), (24, 8), (8, 8), (8, 24), (1, 5)], {}),
        ([(12, 4), (4, 12)], {"nesterov": False, "momentum": 0.5, "adjust_lr_fn": "spectral_unclamped"}),
        ([(6, 4, 3, 3), (20, 2, 3)], {"adjust_lr_fn": "match_rms_adamw", "weight_decay": 0}),
        ([(24, 4), (6, 2, 3)], {"split": 3}),
        ([(16, 4)], {"split": [12, 2, 2]}),
        ([(3, 12, 4), (2, 2, 4, 6), (4, 4)], {"stacked": True, "split": 2}),
    ],
    ids=str,
)
def test_the_update_is_that_of_float64(backend, shapes, options):
    assert_follows_float64(matrices(*shapes), **options)


def test_any_memory_order_and_float64_give_the_same(backend):
    kernel = torch.randn(6, 4, 3, 3).to(memory_format=torch.channels_last)
    tensors = kernel, torch.randn(5, 12).T, torch.randn(6, 10)[:, ::2], torch.randn(6, 9, dtype=torch.float64)
    assert_follows_float64(list(map(nn.Parameter, tensors)), split=2)


@given(
    st.lists(st.tuples(*[st.integers(1, 3)] * 3), min_size=1, max_size=6), st.integers(1, 400), st.booleans()
)
def test_the_size_of_a_round_changes_nothing(shapes, size, stacked):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rounds, "ROUND", size)
        patch.setattr(rounds, "_CPU_BATCH", size)
        assert_follows_float64(matrices(*[(a, 2 * b, 3 * c) for a, b, c in shapes]), 1e-3, stacked=stacked)


def test_the_scratch_memory_is_bounded_and_kept(monkeypatch):
    monkeypatch.setattr(rounds, "ROUND", 256)
    seen, iterate = set(), rounds.orthogonalize_

    def noting(stack, *rest):
        seen.add((stack.untyped_storage().data_ptr(), stack.untyped_storage().nbytes(), len(stack)))
        iterate(stack, *rest)

    monkeypatch.setattr(rounds, "orthogonalize_", noting)
    assert_follows_float64(matrices(*[(8, 8)] * 20))
    assert [each[1:] for each in seen] == [(4 * 256, 4)]


def test_it_has_the_signature_and_the_results_of_torchs():
    ours, theirs = (
        [*inspect.signature(kind).parameters.values()] for kind in (surestep.Muon, torch.optim.Muon)
    )
    assert [(p.name, p.default) for p in ours[: len(theirs)]] == [(p.name, p.default) for p in theirs]
    params = matrices((16, 8))
    start, twins, gradients = params[0].detach().clone(), copy.deepcopy(params), drawn(params)
    optimizers = surestep.Muon(params, ns_dtype=torch.bfloat16), torch.optim.Muon(twins)
    for optimizer in optimizers:
        train(optimizer, gradients)
    assert error(params[0], twins[0], start) < 0.1  # two roundings in bf16
    found, wanted = (optimizer.state_dict()["state"][0] for optimizer in optimizers)
    assert (found.pop("step"), found.keys()) == (3, wanted.keys())
    torch.testing.assert_close(found, wanted)


def test_torchs_state_loads_and_the_options_that_it_lacks_stay(backend):
    params = matrices((8, 4))
    theirs, gradients = torch.optim.Muon(params, lr=0.0, momentum=0.5), drawn(params)
    start = params[0].detach().clone()
    train(theirs, gradients[:2])
    theirs.param_groups[0]["lr"] = 0.1
    ours = surestep.Muon(params, split=2, ns_dtype="fp32")
    ours.load_state_dict(theirs.state_dict())
    train(ours, gradients[2:])
    own = [each[0] for each in gradients]
    change = trained(start, own, momentum=0.5, split=2) - 0.99 * trained(
        start, own[:2], momentum=0.5, split=2
    )
    assert error(params[0], 0.99 * start + change, start) < 1e-4
    with pytest.raises(ValueError, match="no 'ns_steps'"):
        ours.load_state_dict(torch.optim.SGD(params, momentum=0.9).state_dict())


def test_a_group_with_its_own_number_of_steps_loads():
    group = {"params": matrices((4, 4)), "ns_steps": 4, "ns_coefficients": [(3.0, -4.0, 2.0)] * 4}
    optimizer = surestep.Muon(group["params"])
    optimizer.load_state_dict(surestep.Muon([group]).state_dict())
    assert optimizer.param_groups[0]["ns_steps"] == 4


def test_an_adamw_group_is_adamw_bit_for_bit(backend):
    params = matrices((4, 4), (5,), (3, 3))
    twins, gradients = copy.deepcopy(params[1:]), drawn(params)
    train(
        surestep.Muon([{"params": params[:1]}, {"params": params[1:], "use_muon": False}], **FP32), gradients
    )
    train(surestep.AdamW(twins, 0.1, (0.9, 0.95), weight_decay=0.1), [each[1:] for each in gradients])
    torch.testing.assert_close(params[1:], twins, rtol=0, atol=0)


def test_the_gradient_is_unscaled_and_clipped_before_the_momentum(backend):
    (param,) = matrices((6, 10))
    start, true = param.detach().clone(), [torch.randn(6, 10) * size for size in (100, 0.001, 1)]
    train(
        surestep.Muon([param], **FP32),
        [[64 * g] for g in true],
        clip_value=0.01,
        clip_norm=0.03,
        loss_scale=64,
    )
    clamped = [g.clamp(-0.01, 0.01) for g in true]
    assert error(param, trained(start, [g * min(1, 0.03 / g.norm()) for g in clamped]), start) < 1e-4


def test_options_and_gradients_may_change_between_updates(backend):
    params = matrices((4, 6), (4, 6))
    optimizer = surestep.Muon(params, momentum=0, weight_decay=0, **FP32)
    train(optimizer, drawn(params, 1))
    steps = [(2.0, -1.5, 0.5), (1.5, -0.5, 0.0)]
    for change in {"lr": torch.tensor(0.5)}, {"ns_coefficients": steps, "ns_steps": 2}:
        optimizer.param_groups[0].update(change)
        before, gradient = copy.deepcopy(params), torch.randn(4, 6)
        train(optimizer, [[None, gradient]])
        wanted = orthogonalized(gradient, steps) if "ns_steps" in change else orthogonalized(gradient)
        assert error(before[1] - params[1], 0.5 * wanted) < 1e-4
        assert torch.equal(params[0], before[0])
    assert [int(optimizer.state[param]["step"]) for param in params] == [1, 3]


def in_layout(layout):
    torch.manual_seed(1)
    params = matrices((16, 40), (16, 40), dtype=torch.bfloat16)
    return params, surestep.Muon(params, **FP32, **layouts.options(layout))


@layouts.every(layouts.LAYOUTS)
def test_every_layout_follows_float64_skips_whole_and_resumes_exactly(backend, layout):
    params, optimizer = in_layout(layout)
    start, gradients = params[1].detach().clone(), drawn(params, 4)
    train(optimizer, gradients[:2])
    saved = copy.deepcopy([params, optimizer.state_dict()])
    pickled = pickle.dumps(optimizer)
    assert not train(optimizer, [[gradients[0][0], gradients[0][1] * math.inf]]).applied
    torch.testing.assert_close(
        [params, optimizer.state_dict()["state"]], [saved[0], saved[1]["state"]], rtol=0, atol=0
    )

    loaded = surestep.Muon(saved[0], **layouts.options(layout))
    loaded.load_state_dict(saved[1])
    for each in optimizer, loaded, pickle.loads(pickled):
        train(each, gradients[2:])
        torch.testing.assert_close(each.param_groups[0]["params"], params, rtol=0, atol=0)
    state = optimizer.state_dict()["state"][1]
    tolerance = 0.15 if layout[0] == "none" else 0.05 if layout[1] == "int8" else 1e-4
    wanted = trained(start, [each[1] for each in gradients])
    assert error(state.get("master", params[1]), wanted, start) < tolerance
    assert state["step"] == 4


def whole_model(device="cpu", seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 12), nn.Tanh(), nn.Linear(12, 2)).to(device)
    optimizer = surestep.Muon(surestep.groups.muon(model, 0.1), **FP32)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    return surestep.Stepper(
        model, optimizer, precision="bf16-true", accumulate=2, clip_norm=0.5, scheduler=schedule
    )


def feed(stepper, batches):
    for batch in batches:
        with stepper.forward():
            loss = stepper._core.model(batch.bfloat16()).float().square().mean()
        stepper.step(loss)


def test_a_stepper_resumes_exactly_from_inside_a_window(tmp_path):
    first, second, batches = whole_model(), whole_model(seed=1), torch.randn(8, 3, 4)
    feed(first, batches[:3])
    surestep.save(tmp_path / "run.pt", first)
    surestep.load(tmp_path / "run.pt", second)
    for stepper in first, second:
        feed(stepper, batches[3:])
    torch.testing.assert_close(first.fp32_weights(), second.fp32_weights(), rtol=0, atol=0)


def test_a_skip_that_only_the_device_knows_of_leaves_no_trace():
    with stand_in.accelerator():
        first, second, batches = whole_model(), whole_model(), torch.randn(4, 3, 4)
        feed(first, batches)
        feed(second, [*batches[:2], *batches[:2] * math.nan, *batches[2:]])
        torch.testing.assert_close(first.fp32_weights(), second.fp32_weights(), rtol=0, atol=0)


def test_the_host_never_waits(gpu, no_waiting):
    params = [nn.Parameter(torch.randn(shape, device=gpu)) for shape in ((4, 12), (3,))]
    groups = [{"params": params[:1]}, {"params": params[1:], "use_muon": False}]
    optimizer = surestep.Muon(groups, lr=torch.tensor(0.1, device=gpu), ns_dtype="fp32")
    start, (first, last) = params[0].detach().clone(), drawn(params, 2)
    for gradients in first, [each * math.nan for each in first], last:
        with no_waiting():
            train(optimizer, [gradients])
    assert error(params[0], trained(start, [first[0], last[0]]), start) < 1e-4


def test_only_transfers_cross_to_a_device_that_is_not_the_cpu():
    with fake_gpu.unreadable() as device:
        stepper, batches = whole_model(device), torch.randn(4, 3, 4).to(device)
        with fake_gpu.Crossings():
            feed(stepper, batches)
        assert stepper.updates == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split": 4}, "does not divide up the 6 rows of w"),
        ({"split": [4, 4]}, "does not divide up the 6 rows of w"),
        ({"split": 0}, "split=0"),
        ({"split": True}, "split=True"),
        ({"ns_coefficients": (1, 2)}, "must be three numbers"),
        ({"ns_coefficients": "polar"}, "must be three numbers"),
        ({"ns_coefficients": "polar_express", "ns_steps": 3}, "set ns_steps=5"),
        ({"ns_steps": 100}, "ns_steps=100"),
        ({"ns_dtype": torch.int8}, "ns_dtype=torch.int8"),
        ({"adjust_lr_fn": "rms"}, "adjust_lr_fn='rms'"),
        ({"adam_betas": (0.9, 1)}, r"adam_betas\[1\]"),
        ({"betas": (0.9, 0.99)}, "adam_betas for its AdamW groups"),
        ({"use_muon": False, "eps": 1e-10}, "set adam_eps"),
        ({"maximize": True}, "no such option"),
        ({"momentum": -1}, "momentum=-1"),
        ({"params": [("w", torch.zeros(3))]}, r"w has shape \(3,\).*use_muon=False"),
        ({"params": [("w", torch.zeros(3, 3, dtype=torch.cfloat))]}, "w is complex"),
    ],
)
def test_a_bad_group_is_refused_and_not_added(options, message):
    optimizer = surestep.Muon([("first", torch.zeros(2, 2))])
    with pytest.raises(ValueError, match=message):
        optimizer.add_param_group({"params": [("w", torch.zeros(6, 2))], **options})
    assert len(optimizer.param_groups) == 1


def test_a_bad_edit_is_refused_before_anything_moves():
    params = matrices((4, 4), (6, 4))
    optimizer, before = surestep.Muon(params), copy.deepcopy(params)
    optimizer.param_groups[0]["split"] = 4
    with pytest.raises(ValueError, match="split=4"):
        train(optimizer, drawn(params))
    torch.testing.assert_close(params, before, rtol=0, atol=0)


@pytest.mark.parametrize("precision", ["fp32", "bf16-true"])
def test_a_weight_average_sees_each_final_weight_once(backend, monkeypatch, precision):
    monkeypatch.setattr(rounds, "ROUND", 1)
    model = nn.Sequential(nn.Linear(4, 12), nn.Linear(12, 4), nn.Linear(4, 2))
    optimizer = surestep.Muon(surestep.groups.muon(model, 0.1), **FP32)
    stepper = surestep.Stepper(model, optimizer, precision=precision, ema=0.75)
    wanted = {name: value.double() for name, value in stepper.fp32_weights().items()}
    for factor in 1, math.nan, 1, 1:
        if stepper.step(model(torch.randn(3, 4).to(model[0].weight)).sum() * factor).applied:
            wanted = {
                name: wanted[name].lerp(now.double(), 0.25) for name, now in stepper.fp32_weights().items()
            }
    torch.testing.assert_close(
        stepper.fp32_weights(ema=True), wanted, check_dtype=False, rtol=1e-6, atol=1e-6
    )
