"""A stepper and `guarded_step` on what Accelerate and Fabric have wrapped, against the same without them."""

import contextlib
import warnings

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from lightning.fabric import Fabric
from lightning.fabric.plugins import MixedPrecision
from lightning.fabric.strategies import DDPStrategy
from torch import nn

import surestep
from tests.support import ranks
from tests.support.foreign import Tables, make
from tests.support.lightning import StartedRanks
from tests.support.steppers import HALF_STORED, INF, Point, assert_identical, value
from tests.support.transformers import launched

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:a Stepper was dropped")]

SCALER = {"init_scale": 256.0, "growth_interval": 2}


class WithAccelerate:
    def __init__(self, precision="32-true", **options):
        self.own = Accelerator(cpu=True, mixed_precision=self.NAMES.get(precision, "no"), **options)
        if precision == "16-mixed":  # what it sets up on a GPU
            self.own.native_amp, self.own.scaler = True, torch.amp.GradScaler("cpu", **SCALER)
        self.scaler, self.dtype = self.own.scaler, TRUE.get(precision, torch.float32)

    NAMES = {"bf16-mixed": "bf16", "16-mixed": "fp16"}  # noqa: RUF012

    def setup(self, model, *optimizers):
        return self.own.prepare(model if self.dtype == torch.float32 else model.to(self.dtype), *optimizers)

    def save(self, path, *_):
        self.own.save_state(path)
        self.own.wait_for_everyone()

    def load(self, path, *_):
        self.own.load_state(path)


class WithFabric:
    def __init__(self, precision="32-true", **options):
        self.scaler = None
        if precision == "16-mixed":  # by name, it would fall back to bf16 on a CPU
            self.scaler = torch.amp.GradScaler("cpu", **SCALER)
            options["plugins"] = MixedPrecision(precision, "cpu", self.scaler)
        else:
            options["precision"] = precision
        if dist.is_initialized():
            options |= {"devices": 2, "strategy": DDPStrategy(cluster_environment=StartedRanks())}
        self.own = Fabric(accelerator="cpu", **options)
        self.own.launch()
        self.setup = self.own.setup

    def save(self, path, *objects):
        self.own.save(path, {str(at): each for at, each in enumerate(objects)})

    def load(self, path, *objects):
        self.own.load(path, {str(at): each for at, each in enumerate(objects)})


TRUE = {"bf16-true": torch.bfloat16, "16-true": torch.float16}
AUTOCAST = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}
TRAINERS = {"accelerate": WithAccelerate, "fabric": WithFabric}
KINDS = {"ours": surestep.AdamW, "foreign": torch.optim.AdamW}
# The trainer's precision, and the stepper's.
PRECISIONS = [(theirs, None) for theirs in ("32-true", *AUTOCAST, *TRUE)]
PRECISIONS += [("32-true", ours) for ours in ("bf16-mixed", "fp16-mixed", *HALF_STORED)]

each_trainer = pytest.mark.parametrize("name", TRAINERS)
each_kind = pytest.mark.parametrize("kind", KINDS)


@pytest.fixture(autouse=True)
def fresh_state():
    with launched():
        yield


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = nn.Linear(4, 6), nn.Linear(6, 2)

    def forward(self, x):
        hidden = self.first(x.to(self.first.weight.dtype))
        self.computed_in = hidden.dtype
        return self.second(hidden.tanh()).float()


class Run:
    """Windows of two under a clip and a schedule. Without `name`, the same with no trainer."""

    def __init__(self, name, kind, theirs, ours):
        self.net = Net()
        optimizer, options = KINDS[kind](self.net.parameters(), lr=0.05), {"precision": ours}
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        if dist.is_initialized():
            optimizer = surestep.cast(self.net, optimizer, ours)
        self.context = contextlib.nullcontext
        if name:
            self.trainer = TRAINERS[name](theirs)
            self.model, self.optimizer = self.trainer.setup(self.net, optimizer)
        else:
            self.net.to(TRUE[theirs]) if theirs in TRUE else None
            self.model, self.optimizer = (
                ranks.wrap(self.net) if dist.is_initialized() else self.net,
                optimizer,
            )
            if theirs in AUTOCAST:
                self.context = lambda: torch.autocast("cpu", AUTOCAST[theirs])
        if theirs == "16-true" or "fp16" in (ours or "") or (theirs == "16-mixed" and not name):
            options["loss_scale"] = surestep.DynamicLossScale(**SCALER)
        self.stepper = surestep.Stepper(
            self.model, self.optimizer, accumulate=2, clip_norm=0.5, scheduler=scheduler, **options
        )

    def train(self, start, stop):
        rank = dist.get_rank() if dist.is_initialized() else 0
        for at in range(start, stop):
            x = torch.randint(-4, 4, (3, 4), generator=torch.Generator().manual_seed(2 * at + rank)) / 4
            with self.stepper.forward(), self.context():
                output = self.model(x)
            if at == 2 and rank == 0:
                output.register_hook(lambda gradient: gradient * INF)
            self.stepper.step((output - 1).square().mean(), 1 + at % 2)
        return self

    def outcome(self):
        stepper = self.stepper
        rate, scale = self.optimizer.param_groups[0]["lr"], stepper.state_dict()["loss_scale"]
        return stepper.fp32_weights(), stepper.updates, rate, scale, dict(self.net.state_dict())


def compare_and_resume(name, kind, theirs, ours, folder, cut):
    plain = Run(None, kind, theirs, ours).train(0, 12)
    with launched():
        run = Run(name, kind, theirs, ours).train(0, cut)
        surestep.save(folder / "ours", run.stepper)
        run.trainer.save(folder / "theirs", run.model, run.optimizer)
        assert_identical(run.train(cut, 12).outcome(), plain.outcome())
        assert run.stepper.updates == 5 and run.net.computed_in == plain.net.computed_in
        run = Run(name, kind, theirs, ours)
        surestep.load(folder / "ours", run.stepper)
        assert_identical(run.train(cut, 12).outcome(), plain.outcome())
        run = Run(name, kind, theirs, ours)
        run.trainer.load(folder / "theirs", run.model, run.optimizer)
        assert_identical(run.train(cut, 12).outcome(), plain.outcome())
    surestep.load(folder / "ours", plain.stepper)  # the names are those of the bare model


@each_trainer
@each_kind
@pytest.mark.parametrize(("theirs", "ours"), PRECISIONS)
def test_a_run_equals_the_plain_one_and_resumes_from_either_checkpoint(name, kind, theirs, ours, tmp_path):
    compare_and_resume(name, kind, theirs, ours, tmp_path, cut=7)


@each_trainer
@each_kind
@ranks.on(2)
def test_the_same_on_two_ranks(name, kind, tmp_path):
    for at, (theirs, ours) in enumerate(PRECISIONS):
        compare_and_resume(name, kind, theirs, ours, tmp_path / str(at), cut=6)


@each_trainer
@each_kind
def test_the_trainers_checkpoint_may_be_loaded_before_the_stepper_is_built(name, kind, tmp_path):
    def build():
        trainer, model = TRAINERS[name]("bf16-true"), Point(w=1)
        return trainer, *trainer.setup(model, KINDS[kind](model.parameters(), lr=1e-3))

    trainer, model, optimizer = build()
    stepper = surestep.Stepper(model, optimizer)
    stepper.step(model(0.3))
    trainer.save(tmp_path / "run", model, optimizer)
    trainer, other, optimizer = build()
    trainer.load(tmp_path / "run", other, optimizer)
    resumed = surestep.Stepper(other, optimizer)
    stepper.step(model(-0.7)), resumed.step(other(-0.7))
    assert (value(resumed), resumed.updates) == (value(stepper), 2)


@each_trainer
def test_several_optimizers_resume_from_the_trainers_checkpoint(name, tmp_path):
    def build():
        trainer, model = TRAINERS[name](), Point(a=1, b=1)
        own = surestep.Adam([model.a], lr=1e-3), torch.optim.Adam([model.b], lr=1e-3)
        model, *optimizers = trainer.setup(model, *own)
        return trainer, model, optimizers, surestep.Stepper(model, optimizers, precision="bf16-true")

    trainer, model, optimizers, stepper = build()
    stepper.step(model(a=0.3, b=0.3))
    trainer.save(tmp_path / "run", model, *optimizers)
    trainer, other, optimizers, resumed = build()
    trainer.load(tmp_path / "run", other, *optimizers)
    stepper.step(model(a=-0.7, b=-0.7)), resumed.step(other(a=-0.7, b=-0.7))
    assert_identical((resumed.fp32_weights(), resumed.updates), (stepper.fp32_weights(), 2))


@each_trainer
@pytest.mark.parametrize("library", [surestep, torch.optim], ids=["ours", "foreign"])
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "16-mixed", "bf16-true"])
def test_guarded_step_unscales_clips_and_skips(backend, name, library, precision):
    trainer, point = TRAINERS[name](precision), Point()
    model, optimizer = trainer.setup(point, library.SGD(point.parameters(), lr=1))
    seen = []
    for gradient in 100, INF, 0.5:
        optimizer.zero_grad()
        trainer.own.backward(model(gradient))
        if gradient == 0.5 and trainer.scaler:  # as the trainers' own clipping does
            trainer.scaler.unscale_(optimizer.optimizer)
        seen.append(surestep.guarded_step(optimizer, clip_norm=1.0).grad_norm)
    assert seen == [100, INF, 0.5] and point.w.item() == pytest.approx(-1.5)
    if trainer.scaler:
        assert trainer.scaler.get_scale() == 128
        with pytest.raises(ValueError, match="loss scale of its own"):
            surestep.guarded_step(optimizer, loss_scale=2)


def test_accelerates_accumulation_is_refused_by_a_stepper_and_followed_by_guarded_step():
    accelerator, point = WithAccelerate(gradient_accumulation_steps=2).own, Point()
    model, optimizer = accelerator.prepare(point, surestep.SGD(point.parameters(), lr=1))
    with pytest.raises(ValueError, match=r"gradient_accumulation_steps=2.*Stepper\(accumulate=2\)"):
        surestep.Stepper(model, optimizer, precision="bf16-true")
    for gradient in 1, 3:
        with accelerator.accumulate(model):
            accelerator.backward(model(gradient))
            with (
                contextlib.nullcontext() if gradient == 3 else pytest.raises(RuntimeError, match="sync_grad")
            ):
                surestep.guarded_step(optimizer)
    assert (point.w.item(), point.w.dtype) == (-2, torch.float32)


@pytest.mark.parametrize("given", [True, False], ids=["to the stepper", "stepped by the script"])
@pytest.mark.parametrize("library", [surestep, torch.optim], ids=["ours", "foreign"])
def test_accelerates_scheduler_stands_still_for_a_skip(backend, library, given):
    point = Point()
    optimizer = library.SGD(point.parameters(), lr=1)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    model, optimizer, scheduler = WithAccelerate().setup(point, optimizer, scheduler)
    stepper = surestep.Stepper(
        model, optimizer, precision="bf16-true", scheduler=scheduler if given else None
    )
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        for gradient in 1, INF, 1, 1:
            stepper.step(model(gradient))
            assert bool(optimizer.step_was_skipped) == (gradient == INF)
            None if given else scheduler.step()
    assert value(stepper) == -1.75 and stepper.optimizers == [optimizer]


def test_fabrics_callbacks_hear_of_each_update():
    class Callback:
        def on_after_optimizer_step(self, strategy, optimizer):
            seen.append(point.w.item())

    point, seen = Point(), []
    model, optimizer = WithFabric(callbacks=[Callback()]).setup(point, surestep.SGD(point.parameters(), lr=1))
    stepper = surestep.Stepper(model, optimizer, accumulate=2)
    for _ in range(4):
        stepper.step(model(1))
    assert seen == [-1, -2]


@each_trainer
def test_schedule_free_methods_work_through_the_wrapper(name):
    found = []
    for precision in "fp32", "bf16-true":
        tables = Tables()
        model, optimizer = TRAINERS[name]().setup(tables, make("schedulefree AdamWScheduleFree", tables))
        stepper = surestep.Stepper(model, optimizer, precision=precision)
        optimizer.train()
        for batch in 1, 2, 3:
            stepper.step(model(batch)["loss"])
        optimizer.eval()
        found.append(stepper.fp32_weights())
    assert_identical(*found)


def test_fabrics_modules_keep_their_names_in_a_container_a_diagnosis_and_the_groups(tmp_path):
    fabric = WithFabric("bf16-mixed").own
    models = {key: fabric.setup_module(Net()) for key in "ab"}
    groups = surestep.groups.no_decay(nn.ModuleDict(models), 0.1)
    assert groups[0]["param_names"][:2] == ["a.first.weight", "a.second.weight"]
    stepper = surestep.Stepper(models, fabric.setup_optimizers(surestep.SGD(groups, lr=0.1)))
    before = stepper.fp32_weights()
    assert list(before) == list(nn.ModuleDict({key: Net() for key in "ab"}).state_dict())
    surestep.save(tmp_path / "run.pt", stepper)
    assert stepper.step(models["a"](torch.ones(4)).sum()).applied
    surestep.load(tmp_path / "run.pt", stepper)
    assert_identical(stepper.fp32_weights(), before)
    finding = surestep.diagnose(stepper, lambda x: models["b"](x).sum(), torch.full((4,), 3.4e38))
    assert finding.module.startswith("b")
    with pytest.raises(RuntimeError, match=r"fabric\.backward"):  # its own guard is back afterwards
        models["a"](torch.ones(4)).sum().backward()


@each_trainer
def test_what_a_wrapper_hides_is_refused(name):
    from pytorch_optimizer import OrthoGrad

    trainer, point = TRAINERS[name](), Point()
    model, closure, plain = trainer.setup(point, torch.optim.LBFGS([point.w]), torch.optim.SGD([point.w]))
    with pytest.raises(ValueError, match="LBFGS needs a closure"):
        surestep.Stepper(model, closure)
    with pytest.raises(ValueError, match="build the OrthoGrad first"):
        surestep.Stepper(model, OrthoGrad(plain))


@pytest.mark.parametrize("trainer", TRAINERS.values(), ids=TRAINERS)
def test_the_trainers_own_checkpoint_mends_a_torn_update(trainer, tmp_path):
    with launched():
        host, model = trainer(), Point()
        inner = torch.optim.SGD(model.parameters(), lr=1)
        model, optimizer = host.setup(model, inner)
        stepper = surestep.Stepper(model, optimizer)
        stepper.step(model(1))
        host.save(tmp_path / "last", model, optimizer)
        with inner.register_step_post_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
            stepper.step(model(1))
        host.load(tmp_path / "last", model, optimizer)
        assert (stepper.state_dict()["updates"], value(stepper)) == (1, -1)
