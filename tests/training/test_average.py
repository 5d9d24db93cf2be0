"""The weight average, against one that is kept by hand in float64, and against other libraries'."""

import copy
import math
import pickle

import pytest
import torch
from torch import nn

import surestep
from surestep.kernels import reference
from surestep.kernels.choice import backend_for
from tests.support import stand_in
from tests.support.averages import ByHand, normed, train
from tests.support.optimizers import every_optimizer
from tests.support.steppers import INF, NAN, Point, assert_identical, batches, descend, mse, point, snapshot


def averaged(stepper, name="w"):
    return stepper.fp32_weights(ema=True)[name].squeeze().tolist()


def adamw(model, library=surestep, ema=0.75, **options):
    return surestep.Stepper(model, library.AdamW(model.parameters(), lr=0.05), ema=ema, **options)


@pytest.mark.parametrize("library", [surestep, torch.optim], ids=["ours", "foreign"])
@pytest.mark.parametrize("precision", ["fp32", "fp16-true"])
def test_the_average_follows_the_masters_and_changes_no_weight(backend, library, precision):
    model, data = normed(), batches(6)
    model.unused = nn.Parameter(torch.randn(3))
    data[2][0][0, 0] = NAN
    options = {"precision": precision, "accumulate": 2, "loss_scale": None}
    twin = copy.deepcopy(model)
    stepper, plain = adamw(model, library, **options), adamw(twin, library, ema=None, **options)
    expected = ByHand(stepper)
    with torch.no_grad():
        model.unused.add_(1), twin.unused.add_(1)
    expected.restart()
    train(stepper, model, data, precision, expected), train(plain, twin, data, precision)
    assert stepper.updates == 2
    expected.check()
    assert_identical(snapshot(stepper), snapshot(plain))


@every_optimizer
def test_our_optimizers_need_no_second_pass(kind, monkeypatch):
    monkeypatch.setenv("SURESTEP_BACKEND", "reference")
    monkeypatch.delattr(reference.Reference, "average")
    model = nn.Linear(4, 2)
    stepper = surestep.Stepper(model, kind.make(model.parameters(), lr=0.05), ema=0.75)
    train(stepper, model, batches(3), expected=(expected := ByHand(stepper)))
    expected.check()


@pytest.mark.parametrize("kind", [surestep.Muon, surestep.LAMB])
def test_of_an_optimizers_several_passes_only_the_last_moves_the_average(backend, kind, monkeypatch):
    monkeypatch.setattr(type(backend_for(torch.device("cpu"))), "average", None)
    model = nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 2))
    model[1].weight.requires_grad_(False)
    groups, data = surestep.groups.muon if kind is surestep.Muon else surestep.groups.no_decay, batches(4)
    stepper = surestep.Stepper(model, kind(groups(model, 0.1), lr=0.05), ema=0.75)
    data[1][0][0, 0] = NAN
    train(stepper, model, data, expected=(expected := ByHand(stepper)))
    expected.check()


@pytest.mark.parametrize(
    ("ema", "decays"),
    [
        (surestep.EMA(lambda n: 1 - 1 / n, start=1), [0, 0, 1 / 2, 2 / 3]),
        (surestep.EMA(0.5, start=2), [0, 0, 0.5, 0.5]),
        (surestep.EMA(0.9, warmup="yolov5"), [0.9 * (1 - math.exp(-n / 2000)) for n in (1, 2, 3, 4)]),
        (surestep.EMA(0.28, warmup="diffusers"), [0, 2 / 11, 3 / 12, 0.28]),
    ],
)
@pytest.mark.parametrize("deferred", [False, True])
def test_a_skip_moves_nothing_and_does_not_count(ema, decays, deferred, monkeypatch):
    monkeypatch.setenv("SURESTEP_BACKEND", "reference")
    monkeypatch.setattr(reference.Reference, "defers", deferred)
    (model, stepper), expected = point(ema=ema), 0.0
    for n, decay in enumerate(decays, 1):
        stepper.step(model(w=NAN)), stepper.step(model(w=-1))
        expected = decay * expected + (1 - decay) * n
    assert averaged(stepper) == pytest.approx(expected, rel=1e-6)


@pytest.mark.slow
def test_the_diffusers_warm_up_is_that_of_diffusers():
    utils = pytest.importorskip("diffusers.training_utils")
    model = normed()
    stepper, theirs = (
        adamw(model, ema=surestep.EMA(0.4, warmup="diffusers")),
        utils.EMAModel(model.parameters(), 0.4),
    )
    for batch in batches(8):
        train(stepper, model, [batch])
        theirs.step(model.parameters())
    with stepper.use_ema():
        torch.testing.assert_close(list(model.parameters()), theirs.shadow_params)


@pytest.mark.slow
def test_timms_warm_up_is_that_of_timm():
    utils = pytest.importorskip("timm.utils")
    model = normed()
    stepper = adamw(model, ema=surestep.EMA(0.7, warmup="timm"))
    theirs = utils.ModelEmaV3(model, 0.7, use_warmup=True)
    for batch in batches(8):
        train(stepper, model, [batch])
        theirs.update(model, step=stepper.updates)
    torch.testing.assert_close(stepper.fp32_weights(ema=True), theirs.module.state_dict())


def test_until_an_update_is_applied_the_average_is_whatever_was_loaded():
    with stand_in.accelerator():
        model, stepper = point(ema=0.5)
        stepper.step(model(w=INF))
        model.w.data.fill_(4)
        stepper.step(model(w=INF))
        model.w.data.fill_(8)
        assert averaged(stepper) == 8
        stepper.step(model(w=2))
        assert averaged(stepper) == 7


def test_the_host_does_not_wait(gpu, no_waiting):
    model = normed().to(gpu)
    stepper, data = adamw(model), [[each.to(gpu) for each in batch] for batch in batches(3)]
    train(stepper, model, data[:2])
    with no_waiting():
        train(stepper, model, data[2:])


def test_only_what_has_been_trainable_takes_memory_and_stays_averaged(backend):
    model = Point(w=0, late=8, never=3)
    stepper = descend(model, torch.optim.SGD, ema=0.5)
    model.late.requires_grad_(False), model.never.requires_grad_(False)
    stepper.step(model(w=-4))
    assert stepper.state_dict()["ema"]["averages"].keys() == {"w"}
    model.late.requires_grad_(True), model.w.requires_grad_(False)
    stepper.step(model(late=4))
    found = stepper.fp32_weights(ema=True, frozen=False)
    assert {name: each.item() for name, each in found.items()} == {"w": 3, "late": 6}


def test_a_step_hooks_edit_is_part_of_the_update(backend):
    model, stepper = point(ema=0.5)
    stepper.optimizers[0].register_step_post_hook(lambda *_: model.w.data.clamp_(max=2))
    stepper.optimizers[0].register_step_pre_hook(lambda *_: stepper.fp32_weights(ema=True) and None)
    stepper.step(model(w=-10))
    assert averaged(stepper) == 1


def test_a_state_dict_that_hides_its_parameters_never_passes_for_the_average():
    model, stepper = point(ema=0.5)
    stepper.step(model(w=-4))
    model.register_state_dict_post_hook(lambda _, state, *__: state.update(w=state["w"].half()))
    with pytest.raises(ValueError, match="in the place of w"):
        stepper.fp32_weights(ema=True)
    with stepper.use_ema():
        assert model.state_dict()["w"] == 2


def test_the_average_follows_a_model_that_changes_its_layout_and_dtype(backend):
    model = nn.Conv2d(3, 4, 2)
    stepper = adamw(model)
    expected = ByHand(stepper)
    for change in {}, {"memory_format": torch.channels_last}, {"dtype": torch.float64}:
        model.to(**change)
        stepper.step(model(torch.randn(1, 3, 4, 4, dtype=model.weight.dtype)).square().mean())
        expected.update()
        expected.check()


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(4, 2)
        self.register_buffer("replaced", torch.zeros(()))
        self.register_buffer("calls", torch.tensor(0))
        self.register_buffer("mask", torch.tensor([0.1, -INF]))
        self.register_buffer("adjacency", torch.eye(2).to_sparse())
        self.register_buffer("cache", torch.ones(2), persistent=False)

    def forward(self, inputs):
        self.replaced = self.replaced + 4
        self.calls += 1
        return super().forward(inputs)


@pytest.mark.parametrize(("buffers", "expected"), [("average", 5), ("copy", 8)])
def test_floating_point_buffers_are_averaged_or_copied(backend, buffers, expected):
    model = Counting()
    stepper = adamw(model, ema=surestep.EMA(0.5, buffers=buffers))
    train(stepper, model, batches(2))
    assert (averaged(stepper, "replaced"), averaged(stepper, "calls")) == (expected, 2)
    assert_identical(stepper.fp32_weights(ema=True)["mask"], model.mask)
    assert "cache" not in stepper.state_dict()["ema"]["averages"]
    with stepper.use_ema():
        assert model.replaced == expected
        model(torch.ones(4))
    assert (model.replaced, model.calls) == (8, 2)


def assert_only_evaluation_works(stepper, model, data, precision, path):
    for refused in (
        lambda: train(stepper, model, data[:1], precision),
        lambda: next(stepper.run(data, lambda batch: mse(model, batch, precision))),
        lambda: surestep.save(path, stepper),
        lambda: pickle.dumps(stepper),
        stepper.flush,
        stepper.fp32_weights,
    ):
        with pytest.raises(RuntimeError, match="use_ema"):
            refused()


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
@pytest.mark.parametrize("spoilt", [False, True])
def test_use_ema_leaves_no_trace_even_in_an_open_window(precision, spoilt, tmp_path, monkeypatch):
    monkeypatch.setenv("SURESTEP_BACKEND", "reference")
    start, data, ends = normed(), batches(6), []
    data[3][0][0, 0] = NAN if spoilt else 0
    for evaluates in True, False:
        model = copy.deepcopy(start)
        optimizer = surestep.AdamW(model.parameters(), lr=0.05, master="split")
        stepper = surestep.Stepper(model, optimizer, precision=precision, accumulate=2, ema=0.75)
        train(stepper, model, data[:3], precision)
        if evaluates:
            expected = stepper.fp32_weights(ema=True)
            with pytest.raises(KeyError), stepper.use_ema(), stepper.use_ema():
                rounded = {name: expected[name].to(each.dtype) for name, each in model.state_dict().items()}
                assert_identical(model.state_dict(), rounded)
                assert_identical(stepper.fp32_weights(ema=True), expected)
                assert_only_evaluation_works(stepper, model, data, precision, tmp_path / "run.pt")
                raise KeyError
        train(stepper, model, data[3:], precision)
        ends.append((snapshot(stepper), stepper.fp32_weights(ema=True)))
    assert_identical(*ends)


def test_a_graph_from_before_the_block_is_good_and_one_from_inside_is_refused():
    model, (batch,) = normed(), batches(1)
    stepper = adamw(model)
    train(stepper, model, [batch])
    before = mse(model, batch)
    with stepper.use_ema():
        inside = mse(model, batch)
    with pytest.raises(RuntimeError, match="inplace"):
        inside.backward()
    assert stepper.step(before).applied


def test_an_enclosing_autocast_serves_no_stale_weights():
    model, one = nn.Linear(1, 1, bias=False), torch.ones(1, 1)
    nn.init.zeros_(model.weight)
    stepper = descend(model, ema=0.5)
    stepper.step(-4 * model(one).sum())
    with torch.autocast("cpu"):
        seen = [model(one).item()]
        with stepper.use_ema():
            seen.append(model(one).item())
        seen.append(model(one).item())
    assert seen == [4, 2, 4]


@pytest.mark.parametrize("how", ["file", "state", "pickle"])
@pytest.mark.parametrize("before", [0, 5])
def test_a_resumed_run_has_the_same_average(how, before, tmp_path):
    def build():
        model = normed()
        return model, adamw(model, ema=surestep.EMA(0.9, warmup="timm"), accumulate=2)

    (model, stepper), (twin, resumed), data = build(), build(), batches(10)
    train(stepper, model, data[:before]), train(resumed, twin, data[:2])
    if how == "file":
        surestep.save(tmp_path / "run.pt", stepper), surestep.load(tmp_path / "run.pt", resumed)
    elif how == "state":
        resumed.load_state_dict(stepper.state_dict()), twin.load_state_dict(model.state_dict())
    else:
        twin, resumed = pickle.loads(pickle.dumps((model, stepper)))
    train(stepper, model, data[before:]), train(resumed, twin, data[before:])
    assert_identical(resumed.fp32_weights(ema=True), stepper.fp32_weights(ema=True))


def test_checkpoints_load_with_and_without_an_average(tmp_path, caplog):
    (model, plain), (twin, stepper) = point(), point(ema=surestep.EMA(lambda n: 1 - 1 / n))
    plain.step(model(w=-10)), stepper.step(twin(w=5))
    surestep.save(tmp_path / "run.pt", plain), surestep.load(tmp_path / "run.pt", stepper)
    assert averaged(stepper) == 10
    stepper.step(twin(w=-1))
    surestep.save(tmp_path / "run.pt", stepper), surestep.load(tmp_path / "run.pt", stepper)
    stepper.step(twin(w=-1))
    assert (averaged(stepper), caplog.messages) == (11.5, [])
    surestep.load(tmp_path / "run.pt", plain)
    assert model.w == 11 and "average is left out" in caplog.text

    state = stepper.state_dict()
    state["ema"]["averages"]["w"] = torch.zeros(7)
    with pytest.raises(surestep.CheckpointError, match="reshaped: w"):
        stepper.load_state_dict(state)


@pytest.mark.parametrize(
    "options",
    [
        {"decay": 1},
        {"decay": NAN},
        {"decay": "0.9"},
        {"warmup": True},
        {"start": -1},
        {"start": 0.5},
        {"buffers": "no"},
    ],
    ids=str,
)
def test_bad_options_are_refused_by_name(options):
    with pytest.raises(ValueError, match=f"^{next(iter(options))}="):
        surestep.EMA(**options)


def test_what_cannot_work_is_refused():
    for ema in True, 1.0, -0.1, "timm":
        with pytest.raises(ValueError, match=r"^ema="):
            point(ema=ema)
    with pytest.raises(ValueError, match="function"):
        surestep.EMA(lambda n: 0.5, warmup="timm")
    model, stepper = point(ema=surestep.EMA(lambda n: 2))
    with pytest.raises(ValueError, match="gave 2 for n=1"):
        stepper.step(model(w=1))
    assert stepper.state_dict()["updates"] == model.w == 0
    model, stepper = point()
    with pytest.raises(ValueError, match="no average"):
        stepper.fp32_weights(ema=True)
    with pytest.raises(RuntimeError, match="no average"), stepper.use_ema():
        pass


def test_a_schedule_free_optimizer_is_refused_before_the_cast():
    schedulefree, model = pytest.importorskip("schedulefree"), normed()
    with pytest.raises(ValueError, match="schedule-free"):
        surestep.Stepper(
            model, schedulefree.AdamWScheduleFree(model.parameters()), precision="bf16-true", ema=0.9
        )
    assert model[0].weight.dtype == torch.float32


@pytest.mark.parametrize(
    ("ema", "expected"),
    [("5e-1", 2), ({"decay": 0.5, "start": 1}, 4), ({"decay": lambda n: 0.75}, 1), (surestep.EMA(0.25), 3)],
)
def test_a_config_takes_a_decay_or_the_options(ema, expected):
    model = Point(w=0)
    stepper = surestep.build(model, {"optimizer": {"type": "SGD", "lr": 1.0}, "ema": ema})
    stepper.step(model(w=-4))
    assert averaged(stepper) == expected
    with pytest.raises(ValueError, match=r"ema\.warmup: .*did you mean 'timm'"):
        surestep.build(model, {"optimizer": "SGD", "ema": {"warmup": "tim"}})
