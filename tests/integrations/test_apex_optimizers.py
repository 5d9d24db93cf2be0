"""Apex's optimizers against their formulas in float64, and against checkpoints in their own layouts."""

import copy

import pytest
import torch

from surestep.integrations.apex import amp
from surestep.integrations.apex.optimizers import FusedAdam, FusedSGD, NpuFusedAdamW
from surestep.integrations.apex.parallel import LARC
from tests.support.apex import fresh_amp, update  # noqa: F401
from tests.support.steppers import Point
from tests.support.tensors import (
    DTYPES,
    assert_same,
    assert_trained_alike,
    full_values,
    give_gradients,
    parameter,
    train,
    twins,
)


@pytest.mark.parametrize(
    ("dtype", "amsgrad"), [*((dtype, False) for dtype in DTYPES), (torch.float32, True)], ids=str
)
def test_npu_fused_adamw_equals_torchs_without_amp(backend, dtype, amsgrad):
    params, others = twins(dtype)
    ours, theirs = NpuFusedAdamW(params, amsgrad=amsgrad), torch.optim.AdamW(others, amsgrad=amsgrad)
    train(ours, theirs)
    assert_trained_alike(ours, theirs)
    assert ours.is_npu_fused_optimizer is True and ours.step(lambda: 7) == 7


@pytest.mark.parametrize("adam_w_mode", [False, True])
@pytest.mark.parametrize("bias_correction", [False, True])
def test_fused_adam_follows_apexs_formula(backend, adam_w_mode, bias_correction):
    (param,), _ = twins(shapes=[(40,)])
    optimizer = FusedAdam([param], 0.1, bias_correction, (0.8, 0.9), 1e-3, adam_w_mode, 0.2)
    w, m, v = param.detach().double(), 0, 0
    for step in range(1, 5):
        param.grad = torch.randn(40)
        optimizer.step()
        g = param.grad.double() + (0 if adam_w_mode else 0.2 * w)
        m, v = 0.8 * m + 0.2 * g, 0.9 * v + 0.1 * g * g
        first, second = (1 - 0.8**step, 1 - 0.9**step) if bias_correction else (1, 1)
        w = w - 0.1 * (m / first / ((v / second).sqrt() + 1e-3) + (0.2 * w if adam_w_mode else 0))
    torch.testing.assert_close(param.detach(), w.float())


@pytest.mark.parametrize("after", [False, True])
@pytest.mark.parametrize(
    ("momentum", "dampening", "nesterov"), [(0, 0, False), (0.9, 0.3, False), (0.9, 0, True)]
)
def test_fused_sgd_follows_apexs_formula(backend, after, momentum, dampening, nesterov):
    (param,), _ = twins(shapes=[(40,)])
    optimizer = FusedSGD([param], 0.1, momentum, dampening, 0.2, nesterov, after)
    w, m = param.detach().double(), None
    for _ in range(4):
        param.grad = torch.randn(40)
        optimizer.step()
        g = param.grad.double() + (0 if after else 0.2 * w)
        m = g if m is None else momentum * m + (1 - dampening) * g
        w = w - 0.1 * ((g + momentum * m if nesterov else m) + (0.2 * w if after else 0))
    torch.testing.assert_close(param.detach(), w.float())


def as_saved_by(kind, state):
    """A torch optimizer's state, with only the keys that the original writes."""
    keys = {
        FusedAdam: ["lr", "betas", "eps", "weight_decay"],
        NpuFusedAdamW: ["lr", "betas", "eps", "weight_decay", "amsgrad"],
        FusedSGD: ["lr", "momentum", "dampening", "weight_decay", "nesterov"],
    }[kind]
    group = {key: state["param_groups"][0][key] for key in [*keys, "params"]}
    entries = copy.deepcopy(state["state"])
    for entry in entries.values():
        if kind is FusedAdam:
            group |= {"bias_correction": True, "step": int(entry.pop("step"))}
        elif kind is NpuFusedAdamW:
            entry["step"] = int(entry["step"])
    return {"state": entries, "param_groups": [group]}


@pytest.mark.parametrize("kind", [FusedAdam, NpuFusedAdamW, FusedSGD])
def test_the_originals_checkpoints_load_and_go_on(kind):
    params, others = twins()
    theirs = torch.optim.SGD(others, 0.1, 0.9) if kind is FusedSGD else torch.optim.AdamW(others, 0.1)
    for _ in range(3):
        give_gradients(params, others)
        theirs.step()
    saved, ours = as_saved_by(kind, theirs.state_dict()), kind(params, lr=5.0)
    for param, other in zip(params, others, strict=True):
        param.data.copy_(other)
    ours.load_state_dict(saved)
    assert_same(saved, as_saved_by(kind, theirs.state_dict()))
    train(ours, theirs)
    assert_trained_alike(ours, theirs)


def test_fused_adam_saves_each_groups_step_and_resumes_each_parameters():
    a, b, idle = parameter(grad=1.0), parameter(), parameter()
    optimizer = FusedAdam([{"params": [a, b]}, {"params": [idle]}], lr=1.0)
    optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
    b.grad = a.grad
    optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.step()
    assert [group.get("step") for group in optimizer.state_dict()["param_groups"]] == [3, None]
    assert (a.item(), b.item()) == pytest.approx((-3, -2))


def test_a_capturable_checkpoint_loads_and_one_without_a_step_is_refused():
    param = parameter(grad=1.0)
    optimizer = FusedAdam([param], capturable=True)
    state = {0: {"exp_avg": torch.tensor(0.1), "exp_avg_sq": torch.tensor(0.001)}}
    group = {"lr": torch.tensor(1.0), "betas": (0.9, 0.999), "params": [0]}
    with pytest.raises(ValueError, match="has no step"):
        optimizer.load_state_dict({"state": state, "param_groups": [group]})
    optimizer.load_state_dict({"state": state, "param_groups": [group | {"step": torch.tensor([1]).int()}]})
    optimizer.step()
    assert param.item() == pytest.approx(-1)


@pytest.mark.parametrize("master_weights", [False, True])
def test_fused_adam_has_masters_when_asked(master_weights):
    optimizer = FusedAdam([parameter(1.0, torch.float16, 1.0)], lr=2**-13, master_weights=master_weights)
    optimizer.step()
    assert full_values(optimizer)[0].item() == 1 - master_weights * 2**-13


@pytest.mark.parametrize(("kind", "default"), [(FusedAdam, True), (FusedSGD, False)])
@pytest.mark.parametrize("options", [{}, {"set_grad_none": True}, {"set_grad_none": False}])
def test_zero_grad_follows_set_grad_none_in_a_copy_too(kind, default, options):
    optimizer = copy.deepcopy(kind([parameter()], lr=1.0, **options))
    (param,) = optimizer.param_groups[0]["params"]
    param.grad = torch.tensor(1.0)
    optimizer.step()
    optimizer.zero_grad()
    assert param.grad is None if options.get("set_grad_none", default) else param.grad == 0


@pytest.mark.parametrize("kind", [FusedAdam, NpuFusedAdamW])
def test_bad_arguments_and_sparse_gradients_are_refused(kind):
    param = parameter([0.0])
    for bad in {"lr": -1}, {"eps": -1}, {"betas": (1, 0.9)}, {"betas": (0.9, -1)}, {"weight_decay": -1}:
        with pytest.raises(ValueError, match=next(iter(bad))):
            kind([param], **bad)
    param.grad = torch.ones(1).to_sparse()
    with pytest.raises(RuntimeError, match="sparse"):
        kind([param]).step()


def test_ascends_fused_clip_returns_the_norm():
    param = parameter([0.0, 0.0], grad=[3.0, 4.0])
    assert NpuFusedAdamW([param]).clip_optimizer_grad_norm_fused(1) == 5
    assert param.grad.tolist() == pytest.approx([0.6, 0.8])


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("kind", [torch.optim.SGD, FusedSGD])
@pytest.mark.parametrize(
    ("clip", "trust", "share"), [(False, 0.5, 1 / 8), (True, 0.5, 1 / 4), (True, 4, 1 / 2)]
)
def test_larc_scales_each_tensors_decayed_gradient(level, kind, clip, trust, share):
    """|w| is 5, |g| is 5 and the decay is 1, so the ratio is half the trust, and the decayed gradient 2w."""
    model = Point(w=[3, 4], zero=0)
    optimizer = LARC(kind(model.parameters(), lr=0.5, weight_decay=1), trust, clip)
    amp.initialize(model, optimizer, opt_level=level, loss_scale=8)
    optimizer.load_state_dict(optimizer.state_dict())
    update(model([3, 4], zero=1), optimizer)
    assert model.w.tolist() == pytest.approx([3 - 6 * share, 4 - 8 * share])
    assert model.zero.item() == -0.5 and optimizer.optim.param_groups[0]["weight_decay"] == 1
