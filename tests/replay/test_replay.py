import copy
import dataclasses
import logging
import random
from collections import UserDict, namedtuple

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import surestep
from surestep import DynamicLossScale
from tests.support.ranks import assert_agreed, mine, on
from tests.support.steppers import (
    INF,
    NAN,
    Point,
    assert_identical,
    batches,
    descend,
    mlp,
    mse,
    point,
    snapshot,
    value,
)


class Restless(nn.Module):
    """Draws from every generator, and changes its buffers in every way."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.utils.parametrizations.spectral_norm(nn.Linear(4, 6)),
            nn.BatchNorm1d(6),
            nn.Dropout(0.3),
            nn.Linear(6, 2),
        )
        self.register_buffer("calls", torch.zeros(()))
        self.register_buffer("average", torch.zeros(4))
        self.register_buffer("first", None)
        self.register_buffer("constant", torch.ones(1).expand(4))

    def forward(self, inputs):
        self.calls = self.calls + 1
        self.average.data.lerp_(inputs.mean(0), 0.1)
        self.first = inputs[0].clone() if self.first is None else self.first + 0.01
        noise = random.random() + np.random.rand()
        return self.layers((inputs + noise + self.average + self.first) * self.constant / self.calls)


def drawn(count):
    """As a loader with augmentation does, it draws from the generator between micro-batches."""
    for size in range(count):
        yield torch.randn(3 + size % 3, 4), torch.randn(3 + size % 3, 2)


def train(precision, loss_scale, count=5):
    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    model = Restless()
    optimizer = surestep.AdamW(model.parameters(), lr=1e-2)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    options = {"accumulate": 2, "scheduler": scheduler, "max_skips": 1, "clip_norm": 1}
    stepper = surestep.Stepper(model, optimizer, precision=precision, loss_scale=loss_scale, **options)
    reports = list(stepper.run(drawn(count), lambda batch: (mse(model, batch), len(batch[0]))))
    return reports, snapshot(stepper), (torch.rand(()).item(), random.random(), np.random.rand())


@pytest.mark.parametrize("precision", ["fp16-mixed", "fp16-weights"])
@pytest.mark.parametrize("count", [1, 5])
def test_a_run_that_starts_too_high_equals_one_that_started_at_the_right_scale(backend, precision, count):
    reports, state, draws = train(precision, DynamicLossScale(2.0**20), count)
    assert reports[0].replays > 1 and all(report.applied for report in reports)
    expected, expected_state, expected_draws = train(
        precision, DynamicLossScale(reports[0].loss_scale), count
    )
    assert expected[0].replays == 0
    assert_identical(state, expected_state)
    assert draws == expected_draws
    assert [r.as_dict() | {"replays": 0} for r in reports] == [r.as_dict() | {"replays": 0} for r in expected]


def test_without_an_overflow_run_draws_what_a_plain_loop_does():
    _, state, draws = train("fp16-mixed", DynamicLossScale(4.0))
    _, expected, expected_draws = train("fp16-mixed", 4.0)
    assert_identical(state, expected)
    assert draws == expected_draws


def test_a_window_has_one_report_which_counts_its_replays_and_no_skip(backend, caplog):
    model, stepper = point(precision="fp16-true", loss_scale=DynamicLossScale(2.0**18), max_skips=1)
    reports = list(stepper.run([1, 1, 4], model))
    # fp16 holds 2^15 and not 2^16.
    assert [(r.replays, r.loss_scale, r.updates) for r in reports] == [
        (3, 2**15, 1),
        (0, 2**15, 2),
        (2, 2**13, 3),
    ]
    assert value(stepper) == -6
    assert "replays 3" in str(reports[0]) and "replays" not in str(reports[1])
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_hysteresis_does_not_repeat_a_scale_that_has_failed(backend):
    model, stepper = point(precision="fp16-true", loss_scale=DynamicLossScale(2.0**16, hysteresis=5))
    (report,) = stepper.run([1], model)
    assert (report.replays, report.loss_scale) == (1, 2**15)


def test_a_gradient_that_no_scale_cures_is_one_skip_and_lowers_the_scale_once(backend):
    model, stepper = point(precision="fp16-true", loss_scale=DynamicLossScale(64.0, min_scale=2.0))
    skipped, applied = stepper.run([INF, 1], model)
    assert (skipped.reason, skipped.culprits, skipped.replays, skipped.loss_scale) == (
        "gradient",
        ["w"],
        5,
        2,
    )
    assert (applied.loss_scale, applied.updates, value(stepper)) == (32, 1, -1)


def test_one_outlier_does_not_starve_the_windows_after_it(backend):
    model, stepper = point(precision="fp16-true", loss_scale=DynamicLossScale(2.0**15))
    _, outlier, faint = stepper.run([1, 2.0**18, 2.0**-26], model)
    assert (outlier.applied, outlier.loss_scale) == (True, 2**-3)
    assert (faint.loss_scale, faint.grad_norm) == (2**14, 2**-26)


def test_two_overflows_in_a_row_lower_the_scale_for_good(backend):
    model, stepper = point(precision="fp16-true", loss_scale=DynamicLossScale(2.0**15))
    assert [report.replays for report in stepper.run([1, 64, 64, 64], model)] == [0, 6, 5, 0]


class Table(nn.Module):
    """A cache that grows, as those of rotary embeddings do."""

    def __init__(self):
        super().__init__()
        self.point, self.length = Point(), 1
        self.register_buffer("positions", torch.arange(1), persistent=False)

    def forward(self, length):
        if length > self.length:
            self.length = length
            self.register_buffer("positions", torch.arange(length), persistent=False)
        if not hasattr(self, "gain"):
            self.register_buffer("gain", torch.zeros(()))
        return self.point((self.gain.add_(1) * self.positions[:length].sum()).item())


def test_a_buffer_and_the_attribute_that_describes_it_go_back_together():
    stepper = descend(model := Table(), precision="fp16-true")
    (report,) = stepper.run([4], model)
    assert report.replays and value(stepper, "point.w") == -6


@pytest.mark.parametrize("loss_scale, loss", [(DynamicLossScale(), NAN), (8.0, 1.0), (None, 1.0)])
def test_nothing_is_replayed_where_no_lower_scale_could_help(backend, loss_scale, loss):
    model, stepper = point(loss_scale=loss_scale)
    calls = []
    (report,) = stepper.run([INF], lambda slope: calls.append(slope) or model(slope, loss=loss))
    assert (report.applied, report.replays, len(calls)) == (False, 0, 1)


def test_a_window_that_was_open_before_the_run_is_skipped_whole(backend):
    model, stepper = point(precision="fp16-true", accumulate=2, loss_scale=DynamicLossScale(2.0**18))
    stepper.backward(model(1))
    first, second = stepper.run([1, 3, 1], model)
    assert (first.applied, first.replays, second.applied, value(stepper)) == (False, 0, True, -2)


def test_a_gradient_penalty_that_overflows_is_replayed(backend):
    model = Point(w=3)
    stepper = surestep.Stepper(model, surestep.SGD(model.parameters(), lr=0.25), precision="fp16-true")

    def penalty(x):
        (slope,) = stepper.grad((model.w * x).sum().float(), x, create_graph=True)
        return (slope - 1).square().sum()

    (report,) = stepper.run([torch.ones(1, dtype=torch.float16, requires_grad=True)], penalty)
    assert report.replays and value(stepper) == 2


def test_gradient_hooks_see_a_replayed_window_once(backend):
    model, stepper = point(precision="fp16-true")
    seen = []
    stepper.register_gradient_hook(lambda gradients: seen.append(gradients["w"].item()))
    (report,) = stepper.run([4], model)
    assert report.replays and seen == [4]


def test_a_failure_during_a_replay_leaves_the_stepper_usable():
    model, stepper = point(precision="fp16-true")
    slopes = iter([4])
    with pytest.raises(KeyError):
        list(stepper.run([None], lambda _: model({4: 4}[next(slopes, None)])))
    assert next(stepper.run([1], model)).applied and value(stepper) == -1


Pair = namedtuple("Pair", "x rest")


@dataclasses.dataclass(frozen=True)
class Record:
    x: torch.Tensor


class Custom:
    def __init__(self, x):
        self.x, self.same, self.itself = x, x, self

    def doubled(self):
        self.x = self.x * 2
        return self.itself.x.item()


def doubled(x):
    x *= 2
    return x.item()


@pytest.mark.parametrize(
    "wrap, unwrap",
    [
        (lambda x: x, doubled),
        (lambda x: x.numpy(), doubled),
        (lambda x: {"x": x}, lambda batch: doubled(batch.pop("x"))),
        (lambda x: UserDict(x=[x]), lambda batch: doubled(batch.pop("x").pop())),
        (lambda x: Pair(x, "text"), lambda batch: doubled(batch.x)),
        (Record, lambda batch: doubled(batch.x)),
        (Custom, Custom.doubled),
        (Custom, lambda batch: doubled(batch.x) and batch.same.item()),
    ],
)
def test_a_loss_function_may_consume_and_edit_its_batch(wrap, unwrap):
    model, stepper = point(precision="fp16-true")
    data = [wrap(torch.tensor(slope)) for slope in (1.0, 8.0)]
    reports = list(stepper.run(data, lambda batch: model(unwrap(batch))))
    assert all(report.replays for report in reports)
    assert value(stepper) == -18


def refilled(slopes, unseen=False):
    slot = torch.zeros(())
    for slope in slopes:
        (slot.numpy().fill if unseen else slot.fill_)(slope)
        yield slot


@pytest.mark.parametrize("unseen", [False, True])
def test_a_loader_may_refill_one_tensor(unseen):
    model, stepper = point(precision="fp16-true", accumulate=2)
    reports = list(stepper.run(refilled([2, 6, 64, 32], unseen), lambda x: model(x.item())))
    assert all(report.replays for report in reports)
    assert value(stepper) == -52


@on(2)
def test_a_loader_may_refill_one_tensor_though_the_ranks_read_ahead():
    model = DistributedDataParallel(Point())
    stepper = descend(model, accumulate=2)
    reports = stepper.run(refilled([2, 6, 64, 32]), lambda x: model(x.item()))
    assert [report.grad_norm for report in reports] == [4, 48]


@on(2)
def test_a_rank_that_has_run_out_repeats_a_batch_that_its_loss_function_consumes():
    model = DistributedDataParallel(Point())
    data = [{"slope": slope} for slope in mine([1], [3, 5, 7])]
    reports = descend(model).run(data, lambda batch: model(batch.pop("slope")))
    assert [report.grad_norm for report in reports] == [2, 5, 7]


def test_a_batch_that_cannot_be_run_again_is_a_skip_that_says_why(caplog):
    surestep.errors.log_once.cache_clear()
    model, stepper = point(precision="fp16-true", loss_scale=DynamicLossScale(2.0**15))
    data = [torch.tensor(1.0), torch.tensor(4.0)]
    _, report = stepper.run(data, lambda x: model(1 if x == 1 else doubled(x)))
    assert (report.reason, report.replays, value(stepper)) == ("gradient", 0, -1)
    assert "changed in place" in caplog.text


def across_ranks(engine, loss_scale):
    torch.manual_seed(0)
    model = mlp().append(nn.Dropout(0.2))
    data = mine(batches(5), [(x, 30 * y) for x, y in batches(3, size=40)])
    torch.manual_seed(mine(1, 2))
    if engine == "fsdp2":
        wrapped, precision = fully_shard(model, mp_policy=MixedPrecisionPolicy(torch.float16)), None
    else:
        wrapped, precision = DistributedDataParallel(model, **engine), "fp16-mixed"
    stepper = descend(wrapped, precision=precision, accumulate=2, clip_norm=0.1, loss_scale=loss_scale)
    reports = list(stepper.run(copy.deepcopy(data), lambda batch: (mse(wrapped, batch), len(batch[0]))))
    return reports, stepper.fp32_weights()


@pytest.mark.parametrize("engine", [{}, {"find_unused_parameters": True}, {"static_graph": True}, "fsdp2"])
@on(2)
def test_all_ranks_replay_together(engine):
    reports, weights = across_ranks(engine, DynamicLossScale(2.0**18))
    assert reports[0].replays and [report.applied for report in reports] == [True] * 3
    assert_agreed([report.as_dict() for report in reports])
    _, expected = across_ranks(engine, DynamicLossScale(reports[0].loss_scale))
    exact = engine != {"static_graph": True}  # whose first pass is averaged by itself
    torch.testing.assert_close(weights, expected, **({"rtol": 0, "atol": 0} if exact else {}))


@on(2)
def test_no_rank_replays_if_one_cannot():
    model = DistributedDataParallel(Point())
    stepper = descend(model, loss_scale=DynamicLossScale())
    batch = mine(torch.ones((), requires_grad=True) * 1, torch.ones(()))
    (report,) = stepper.run([batch], lambda _: model(INF))
    assert (report.reason, report.replays) == ("gradient", 0)


@pytest.mark.parametrize("precision", ["fp32", "fp16-mixed"])
@pytest.mark.parametrize("max_skips", [1, 2, 4])
def test_run_says_where_it_diverged(backend, precision, max_skips):
    model, data = mlp(), batches(2 * max_skips)
    for inputs, _ in data[1::2]:
        inputs[0, 0] = NAN
    stepper = descend(model, precision=precision, accumulate=2, max_skips=max_skips)
    with pytest.raises(surestep.DivergenceError, match="micro-batch 2 of 2") as caught:
        list(stepper.run(data, lambda batch: mse(model, batch)))
    assert caught.value.reason == "loss" and "0.weight" in caught.value.culprits
