"""Every foreign optimizer equals its stock fp32 loop, skips whole and resumes exactly, or is refused."""

import inspect
import re

import lightning.pytorch as pl
import pytest
import torch

import surestep
from tests.support import lightning, transformers
from tests.support.foreign import (
    BATCHES,
    REFUSED,
    SAVED_AFTER,
    SECOND_ORDER,
    WITH_OBJECTS,
    WORKING,
    WRAPPERS,
    Tables,
    in_train_mode,
    make,
    stock_weights,
)
from tests.support.processes import ROOT
from tests.support.steppers import assert_identical

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

TRAINABLE = WORKING + WITH_OBJECTS
ALONE = [(case, precision) for case in TRAINABLE for precision in ("fp32", "bf16-true")]
ALONE += [(case, "fp16-true") for case in WORKING if case.startswith("torch ") or case in WRAPPERS]
# Every one has masters in a trainer. Without masters it is the layout of the state dict that matters.
IN_TRAINERS = [(case, "bf16-true") for case in TRAINABLE] + [(c, "fp32") for c in WRAPPERS + WITH_OBJECTS]


def stepper_for(case, precision):
    model = Tables(case)
    optimizer, limit = make(case, model), None if model.sparse else 1.25
    options = {"precision": precision, "accumulate": 2, "loss_scale": 1024, "clip_value": limit}
    stepper = surestep.Stepper(model, optimizer, **options)
    in_train_mode(optimizer)
    return model, stepper, limit


def train(stepper, model, batches):
    return [report.applied for batch in batches if (report := stepper.step(model(batch)["loss"]))]


@pytest.mark.parametrize(("case", "precision"), ALONE)
def test_alone(case, precision, tmp_path):
    path, cut = tmp_path / "run.pt", SAVED_AFTER + 1  # inside a window
    model, stepper, limit = stepper_for(case, precision)
    other, resumed, _ = stepper_for(case, precision)
    assert train(stepper, model, BATCHES[:cut]) == [True, True, False, True]
    if case in WITH_OBJECTS:
        with pytest.raises(surestep.CheckpointError, match=r"\[.tall.\].* is a \w+, .*torch\.save"):
            surestep.save(path, stepper)
        torch.save([model.state_dict(), stepper.state_dict()], path)
        for target, state in zip([other, resumed], torch.load(path, weights_only=False), strict=True):
            target.load_state_dict(state)
    else:
        surestep.save(path, stepper)
        surestep.load(path, resumed)
    for each, its_model in (stepper, model), (resumed, other):
        train(each, its_model, BATCHES[cut:])
        assert_identical(each.fp32_weights(), stock_weights(case, limit))
        assert_identical(its_model.wide.data, stock_weights(case, limit)["wide"].to(its_model.wide.dtype))


class Module(pl.LightningModule):
    def __init__(self, case):
        super().__init__()
        self.case, self.tables = case, Tables(case)

    def training_step(self, batch):
        return self.tables(batch)["loss"]

    def configure_optimizers(self):
        self.own = make(self.case, self.tables)
        return self.own

    def on_train_start(self):
        in_train_mode(self.own)


@pytest.mark.parametrize(("case", "precision"), IN_TRAINERS)
def test_in_lightning(case, precision, tmp_path):
    path, found = tmp_path / "run.ckpt", []
    for resume in None, path:
        saving = [] if resume else [lightning.SaveAfter(SAVED_AFTER + 1, path)]
        trainer = lightning.trainer(precision, accumulate_grad_batches=2, callbacks=saving)
        trainer.fit(Module(case), lightning.Batches(BATCHES), ckpt_path=resume, weights_only=False)
        assert trainer.precision_plugin.stepper.updates == 5
        found.append({name.removeprefix("tables."): w for name, w in lightning.weights(trainer).items()})
    assert_identical(*found)
    swapped = case in ("torch Adam", "torch AdamW", "torch SGD")  # for ours, which round differently
    torch.testing.assert_close(found[0], stock_weights(case), rtol=0, atol=1e-6 if swapped else 0)


def transformers_trainer(case, precision, folder, **options):
    model = Tables(case)
    optimizer = surestep.cast(model, make(case, model), precision)
    return transformers.on_point(
        model,
        [{"batch": batch} for batch in BATCHES],
        folder,
        given={"optimizers": (optimizer, None)},
        gradient_accumulation_steps=2,
        **options,
    )


@pytest.mark.parametrize(("case", "precision"), IN_TRAINERS)
def test_in_the_transformers_trainer(case, precision, tmp_path, monkeypatch):
    if case in WITH_OBJECTS:  # the stock Trainer does not unpickle them either, unless it is told to
        load = torch.load
        monkeypatch.setattr(torch, "load", lambda *args, **kw: load(*args, **kw | {"weights_only": False}))
    with transformers.launched():
        first = transformers_trainer(case, precision, tmp_path, save_strategy="steps", save_steps=4)
        first.train()
        second = transformers_trainer(case, precision, tmp_path)
        second.train(resume_from_checkpoint=str(tmp_path / "checkpoint-4"))
    for trainer in first, second:
        assert trainer.stepper.updates == 5
        assert_identical(trainer.stepper.fp32_weights(), stock_weights(case))


@pytest.mark.parametrize("case", REFUSED)
def test_the_rest_are_refused_by_name_before_anything_moves(case, tmp_path):
    model, module = Tables(), Module(case)
    optimizer = make(case, model)
    attempts = [
        lambda: surestep.Stepper(model, optimizer, precision="bf16-true"),
        lambda: surestep.guarded_step(optimizer),
        lambda: surestep.cast(model, optimizer, "bf16-true"),
    ]
    if not case.endswith(
        ("ScheduleFreeWrapper", "AliG", "FP16Optimizer")
    ):  # the trainers stop at these first
        given, data = {"optimizers": (optimizer, None)}, [{"batch": 1}]
        attempts.append(lambda: lightning.trainer("bf16-true").fit(module, lightning.Batches(BATCHES)))
        attempts.append(lambda: transformers.on_point(model, data, tmp_path, given=given).train())
    for attempt in attempts:
        with transformers.launched(), pytest.raises(ValueError, match=case.split()[1]):
            attempt()
    for each in model, module.tables:
        assert_identical(each.state_dict(), Tables().state_dict())


@pytest.mark.parametrize("case", SECOND_ORDER)
def test_a_second_order_optimizer_gets_the_true_graph_or_is_refused(case):
    def loss(model):
        torch.manual_seed(0)
        return model.tall.float().pow(4).mean() + model.wide.float().pow(4).mean()

    stock, model = Tables(), Tables()
    optimizer, stepper = make(case, stock), surestep.Stepper(model, make(case, model))
    for _ in range(2):
        optimizer.zero_grad()
        loss(stock).backward(create_graph=True)
        optimizer.step()
        stepper.step(loss(model), create_graph=True)
    assert_identical(model.state_dict(), stock.state_dict())
    for options, graph in ({"loss_scale": 4}, True), ({"precision": "bf16-true"}, True), ({}, False):
        model = Tables()
        stepper = surestep.Stepper(model, make(case, model), **options)
        with pytest.raises(ValueError, match=f"{case.split()[1]} differentiates"):
            stepper.step(loss(model), create_graph=graph)
        assert_identical(stepper.fp32_weights(), dict(Tables().state_dict()))


def test_all_of_torch_is_on_the_list():
    kinds = [
        name for name, kind in vars(torch.optim).items() if inspect.isclass(kind) and name != "Optimizer"
    ]
    assert {f"torch {name}" for name in kinds} <= {*WORKING, *REFUSED}


def test_the_table_in_the_docs_is_the_list():
    page = (ROOT / "docs/foreign.md").read_text(encoding="utf-8").partition("## Tested optimizers")[2]
    rows = [line.split("|")[1:-1] for line in page.splitlines() if line.startswith("| ")][1:]
    for column, cases in enumerate([WORKING, WITH_OBJECTS, SECOND_ORDER, REFUSED], 1):
        listed = [f"{row[0].strip()} {name}" for row in rows for name in re.findall(r"`(\w+)`", row[column])]
        assert sorted(listed) == sorted(cases)
