"""The real Trainer on two ranks, under its own DDP wrapper."""

import math

import pytest
import torch
import torch.distributed as dist
import transformers

from tests.support.ranks import assert_agreed, on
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


@pytest.mark.parametrize("across", [True, False])
@on(2)
def test_on_clean_data_two_ranks_make_the_stock_run(across, tmp_path):
    data, options = sentences(40), {"average_tokens_across_devices": across}
    with launched():
        stock = trained(on_text(gpt(), data, tmp_path, kind=transformers.Trainer, **options))
        ours = trained(on_text(gpt(), data, tmp_path, **options))
    assert isinstance(ours.model_wrapped, torch.nn.parallel.DistributedDataParallel)
    assert_same_run(ours, stock)
    assert_agreed(weights(ours))


@pytest.mark.parametrize("bad", [math.nan, None], ids=["gradient", "loss"])
@on(2)
def test_a_nan_batch_on_one_rank_is_a_skip_on_both(bad, tmp_path):
    data = gradients(*(1, 3, 1, 3), *(1, bad, 1, 1), *(2, 4))  # the ranks take the rows in turn
    with launched():
        options = {"gradient_accumulation_steps": 2, "lr_scheduler_type": "linear", "learning_rate": 3}
        trainer = trained(on_point(Point(), data, tmp_path, **options))
    assert logged(trainer, "learning_rate") == pytest.approx([3, 2, 2])
    assert logged(trainer, "skipped_updates") == [0, 1, 1]
    assert trainer.model.w.item() == pytest.approx(-3 * 2 - 2 * 3)


@on(2)
def test_half_gradients_meet_in_fp32(tmp_path):
    model, data = Point(dtype=torch.bfloat16), gradients(1024, -1024, 4, 0)
    with launched():
        trained(on_point(model, data, tmp_path, gradient_accumulation_steps=2))
    assert model.w.item() == -1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@on(2)
def test_resume_is_exact_on_two_ranks(dtype, tmp_path):
    def run(**resume):
        options = {"save_strategy": "steps", "save_steps": 3}
        trainer = on_text(gpt(dtype, dropout=0.1), sentences(64, poisoned=[14]), tmp_path, **options)
        trainer.train(**resume)
        dist.barrier()
        return trainer

    with launched():
        whole, resumed = run(), run(resume_from_checkpoint=tmp_path / "checkpoint-3")
    assert torch.equal(weights(resumed), weights(whole))
    assert logged(resumed, "skipped_updates") == logged(whole, "skipped_updates")
    assert 1 <= logged(whole, "skipped_updates")[-1] < 4
    assert_agreed(weights(resumed))
