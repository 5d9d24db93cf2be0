"""Our `ApexAMPOptimizerHook` inside ModelScope's own trainer."""

import json
import math
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from modelscope.trainers.hooks import CheckpointHook, OptimizerHook
from modelscope.trainers.hooks.builder import HOOKS
from modelscope.trainers.hooks.distributed.ddp_hook import DDPHook
from modelscope.trainers.hooks.optimizer import apex_optimizer_hook
from modelscope.trainers.hooks.optimizer.base import OptimizerProcessor
from modelscope.trainers.trainer import EpochBasedTrainer
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

import surestep
from surestep.integrations import modelscope as ours
from surestep.integrations.apex import _amp_state
from tests.support import ranks

pytestmark = pytest.mark.slow

EPOCH = 5  # iterations on each rank
# The host saves NumPy's random state, which its own `torch.load(weights_only=True)` then refuses.
NUMPY = [np.ndarray, np.dtype, np.dtypes.UInt32DType, np.empty(0).__reduce__()[0]]


# Other tests need the host's own hook, so what the import has registered is put back only for our runs.
NAME, REGISTRY = "ApexAMPOptimizerHook", HOOKS.modules["default"]
REGISTERED, REGISTRY[NAME] = REGISTRY[NAME], apex_optimizer_hook.ApexAMPOptimizerHook


@contextmanager
def registered():
    with mock.patch.dict(vars(_amp_state.amp_state)):
        REGISTRY[NAME] = REGISTERED
        try:
            yield
        finally:
            REGISTRY[NAME] = apex_optimizer_hook.ApexAMPOptimizerHook


class Net(nn.Module):
    def __init__(self, norm=False):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8) if norm else nn.Identity(), nn.Tanh())
        self.head = nn.Linear(8, 3)

    def forward(self, x, y):
        features = self.body(x)
        loss = nn.functional.cross_entropy(self.head(features).float(), y)
        return {"loss": loss, "aux": features.float().square().mean(), "log_vars": {"loss": loss.item()}}


def samples():
    generator, count = torch.Generator().manual_seed(1), 4 * EPOCH * (2 if dist.is_initialized() else 1)
    return [{"x": torch.randn(4, generator=generator), "y": at % 3} for at in range(count)]


class Point(nn.Module):
    """One weight from 0, whose gradient is the sample. The loss is always 4."""

    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.zeros(1))

    def forward(self, gradient, count):
        w = self.w * 1
        w.register_hook(lambda seed: seed * gradient.to(seed.dtype))
        return {"loss": (w - w.detach()).float().sum() + 4, "num_samples": count.sum(), "log_vars": {}}


class OnCpus(DDPHook):
    """The host's own wants a GPU for each rank."""

    def after_init(self, trainer):
        trainer.device, trainer.parallel_groups["data_parallel"] = torch.device("cpu"), None
        trainer.to_parallel = lambda model: nn.parallel.DistributedDataParallel(
            model, find_unused_parameters=True
        )


@registered()
def trainer_for(folder, model, data, level, options, callbacks=(), **settings):
    train = {
        "work_dir": str(folder),
        "max_epochs": 2,
        "dataloader": {"batch_size_per_gpu": 4, "workers_per_gpu": 0, "shuffle": False},
        "optimizer": {"type": "AdamW", "lr": 0.02, "options": options},
        "lr_scheduler": {"type": "ExponentialLR", "gamma": 0.5},
        "hooks": [{"type": "ApexAMPOptimizerHook", "opt_level": level}] if level else [],
        **settings,
    }
    file = folder / f"rank{dist.get_rank() if dist.is_initialized() else 0}" / "configuration.json"
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps({"task": "toy", "framework": "pytorch", "train": train, "evaluation": {}}))
    dataset = torch.utils.data.Subset(data, range(len(data)))
    return EpochBasedTrainer(model, str(file), train_dataset=dataset, device="cpu", callbacks=list(callbacks))


@registered()
def trained(trainer, resume=None):
    no_uploader = mock.patch.object(
        CheckpointHook, "after_run"
    )  # it starts processes, even with nothing to do
    with torch.serialization.safe_globals(NUMPY), no_uploader:
        trainer.train(resume and str(resume))
    if dist.is_initialized():
        dist.barrier()
    return trainer


def point_trainer(folder, gradients, level, options, counts=None, **settings):
    pairs = zip(gradients, counts or [1] * len(gradients), strict=True)
    return trainer_for(
        folder,
        Point(),
        [{"gradient": float(gradient), "count": count} for gradient, count in pairs],
        level,
        options,
        max_epochs=1,
        dataloader={"batch_size_per_gpu": 1, "workers_per_gpu": 0, "shuffle": False},
        optimizer={"type": "SGD", "lr": 1.0, "options": options},
        lr_scheduler={"type": "ExponentialLR", "gamma": 1.0},
        **settings,
    )


def stepper_of(trainer):
    return trainer.get_hook(OptimizerHook)[0].processor.stepper


def weights(trainer):
    return torch.cat([param.detach().float().flatten() for param in trainer.model.parameters()])


WINDOWS = {"cumulative_iters": 3, "grad_clip": {"max_norm": 0.5}}
# The host empties its default hooks for the whole process, once it has read a config that has no `hooks`.
CHECKPOINTS = {
    "epoch_1": {"checkpoint": {"period": {"interval": 1}}},
    "iter_4": {"checkpoint": {"period": {"save_strategy": "by_step", "interval": 4}}},
}


def assert_resumes(folder, level, name, **settings):
    def build(place):
        callbacks = [OnCpus("pytorch")] if dist.is_initialized() else []
        return trainer_for(
            place, Net(norm=True), samples(), level, WINDOWS, callbacks, **CHECKPOINTS[name], **settings
        )

    whole = trained(build(folder / "whole"))
    again = trained(build(folder / "again"), folder / "whole" / f"{name}.pth")
    assert torch.equal(weights(again), weights(whole))
    assert stepper_of(again).updates == stepper_of(whole).updates >= 2
    assert stepper_of(again).loss_scale == stepper_of(whole).loss_scale
    masters = [stepper_of(each).fp32_weights()["head.weight"] for each in (again, whole)]
    assert torch.equal(*masters)
    return again


@pytest.mark.parametrize("name", CHECKPOINTS)
@pytest.mark.parametrize("level", ["O0", "O1", "O2", "O3"])
def test_a_resume_from_inside_a_window_is_exact(tmp_path, level, name):
    again = assert_resumes(tmp_path, level, name)
    assert type(again.optimizer) is surestep.AdamW
    assert again.model.head.weight.dtype == (torch.float16 if level in ("O2", "O3") else torch.float32)


def test_a_foreign_optimizer_resumes_with_its_masters(tmp_path):
    assert_resumes(tmp_path, "O2", "iter_4", optimizer={"type": "RMSprop", "lr": 1e-3, "options": WINDOWS})


@ranks.on(2)
def test_two_ranks_resume_from_the_checkpoint_of_the_first(tmp_path):
    for level, name in [("O2", "epoch_1"), ("O1", "iter_4")]:
        ranks.assert_agreed(weights(assert_resumes(tmp_path / level, level, name)))


@ranks.on(2)
def test_a_model_that_is_already_wrapped_stays_so(tmp_path):
    for level in ("O1", "O2"):
        trainer = point_trainer(
            tmp_path / level, [ranks.mine(0.125, 0.375)] * 2, level, {"cumulative_iters": 2}
        )
        trainer.model = nn.parallel.DistributedDataParallel(trainer.model)
        assert trained(trainer).model.module.w.item() == -0.25


@pytest.mark.parametrize(("level", "tolerance"), [("O0", 1e-6), ("O1", 2e-3), ("O2", 2e-3)])
def test_the_weights_are_the_stock_hooks(tmp_path, level, tolerance):
    """fp16 has 11 bits, and the weights are below 1."""
    options = WINDOWS | {"cumulative_iters": 5}
    optimizer = {"type": "SGD", "lr": 0.5, "momentum": 0.9, "options": options}
    found, stock = (
        trained(trainer_for(tmp_path, Net(), samples(), each, options, optimizer=optimizer))
        for each in (level, None)
    )
    torch.testing.assert_close(weights(found), weights(stock), rtol=0, atol=tolerance)


def test_several_losses_on_one_graph_are_added_up(tmp_path):
    options = {"loss_keys": ["loss", "aux"], "cumulative_iters": EPOCH}
    optimizer = {"type": "SGD", "lr": 1.0, "options": options}
    trainer = trained(
        trainer_for(tmp_path, Net(), samples(), "O0", options, optimizer=optimizer, max_epochs=1)
    )
    model = Net()
    outputs = model(**torch.utils.data.default_collate(samples()))
    (outputs["loss"] + outputs["aux"]).backward()
    torch.testing.assert_close(
        weights(trainer), torch.cat([(p - p.grad).flatten() for p in model.parameters()])
    )


@pytest.mark.parametrize("settings", [{}, {"train_iters_per_epoch": 9}], ids=["", "a loader that ends early"])
def test_the_last_short_window_is_applied_and_the_loss_is_left_alone(tmp_path, settings):
    trainer = trained(point_trainer(tmp_path, [0.25] * 5, "O1", {"cumulative_iters": 2}, **settings))
    assert (trainer.model.w.item(), trainer.train_outputs["loss"].item()) == (-0.75, 4)


def test_micro_batches_count_by_their_num_samples(tmp_path):
    trainer = trained(point_trainer(tmp_path, [4, 0], "O0", {"cumulative_iters": 2}, counts=[1, 3]))
    assert trainer.model.w.item() == -1


def test_the_checkpoint_has_the_scale_and_the_masters(tmp_path):
    # The overflow halves the scale. From -1/2, each update then moves the master a quarter of fp16's step.
    gradients, period = [math.inf, 0.5, *[2**-13] * 4], {"save_strategy": "by_step", "interval": 4}
    trained(point_trainer(tmp_path, gradients, "O2", {}, checkpoint={"period": period}))
    again = trained(point_trainer(tmp_path / "again", gradients, "O2", {}), tmp_path / "iter_4.pth")
    assert (again.model.w.item(), stepper_of(again).loss_scale) == (-0.5 - 2**-11, 2**15)


def test_a_stock_checkpoint_loads(tmp_path):
    settings = CHECKPOINTS["iter_4"]
    stock = trained(trainer_for(tmp_path, Net(), samples(), None, {}, **settings))
    again = trainer_for(tmp_path / "again", Net(), samples(), "O0", {}, **settings)
    torch.testing.assert_close(weights(trained(again, tmp_path / "iter_4.pth")), weights(stock))


def test_the_older_place_in_the_config_works(tmp_path):
    hook = {"type": "ApexAMPOptimizerHook", "opt_level": "O2", "cumulative_iters": 2}
    trainer = trained(point_trainer(tmp_path, [0.125, 0.375], None, {}, optimizer_hook=hook))
    assert (trainer.model.w.dtype, trainer.model.w.item()) == (torch.float16, -0.25)


def test_another_processor_stays(tmp_path):
    class Mine(OptimizerProcessor):
        pass

    trainer = point_trainer(tmp_path, [1], "O1", {})
    trainer.register_optimizers_hook()
    (hook,) = trainer.get_hook(OptimizerHook)
    hook.set_processor(mine := Mine())
    trainer.register_processors()
    assert hook.processor is mine
    assert ours.ApexAMPOptimizerHook.PRIORITY == OptimizerHook.PRIORITY


def test_a_bad_level_is_refused_before_the_run(tmp_path):
    with pytest.raises(ValueError, match="capital letter O"):
        point_trainer(tmp_path, [1], "01", {})


@ranks.on(2)
def test_a_wrapper_with_a_comm_hook_is_not_cast(tmp_path):
    trainer = point_trainer(tmp_path, [1], "O2", {})
    trainer.model = nn.parallel.DistributedDataParallel(trainer.model)
    trainer.model.register_comm_hook(None, allreduce_hook)
    with pytest.raises(ValueError, match="before wrapping"):
        trained(trainer)
