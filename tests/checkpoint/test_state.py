"""What a state holds, and how it is matched. Answers are worked out by hand, or come from stock torch."""

import copy
import io
import math
import warnings
from collections import deque

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.optim import lr_scheduler

import surestep
from surestep import CheckpointError, Stepper
from tests.support.tensors import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:a Stepper was dropped")


def weights(dtype=torch.float32, **values):
    pairs = [(name, nn.Parameter(torch.tensor([value], dtype=dtype))) for name, value in values.items()]
    return nn.ParameterDict(pairs)


def run(model, kind=surestep.SGD, options=(), **arguments):
    return model, Stepper(model, kind(model.parameters(), **{"lr": 1.0, **dict(options)}), **arguments)


def step(model, stepper, **gradients):
    with stepper.forward():
        loss = sum(model[name].float().sum() * gradient for name, gradient in gradients.items())
    return stepper.step(loss)


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


@pytest.fixture(params=["file", "model-first", "stepper-first"])
def resume(request, tmp_path):
    """Each way from one (model, stepper) to another."""

    def transfer(old, new):
        if request.param == "file":
            surestep.save(tmp_path / "run.pt", old[1])
            surestep.load(tmp_path / "run.pt", new[1])
        else:
            for part in (0, 1) if request.param == "model-first" else (1, 0):
                new[part].load_state_dict(through_a_file(old[part].state_dict()))
        return new

    return transfer


either_sgd = pytest.mark.parametrize("sgd", [surestep.SGD, torch.optim.SGD], ids=["ours", "foreign"])


def test_windows_keep_their_places_after_a_resume(resume):
    current = run(weights(w=0.0), accumulate=2)
    for at in range(10):
        if at == 4:
            current = resume(current, run(weights(w=9.0), accumulate=2))
        step(*current, w=1)
    assert (current[0]["w"].item(), current[1].updates) == (-5, 5)


def test_an_open_window_keeps_its_gradients(resume):
    old = run(weights(w=0.0), accumulate=2)
    step(*old, w=1)
    model, stepper = resume(old, run(weights(w=9.0), accumulate=2))
    assert step(model, stepper, w=3).micro_batches == 2
    assert model["w"].item() == -2


@either_sgd
def test_masters_survive(sgd, resume):
    current = run(weights(torch.float16, w=1.0), sgd, loss_scale=1024)
    for at in range(4):
        if at == 2:
            current = resume(current, run(weights(torch.float16, w=9.0), sgd, loss_scale=1024))
        step(*current, w=2**-13)
    assert current[0]["w"].item() == 1 - 2**-11


@either_sgd
def test_fp32_state_of_a_half_parameter_stays_fp32(sgd, resume):
    old, new = (run(weights(torch.float16, w=1.0), sgd, {"momentum": 1}, loss_scale=None) for _ in range(2))
    step(*old, w=1), step(*old, w=2**-12)
    model, stepper = resume(old, new)
    assert_same(stepper.optimizers[0].state[model["w"]]["momentum_buffer"], torch.tensor([1 + 2**-12]))


@pytest.mark.parametrize("saved", [256, surestep.DynamicLossScale(256)], ids=["static", "dynamic"])
def test_the_loss_scale_goes_on(saved, resume):
    old = run(weights(torch.float16, w=0.0), loss_scale=saved)
    model, stepper = resume(old, run(weights(torch.float16, w=0.0)))
    report = step(model, stepper, w=2)
    assert (report.loss_scale, report.applied, model["w"].item()) == (256, True, -2)


def test_hysteresis_and_skips_in_a_row_go_on(resume):
    scale = surestep.DynamicLossScale(8, hysteresis=2)
    old, new = (run(weights(torch.float16, w=0.0), loss_scale=scale, max_skips=2) for _ in range(2))
    step(*old, w=1e9)
    model, stepper = resume(old, new)
    with pytest.raises(surestep.DivergenceError):
        step(model, stepper, w=1e9)
    assert stepper.loss_scale == 4


def test_the_wrapper_still_reaches_the_inner_groups(resume):
    old, new = (run(weights(torch.bfloat16, w=0.0), torch.optim.SGD) for _ in range(2))
    model, stepper = resume(old, new)
    stepper.optimizers[0].param_groups[0]["lr"] = 0.5
    step(model, stepper, w=1)
    assert model["w"].item() == -0.5


def test_asking_for_the_state_takes_no_step(resume):
    old = run(weights(w=0.0), surestep.Adam)
    for model, stepper in (resume(old, run(weights(w=9.0), surestep.Adam)), old):
        step(model, stepper, w=1)
        assert model["w"].item() == pytest.approx(-1)


@either_sgd
def test_state_follows_names_through_reordered_layers(sgd, resume):
    old = run(weights(a=0.0, b=0.0), sgd, {"momentum": 0.5})
    step(*old, a=1, b=2)
    model, stepper = resume(old, run(weights(b=0.0, a=0.0), sgd, {"momentum": 0.5}))
    state = stepper.optimizers[0].state
    assert [(name, state[p]["momentum_buffer"].item()) for name, p in model.items()] == [("b", 2), ("a", 1)]


def test_groups_and_their_schedule_follow_reordered_layers(resume):
    def build(*order):
        model = weights(**dict.fromkeys(order, 0.0))
        optimizer = surestep.SGD([{"params": [model[n]], "lr": {"a": 1.0, "b": 8.0}[n]} for n in order])
        phases = [lr_scheduler.LambdaLR(optimizer, lambda k: 0.5**k) for _ in range(2)]
        return model, Stepper(model, optimizer, scheduler=lr_scheduler.SequentialLR(optimizer, phases, [9]))

    old = build("a", "b")
    step(*old, a=1, b=1)
    model, stepper = resume(old, build("b", "a"))
    step(model, stepper, a=1, b=1), step(model, stepper, a=1, b=1)
    assert (model["a"].item(), model["b"].item()) == (-1.75, -14)


def test_a_tied_parameter_is_found_under_either_name(resume):
    def build(first, second):
        model = weights(torch.bfloat16, **{first: 0.0})
        model[second] = model[first]
        return run(model, options={"momentum": 1}, accumulate=2)

    old = build("embed", "head")
    for gradient in (1, 1, 2):
        step(*old, embed=gradient)
    model, stepper = resume(old, build("head", "embed"))
    step(model, stepper, head=4)
    assert model["embed"].item() == -1 - (1 + 3)


@pytest.mark.slow
@pytest.mark.parametrize("wrapped_first", [True, False], ids=["removed", "added"])
def test_ddp_and_compile_may_come_and_go(wrapped_first, tmp_path):
    def build(wrapped):
        model = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3))
        if wrapped:
            model[1] = torch.compile(model[1], backend="eager")
            model = torch.compile(nn.parallel.DistributedDataParallel(model), backend="eager")
        return run(model, surestep.AdamW, accumulate=2)

    def train(model, stepper, micro_batches):
        for _ in range(micro_batches):
            with stepper.forward(), torch.compiler.set_stance("force_eager"):
                loss = model(torch.randn(4, 2)).sin().mean()
            stepper.step(loss)
        return stepper.fp32_weights()

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        old, new = build(wrapped_first), build(not wrapped_first)
        train(*old, 3)
        surestep.save(tmp_path / "run.pt", old[1])
        expected = train(*old, 3)
        surestep.load(tmp_path / "run.pt", new[1])
        assert_same(train(*new, 3), expected)
    finally:
        dist.destroy_process_group()


@either_sgd
@pytest.mark.parametrize("target", ["fp32", "fp16-mixed", "fp16-true", "bf16-true"])
@pytest.mark.parametrize("source", ["bf16-true", "fp16-true"])
def test_another_precision_loads_from_the_masters(source, target, sgd, resume):
    old = run(weights(w=1 + 2**-9 + 2**-20), sgd, precision=source, loss_scale=None)
    model, stepper = resume(old, run(weights(w=9.0), sgd, precision=target))
    step(model, stepper, w=0.25)
    assert stepper.fp32_weights()["w"].item() == 0.75 + 2**-9 + 2**-20


@either_sgd
@pytest.mark.parametrize("stop", [1, 2, 3])
@pytest.mark.parametrize("target", ["fp32", "fp16-mixed", "fp16-true", "bf16-true"])
@pytest.mark.parametrize("source", ["fp32", "fp16-mixed", "fp16-true", "bf16-true"])
def test_an_open_window_crosses_precisions_and_loss_scales(source, target, stop, sgd, tmp_path):
    model, stepper = run(weights(w=1 + 2**-20), sgd, precision=source, accumulate=4)
    for at, (gradient, weight) in enumerate([(0.25, 1), (0.125, 4), (0.5, 2), (0.25, 1)]):
        if at == stop:
            surestep.save(tmp_path / "run.pt", stepper)
            model, stepper = run(weights(w=9.0), sgd, precision=target, accumulate=4)
            surestep.load(tmp_path / "run.pt", stepper)
        stepper.step(model["w"].float().sum() * gradient, weight)
    assert stepper.fp32_weights()["w"].item() == 0.75 + 2**-20


def test_weights_that_are_not_the_checkpoints_win_over_its_masters():
    _, old = run(weights(w=1 + 2**-20), precision="bf16-true")
    model, stepper = run(weights(w=9.0))
    stepper.load_state_dict(old.state_dict())
    model.load_state_dict({"w": torch.tensor([5.0])})
    step(model, stepper, w=1)
    assert model["w"].item() == 4


@pytest.mark.filterwarnings("ignore:Validating sparse tensor")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_sparse_gradients_wait_in_an_open_window(dtype, resume):
    def build():
        table = nn.Embedding.from_pretrained(torch.zeros(3, 1, dtype=dtype), freeze=False, sparse=True)
        return run(table, accumulate=4)

    current = build()
    for at, row in enumerate([1, 1, 2, 1]):
        if at == 3:
            current = resume(current, build())
        current[1].step(current[0](torch.tensor([row])).sum())
    assert current[0].weight.flatten().tolist() == [0, -0.75, -0.25]


def test_a_mismatch_lists_missing_unexpected_and_reshaped_names():
    model = weights(kept=0.0, new=0.0)
    model["grown"] = nn.Parameter(torch.zeros(2))
    old, new = run(weights(kept=1.0, gone=1.0, grown=1.0)), run(model)
    with pytest.raises(CheckpointError) as error:
        new[1].load_state_dict(old[1].state_dict())
    lines = ["  missing: new", "  unexpected: gone", "  reshaped: grown ((1,) saved, (2,) here)"]
    assert str(error.value).splitlines()[1:] == lines


def two_optimizers(value):
    model = weights(torch.bfloat16, a=value, b=value)
    optimizers = [torch.optim.SGD([model["a"]], lr=1, momentum=0.5), surestep.AdamW([model["b"]], lr=value)]
    schedulers = [lr_scheduler.LambdaLR(each, lambda k: 1 / (k + 1)) for each in optimizers]
    stepper = Stepper(model, optimizers, scheduler=schedulers, accumulate=2)
    for _ in range(3 if value == 1 else 5):
        step(model, stepper, a=value, b=value)
    return model, stepper


def first_group(state):
    return state["optimizers"][1]["groups"][0]


FAULTS = {
    "upgrade surestep": lambda state: state.update(format=2),
    "moments='int4'": lambda state: first_group(state)["storage"].update(moments="int4"),
    "not made by surestep.Stepper": lambda state: state.pop("kind"),
    "damaged at updates": lambda state: state.pop("updates"),
    "damaged at loss_scale.scale": lambda state: state["loss_scale"].update(scale=math.nan),
    "damaged at window.sums.a": lambda state: state["window"]["sums"].update(a=[1.0]),
    "reshaped: a": lambda state: state["window"]["gradients"].update(a=torch.zeros(2)),
    "unexpected: c": lambda state: state["masters"].update(c=torch.zeros(1)),
    "open window on 2 ranks": lambda state: state.update(ranks=2),
    r"optimizers \['Adam', 'AdamW'\]": lambda state: state["optimizers"][0].update(kind="Adam"),
    r"schedulers \['LambdaLR'\]": lambda state: state["schedulers"].pop(),
    "saved with 0 groups": lambda state: state["optimizers"][1]["groups"].clear(),
    "group 0 of AdamW": lambda state: first_group(state).update(params=["a"]),
    # These are found by the second optimizer or scheduler, when the first has been loaded.
    "has no exp_avg": lambda state: state["optimizers"][1]["state"]["b"].pop("exp_avg"),
    "lr=nan": lambda state: first_group(state)["options"].update(lr=math.nan),
    "lr_lambdas": lambda state: state["schedulers"][1]["state"].pop("lr_lambdas"),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_refused_state_changes_nothing(message):
    state = two_optimizers(1.0)[1].state_dict()
    FAULTS[message](state)
    refusing, untouched = two_optimizers(2.0), two_optimizers(2.0)
    with pytest.raises(CheckpointError, match=message):
        refusing[1].load_state_dict(state)
    assert_same(refusing[1].state_dict(), untouched[1].state_dict())
    step(*refusing, a=1, b=1), step(*untouched, a=1, b=1)
    assert_same(refusing[1].fp32_weights(), untouched[1].fp32_weights())


def test_another_optimizer_under_the_same_wrapper_is_refused():
    _, adam = run(weights(torch.bfloat16, w=0.0), torch.optim.Adam)
    _, sgd = run(weights(torch.bfloat16, w=0.0), torch.optim.SGD, {"momentum": 0.9})
    with pytest.raises(CheckpointError, match=r"\['Adam'\], but the stepper has \['SGD'\]"):
        sgd.load_state_dict(adam.state_dict())
    with pytest.raises(CheckpointError, match=r"optimizer\.load_state_dict"):
        sgd.load_state_dict(adam.optimizers[0].state_dict())


@either_sgd
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_loaded_state_is_neither_changed_nor_aliased(dtype, sgd):
    old, new = (run(weights(dtype, w=0.0), sgd, {"momentum": 0.5}, accumulate=3) for _ in range(2))
    for _ in range(5):
        step(*old, w=1)
    state = old[1].state_dict()
    before = copy.deepcopy(state)
    new[1].load_state_dict(state)
    for _ in range(5):
        step(*new, w=3)
    assert_same(state, before)
    new[1].discard()


class Odd(torch.optim.SGD):
    """Keeps what torch's `load_state_dict` would spoil, and some state that is no parameter's."""

    def step(self, closure=None):
        codes = [torch.tensor([2**24 + 1]), torch.tensor([0.5], dtype=torch.bfloat16)]
        self.state[self.param_groups[0]["params"][0]] = {"codes": codes, "mode": "warm"}
        self.state["total"] = {"seen": torch.tensor(7)}


def test_a_foreign_optimizers_state_comes_back_as_it_was_stored(resume):
    old = run(weights(w=0.0), Odd)
    step(*old, w=1)
    _, stepper = resume(old, run(weights(w=0.0), Odd))
    assert_same(stepper.optimizers[0].state_dict(), old[1].optimizers[0].state_dict())


SCHEDULERS = {
    "numpy": lambda o: lr_scheduler.LambdaLR(o, lambda k: np.cos(k / 9)),
    "milestones": lambda o: lr_scheduler.MultiStepLR(o, [1, 4, 4]),
    "cyclic": lambda o: lr_scheduler.CyclicLR(o, 0.1, 1, 2, scale_fn=lambda k: 1 / k),
    "restarts": lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 2, 2),
    "swa": lambda o: torch.optim.swa_utils.SWALR(o, 0.1, 5),
    "chained": lambda o: lr_scheduler.ChainedScheduler([lr_scheduler.LinearLR(o), lr_scheduler.StepLR(o, 2)]),
    "home-made": lambda o: Table(o),
}


class Table:
    """A scheduler with no `state_dict`, that holds an array and a function."""

    def __init__(self, optimizer):
        self.optimizer, self.rates, self.shape, self.at = optimizer, np.linspace(1, 0, 9), lambda x: x * x, 0

    def step(self):
        self.at += 1
        self.optimizer.param_groups[0]["lr"] = self.shape(self.rates[self.at])


@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_schedule_goes_on_as_if_it_had_not_stopped(name, resume):
    def build():
        model = weights(w=0.0)
        optimizer = surestep.SGD(model.parameters(), lr=1.0, momentum=0.9)
        return model, Stepper(model, optimizer, scheduler=SCHEDULERS[name](optimizer))

    old = build()
    for _ in range(3):
        step(*old, w=1)
    new = resume(old, build())
    assert [step(*new, w=1).lr for _ in range(4)] == [step(*old, w=1).lr for _ in range(4)]


def test_state_that_could_not_be_loaded_is_refused_by_name():
    model = weights(w=0.0)
    scheduler = Table(optimizer := surestep.SGD(model.parameters()))
    scheduler.recent = deque()
    with pytest.raises(CheckpointError, match=r"Table\['recent'\] is a deque"):
        Stepper(model, optimizer, scheduler=scheduler).state_dict()


def test_gradients_that_were_changed_from_outside_are_not_saved_as_the_windows():
    model, stepper = run(weights(w=0.0), accumulate=2)
    step(model, stepper, w=1)
    model.zero_grad()
    with pytest.raises(RuntimeError, match="changed in an open window"):
        stepper.state_dict()


def test_there_is_no_state_in_the_middle_of_an_update():
    model, stepper = run(weights(w=0.0))
    stepper.register_gradient_hook(lambda _: stepper.state_dict())
    with pytest.raises(RuntimeError, match="call it from the loop"):
        step(model, stepper, w=1)


@pytest.mark.parametrize("later", [0, 1])
def test_dropping_a_window_warns_unless_all_of_it_was_saved(later):
    model, stepper = run(weights(w=0.0), accumulate=3)
    step(model, stepper, w=1)
    stepper.state_dict()
    for _ in range(later):
        step(model, stepper, w=1)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        del stepper
    assert len(caught) == later
