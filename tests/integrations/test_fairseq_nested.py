"""What fairseq added from 0.10 on. test_real_trainers.py runs its own trainer."""

import copy
import math
from argparse import Namespace

import pytest
import torch
from torch import nn

from surestep.integrations.fairseq import DynamicLossScaler, FP16Optimizer
from tests.integrations.test_fairseq import (
    RULES,
    Published,
    backward,
    build,
    half,
    model,
    options,
    through_a_file,
    train_both,
    trained,
    update,
)
from tests.support.tensors import assert_same, parameter


def config(optimizer=None, optimization=None, distributed_training=None, **common):
    return Namespace(
        optimizer=Namespace(**{"_name": "sgd", **(optimizer or {})}),
        optimization=Namespace(**{"lr": [1.0], "update_freq": [1], **(optimization or {})}),
        distributed_training=Namespace(**{"distributed_world_size": 1, **(distributed_training or {})}),
        common=Namespace(**{"fp16_init_scale": 4, "fp16_scale_window": None, **common}),
    )


def nested(params, **sections):
    return FP16Optimizer.build_optimizer(config(**sections), params)


def test_each_option_is_read_from_its_section():
    adam = {"_name": "adam", "adam_betas": [0.5, 0.75], "weight_decay": 0.25, "distributed_world_size": 1}
    ranks = {"distributed_world_size": 8, "zero_sharding": "none", "ddp_backend": "legacy_ddp"}
    cfg = config(adam, {"update_freq": [4]}, ranks, model_parallel_size=1)
    optimizer = FP16Optimizer.build_optimizer(cfg, [w := half()])
    assert optimizer.optimizer_config == {"lr": 1, "betas": (0.5, 0.75), "eps": 1e-8, "weight_decay": 0.25}
    assert (optimizer.scaler.loss_scale, optimizer.scaler.scale_window) == (4, 512)
    assert optimizer.cfg is cfg.optimizer
    assert optimizer.fp16_params[0] is optimizer.param_groups[0]["params"][0] is w
    assert nested([half()], optimizer={"lr": 0.5}).optimizer_config == {
        "lr": 0.5,
        "momentum": 0,
        "weight_decay": 0,
    }


def test_the_norm_is_a_tensor_from_0_10_on():
    old, flat, new = build([half()]), build([half()], model_parallel_size=1), nested([half()])
    for optimizer, norm in (old, 3.0), (flat, torch.tensor(3.0)), (new, torch.tensor(3.0)):
        backward(optimizer, (optimizer.params[0], 3))
        found = optimizer.clip_grad_norm(0, aggregate_norm_fn=None)
        assert (type(found), found) == (type(norm), norm)


@pytest.mark.parametrize(("max_norm", "weight"), [(0, -3), (5, -3), (4, -2.4), (1, -0.6)])
def test_an_aggregated_norm_sets_the_clip(max_norm, weight):
    optimizer = nested([w := parameter(0.0)], fp16_scale_window=1)
    backward(optimizer, (w, 3))
    assert optimizer.clip_grad_norm(max_norm, aggregate_norm_fn=lambda own: (own**2 + 16).sqrt()) == 5
    optimizer.step()
    assert (w.item(), optimizer.scaler.loss_scale) == (pytest.approx(weight), 8)


@pytest.mark.parametrize(("own", "other"), [(math.nan, 1), (1, math.inf)])
def test_an_overflow_of_any_part_reaches_the_others(own, other):
    optimizer, sent = nested([w := half()]), []
    backward(optimizer, (w, own))
    with pytest.raises(OverflowError):
        optimizer.clip_grad_norm(1, aggregate_norm_fn=lambda norm: sent.append(norm) or norm + other)
    optimizer.step()
    assert sent == [1 if own == 1 else math.inf]
    assert (w.item(), optimizer.scaler.loss_scale) == (0, 2)


class Reducing(nn.ParameterList):
    """Writes `.grad` when it is told to, in the ways that leave no mark."""

    def all_reduce_grads(self):
        for param in self:
            param.grad = torch.zeros_like(param) if param.grad is None else param.grad
            param.grad.data.add_(4)


def test_all_reduce_grads_counts_whenever_it_comes():
    optimizer = nested(module := Reducing([w := half()]))
    backward(optimizer, (w, 2))
    optimizer.all_reduce_grads(nn.Identity())
    assert optimizer.clip_grad_norm(0) == 2
    optimizer.all_reduce_grads(module)
    assert optimizer.clip_grad_norm(0) == 3
    backward(optimizer, (w, 100))
    module.zero_grad()
    optimizer.all_reduce_grads(module)
    optimizer.step()
    assert w.item() == -1


def test_bf16_has_no_scaler_and_still_makes_no_bad_update(caplog):
    optimizer = nested([w := parameter(0.0, torch.bfloat16)], bf16=True)
    assert optimizer.scaler is None
    backward(optimizer, (w, math.nan))
    assert not optimizer.clip_grad_norm(1).isfinite()  # which fairseq's trainer raises on
    optimizer.step()
    backward(optimizer, (w, math.inf))
    optimizer.step()
    assert "update skipped" in caplog.text
    backward(optimizer, (w, 2))
    assert w.grad == 2
    optimizer.load_state_dict(state := through_a_file(optimizer.state_dict()))
    optimizer.step()
    assert w.item() == -2
    assert "loss_scale" not in state


def test_the_scale_tolerates_a_share_of_overflows_and_stops_at_its_threshold():
    scaler, seen = DynamicLossScaler(16, scale_window=4, tolerance=0.5, threshold=3), []
    for overflow in 0, 0, 1, 1, 1, 1, 1, 0, 0, 0, 0:
        scaler.update_scale(overflow)
        seen.append(scaler.loss_scale)
    assert seen == [16, 16, 16, 8, 4, 3, 3, 3, 3, 3, 6]
    assert scaler.scale(torch.tensor(2.0)) == 12


def test_tolerated_overflows_survive_a_resume():
    optimizer, scales = nested([half()], fp16_scale_tolerance=0.5), []
    for gradient in 1, 1, math.inf, math.inf:
        state, optimizer = optimizer.state_dict(), nested([w := half()], fp16_scale_tolerance=0.5)
        optimizer.load_state_dict(through_a_file(state))
        backward(optimizer, (w, gradient))
        optimizer.step()
        scales.append(optimizer.scaler.loss_scale)
    assert scales == [4, 4, 4, 2]


@pytest.mark.parametrize("rule", RULES)
def test_a_checkpoint_that_was_not_flattened_loads(rule):
    published, params, state = trained(rule)
    (whole,), sizes = state["state"].values(), [param.numel() for param in params]
    state["param_groups"][0]["params"] = list(range(len(params)))
    state["state"] = {
        at: {k: v if k == "step" else v.split(sizes)[at].view(param.shape) for k, v in whole.items()}
        for at, param in enumerate(params)
    }
    optimizer, before = build(params, optimizer=rule), copy.deepcopy(state)
    optimizer.load_state_dict(state)
    train_both(optimizer, params, published)
    assert_same(state, before)


@pytest.mark.parametrize("rule", RULES)
def test_the_fp32_optimizer_of_a_fused_rule_has_fairseqs_members(rule):
    published = Published(rule, params := model())
    optimizer = published.build(params)
    inner = optimizer.fp32_optimizer
    assert_same(inner.params, params)
    assert_same(inner.state_dict(), optimizer.state_dict())
    inner.load_state_dict(inner.state_dict())
    optimizer.step = inner.step
    train_both(optimizer, params, published)


def test_a_subclass_may_step_its_fp32_optimizer():
    class Mine(FP16Optimizer):
        def step(self, closure=None):
            self.fp32_optimizer.step(closure)

    update(Mine.build_optimizer(config(), [w := half()]), (w, 3))
    assert w.item() == -3


def test_a_subclass_may_keep_its_own_attributes_under_fairseqs_names():
    optimizer = nested([half()])
    for name in "cfg", "fp16_params", "lr_scheduler", "param_groups", "supports_flat_params":
        setattr(optimizer, name, own := object())
        assert getattr(optimizer, name) is own


def test_a_given_fp32_optimizer_refuses_to_step_on_scaled_gradients():
    masters = parameter([0.0])
    given = Namespace(optimizer=torch.optim.SGD([masters], lr=1))
    optimizer = FP16Optimizer(options(), [w := half()], given, masters)
    backward(optimizer, (w, 3))
    with pytest.raises(RuntimeError, match="still have the loss scale"):
        optimizer.fp32_optimizer.step()
    optimizer.step()
    assert w.item() == -3


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"optimizer": {"_name": "composite"}}, "composite"),
        ({"optimizer": {"_name": "adam", "fp16_adam_stats": True}}, "fp16_adam_stats"),
        ({"optimization": {"use_bmuf": True}}, "use_bmuf"),
        ({"optimization": {"debug_param_names": True}, "fp16_no_flatten_grads": True}, "debug_param_names"),
        ({"distributed_training": {"zero_sharding": "os"}}, "zero_sharding"),
        ({"distributed_training": {"ddp_backend": "slowmo"}}, "ddp_backend"),
        ({"distributed_training": {"pipeline_model_parallel": True}}, "pipeline_model_parallel"),
        ({"distributed_training": {"distributed_world_size": 2}}, "parameter 1 is an expert"),
        ({"model_parallel_size": 2}, "model_parallel_size"),
        ({"tpu": True}, "tpu"),
        ({"fp16_scale_tolerance": 2}, "tolerance"),
    ],
)
def test_what_is_not_built_is_refused_by_name(sections, message):
    (expert := half()).expert = True
    with pytest.raises(ValueError, match=message):
        nested([half(), expert], **sections)
