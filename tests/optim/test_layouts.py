"""Lean state as it is saved, loaded, moved and refused."""

import copy
import pickle
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

import surestep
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
from tests.support.optimizers import ADAMW, SGD, every_optimizer_and
from tests.support.ranks import assert_agreed, mine, on, weights, wrap
from tests.support.steppers import batches, flat, mlp, mse
from tests.support.tensors import assert_same

AMSGRAD = ADAMW.variant(amsgrad=True)
every_kind = every_optimizer_and(SGD.variant())  # which keeps no moment

TIES = from_bits([0x3F808000, 0x3F818000, 0xBF808000, 0xBF818000, 0x3F801234])


def trained(layout, kind=AMSGRAD, memory_format=torch.contiguous_format):
    param = nn.Parameter(torch.randn(5, 7, 3, 3).to(BF16, memory_format=memory_format))
    optimizer = kind.make([param], lr=0.01, **options(layout))
    stepped(optimizer, *(torch.randn(2, *param.shape) * (3 * torch.randn(param.shape)).exp()))
    return param, optimizer


def stepper_for(layout, model=None, make=AMSGRAD.make, precision="bf16-true", **arguments):
    model = mlp() if model is None else model
    optimizer = make(model.parameters(), lr=0.01, **(options(layout) if layout else {}))
    return model, surestep.Stepper(model, optimizer, precision=precision, **arguments)


def feed(model, stepper, data):
    for batch in data:
        stepper.step(mse(model, batch, "bf16-true"))


def assert_near(state, saved, moments):
    """Moments that were rounded once more, to nearest. The smallest of a block are coarser."""
    for key in "exp_avg", "exp_avg_sq", "max_exp_avg_sq":
        rtol = {"fp32": 0, "bf16": 2**-8, "int8": 2**-4}[moments]
        atol = saved[key].abs().max().item() * 2**-15 if moments == "int8" else 0
        torch.testing.assert_close(state[key], saved[key], rtol=rtol, atol=atol)


# An optimizer's state dict


@pytest.mark.independent_parameters
@every(LEAN)
@every_kind
def test_a_state_dict_is_fp32_and_loads_back_exactly(backend, layout, kind):
    param, optimizer = trained(layout, kind, torch.channels_last)
    saved = copy.deepcopy(optimizer.state_dict())
    tensors = {key: value for key, value in saved["state"][0].items() if isinstance(value, torch.Tensor)}
    assert {value.dtype for value in tensors.values()} == {torch.float32}
    assert tensors.keys() <= {"step", "master", *optimizer.moment_kinds}

    twin = nn.Parameter(torch.zeros_like(param))
    loaded = kind.make([twin], lr=0.01, **options(layout))
    loaded.load_state_dict(tree_map_only(torch.Tensor, torch.Tensor.contiguous, saved))
    twin.detach().copy_(param)  # after the state, which must not have needed it
    if "seed" in saved["state"][0] or "exp_avg" in tensors:  # else SGD has no use for its count
        assert_same(loaded.state[twin], optimizer.state[param])
    gradient = torch.randn(param.shape)
    assert_same(stepped(loaded, gradient), stepped(optimizer, gradient))
    assert_same(twin.detach(), param.detach())


@pytest.mark.parametrize("moments", ["bf16", "int8"])
def test_the_state_of_fp32_parameters_goes_to_stock_torch_and_back(moments):
    param = nn.Parameter(torch.randn(50))
    ours, theirs = surestep.AdamW([param], moments=moments), torch.optim.AdamW([param])
    stepped(ours, *torch.randn(3, 50))
    before = copy.deepcopy(ours.state[param])
    theirs.load_state_dict(ours.state_dict())
    ours.load_state_dict(theirs.state_dict())
    assert_same(ours.state[param], before)
    theirs.step()


@every(LEAN)
def test_a_pickled_optimizer_goes_on_alike(backend, layout):
    _, optimizer = trained(layout, memory_format=torch.channels_last)
    twin, gradient = pickle.loads(pickle.dumps(optimizer)), torch.randn(5, 7, 3, 3)
    assert_same(stepped(twin, gradient), stepped(optimizer, gradient))


@every(LEAN)
def test_state_follows_a_parameter_into_another_memory_format(backend, layout):
    param, optimizer = trained(layout)
    before = copy.deepcopy(stepped(optimizer))
    param.data = param.data.to(memory_format=torch.channels_last)
    param.grad = torch.full_like(param, torch.nan)  # a skip lays the state out, and changes no value
    surestep.guarded_step(optimizer)
    assert optimizer.state[param]["exp_avg"].stride() == param.stride()
    assert_near(stepped(optimizer), before, layout[1])
    assert_same(stepped(optimizer).get("master"), before.get("master"))


@every(LAYOUTS, "source")
@every(LAYOUTS, "target")
def test_a_group_may_change_its_layout_during_a_run(source, target):
    param, optimizer = trained(source)
    before = copy.deepcopy(stepped(optimizer))
    optimizer.param_groups[0].update(options(target))
    param.grad.fill_(torch.nan)
    surestep.guarded_step(optimizer)
    after = stepped(optimizer)
    assert_near(after, before, target[1])
    assert_same(
        after.get("master"), None if target[0] == "none" else before.get("master", param.detach().float())
    )
    twin, fresh = trained(target)
    dtypes = [
        {k: v.dtype for k, v in s.items() if k != "seed"} for s in (optimizer.state[param], fresh.state[twin])
    ]
    assert dtypes[0] == dtypes[1]


def test_each_group_has_its_own_layout(backend):
    model = nn.ParameterList(torch.randn(20) for _ in range(3))
    start = [param.detach().clone() for param in model]
    groups = [
        {"params": [model[0]], "master": "split"},
        {"params": [model[1]], "master": "none", "moments": "int8"},
    ]
    optimizer = surestep.AdamW([*groups, {"params": [model[2]]}])
    stepper = surestep.Stepper(model, optimizer, precision="bf16-true")
    assert_same(list(stepper.fp32_weights().values()), [start[0], start[1].to(BF16).float(), start[2]])
    stepper.step(sum(param.sum() for param in model))
    common = {"step", "exp_avg", "exp_avg_sq"}
    assert [optimizer.state[param].keys() - common for param in model] == [
        {"residue"},
        {"seed", "exp_avg_scales", "exp_avg_sq_scales"},
        {"master"},
    ]


# Checkpoints


@pytest.mark.independent_parameters
@every(LEAN)
@every_kind
def test_resume_is_exact(backend, layout, kind, tmp_path):
    data = batches(7)
    model, stepper = stepper_for(layout, make=kind.make, accumulate=2)
    feed(model, stepper, data[:3])
    surestep.save(tmp_path / "run.pt", stepper)
    # In another order, so that the seeds must come from the file.
    twin, resumed = stepper_for(layout, make=lambda p, **o: kind.make(list(p)[::-1], **o), accumulate=2)
    surestep.load(tmp_path / "run.pt", resumed)
    for pair in (model, stepper), (twin, resumed):
        feed(*pair, data[3:])
        pair[1].flush()
    assert_same(resumed.fp32_weights(), stepper.fp32_weights())


@every(LAYOUTS, "source")
@every([*LAYOUTS, ()], "target")
def test_a_checkpoint_of_one_layout_loads_into_another_and_into_stock_torch(source, target, tmp_path):
    model, stepper = stepper_for(source)
    feed(model, stepper, batches(3))
    surestep.save(tmp_path / "run.pt", stepper)
    twin, resumed = stepper_for(target, make=AMSGRAD.make if target else torch.optim.AdamW)
    surestep.load(tmp_path / "run.pt", resumed)
    expected = model.state_dict() if "none" in target else stepper.fp32_weights()
    assert_same(resumed.fp32_weights(), {name: value.float() for name, value in expected.items()})
    saved, loaded = (each.optimizers[0].state_dict()["state"] for each in (stepper, resumed))
    for key in saved:
        assert_near(loaded[key], saved[key], target[1] if target else "fp32")
    feed(twin, resumed, batches(1))
    assert resumed.updates == 4


@pytest.mark.parametrize("memory_format", [torch.channels_last, torch.contiguous_format], ids=str)
def test_a_checkpoint_holds_codes_and_survives_losing_its_strides(memory_format):
    model, stepper = stepper_for(("none", "int8"), nn.Conv2d(5, 7, 3).to(memory_format=torch.channels_last))
    stepper.step((model.weight * (3 * torch.randn(7, 5, 3, 3)).exp()).sum())
    state = tree_map_only(torch.Tensor, torch.Tensor.contiguous, stepper.state_dict())
    assert state["optimizers"][0]["state"]["weight"]["exp_avg_sq"].dtype == torch.uint8
    _, resumed = stepper_for(("none", "int8"), nn.Conv2d(5, 7, 3).to(memory_format=memory_format))
    resumed.load_state_dict(state)
    loaded, saved = (each.optimizers[0].state_dict()["state"][0] for each in (resumed, stepper))
    assert_near(loaded, saved, "fp32" if memory_format == torch.channels_last else "int8")
    kept = state["optimizers"][0]["state"]["weight"]
    for key, value in next(iter(resumed.optimizers[0].state.values())).items():
        assert key == "seed" or value.data_ptr() != kept[key].data_ptr()


@pytest.mark.parametrize(
    "precisions", [("bf16-true",) * 2, ("bf16-true", "fp32"), ("fp32", "bf16-true")], ids=str
)
@pytest.mark.parametrize("target", ["split", "fp32"])
@pytest.mark.parametrize("source", ["split", "fp32"])
def test_a_master_halfway_between_two_weights_loses_at_most_its_last_bit(
    source, target, precisions, tmp_path
):
    _, stepper = stepper_for((source, "fp32"), nn.ParameterList([TIES.clone()]), precision=precisions[0])
    assert_same(stepper.fp32_weights()["0"], TIES)
    surestep.save(tmp_path / "run.pt", stepper)
    _, resumed = stepper_for((target, "fp32"), nn.ParameterList([torch.zeros(5)]), precision=precisions[1])
    surestep.load(tmp_path / "run.pt", resumed)
    lost = (bits_of(resumed.fp32_weights()["0"]) - bits_of(TIES)).abs().max()
    assert lost <= (source != target or precisions[0] == "fp32")


@pytest.mark.parametrize(
    "damage",
    [
        {"exp_avg_scales": None},
        {"exp_avg_sq_scales": torch.zeros(2, dtype=torch.uint8)},
        {"exp_avg_order": [0, 0]},
    ],
    ids=lambda damage: next(iter(damage)),
)
def test_codes_without_their_scales_or_order_are_refused_and_change_nothing(damage):
    model, stepper = stepper_for(("split", "int8"))
    feed(model, stepper, batches(1))
    before, state = copy.deepcopy(stepper.state_dict()), copy.deepcopy(stepper.state_dict())
    state["optimizers"][0]["state"]["0.weight"].update(damage)
    with pytest.raises(surestep.CheckpointError, match=next(iter(damage))):
        stepper.load_state_dict(state)
    assert_same(stepper.state_dict(), before)


# Refusals


def test_split_is_refused_for_fp16_before_anything_changes():
    with pytest.raises(ValueError, match=r"master='split': weight is fp16"):
        surestep.AdamW(nn.Linear(2, 2).half().named_parameters(), master="split")
    model = nn.Linear(2, 2)
    with pytest.raises(ValueError, match=r"master='split': weight is fp16"):
        stepper_for(("split", "fp32"), model, precision="fp16-true")
    assert model.weight.dtype == torch.float32

    param, optimizer = with_masters(torch.ones(2), "split")
    with pytest.raises(ValueError, match="group 1, parameter 0 is fp16"):
        optimizer.add_param_group({"params": [nn.Parameter(torch.ones(2).half())]})
    assert len(optimizer.param_groups) == 1
    param.data = param.data.half()
    with pytest.raises(ValueError, match="is fp16"):
        stepped(optimizer, 1)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64], ids=str)
def test_moments_wider_than_fp32_are_not_narrowed(dtype):
    optimizer = surestep.AdamW([("w", nn.Parameter(torch.ones(2, dtype=dtype)))], moments="int8")
    with pytest.raises(ValueError, match=f"moments='int8': w is {dtype}"):
        stepped(optimizer, 1)


def test_scales_that_do_not_fit_never_reach_a_kernel(backend):
    param, optimizer = trained(("none", "int8"))
    optimizer.state[param]["exp_avg_scales"] = torch.zeros(1, dtype=torch.uint8)
    with pytest.raises(ValueError, match="exp_avg_scales of 10 bytes"):
        optimizer.step()


# Ranks


@on(2)
@every(LEAN)
def test_replicas_stay_identical_whatever_their_generators_hold(layout):
    torch.manual_seed(mine(1, 2))  # so the ranks also start from different weights and masters
    model = mlp()
    optimizer = surestep.cast(
        model, AMSGRAD.make(model.parameters(), lr=0.01, **options(layout)), "bf16-true"
    )
    model = wrap(model)
    stepper = surestep.Stepper(model, optimizer, precision="bf16-true")
    feed(model, stepper, batches(5))
    assert_agreed(weights(stepper))
    assert_agreed(flat(tensor for state in optimizer.state.values() for tensor in state.values()))


@on(2)
def test_rounding_does_not_depend_on_which_rank_zero_gives_a_parameter_to():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    original, data, results = mlp(), batches(3), []
    for kind in surestep.AdamW, partial(ZeroRedundancyOptimizer, optimizer_class=surestep.AdamW):
        model = copy.deepcopy(original)
        optimizer = kind(model.parameters(), lr=0.01, master="none", moments="int8")
        optimizer, model = surestep.cast(model, optimizer, "bf16-true"), wrap(model)
        stepper = surestep.Stepper(model, optimizer, precision="bf16-true")
        feed(model, stepper, data)
        results.append(weights(stepper))
    assert torch.equal(*results)
