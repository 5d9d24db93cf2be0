"""SurestepPrecision in Lightning's real Trainer."""

import copy
import pickle
import signal
from functools import partial

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import (
    GradientAccumulationScheduler,
    LambdaCallback,
    LearningRateMonitor,
    ModelCheckpoint,
    StochasticWeightAveraging,
)
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.strategies import FSDPStrategy
from lightning.pytorch.trainer.connectors import signal_connector
from lightning.pytorch.tuner import Tuner

import surestep
from surestep.integrations.lightning import SurestepPrecision
from tests.support.lightning import (
    ADVICE,
    Batches,
    Net,
    Recorder,
    SaveAfter,
    Slope,
    Validated,
    data,
    fit,
    trainer,
    value,
    weights,
)
from tests.support.steppers import INF, NAN, assert_identical

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings(ADVICE, "ignore:Checkpoint directory", "ignore:.*LeafSpec"),
    pytest.mark.filterwarnings("ignore:.*returned `None`"),
]
close = partial(torch.testing.assert_close, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "algorithm", "frequency"), [(torch.optim.AdamW, "norm", 1), (torch.optim.RAdam, "value", 2)]
)
def test_on_clean_data_it_trains_and_logs_as_the_stock_trainer(kind, algorithm, frequency):
    found, wanted = (
        fit(
            Net(kind, frequency=frequency),
            data(6),
            plugin,
            max_epochs=2,
            accumulate_grad_batches=3,
            gradient_clip_val=0.1,
            gradient_clip_algorithm=algorithm,
            logger=Recorder(),
            callbacks=[LearningRateMonitor()],
        )
        for plugin in (None, "stock")
    )
    close(weights(found), weights(wanted))
    assert sum("loss" in row for row in found.logger.rows) == 4
    close(found.logger.rows, wanted.logger.rows)
    assert isinstance(found.optimizers[0], surestep.AdamW) == (kind is torch.optim.AdamW)


def test_five_unit_gradients_in_windows_of_two_end_at_minus_three():
    assert value(fit(Slope(), [1] * 5, accumulate_grad_batches=2)) == -3
    assert value(fit(Slope(), [1] * 5, "stock", accumulate_grad_batches=2)) == -2.5


def test_micro_batches_count_by_their_weights():
    found = fit(Slope(), [(4, 1), (0, torch.tensor(3)), (NAN, 0)], accumulate_grad_batches=3)
    assert value(found) == pytest.approx(-1)  # each pass starts from a third, which is rounded


@pytest.mark.parametrize("hook", ["on_after_batch_transfer", "on_train_batch_start"])
def test_a_weight_may_be_given_before_the_step_and_holds_for_its_batch_only(hook):
    def weigh(batch, _):
        if batch in (4, "none"):
            module.trainer.precision_plugin.weigh(3)
        return batch

    module = Slope()
    setattr(module, hook, weigh)
    assert value(fit(module, [4, "none", 0], accumulate_grad_batches=3)) == -3


def test_a_loader_without_a_length_ends_each_epoch_with_its_short_window():
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter([1] * 5)

    found = trainer(None, accumulate_grad_batches=2, max_epochs=2)
    found.fit(Slope(), torch.utils.data.DataLoader(Stream(), batch_size=None))
    assert value(found) == -6


def test_a_window_of_unequal_batches_equals_the_big_batch():
    batches, net = data(3, sizes=(1, 7, 2)), partial(Net, norm=torch.nn.LayerNorm)
    found = fit(net(weigh=True), batches, accumulate_grad_batches=3)
    wanted = fit(net(torch.optim.AdamW), [tuple(map(torch.cat, zip(*batches, strict=True)))], "stock")
    close(weights(found), weights(wanted))
    assert found.precision_plugin.report.loss == pytest.approx(wanted.callback_metrics["loss"].item())


@pytest.mark.parametrize("precision", [None, "bf16-weights", "bf16-true"])
def test_a_nan_batch_is_a_logged_skip_that_leaves_no_trace(precision, caplog):
    batches = data(6)
    clean = fit(Net(), batches[:2] + batches[4:], precision, accumulate_grad_batches=2)
    batches[2][0][0] = NAN
    found = fit(Net(), batches, precision, accumulate_grad_batches=2)
    assert_identical(weights(found), weights(clean))  # the running statistics too
    assert "update 2 skipped: the loss was not finite" in caplog.text


def test_the_schedule_does_not_advance_on_a_skip(backend, tmp_path):
    """On a GPU, which reports the skip late, also in a checkpoint taken just after it."""
    batches, path = [1, INF, 1, INF], tmp_path / "skipped.ckpt"
    whole = fit(Slope(decay=0.5), batches, callbacks=[SaveAfter(2, path)])
    for found in (whole, fit(Slope(decay=0.5), batches, resume=path)):
        assert found.optimizers[0].param_groups[0]["lr"] == 0.25
        assert found.lr_scheduler_configs[0].scheduler.last_epoch == 2
        assert value(found) == -1.5


def test_epoch_schedulers_and_the_modules_scheduler_hook_keep_working():
    class Twice(Slope):
        def configure_optimizers(self):
            [optimizer], by_step = super().configure_optimizers()
            return [optimizer], [*by_step, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.25)]

        def lr_scheduler_step(self, scheduler, metric):
            steps.append(self.global_step)
            scheduler.step()
            scheduler.step()

    steps = []
    assert value(fit(Twice(decay=0.5), [1], max_epochs=2)) == -1 - 1 / 64
    assert steps == [1, 1, 2, 2]


def test_endless_skipping_stops_the_run():
    with pytest.raises(surestep.DivergenceError, match=r"point\.w"):
        fit(Slope(), [1, INF, INF, 1], SurestepPrecision(max_skips=2))


@pytest.mark.parametrize(
    ("precision", "kind", "after"),
    [
        (None, torch.optim.AdamW, 4),
        ("bf16-weights", surestep.AdamW, 2),
        ("bf16-true", torch.optim.RAdam, 6),
        ("fp16-weights", torch.optim.AdamW, 7),
    ],
)
def test_a_resume_inside_a_window_ends_as_the_uninterrupted_run(tmp_path, precision, kind, after):
    def run(**options):
        scale = surestep.DynamicLossScale(64, growth_interval=1) if precision == "fp16-weights" else "auto"
        plugin, batches = SurestepPrecision(precision, loss_scale=scale), data(5, sizes=(3, 6))
        options |= {"max_epochs": 2, "accumulate_grad_batches": 3, "gradient_clip_val": 0.5}
        return fit(Net(kind, weigh=True), batches, plugin, **options)

    whole = run(callbacks=[SaveAfter(after, tmp_path / "open.ckpt")])
    resumed = run(resume=tmp_path / "open.ckpt")
    assert_identical(weights(resumed), weights(whole))
    assert resumed.precision_plugin.report.as_dict() == whole.precision_plugin.report.as_dict()


def test_a_run_that_stops_inside_a_window_can_be_validated_and_then_saved(tmp_path):
    def stop(trainer, *_):
        trainer.should_stop = True

    run, path = partial(fit, batches=data(2), accumulate_grad_batches=2), tmp_path / "stopped.ckpt"
    stopped = run(Validated(), callbacks=[LambdaCallback(on_train_batch_end=stop)])
    window = stopped.optimizers[0].state_dict()["param_groups"][0]["surestep"]["stepper"]["window"]
    stopped.validate(stopped.lightning_module, Batches(data(1)), verbose=False)
    stopped.save_checkpoint(path, weights_only=False)
    saved = torch.load(path)["optimizer_states"][0]["param_groups"][0]["surestep"]["stepper"]["window"]
    assert saved["micro_batches"] == 1
    assert_identical(saved, window)


def test_model_checkpoints_resume_and_load_as_modules(tmp_path):
    run = partial(fit, batches=data(3), plugin="bf16-weights", max_epochs=2, accumulate_grad_batches=2)
    whole, resumed = (
        run(
            Net(),
            callbacks=[ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)],
            enable_checkpointing=True,
            resume=resume,
        )
        for resume in (None, tmp_path / "epoch=0.ckpt")
    )
    assert_identical(weights(resumed), weights(whole))
    loaded = Net.load_from_checkpoint(tmp_path / "epoch=1.ckpt")
    assert_identical(loaded.layers[0].weight, whole.lightning_module.layers[0].weight.float())


def test_a_checkpoint_after_a_validation_inside_a_window_resumes_up_to_max_steps(tmp_path):
    def run(resume=None):
        saver = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, save_on_train_epoch_end=False)
        options = {"val_check_interval": 2, "accumulate_grad_batches": 3, "max_epochs": 9, "max_steps": 4}
        options |= {"callbacks": [saver], "enable_checkpointing": True}
        return fit(Validated(), data(8), "bf16-weights", resume, data(1), **options)

    whole = run()
    assert_identical(weights(run(tmp_path / "step=1.ckpt")), weights(whole))


def test_slurms_signal_in_a_backward_pass_saves_a_whole_checkpoint_and_requeues(tmp_path, monkeypatch):
    class Signalled(Slope):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(4 * batch_idx)
            if batch_idx == 1 and not commands:
                loss.register_hook(lambda _: signal.raise_signal(signal.SIGUSR1))
            return loss

    def run(resume=None):
        plugins = [SurestepPrecision(), SLURMEnvironment()]
        options = {"accelerator": "cpu", "logger": False, "max_epochs": 1, "accumulate_grad_batches": 4}
        found = pl.Trainer(plugins=plugins, default_root_dir=tmp_path, **options)
        found.fit(Signalled(), torch.utils.data.DataLoader(range(4)), ckpt_path=resume)
        return value(found)

    commands = []
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setattr(signal_connector, "call", commands.append)
    assert run() == run(tmp_path / "hpc_ckpt_1.ckpt") == -6
    assert commands == [["scontrol", "requeue", "7"]]


def test_a_stock_checkpoint_gives_its_fp32_weights_its_momentum_and_its_scale(tmp_path):
    def slope():
        return Slope(start=1, kind=partial(torch.optim.SGD, momentum=0.5))

    path = tmp_path / "stock.ckpt"
    fit(slope(), [2**-12, 0], "stock", callbacks=[SaveAfter(1, path)])
    scaler = torch.amp.GradScaler("cpu", init_scale=256.0).state_dict()
    torch.save(torch.load(path) | {"MixedPrecision": scaler}, path)
    found = fit(slope(), [2**-12, 0], "fp16-weights", resume=path)
    assert (value(found), found.precision_plugin.report.loss_scale) == (1 - 2**-12 - 2**-13, 256)


def test_the_stock_trainer_resumes_from_our_checkpoint(tmp_path):
    whole = fit(Net(), data(4), callbacks=[SaveAfter(2, tmp_path / "ours.ckpt")])
    close(
        weights(fit(Net(torch.optim.AdamW), data(4), "stock", resume=tmp_path / "ours.ckpt")), weights(whole)
    )


def test_small_updates_reach_the_masters_and_a_second_fit_goes_on_from_them():
    module = Slope(start=1 + 2**-12)
    found = fit(module, [2**-10] * 2, "bf16-true")
    assert (module.point.w.dtype, value(found)) == (torch.bfloat16, 1 + 2**-12 - 2**-9)
    found.fit_loop.max_epochs = 2
    found.fit(module, Batches([2**-10] * 2))
    assert value(found) == 1 + 2**-12 - 2**-8


@pytest.mark.parametrize("precision", ["bf16-weights", "bf16-true"])
def test_validation_before_during_and_after_training_changes_nothing(precision):
    module, batches = Validated(), Batches(data(2))
    found = trainer(precision, accumulate_grad_batches=2, val_check_interval=1, enable_model_summary=True)
    (before,) = found.validate(module, batches, verbose=False)
    found.fit(module, Batches(data(4)), batches)
    (after,) = found.validate(module, batches, verbose=False)
    assert after["validation"] < before["validation"]
    assert_identical(weights(found), weights(fit(Net(), data(4), precision, accumulate_grad_batches=2)))
    assert_identical(copy.deepcopy(module).state_dict(), module.state_dict())


@pytest.mark.parametrize("precision", ["fp32", "fp16-mixed", "fp16-weights"])
def test_on_before_optimizer_step_sees_and_edits_the_true_gradient_before_clipping(precision):
    seen = []

    def edit(trainer, module, optimizer):
        seen.append(module.point.w.grad.item())
        if len(seen) == 2:
            module.point.w.grad.mul_(0.25)
        elif len(seen) == 3:
            module.point.w.grad = None

    options = {"accumulate_grad_batches": 2, "gradient_clip_val": 1, "gradient_clip_algorithm": "value"}
    plugin, watcher = (
        SurestepPrecision(precision, loss_scale=16),
        LambdaCallback(on_before_optimizer_step=edit),
    )
    found = fit(Slope(), [4, 2**-12, 1, 3, 5], plugin, callbacks=[watcher], **options)
    assert seen == [2 + 2**-13, 2, 5]
    assert value(found) == -1 - 0.5


def test_a_modules_own_clipping_works_on_the_true_gradient():
    class Clipping(Slope):
        def configure_gradient_clipping(self, optimizer, gradient_clip_val, gradient_clip_algorithm):
            if self.global_step == 0:
                self.clip_gradients(optimizer, gradient_clip_val, gradient_clip_algorithm)

    found = fit(Clipping(), [4, 4], SurestepPrecision("16-true", loss_scale=1024), gradient_clip_val=0.5)
    assert value(found) == pytest.approx(-4.5)


def test_the_window_follows_an_accumulation_scheduler():
    found = fit(Slope(), [1] * 4, max_epochs=2, callbacks=[GradientAccumulationScheduler({0: 1, 1: 3})])
    assert value(found) == -4 - 2


def test_a_step_that_returns_none_is_no_micro_batch():
    found = fit(Slope(decay=0.5), [2, "none", "none", "none", "none", 2], accumulate_grad_batches=2)
    assert value(found) == -2 - 0.5  # the schedule goes on through the empty window, as the stock one does


def test_a_window_that_an_epoch_abandons_is_dropped_aloud(caplog):
    class Stopping(Slope):
        def on_train_batch_start(self, batch, batch_idx):
            return -1 if (self.current_epoch, batch_idx) == (0, 1) else None

    assert value(fit(Stopping(), [1, 3, 1], max_epochs=2, accumulate_grad_batches=3)) == pytest.approx(-5 / 3)
    assert "1 micro-batches are dropped" in caplog.text


def test_the_rate_finder_sweeps_as_with_the_stock_plugin_and_leaves_the_weights(tmp_path):
    def sweep(plugin):
        module, found = Net(torch.optim.AdamW), trainer(plugin, default_root_dir=tmp_path)
        results = Tuner(found).lr_find(module, Batches(data(5)), num_training=5, update_attr=False).results
        assert_identical(module.state_dict(), Net().state_dict())
        return results

    close(sweep(None), sweep("stock"))


@pytest.mark.filterwarnings("ignore:SWA is currently only")
def test_weight_averaging_swaps_the_scheduler_and_renews_the_running_statistics():
    module, batches = Net(), data(2)
    swa = StochasticWeightAveraging(0.01, swa_epoch_start=2, device=None)
    fit(module, batches, max_epochs=3, callbacks=[swa])
    wanted = copy.deepcopy(module.layers)
    torch.optim.swa_utils.update_bn(batches, wanted)
    close(module.layers.state_dict(), wanted.state_dict())
    close(list(module.parameters()), list(swa._average_model.parameters()))


def test_an_optimizer_that_is_replaced_during_fit_has_to_be_announced():
    def replace(trainer, *_, announce):
        trainer.strategy.setup_optimizers(trainer)
        if announce:
            trainer.strategy.setup_precision_plugin()

    def run(announce):
        callback = LambdaCallback(on_train_batch_end=partial(replace, announce=announce))
        return fit(Slope(start=1, decay=0.5), [2**-10] * 2, "bf16-true", callbacks=[callback])

    assert value(run(announce=True)) == 1 - 2**-9
    with pytest.raises(RuntimeError, match="setup_precision_plugin"):
        run(announce=False)


def test_a_trainer_pickles_for_ddp_spawn():
    assert pickle.loads(pickle.dumps(trainer("16-mixed"))).precision == "16-mixed"


class Manual(Slope):
    automatic_optimization = False


class OwnBackward(Slope):
    def backward(self, loss):
        loss.backward(retain_graph=True)


class NoOptimizer(Slope):
    def configure_optimizers(self):
        return None


class StepArguments(Slope):
    def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
        optimizer.step(optimizer_closure, epoch=epoch)


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (Manual, "automatic_optimization=False"),
        (OwnBackward, r"OwnBackward\.backward"),
        (StepArguments, "epoch="),
        pytest.param(NoOptimizer, "no optimizer", marks=pytest.mark.filterwarnings("ignore:.*no optimizer")),
        (partial(Slope, kind=torch.optim.LBFGS), "LBFGS needs a closure"),
    ],
)
def test_what_cannot_work_is_refused_by_name(module, message):
    with pytest.raises(ValueError, match=message):
        fit(module(), [1])


def test_other_strategies_are_refused_by_name():
    plugin, module = SurestepPrecision(), Slope()
    module.trainer = pl.Trainer(accelerator="cpu", plugins=plugin, logger=False)
    module.trainer._accelerator_connector.strategy = FSDPStrategy()  # as an argument, it needs a GPU
    with pytest.raises(ValueError, match="cannot run under FSDPStrategy"):
        plugin.convert_module(module)  # which comes after the strategy has started its processes


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "transformer-engine"}, "transformer-engine"),
        ({"loss_scale": 0}, "loss_scale=0"),
        ({"max_skips": 0}, "max_skips=0"),
    ],
)
def test_a_bad_argument_is_refused_at_once(options, message):
    with pytest.raises(ValueError, match=message):
        SurestepPrecision(**options)
