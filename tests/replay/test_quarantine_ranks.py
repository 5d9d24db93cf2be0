"""Quarantine on several ranks, with the guilty micro-batch on any of them."""

import copy
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist

import surestep
from tests.support import fake_gpu, ranks
from tests.support.quarantine import GUARD, assert_near, big_batch, data, descent, loss_of, net, seeded
from tests.support.steppers import INF, Point, descend

# Rank r has the micro-batches from 100 r, two to a window.
FAULTS = {4: "spike", 107: "gradient", 8: "loss", 108: "spike", 110: "loss", 111: "spike", 12: "gradient"}


class Seeded(list):
    """As `seeded`, with a length: without one, ranks draw a window's batches ahead."""

    def __iter__(self):
        return seeded(super().__iter__())


def train(model, stepper, own, dtype=torch.float32):
    found = []

    def loss_fn(batch):
        stepper.log(one=1 + 9 * bool(batch.fault))
        return loss_of(model, batch, dtype), len(batch.inputs)

    reports = list(stepper.run(Seeded(own), loss_fn, quarantine=lambda batch: found.append(batch.number)))
    ranks.assert_agreed([report.as_dict() for report in reports])
    return reports, found


def compare(wrapper, faults=FAULTS, optimizer=descent, tolerance=1e-5, **options):
    """Rank 0 has one more batch than the others, whose fillers then stand beside a guilty one."""
    shares = [data(13 + (rank == 0), faults, 100 * rank) for rank in range(dist.get_world_size())]
    windows = [[batch for own in shares for batch in own[at : at + 2]] for at in range(0, 14, 2)]
    plain = net(norm=False)
    expected, seen = big_batch(plain, windows)
    model = wrapper(plain)
    stepper = surestep.Stepper(model, optimizer(model), accumulate=2, spikes=GUARD, **options)
    own, half = ranks.mine(*shares), options.get("precision") == "fp16-true"
    reports, found = train(model, stepper, own, torch.float16 if half else torch.float32)
    assert found == [batch.number for batch in own if batch.fault]
    assert [each.dropped for each in reports] == [sum(bool(b.fault) for b in window) for window in windows]
    assert [each for r in reports for each in (r.loss, r.weight)] == pytest.approx(seen, rel=10 * tolerance)
    assert all(report.metrics == {"one": 1} for report in reports)
    assert_near([ranks.weights(stepper)], expected.state_dict().values(), tolerance)


@pytest.mark.parametrize("deferred", [False, True], ids=["host", "deferred"])
@pytest.mark.parametrize("engine", ["ddp", "fsdp2"])
@ranks.on(2)
def test_the_update_is_that_of_the_big_batch_without_the_guilty(engine, deferred):
    with fake_gpu.deferring() if deferred else nullcontext():
        compare(lambda model: ranks.wrap(model, engine))


@pytest.mark.parametrize("option", ["static_graph", "find_unused_parameters", "gradient_as_bucket_view"])
@ranks.on(2)
def test_with_the_options_of_ddp(option):
    compare(lambda model: ranks.wrap(model, **{option: True}))


@ranks.on(2)
def test_with_an_unwrapped_model_on_replicas():
    compare(lambda model: model, replicas=dist.group.WORLD)


@ranks.on(2)
def test_with_zero():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    compare(
        ranks.wrap,
        optimizer=lambda m: ZeroRedundancyOptimizer(m.parameters(), surestep.SGD, lr=0.01, momentum=0.9),
    )


@pytest.mark.parametrize("sums", [None, "fp32"])
@ranks.on(2)
def test_in_fp16_with_replays_of_its_own(sums):
    def halved(model):
        return ranks.wrap(model.half())

    scale = surestep.DynamicLossScale(2.0**20, 64.0, growth_interval=1, min_scale=1)
    compare(halved, tolerance=2e-3, precision="fp16-true", loss_scale=scale, sums=sums)


@pytest.mark.parametrize("engine", ["fsdp2", "hsdp"])
@ranks.on(4)
def test_sharded_ranks_find_the_guilty_among_four(engine):
    compare(
        lambda model: ranks.wrap(model, engine), {304: "spike", 107: "gradient", 207: "spike", 210: "loss"}
    )


@pytest.mark.parametrize("broadcast", [False, True])
@ranks.on(2)
def test_buffers_see_only_the_innocent(broadcast):
    plain, faults = net(), {4: "spike", 105: "loss", 106: "gradient", 107: "spike"}
    own = data(8, faults, 100 * dist.get_rank())
    model = ranks.wrap(plain, broadcast_buffers=broadcast)
    stepper = surestep.Stepper(model, surestep.SGD(model.parameters(), lr=0), accumulate=2, spikes=GUARD)
    twin = copy.deepcopy(plain)
    for at in range(0, 8, 2):
        innocent, sent = (
            [batch for batch in own[at : at + 2] if not batch.fault],
            ranks.everyones(twin.state_dict())[0],
        )
        if broadcast and innocent:
            twin.load_state_dict(sent)
        for batch in innocent:
            twin(batch.inputs)
    train(model, stepper, own)
    assert_near(plain.buffers(), twin.buffers())


@pytest.mark.parametrize("engine", ["ddp", "fsdp2"])
@ranks.on(2)
def test_one_micro_batch_to_a_rank_and_a_filler_that_repeats_a_guilty_one(engine, tmp_path):
    model, found = ranks.wrap(Point(w=[0]), engine), []
    stepper = descend(model)
    with surestep.Recorder(stepper, tmp_path / "run.jsonl", every=1):
        reports = list(stepper.run(ranks.mine([1, INF, -INF, 2], [INF]), model, quarantine=found.append))
    assert [(each.reason, each.dropped) for each in reports] == [(None, 1), *[("gradient", 1)] * 2, (None, 0)]
    assert (found, ranks.value(stepper)) == (ranks.mine([INF, -INF], [INF]), -3)


@ranks.on(2)
def test_a_clean_window_makes_no_more_collectives():
    def collectives(**options):
        model = ranks.wrap(Point())
        stepper, before = descend(model, accumulate=2, spikes=bool(options)), ranks.collectives()
        list(stepper.run([1] * 6, model, **options))
        return ranks.collectives() - before

    assert collectives(quarantine=print) == collectives()
