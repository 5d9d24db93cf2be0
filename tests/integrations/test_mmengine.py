"""SurestepOptimWrapper in mmengine's real Runner."""

import copy
from functools import partial

import pytest
import torch
from mmengine.optim import OptimWrapper, OptimWrapperDict

import surestep
from surestep.errors import log_once
from surestep.integrations.mmengine import SurestepOptimWrapper
from tests.support.mmengine import (
    OURS,
    Accuracy,
    Net,
    Slope,
    Weigh,
    adamw,
    descent,
    images,
    loader,
    log_of,
    slopes,
    train,
    value,
    warm_up,
    weights,
)
from tests.support.steppers import INF, NAN, Point, assert_identical

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:Environment variable TORCH_FORCE"),
    pytest.mark.filterwarnings("ignore:Detected call of"),  # mmengine's schedulers, with any accumulation
]


def history(found, name):
    return list(found.message_hub.get_scalar(f"train/{name}").data[0])


@pytest.mark.parametrize(
    ("ours", "stock", "options"),
    [
        ("SurestepAdamW", "AdamW", {"paramwise_cfg": {"norm_decay_mult": 0, "bias_lr_mult": 2}}),
        ("SurestepAdam", "Adam", {"clip_grad": {"max_norm": 0.1, "norm_type": "inf"}}),
        ("RAdam", "RAdam", {"clip_grad": {"type": "value", "clip_value": 0.05}}),
    ],
)
def test_on_clean_data_it_equals_the_stock_wrapper(tmp_path, ours, stock, options):
    found, wanted = (
        train(tmp_path, Net, images(4), adamw(wrapper, kind, **options), epochs=2, param_scheduler=warm_up())
        for wrapper, kind in [(OURS, ours), ("OptimWrapper", stock)]
    )
    torch.testing.assert_close(weights(found), weights(wanted), rtol=1e-4, atol=1e-5)
    logged = [key.removeprefix("train/") for key in wanted.message_hub.log_scalars if "time" not in key]
    assert found.message_hub.log_scalars.keys() == wanted.message_hub.log_scalars.keys()
    for name in logged:
        assert history(found, name) == pytest.approx(history(wanted, name), rel=1e-4)


@pytest.mark.parametrize(
    ("precision", "kind", "epochs", "checkpoint"),
    [
        (None, "SurestepAdamW", None, "iter_4.pth"),
        ("bf16-weights", "SurestepAdamW", None, "iter_5.pth"),
        ("bf16-weights", "RAdam", 2, "epoch_1.pth"),
        ("fp16-weights", "AdamW", 2, "epoch_1.pth"),
    ],
)
def test_a_resume_inside_a_window_ends_as_the_uninterrupted_run(
    tmp_path, precision, kind, epochs, checkpoint
):
    def run(**settings):
        scale = {"init_scale": 64.0, "growth_interval": 1} if precision == "fp16-weights" else "auto"
        wrapper = adamw(kind=kind, precision=precision, loss_scale=scale, paramwise_cfg={"bias_lr_mult": 2})
        batches = images(4 if epochs else 8)
        return train(tmp_path, Net, batches, wrapper, epochs=epochs, param_scheduler=warm_up(), **settings)

    whole = run(save_every=1)
    resumed = run(resume=tmp_path / checkpoint)
    assert_identical(weights(resumed), weights(whole))
    ours, theirs = resumed.optim_wrapper, whole.optim_wrapper
    assert (ours.stepper.updates, ours.stepper.loss_scale) == (3, theirs.stepper.loss_scale)
    assert ours.get_lr() == theirs.get_lr()
    assert "is lost" not in log_of(resumed)


def test_a_resume_keeps_the_gradient_that_the_stock_wrapper_loses(tmp_path):
    def resumed(wrapper):
        train(tmp_path, Slope, slopes(1, 3), wrapper, save_every=1)
        return value(train(tmp_path, Slope, slopes(1, 3), wrapper, resume=tmp_path / "iter_1.pth"))

    assert resumed(descent(accumulative_counts=2)) == -2
    assert resumed(descent(accumulative_counts=2, type="OptimWrapper")) == -1.5


def test_the_last_short_window_is_averaged_over_what_it_has(tmp_path):
    assert value(train(tmp_path, Slope, slopes(1, 1, 1, 1, 1), descent(accumulative_counts=2))) == -3


def test_micro_batches_count_by_their_weights(tmp_path):
    batches = [{"gradient": 4, "weight": 1}, {"gradient": 0, "weight": 3}]
    assert value(train(tmp_path, Slope, batches, descent(accumulative_counts=2), hooks=[Weigh()])) == -1


def test_a_nan_batch_is_a_logged_skip_that_leaves_no_trace(tmp_path):
    batches, wrapper = images(4), adamw(accumulative_counts=1)
    clean = train(tmp_path, Net, batches[:1] + batches[2:], wrapper)
    batches[1]["images"][0] = NAN
    found = train(tmp_path, Net, batches, wrapper)
    assert_identical(weights(found), weights(clean))  # the running statistics too
    assert "update 2 skipped: the loss was not finite" in log_of(found)
    assert history(found, "grad_norm") == history(clean, "grad_norm")


def halving():
    return [{"type": "ExponentialLR", "gamma": 0.5, "by_epoch": False}]


@pytest.mark.parametrize(("window", "end"), [(1, -1 - 1 / 2), (2, -1 / 2 - 1 / 8), (3, -1 / 4 - 1 / 32)])
def test_an_update_has_the_same_rate_whatever_was_skipped_also_after_a_resume(tmp_path, window, end):
    batches = slopes(*(gradient for gradient in (1, INF, NAN, 1) for _ in range(window)))
    run = partial(train, tmp_path, Slope, batches, descent(accumulative_counts=window))
    assert value(run(param_scheduler=halving(), save_every=1)) == end
    for at in (2 * window, 4 * window - 1):
        assert value(run(param_scheduler=halving(), resume=tmp_path / f"iter_{at}.pth")) == end


def test_a_skip_in_a_dict_holds_only_that_wrappers_schedulers(tmp_path):
    class Pair(Slope):
        def __init__(self):
            super().__init__()
            self.other = Point()

        def train_step(self, data, optim_wrapper):
            for name, gradient in [("point", data["gradient"]), ("other", 1)]:
                update(getattr(self, name), optim_wrapper[name], gradient)
            return {}

    model = Pair()
    both = OptimWrapperDict(**{name: wrapped(child)[1] for name, child in list(model.named_children())[1:]})
    train(tmp_path, lambda: model, slopes(1, INF, 1), both, param_scheduler=halving())
    assert (model.point.w.item(), model.other.w.item()) == (-1.5, -1.75)


def test_endless_skipping_stops_the_run(tmp_path):
    with pytest.raises(surestep.DivergenceError, match=r"point\.w"):
        train(tmp_path, Slope, slopes(1, INF, INF, 1), descent(max_skips=2))


def test_masters_start_from_the_weights_that_the_runner_loads(tmp_path):
    torch.save({"point.w": torch.tensor([1 + 2**-12])}, tmp_path / "start.pth")
    wrapper = descent(precision="bf16-true")
    found = train(tmp_path, Slope, slopes(*[2**-10] * 4), wrapper, load_from=str(tmp_path / "start.pth"))
    assert found.model.point.w.dtype == torch.bfloat16
    assert value(found) == 1 + 2**-12 - 2**-8


def test_validation_inside_a_window_runs_on_half_weights_and_changes_nothing(tmp_path):
    wrapper = adamw(precision="bf16-weights", accumulative_counts=2)
    validation = {"val_dataloader": loader(images(2)), "val_cfg": {}, "val_evaluator": [Accuracy()]}
    found = train(tmp_path, Net, images(4), wrapper, **validation)
    assert found.val() == {"test/seen": 2}
    assert not torch.is_autocast_enabled("cpu")
    assert_identical(weights(found), weights(train(tmp_path, Net, images(4), wrapper)))


def test_the_ema_hook_resumes_too(tmp_path):
    run = partial(train, tmp_path, Net, images(8), adamw(precision="bf16-mixed"))
    whole = run(save_every=4, hooks=[{"type": "EMAHook"}])
    assert_identical(
        weights(run(resume=tmp_path / "iter_4.pth", hooks=[{"type": "EMAHook"}])), weights(whole)
    )


@pytest.mark.parametrize("first", ["stock", "ours"])
def test_checkpoints_pass_between_the_stock_wrapper_and_ours(tmp_path, first):
    wrappers = [adamw("OptimWrapper", "AdamW"), adamw()][:: 1 if first == "stock" else -1]
    whole = train(tmp_path, Net, images(8), wrappers[0], save_every=3)
    resumed = train(tmp_path, Net, images(8), wrappers[1], resume=tmp_path / "iter_3.pth")
    torch.testing.assert_close(weights(resumed), weights(whole), rtol=1e-4, atol=1e-5)


# Without a runner


def wrapped(model=None, **options):
    model = model or Point()
    return model, SurestepOptimWrapper(surestep.SGD(model.parameters(), lr=1.0), **options)


def update(model, wrapper, gradient):
    with wrapper.optim_context(model):
        loss = model(gradient)
    wrapper.update_params(loss)


def test_the_scale_of_an_amp_wrappers_checkpoint_is_taken():
    model, wrapper = wrapped(precision="fp16-mixed", loss_scale="dynamic")
    state = OptimWrapper(torch.optim.SGD(model.parameters(), lr=1.0)).state_dict()
    state["loss_scaler"] = torch.amp.GradScaler("cpu", init_scale=256.0).state_dict()
    given = copy.deepcopy(state)
    wrapper.load_state_dict(state)
    update(model, wrapper, 2)
    assert (wrapper.report.loss_scale, model.w.item()) == (256, -2)
    assert state == given


def test_the_steps_of_update_params_work_one_by_one_and_without_a_model():
    model, wrapper = wrapped(accumulative_counts=2)
    for gradient in (1, 3, 5, 7):
        wrapper.backward(wrapper.scale_loss(model(gradient)))
        if wrapper.should_update():
            wrapper.step()
            wrapper.zero_grad()
    assert (model.w.item(), wrapper.inner_count) == (-8, 4)


def test_zero_grad_drops_the_open_window():
    model, wrapper = wrapped(accumulative_counts=2)
    update(model, wrapper, 100)
    wrapper.zero_grad()
    update(model, wrapper, 1)
    assert model.w.item() == -1


def test_gradients_from_outside_the_wrapper_are_not_dropped_in_silence(caplog):
    log_once.cache_clear()
    model, wrapper = wrapped()
    update(model, wrapper, 1)
    model(100).backward()
    with pytest.raises(RuntimeError, match="no loss since its last update"):
        wrapper.step()
    wrapper.zero_grad()
    update(model, wrapper, 1)
    assert not caplog.text
    model(100).backward()
    update(model, wrapper, 1)
    assert "outside the optim wrapper are discarded" in caplog.text
    assert model.w.item() == -3


def test_the_wrappers_of_a_dict_resume_inside_their_windows():
    def build():
        pairs = {name: wrapped(accumulative_counts=2) for name in "ab"}
        return pairs, OptimWrapperDict(**{name: wrapper for name, (_, wrapper) in pairs.items()})

    pairs, both = build()
    for pair in pairs.values():
        update(*pair, 1)
    state = copy.deepcopy(both.state_dict())
    pairs, both = build()
    both.load_state_dict(state)
    for pair in pairs.values():
        update(*pair, 3)
    assert [model.w.item() for model, _ in pairs.values()] == [-2, -2]


def test_a_load_takes_a_running_wrapper_back():
    model, wrapper = wrapped(accumulative_counts=2)
    update(model, wrapper, 1)
    state = copy.deepcopy(wrapper.state_dict())
    for _ in range(2):
        update(model, wrapper, 5)
    wrapper.load_state_dict(state)
    update(model, wrapper, 3)
    assert model.w.item() == -3 - 2


def test_torchs_own_optimizers_take_the_fused_step_unless_told_not_to():
    ours, theirs = (torch.optim.AdamW(Point().parameters(), fused=fused) for fused in (None, False))
    assert type(SurestepOptimWrapper(ours).optimizer) is surestep.AdamW
    assert SurestepOptimWrapper(theirs).optimizer is theirs


def test_the_config_is_left_as_it_was():
    clip_grad = {"type": "norm", "max_norm": 1}
    wrapped(clip_grad=clip_grad)
    assert clip_grad == {"type": "norm", "max_norm": 1}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"accumulative_counts": 0}, "accumulative_counts=0"),
        ({"clip_grad": {}}, "max_norm"),
        ({"clip_grad": {"type": "size", "max_norm": 1}}, "'size'"),
        ({"clip_grad": {"max_norm": 1, "clip_value": 1}}, "clip_value"),
        ({"clip_grad": {"max_norm": -1}}, "-1"),
        ({"clip_grad": {"max_norm": 1, "error_if_nonfinite": True}}, "max_skips=1"),
        ({"precision": "half"}, "bf16-weights"),
        ({"loss_scale": "static"}, "loss_scale='static'"),
        ({"loss_scale": {"window": 9}}, "'window' is not an argument"),
    ],
)
def test_a_bad_argument_is_refused_at_once(options, message):
    with pytest.raises(ValueError, match=message):
        wrapped(**options)


def test_what_cannot_work_is_refused_by_name():
    model, wrapper = wrapped()
    with pytest.raises(ValueError, match="LBFGS needs a closure"):
        SurestepOptimWrapper(torch.optim.LBFGS(model.parameters()))
    with pytest.raises(RuntimeError, match="optim_context"):
        wrapped(model, precision="bf16-mixed")[1].update_params(model(1))
    wrapper.backward(model(1))
    with pytest.raises(RuntimeError, match="add several losses up"):
        wrapper.backward(model(1))
    with pytest.raises(ValueError, match="closure="):
        wrapper.step(closure=lambda: 0)
    with pytest.raises(ValueError, match="set_to_none=False"):
        wrapper.zero_grad(set_to_none=False)
    wrapper.step()
    assert model.w.item() == -1
