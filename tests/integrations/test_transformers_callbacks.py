"""Transformers' own callbacks, schedulers and order of events: the stock Trainer against ours."""

import math
import signal

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from transformers.trainer_jit_checkpoint import JITCheckpointCallback

import surestep
from surestep.integrations.transformers import Trainer
from tests.support.ranks import on
from tests.support.transformers import (
    Point,
    assert_same_run,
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
BOTH = transformers.Trainer, Trainer


@pytest.fixture(autouse=True)
def host():
    with launched():
        yield


class Allocate(transformers.TrainerCallback):
    """AdaLoRA ranks its directions by weight times gradient."""

    def on_optimizer_step(self, args, state, control, model, **_):
        model.base_model.update_and_allocate(state.global_step)


class Halve(transformers.TrainerCallback):
    def on_pre_optimizer_step(self, args, state, control, model, **_):
        model.transformer.wte.weight.grad.mul_(0.5**state.global_step)


class RunOutOfMemory(transformers.TrainerCallback):
    """Once, inside the first window."""

    def on_substep_end(self, *_, **__):
        if not vars(self):
            self.done = True
            raise torch.OutOfMemoryError("CUDA out of memory.")


def adalora(model):
    sizes = {"init_r": 4, "target_r": 2, "tinit": 0, "tfinal": 1, "deltaT": 1, "total_step": 4}
    config = peft.AdaLoraConfig(**sizes, target_modules=["c_fc"], fan_in_fan_out=True, task_type="CAUSAL_LM")
    return peft.get_peft_model(model, config)


EVALUATING = {"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "loss"}
SCHEDULERS = {
    "cosine_with_min_lr": {"min_lr_rate": 0.1},
    "cosine_warmup_with_min_lr": {"min_lr_rate": 0.1},
    "warmup_stable_decay": {"num_decay_steps": 2},
    "reduce_lr_on_plateau": {"patience": 0, "threshold": 0.9},
    "greedy": {"patience": 0, "min_lr": 1e-4},
}
# For each: its callbacks, and its arguments.
CASES = {
    "AdaLoRA": (lambda: [Allocate()], {}),
    "EarlyStoppingCallback": (
        lambda: [transformers.EarlyStoppingCallback(2, 10)],
        EVALUATING | {"load_best_model_at_end": True, "greater_is_better": True},
    ),
    "auto_find_batch_size": (lambda: [RunOutOfMemory()], {"auto_find_batch_size": True}),
    "neftune_noise_alpha": (list, {"neftune_noise_alpha": 1.0}),
    "on_pre_optimizer_step": (lambda: [Halve()], {}),
    "save_only_model": (list, {"save_only_model": True}),
} | {
    kind.value: (
        list,
        {"lr_scheduler_type": kind, "lr_scheduler_kwargs": SCHEDULERS.get(kind.value, {})}
        | (EVALUATING if kind.value in ("reduce_lr_on_plateau", "greedy") else {}),
    )
    for kind in transformers.SchedulerType
}


@pytest.mark.filterwarnings("ignore:Could not find a config file", "ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize("case", CASES)
def test_a_stock_callback_or_scheduler_gives_the_stock_run(case, tmp_path):
    def run(kind, resume):
        (make, options), folder = CASES[case], tmp_path / kind.__module__
        model, data = adalora(gpt()) if case == "AdaLoRA" else gpt(), sentences(16)
        given = {"callbacks": make(), "eval_dataset": data[:2]}
        options = options | {"gradient_accumulation_steps": 2, "save_strategy": "steps", "save_steps": 2}
        if case == "EarlyStoppingCallback":
            options["save_steps"] = 1
        trainer = on_text(model, data, folder, given, kind=kind, **options)
        return trained(trainer, resume_from_checkpoint=folder / "checkpoint-2" if resume else None)

    for resume in (False, True)[: 1 + (case not in ("AdaLoRA", "auto_find_batch_size"))]:
        stock, ours = (run(kind, resume) for kind in BOTH)
        assert_same_run(ours, stock)
    if case == "AdaLoRA":
        ranks = [each.model.peft_config["default"].rank_pattern for each in (stock, ours)]
        assert ranks[0] and ranks[0] == ranks[1]


def test_a_just_in_time_checkpoint_before_the_step_resumes(tmp_path):
    class Signalled(transformers.TrainerCallback):
        def on_substep_end(self, args, state, control, **_):
            jit.jit_manager.is_checkpoint_requested = state.global_step == 1

        def on_pre_optimizer_step(self, *_, model, **__):
            seen.append(model.w.grad.item())

    data, options, seen = gradients(1, 3, 8, 2, 1, 1), {"gradient_accumulation_steps": 2}, []
    handler = signal.getsignal(signal.SIGTERM)
    try:
        trainer = on_point(Point(), data, tmp_path, enable_jit_checkpoint=True, **options)
        jit = next(c for c in trainer.callback_handler.callbacks if isinstance(c, JITCheckpointCallback))
        trainer.add_callback(Signalled())
        trainer.train()
    finally:
        signal.signal(signal.SIGTERM, handler)
    resumed = on_point(None, data, tmp_path, given={"model_init": lambda: Point()}, **options)
    resumed.train(resume_from_checkpoint=tmp_path / "checkpoint-1")
    assert (seen, resumed.model.w.item()) == ([2, 5], -8)


def test_a_callback_of_ones_own_may_save_before_the_step(tmp_path):
    class Saving(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, *_, **__):
            if state.global_step == 1:
                trainer._save_checkpoint(trainer.model, None)

    data, options = gradients(1, 3, 8, 2, 1, 1), {"gradient_accumulation_steps": 2}
    trainer = on_point(Point(), data, tmp_path, **options)
    trainer.add_callback(Saving())
    trainer.train()
    resumed = on_point(None, data, tmp_path, given={"model_init": lambda: Point()}, **options)
    resumed.train(resume_from_checkpoint=tmp_path / "checkpoint-1")
    assert (trainer.model.w.item(), resumed.model.w.item(), resumed.stepper.updates) == (-8, -8, 3)


@pytest.mark.parametrize("by_hand", [False, True])
def test_an_unlabelled_batch_is_an_update_with_the_rest_of_its_loss(by_hand, tmp_path):
    """A mean that is taken by hand has a NaN gradient too, which ruins the stock run."""

    class Tagger(nn.Linear):
        def forward(self, x, labels):
            logits, mask = super().forward(x), labels >= 0
            losses = nn.functional.cross_entropy(logits, labels.clamp(min=0), reduction="none")
            loss = (losses * mask).sum() / mask.sum() if self.by_hand else losses[mask].mean()
            return {"loss": loss + self.extra.square().sum()}

    def run(kind):
        torch.manual_seed(0)
        model, data = Tagger(2, 3), [{"x": torch.randn(2), "labels": label} for label in (0, -100, 1)]
        model.by_hand, model.extra = by_hand and kind is Trainer, nn.Parameter(torch.ones(1))
        options = {"optim": "adamw_torch", "learning_rate": 0.1, "lr_scheduler_type": "linear"}
        return trained(on_point(model, data, tmp_path, kind=kind, **options))

    stock, ours = map(run, BOTH)
    torch.testing.assert_close(weights(ours), weights(stock))
    assert logged(ours, "skipped_updates") == [0, 0, 0]


class GivingUp:
    """On a gradient of 5 it does nothing, on 6 it clears the window first, and on 7 afterwards."""

    def training_step(self, model, inputs, *arguments):
        gradient = inputs["gradient"].item()
        if gradient == 6:
            model.zero_grad()
        loss = torch.zeros(()) if gradient == 5 else super().training_step(model, inputs, *arguments)
        if gradient == 7:
            model.zero_grad()
        return loss


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_training_step_may_give_a_window_up(dtype, tmp_path):
    data = gradients(*(5, 5), *(2, 7), *(2, 6), *(7, 2), *(2, 5))
    for kind in BOTH:
        mine = type("Mine", (GivingUp, kind), {})
        trainer = trained(on_point(Point(0, dtype), data, tmp_path, kind=mine, gradient_accumulation_steps=2))
        assert (logged(trainer, "grad_norm"), trainer.model.w.item()) == ([0, 0, 3, 1, 1], -5)
        assert trainer.lr_scheduler.last_epoch == 5


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@on(2)
def test_ranks_give_a_window_up_together(dtype, tmp_path):
    data = gradients(*(1, 7), *(1, 3))  # the ranks take the rows in turn
    with launched():
        trainer = trained(
            on_point(Point(0, dtype), data, tmp_path, kind=type("Mine", (GivingUp, Trainer), {}))
        )
    assert (dist.get_world_size(), trainer.model.w.item()) == (2, -2)


def test_the_lean_layout_takes_its_options_from_the_arguments(tmp_path):
    given = {
        "optimizer_cls_and_kwargs": (surestep.AdamW, {"master": "split", "moments": "int8", "eps": 1e-3})
    }
    options = {"adam_beta2": 0.95, "adam_epsilon": 1e-6, "given": given}
    group = trained(
        on_point(Point(0, torch.bfloat16), gradients(1), tmp_path, **options)
    ).optimizer.param_groups[0]
    assert (group["betas"], group["eps"], group["moments"]) == ((0.9, 0.95), 1e-3, "int8")
    assert math.isclose(group["lr"], 1)
