"""The real Trainer in one process."""

import math

import pytest
import torch
import transformers
from torch import nn

import surestep
from surestep.integrations.transformers import Trainer
from tests.support.transformers import (
    Point,
    assert_same_run,
    build,
    gpt,
    gradients,
    launched,
    logged,
    on_point,
    on_text,
    sentences,
    trained,
    weights,
)

pytestmark = pytest.mark.slow

Stock = transformers.Trainer
# The host has renamed this argument.
CHECKPOINTING = (
    "activation" if hasattr(transformers.TrainingArguments, "activation_checkpointing") else "gradient"
)


@pytest.fixture(autouse=True)
def host():
    with launched():
        yield


def callback(**methods):
    return type("Callback", (transformers.TrainerCallback,), methods)()


def halving(model):
    """A foreign optimizer, at the rates 1, 0.5, 0.25, ..."""
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    return {"optimizers": (optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: 0.5**n))}


@pytest.mark.parametrize(
    "options",
    [
        {"num_train_epochs": 2},
        {"max_grad_norm": 0, "gradient_accumulation_steps": 1},
        {"optim": "sgd", "optim_args": "momentum=0.9"},
        {"optim": "adafactor"},
        {"label_smoothing_factor": 0.1},
        {f"{CHECKPOINTING}_checkpointing": True},
    ],
    ids=lambda options: next(iter(options)),
)
def test_on_clean_data_the_run_is_the_stock_one(options, tmp_path):
    data = sentences(21)  # so that the last window is short, and so is its last micro-batch
    stock = trained(on_text(gpt(dropout=0.1), data, tmp_path, kind=Stock, **options))
    ours = trained(on_text(gpt(dropout=0.1), data, tmp_path, **options))
    assert_same_run(ours, stock)
    assert set(logged(ours, "skipped_updates")) == {0}


def test_bf16_autocast_stays_the_hosts(tmp_path):
    runs = [trained(on_text(gpt(), sentences(8), tmp_path, kind=k, bf16=True)) for k in (Trainer, Stock)]
    in_fp32 = trained(on_text(gpt(), sentences(8), tmp_path))
    assert logged(runs[0], "loss") == pytest.approx(logged(runs[1], "loss"), rel=1e-6)
    assert logged(runs[0], "loss") != pytest.approx(logged(in_fp32, "loss"), rel=1e-6)


@pytest.mark.parametrize(
    ("optim", "kind"),
    [({}, surestep.AdamW), ({"optim": "adamw_torch"}, surestep.AdamW), ({"optim": "sgd"}, surestep.SGD)],
)
def test_torchs_optimizers_become_the_fused_ones(optim, kind, tmp_path):
    assert type(trained(on_text(gpt(), sentences(2), tmp_path, **optim)).optimizer.optimizer) is kind


def test_a_short_last_window_is_averaged_over_what_it_has(tmp_path):
    trainer = trained(on_point(Point(), gradients(1, 1, 1, 1, 1), tmp_path, gradient_accumulation_steps=2))
    assert trainer.model.w.item() == -3


@pytest.mark.parametrize(
    ("bad", "why"), [(math.nan, "loss was not finite (w)"), (None, "loss was not finite")]
)
def test_a_nan_batch_is_a_logged_skip_and_the_schedule_waits(bad, why, tmp_path, caplog):
    model = Point()
    trainer = trained(on_point(model, gradients(1, bad, 1), tmp_path, given=halving(model)))
    assert model.w.item() == -1.5
    assert logged(trainer, "learning_rate") == [1, 0.5, 0.5]
    assert logged(trainer, "skipped_updates") == [0, 1, 1]
    assert f"update 2 skipped: the {why}" in caplog.text


def test_one_nan_batch_ruins_the_stock_run_and_only_costs_ours_its_window(tmp_path):
    data, options = sentences(24, poisoned=[8]), {"lr_scheduler_type": "constant_with_warmup"}
    ruined = trained(on_text(gpt(), data, tmp_path, kind=Stock, **options)).model
    assert all(param.isnan().all() for param in ruined.parameters() if param.requires_grad)
    ours = trained(on_text(gpt(), data, tmp_path, **options))
    without = trained(on_text(gpt(), data[:6] + data[12:], tmp_path, **options))
    assert torch.equal(weights(ours), weights(without))


def test_a_skip_puts_batch_norms_statistics_back(tmp_path):
    class Normed(nn.BatchNorm1d):
        def forward(self, x):
            return {"loss": super().forward(x).square().mean()}

    data = [{"x": torch.tensor([value])} for value in (1.0, 3.0, 5.0, math.nan)]
    model = trained(on_point(Normed(1), data, tmp_path, per_device_train_batch_size=2)).model
    assert (model.running_mean.item(), model.num_batches_tracked.item()) == (pytest.approx(0.2), 1)


def test_a_mean_over_no_labels_is_no_fault(tmp_path):
    class Tagger(nn.Linear):
        def forward(self, x, labels):
            return {"loss": nn.functional.cross_entropy(super().forward(x), labels)}

    def run(kind):
        torch.manual_seed(0)
        data = [{"x": torch.randn(2), "labels": label} for label in (0, -100, 1, 2, -100, -100)]
        return trained(on_point(Tagger(2, 3), data, tmp_path, kind=kind, gradient_accumulation_steps=2))

    ours = run(Trainer)
    torch.testing.assert_close(weights(ours), weights(run(Stock)))
    assert logged(ours, "skipped_updates") == [0, 0, 0]  # though the last window has no label at all


def test_endless_skipping_stops_the_run(tmp_path):
    trainer = on_point(Point(), gradients(1, None, None, 1), tmp_path, given={"max_skips": 2})
    with pytest.raises(surestep.DivergenceError, match="2 updates in a row"):
        trainer.train()
    assert trainer.model.w.item() == -1


@pytest.mark.parametrize("given", [{}, {"optimizer_cls_and_kwargs": (torch.optim.SGD, {"lr": 1})}])
def test_small_updates_reach_bf16_weights(given, tmp_path):
    def run(kind):
        model = Point(1, torch.bfloat16)
        return trained(on_point(model, gradients(*[2**-10] * 16), tmp_path, kind=kind, given=given)).model.w

    assert (run(Trainer).item(), run(Stock).item()) == (1 - 2**-6, 1)


def test_half_gradients_are_summed_in_fp32(tmp_path):
    model = Point(dtype=torch.bfloat16)
    trainer = trained(on_point(model, gradients(1024, 4, -1024, 0), tmp_path, gradient_accumulation_steps=4))
    assert weights(trainer).item() == -1


def test_fp16_weights_train_under_a_loss_scale(tmp_path):
    model = Point(1, torch.float16)
    trainer = trained(on_point(model, gradients(2, 2, 2, 2**-30), tmp_path, max_grad_norm=4))
    assert logged(trainer, "loss_scale") == [2**15, 2**14, 2**14, 2**14]
    assert logged(trainer, "grad_norm")[2:] == [2, 2**-30]
    assert model.w.item() == -1


def test_our_loss_scale_takes_over_from_accelerates(tmp_path):
    def run(kind, **options):
        trainer = on_point(Point(), gradients(1, 1), tmp_path, kind=kind, save_strategy="steps", save_steps=1)
        # As on a GPU with fp16=True; for a CPU, Accelerate makes none.
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu", 2**10 if kind is Stock else 2**16)
        return trained(trainer, **options)

    run(Stock)
    ours = run(Trainer, resume_from_checkpoint=tmp_path / "checkpoint-1")
    assert (ours.model.w.item(), logged(ours, "loss_scale")) == (-2, [2**10])


@pytest.mark.parametrize(
    ("dtype", "optim"),
    [
        (torch.float32, "adamw_torch_fused"),
        (torch.bfloat16, "adamw_torch_fused"),
        (torch.float16, "adamw_torch_fused"),
        (torch.bfloat16, "adafactor"),
    ],
)
def test_resume_is_exact(dtype, optim, tmp_path):
    def run(**resume):
        model, data = gpt(dtype, dropout=0.1), sentences(21, poisoned=[7])
        scale = surestep.DynamicLossScale(2**8, growth_interval=2) if dtype == torch.float16 else "auto"
        options = {"optim": optim, "num_train_epochs": 2, "save_strategy": "steps", "save_steps": 3}
        return trained(on_text(model, data, tmp_path, {"loss_scale": scale}, **options), **resume)

    whole, resumed = run(), run(resume_from_checkpoint=tmp_path / "checkpoint-3")
    assert torch.equal(weights(resumed), weights(whole))
    for key in "loss", "learning_rate", "loss_scale", "skipped_updates":
        assert logged(resumed, key) == logged(whole, key)
    assert logged(resumed, "skipped_updates")[-1] == 2


@pytest.mark.parametrize(("first", "then"), [(Stock, Trainer), (Trainer, Stock)], ids=["in", "out"])
def test_checkpoints_go_both_ways(first, then, tmp_path):
    data, options = sentences(24), {"save_strategy": "steps", "save_steps": 2}
    whole = trained(on_text(gpt(), data, tmp_path, kind=first, **options))
    resumed = on_text(gpt(), data, tmp_path, kind=then, **options)
    assert_same_run(trained(resumed, resume_from_checkpoint=tmp_path / "checkpoint-2"), whole)


@pytest.mark.parametrize("rewrap", [False, True])
def test_a_second_train_goes_on_from_the_masters_and_the_scale(rewrap, tmp_path):
    trainer = trained(on_point(Point(8, torch.float16), gradients(1, 1 + 2**-10), tmp_path))
    if rewrap:
        trainer.model = trainer.model_wrapped = torch.compile(trainer.model, backend="eager")
        trainer.args.remove_unused_columns = False
    trainer.train()
    assert weights(trainer).item() == 5 - 2**-9
    assert (logged(trainer, "loss_scale"), logged(trainer, "skipped_updates")) == ([2**15] * 2, [1, 1])


def test_the_best_model_is_what_is_left_at_the_end(tmp_path):
    options = {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 1, "save_steps": 1}
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    data = sentences(18)
    model = gpt(torch.bfloat16)
    trainer = trained(on_text(model, data, tmp_path, {"eval_dataset": data}, **options, **best))
    losses = logged(trainer, "eval_loss")
    assert trainer.evaluate()["eval_loss"] == max(losses) > losses[-1]
    assert torch.equal(
        weights(trainer).bfloat16(), torch.cat([*map(torch.flatten, model.state_dict().values())])
    )


def test_each_model_of_model_init_gets_its_own_state(tmp_path):
    trainer = on_point(None, gradients(1, None), tmp_path, given={"model_init": lambda: Point()})
    for _ in range(2):
        trainer.train()
        assert (trainer.model.w.item(), logged(trainer, "skipped_updates")) == (-1, [0, 1])


def test_a_subclass_keeps_its_own_step_and_optimizer(tmp_path):
    class Twice(Trainer):
        def create_optimizer(self, model=None):
            self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1)

        def training_step(self, model, inputs, num_items_in_batch=None):
            for _ in range(2):
                loss = self.compute_loss(model, inputs)
                self.accelerator.backward(loss)
            return loss.detach()

    trainer = trained(on_point(Point(1, torch.bfloat16), gradients(2**-12, None), tmp_path, kind=Twice))
    assert weights(trainer).item() == 1 - 2**-11


def test_it_combines_with_the_hosts_other_trainers(tmp_path):
    class Mine(Trainer, transformers.Seq2SeqTrainer):
        pass

    args = transformers.Seq2SeqTrainingArguments(str(tmp_path), use_cpu=True, report_to=[], logging_steps=1)
    trainer = trained(Mine(Point(), args, train_dataset=gradients(math.nan)))
    assert (trainer.model.w.item(), logged(trainer, "skipped_updates")) == (0, [1, 2, 3])


def test_a_hook_sees_the_true_gradient_and_a_callback_sees_the_skip(tmp_path):
    seen, skipped = [], []
    trainer = on_point(Point(), gradients(1, 5, 1, None), tmp_path, gradient_accumulation_steps=2)

    def on_train_begin(*_, **__):
        trainer.stepper.register_gradient_hook(lambda found: seen.append(found["w"].item()))

    def on_optimizer_step(*_, optimizer, **__):
        skipped.append(optimizer.step_was_skipped)

    trainer.add_callback(callback(on_train_begin=on_train_begin, on_optimizer_step=on_optimizer_step))
    trainer.train()
    assert (seen, skipped) == ([3], [False, True])


def test_a_stop_inside_a_window_leaves_nothing_behind(tmp_path):
    def on_substep_end(self, args, state, control, **_):
        control.should_training_stop = state.global_step == 1

    options = {"gradient_accumulation_steps": 2, "save_strategy": "epoch"}
    stopped = on_point(Point(), gradients(1, 1, 8, 2), tmp_path, **options)
    stopped.add_callback(callback(on_substep_end=on_substep_end))
    assert trained(stopped).stepper.flush() is None
    resumed = on_point(Point(), gradients(1, 1, 8, 2), tmp_path, **options)
    assert trained(resumed, resume_from_checkpoint=True).model.w.item() == -6


def test_going_round_the_stepper_is_an_error(tmp_path):
    class Direct(Trainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            (loss := self.compute_loss(model, inputs)).backward()
            return loss.detach()

    with pytest.raises(RuntimeError, match=r"self\.accelerator\.backward\(loss\)"):
        on_point(Point(), gradients(1), tmp_path, kind=Direct).train()

    def on_substep_end(*_, model, **__):
        model.w.grad.mul_(2)

    options = {"given": {"callbacks": [callback(on_substep_end=on_substep_end)]}}
    with pytest.raises(RuntimeError, match="edit in a gradient hook"):
        on_point(Point(), gradients(1, 1), tmp_path, gradient_accumulation_steps=2, **options).train()


@pytest.mark.parametrize(
    ("field", "value", "name"),
    [
        ("deepspeed", "zero3.json", "DeepSpeed"),
        ("parallelism_config", {"tp_size": 2}, "parallelism_config"),
        ("optim", "adalomo", "optim='adalomo'"),
        ("optim", "galore_adamw_layerwise", "optim='galore_adamw_layerwise'"),
    ],
)
def test_what_cannot_be_guarded_is_refused_by_name(field, value, name, tmp_path):
    args = transformers.TrainingArguments(str(tmp_path), use_cpu=True, report_to=[])
    setattr(args, field, value)  # the constructor would ask for DeepSpeed itself, or for GPUs
    with pytest.raises(ValueError, match=f"^{name}: .*use transformers.Trainer"):
        Trainer(Point(), args)


@pytest.mark.parametrize("given", [{"loss_scale": "dynamic"}, {"max_skips": 0}], ids=lambda g: next(iter(g)))
def test_a_bad_argument_is_refused_at_once(given, tmp_path):
    with pytest.raises(ValueError, match=f"^{next(iter(given))}="):
        build(Point(), gradients(1), tmp_path, given=given)


def test_our_adamw_works_as_it_is_in_the_stock_trainer(tmp_path):
    data, given = sentences(21), {"optimizer_cls_and_kwargs": (surestep.AdamW, {"lr": 1e-2})}
    ours = trained(on_text(gpt(), data, tmp_path, given, kind=Stock))
    assert type(ours.optimizer.optimizer) is surestep.AdamW
    assert_same_run(ours, trained(on_text(gpt(), data, tmp_path, kind=Stock)))


def test_its_masters_survive_the_stock_trainers_resume(tmp_path):
    def run(**resume):
        given = {"optimizer_cls_and_kwargs": (surestep.AdamW, {"lr": 2**-10})}
        options = {"kind": Stock, "given": given, "save_strategy": "steps", "save_steps": 1}
        trainer = on_point(Point(1, torch.bfloat16), gradients(1, 1, 1, 1), tmp_path, **options)
        return trained(trainer, **resume).model.w.item()

    assert run() == run(resume_from_checkpoint=tmp_path / "checkpoint-2") == 1 - 2**-8
