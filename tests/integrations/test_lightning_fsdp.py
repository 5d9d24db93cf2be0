"""Lightning's Trainer on two real ranks, under `ModelParallelStrategy` with FSDP2."""

import shutil

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import surestep
from surestep.integrations.lightning import SurestepPrecision
from tests.support.fake_gpu import deferring
from tests.support.lightning import ADVICE, SaveAfter, Validated, data, fit, weights
from tests.support.ranks import call, mine, on, whole
from tests.support.steppers import NAN, dtype_of, flat

pytestmark = pytest.mark.filterwarnings(ADVICE)

CLIP = {"gradient_clip_val": 0.5}


class Sharded(Validated):
    def __init__(self, kind=torch.optim.AdamW, dtype=None, weigh=True):
        super().__init__(kind, weigh, nn.LayerNorm)
        self.policy = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32)

    def configure_model(self):
        if self.device_mesh is not None and not hasattr(self.layers, "reshard"):
            for module in self.layers[0], self.layers:
                fully_shard(module, mesh=self.device_mesh["data_parallel"], mp_policy=self.policy)


def strategy(folder=True):
    return ModelParallelStrategy(dist.get_world_size(), 1, save_distributed_checkpoint=folder)


def shares(ranks=2, spoiled=True):
    """Nine micro-batches of unequal sizes for each rank. The second window of three has a NaN."""
    found = [data(9, sizes=(rank + 2, 5), seed=rank) for rank in range(ranks)]
    found[-1][4][0][0] *= NAN if spoiled else 1
    return found


def run(precision=None, folder=True, kind=torch.optim.AdamW, **options):
    """On two ranks; or in one process, which takes the ranks' micro-batches in turn."""
    plugin = SurestepPrecision(precision, ema=0.5)
    module = Sharded(kind, dtype_of(precision) if precision and "mixed" not in precision else None)
    if dist.is_initialized():
        options |= {"strategy": strategy(folder), "accumulate_grad_batches": 3}
        return fit(module, mine(*shares()), plugin, **CLIP, **options)
    batches = [batch for pair in zip(*shares(), strict=True) for batch in pair]
    return fit(module, batches, plugin, accumulate_grad_batches=6, **CLIP, **options)


def summary(found):
    stepper = found.precision_plugin.stepper
    vectors = [flat(map(whole, stepper.fp32_weights(ema=ema).values())).tolist() for ema in (False, True)]
    return stepper.updates, stepper.loss_scale, stepper.optimizers[0].param_groups[0]["lr"], *vectors


def summary_of_run(**options):
    return summary(run(**options))


def assert_close(found, wanted):
    assert found[:3] == wanted[:3]
    for ours, theirs in zip(map(torch.tensor, found[3:]), map(torch.tensor, wanted[3:]), strict=True):
        assert (ours - theirs).norm() / theirs.norm() < 1e-5


@pytest.mark.slow
def test_two_ranks_make_the_run_of_one_process():
    wanted = summary_of_run()
    assert wanted[0] == 2
    for found in call(2, summary_of_run):
        assert_close(found, wanted)


def save_first_epoch(path):
    run(folder=False).save_checkpoint(path, weights_only=False)


@pytest.mark.slow
def test_a_single_file_passes_between_two_ranks_and_one_process(tmp_path):
    wanted = summary_of_run(max_epochs=2)
    call(2, save_first_epoch, path=tmp_path / "ranks.ckpt")
    assert_close(summary_of_run(max_epochs=2, resume=tmp_path / "ranks.ckpt"), wanted)
    save_first_epoch(tmp_path / "alone.ckpt")
    assert_close(call(2, summary_of_run, max_epochs=2, resume=tmp_path / "alone.ckpt")[1], wanted)


@pytest.mark.parametrize(
    ("precision", "folder", "kind"),
    [
        (None, True, torch.optim.AdamW),
        (None, False, torch.optim.RAdam),
        ("bf16-weights", False, torch.optim.AdamW),
        ("bf16-true", True, torch.optim.RAdam),
        ("fp16-true", True, torch.optim.AdamW),
    ],
)
@on(2)
def test_a_resume_inside_a_window_is_exact(tmp_path, precision, folder, kind):
    path, options = tmp_path / "open.ckpt", {"max_epochs": 2, "validation": data(1)}
    unbroken = summary(run(precision, folder, kind, callbacks=[SaveAfter(11, path)], **options))
    assert path.is_dir() == folder and unbroken[0] >= 3
    assert summary(run(precision, folder, kind, resume=path, **options)) == unbroken


@on(2)
def test_a_skip_that_the_host_has_not_heard_of_is_in_the_checkpoint(tmp_path):
    with deferring():
        unbroken = summary(run(callbacks=[SaveAfter(6, tmp_path / "skipped")]))
        assert summary(run(resume=tmp_path / "skipped")) == unbroken


class Split(Sharded):
    def configure_model(self):
        from torch.distributed.tensor import Replicate
        from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

        if self.device_mesh is not None:
            plan = {"0": ColwiseParallel(output_layouts=Replicate())}
            parallelize_module(self.layers, self.device_mesh["tensor_parallel"], plan)


def summary_of_split(folder=None, **options):
    if dist.is_initialized():
        options["strategy"] = ModelParallelStrategy(1, 2, save_distributed_checkpoint=folder)
    plugin = SurestepPrecision(ema=0.5)
    return summary(fit(Split(), shares()[1], plugin, accumulate_grad_batches=3, **CLIP, **options))


@pytest.mark.slow
@pytest.mark.parametrize("folder", [True, False])
def test_tensor_parallelism_makes_the_run_of_one_process_and_resumes(tmp_path, folder):
    unbroken = call(2, summary_of_split, folder=folder, callbacks=[SaveAfter(7, tmp_path / "open")])
    assert_close(unbroken[1], summary_of_split())
    assert call(2, summary_of_split, folder=folder, resume=tmp_path / "open") == unbroken


@pytest.mark.parametrize("folder", [True, False])
@on(2)
def test_checkpoints_pass_between_the_stock_plugin_and_ours(tmp_path, folder):
    def result(plugin, **options):
        batches = mine(*shares(spoiled=False))
        found = fit(Sharded(weigh=False), batches, plugin, strategy=strategy(folder), **options)
        return flat(map(whole, weights(found).values()))

    wanted = result("stock", callbacks=[SaveAfter(4, tmp_path / "stock")])
    found = [result(None, callbacks=[SaveAfter(4, tmp_path / "ours")])]
    found += [result(None, resume=tmp_path / "stock"), result("stock", resume=tmp_path / "ours")]
    assert all((each - wanted).norm() / wanted.norm() < 1e-5 for each in found)


@on(2)
def test_a_save_that_was_cut_short_is_noticed(tmp_path):
    run(callbacks=[SaveAfter(3, tmp_path / "early"), SaveAfter(6, tmp_path / "late")])
    if dist.get_rank() == 0:
        shutil.rmtree(tmp_path / "late/surestep")
        shutil.copytree(tmp_path / "early/surestep", tmp_path / "late/surestep")
    dist.barrier()
    with pytest.raises(surestep.CheckpointError, match="its save was cut short"):
        run(resume=tmp_path / "late")


@on(2)
def test_what_cannot_be_right_is_refused_by_name():
    for module, plugin, given, message in [
        (Sharded(), "bf16-true", strategy(), r"MixedPrecisionPolicy\(torch.bfloat16"),
        (Sharded().bfloat16(), None, strategy(), "half parameters under fully_shard"),
        (
            Sharded(dtype=torch.bfloat16),
            SurestepPrecision("bf16-true", keep_fp32="*"),
            strategy(),
            "keep_fp32",
        ),
        (
            Sharded(),
            None,
            ModelParallelStrategy(),
            "all 2 ranks as one sharded model, but it is sharded over 1",
        ),
    ]:
        with pytest.raises(ValueError, match=message):
            fit(module, data(1), plugin, strategy=given)
