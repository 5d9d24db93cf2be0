"""Each check of the stand-in for an accelerator passes on surestep as it is, and fails on a planted fault."""

import math
from contextlib import nullcontext

import pytest
import torch

import surestep
from surestep.optim.sums import Sums
from surestep.parallel.ranks import Ranks
from surestep.training.progress import Progress
from surestep.training.window import Window
from tests.support import stand_in
from tests.support.ranks import mine, on, step, value, wrap
from tests.support.steppers import Point, descend
from tests.training.engines.test_ddp import cast_and_wrap


def rates_after_a_skip():
    model = Point()
    optimizer = surestep.SGD(model.parameters(), lr=1.0)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    stepper = surestep.Stepper(model, optimizer, scheduler=scheduler)
    reports = [stepper.step(model(gradient)) for gradient in (1, math.nan, 1)]
    assert [report.lr for report in reports] == [[1], [0.5], [0.5]], "wrong rates"


def window_of_two():
    model = Point()
    stepper = descend(model, accumulate=2)
    step(stepper, model, w=1), step(stepper, model, w=10)
    assert value(stepper) == -5.5, "wrong sum"


def half_windows():
    model, stepper = cast_and_wrap(
        Point(a=0, b=0), "bf16-true", options={"bucket_cap_mb": 1e-6}, accumulate=3
    )
    for _ in range(9):  # the sums move into the buckets' twins, and again when DDP rebuilds those
        step(stepper, model, a=1, b=mine(1, 3))
    assert (value(stepper, "a"), value(stepper, "b")) == (-3, -6)


def check(scenario, owner, name, fault, message):
    with stand_in.accelerator():
        scenario()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SURESTEP_BACKEND", "cpu")
        patch.setattr(owner, name, fault)
        scenario()  # a plain CPU does not show it
        with stand_in.accelerator(), pytest.raises(AssertionError, match=message):
            scenario()


def test_a_schedule_that_is_not_taken_back_after_a_late_skip_is_caught():
    def settle(self, real=Progress.settle):
        self._pending = self._pending and (self._pending[0], lambda: None)
        real(self)

    check(rates_after_a_skip, Progress, "settle", settle, "wrong rates")


def test_a_gradient_that_is_left_in_its_static_buffer_is_caught():
    check(window_of_two, Window, "own_gradients", lambda self: None, "wrong sum")


@on(2)
@pytest.mark.parametrize("engine", ["ddp", "fsdp2"])
def test_an_object_collective_outside_a_device_guard_is_caught(engine, tmp_path):
    def save_and_load():
        model = wrap(Point(), engine)
        stepper = descend(model)
        stepper.log(accuracy=1.0)
        step(stepper, model, w=1)
        surestep.save(tmp_path / "run", stepper)
        surestep.load(tmp_path / "run", stepper)

    check(save_and_load, Ranks, "on_device", lambda self: nullcontext(), "outside a device guard")


@on(2)
def test_a_comm_hook_that_frees_a_sum_is_caught():
    def adopt(self, *arguments, real=Sums.adopt):
        real(self, *arguments)  # and lets go of what that has replaced

    check(half_windows, Sums, "adopt", adopt, "freed memory")
