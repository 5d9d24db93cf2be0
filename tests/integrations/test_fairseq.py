"""Against fairseq's published formulas in float64, and numbers worked out by hand."""

import copy
import io
import math
import os
import subprocess
import sys
from argparse import Namespace
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from torch import nn

import surestep
from surestep.integrations.fairseq import DynamicLossScaler, FP16Optimizer
from tests.support import ranks
from tests.support.tensors import assert_same, parameter

RULES = ["adam", "sgd", "nag"]
SHAPES = [(5, 7), (3,), (), (2, 3, 2, 2)]


def options(**given):
    plain = {"optimizer": "sgd", "lr": [1.0], "momentum": 0.0, "fp16_init_scale": 4}
    return Namespace(**plain | given)


def build(params, **given):
    return FP16Optimizer.build_optimizer(options(**given), params)


def half(value=0.0):
    return parameter(value, torch.float16)


def backward(optimizer, *pairs):
    """A micro-batch in which each parameter has the gradient beside it."""
    optimizer.backward(sum((param.float() * gradient).sum() for param, gradient in pairs))


def update(optimizer, *pairs):
    backward(optimizer, *pairs)
    optimizer.clip_grad_norm(0)
    optimizer.step()


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def through_a_file(state):
    """As fairseq saves it, with every tensor in fp32."""

    def widened(value):
        if isinstance(value, dict):
            return {key: widened(each) for key, each in value.items()}
        return value.float() if isinstance(value, torch.Tensor) else value

    torch.save(widened(state), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


class Published:
    """fairseq's update of one flat vector, and the state that it saves."""

    betas, eps, momentum, decay = (0.8, 0.95), 1e-2, 0.9, 0.1

    def __init__(self, rule, params):
        self.rule, self.w, self.t, self.lr = rule, flat(params).double(), 0, 0.05
        self.m = self.v = torch.zeros_like(self.w)

    def build(self, params, **given):
        own = {"adam_betas": str(self.betas), "adam_eps": self.eps, "momentum": self.momentum}
        return build(params, optimizer=self.rule, lr=[0.05, 9.0], weight_decay=self.decay, **own, **given)

    def step(self, g, lr, max_norm):
        norm, mu, (b1, b2) = g.norm().item(), self.momentum, self.betas
        g = g * max_norm / (norm + 1e-6) if norm > max_norm > 0 else g
        self.t += 1
        if self.rule == "adam":
            self.m, self.v = b1 * self.m + (1 - b1) * g, b2 * self.v + (1 - b2) * g * g
            size = lr * math.sqrt(1 - b2**self.t) / (1 - b1**self.t)
            self.w = self.w * (1 - lr * self.decay) - size * self.m / (self.v.sqrt() + self.eps)
        elif self.rule == "nag":
            carried = mu * lr / self.lr * self.m
            self.w = self.w * (1 - lr * self.decay) + mu * carried - (1 + mu) * lr * g
            self.m = carried - lr * g
        else:
            self.m = mu * self.m + g + self.decay * self.w
            self.w = self.w - lr * self.m
        self.lr = lr
        return norm

    def state_dict(self):
        key, m = 140_213_870_512, self.m.float()  # torch then keyed the state by `id`
        state, group = {
            "adam": (
                {"step": self.t, "exp_avg": m, "exp_avg_sq": self.v.float()},
                {"betas": self.betas, "eps": self.eps, "amsgrad": False},
            ),
            "nag": ({"momentum_buffer": m}, {"momentum": self.momentum, "lr_old": self.lr}),
            "sgd": ({"momentum_buffer": m}, {"momentum": self.momentum, "dampening": 0, "nesterov": False}),
        }[self.rule]
        group |= {"lr": self.lr, "weight_decay": self.decay, "params": [key]}
        return {"state": {key: state}, "param_groups": [group], "loss_scale": 32.0}


def model(dtype=torch.float16):
    """Its second parameter is fp32, as a norm's may be, and its last is channels_last."""
    values = [torch.randn(shape).to(dtype) for shape in SHAPES]
    values[1], values[3] = values[1].float(), values[3].to(memory_format=torch.channels_last)
    return list(map(nn.Parameter, values))


def gradients():
    return [torch.randint(-64, 64, shape) / 16 for shape in SHAPES]  # exact in bf16


def train_both(optimizer, params, published):
    """As fairseq's trainer does, with a changing rate, window and clip."""
    for lr, length, max_norm in (0.05, 1, 0), (0.02, 3, 0.5), (0.08, 2, 100.0), (0.01, 1, 0.5):
        window = [gradients() for _ in range(length)]
        optimizer.zero_grad()
        optimizer.set_lr(lr)
        for batch in window:
            backward(optimizer, *zip(params, batch, strict=True))
        optimizer.multiply_grads(1 / 7)
        norm = optimizer.clip_grad_norm(max_norm)
        optimizer.step()
        assert norm == pytest.approx(published.step(sum(map(flat, window)).double() / 7, lr, max_norm))
        torch.testing.assert_close(optimizer.fp32_params.detach(), published.w.float())
    for param, master in zip(params, optimizer.fp32_params.split([p.numel() for p in params]), strict=True):
        assert torch.equal(param.flatten(), master.to(param.dtype))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("rule", RULES)
def test_updates_follow_the_published_formulas(rule, dtype, backend):
    published = Published(rule, params := model(dtype))
    optimizer = published.build(params, fp16_scale_window=1)
    train_both(optimizer, params, published)
    assert optimizer.scaler.loss_scale == 4 * 2**4


def test_its_members_are_fairseqs():
    params = model()
    optimizer = Published("adam", params).build(iter(params))
    assert optimizer.optimizer_config == {"lr": 0.05, "betas": (0.8, 0.95), "eps": 1e-2, "weight_decay": 0.1}
    assert optimizer.optimizer is optimizer.fp32_optimizer.optimizer
    assert isinstance(optimizer.optimizer, torch.optim.Optimizer)
    assert isinstance(optimizer.fp32_params, nn.Parameter)
    assert_same(optimizer.fp32_params.detach(), flat(params))
    assert_same(optimizer.params, params)
    optimizer.set_lr(0.5)
    assert optimizer.get_lr() == optimizer.optimizer.param_groups[0]["lr"] == 0.5
    assert optimizer.state_dict()["loss_scale"] == optimizer.scaler.loss_scale == 4


# The loss scale


def test_the_scale_falls_at_an_overflow_and_grows_a_window_later():
    scaler, seen = DynamicLossScaler(init_scale=9.0, scale_factor=3.0, scale_window=2), []
    for overflow in 0, 0, 0, 1, 0, 0, 1, 1:
        scaler.update_scale(overflow)
        seen.append(scaler.loss_scale)
    assert seen == [9, 27, 27, 9, 9, 27, 9, 3]
    assert (DynamicLossScaler().loss_scale, DynamicLossScaler().scale_window) == (2**15, 2000)
    norms = 1e30, math.inf, math.nan, torch.tensor(math.inf)
    assert list(map(DynamicLossScaler.has_overflow, norms)) == [False, True, True, True]


@pytest.mark.parametrize(
    ("size", "frequency", "window"), [(8, 4, 512), (3, 1, 5461), (6, 1, 2730), (24, 2, 341), (1024, 32, 1)]
)
def test_a_fractional_window_still_grows_the_scale(size, frequency, window):
    scaler = build([half()], distributed_world_size=size, update_freq=[frequency]).scaler
    for _ in range(window):
        assert scaler.loss_scale == 4
        scaler.update_scale(False)
    assert scaler.loss_scale == 8


def test_an_overflow_raises_and_moves_nothing_but_the_scale(backend):
    a, b = half(1.0), half(1.0)
    optimizer = build([a, b], optimizer="adam", lr=[0.1], min_loss_scale=1)
    update(optimizer, (a, 1), (b, 1))
    before = copy.deepcopy([a, b, optimizer.state_dict()["state"]])
    backward(optimizer, (a, 1), (b, 1e5))
    with pytest.raises(OverflowError, match=r"\(parameter 1\); setting loss scale to: 2"):
        optimizer.clip_grad_norm(1.0)
    optimizer.step()
    backward(optimizer, (a, math.nan))
    with pytest.raises(FloatingPointError, match="Minimum loss scale"):
        optimizer.clip_grad_norm(0)
    assert_same([a, b, optimizer.state_dict()["state"]], before)


def test_overflow_is_noticed_without_a_clip(caplog):
    optimizer = build([w := half()], fp16_scale_window=1)
    backward(optimizer, (w, math.inf))
    optimizer.step()
    assert (w.item(), optimizer.scaler.loss_scale) == (0, 2)
    assert "update skipped" in caplog.text
    backward(optimizer, (w, 1))
    optimizer.step()
    assert (w.item(), optimizer.scaler.loss_scale) == (-1, 4)


# Gradients


def test_a_frozen_parameter_shifts_no_other():
    frozen, w = half([5.0, 6.0]).requires_grad_(False), half([1.0, 2.0])
    optimizer = build([frozen, w])
    update(optimizer, (w, 1))
    assert (frozen.tolist(), w.tolist(), optimizer.fp32_params.tolist()) == ([5, 6], [0, 1], [0, 1])
    frozen.requires_grad_(True)
    update(optimizer, (frozen, 2))
    assert (frozen.tolist(), w.tolist()) == ([3, 4], [0, 1])


@pytest.mark.parametrize("rule", RULES)
def test_a_parameter_without_a_gradient_is_left_alone(rule):
    used, unused = half(1.0), half(1.0)
    optimizer = build([used, unused], optimizer=rule, lr=[0.1], momentum=0.9, weight_decay=0.1)
    update(optimizer, (used, 1), (unused, 1))
    before = optimizer.fp32_params.tolist()
    optimizer.zero_grad()
    update(optimizer, (used, 1))
    assert optimizer.fp32_params[0] < before[0]
    assert optimizer.fp32_params[1] == before[1]


def test_micro_batches_are_summed_in_fp32(backend):
    optimizer = build([w := half()], fp16_init_scale=1)
    for gradient in 2048, 1, 1, 1, -2048:  # in fp16, 2048 + 1 is 2048
        backward(optimizer, (w, gradient))
    optimizer.step()
    assert w.item() == -3


def test_channels_last_trains_and_stays():
    conv = nn.Conv2d(2, 3, 2, bias=False).to(torch.float16, memory_format=torch.channels_last)
    nn.init.zeros_(conv.weight)
    gradient = torch.arange(24.0).view(3, 2, 2, 2)
    update(optimizer := build(conv.parameters()), (conv.weight, gradient))
    assert conv.weight.is_contiguous(memory_format=torch.channels_last)
    assert conv.weight.flatten().tolist() == optimizer.fp32_params.tolist() == [-n for n in range(24)]


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("c", [0.5, torch.tensor(2.0), 0, -1])
def test_calls_act_on_the_gradients_so_far_in_any_order(c, dtype):
    optimizer = build([w := parameter([0.0, 0.0], dtype)], fp16_scale_window=1)
    backward(optimizer, (w, torch.tensor([6.0, 8.0])))
    assert optimizer.clip_grad_norm(5) == 10  # and the scale grows
    assert optimizer.clip_grad_norm(0) == pytest.approx(5)
    optimizer.multiply_grads(c)
    backward(optimizer, (w, 1))
    optimizer.multiply_grads(2)
    optimizer.step()
    assert w.tolist() == pytest.approx([-2 * (3 * float(c) + 1), -2 * (4 * float(c) + 1)])
    assert optimizer.scaler.loss_scale == 8


def test_a_gradient_that_is_spoilt_after_the_clip_is_still_caught():
    optimizer = build([w := half()])
    backward(optimizer, (w, 1))
    optimizer.clip_grad_norm(10)
    w.grad.fill_(math.nan)
    optimizer.step()
    assert (w.item(), optimizer.scaler.loss_scale) == (0, 2)


@pytest.mark.parametrize("clips", [False, True])
@pytest.mark.parametrize("owner", ["model", "model, in place", "optimizer"])
def test_either_zero_grad_drops_the_whole_window(owner, clips):
    module = nn.ParameterList([w := half()])
    optimizer = build([w])
    backward(optimizer, (w, 100))
    backward(optimizer, (w, 100))
    if clips:
        assert optimizer.clip_grad_norm(1) == 200
    optimizer.zero_grad() if owner == "optimizer" else module.zero_grad(set_to_none=owner == "model")
    backward(optimizer, (w, 1))
    update(optimizer, (w, 2))
    assert w.item() == -3


def out_of_memory(_):
    raise RuntimeError("out of memory")


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("drops", [False, True])
def test_after_a_backward_pass_that_leaves_nothing_only_zero_grad_drops_the_window(drops, fails):
    module = nn.ParameterList([w := half()])
    optimizer = build([w])
    backward(optimizer, (w, 2))
    if fails:
        (loss := w.float()).register_hook(out_of_memory)
        with pytest.raises(RuntimeError, match="out of memory"):
            optimizer.backward(loss)
    else:
        backward(optimizer, (half(), 1))
    if drops:
        module.zero_grad()
    update(optimizer, (w, 1))
    assert w.item() == (-1 if drops else -3)


@pytest.mark.parametrize("c", [1, -1])
def test_a_dummy_batch_adds_nothing_and_drops_nothing(c):
    optimizer = build([w := half(), wide := parameter(0.0)])
    for pair in (w, 2), (w, 0), (w, 1), (wide, 0):
        backward(optimizer, pair)
    optimizer.multiply_grads(c)
    optimizer.step()
    assert w.item() == -3 * c


def test_a_closure_gives_the_gradients_and_the_result():
    optimizer = build([w := half()])
    assert optimizer.step(lambda: backward(optimizer, (w, 2)) or "loss") == "loss"
    assert w.item() == -2


def test_weights_loaded_later_are_the_ones_trained():
    optimizer = build([w := half()])
    w.data.fill_(5)
    update(optimizer, (w, 1))
    assert w.item() == optimizer.fp32_params.item() == 4


# The constructor


@pytest.mark.parametrize("kind", [torch.optim.Adagrad, torch.optim.RMSprop, surestep.AdamW])
def test_the_constructor_takes_any_optimizer_of_a_flat_parameter(kind):
    params = model()
    masters, twin = (nn.Parameter(flat(params) * (1 + 2**-14)) for _ in range(2))  # finer than fp16
    masters.data[35:38] = twin.data[35:38] = params[1].detach()
    optimizer, stock = (
        FP16Optimizer(options(), params, kind([masters], lr=0.1), masters),
        kind([twin], lr=0.1),
    )
    for _ in range(3):
        twin.grad = flat(batch := gradients())
        stock.step()
        update(optimizer, *zip(params, batch, strict=True))
        optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
    torch.testing.assert_close(masters, twin)
    assert optimizer.fp32_params is masters
    assert_same(params[0].detach().flatten(), masters.detach()[:35].half())


def test_the_constructor_refuses_parts_that_do_not_fit():
    params, masters = [half([1.0, 2.0])], parameter([1.0, 2.0])
    with pytest.raises(ValueError, match=r"fp32_params.*2 elements"):
        FP16Optimizer(options(), params, torch.optim.SGD([masters]), parameter([1.0]))
    with pytest.raises(ValueError, match=r"built on \[fp32_params\]"):
        FP16Optimizer(options(), params, torch.optim.SGD(params), masters)
    with pytest.raises(ValueError, match="listed twice"):
        build(2 * params)
    with pytest.raises(ValueError, match="no groups"):
        build([{"params": params}])


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"update_freq": [1, 2]}, "fp16-scale-window"),
        ({"optimizer": "adam", "adam_betas": "(0.9, 1 - abs(0.02))"}, "adam_betas"),
        ({"optimizer": "adam", "adam_betas": "0.9"}, "adam_betas"),
        ({"optimizer": "lamb"}, "'lamb': not one of .*adam"),
        ({"lr": 0.1}, "lr=0.1: must be a list"),
        ({"fp16_init_scale": 0}, "fp16_init_scale"),
        ({"threshold_loss_scale": -1}, "threshold"),
        ({"use_bmuf": True}, "use_bmuf"),
    ],
)
def test_a_bad_option_is_named(given, message):
    with pytest.raises(ValueError, match=message):
        build([half()], **given)


STAND_IN = """
import torch

class FairseqOptimizer:
    params = property(lambda self: self.optimizer.param_groups[0]["params"])

class Adagrad(FairseqOptimizer):
    def __init__(self, args, params):
        self.optimizer = torch.optim.Adagrad(params, lr=args.lr[0])

OPTIMIZER_REGISTRY = {"adagrad": Adagrad}

def build_optimizer(args, params):
    return OPTIMIZER_REGISTRY[args.optimizer](args, params)
"""
SCRIPT = """
import argparse, torch, fairseq.optim
from surestep.integrations.fairseq import FP16Optimizer

w = torch.zeros(2, dtype=torch.float16, requires_grad=True)
optimizer = FP16Optimizer.build_optimizer(argparse.Namespace(optimizer="adagrad", lr=[0.5]), [w])
optimizer.backward(3 * w.sum())
optimizer.step()
print(isinstance(optimizer, fairseq.optim.FairseqOptimizer), w.tolist())
"""


@pytest.mark.slow
def test_beside_fairseq_it_is_one_of_its_optimizers_and_builds_its_others(tmp_path):
    (tmp_path / "fairseq").mkdir()  # with the interface of 0.6, which no longer installs
    (tmp_path / "fairseq" / "optim.py").write_text(STAND_IN)
    env = {**os.environ, "SURESTEP_BACKEND": "reference"}
    output = subprocess.check_output([sys.executable, "-c", SCRIPT], cwd=tmp_path, env=env, text=True)
    assert output.strip() == "True [-0.5, -0.5]"


# Checkpoints


def test_the_masters_and_the_scalers_counter_are_saved():
    optimizer = build([w := half(1.0)], fp16_scale_window=3)
    for step in range(4):
        if step == 2:
            state = through_a_file(optimizer.state_dict())
            optimizer = build([w := half(w.item())], fp16_scale_window=3, fp16_init_scale=128)
            optimizer.load_state_dict(state)
        update(optimizer, (w, 2**-13))
    assert (w.item(), optimizer.scaler.loss_scale) == (1 - 2**-11, 8)


@pytest.mark.parametrize("rule", RULES)
def test_a_resume_after_any_call_is_exact(rule):
    start, batches = model(), [gradients() for _ in range(6)]
    calls = []
    for window in batches[:3], batches[3:4], batches[4:]:
        calls += [lambda o, batch=batch: backward(o, *zip(o.params, batch, strict=True)) for batch in window]
        calls += [lambda o: o.multiply_grads(1 / 3), lambda o: o.clip_grad_norm(1.0), FP16Optimizer.step]

    def run(stop):
        optimizer = Published(rule, start).build(copy.deepcopy(start), fp16_scale_window=2)
        for at, call in enumerate(calls):
            if at == stop:
                weights, state = optimizer.params, through_a_file(optimizer.state_dict())
                optimizer = Published(rule, start).build(model(), fp16_scale_window=2)
                optimizer.load_state_dict(state)  # before the weights
                for param, weight in zip(optimizer.params, weights, strict=True):
                    param.data.copy_(weight)
            call(optimizer)
        return optimizer.params, optimizer.fp32_params, optimizer.state_dict()

    expected = run(None)
    for stop in range(len(calls)):
        assert_same(run(stop), expected)


FORMAT_1 = Path(__file__).parents[1] / "data" / "fairseq-1.pt"  # `{rule: interrupted(rule).state_dict()}`


def small(rule):
    params = [half([1.0, -2.0]), half(3.0).requires_grad_(False), parameter([0.5])]
    if rule in RULES:
        return Published(rule, params).build(params, fp16_scale_window=3)
    masters = parameter([1.0, -2.0, 0.5])
    return FP16Optimizer(options(fp16_scale_window=3), params, torch.optim.Adagrad([masters]), masters)


def interrupted(rule):
    """After an update, and two micro-batches of the next."""
    w, _, wide = (optimizer := small(rule)).params
    update(optimizer, (w, 1), (wide, 2))
    backward(optimizer, (w, 3), (wide, -1))
    backward(optimizer, (w, -0.5))
    return optimizer


def layout(value):
    if isinstance(value, dict):
        return {key: layout(each) for key, each in value.items()}
    return (value.dtype, value.shape) if isinstance(value, torch.Tensor) else value


@pytest.mark.parametrize("rule", [*RULES, "adagrad"])
def test_a_state_of_format_1_still_resumes(rule):
    """Never write the file again: a new layout takes a new number, and a file of its own."""
    saved, expected, resumed = torch.load(FORMAT_1, weights_only=True)[rule], interrupted(rule), small(rule)
    today = expected.state_dict()
    assert today.keys() == saved.keys()
    assert all(layout(today[key]) == layout(saved[key]) for key in ("state", "loss_scale", "surestep"))
    for param, weight in zip(resumed.params, expected.params, strict=True):
        param.data.copy_(weight)
    resumed.load_state_dict(saved)
    for optimizer in expected, resumed:
        for _ in range(2):
            update(optimizer, (optimizer.params[0], 1), (optimizer.params[2], 1))
    torch.testing.assert_close(resumed.fp32_params, expected.fp32_params)
    assert resumed.scaler.loss_scale == 8


def trained(rule):
    """Half weights and a state, as fairseq would have saved them."""
    published = Published(rule, params := model())
    for lr in 0.05, 0.03:
        published.step(flat(gradients()).double(), lr, 1.0)
    published.w = flat(params).double()
    return published, params, published.state_dict()


@pytest.mark.parametrize("rule", RULES)
def test_fairseqs_flat_checkpoints_load(rule, backend):
    published, params, state = trained(rule)
    optimizer, before = build(params, optimizer=rule), copy.deepcopy(state)
    optimizer.load_state_dict(state, {"lr": 0.7})
    assert (optimizer.get_lr(), optimizer.scaler.loss_scale) == (0.7, 32)
    train_both(optimizer, params, published)
    assert_same(state, before)


def test_a_flat_checkpoint_of_apexs_adam_has_its_step_in_the_group():
    published, params, state = trained("adam")
    (entry,), (group,) = state["state"].values(), state["param_groups"]
    group["step"] = entry.pop("step")
    (optimizer := build(params, optimizer="adam")).load_state_dict(state)
    train_both(optimizer, params, published)


def test_a_flat_checkpoint_with_scaled_moments_is_refused():
    _, params, state = trained("adam")
    (entry,) = state["state"].values()
    entry |= {"exp_avg_scale": 1e-6, "exp_avg_sq_scale": 1e-9}
    with pytest.raises(ValueError, match="fp16-adam-stats"):
        build(params, optimizer="adam").load_state_dict(state)


@pytest.mark.parametrize("room", [0, 2])
def test_a_flat_checkpoint_skips_frozen_parameters(room):
    state = Published("sgd", [half()]).state_dict()
    (entry,) = state["state"].values()
    entry["momentum_buffer"] = torch.tensor([4.0] + room * [math.nan])
    optimizer = build([half([0.0, 0.0]).requires_grad_(False), w := half()])
    optimizer.load_state_dict(state, {"lr": 1.0, "momentum": 0.5})
    update(optimizer, (w, 1))
    assert w.item() == -3


@pytest.mark.parametrize("rule", RULES)
def test_a_state_of_another_optimizer_or_model_changes_nothing(rule):
    published = Published(rule, params := model())
    train_both(optimizer := published.build(params), params, published)
    before = copy.deepcopy(optimizer.state_dict())
    others = [Published(other, params) for other in RULES if other != rule]
    states = [other.state_dict() for other in [*others, Published(rule, params[1:])]]
    states += [other.build(params).state_dict() for other in others]
    states += [{"model": {}}, {**before, "surestep": {"format": 2}}, published.build(params[1:]).state_dict()]
    for state in states:
        with pytest.raises(ValueError, match="state_dict: "):
            optimizer.load_state_dict(state)
        assert_same(optimizer.state_dict(), before)


# Ranks


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = half(), half()

    def forward(self, a, b=None):
        return self.a.float() * a + (0 if b is None else self.b.float() * b)


@pytest.mark.parametrize("syncs", [False, True])
@ranks.on(2)
def test_two_ranks_make_the_update_of_all_their_micro_batches(syncs):
    ddp = ranks.wrap(pair := Pair(), find_unused_parameters=True)
    optimizer = build(ddp.parameters(), distributed_world_size=2)

    def window(*batches):
        for at, batch in enumerate(batches, 1):
            with nullcontext() if syncs or at == len(batches) else ddp.no_sync():
                optimizer.backward(ddp(*batch))
        optimizer.multiply_grads(2 / 4)  # the world size over the samples
        norm = optimizer.clip_grad_norm(0)
        optimizer.step()
        return norm

    assert window(*ranks.mine([(1, 16), (2,)], [(4,), (5,)])) == 5
    assert (pair.a.item(), pair.b.item()) == (-3, -4)
    with pytest.raises(OverflowError):
        window(*ranks.mine([(1,), (1,)], [(math.inf,), (1,)]))
    assert optimizer.scaler.loss_scale == 2
    assert window(*ranks.mine([(1,)], [(3,)])) == 1
    if not syncs:  # only one rank has a sum
        assert window(*ranks.mine([(1,), (1,), (1,)], [(5,)])) == 2
    assert (pair.a.item(), pair.b.item()) == (-4 if syncs else -6, -4)


@pytest.mark.parametrize("recovery", ["zero_grad", "multiply_grads"])
@ranks.on(2)
def test_one_rank_may_drop_what_it_has_so_far(recovery):
    ddp = ranks.wrap(pair := Pair(), gradient_as_bucket_view=True)
    optimizer = build(ddp.parameters(), distributed_world_size=2)
    for _ in range(3):  # DDP rebuilds its buckets on the way
        with ddp.no_sync():
            optimizer.backward(ddp(2, 4))
            optimizer.backward(ddp(1, 1) * 0)
        before = ranks.collectives()
        if ranks.mine(False, True):
            optimizer.zero_grad() if recovery == "zero_grad" else optimizer.multiply_grads(0)
        assert ranks.collectives() == before
        optimizer.backward(ddp(2, 2) * ranks.mine(0, 1))
        optimizer.step()
    assert (pair.a.item(), pair.b.item()) == (-6, -9)


@ranks.on(2)
def test_ranks_do_not_drift_apart_for_want_of_the_world_size():
    ddp = ranks.wrap(pair := Pair())
    optimizer = build(ddp.parameters())
    optimizer.backward(ddp(ranks.mine(1, 3), 0))
    optimizer.step()
    with ddp.no_sync():
        optimizer.backward(ddp(ranks.mine(1, 3), 0))
    optimizer.backward(ddp(1, 0))
    with pytest.raises(ValueError, match="no distributed_world_size"):
        optimizer.step()
    assert pair.a.item() == -2
