"""Other people's schedulers: timm's, and those that hold another. A loop by hand gives the right rates."""

import copy
import io
import math

import pytest
import torch
from torch.optim.lr_scheduler import ChainedScheduler, ExponentialLR, LambdaLR, LRScheduler

import surestep
from surestep.training.scheduler_state import snapshot_schedulers
from tests.support.steppers import Point

pytestmark = pytest.mark.filterwarnings("ignore:.*lr_scheduler.step")


class Then(LRScheduler):
    """As most warm-up wrappers are written: its state dict has the other scheduler itself."""

    def __init__(self, optimizer, inner):
        self.inner = inner
        super().__init__(optimizer)

    def step(self):
        self.last_epoch += 1
        if self.last_epoch:
            self.inner.step()
        self._last_lr = self.inner.get_last_lr()


class Phases:
    """With no `state_dict`. It points at its current phase, and each phase points back."""

    def __init__(self, optimizer):
        self.current, self.seen = None, []
        self.phases = [LambdaLR(optimizer, lambda k: 1 + k), LambdaLR(optimizer, lambda k: 0.5**k)]
        self.current = self.phases[0]
        for phase in self.phases:
            phase.owner = self

    def step(self):
        self.seen.append(len(self.seen))
        if len(self.seen) == 2:
            self.current = self.phases[1]
        self.current.step()


class OverTimm(LRScheduler):
    def __init__(self, optimizer):
        self.inner = timm("CosineLRScheduler", t_initial=9)(optimizer)
        super().__init__(optimizer)

    def step(self):
        self.last_epoch += 1
        self.inner.step_update(self.last_epoch)


def timm(name, **options):
    def make(optimizer):
        kind = getattr(pytest.importorskip("timm.scheduler"), name)
        return kind(optimizer, **{"t_in_epochs": False, "warmup_t": 2, "warmup_lr_init": 0.1} | options)

    return make


SCHEDULERS = {
    "holds one": lambda o: Then(o, ExponentialLR(o, 0.5)),
    "holds one that holds one": lambda o: Then(o, Then(o, ExponentialLR(o, 0.5))),
    "inside torch's": lambda o: ChainedScheduler([Then(o, ExponentialLR(o, 0.5)), ExponentialLR(o, 0.9)]),
    "phases": Phases,
    "holds timm's": OverTimm,
    "timm cosine": timm("CosineLRScheduler", t_initial=4, cycle_limit=2, noise_range_t=(3, 6)),
    "timm step": timm("StepLRScheduler", decay_t=2, decay_rate=0.5),
    "timm multistep": timm("MultiStepLRScheduler", decay_t=[3, 5], decay_rate=0.5),
    "timm poly": timm("PolyLRScheduler", t_initial=9),
    "timm tanh": timm("TanhLRScheduler", t_initial=9),
}


def build(make):
    model = Point()
    optimizer = surestep.SGD(model.parameters(), lr=1.0)
    return model, surestep.Stepper(model, optimizer, scheduler=make(optimizer))


def by_hand(make, count):
    optimizer = torch.optim.SGD(Point().parameters(), lr=1.0)
    scheduler, rates = make(optimizer), []
    for updates in range(1, count + 1):
        rates.append(optimizer.param_groups[0]["lr"])
        scheduler.step_update(updates) if hasattr(scheduler, "step_update") else scheduler.step()
    return rates


@pytest.mark.parametrize("make", SCHEDULERS.values(), ids=SCHEDULERS)
def test_it_advances_once_for_each_applied_update_across_skips_and_a_resume(backend, make):
    def train(model, stepper):
        reports = [stepper.step(model(gradient)) for gradient in (1, math.nan, 1, 1, math.nan, 1)]
        return [report.lr[0] for report in reports if report.applied]

    old, new, file = build(make), build(make), io.BytesIO()
    rates = train(*old)
    torch.save(old[1].state_dict(), file)
    new[1].load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert rates + train(*new) == by_hand(make, 8)


@pytest.mark.parametrize("make", SCHEDULERS.values(), ids=SCHEDULERS)
def test_an_advance_can_be_taken_back_as_after_a_skip_that_a_gpu_reports_late(make):
    _, stepper = build(make)
    schedule, rates = stepper._core.progress.schedule, []
    for updates in range(1, 9):
        schedule.advance_undoably(updates)()
        rates += schedule.rates()
        schedule.advance(updates)
    assert rates == by_hand(make, 8)


def test_a_snapshot_copies_neither_the_optimizer_nor_the_model(monkeypatch):
    class Settings:
        pass

    model, stepper = build(SCHEDULERS["holds one"])
    (scheduler,), (optimizer,) = stepper.schedulers, stepper.optimizers
    scheduler.settings = Settings()
    vars(scheduler.settings).update(model=model, optimizer=optimizer)
    held = {"inner": scheduler.inner, "net": model, "w": model.w, "groups": optimizer.param_groups}
    vars(scheduler).update(held, zero=optimizer.zero_grad)
    monkeypatch.setattr(torch.nn.Parameter, "__deepcopy__", lambda *_: pytest.fail("a weight was copied"))
    snapshot_schedulers([scheduler], [model])()
    assert all(getattr(scheduler, name) is value for name, value in held.items())
    assert scheduler.inner.optimizer is scheduler.settings.optimizer is optimizer


def test_a_refused_load_leaves_a_held_scheduler_alone():
    old, (model, stepper) = build(SCHEDULERS["phases"]), build(SCHEDULERS["phases"])
    for _ in range(3):
        old[1].step(old[0](1))
    state = copy.deepcopy(old[1].state_dict())
    del state["schedulers"][-1]["state"]["lr_lambdas"]
    with pytest.raises(surestep.CheckpointError, match="lr_lambdas"):
        stepper.load_state_dict(state)
    assert [stepper.step(model(1)).lr[0] for _ in range(4)] == by_hand(Phases, 4)


def test_timms_schedulers_that_count_epochs_are_refused():
    plateau = pytest.importorskip("timm.scheduler").PlateauLRScheduler
    for make in timm("CosineLRScheduler", t_initial=9, t_in_epochs=True), plateau:
        with pytest.raises(ValueError, match=r"counts epochs.*t_in_epochs=False"):
            build(make)
