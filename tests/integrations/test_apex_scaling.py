"""`amp.scale_loss`, the step after it, and the checkpoints of both."""

import copy
import io

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import surestep
from surestep.integrations.apex import amp, optimizers
from surestep.integrations.apex._driver import stepper_arguments
from tests.support.apex import LEVELS, PAIRS, backward, fresh_amp, normed, point, scales, update  # noqa: F401
from tests.support.steppers import INF, NAN, Point, batches, mse
from tests.support.tensors import assert_same

levels = pytest.mark.parametrize("level", LEVELS)
kinds = pytest.mark.parametrize("kind", [torch.optim.SGD, optimizers.FusedSGD])


@levels
@kinds
@pytest.mark.parametrize("through", ["model", "master_params"])
def test_clipping_reaches_the_update_by_either_road(level, kind, through):
    model, optimizer = point(level, kind, start=[0, 0], loss_scale=1024)
    backward(model([3, 4]), optimizer)
    params = model.parameters() if through == "model" else amp.master_params(optimizer)
    assert nn.utils.clip_grad_norm_(params, 2.5) == 5
    optimizer.step()
    assert model.w.tolist() == pytest.approx([-1.5, -2])


@kinds
def test_guarded_step_may_take_the_place_of_clip_and_step(kind):
    model, optimizer = point("O2", kind, start=[0, 0], loss_scale=1024)
    backward(model([3, 4]), optimizer)
    assert surestep.guarded_step(optimizer, clip_norm=2.5).grad_norm == 5
    assert model.w.tolist() == [-1.5, -2]


@levels
@given(st.lists(st.tuples(st.integers(-8, 8), st.integers(0, 1), st.booleans()), min_size=1, max_size=6))
def test_backwards_add_up_whatever_their_scales_and_delays(level, passes):
    model, optimizer = point(level, loss_scale="dynamic", num_losses=2, max_loss_scale=512)
    amp._amp_state.loss_scalers[1]._loss_scale = 4
    for gradient, loss_id, delay in passes:
        backward(model(gradient), optimizer, loss_id=loss_id, delay_unscale=delay)
    optimizer.step()
    assert model.w.item() == -sum(gradient for gradient, _, _ in passes)


def test_half_gradients_are_unscaled_and_summed_in_fp32():
    model, optimizer = point("O2", start=[0, 0], loss_scale=2**12)
    for gradient in [8, 2**-30], [2**-12, 2**-30]:
        backward(model(gradient), optimizer)
    assert model.w.dtype == torch.float16 and model.w.grad.tolist() == [8 + 2**-12, 2**-29]


@levels
def test_a_delayed_sum_is_all_in_grad_for_a_script_that_reduces_it_inside_the_block(level):
    model, optimizer = point(level, loss_scale=8)
    backward(model(1), optimizer)
    backward(model(2), optimizer, delay_unscale=True)
    with amp.scale_loss(model(4), optimizer) as scaled:
        scaled.backward()
        assert model.w.grad.item() == 56
        model.w.grad.data.mul_(2)
    assert model.w.grad.item() == 14


@levels
@kinds
def test_zeroing_or_dropping_the_models_gradients_reaches_the_update(level, kind):
    model, optimizer = point(level, kind, loss_scale=8)
    for zero in model.zero_grad, optimizer.zero_grad, lambda: model.zero_grad(set_to_none=False):
        backward(model(100), optimizer)
        zero()
        backward(model(1), optimizer)
        optimizer.step()
    backward(model(100), optimizer)
    model.w.grad = None
    optimizer.step()
    assert model.w.item() == -3


@kinds
@pytest.mark.parametrize(("level", "expected"), [("O2", 1 - 2**-10), ("O3", 1)])
def test_only_masters_keep_updates_that_fp16_rounds_away(kind, level, expected):
    model, optimizer = point(level, kind, start=1)
    for _ in range(8):
        update(model(2**-13), optimizer)
    assert model.w.item() == expected
    assert ("master" in optimizer.state_dict()["state"].get(0, {})) == (level == "O2")


@levels
@pytest.mark.parametrize("name", PAIRS)
def test_an_overflow_moves_nothing_and_costs_one_step(level, name, caplog):
    model, (first, second) = normed(), batches(2)
    optimizer = PAIRS[name][0](model.parameters())
    amp.initialize(model, optimizer, opt_level=level, max_loss_scale=128)
    update(mse(model, first), optimizer)
    before = copy.deepcopy([model.state_dict(), optimizer.state_dict()])
    optimizer.zero_grad()
    backward(mse(model, (second[0] * NAN, second[1])), optimizer)
    nn.utils.clip_grad_value_(model.parameters(), 1)
    optimizer.step()
    assert_same([model.state_dict(), optimizer.state_dict()], before)
    assert "update skipped" in caplog.text and "0.weight" in caplog.text
    assert scales() == [64 if level in ("O1", "O2") else 1]
    update(mse(model, second), optimizer)
    assert not torch.equal(model[0].weight.float(), before[0]["0.weight"])


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_an_overflow_lowers_only_its_own_scale_and_skips_all_its_optimizers(level):
    model = Point(a=0, b=0)
    pair = [torch.optim.SGD([model.a], lr=1), optimizers.FusedSGD([model.b], lr=1)]
    amp.initialize(model, pair, opt_level=level, num_losses=2, max_loss_scale=8)
    backward(model(a=INF, b=1), pair, loss_id=0)
    backward(model(a=1, b=1), pair, loss_id=1)
    for optimizer in pair:
        optimizer.step()
    assert scales() == [4, 8] and model.a == model.b == 0


def test_a_check_that_is_put_off_is_made_by_the_step():
    model, optimizer = point("O2")
    backward(model(INF), optimizer, delay_overflow_check=True)
    assert scales() == [2**16]
    optimizer.step()
    assert scales() == [2**15] and model.w == 0


def test_the_scale_doubles_after_2000_clean_backwards_and_keeps_its_bounds():
    model, optimizer = point("O1", min_loss_scale="32768", max_loss_scale=2**17)
    assert amp.state_dict() == {"loss_scaler0": {"loss_scale": 65536.0, "unskipped": 0}}
    for scale in 2**16, 2**17:
        amp.load_state_dict({"loss_scaler0": {"loss_scale": float(scale), "unskipped": 1998}})
        backward(model(0), optimizer)
        assert amp.state_dict() == {"loss_scaler0": {"loss_scale": scale, "unskipped": 1999}}
        backward(model(0), optimizer)
        assert amp.state_dict() == {"loss_scaler0": {"loss_scale": 2**17, "unskipped": 0}}
    for _ in range(3):
        update(model(INF), optimizer)
    assert scales() == [2**15]


def test_ascends_keywords_shape_the_scale():
    hints = {"combine_grad": True, "combine_ddp": True, "check_combined_tensors": True}
    rule = {
        "dynamic_init_scale": 8,
        "scale_window": 1,
        "scale_growth_factor": 4,
        "scale_backoff_factor": 0.125,
    }
    model, optimizer = point("O2", **hints, **rule)
    update(model(1), optimizer)
    assert scales() == [32]
    update(model(INF), optimizer)
    assert scales() == [4]


@pytest.mark.parametrize("where", ["backward", "afterwards"])
def test_endless_skipping_stops_the_run(where):
    model, optimizer = point("O2", verbosity=0, max_loss_scale=8)
    with pytest.raises(surestep.DivergenceError, match="50 updates in a row"):
        for _ in range(51):
            optimizer.zero_grad()
            backward(model(NAN if where == "backward" else 1), optimizer)
            model.w.grad.fill_(NAN)
            optimizer.step()
    assert model.w == 0


@levels
@pytest.mark.parametrize("name", PAIRS)
def test_a_resumed_run_equals_one_that_went_on(level, name):
    def start():
        model = normed()
        return amp.initialize(model, PAIRS[name][0](model.parameters()), opt_level=level)

    data, file = batches(8), io.BytesIO()
    model, optimizer = start()
    for at, batch in enumerate(data):
        if at == 5:
            torch.save([model.state_dict(), optimizer.state_dict(), amp.state_dict()], file)
        update(mse(model, batch), optimizer)
    expected = [model.state_dict(), optimizer.state_dict(), amp.state_dict()]
    model, optimizer = start()
    file.seek(0)
    for part, state in zip((model, optimizer, amp), torch.load(file, weights_only=True), strict=True):
        part.load_state_dict(state)
    for batch in data[5:]:
        update(mse(model, batch), optimizer)
    assert_same([model.state_dict(), optimizer.state_dict(), amp.state_dict()], expected)


@kinds
def test_masters_survive_a_load_before_initialize(kind):
    model, optimizer = point("O2", kind, start=1)
    update(model(2**-12), optimizer)
    again = Point(w=1)
    resumed = kind(again.parameters(), lr=1.0)
    resumed.load_state_dict(optimizer.state_dict())
    amp.initialize(again, resumed, opt_level="O2")
    update(again(2**-12), resumed)
    assert again.w.item() == 1 - 2**-11


def test_apexs_o2_state_of_a_torch_optimizer_loads_in_fp32():
    model, optimizer = point("O2", start=1, loss_scale=1)
    group = {
        "lr": 1.0,
        "momentum": 1.0,
        "dampening": 0,
        "weight_decay": 0,
        "nesterov": False,
        "params": [140],
    }
    state = {140: {"momentum_buffer": torch.tensor([1 + 2**-12])}}
    optimizer.load_state_dict({"state": state, "param_groups": [group]})
    model.load_state_dict({"w": torch.tensor([3.0])})
    update(model(0), optimizer)
    assert optimizer.state_dict()["state"][0]["master"].item() == 2 - 2**-12


def test_a_foreign_amp_state_is_refused_whole_and_another_count_is_reported(caplog):
    point("O1")
    good = {"loss_scale": 4.0, "unskipped": 1}
    for bad in {"scale": 2.0}, {"loss_scaler1": {"loss_scale": 0, "unskipped": 0}}, {"loss_scaler1": {}}:
        with pytest.raises(surestep.CheckpointError, match="not a loss_scalerN"):
            amp.load_state_dict({"loss_scaler0": good, **bad})
    assert scales() == [2**16]
    amp.load_state_dict({"loss_scaler0": good, "loss_scaler1": good})
    assert scales() == [4] and "2 loss scales, but 1" in caplog.text
    point("O3")
    amp.load_state_dict({"loss_scaler0": good})
    assert scales() == [1]


@kinds
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("made", ["before", "after"])
def test_a_scheduler_drives_the_optimizer_whenever_it_was_made(kind, made):
    model = Point()
    optimizer = kind(model.parameters(), lr=1.0)
    if made == "after":
        amp.initialize(model, optimizer, opt_level="O2", loss_scale=8)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    if made == "before":
        amp.initialize(model, optimizer, opt_level="O2", loss_scale=8)
    for gradient in INF, 1, 1:
        update(model(gradient), optimizer)
        scheduler.step()
    assert model.w.item() == -0.75


@kinds
def test_a_closure_runs_once_before_the_check(kind):
    model, optimizer = point("O2", kind, loss_scale=8)
    assert optimizer.step(lambda: backward(model(1), optimizer) or "loss") == "loss"
    optimizer.step(closure=lambda: backward(model(INF), optimizer))
    assert model.w.item() == -1


@kinds
def test_hooks_and_a_later_wrapper_of_step_run_once(kind):
    (model, optimizer), calls = point("O2", kind, loss_scale=8), []
    step = optimizer.step
    optimizer.step = lambda: calls.append("wrapper") or step()
    optimizer.register_step_post_hook(lambda *_: calls.append("hook"))
    for _ in range(2):
        update(model(1), optimizer)
    assert calls == ["wrapper", "hook"] * 2 and model.w.item() == -2


def test_an_optimizers_own_step_keeps_its_arguments_and_result():
    class Paced(torch.optim.SGD):
        def step(self, pace=1):
            self.param_groups[0]["lr"] = pace
            return super().step() or "done"

    model, optimizer = point("O2", Paced, loss_scale=8)
    backward(model(1), optimizer)
    assert optimizer.step(pace=3) == "done" and model.w.item() == -3


@kinds
def test_a_group_added_later_is_trained_with_masters(kind):
    model = Point(a=0, b=1)
    optimizer = kind([model.a], lr=1.0)
    amp.initialize(model, optimizer, opt_level="O2")
    optimizer.add_param_group({"params": [model.b]})
    for _ in range(4):
        update(model(b=2**-13), optimizer)
    assert model.b.item() == 1 - 2**-11


@levels
def test_sparse_and_shared_gradients_are_unscaled_once(level):
    model = nn.ModuleDict({"table": nn.Embedding(3, 1, sparse=True), "point": Point(a=[0, 0], b=[0, 0])})
    nn.init.zeros_(model.table.weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    amp.initialize(model, optimizer, opt_level=level, loss_scale=8)
    for _ in range(2):
        both = model.point.a.view(2, 1) + model.point.b.view(2, 1)
        backward(model.table(torch.tensor([1, 1])).sum() + (both * torch.ones_like(both)).sum(), optimizer)
    optimizer.step()
    assert model.table.weight.flatten().tolist() == [0, -4, 0]
    assert model.point.a.tolist() == model.point.b.tolist() == [-2, -2]
    for slope in INF, 1:
        backward(model.table(torch.tensor([1, 1])).sum() * slope, optimizer)
    assert not model.table.weight.grad.to_dense().isfinite().all()


@levels
def test_a_block_that_raises_leaves_the_gradients_true(level):
    model, optimizer = point(level, loss_scale=8)
    backward(model(1), optimizer)
    with pytest.raises(MemoryError), amp.scale_loss(model(1), optimizer):
        raise MemoryError
    optimizer.step()
    assert model.w.item() == -1


def test_blocks_of_two_optimizers_may_nest():
    (a, first), (b, second) = point("O2", loss_scale=8), point("O2", loss_scale=2)
    for _ in range(2):
        with amp.scale_loss(a(1), first) as one, amp.scale_loss(b(2), second) as two:
            (one + two).backward()
    assert (a.w.grad.item(), b.w.grad.item()) == (2, 4)


def test_misuse_is_named():
    model, optimizer = point("O1")
    with pytest.raises(RuntimeError, match=r"been through amp\.initialize"):
        backward(model(1), torch.optim.SGD(model.parameters()))
    with pytest.raises(ValueError, match=r"loss_id=1.*num_losses"):
        backward(model(1), optimizer, loss_id=1)
    with pytest.raises(ValueError, match="w: listed twice"):
        backward(model(1), [optimizer, optimizer])
    with amp.scale_loss(model(1), optimizer):
        with pytest.raises(RuntimeError, match="already open"):
            backward(model(1), optimizer)
        with pytest.raises(RuntimeError, match="on scaled gradients"):
            optimizer.step()


@levels
@kinds
def test_a_stepper_goes_on_from_amps_scale(level, kind):
    model, optimizer = point(level, kind, loss_scale="dynamic", max_loss_scale=16)
    update(model(INF), optimizer)
    stepper = surestep.Stepper(model, optimizer, clip_norm=2, **stepper_arguments(optimizer))
    assert [stepper.step(model(gradient)).loss_scale for gradient in (1, INF, 4)] == [8, 8, 4]
    assert model.w.item() == pytest.approx(-3)


@levels
@pytest.mark.parametrize("delay", [False, True])
def test_a_parameter_frozen_between_passes_keeps_its_true_gradient(level, delay):
    model = Point(a=0, b=0)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    amp.initialize(model, optimizer, opt_level=level, loss_scale=8)
    backward(model(a=1, b=1), optimizer, delay_unscale=delay)
    model.a.requires_grad_(False)
    backward(model(b=2), optimizer)
    optimizer.step()
    assert (model.a.item(), model.b.item()) == (-1, -3)


@levels
@kinds
def test_gradients_may_be_zeroed_inside_the_block(level, kind):
    model, optimizer = point(level, kind, loss_scale=8)
    for gradient, owner in (1, model), (INF, optimizer), (2, model), (4, optimizer):
        with amp.scale_loss(model(gradient), optimizer) as scaled:
            owner.zero_grad()
            scaled.backward()
        optimizer.step()
    assert model.w.item() == -7


@levels
@pytest.mark.parametrize("set_to_none", [False, True])
def test_a_plain_backward_adds_to_a_scaled_one(level, set_to_none):
    model, optimizer = point(level, loss_scale=1024)
    for _ in range(2):
        optimizer.zero_grad(set_to_none)
        model(128).backward()
        backward(model(1), optimizer)
        optimizer.step()
    assert model.w.item() == -258


@levels
def test_an_overflow_stays_in_the_gradients_until_they_are_zeroed(level):
    model, optimizer = point(level, loss_scale="dynamic", max_loss_scale=8)
    for gradient in INF, 1, 1:
        backward(model(gradient), optimizer)
        assert not model.w.grad.isfinite()
    assert amp.state_dict() == {"loss_scaler0": {"loss_scale": 4, "unskipped": 2}}
    optimizer.zero_grad()
    backward(model(1), optimizer)
    assert model.w.grad.item() == 1


@pytest.mark.parametrize(("level", "expected"), [("O0", -4), ("O2", -2), ("O3", -4)])
def test_as_in_apex_only_masters_miss_what_another_optimizers_loss_leaves(level, expected):
    model = Point(a=0, b=0)
    first, second = torch.optim.SGD([model.a], lr=1), torch.optim.SGD([model.b], lr=1)
    amp.initialize(model, [first, second], opt_level=level, max_loss_scale=8)
    for optimizer, gradients in [(first, {"a": 1, "b": 1}), (second, {"b": 1})] * 2:
        backward(model(**gradients), optimizer)
        optimizer.step()
        optimizer.zero_grad()
    assert (model.a.item(), model.b.item()) == (-2, expected)


def test_two_optimizers_may_take_turns_on_one_parameter():
    model, first = point("O2", loss_scale=8)
    _, second = amp.initialize(model, torch.optim.SGD([model.w], lr=2), opt_level="O2", loss_scale=8)
    for optimizer in first, second, first, second:
        update(model(1), optimizer)
    assert model.w.item() == -6


def test_a_skip_undoes_the_statistics_of_layers_that_were_added_later():
    model, ((x, y),) = normed(), batches(1)
    _, optimizer = amp.initialize(model, optimizers.FusedAdam(model[3].parameters()), loss_scale=8)
    optimizer.add_param_group({"params": model[:3].parameters()})
    update(mse(model, (x, y)), optimizer)
    before = copy.deepcopy(model.state_dict())
    update(mse(model, (x * NAN, y)), optimizer)
    assert_same(model.state_dict(), before)
