"""An interrupt or an error leaves an update whole or absent, or else says that the state is torn."""

import signal
import threading

import pytest
import torch
from torch import nn

import surestep
from surestep.common import signals
from tests.support.signals import signal_at
from tests.support.steppers import Point, point, value

X = torch.randn(4, 8, generator=torch.Generator().manual_seed(0))


def build(library):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 1))
    optimizer = library.AdamW(model.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    scale = surestep.DynamicLossScale(8, growth_interval=1)
    options = {"precision": "bf16-weights", "scheduler": scheduler, "loss_scale": scale}
    return model, surestep.Stepper(model, optimizer, **options)


def loss_of(model, stepper):
    with stepper.forward():
        return model(X).float().square().mean()


def summary(stepper):
    state = stepper.state_dict()
    return (
        {name: each.tolist() for name, each in stepper.fp32_weights().items()},
        [float(entry["step"]) for entry in state["optimizers"][0]["state"].values()],
        (stepper.updates, stepper.loss_scale, stepper.schedulers[0].last_epoch, state["window"]),
    )


@pytest.mark.parametrize("library", [surestep, torch.optim], ids=["ours", "foreign"])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["SIGINT", "SIGTERM"])
def test_a_signal_anywhere_in_a_step_leaves_it_whole_or_absent(library, number):
    def second_step(at):
        model, stepper = build(library)
        stepper.step(loss_of(model, stepper))
        before, loss = summary(stepper), loss_of(model, stepper)
        try:
            with signal_at(at, number) as calls:
                stepper.step(loss)
        except KeyboardInterrupt:
            return before, None, stepper
        return before, calls, stepper

    before, calls, stepper = second_step(0)
    after, seen = summary(stepper), set()
    for at in range(2 + number % 4, len(calls), 8):
        _, finished, stepper = second_step(at)
        assert finished is None, "the signal was lost"
        assert summary(stepper) in (before, after), calls[at - 1]
        seen.add(stepper.updates)
    assert seen == {1, 2}


def test_a_signal_waits_for_every_optimizer_of_a_guarded_step():
    model = Point(a=0, b=0)
    optimizers = [torch.optim.SGD([model.a], lr=1), surestep.SGD([model.b], lr=1)]
    optimizers[0].register_step_post_hook(lambda *_: signal.raise_signal(signal.SIGINT))
    model(a=1, b=1).backward()
    with pytest.raises(KeyboardInterrupt), signal_at(0):
        surestep.guarded_step(optimizers)
    assert (model.a.item(), model.b.item()) == (-1, -1)


def test_a_handler_may_save_the_update_that_it_waited_for(tmp_path):
    model, stepper = point()
    stepper.register_gradient_hook(lambda _: signal.raise_signal(signal.SIGTERM))
    with signal_at(0, signal.SIGTERM):
        signal.signal(signal.SIGTERM, lambda *_: surestep.save(tmp_path / "run.pt", stepper))
        stepper.step(model(3))
        signal.signal(signal.SIGTERM, signal.default_int_handler)
    _, resumed = point()
    surestep.load(tmp_path / "run.pt", resumed)
    assert (resumed.updates, value(resumed)) == (1, -3)


@pytest.mark.parametrize(("patience", "updates"), [(60, 1), (-1, 0)], ids=["at once", "after a while"])
def test_a_second_signal_gets_through_only_after_a_while(monkeypatch, patience, updates):
    monkeypatch.setattr(signals, "_PATIENCE", patience)
    model, stepper = point()
    stepper.register_gradient_hook(lambda _: [signal.raise_signal(signal.SIGINT) for _ in range(2)])
    with pytest.raises(KeyboardInterrupt), signal_at(0):
        stepper.step(model(1))
    assert (stepper.updates, value(stepper)) == (updates, -updates)


def test_another_thread_can_step():
    model, stepper = point(torch.optim.SGD)
    thread = threading.Thread(target=stepper.step, args=(model(2),))
    thread.start()
    thread.join()
    assert value(stepper) == -2


@pytest.mark.parametrize("way_out", ["load", "train on"])
def test_an_optimizer_that_raises_half_way_tears_the_state(way_out, tmp_path, caplog):
    def out_of_memory(*_):
        raise torch.OutOfMemoryError

    model, path = Point(a=0, b=0), tmp_path / "run.pt"
    optimizers = [torch.optim.SGD([model.a], lr=1), torch.optim.SGD([model.b], lr=1)]
    stepper = surestep.Stepper(model, optimizers)
    surestep.save(path, stepper)
    with optimizers[1].register_step_pre_hook(out_of_memory), pytest.raises(torch.OutOfMemoryError):
        stepper.step(model(a=1, b=1))
    assert "torn" in caplog.text
    for saving in stepper.state_dict, lambda: surestep.save(path, stepper):
        with pytest.raises(RuntimeError, match=r"update 1 .* OutOfMemoryError.* torn"):
            saving()
    surestep.load(path, stepper) if way_out == "load" else stepper.step(model(a=1, b=1))
    surestep.save(path, stepper)
    assert (model.a.item(), model.b.item()) == ((0, 0) if way_out == "load" else (-2, -1))


def test_a_gradient_hook_that_raises_tears_nothing():
    model, stepper = point()
    with stepper.register_gradient_hook(lambda _: 1 / 0), pytest.raises(ZeroDivisionError):
        stepper.step(model(1))
    assert stepper.state_dict()["updates"] == value(stepper) == 0


def test_a_scheduler_that_raises_leaves_the_update_counted(backend):
    model = Point()
    optimizer = surestep.SGD(model.parameters(), lr=1)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: 1 / (1 - epoch))
    stepper = surestep.Stepper(model, optimizer, scheduler=scheduler)
    with pytest.raises(ZeroDivisionError):
        stepper.step(model(1))
    assert (stepper.state_dict()["updates"], value(stepper)) == (1, -1)
