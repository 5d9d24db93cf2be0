"""A bad argument is a ValueError and a misuse a RuntimeError, at once and by name."""

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau, StepLR

import surestep
from surestep import DynamicLossScale, Stepper
from tests.support.steppers import INF, NAN, Point, defers, descend, point, value


def each(**values):
    return [(name, value) for name, bad in values.items() for value in bad]


@pytest.mark.parametrize(
    ("name", "bad"),
    each(
        precision=["bf16", 16, torch.bfloat16],
        keep_fp32=[["absent.*"], [3]],
        accumulate=[0, -1, 2.0, "auto", True, None],
        reduction=["none", None],
        clip_norm=[0, -1, NAN, "1"],
        norm_type=[0, -2, None],
        clip_value=[0, -1, NAN],
        scheduler=["cosine", [None], lambda step: 1],
        loss_scale=["dynamic", 0, -1, INF, NAN, True, DynamicLossScale],
        max_skips=[0, 1.5, None],
    ),
)
def test_a_bad_argument_is_named_and_leaves_the_model_as_it_was(name, bad):
    model = Point()
    with pytest.raises(ValueError, match=name):
        descend(model, **{"precision": "bf16-true", name: bad})
    assert model.w.dtype == torch.float32


@pytest.mark.parametrize(
    ("name", "bad"),
    each(
        init_scale=[0, INF, 2.0**30, 2.0**-20],
        growth_factor=[1, NAN],
        backoff_factor=[0, 1],
        growth_interval=[0, 1.5],
        hysteresis=[0],
        min_scale=[0, 2.0**20],
        max_scale=[1, INF],
    ),
)
def test_a_bad_dynamic_loss_scale_is_named(name, bad):
    with pytest.raises(ValueError, match=name):
        DynamicLossScale(**{name: bad})


def test_a_bad_accumulate_cannot_be_assigned():
    _, stepper = point(accumulate=2)
    with pytest.raises(ValueError, match="accumulate=0"):
        stepper.accumulate = 0
    assert stepper.accumulate == 2


def test_what_is_not_a_model_or_an_optimizer_is_refused():
    model = Point()
    optimizer = surestep.SGD(model.parameters())
    for bad in model.parameters(), [model.w], optimizer:
        with pytest.raises(ValueError, match=r"^model"):
            Stepper(bad, optimizer)
    for bad in [], surestep.SGD, [optimizer, None]:
        with pytest.raises(ValueError, match=r"^optimizer"):
            Stepper(model, bad)


def test_a_lazy_model_is_refused():
    with pytest.raises(ValueError, match=r"weight.*forward pass first"):
        descend(nn.LazyLinear(1), torch.optim.SGD)


def test_an_optimizer_that_needs_a_closure_is_refused():
    with pytest.raises(ValueError, match="LBFGS needs a closure"):
        point(torch.optim.LBFGS)


def test_schedulers_that_cannot_be_advanced_once_per_update_are_refused():
    model = Point()
    optimizer, other = surestep.SGD(model.parameters()), surestep.SGD(model.parameters())
    for scheduler, why in [
        (ReduceLROnPlateau(optimizer), r"ReduceLROnPlateau.*metrics"),
        (StepLR(other, 1), "another optimizer"),
        ([StepLR(optimizer, 1)] * 2, "twice"),
    ]:
        with pytest.raises(ValueError, match=why):
            Stepper(model, optimizer, scheduler=scheduler)


def test_a_parameter_in_two_optimizers_is_refused():
    model = Point(a=0, b=0)
    with pytest.raises(ValueError, match=r"^b: listed twice"):
        Stepper(model, [surestep.SGD(model.parameters()), torch.optim.SGD([model.b])])


def test_a_parameter_outside_the_model_is_refused():
    model, other = Point(), Point(stray=0)
    with pytest.raises(ValueError, match=r"stray.*ModuleDict"):
        Stepper(model, surestep.SGD([*model.named_parameters(), *other.named_parameters()]))


@pytest.mark.parametrize("window_is_open", [False, True])
def test_a_parameter_that_the_model_has_replaced_is_refused(window_is_open):
    model, stepper = point(accumulate=2)
    old = model.w
    if window_is_open:
        stepper.step(model(1))
    model.load_state_dict({"w": torch.ones(1)}, assign=True)
    with pytest.raises(RuntimeError, match=r"^w: .*assign=True"):
        stepper.step(model(1))
    assert (old.item(), model.w.item()) == (0, 1)


def test_a_replaced_layer_is_refused():
    model = nn.Sequential(nn.Sequential(Point()))
    stepper = descend(model)
    model[0][0] = Point()
    with pytest.raises(RuntimeError, match=r"^0\.0\.w: "):
        stepper.step(model(1))


@pytest.mark.filterwarnings("error")
def test_a_trainable_parameter_in_no_optimizer_draws_one_warning():
    model = Point(w=0, forgotten=0, thawed=0)
    model.thawed.requires_grad_(False)
    with pytest.warns(UserWarning, match=r"^forgotten: ") as caught:
        stepper = Stepper(model, surestep.SGD([model.w], lr=1), clip_norm=2)
    assert [warning.filename for warning in caught] == [__file__]
    stepper.step(model(1, forgotten=INF))
    assert (value(stepper), value(stepper, "forgotten"), model.forgotten.grad) == (-1, 0, None)
    model.thawed.requires_grad_(True)
    with pytest.warns(UserWarning, match=r"^thawed: "):
        stepper.step(model(1))


def test_a_model_that_turns_fp16_behind_an_unscaled_stepper_is_refused():
    model, stepper = point()
    model.half()
    with pytest.raises(RuntimeError, match="fp16"):
        stepper.step(model(1))


def test_a_bad_loss_weight_or_option_is_named_and_leaves_the_window_alone():
    model, stepper = point(accumulate=2)
    stepper.step(model(1))
    for name, bad in each(
        loss=[1.0, None, [model(1), model(1)], model(1).expand(2), torch.tensor(1)],
        weight=[-1, NAN, INF, None, "2", 1j, torch.ones(2), model(1)],
        retain=[True],
    ):
        with pytest.raises(ValueError, match=f"^{name}"):
            stepper.step(**{"loss": model(100), name: bad})
    stepper.step(model(3))
    assert value(stepper) == -2


@pytest.mark.parametrize("bad", [-1.0, NAN, INF])
def test_a_bad_tensor_weight_raises_or_is_a_skip_where_it_cannot_be_read(backend, bad):
    model, stepper = point()
    stepper.backward(model(1), torch.tensor(5))
    if defers(backend):
        assert not stepper.step(model(1), torch.tensor(bad)).applied
    else:
        with pytest.raises(ValueError, match=r"^weight"):
            stepper.step(model(1), torch.tensor(bad))
        stepper.discard()
    assert value(stepper) == 0


def test_a_sparse_gradient_for_adam_is_refused_before_any_optimizer_moves(backend):
    model = nn.ModuleDict({"dense": Point(), "table": nn.Embedding(2, 2, sparse=True)})
    optimizers = [torch.optim.SGD(model.dense.parameters()), surestep.Adam(model.table.named_parameters())]
    with pytest.raises(RuntimeError, match="weight has a sparse gradient"):
        Stepper(model, optimizers).step(model.dense(1) + model.table(torch.tensor([0])).sum())
    assert model.dense.w.item() == 0


def test_a_hook_must_be_callable():
    with pytest.raises(ValueError, match="callable"):
        point()[1].register_gradient_hook(None)


@pytest.mark.parametrize(
    "hook",
    [
        lambda _, gradients: gradients.clear(),
        lambda _, gradients: gradients.update(w=None),
        lambda _, gradients: gradients.update(w=gradients["w"].sum()),
        lambda stepper, _: stepper.flush(),
        lambda stepper, _: stepper.discard(),
    ],
)
def test_a_hook_that_does_more_than_edit_values_is_refused(hook):
    model, stepper = point(start=[0, 0])
    handle = stepper.register_gradient_hook(lambda gradients: hook(stepper, gradients))
    with handle, pytest.raises(RuntimeError, match="hook"):
        stepper.step(model(100))
    stepper.step(model(1))
    assert value(stepper) == [-1, -1]


def test_grad_refuses_a_mapping_of_inputs():
    model, stepper = point()
    with pytest.raises(ValueError, match=r"^inputs"):
        stepper.grad(model(1), {"w": model.w})
