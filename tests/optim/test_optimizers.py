"""Every optimizer, option, back end and dtype against its namesake in stock torch."""

import inspect
import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.optim import lr_scheduler

import surestep
from tests.support.optimizers import (
    ADAM,
    ADAMW,
    OPTIMIZERS,
    RMSPROP,
    SGD,
    UNLISTED,
    every_optimizer,
    every_optimizer_and,
)
from tests.support.tensors import (
    DTYPES,
    HALF,
    assert_same,
    assert_trained_alike,
    full_values,
    give_gradients,
    listed,
    parameter,
    short,
    train,
    twins,
    twins_of,
)

VARIANTS = [
    ADAMW.variant(weight_decay=0.3, betas=(0.5, 0.8), eps=0.1),
    ADAMW.variant(amsgrad=True, betas=(0.9, 0.5)),
    ADAMW.variant(maximize=True, weight_decay=0.3),
    ADAM.variant(),
    ADAM.variant(weight_decay=0.3, betas=(0.0, 0.0), eps=0.01),
    ADAM.variant(weight_decay=0.3, decoupled_weight_decay=True),
    ADAM.variant(amsgrad=True, maximize=True, weight_decay=0.3, betas=(0.9, 0.5)),
    SGD.variant(),
    SGD.variant(weight_decay=0.3, maximize=True),
    SGD.variant(dampening=0.5),
    SGD.variant(momentum=0.9),
    SGD.variant(momentum=0.9, dampening=0.5, weight_decay=0.3),
    SGD.variant(momentum=0.9, nesterov=True, weight_decay=0.3, maximize=True),
]

every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=short)
every_half = pytest.mark.parametrize("dtype", HALF, ids=short)


def both(kind, params, others, **options):
    options = {"lr": 0.1, **options}
    return kind.make(params, **options), kind.make_stock(others, **options)


def test_every_public_optimizer_is_in_the_shared_list():
    public = [getattr(surestep, each) for each in surestep.__all__]
    classes = {each for each in public if inspect.isclass(each) and issubclass(each, torch.optim.Optimizer)}
    assert {kind.ours for kind in OPTIMIZERS} == classes - UNLISTED


@pytest.mark.independent_parameters
@every_dtype
@every_optimizer_and(*VARIANTS)
def test_weights_and_moments_are_torchs(backend, kind, dtype):
    params, others = twins(dtype)
    ours, theirs = both(kind, params, others)
    train(ours, theirs)
    assert_trained_alike(ours, theirs)
    for param, other in zip(params, others, strict=True):
        assert param.dtype == dtype
        for key, value in theirs.state[other].items():
            torch.testing.assert_close(ours.state[param][key], value, check_device=key != "step")


@settings(max_examples=12)
@given(
    kind=st.sampled_from([*OPTIMIZERS, *VARIANTS]),
    members=st.lists(st.tuples(st.integers(1, 70), st.sampled_from(DTYPES)), min_size=1, max_size=4),
    absent=st.sets(st.tuples(st.integers(0, 2), st.integers(0, 3))),
)
def test_any_mix_of_sizes_dtypes_rates_and_missing_gradients_is_torchs(backend, kind, members, absent):
    torch.manual_seed(0)
    params = [nn.Parameter(torch.randn(size, dtype=dtype)) for size, dtype in members]
    others = twins_of(params)
    ours, theirs = (
        make([{"params": p, "lr": 0.1 / (1 + k)} for k, p in enumerate(ps)])
        for make, ps in ((kind.make, params), (kind.make_stock, others))
    )
    for step in range(3):
        give_gradients(params, others)
        for at, (param, other) in enumerate(zip(params, others, strict=True)):
            if (step, at) in absent:
                param.grad = other.grad = None
        ours.step()
        theirs.step()
    assert_trained_alike(ours, theirs)


@every_optimizer
def test_a_tensor_of_several_chunks_is_updated_to_its_last_element(backend, kind):
    ours, theirs = both(kind, *twins(shapes=[(3,), (2 * 16384 + 19,), (5,)]))
    train(ours, theirs, steps=2)
    assert_trained_alike(ours, theirs)


@every_optimizer
def test_signature_and_defaults_are_torchs(kind):
    ours, theirs = (inspect.signature(each).parameters for each in (kind.ours, kind.stock))
    assert issubclass(kind.ours, torch.optim.Optimizer)
    for key, argument in theirs.items():
        assert (ours[key].default, ours[key].kind) == (argument.default, argument.kind), key
    positional = [[key for key, a in each.items() if a.kind != a.KEYWORD_ONLY] for each in (ours, theirs)]
    assert positional[0] == positional[1]
    assert ours["master"].default == ours["moments"].default == "fp32"


@pytest.mark.independent_parameters
@every_optimizer
@pytest.mark.parametrize("option", ["foreach", "fused", "capturable"])
def test_torchs_choice_of_implementation_is_accepted(backend, kind, option):
    if (kind, option) == (RMSPROP, "fused"):
        pytest.skip("torch has no fused RMSprop")
    params, others = twins()
    ours = kind.ours(params, lr=0.1, **{option: True})
    theirs = kind.stock(others, lr=0.1)
    train(ours, theirs, steps=1)
    assert_trained_alike(ours, theirs)


@pytest.mark.parametrize(
    ("kind", "option", "value"),
    [
        (ADAMW, "lr", -1.0),
        (ADAMW, "lr", float("nan")),
        (ADAMW, "lr", "1e-3"),
        (ADAMW, "lr", torch.ones(2)),
        (ADAMW, "eps", -1e-8),
        (ADAMW, "weight_decay", -0.1),
        (ADAMW, "betas", (1.0, 0.999)),
        (ADAMW, "betas", (0.9, -0.1)),
        (ADAMW, "betas", 0.9),
        (ADAM, "differentiable", True),
        (ADAM, "master", "fp64"),
        (ADAM, "moments", "fp8"),
        (SGD, "momentum", -0.9),
        (SGD, "dampening", "0.1"),
    ],
    ids=str,
)
def test_a_bad_option_is_refused_by_name_as_a_default_and_in_a_group(kind, option, value):
    with pytest.raises(ValueError, match=option):
        kind.ours([parameter()], **{option: value})
    with pytest.raises(ValueError, match=option):
        kind.ours([{"params": [parameter()], option: value}])


@pytest.mark.parametrize("options", [{}, {"momentum": 0.9, "dampening": 0.1}], ids=str)
def test_nesterov_needs_a_momentum_and_no_dampening(options):
    with pytest.raises(ValueError, match="nesterov"):
        surestep.SGD([parameter()], nesterov=True, **options)


@every_optimizer
def test_a_parameter_listed_twice_is_refused(kind):
    make, param = kind.ours, parameter()
    with pytest.raises(ValueError, match="twice"):
        make([param, param])
    with pytest.raises(ValueError, match="head twice"):
        make([("embedding", param), ("head", param)])
    with pytest.raises(ValueError, match="more than one"):
        make([{"params": [param]}, {"params": [param]}])


@every_optimizer
def test_the_callers_groups_and_gradients_are_not_changed(backend, kind):
    params, others = twins()
    group = {"params": params}
    ours, _ = both(kind, [group], others, maximize=True)
    give_gradients(params, others)
    ours.step()
    assert list(group) == ["params"]
    assert ours.param_groups[0]["params"] is not params
    assert_same([param.grad for param in params], [other.grad for other in others])


@every_optimizer
def test_a_closure_runs_once_with_autograd_on_and_its_loss_is_returned(backend, kind):
    for optimizer in (pair := both(kind, *twins())):
        losses = []

        def closure(optimizer=optimizer, losses=losses):
            losses.append(sum(param.square().sum() for param in listed(optimizer)))
            losses[-1].backward()
            return losses[-1]

        with torch.no_grad():
            assert optimizer.step(closure) is losses[0]
        assert len(losses) == 1
    assert_trained_alike(*pair)


@every_optimizer
@pytest.mark.parametrize("shape", [(), (1,)], ids=str)
def test_a_tensor_rate_is_read_at_every_step(backend, kind, shape):
    ours, theirs = both(kind, *twins(), lr=torch.full(shape, 0.125))
    theirs.param_groups[0]["lr"] = 0.125
    train(ours, theirs, steps=1)
    ours.param_groups[0]["lr"].fill_(0.5)
    theirs.param_groups[0]["lr"] = 0.5
    train(ours, theirs, steps=1)
    assert_trained_alike(ours, theirs)


def test_betas_may_be_tensors(backend):
    params, others = twins()
    ours = surestep.Adam(params, lr=0.1, betas=(torch.tensor(0.5), torch.tensor(0.75)))
    theirs = torch.optim.Adam(others, lr=0.1, betas=(0.5, 0.75))
    train(ours, theirs)
    assert_trained_alike(ours, theirs)


@every_optimizer
def test_named_parameters_keep_their_names(kind):
    model = nn.Linear(2, 2)
    ours = kind.ours(model.named_parameters())
    assert ours.state_dict()["param_groups"][0]["param_names"] == ["weight", "bias"]


@every_optimizer
def test_a_group_added_later_trains_with_its_own_options_and_step_count(backend, kind):
    ours, theirs = both(kind, *twins())
    train(ours, theirs, steps=1)
    for optimizer, params in zip((ours, theirs), twins(torch.bfloat16), strict=True):
        optimizer.add_param_group({"params": params, "lr": 0.3, "weight_decay": 0.2, "maximize": True})
    train(ours, theirs, steps=2)
    assert_trained_alike(ours, theirs)


def test_groups_may_differ_in_the_moments_that_they_keep(backend):
    for kind, options in (
        (ADAM.variant(weight_decay=0.1), {"amsgrad": True, "betas": (0.9, 0.5)}),
        (SGD, {"momentum": 0}),
    ):
        groups = [[{"params": ps[:1]}, {"params": ps[1:], **options}] for ps in twins()]
        ours, theirs = both(kind, *groups)
        train(ours, theirs)
        assert_trained_alike(ours, theirs)


def test_momentum_may_be_turned_on_and_off_between_steps(backend):
    ours, theirs = both(SGD, *twins())
    for momentum in 0, 0.9, 0.9, 0, 0.5:
        ours.param_groups[0]["momentum"] = theirs.param_groups[0]["momentum"] = momentum
        train(ours, theirs, steps=1)
    assert_trained_alike(ours, theirs)


@every_optimizer
def test_a_scheduler_moves_the_rate_and_the_momentum(backend, kind):
    ours, theirs = both(kind, *twins())
    schedulers = [lr_scheduler.OneCycleLR(each, max_lr=0.3, total_steps=8) for each in (ours, theirs)]
    for _ in range(4):
        train(ours, theirs, steps=1)
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            for scheduler in schedulers:
                scheduler.step()
    assert_trained_alike(ours, theirs)


@every_optimizer
@every_dtype
def test_a_parameter_without_a_gradient_is_left_alone_and_takes_no_moments(backend, kind, dtype):
    unused, used = parameter([1.0], dtype), parameter([1.0], dtype, grad=[1.0])
    optimizer = kind.make([unused, used], lr=0.1, weight_decay=0.1)
    optimizer.step()
    assert unused.item() == 1 and used.item() < 1
    assert not optimizer.state.get(unused)


@every_optimizer
def test_a_step_without_any_gradient_does_nothing(backend, kind):
    param = parameter([1.0])
    optimizer = kind.ours([param], weight_decay=0.1)
    optimizer.step()
    assert param.item() == 1 and optimizer.state_dict()["state"] == {}


def test_each_parameter_has_its_own_step_count(backend):
    a, b = parameter(grad=1.0), parameter()
    optimizer = surestep.Adam([a, b], lr=1)
    optimizer.step()
    b.grad = torch.ones_like(b)
    optimizer.step()
    assert (a.item(), b.item()) == pytest.approx((-2, -1))


def test_asking_for_the_state_does_not_count_as_a_step(backend):
    param = parameter(grad=1.0)
    optimizer = surestep.Adam([param], lr=1)
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.step()
    assert param.item() == pytest.approx(-1)


def test_a_frozen_parameter_takes_no_master(backend):
    frozen = parameter([0.0] * 1000, torch.bfloat16).requires_grad_(False)
    trained = parameter([0.0] * 10, torch.bfloat16, grad=[1.0] * 10)
    optimizer = surestep.SGD([frozen, trained], lr=1)
    optimizer.step()
    assert sum(state["master"].nbytes for state in optimizer.state.values() if state) == 40


@every_dtype
def test_adamw_takes_16_bytes_for_each_element(backend, dtype):
    param = parameter([0.0] * 10, dtype, grad=[1.0] * 10)
    optimizer = surestep.AdamW([param])
    optimizer.step()
    state = [value for key, value in optimizer.state[param].items() if key != "step"]
    assert sum(tensor.nbytes for tensor in (param, param.grad, *state)) == 160


def test_updates_too_small_for_bf16_add_up_in_the_master(backend):
    param = parameter(1.0, torch.bfloat16, grad=2.0**-10)
    optimizer = surestep.SGD([param], lr=1)
    for _ in range(8):
        optimizer.step()
    assert param.item() == 1 - 2.0**-7


def test_the_second_moment_of_a_bf16_parameter_decays(backend):
    param = parameter(0.0, torch.bfloat16, grad=0.0)
    optimizer = surestep.Adam([param])
    optimizer.step()
    optimizer.state[param]["exp_avg_sq"].fill_(1)
    optimizer.step()
    assert optimizer.state[param]["exp_avg_sq"].item() == pytest.approx(0.999)


@every_half
def test_a_master_keeps_what_is_below_the_range_of_its_weight(backend, dtype):
    param = parameter(0.0, dtype, grad=2.0**-10)
    optimizer = surestep.SGD([param], lr=2.0**-20)
    optimizer.step()
    optimizer.step()
    assert full_values(optimizer)[0].item() == -(2.0**-29)


@every_optimizer
def test_an_infinite_weight_stays_infinite_without_decay(backend, kind):
    mask = parameter([-torch.inf, 0.0], grad=[0.0, 0.0])
    kind.ours([mask], weight_decay=0).step()
    assert mask.tolist() == [-torch.inf, 0.0]


@pytest.mark.independent_parameters
@every_optimizer
@every_dtype
def test_parameters_keep_their_identity_storage_and_memory_format(backend, kind, dtype):
    model = nn.Conv2d(3, 4, 2).to(dtype=dtype, memory_format=torch.channels_last)
    params = list(model.parameters())
    before = [(id(p), p.data_ptr(), p.stride(), p.untyped_storage().nbytes()) for p in params]
    ours, theirs = both(kind, params, twins_of(params))
    train(ours, theirs, steps=2)
    assert_trained_alike(ours, theirs)
    assert [(id(p), p.data_ptr(), p.stride(), p.untyped_storage().nbytes()) for p in listed(ours)] == before


@pytest.mark.independent_parameters
@every_optimizer
@every_dtype
def test_a_backward_through_a_graph_from_before_the_step_raises(backend, kind, dtype):
    w, x = parameter([2.0], dtype, grad=[1.0]), parameter([3.0], dtype)
    output = (w * x).sum()
    kind.ours([w], lr=1).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.backward()


def test_an_enclosing_autocast_region_sees_the_new_weights(backend):
    layer = nn.Linear(1, 1, bias=False)
    nn.init.ones_(layer.weight)
    optimizer = surestep.SGD(layer.parameters(), lr=0.5)
    with torch.autocast(layer.weight.device.type, torch.bfloat16):
        for _ in range(2):
            optimizer.zero_grad()
            (layer(torch.ones(1, 1)).square().sum() / 2).backward()
            optimizer.step()
    assert layer.weight.item() == 0.25
