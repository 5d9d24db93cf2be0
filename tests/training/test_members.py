"""What can be assigned on a stepper, and the scale of a running backward pass."""

import pytest
import torch

import surestep
from tests.support.steppers import Point, descend, point, value


@pytest.mark.parametrize("name", ["clip_norm", "clip_value"])
def test_an_assigned_clip_is_used_from_the_next_update(backend, name):
    model, stepper = point(**{name: 1})
    for limit, total in (1, -1), (0.25, -1.25), (None, -101.25):
        setattr(stepper, name, limit)
        stepper.step(model(100))
        assert (getattr(stepper, name), value(stepper)) == (limit, pytest.approx(total))
    with pytest.raises(ValueError, match=f"^{name}=0"):
        setattr(stepper, name, 0)


def test_assigning_one_clip_keeps_the_other_and_the_norm_type():
    model, stepper = point(start=[0, 0], clip_value=3, norm_type=1)
    stepper.clip_norm = 2
    stepper.step(model([1, 100]))
    assert value(stepper) == pytest.approx([-0.5, -1.5])


@pytest.mark.parametrize("assignment", [{"reduction": "sum"}, {"loss_scale": 8}, {"max_skips": 1}], ids=str)
def test_assigning_another_argument_changes_nothing_and_warns(assignment, caplog):
    model, stepper = point()
    ((name, given),) = assignment.items()
    setattr(stepper, name, given)
    assert f"stepper.{name} changes nothing" in caplog.text
    stepper.step(model(torch.nan))
    stepper.step(model(1), weight=5)
    assert (value(stepper), stepper.loss_scale) == (-1, 1)


def test_a_subclass_may_note_its_clip_before_it_calls_init():
    class Noting(surestep.Stepper):
        def __init__(self, model, clip_norm):
            self.clip_norm = clip_norm
            super().__init__(model, surestep.SGD(model.parameters()), clip_norm=clip_norm)

    assert Noting(Point(), 2).clip_norm == 2


def injecting(stepper, loss, balance):
    class Inject(torch.autograd.Function):
        @staticmethod
        def forward(ctx, loss, balance):
            return loss.clone()

        @staticmethod
        def backward(ctx, gradient):
            return gradient, stepper.backward_scale

    return Inject.apply(loss, balance)


@pytest.mark.parametrize("precision", ["fp32", "fp16-true"])
@pytest.mark.parametrize("weigh", [float, torch.tensor], ids=["numbers", "tensors"])
@pytest.mark.parametrize(("reduction", "expected"), [("mean", 20 / 8), ("sum", 20)])
def test_an_injected_gradient_counts_as_part_of_the_loss(backend, precision, weigh, reduction, expected):
    model = Point(w=0, router=0)
    stepper = descend(model, precision=precision, accumulate=3, loss_scale=64, reduction=reduction)
    for gradient, weight in (1, 5), (3, 1), (6, 2):
        stepper.step(injecting(stepper, model(gradient), model(router=gradient)), weigh(weight))
    assert [value(stepper), value(stepper, "router")] == pytest.approx([-expected] * 2)


def test_grad_and_a_diagnosis_have_a_backward_scale_too():
    model = Point(w=0, router=0)
    stepper = descend(model, loss_scale=64)

    def loss_fn(gradient):
        return injecting(stepper, model(1), model(router=gradient))

    assert stepper.grad(loss_fn(3), model.router)[0].item() == 3
    assert not surestep.diagnose(stepper, loss_fn, 3)
    assert surestep.diagnose(stepper, loss_fn, torch.inf)
    with pytest.raises(RuntimeError, match="no backward pass"):
        _ = stepper.backward_scale
