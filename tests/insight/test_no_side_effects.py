"""A diagnosis changes nothing."""

import copy
import gc
import random
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import surestep
from surestep import diagnose
from tests.support.steppers import PRECISIONS, as_input, assert_identical, descend, point, snapshot, value


class Stateful(nn.Module):
    """A forward pass changes all that it can."""

    def __init__(self):
        super().__init__()
        self.table, self.rnn = nn.Embedding(3, 4, max_norm=0.5), nn.RNN(4, 4)
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 4))
        self.calls, self.generator = 0, torch.Generator()
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        self.seen += 1
        noise = random.random() + np.random.rand() + torch.rand((), generator=self.generator)
        x = self.layers(x + self.table(torch.arange(len(x)) % 3).to(x.dtype))
        return self.rnn(x)[0].float().square().mean() * (noise + self.calls + self.seen)


def train(precision, kind, interruption):
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)
    model = Stateful()
    scale = surestep.DynamicLossScale(4, growth_interval=1)
    stepper = surestep.Stepper(
        model, kind(model.parameters(), lr=0.1), precision=precision, accumulate=3, loss_scale=scale
    )
    reports = []
    for _ in range(6):
        batch = as_input(torch.randn(3, 4), precision)
        interruption(stepper, model, batch)
        with stepper.forward():
            loss = model(batch)
        with torch.no_grad():
            interruption(stepper, model, batch)
        reports.append(stepper.step(loss))
    assert stepper.updates == 2
    return snapshot(stepper), stepper.loss_scale, [report.loss for report in reports if report]


def faulty(stepper, model, batch):
    finding = diagnose(stepper, lambda x: (model(x) * 0).sqrt(), batch)
    assert (finding.cause, finding.in_fp32) == ("undefined", True)


def raising(stepper, model, batch):
    with pytest.raises(ZeroDivisionError):
        diagnose(stepper, lambda x: model(x) + 1 / 0, batch)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("precision", "kind", "interruption"),
    [
        *((precision, surestep.AdamW, faulty) for precision in PRECISIONS),
        ("bf16-true", torch.optim.AdamW, faulty),
        ("fp16-weights", surestep.AdamW, raising),
    ],
)
def test_a_run_is_the_same_bit_for_bit_with_a_diagnosis_at_every_moment(precision, kind, interruption):
    assert_identical(train(precision, kind, interruption), train(precision, kind, lambda *_: None))


def test_the_model_keeps_its_tensors_its_hooks_and_its_modes():
    model = Stateful()
    model.layers[2].eval()
    stepper = descend(model, precision="fp16-weights", accumulate=2, loss_scale=4)
    with stepper.forward():
        loss = model(torch.randn(5, 4))
    stepper.step(loss)

    def state():
        tensors = [*model.parameters(), *model.buffers(), *(param.grad for param in model.parameters())]
        modules = [
            (each.training, list(vars(each)), len(each._forward_pre_hooks)) for each in model.modules()
        ]
        return [(id(each), each.data_ptr(), each._version, each.tolist()) for each in tensors], modules

    before, fired = state(), []
    model.rnn.weight_hh_l0.register_post_accumulate_grad_hook(fired.append)
    assert diagnose(stepper, lambda x: (model.train()(x) * 0).sqrt(), torch.randn(5, 4))
    assert state() == before and not fired
    assert stepper.flush().applied


def test_the_batch_and_the_networks_outside_the_stepper_are_left_alone():
    model, other = nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    params, leaf = list(model.parameters()), torch.randn(5, 4, requires_grad=True)
    batch = {"x": torch.randn(5, 4), "with_graph": leaf.exp()}
    before = copy.deepcopy([batch["x"], other.state_dict()])

    def loss_fn(batch):
        x = model(batch.pop("x").mul_(2) + batch["with_graph"])
        x = torch.utils.checkpoint.checkpoint(other, x, use_reentrant=True)
        return (x.sum() * 0).sqrt() + sum(param.square().sum() for param in params)

    assert diagnose(descend(model, precision="bf16-weights"), loss_fn, batch).in_fp32
    assert_identical([batch["x"], other.state_dict()], before)
    assert all(each.grad is None for each in (leaf, *params, *other.parameters()))
    batch["with_graph"].sum().backward()
    assert_identical(leaf.grad, leaf.exp())


def test_a_tensor_that_was_written_to_can_still_serve_a_graph_that_saved_it():
    model, kept = nn.Linear(4, 1), torch.ones(5, 4)
    stepper, loss = descend(model), model(kept).sum()
    assert not diagnose(stepper, lambda factor: model(kept.mul_(factor)).sum(), 2)
    assert stepper.step(loss).applied and kept.eq(1).all()


def test_it_works_under_inference_mode_and_inside_autocast():
    model = nn.Linear(4, 1)
    stepper, batch = descend(model, precision="fp16-mixed"), torch.full((5, 4), 1e6)
    with torch.inference_mode(), torch.autocast("cpu", torch.float16):
        finding = diagnose(stepper, lambda x: model(x).sum(), batch)
        assert torch.is_inference_mode_enabled() and torch.is_autocast_enabled("cpu")
    assert (finding.cause, finding.in_fp32) == ("overflow", False)


def test_each_pass_frees_its_graph_before_the_next_without_the_garbage_collector():
    model, activations = nn.Linear(4, 4), []

    def loss_fn(x):
        assert all(each() is None for each in activations)
        hidden = model(x).exp()
        activations.append(weakref.ref(hidden.untyped_storage()))
        return hidden.float().sum()

    stepper = descend(model, precision="fp16-mixed")
    gc.disable()
    try:
        assert diagnose(stepper, loss_fn, torch.randn(5, 4)).cause == "loss scale"
    finally:
        gc.enable()
    assert len(activations) > 2 and all(each() is None for each in activations)


@pytest.mark.parametrize("own", [False, True])
def test_a_loss_function_that_steps_any_stepper_is_refused_before_a_weight_moves(own):
    (model, first), (critic, second) = point(), point()

    def loss_fn(slope):
        first.step(model(slope)) if own else second.step(critic(slope))
        return model(slope)

    with pytest.raises(RuntimeError, match="it steps a stepper"):
        diagnose(first, loss_fn, 1)
    assert (value(first), value(second)) == (0, 0)
    assert first.step(model(1)).applied and second.step(critic(1)).applied
