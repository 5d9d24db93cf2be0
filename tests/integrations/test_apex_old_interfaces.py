"""What scripts used before `amp.initialize`: `FP16_Optimizer`, `amp.init`, and masters kept by hand."""

import io
from importlib import import_module

import pytest
import torch
from torch import nn

from surestep import CheckpointError
from surestep.integrations.apex import amp, fp16_utils, optimizers
from tests.support.apex import PAIRS, backward, fresh_amp, installer, normed, point, uncompiled  # noqa: F401
from tests.support.steppers import INF, Point
from tests.support.tensors import assert_same, assert_trained_alike

# ruff: noqa: F811

General, Fused = fp16_utils.FP16_Optimizer, optimizers.FP16_Optimizer
both = pytest.mark.parametrize("wrapper", [General, Fused], ids=["fp16_utils", "optimizers"])


def wrapped(wrapper, make=lambda params: torch.optim.SGD(params, lr=1), start=0, **options):
    """`w` is half, and `b` is not."""
    model = Point(w=start, b=0)
    model.w.data = model.w.data.half()
    return model, wrapper(make(model.parameters()), **options)


def dynamic(**given):
    return {"dynamic_loss_scale": True, "dynamic_loss_args": {"init_scale": 64, **given}}


def update(optimizer, *losses):
    optimizer.zero_grad()
    for loss in losses:
        optimizer.backward(loss)
    optimizer.step()


@both
@pytest.mark.parametrize("name", ["Adam", "FusedAdam", "FusedSGD"])
def test_accumulated_half_gradients_train_as_fp32_ones_do(wrapper, name):
    model, optimizer = wrapped(wrapper, PAIRS[name][0], [1, 2], static_loss_scale=2**12)
    plain = Point(w=[1, 2], b=0)
    stock = PAIRS[name][1](plain.parameters())
    for step in range(3):
        gradients = [{"w": [2**-27, step], "b": 1}, {"w": [2**-26, 0.5], "b": -3}]
        update(optimizer, *(model(**each) for each in gradients))
        stock.zero_grad()
        sum(plain(**each) for each in gradients).backward()
        stock.step()
    assert_trained_alike(optimizer.optimizer, stock)


@both
def test_an_overflow_skips_and_moves_the_scale_by_the_given_rule(wrapper):
    model, optimizer = wrapped(wrapper, **dynamic(scale_factor=4, scale_window=2))
    seen = []
    for gradient in INF, 1, 1:
        update(optimizer, model(gradient))
        seen.append((optimizer.overflow, optimizer.cur_scale, model.w.item()))
    assert seen == [(True, 16, 0), (False, 16, -1), (False, 64, -2)]


def test_the_general_one_clips_and_lets_its_script_leave_out_a_step():
    model, optimizer = wrapped(General, **dynamic())
    optimizer.backward(model(INF))
    assert optimizer.clip_master_grads(1) == -1 and optimizer.inspect_master_grad_data() is None
    model.zero_grad()
    optimizer.backward(model(3, b=4), update_master_grads=False)
    assert model.w.grad.item() == 3 * 32
    optimizer.update_master_grads()
    assert optimizer.inspect_master_grad_data() == [[3, 4]] and optimizer.clip_master_grads(2.5) == 5
    optimizer.step()
    assert (model.w.item(), model.b.item()) == pytest.approx((-1.5, -2))


@both
def test_a_loss_that_the_script_scales_or_gives_to_another_optimizer_is_unscaled(wrapper):
    (model, first), (other, second) = (wrapped(wrapper, static_loss_scale=8) for _ in range(2))
    for _ in range(2):
        for optimizer in first, second:
            optimizer.zero_grad()
        first.backward(model(1, b=1) + other(2, b=2))
        first.step()
        second.step()
        first.zero_grad()
        first.step(lambda: (model(3, b=3) * first.loss_scale).backward())
    assert [each.item() for each in (*model.parameters(), *other.parameters())] == [-8, -8, -4, -4]


def test_a_later_initialize_leaves_its_scale_alone():
    model, optimizer = wrapped(General, dynamic_loss_scale=True)
    optimizer.loss_scale = 4
    point("O2")
    update(optimizer, model(1))
    assert model.w.item() == -1 and optimizer.loss_scale == 4


def through_a_file(value, **options):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), **options)


@both
@pytest.mark.parametrize("name", ["Adam", "FusedAdam"])
def test_it_resumes_exactly(wrapper, name):
    runs = [wrapped(wrapper, PAIRS[name][0], [1, 2], **dynamic(scale_window=3)) for _ in range(2)]
    (model, optimizer), (other, resumed) = runs
    for gradient in INF, 1, 2:
        update(optimizer, model(gradient, b=1))
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    other.load_state_dict(model.state_dict())
    for each, its in runs:
        update(its, each(3, b=1))
    assert_same(resumed.state_dict(), optimizer.state_dict())
    assert resumed.loss_scale == 64


def momentum(params):
    return torch.optim.SGD(params, lr=1, momentum=0.5)


def saved_sgd(*buffers):
    (group,) = momentum([nn.Parameter(each) for each in buffers]).state_dict()["param_groups"]
    return {
        "state": {at: {"momentum_buffer": each} for at, each in enumerate(buffers)},
        "param_groups": [group],
    }


@pytest.mark.parametrize("layout", ["fp32_from_fp16", "fp32_groups", "fp32_groups_flat"])
def test_the_originals_checkpoints_load(installer, monkeypatch, layout):
    masters, buffers = torch.tensor([1 + 2**-13, 0]), torch.tensor([2.0, 4.0])
    saved = {"optimizer_state_dict": saved_sgd(*(each.clone() for each in buffers.split(1)))}
    if layout == "fp32_from_fp16":
        installer()
        theirs = type("LossScaler", (), {"__module__": "apex.amp.scaler"})()
        vars(theirs).update(dynamic=True, _loss_scale=8.0, _unskipped=2)
        with monkeypatch.context() as patch:
            patch.setattr(import_module("apex.amp.scaler"), "LossScaler", type(theirs))
            torch.save(theirs, file := io.BytesIO())
        saved |= {
            "loss_scaler": torch.load(io.BytesIO(file.getvalue()), weights_only=False),
            layout: [[masters[:1]]],
        }
    else:
        saved |= {"cur_scale": 8, "cur_iter": 10, "last_overflow_iter": 4, "scale_window": 3}
        flat = {layout: [masters], "optimizer_state_dict": saved_sgd(buffers)}
        saved |= flat if layout.endswith("flat") else {layout: [masters.split(1)]}
    kind = General if layout == "fp32_from_fp16" else Fused
    model, optimizer = wrapped(kind, momentum, 1, **dynamic(scale_window=3))
    optimizer.load_state_dict(saved)
    update(optimizer, model(0, b=0))
    assert (model.w.item(), model.b.item(), optimizer.loss_scale) == (2**-13, -2, 16)


@both
def test_another_checkpoint_and_unknown_arguments_are_refused(wrapper):
    _, optimizer = wrapped(wrapper)
    with pytest.raises(CheckpointError, match="shapes"):
        optimizer.load_state_dict(wrapped(wrapper, start=[1, 2])[1].state_dict())
    with pytest.raises(CheckpointError, match="it has no"):
        optimizer.load_state_dict(wrapped(Fused if wrapper is General else General)[1].state_dict())
    with pytest.raises(ValueError, match="'delayed_shift'"):
        wrapped(wrapper, **dynamic(delayed_shift=2))


@pytest.fixture
def handle():
    yield (made := amp.init())
    made._deactivate()


def test_init_casts_everything_until_it_is_deactivated(handle):
    x = torch.eye(2)
    with amp.disable_casts():
        assert (x @ x).dtype == torch.float32
    assert (x @ x).dtype == amp.half_function(torch.clone)(x).dtype == torch.float16
    handle._deactivate()
    assert (x @ x).dtype == torch.float32 and not handle.is_active()


def test_the_handle_scales_skips_and_sees_each_new_weight(handle):
    layer, seen = nn.Linear(1, 1, bias=False), []
    nn.init.zeros_(layer.weight)
    optimizer = torch.optim.SGD(layer.parameters(), lr=1)
    for _ in range(3):  # the first overflows, at 2^16
        optimizer.zero_grad()
        seen.append(loss := layer(torch.ones(1)).sum())
        with handle.scale_loss(loss, optimizer) as scaled:
            scaled.backward()
        optimizer.step()
    assert seen == [0, 0, -1]


def test_what_was_computed_in_fp32_has_its_backward_pass_in_fp32(handle):
    weight = nn.Parameter(torch.ones(1, 1))
    loss = amp.float_function(torch.mm)(weight, torch.full((1, 1), 1 + 2**-20))
    with handle.scale_loss(loss, torch.optim.SGD([weight])) as scaled:
        scaled.backward()
    assert weight.grad.item() == 1 + 2**-20


def test_a_wrapped_optimizer_has_a_scale_for_each_loss(handle):
    model, scales = Point(), []
    optimizer = handle.wrap_optimizer(torch.optim.SGD(model.parameters(), lr=1), num_loss=2)
    for gradients in (1, INF), (1, 2):
        optimizer.zero_grad()
        for gradient in gradients:
            with optimizer.scale_loss(model(gradient)) as scaled:
                scaled.backward()
            scales.append(scaled.item())
        optimizer.step()
    assert scales == [2**16, 2**16, 2**16, 2**15] and model.w.item() == -3


def test_a_disabled_handle_changes_nothing():
    handle, model = amp.init(enabled=False), Point()
    optimizer = handle.wrap_optimizer(torch.optim.SGD(model.parameters()))
    with handle.scale_loss(loss := model(1), optimizer) as first, optimizer.scale_loss(loss) as second:
        assert first is second is loss and not torch.is_autocast_enabled("cpu")


@pytest.mark.parametrize("flat", [False, True])
def test_masters_kept_by_hand_keep_a_small_update(flat):
    model = Point(w=[1, 2], b=4).half()
    params, masters = fp16_utils.prep_param_lists(model, flat)
    for _ in range(8):
        model.zero_grad()
        model([2**-13, 2**-12]).backward()
        fp16_utils.model_grads_to_master_grads(params, masters, flat)
        torch.optim.SGD(masters, lr=1).step()
        fp16_utils.master_params_to_model_params(params, masters, flat)
    assert (model.w.tolist(), model.b.item()) == ([1 - 2**-10, 2 - 2**-9], 4)


def test_a_network_in_half_takes_fp32_and_keeps_its_norms():
    model = fp16_utils.network_to_half(normed())
    assert model(torch.randn(3, 4)).dtype == torch.float16
    assert (
        model[1][1].weight.dtype
        == fp16_utils.BN_convert_float(normed().half())[1].weight.dtype
        == torch.float32
    )
