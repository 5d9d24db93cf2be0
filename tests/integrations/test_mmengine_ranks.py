"""mmengine's Runner on two real ranks."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from mmengine.model import MMDistributedDataParallel
from mmengine.structures import BaseDataElement
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.optim import ZeroRedundancyOptimizer

import surestep
from surestep.integrations.mmengine import SurestepOptimWrapper
from tests.support.mmengine import (
    Accuracy,
    Net,
    Slope,
    Weigh,
    adamw,
    descent,
    images,
    loader,
    slopes,
    train,
    value,
    warm_up,
    weights,
)
from tests.support.ranks import assert_agreed, mine, on
from tests.support.steppers import NAN, Point, assert_identical, flat


@pytest.mark.parametrize("precision", [None, "bf16-weights"])
@on(2)
def test_a_resume_inside_a_window_ends_as_the_uninterrupted_run(tmp_path, precision):
    def run(**settings):
        wrapper = adamw(precision=precision, constructor="YOLOv5OptimizerConstructor")
        batches = images(8, sizes=mine((4, 2), (3,)), seed=dist.get_rank())
        model = partial(Net, norm=False)  # only rank 0's running statistics are saved
        return train(
            tmp_path, model, batches, wrapper, hooks=[Weigh()], param_scheduler=warm_up(), **settings
        )

    whole = run(save_every=4)
    dist.barrier()
    assert whole.model.module.head.weight.dtype == (torch.bfloat16 if precision else torch.float32)
    assert_identical(weights(run(resume=tmp_path / "iter_4.pth")), weights(whole))
    assert_agreed(flat(weights(whole).values()))


@on(2)
def test_on_clean_data_it_equals_the_stock_wrapper(tmp_path):
    batches = images(8, seed=dist.get_rank())
    found = train(tmp_path, Net, batches, adamw(), save_every=2)
    wanted = train(tmp_path, Net, batches, adamw("OptimWrapper", "AdamW"))
    torch.testing.assert_close(weights(found), weights(wanted), rtol=1e-4, atol=1e-5)


@on(2)
def test_half_gradients_are_averaged_by_weight_and_one_ranks_nan_is_everyones_skip(tmp_path):
    gradients, weight = mine(((4, 1), 1), ((0, NAN), 3))
    batches = [batch | {"weight": weight} for batch in slopes(*gradients)]
    assert value(train(tmp_path, Slope, batches, descent(precision="bf16-true"), hooks=[Weigh()])) == -1


@on(2)
def test_the_ranks_may_disagree_on_the_best_checkpoint(tmp_path):
    """The validation loss is each rank's own, and a new best one has the last checkpoint saved again."""

    class Validated(Slope):
        def val_step(self, _):
            return [1, BaseDataElement(loss={"loss": torch.tensor(next(losses))})]

    losses = iter(mine([2.0, 1.0, 1.0], [2.0, 3.0, 3.0]))  # after iterations 3, 6 and 7
    saver = {"type": "CheckpointHook", "by_epoch": False, "interval": 4, "save_best": "val_loss"}
    validation = {"val_dataloader": loader(slopes(0)), "val_cfg": {}, "val_evaluator": [Accuracy()]}
    wrapper, batches = descent(accumulative_counts=7), slopes(*[mine(1, 3)] * 7)
    found = train(tmp_path, Validated, batches, wrapper, hooks=[saver], **validation)
    assert value(found) == pytest.approx(-2)


@on(2)
def test_the_ranks_together_scale_the_decay(tmp_path):
    optimizer = {"type": "SGD", "lr": 0.1, "weight_decay": 0.5, "batch_size_per_gpu": 64}
    wrapper = {"constructor": "YOLOv5OptimizerConstructor", "optimizer": optimizer}
    groups = train(tmp_path, Net, images(1), wrapper).optim_wrapper.optimizer.param_groups
    assert [group["weight_decay"] for group in groups] == [1, 0, 0]
    assert groups[0]["param_names"] == ["conv.weight", "head.weight"]


@on(2)
def test_what_cannot_work_is_refused_by_name():
    model = MMDistributedDataParallel(Point())
    with pytest.raises(ValueError, match="ZeroRedundancyOptimizer"):
        SurestepOptimWrapper(ZeroRedundancyOptimizer(model.parameters(), surestep.SGD, lr=1.0))
    with pytest.raises(RuntimeError, match="several ranks"):
        SurestepOptimWrapper(surestep.SGD(model.parameters())).update_params(model.module(1))
    model.register_comm_hook(None, allreduce_hook)
    wrapper = SurestepOptimWrapper(surestep.SGD(model.parameters()), precision="bf16-true")
    with pytest.raises(ValueError, match="comm hook"):
        wrapper.initialize_count_status(model, 0, 1)
    assert model.module.w.dtype == torch.float32
