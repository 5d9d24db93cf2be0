"""Apex's optimizers that have rules of their own, or a namesake in torch, against formulas in float64."""

import copy
import inspect
import math
import pickle
from collections import defaultdict

import pytest
import torch

import surestep
from surestep.integrations.apex import amp, contrib
from surestep.integrations.apex import optimizers as apex
from tests.support.apex import fresh_amp, uncompiled, update  # noqa: F401
from tests.support.fake_gpu import deferring, unreadable
from tests.support.steppers import INF, Point
from tests.support.tensors import (
    assert_same,
    assert_trained_alike,
    full_values,
    listed,
    parameter,
    snapshot,
    train,
    twins,
)

# Each formula gets a weight, its gradient, its state, its options and the step. `norm` is the norm of all
# the gradients, and `own` that of the group's. It returns the new weight.


def moments(s, g, b1, b2, share=None):
    s["m"], s["v"] = b1 * s["m"] + (share or 1 - b1) * g, b2 * s["v"] + (1 - b2) * g * g
    return s["m"], s["v"]


def lamb(w, g, s, o, t, norm, own):
    (b1, b2), decay, decoupled = o["betas"], o["weight_decay"], o["adam_w_mode"]
    g = g / max(1, norm / (o["max_grad_norm"] or INF)) + (0 if decoupled else decay * w)
    m, v = moments(s, g, b1, b2, None if o["grad_averaging"] else 1)
    if o["bias_correction"]:
        m, v = m / (1 - b1**t), v / (1 - b2**t)
    u = m / (v.sqrt() + o["eps"]) + (decay * w if decoupled else 0)
    adapts = (decay or o["use_nvlamb"]) and w.any() and u.any()
    return w - o["lr"] * (w.norm() / u.norm() if adapts else 1) * u


def novograd(w, g, s, o, t, norm, own):
    (b1, b2), decay = o["betas"], o["weight_decay"]
    if t == 1 and not o["init_zero"]:
        s["v"] = g.square().sum()
    s["v"] = b2 * s["v"] + (1 - b2) * g.square().sum()
    c1, c2 = (1 - b1**t, 1 - b2**t) if o["bias_correction"] else (1, 1)
    size, share = (s["v"] / c2).sqrt() + o["eps"], 1 - b1 if o["grad_averaging"] else 1
    s["m"] = b1 * s["m"] + share * (g / size + decay * w if o["reg_inside_moment"] else g)
    return w - o["lr"] * (s["m"] / c1 if o["reg_inside_moment"] else s["m"] / c1 / size + decay * w)


def early_adam(w, g, s, o, t, norm, own):
    (b1, b2), eps = o["betas"], o["eps"]
    m, v = moments(s, g / max(1, (own + 1e-6) / (o["max_grad_norm"] or INF)), b1, b2)
    rate = o["lr"] * (math.sqrt(1 - b2**t) / (1 - b1**t) if o["bias_correction"] else 1)
    return w - rate * (
        m / ((v + eps).sqrt() if o["eps_inside_sqrt"] else v.sqrt() + eps) + o["weight_decay"] * w
    )


def adagrad(w, g, s, o, t, norm, own):
    before, after = (0, o["weight_decay"]) if o["adagrad_w_mode"] else (o["weight_decay"], 0)
    g = g + before * w
    s["v"] = s["v"] + g * g
    return w - o["lr"] * (g / (s["v"].sqrt() + o["eps"]) + after * w)


def npu_lamb(w, g, s, o, t, norm, own):
    m, v = moments(s, g / max(1, norm * o["use_global_grad_norm"]), *o["betas"])
    u = m / (v.sqrt() + o["eps"]) + o["weight_decay"] * w
    adapts = not o["adam"] and w.any() and u.any()
    return w - o["lr"] * (min(w.norm(), 10) / u.norm() if adapts else 1) * u


def bert_adam(w, g, s, o, t, norm, own):
    m, v = moments(s, g / max(1, norm * (o["max_grad_norm"] > 0)), o["b1"], o["b2"])
    x, warmup = (t - 1) / o["t_total"], o["warmup"]
    later = {"linear": max(1 - x, 0) / (1 - warmup), "constant": 1, "poly": math.sqrt(max(1 - x, 0))}
    factor = 1 if o["t_total"] == -1 else x / warmup if x < warmup else later[o["schedule"][7:]]
    return w - o["lr"] * factor * (m / (v.sqrt() + o["e"]) + o["weight_decay"] * w)


def rmsprop_tf(w, g, s, o, t, norm, own):
    decay, lr = o["weight_decay"], o["lr"]
    w, g = (w - decay * w, g) if o["decoupled_decay"] else (w, g + decay * w)
    m, v = moments(s, g, o["alpha"], o["alpha"])
    inner, outer = (lr, 1) if o["lr_in_momentum"] else (1, lr)
    s["u"] = o["momentum"] * s["u"] + inner * g / (v - o["centered"] * m * m + o["eps"]).sqrt()
    return w - outer * s["u"]


ADAM, BOTH = {"lr": 0.1, "betas": (0.8, 0.9), "eps": 0.01}, [False, True]

# The optimizer, its formula, its fixed options, and those that are varied.
RULES = {
    "FusedLAMB": (
        lamb,
        ADAM,
        dict.fromkeys(["bias_correction", "adam_w_mode", "grad_averaging", "use_nvlamb"], BOTH)
        | {"max_grad_norm": [0, 3.0]},
    ),
    "FusedNovoGrad": (
        novograd,
        ADAM,
        dict.fromkeys(["bias_correction", "reg_inside_moment", "grad_averaging", "init_zero"], BOTH),
    ),
    "FusedAdam": (
        early_adam,
        ADAM,
        {"bias_correction": BOTH, "eps_inside_sqrt": BOTH, "max_grad_norm": [0, 3.0]},
    ),
    "FusedAdagrad": (adagrad, {"lr": 0.1, "eps": 0.01}, {"adagrad_w_mode": BOTH}),
    "NpuFusedLamb": (npu_lamb, ADAM, {"adam": BOTH[::-1], "use_global_grad_norm": BOTH}),
    "NpuFusedBertAdam": (
        bert_adam,
        {"lr": 0.1, "b1": 0.8, "b2": 0.9, "e": 0.01},
        {
            "schedule": ["warmup_constant", "warmup_poly", "warmup_linear"],
            "warmup": [-1, 0, 0.4],
            "t_total": [-1, 4],
            "max_grad_norm": [5],
        },
    ),
    "NpuFusedRMSpropTF": (
        rmsprop_tf,
        {"lr": 0.1, "alpha": 0.8, "eps": 0.01},
        dict.fromkeys(["centered", "decoupled_decay", "lr_in_momentum"], BOTH) | {"momentum": [0, 0.5]},
    ),
}
rules = pytest.mark.parametrize("name", RULES)


def combinations(name):
    """The first value of every option; then the last of each, with one at a time set otherwise, and none."""
    _, fixed, varied = RULES[name]
    first, last = (fixed | {key: values[at] for key, values in varied.items()} for at in (0, -1))
    return [first, *(last | {key: value} for key in varied for value in varied[key][:-1]), last]


def built(name, options=None, dtype=torch.float32):
    """Two groups, with a weight above a norm of 10, one of zeros, and one of another dtype."""
    torch.manual_seed(0)
    first = [parameter((torch.randn(5, 7) * 3).tolist(), dtype), parameter([0.0, 0.0])]
    second = [parameter(torch.randn(20).tolist()), parameter(0.5, dtype)]
    groups = [{"params": first, "weight_decay": 0.2}, {"params": second, "weight_decay": 0.0}]
    return getattr(apex, name)(groups, **(options or combinations(name)[-1]))


def check_formula(
    name, options, dtype=torch.float32, step=lambda optimizer: optimizer.step(), edit=lambda g: g
):
    optimizer, formula = built(name, options, dtype), RULES[name][0]
    weights = {param: param.detach().double() for param in listed(optimizer)}
    states = {param: defaultdict(int) for param in weights}
    for t, size in enumerate([1, 0.01, 2, 1, 0.1, 1], 1):  # some are clipped, and some are not
        for param in weights:
            param.grad = torch.randn_like(param) * size
        gradients = {param: edit(param.grad.double()) for param in weights}
        owns = [
            math.hypot(*(gradients[p].norm() for p in group["params"])) for group in optimizer.param_groups
        ]
        for group, own in zip(optimizer.param_groups, owns, strict=True):
            for p in group["params"]:
                given = options | {"weight_decay": group["weight_decay"]}
                weights[p] = formula(weights[p], gradients[p], states[p], given, t, math.hypot(*owns), own)
        step(optimizer)
    expected = [weight.float() for weight in weights.values()]
    torch.testing.assert_close(full_values(optimizer), expected, msg=lambda text: f"{options}: {text}")


@rules
def test_each_option_follows_the_formula(name):
    for options in combinations(name):
        check_formula(name, options)


def test_the_kernels_follow_the_formula_of_a_rule_that_clips(backend):
    check_formula("NpuFusedBertAdam", combinations("NpuFusedBertAdam")[-1])


@rules
def test_its_own_clip_comes_after_the_guards_unscaling_and_clip(name):
    def step(optimizer):
        surestep.guarded_step(optimizer, loss_scale=0.5, clip_value=1.5)

    with deferring():
        check_formula(name, combinations(name)[-1], torch.float16, step, lambda g: (2 * g).clamp(-1.5, 1.5))


def test_the_own_clip_reads_nothing_from_the_device(monkeypatch):
    monkeypatch.delenv("SURESTEP_BACKEND")
    with unreadable() as device:
        params = [
            torch.nn.Parameter(torch.empty(3, device=device, dtype=each)) for each in (torch.half, None)
        ]
        for param in params:
            param.grad = torch.empty_like(param)
        optimizer = apex.FusedLAMB(params)
        surestep.guarded_step(optimizer)  # a read of a meta tensor would raise
        assert all(optimizer.state[param]["exp_avg"].is_meta for param in params)


def random_step(optimizer, seed):
    torch.manual_seed(seed)
    for param in listed(optimizer):
        param.grad = torch.randn_like(param)
    optimizer.step()


@rules
def test_a_skip_moves_nothing_and_a_checkpoint_or_a_pickle_goes_on_exactly(name):
    optimizer, loaded = built(name, dtype=torch.float16), built(name, dtype=torch.float16)
    for seed in range(2):
        random_step(optimizer, seed)
    before = snapshot(optimizer)
    listed(optimizer)[1].grad[0] = INF
    assert not surestep.guarded_step(optimizer).applied
    assert_same(snapshot(optimizer), before)
    loaded.load_state_dict(optimizer.state_dict())
    for param, other in zip(listed(loaded), listed(optimizer), strict=True):
        param.data.copy_(other)
    copies = optimizer, loaded, pickle.loads(pickle.dumps(optimizer))
    for each in copies:
        random_step(each, 2)
        assert_same(snapshot(each), snapshot(optimizer))


@rules
def test_under_amp_and_under_a_stepper_with_an_average_it_makes_the_plain_update(name, tmp_path):
    def made():
        model = Point(w=[1, 2], b=3)
        return model, getattr(apex, name)(model.parameters(), **combinations(name)[-1])

    (plain, by_hand), (model, optimizer) = made(), amp.initialize(*made(), opt_level="O2", loss_scale=8)
    for step in range(3):
        other, its = made()
        stepper = surestep.Stepper(other, its, ema=0.0)
        if step:
            surestep.load(tmp_path / "run.pt", stepper)
        by_hand.zero_grad()
        plain([4, step], b=-2).backward()
        by_hand.step()
        update(model([4, step], b=-2), optimizer)
        stepper.step(other([4, step], b=-2))
        surestep.save(tmp_path / "run.pt", stepper)
    assert_trained_alike(optimizer, by_hand)
    torch.testing.assert_close(stepper.fp32_weights(ema=True), dict(plain.state_dict()))


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("SGD", (0.1, 0.9, 0.3, 0.1)),
        ("SGD", (0.1, 0.9, 0, 0.1, True)),
        ("Adam", (0.1, (0.8, 0.9), 0.01, 0.1, True)),
        ("Adam", ()),
        ("RMSprop", (0.1, 0.8, 0.01, 0.1, 0.5, True)),
        ("RMSprop", ()),
        ("Adadelta", (0.5, 0.8, 0.01, 0.1)),
        ("Adadelta", ()),
    ],
)
def test_ascends_namesakes_equal_torchs_and_load_the_originals_checkpoints(name, arguments):
    params, others = twins()
    kind = getattr(apex, f"NpuFused{name}")
    ours, theirs = kind(params, *arguments), getattr(torch.optim, name)(others, *arguments)
    train(ours, theirs)
    saved, keys = copy.deepcopy(theirs.state_dict()), inspect.signature(kind).parameters
    saved["param_groups"] = [{key: value for key, value in saved["param_groups"][0].items() if key in keys}]
    for entry in saved["state"].values():
        entry |= {key: int(entry[key]) for key in entry.keys() & {"step"}}
    ours = kind(params, 7.0)
    ours.load_state_dict(saved)
    train(ours, theirs)
    assert_trained_alike(ours, theirs)
    assert ours.is_npu_fused_optimizer


@pytest.mark.parametrize("name", ["FusedLAMB", "FusedNovoGrad"])
def test_what_nvidia_keeps_in_its_groups_is_saved_there_and_loaded_from_there(name):
    optimizer, loaded = built(name), built(name)
    for seed in range(2):
        random_step(optimizer, seed)
    saved = copy.deepcopy(optimizer.state_dict())
    assert [group["step"] for group in saved["param_groups"]] == [2, 2]
    for entry in saved["state"].values():
        del entry["step"]
        if name == "FusedNovoGrad":
            del entry["exp_avg_sq"]
    loaded.load_state_dict(saved)
    assert_same(loaded.state_dict(), optimizer.state_dict())


def test_novograds_saved_norms_are_of_the_half_parameters_and_then_of_the_others():
    params = [parameter(), parameter(dtype=torch.float16), parameter(), parameter()]
    optimizer = apex.FusedNovoGrad(params)
    state = {at: {"exp_avg": params[at].detach()} for at in (0, 1, 3)}
    group = {"init_zero": False, "step": 1, "params": [0, 1, 2, 3]}
    norms = [torch.tensor([5.0]), torch.tensor([6.0, 7.0])]
    with pytest.raises(ValueError, match="2 norms for 1"):
        optimizer.load_state_dict({"state": state, "param_groups": [group | {"exp_avg_sq": norms[::-1]}]})
    optimizer.load_state_dict({"state": state, "param_groups": [group | {"exp_avg_sq": norms}]})
    assert [optimizer.state[params[at]]["exp_avg_sq"] for at in state] == [6, 5, 7]


@pytest.mark.parametrize("kind", [apex.FusedSGD, apex.NpuFusedSGD, apex.NpuFusedBertAdam])
def test_the_rates_may_come_from_the_groups_alone(kind):
    optimizer = pickle.loads(pickle.dumps(kind([{"params": [parameter()], "lr": 0.25}])))
    optimizer.load_state_dict(optimizer.state_dict())
    assert optimizer.param_groups[0]["lr"] == 0.25
    with pytest.raises(ValueError, match="lr: group 1 has none"):
        optimizer.add_param_group({"params": [parameter()]})
    with pytest.raises(ValueError, match="lr: group 0 has none"):
        kind([parameter()])


def test_only_the_old_arguments_choose_the_old_adam():
    assert type(apex.FusedAdam([parameter()], max_grad_norm=1.0)) is contrib.optimizers.FusedAdam
    assert type(apex.FusedAdam([parameter()])) is apex.FusedAdam
    assert "adam_w_mode" in inspect.signature(apex.FusedAdam).parameters


@pytest.mark.parametrize(
    ("name", "bad"),
    [
        ("FusedLAMB", {"amsgrad": True}),
        ("FusedLAMB", {"max_grad_norm": -1}),
        ("FusedLAMB", {"betas": (0.9, 1)}),
        ("FusedNovoGrad", {"norm_type": 0}),
        ("FusedAdagrad", {"eps": -1}),
        ("NpuFusedBertAdam", {"schedule": "warmup_cosine"}),
        ("NpuFusedBertAdam", {"warmup": 1}),
        ("NpuFusedBertAdam", {"t_total": 0}),
        ("NpuFusedAdadelta", {"rho": 1.5}),
    ],
)
def test_a_bad_option_is_named(name, bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        getattr(apex, name)([parameter()], lr=0.1, **bad)


def test_bert_adam_keeps_the_moments_of_ascends_checkpoint_which_counts_no_steps():
    optimizer = apex.NpuFusedBertAdam([param := parameter(grad=0.0)], 1.0, b1=0.5, b2=0.25)
    state = {0: {"step": 0, "exp_avg": torch.tensor(6.0), "exp_avg_sq": torch.tensor(4.0)}}
    optimizer.load_state_dict({"state": state, "param_groups": [{"b1": 0.5, "params": [0]}]})
    optimizer.load_state_dict(optimizer.state_dict())  # saved again before any update
    optimizer.step()
    assert param.item() == pytest.approx(-3, abs=1e-5)


def test_release_refuses_an_own_clip_and_takes_the_optimizer_without():
    model = Point(w=[3, 4])
    with pytest.raises(ValueError, match="own clip"):
        surestep.Stepper(model, apex.FusedLAMB(model.parameters()), release="exact")
    optimizer = apex.FusedLAMB(model.parameters(), lr=0.2, eps=0, max_grad_norm=0, adam_w_mode=False)
    surestep.Stepper(model, optimizer, release="exact").step(model([1, 1]))
    assert model.w.tolist() == pytest.approx([3 - 0.5**0.5, 4 - 0.5**0.5])
