"""Our optimizer hooks inside mmcv's own runners."""

import logging
import math
import runpy
import sys
from statistics import fmean
from unittest import mock

import mmcv.runner as stock
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import surestep
from surestep.integrations.apex import _amp_state, amp
from tests.support import ranks
from tests.support.mmcv import PLAIN, Net, Point, big_batches, hook_of, run, runner_for, weights

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*GradScaler")]

CLIP = {"max_norm": 0.5, "norm_type": 2}
DYNAMIC = {"init_scale": 256.0, "growth_interval": 2}
CUMULATIVE = {"type": "GradientCumulativeOptimizerHook", "cumulative_iters": 3, "grad_clip": CLIP}
FP16 = CUMULATIVE | {"type": "GradientCumulativeFp16OptimizerHook", "loss_scale": DYNAMIC}
APEX = {"type": "ApexOptimizerHook", "update_interval": 3, "grad_clip": CLIP, "use_fp16": True}
# Each with a checkpoint from inside a window. Both end with a short one.
RUNNERS = {"epochs": ({"epochs": 2}, "epoch_1.pth"), "iters": ({"iters": 11}, "iter_4.pth")}


def initialized(level, **options):
    return lambda model, optimizer: amp.initialize(model, optimizer, opt_level=level, **options)


HOOKS = {
    "cumulative": {"hook": CUMULATIVE},
    "fp16": {"hook": FP16},
    "apex": {"hook": APEX | {"use_fp16": False}},
    "O1": {"hook": APEX, "prepare": initialized("O1", max_loss_scale=1024)},
    "O2": {"hook": APEX, "prepare": initialized("O2", dynamic_init_scale=64, scale_window=2)},
    "O2, foreign": {
        "hook": APEX,
        "prepare": initialized("O2", loss_scale=128),
        "optimizer": {"type": "RMSprop", "lr": 1e-3},
    },
    "O3": {"hook": APEX, "prepare": initialized("O3")},
}


@pytest.fixture(autouse=True)
def amp_as_it_was():
    with mock.patch.dict(vars(_amp_state.amp_state)):
        yield


def windows_of(count, **options):
    return {"type": "GradientCumulativeOptimizerHook", "cumulative_iters": count, **options}


def scaled(loss_scale, count=1):
    return windows_of(count, type="GradientCumulativeFp16OptimizerHook", loss_scale=loss_scale)


def stock_fp16(**options):
    hook = stock.GradientCumulativeFp16OptimizerHook(loss_scale=DYNAMIC, **options)
    hook.loss_scaler = torch.amp.GradScaler("cpu", **DYNAMIC)  # its own is off without CUDA
    return hook


def assert_resumes(folder, hook, kind):
    length, name = RUNNERS[kind]
    whole = run(runner_for(Net(norm=True, uneven=True), folder / "whole", **HOOKS[hook], **length))
    again = runner_for(Net(norm=True, uneven=True), folder / "again", **HOOKS[hook], **length)
    run(again, folder / "whole" / name)
    assert torch.equal(weights(again), weights(whole))
    assert hook_of(again).stepper.loss_scale == hook_of(whole).stepper.loss_scale
    assert hook_of(again).stepper.updates == 4
    return whole, again


@pytest.mark.parametrize("kind", RUNNERS)
@pytest.mark.parametrize("hook", HOOKS)
def test_a_resume_from_inside_a_window_is_exact(tmp_path, hook, kind):
    whole, again = assert_resumes(tmp_path, hook, kind)
    torch.testing.assert_close(again.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)


@ranks.on(2)
def test_two_ranks_resume_from_the_checkpoint_of_the_first(tmp_path):
    for hook, kind in [("cumulative", "epochs"), ("fp16", "iters"), ("O2", "iters")]:
        with mock.patch.dict(vars(_amp_state.amp_state)):
            _, again = assert_resumes(tmp_path / hook, hook, kind)
        ranks.assert_agreed(weights(again))


@ranks.on(2)
def test_the_windows_of_two_ranks_equal_big_batches(tmp_path):
    runner = run(runner_for(Net(uneven=True), tmp_path, CUMULATIVE, iters=8, **PLAIN))
    torch.testing.assert_close(weights(runner), big_batches(Net(uneven=True), 8, 3, 0.5, size=2))


@ranks.on(2)
def test_ranks_sync_once_a_window(tmp_path):
    counts = []
    for windows in (2, 4):
        runner = runner_for(Net(), tmp_path, windows_of(5), iters=5 * windows, checkpoint_config=None)
        before = ranks.collectives()
        run(runner)
        counts.append(ranks.collectives() - before)
    # Each window has one bucket and the stepper's tallies, and each iteration shares its `num_samples`.
    assert counts[1] - counts[0] == 2 * (2 + 5)


@ranks.on(2)
def test_the_best_checkpoint_has_the_window_of_all_ranks(tmp_path):
    class Best(stock.EvalHook):
        def _do_evaluate(self, runner):
            if runner.rank == 0:
                self._save_ckpt(runner, 1.0)

    def build():
        settings = PLAIN | {"checkpoint_config": None, "iters": 2, "meta": {}}
        return runner_for(Point(ranks.mine([1, 0], [7, 0])), tmp_path, windows_of(2), **settings)

    runner, loader = build(), torch.utils.data.DataLoader([0])
    runner.register_hook(Best(loader, by_epoch=False, save_best="acc", test_fn=print), "LOW")
    run(runner)
    assert run(build(), tmp_path / "best_acc_iter_1.pth").model.module.w.item() == -2


@given(st.lists(st.integers(-8, 8), min_size=2, max_size=12), st.integers(1, 5), st.data())
def test_any_resume_ends_at_the_sum_of_the_windows_means(tmp_path, gradients, window, data):
    stop = data.draw(st.integers(1, len(gradients)))
    settings = PLAIN | {"iters": len(gradients), "checkpoint_config": {"interval": stop}}
    run(runner_for(Point(gradients), tmp_path, windows_of(window), **settings))
    again = runner_for(Point(gradients), tmp_path, windows_of(window), **settings)
    means = [fmean(gradients[at : at + window]) for at in range(0, len(gradients), window)]
    assert run(again, tmp_path / f"iter_{stop}.pth").model.w.item() == pytest.approx(-sum(means), abs=1e-5)


def test_micro_batches_count_by_their_samples(tmp_path):
    runner = run(runner_for(Net(uneven=True), tmp_path, CUMULATIVE, epochs=2, **PLAIN))
    torch.testing.assert_close(weights(runner), big_batches(Net(uneven=True), 10, 3, 0.5))


@pytest.mark.parametrize("kind", RUNNERS)
@pytest.mark.parametrize(
    "optimizer",
    [{"type": "AdamW", "lr": 0.05}, {"type": "SGD", "lr": 0.1, "momentum": 0.9}, {"type": "Adagrad"}],
    ids=lambda config: config["type"],
)
def test_the_weights_and_the_logged_norms_are_the_stock_hooks(tmp_path, kind, optimizer):
    theirs = stock.GradientCumulativeOptimizerHook(3, grad_clip=CLIP)
    ours, theirs = (
        run(runner_for(Net(norm=False), tmp_path, hook, optimizer=optimizer, **RUNNERS[kind][0]))
        for hook in (CUMULATIVE, theirs)
    )
    torch.testing.assert_close(weights(ours), weights(theirs))
    norms = [runner.log_buffer.val_history["grad_norm"] for runner in (ours, theirs)]
    assert norms[0] == pytest.approx(norms[1], rel=1e-5)


def test_fp16_gives_the_stock_hooks_weights_and_scaler(tmp_path):
    ours, theirs = (
        run(runner_for(Net(), tmp_path, hook, iters=12, meta={}, **PLAIN))
        for hook in (FP16 | {"cumulative_iters": 4}, stock_fp16(cumulative_iters=4, grad_clip=CLIP))
    )
    assert ours.model.fp16_enabled
    torch.testing.assert_close(weights(ours), weights(theirs))
    assert ours.meta["fp16"] == theirs.meta["fp16"]
    assert ours.meta["fp16"]["loss_scaler"]["scale"] == 512


def test_fp16_is_left_to_the_decorators(tmp_path):
    class Decorated(Net):
        @stock.auto_fp16()
        def forward(self, x):
            seen.add((x.dtype, torch.is_autocast_enabled("cpu")))
            return self.layers(x.float())

    seen = set()
    run(runner_for(Decorated(), tmp_path, FP16, iters=1))
    assert seen == {(torch.float16, False)}


@pytest.mark.parametrize(("options", "kind"), [({}, surestep.AdamW), ({"fused": False}, torch.optim.AdamW)])
def test_a_plain_optimizer_gets_the_fused_kernels(tmp_path, options, kind):
    runner = run(runner_for(Net(), tmp_path, CUMULATIVE, iters=1, optimizer={"type": "AdamW", **options}))
    assert type(runner.optimizer) is kind


@pytest.mark.parametrize(
    ("length", "name"),
    [({"iters": 10}, "iter_4.pth"), ({"epochs": 2}, "epoch_1.pth")],
    ids=["iters", "epochs"],
)
@pytest.mark.parametrize(("window", "end"), [(2, -5), (3, -4), (4, -3)])
def test_the_last_window_is_counted_right_after_a_resume(tmp_path, length, name, window, end):
    run(runner_for(Point([1] * 10), tmp_path, windows_of(window), **length, **PLAIN))
    again = run(runner_for(Point([1] * 10), tmp_path, windows_of(window), **length, **PLAIN), tmp_path / name)
    assert (again.model.w.item(), again.iter) == (end, 10)


def test_a_resume_keeps_the_gradients_of_the_open_window(tmp_path):
    settings = PLAIN | {"iters": 2, "checkpoint_config": {"interval": 1}}
    run(runner_for(Point([1, 3]), tmp_path, windows_of(2), **settings))
    again = run(runner_for(Point([1, 3]), tmp_path, windows_of(2), **settings), tmp_path / "iter_1.pth")
    assert again.model.w.item() == -2


def test_a_resume_by_a_later_hook_is_exact(tmp_path):
    whole = run(runner_for(Net(), tmp_path, FP16, epochs=2))
    again = runner_for(Net(), tmp_path / "again", FP16, epochs=2)
    late = stock.Hook()  # as `EMAHook(resume_from=...)` does
    late.before_run = lambda runner: runner.resume(str(tmp_path / "epoch_1.pth"))
    again.register_hook(late)
    assert torch.equal(weights(run(again)), weights(whole))


def test_the_last_window_is_applied_when_a_resume_skips_the_rest_of_an_epoch(tmp_path):
    settings = PLAIN | {"epochs": 2, "checkpoint_config": {"interval": 2, "by_epoch": False}}
    run(runner_for(Point([1] * 10), tmp_path, windows_of(4), **settings))
    again = runner_for(Point([1] * 10), tmp_path / "again", windows_of(4), **settings)
    run(again, tmp_path / "epoch_1.pth")  # saved after 4 iterations, and resumed in the next epoch
    assert (again.iter, again.model.w.item()) == (9, -3)


def test_a_stock_checkpoint_from_inside_a_window_goes_on_with_its_scaler(tmp_path):
    theirs = stock_fp16(cumulative_iters=2)
    run(runner_for(Point([1] * 10), tmp_path, theirs, epochs=2, meta={}, **PLAIN))
    again = runner_for(Point([1] * 10), tmp_path / "again", scaled(DYNAMIC, 2), epochs=2, **PLAIN)
    run(again, tmp_path / "epoch_1.pth")
    assert again.model.w.item() == -5
    assert again.meta["fp16"]["loss_scaler"] == theirs.loss_scaler.state_dict()


def test_the_stock_hook_goes_on_from_our_checkpoint(tmp_path):
    ours = run(runner_for(Net(), tmp_path, scaled(DYNAMIC), epochs=2))
    theirs = run(runner_for(Net(), tmp_path / "again", stock_fp16(), epochs=2), tmp_path / "epoch_1.pth")
    assert theirs.meta["fp16"] == ours.meta["fp16"]
    assert theirs.optimizer.state[theirs.model.layers[0].weight]["step"] == 10


def test_the_older_loss_scalers_state_loads(tmp_path):
    theirs = stock.LossScaler(init_scale=64.0, scale_window=3)
    for overflow in (True, False, False):
        theirs.update_scale(overflow)
    meta = {"fp16": {"loss_scaler": theirs.state_dict()}}
    runner = run(
        runner_for(Point([1]), tmp_path, scaled({"growth_interval": 3}), iters=1, meta=meta, **PLAIN)
    )
    theirs.update_scale(False)
    assert hook_of(runner).stepper.loss_scale == theirs.loss_scale == 64


@pytest.mark.parametrize(
    ("loss_scale", "scale"),
    [(512.0, 512), (128, 128), ("dynamic", 2**15), ({"init_scale": 2.0**32}, 2**31), ({"enabled": False}, 1)],
)
def test_an_overflow_is_skipped_and_lowers_a_dynamic_scale(tmp_path, loss_scale, scale):
    hook = scaled(loss_scale) | {"grad_clip": {"max_norm": 9}}
    meta = {"fp16": {"loss_scaler": {}}}  # as mmcv saves it without CUDA
    runner = run(runner_for(Point([1, math.inf, 2]), tmp_path, hook, iters=3, meta=meta, **PLAIN))
    assert runner.model.w.item() == -3
    assert runner.meta["fp16"]["loss_scaler"]["scale"] == scale
    assert runner.log_buffer.val_history["grad_norm"] == [1, 2]


def apex_run(folder, gradients, level="O2", lr=1.0, **options):
    prepare = level and initialized(level, loss_scale=128)
    hook = {"type": "ApexOptimizerHook", "use_fp16": bool(level), **options}
    settings = PLAIN | {"optimizer": {"type": "SGD", "lr": lr}, "iters": len(gradients)}
    return run(runner_for(Point(gradients), folder, hook, prepare=prepare, **settings))


@pytest.mark.parametrize("level", [None, "O0", "O1", "O2", "O3"])
def test_the_apex_hook_applies_the_last_short_window_and_leaves_the_loss_alone(tmp_path, level):
    runner = apex_run(tmp_path, [1] * 5, level, update_interval=2)
    assert (runner.model.w.item(), runner.outputs["loss"].item()) == (-3, 4)
    assert type(runner.optimizer) is surestep.SGD


def test_the_apex_hook_clips_the_gradient_that_the_update_uses(tmp_path):
    runner = apex_run(tmp_path, [10, 6], update_interval=2, grad_clip={"max_norm": 0.5})
    assert (runner.model.w.dtype, runner.model.w.item()) == (torch.float16, -0.5)
    assert runner.log_buffer.val_history["grad_norm"] == [8]


@pytest.mark.parametrize(("level", "end"), [("O2", -1 - 2**-10), ("O3", -1)])
def test_the_apex_hook_keeps_masters_where_the_level_has_them(tmp_path, level, end):
    assert apex_run(tmp_path, [1] + [2**-12] * 4, level).model.w.item() == end


def test_the_apex_hook_goes_on_from_the_scale_that_the_script_has_loaded(tmp_path):
    runner = runner_for(Point([1]), tmp_path, APEX, iters=1, prepare=initialized("O1"), **PLAIN)
    amp.load_state_dict({"loss_scaler0": {"loss_scale": 256.0, "unskipped": 7}})
    assert hook_of(run(runner)).stepper.loss_scale == 256


def test_the_apex_hook_says_when_amp_was_not_initialized(tmp_path):
    with pytest.raises(RuntimeError, match=r"amp\.initialize"):
        run(runner_for(Point([1]), tmp_path, APEX, iters=1, **PLAIN))


def test_error_if_nonfinite_stops_the_run(tmp_path):
    hook = windows_of(1, grad_clip={"max_norm": 9, "error_if_nonfinite": True})
    runner = runner_for(Point([1, math.inf]), tmp_path, hook, iters=2, **PLAIN)
    with pytest.raises(surestep.DivergenceError, match="error_if_nonfinite"):
        run(runner)
    assert runner.model.w.item() == -1


@pytest.mark.parametrize(("norm", "window", "warned"), [(True, 2, True), (True, 1, False), (False, 2, False)])
def test_batch_norm_in_a_window_draws_a_warning(tmp_path, caplog, norm, window, warned):
    run(runner_for(Net(norm), tmp_path, windows_of(window), iters=2))
    assert ("BatchNorm" in caplog.text) == warned


def test_anomalous_parameters_are_logged(tmp_path, caplog):
    model = Net()
    model.spare = nn.Parameter(torch.ones(2))
    with caplog.at_level(logging.ERROR):
        run(runner_for(model, tmp_path, windows_of(1, detect_anomalous_params=True), iters=1))
    assert [message.split()[0] for message in caplog.messages] == ["spare"]


@pytest.mark.parametrize(
    ("hook", "message"),
    [
        (windows_of(0), "cumulative_iters=0"),
        (APEX | {"update_interval": 0}, "update_interval=0"),
        (windows_of("2"), "cumulative_iters='2'"),
        (windows_of(1, grad_clip={"norm_type": 2}), "max_norm"),
        (windows_of(1, grad_clip={"max_norm": 1, "clip_value": 1}), "clip_value"),
        (windows_of(1, grad_clip={"max_norm": -1}), "grad_clip="),
        (scaled("static"), "loss_scale='static'"),
        (scaled({"scale_window": 9}), "'scale_window' is not an argument"),
    ],
)
def test_a_bad_config_is_refused_before_the_run(hook, message):
    with pytest.raises(ValueError, match=message):
        stock.HOOKS.build(hook)


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
@pytest.mark.parametrize("host", ["mmcv", "modelscope"])
def test_a_missing_host_names_its_extra(monkeypatch, host):
    monkeypatch.setitem(sys.modules, host, None)
    with pytest.raises(ImportError, match=f'extra "{host}"'):
        runpy.run_module(f"surestep.integrations.{host}")


def test_the_hooks_count_their_windows_as_mmcvs_do(tmp_path):
    def counts(hook):
        return hook.divisible_iters, hook.remainder_iters, hook.initialized

    theirs = stock_fp16(cumulative_iters=3)
    runner = runner_for(Net(), tmp_path, FP16, iters=8)
    assert counts(hook_of(runner)) == counts(theirs) == (0, 0, False)
    run(runner)
    run(runner_for(Net(), tmp_path, theirs, iters=8, meta={}))
    assert counts(hook_of(runner)) == counts(theirs) == (6, 2, True)
    assert hook_of(runner).loss_scaler.state_dict() == theirs.loss_scaler.state_dict()


@pytest.mark.parametrize("assigned", [False, True])
def test_the_loss_scaler_can_be_set_before_the_run(tmp_path, assigned):
    runner = runner_for(Net(), tmp_path, scaled({"growth_interval": 5} if assigned else DYNAMIC), iters=2)
    hook, given = hook_of(runner), torch.amp.GradScaler("cpu", init_scale=8, growth_interval=2)
    if assigned:
        hook.loss_scaler = given
    else:
        hook.loss_scaler.load_state_dict(given.state_dict())
    scaler = hook.loss_scaler
    assert (scaler.is_enabled(), scaler.get_scale(), scaler.get_growth_interval()) == (True, 8, 2)
    run(runner)
    assert scaler.get_scale() == hook.stepper.loss_scale == 16
    with pytest.raises(RuntimeError, match="would do it twice"):
        scaler.scale(torch.ones(()))
    with pytest.raises(RuntimeError, match="the run has begun"):
        hook.loss_scaler = given
