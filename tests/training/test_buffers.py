"""A skip undoes what forward passes wrote to any buffer, and a constant one is not copied again and again."""

import copy
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import surestep
from tests.support.steppers import INF, NAN, Point, assert_identical, defers, descend

WRITES = {
    "in place": lambda module, x: module.total.add_(x),
    "through data": lambda module, x: module.total.data.add_(x),
    "assigned": lambda module, x: setattr(module, "total", module.total + x),
    "data assigned": lambda module, x: setattr(module.total, "data", module.total + x),
}
every_write = pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)


class Summing(Point):
    """Adds its inputs up in a buffer, which the loss depends on."""

    def __init__(self, write=WRITES["in place"], size=2, dtype=torch.float32):
        super().__init__()
        self.write = write
        self.register_buffer("total", torch.zeros(size, dtype=dtype))

    def forward(self, x, gradient=1.0):
        if x is not None:
            self.write(self, x)
        return super().forward(gradient) + self.total[0].item()


def step(stepper, model, *arguments, weight=1, marked=True):
    with stepper.forward() if marked else nullcontext():
        loss = model(*arguments)
    return stepper.step(loss, weight)


@every_write
@pytest.mark.parametrize("bad", [(INF,), (NAN,), (100, INF)], ids=["inf", "nan", "only the gradient"])
@pytest.mark.parametrize("at", [0, 1, 5])
def test_a_buffer_holds_the_applied_windows_only(backend, write, bad, at):
    model = Summing(write)
    stepper = descend(model, accumulate=2)
    for window in range(7):
        step(stepper, model, 1)
        report = step(stepper, model, *(bad if window == at else (2,)))
        assert report.applied == (window != at)
    assert model.total.tolist() == [18, 18]


@pytest.mark.parametrize(("size", "dtype"), [((1 << 20) + 1, torch.float32), (2, torch.int64)])
def test_so_does_a_large_one_and_a_counter(size, dtype):
    model = Summing(size=size, dtype=dtype)
    stepper = descend(model)
    for gradient in INF, 1, INF, 1:
        step(stepper, model, 1, gradient)
    assert model.total.unique().tolist() == [2]


@every_write
def test_without_forward_one_overflow_costs_one_update(backend, write):
    model = Summing(write)
    stepper = descend(model)
    applied = [step(stepper, model, x, marked=False).applied for x in (1, 1, INF, 1)]
    assert applied == [True, True, False, True] and model.total.tolist() == [3, 3]


@every_write
def test_a_buffer_that_is_first_written_late_is_not_poisoned(backend, write):
    model = Summing(write)
    stepper = descend(model)
    applied = [step(stepper, model, x).applied for x in (*[None] * 9, INF, 1, 1)]
    assert applied[-1] and applied.count(False) <= 1 + defers(backend)
    assert model.total.isfinite().all()


@every_write
@pytest.mark.parametrize("x", [NAN, INF, -INF])
def test_a_dropped_micro_batch_does_not_poison_an_applied_window(backend, write, x):
    model = Summing(write)
    stepper = descend(model, accumulate=2)
    for last in 1, x, 1:
        step(stepper, model, 1)
        assert step(stepper, model, last, weight=float(last == 1)).applied


def test_a_mask_keeps_the_infinities_that_a_pass_writes(backend):
    model = Summing(lambda module, at: module.total[at].fill_(-INF), size=4)
    stepper = descend(model)
    for at, gradient in (1, 1), (2, INF), (3, 1):
        step(stepper, model, at, gradient)
    assert model.total.tolist() == [0, -INF, 0, -INF]


def test_an_applied_update_keeps_an_infinity_that_is_first_written_late(backend):
    model = Summing(lambda module, x: module.total[1].fill_(x))
    stepper = descend(model)
    for x, gradient in (1, 1), (-INF, 1), (2, INF):
        step(stepper, model, x, gradient)
    assert model.total.tolist() == [0, -INF]


def test_a_first_write_that_an_attribute_remembers_is_kept(backend):
    def initialize(module, x):
        if not module.initialized:
            module.total.fill_(x)
        module.initialized = True

    model = Summing(initialize)
    model.initialized = False
    assert not step(descend(model), model, 7, INF).applied
    assert model.total.tolist() == [7, 7]


def test_a_cache_that_grows_is_left_alone(backend):
    model = Summing(lambda module, size: setattr(module, "total", torch.ones(size)))
    stepper = descend(model)
    for size, gradient in (2, 1), (5, INF), (3, INF):
        step(stepper, model, size, gradient)
        assert model.total.tolist() == [1] * size


def test_a_skip_does_not_write_into_a_batch_that_a_buffer_keeps(backend):
    model, batch = Summing(lambda module, x: setattr(module, "total", x)), torch.ones(2)
    step(descend(model), model, batch, INF)
    assert (model.total.tolist(), batch.tolist()) == ([0, 0], [1, 1])


@pytest.mark.parametrize("edit", [lambda t: t.fill_(7), lambda t: t.data.fill_(7)], ids=["plain", "data"])
@pytest.mark.parametrize("x", [None, 1], ids=["constant", "written"])
@pytest.mark.parametrize("windows", [0, 1, 3])
def test_an_edit_between_windows_survives_a_skip(backend, edit, x, windows):
    model = Summing()
    stepper = descend(model)
    for _ in range(windows):
        step(stepper, model, x)
    edit(model.total)
    step(stepper, model, x, INF)
    assert model.total.tolist() == [7, 7]


def test_a_constant_buffer_is_copied_only_at_the_start():
    class Copies(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            large = any(getattr(each, "shape", None) == (5000,) for each in (result, *args[:1]))
            self.count += large and not func.is_view and func is not torch.ops.aten.equal.default
            return result

    model = Summing(size=5000)
    stepper = descend(model)
    step(stepper, model, None)
    with Copies() as copies:
        for gradient in 1, 1, INF, 1, 1:
            step(stepper, model, None, gradient)
    assert copies.count == 0


@every_write
@pytest.mark.parametrize("order", ["file", "model first", "stepper first"])
def test_a_skip_after_a_resume_inside_the_window_goes_back_before_it(write, order, tmp_path):
    model, resumed = Summing(write), Summing(write)
    stepper, later = descend(model, accumulate=2), descend(resumed, accumulate=2)
    for x in 1, 2, 100:
        step(stepper, model, x)
    surestep.save(tmp_path / "run.pt", stepper)
    loads = [(resumed, model), (later, stepper)]
    if order == "file":
        surestep.load(tmp_path / "run.pt", later)
    for target, source in {"file": [], "model first": loads, "stepper first": loads[::-1]}[order]:
        target.load_state_dict(source.state_dict())
    assert resumed.total.tolist() == [103, 103]
    step(later, resumed, NAN)
    assert resumed.total.tolist() == [3, 3]


def test_quantization_observers_see_the_applied_windows_only(backend):
    from torch.ao.quantization import FakeQuantize

    model = nn.Sequential(nn.Linear(2, 2), FakeQuantize())
    twin, stepper = copy.deepcopy(model), surestep.Stepper(model, surestep.SGD(model.parameters(), lr=0))
    for gain in NAN, 1, NAN, 1:
        inputs = torch.randn(4, 2)
        with stepper.forward():
            loss = model(inputs).sum() * gain
        if stepper.step(loss).applied:
            twin(inputs)
    assert_identical(model.state_dict(), twin.state_dict())


def test_discard_keeps_a_recalibration_that_had_no_backward_pass():
    model = nn.BatchNorm1d(2)
    stepper = descend(model)
    with stepper.forward():
        model(torch.full((4, 2), 10.0))
    stepper.discard()
    assert model.running_mean.tolist() == pytest.approx([1, 1])


def test_a_first_forward_pass_that_raises_is_undone():
    model = Summing()
    stepper = descend(model)
    with pytest.raises(KeyboardInterrupt), stepper.forward():
        model(5)
        raise KeyboardInterrupt
    assert model.total.tolist() == [0, 0]


@every_write
@pytest.mark.parametrize("at", [0, 2])
def test_discard_does_not_keep_an_overflow_that_had_no_backward_pass(write, at):
    model = Summing(write)
    stepper = descend(model)
    for _ in range(at):
        step(stepper, model, None)
    with stepper.forward():
        model(INF)
    stepper.discard()
    assert model.total.tolist() == [0, 0]


def test_without_forward_an_edit_through_data_survives_a_skip():
    model = Summing()
    stepper = descend(model)
    step(stepper, model, 1, marked=False)
    model.total.data.fill_(7)
    assert not step(stepper, model, None, INF, marked=False).applied
    assert model.total.tolist() == [7, 7]


def test_without_forward_a_skip_does_not_write_into_the_batch_either():
    model = Summing(lambda module, x: setattr(module, "total", x))
    stepper = descend(model)
    step(stepper, model, torch.ones(2), marked=False)
    batch = torch.full((2,), NAN)
    assert not step(stepper, model, batch, marked=False).applied
    assert batch.isnan().all() and model.total.tolist() == [1, 1]


def test_buffers_that_a_pass_ties_stay_tied():
    def write(module, x):
        module.total = module.twin = module.total + x

    model = Summing(write)
    model.register_buffer("twin", model.total)
    step(descend(model), model, 1)
    assert model.twin is model.total


def test_a_load_in_inference_mode_leaves_the_copies_writable():
    model = Summing()
    stepper = descend(model, accumulate=2)
    step(stepper, model, 1)
    with torch.inference_mode():
        model.load_state_dict(model.state_dict())
        stepper.state_dict()
    assert step(stepper, model, 1).applied
    assert model.total.tolist() == [2, 2]


@pytest.mark.parametrize("how", ["evaluation", "discard", "expanded"])
def test_a_buffer_that_refuses_writes_is_put_back_all_the_same(how):
    model = Summing(WRITES["assigned"])
    stepper = descend(model)
    step(stepper, model, 1)
    if how == "expanded":
        model.total = torch.ones(()).expand(2)
    elif how == "discard":
        with stepper.forward():
            stepper.backward(model(5))
    with torch.inference_mode():
        model(0) if how == "evaluation" else stepper.discard()
    assert not step(stepper, model, NAN).applied
    assert model.total.tolist() == [1, 1]
