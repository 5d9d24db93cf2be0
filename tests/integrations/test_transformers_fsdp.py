"""The real Trainer on two ranks, with the model sharded by Accelerate's FSDP2 plugin."""

import math

import pytest
import torch
import torch.distributed as dist
import transformers
from transformers.utils import is_accelerate_available

from tests.support.ranks import call, on, whole
from tests.support.steppers import flat
from tests.support.transformers import (
    Point,
    assert_same_run,
    gpt,
    gradients,
    launched_for_fsdp,
    logged,
    on_point,
    on_text,
    padded,
    sentences,
    trained,
    weights,
)

FULL, SHARDED = "FULL_STATE_DICT", "SHARDED_STATE_DICT"
SAVING = {"save_strategy": "steps", "save_steps": 3}


def fsdp(layout=FULL, **config):
    return {"fsdp": True, "fsdp_config": {"state_dict_type": layout, **config}}


def averages(trainer):
    return flat(map(whole, trainer.stepper.fp32_weights(ema=True).values()))


def run(folder, model=None, data=None, resume=None, **options):
    with launched_for_fsdp():
        data = data or sentences(60, poisoned=[14])
        trainer = trained(on_text(model or gpt(), data, folder, **options), resume_from_checkpoint=resume)
    if dist.is_initialized():
        dist.barrier()
    return trainer


def summary(folder, resume=None, **options):
    """Windows of twelve rows on any number of ranks. One has a NaN, and one a micro-batch without labels."""

    def collate(rows):
        batch = padded(rows)
        return batch | {"labels": batch["labels"] * 0 - 100} if rows[0]["input_ids"][0] == 30 else batch

    data, ranks = sentences(60, poisoned=[14]), dist.get_world_size() if dist.is_initialized() else 1
    data[26]["input_ids"][0] = 30
    options |= {"given": {"ema": 0.5, "data_collator": collate}, "gradient_accumulation_steps": 6 // ranks}
    trainer = run(folder, data=data, resume=resume, **options)
    numbers = [logged(trainer, key) for key in ("skipped_updates", "grad_norm", "learning_rate")]
    return *numbers, weights(trainer).tolist(), averages(trainer).tolist()


@pytest.mark.slow
def test_two_ranks_make_the_run_of_one_process(tmp_path):
    skips, norms, rates, *vectors = summary(tmp_path)
    assert skips == [0, 1, 1, 1, 1]
    for found in call(2, summary, folder=tmp_path, **fsdp()):
        assert (found[0], found[2]) == (skips, rates)
        assert found[1] == pytest.approx(norms, rel=1e-5, nan_ok=True)
        for ours, wanted in zip(map(torch.tensor, found[3:]), map(torch.tensor, vectors), strict=True):
            assert (ours - wanted).norm() / wanted.norm() < 1e-5


@pytest.mark.parametrize("layout", [FULL, SHARDED])
@on(2)
def test_either_trainer_resumes_from_the_others_checkpoint(layout, tmp_path):
    options, stock = {"data": sentences(48), **fsdp(layout)}, {"kind": transformers.Trainer}
    theirs = run(tmp_path / "stock", **options, **stock, **SAVING)
    ours = run(tmp_path / "ours", **options, **SAVING)
    assert_same_run(ours, theirs)
    assert_same_run(run(tmp_path, resume=tmp_path / "stock/checkpoint-3", **options), theirs)
    assert_same_run(run(tmp_path, resume=tmp_path / "ours/checkpoint-3", **options, **stock), theirs)


@pytest.mark.parametrize(
    ("layout", "dtype", "options"),
    [
        (FULL, torch.float32, {"optim": "rmsprop"}),
        (SHARDED, torch.float32, {"bf16": True}),
        (SHARDED, torch.bfloat16, {}),
        (FULL, torch.float16, {}),
    ],
    ids=["foreign", "mixed", "bf16", "fp16"],
)
@on(2)
def test_resume_is_exact(layout, dtype, options, tmp_path):
    options = options | fsdp(layout) | SAVING | {"given": {"ema": 0.5, "spikes": True}}
    unbroken = run(tmp_path, gpt(dtype, dropout=0.1), **options)
    resumed = run(tmp_path, gpt(dtype, dropout=0.1), resume=tmp_path / "checkpoint-3", **options)
    assert torch.equal(weights(resumed), weights(unbroken))
    assert torch.equal(averages(resumed), averages(unbroken))
    assert resumed.stepper.state_dict()["spikes"] == unbroken.stepper.state_dict()["spikes"]
    assert resumed.stepper.updates == unbroken.stepper.updates >= 3
    assert logged(resumed, "skipped_updates") == logged(unbroken, "skipped_updates")
    assert resumed.stepper.loss_scale == unbroken.stepper.loss_scale
    assert (resumed.stepper.loss_scale > 1) == (dtype == torch.float16)


@on(2)
def test_half_weights_are_computed_with_and_their_shards_are_fp32_masters(tmp_path):
    """In bf16 the ranks' mean of 1024 and 2^-8 would round, and so would a step of 2^-11 from 1."""
    model, seen = Point(1.0, torch.bfloat16), []
    with launched_for_fsdp():
        data, options = gradients(1024, 2**-9, -1024, 0), {"gradient_accumulation_steps": 2}
        trainer = on_point(model, data, tmp_path, given={"eval_dataset": data}, **options, **fsdp())
        model.register_forward_hook(lambda module, *_: seen.append(module.w.dtype), prepend=True)
        if is_accelerate_available("1.16"):  # earlier ones refuse this in the stock Trainer too
            trainer.evaluate()  # which shards the model, before there is an optimizer
        trainer.train()
    assert set(seen) == {torch.bfloat16} and whole(model.w).item() == 1 - 2**-11


@on(2)
def test_the_average_is_evaluated_and_a_callback_sees_clipped_gradients(tmp_path):
    class Watcher(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            seen.append(whole(model.w.grad).item())

        def on_step_end(self, *_, **__):
            with trainer.stepper.use_ema(), torch.no_grad():
                seen.append(trainer.model(torch.ones(1), torch.zeros(1))["loss"].item())

    seen, given = [], {"callbacks": [Watcher()], "ema": 0.5}
    with launched_for_fsdp():
        trainer = on_point(Point(), gradients(2, 6, 1, 1), tmp_path, given=given, max_grad_norm=2, **fsdp())
        trainer.train()
        assert seen == pytest.approx([2, -1, 1, -2]) and logged(trainer, "grad_norm") == [4, 1]
        trainer.train()
    assert whole(trainer.model.w).item() == pytest.approx(-6) and trainer.stepper.updates == 4


@on(2)
def test_a_parallelism_config_that_only_shards_is_taken(tmp_path):
    from accelerate import ParallelismConfig

    with launched_for_fsdp():
        options = {"parallelism_config": ParallelismConfig(dp_shard_size=2), **fsdp()}
        data = gradients(1, 5, 1, math.nan)
        trainer = trained(on_point(Point(), data, tmp_path, **options))
    assert trainer.model.w.device_mesh.mesh_dim_names is not None
    assert whole(trainer.model.w).item() == -3 and logged(trainer, "skipped_updates") == [0, 1]


@on(2)
def test_what_cannot_be_sharded_rightly_is_refused_by_name(tmp_path):
    with launched_for_fsdp(), pytest.raises(ValueError, match="FSDP1: it flattens"):
        on_point(Point(), gradients(1, 1), tmp_path, **fsdp(version=1, sync_module_states=False))
    model = gpt(torch.bfloat16)
    model.transformer.ln_f.float()
    with pytest.raises(ValueError, match=r"torch\.bfloat16 and torch\.float32"):
        run(tmp_path, model, **fsdp())
    assert model.lm_head.weight.dtype == torch.bfloat16
