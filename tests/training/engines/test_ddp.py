"""DistributedDataParallel, and ZeRO on top of it."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

import surestep
from tests.support.ranks import (
    assert_agreed,
    collectives,
    everyones,
    mine,
    on,
    step,
    train_and_compare,
    uneven_batches,
    value,
    weights,
    wrap,
)
from tests.support.steppers import INF, NAN, Point, descend, flat, mlp, mse

OPTIONS = [
    {},
    {"find_unused_parameters": True},
    {"static_graph": True},
    {"gradient_as_bucket_view": True},
    {"gradient_as_bucket_view": True, "find_unused_parameters": True, "bucket_cap_mb": 1e-5},
]
every_option = pytest.mark.parametrize("options", OPTIONS, ids=lambda options: "+".join(options) or "plain")
either_hook = pytest.mark.parametrize("hooked", [False, True], ids=["ours", "users"])


def replicate(model, hooked=False, **options):
    model = wrap(model, **options)
    if hooked:
        model.register_comm_hook(None, allreduce_hook)
    return model


def cast_and_wrap(model, precision, *, hooked=False, options=None, kind=surestep.SGD, **arguments):
    optimizer = surestep.cast(model, kind(model.parameters(), lr=1.0), precision)
    model = replicate(model, hooked, **options or {})
    return model, surestep.Stepper(model, optimizer, precision=precision, **arguments)


@on(2)
@every_option
@either_hook
@pytest.mark.parametrize("ending", ["last", "unsynced"])
def test_ddps_options_change_nothing(options, hooked, ending):
    train_and_compare(lambda model: replicate(model, hooked, **options), ending)


@on(2)
@pytest.mark.parametrize("outside", [False, True])
def test_a_compiled_model_trains_the_same(outside):
    def compiled(model):
        return torch.compile(model, backend="aot_eager", dynamic=True)

    train_and_compare(lambda model: compiled(wrap(model)) if outside else wrap(compiled(model)))


@on(4)
def test_the_ranks_are_those_of_the_wrappers_group():
    group, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    model = wrap(Point(), process_group=group)
    stepper = descend(model)
    reports = list(stepper.run(mine([(4, 1)], [], [(0, 3)], [(7, 2)]), lambda b: (model(b[0]), b[1])))
    assert (value(stepper), reports[0].weight) == mine((-1, 4), (-7, 2), (-1, 4), (-7, 2))


@on(2)
@pytest.mark.parametrize("precision", ["fp32", "bf16-weights"])
@pytest.mark.parametrize("accumulate", [1, 3])
def test_a_window_costs_one_bucket_during_its_last_backward_and_one_collective_more(precision, accumulate):
    model, stepper = cast_and_wrap(Point(w=[0] * 100), precision, accumulate=accumulate)
    for _ in range(3):
        counts = [collectives()]
        for _ in range(accumulate):
            with stepper.forward():
                loss = model(1)
            stepper.backward(loss)
            counts.append(collectives())
        stepper.flush()
        counts.append(collectives())
    assert torch.tensor(counts).diff().tolist() == [0] * (accumulate - 1) + [1, 1]


@on(2)
def test_run_adds_a_collective_to_each_window_only_if_the_length_is_unknown():
    model = wrap(Point())
    stepper = descend(model, accumulate=2)
    list(stepper.run([1] * 4, model))
    for batches, expected in ([1] * 7, 2), (iter([1] * 7), 3):
        counts = [collectives() for _ in stepper.run(batches, model)]
        assert torch.tensor(counts).diff().tolist() == [expected] * 3


@on(2)
@every_option
@pytest.mark.parametrize("kind", [surestep.SGD, torch.optim.SGD], ids=["ours", "foreign"])
def test_half_gradients_are_summed_and_reduced_in_fp32(options, kind):
    model, stepper = cast_and_wrap(Point(a=0, b=0), "bf16-true", options=options, kind=kind, accumulate=2)
    for windows in (1, 2, 3):
        for gradient in mine([256, 1], [-256, 0]):
            step(stepper, model, a=gradient, b=4)
        assert weights(stepper).tolist() == [-0.25 * windows, -4 * windows]
    step(stepper, model, a=mine(256, 1), b=4)
    stepper.flush()
    assert value(stepper, "a") == -0.75 - 128.5


@on(2)
@either_hook
@pytest.mark.parametrize("precision", ["bf16-weights", "fp16-weights", "fp16-mixed"])
def test_a_half_model_in_any_memory_format_follows_one_process(hooked, precision):
    plain = nn.Sequential(nn.Conv2d(3, 4, 2), nn.GroupNorm(2, 4), nn.Conv2d(4, 2, 2))
    plain = plain.to(memory_format=torch.channels_last)
    shares, start = torch.randn(2, 6, 2, 3, 4, 4), flat(plain.parameters())
    alone = copy.deepcopy(plain)
    single = descend(alone, precision=precision, accumulate=6, loss_scale=256, clip_norm=0.1)
    list(single.run(shares.transpose(0, 1).flatten(0, 1), lambda x: (alone(x).float().square().mean(), 999)))
    model, stepper = cast_and_wrap(
        plain, precision, hooked=hooked, accumulate=3, loss_scale=256, clip_norm=0.1
    )
    list(stepper.run(mine(*shares), lambda x: (model(x).float().square().mean(), 999)))
    assert (weights(stepper) - weights(single)).norm() < 0.02 * (weights(single) - start).norm()
    assert_agreed(weights(stepper))


@on(2)
def test_a_users_hook_gets_each_window_once():
    seen = []

    def hook(state, bucket):
        seen.append(bucket.buffer().dtype)
        return allreduce_hook(state, bucket)

    model, stepper = cast_and_wrap(Point(), "bf16-true", accumulate=3)
    model.register_comm_hook(None, hook)
    list(stepper.run(mine([1, 2, 3], [4, 6, 8]), model))
    assert (seen, value(stepper)) == ([torch.bfloat16], pytest.approx(-4))


@on(2)
@pytest.mark.parametrize("kind", [surestep.SGD, torch.optim.SGD], ids=["ours", "foreign"])
def test_every_rank_starts_from_the_masters_of_rank_0(kind):
    _, stepper = cast_and_wrap(Point(w=mine(1 + 2**-12, 1 + 2**-11)), "bf16-true", kind=kind)
    assert value(stepper) == 1 + 2**-12


@on(2)
@either_hook
@pytest.mark.parametrize("precision", ["fp32", "bf16-true"])
@pytest.mark.parametrize("options", [OPTIONS[1], OPTIONS[4]], ids=["copies", "views"])
def test_unused_parameters_stay_untouched_and_early_ones_are_averaged(hooked, precision, options):
    plain = Point(always=0, early=0, never=1)
    groups = [{"params": [plain.always, plain.early]}, {"params": [plain.never], "weight_decay": 0.1}]
    optimizer = surestep.cast(plain, surestep.SGD(groups, lr=1.0), precision)
    model = replicate(plain, hooked, **options)
    stepper = surestep.Stepper(model, optimizer, accumulate=2)
    step(stepper, model, always=1, **mine({"early": 4}, {}))
    step(stepper, model, always=1)
    assert weights(stepper).tolist() == [-1, -1, 1]
    step(stepper, model, always=1, **mine({}, {"early": 4}))
    stepper.flush()
    assert weights(stepper).tolist() == [-2, -3, 1]
    list(stepper.run([1, 1], lambda gradient: model(always=gradient)))
    assert weights(stepper).tolist() == [-3, -3, 1]


@on(2)
@pytest.mark.parametrize("precision", ["fp32", "bf16-true"])
@pytest.mark.parametrize("slip", ["inputs", "early", "module", "no_sync"])
@pytest.mark.parametrize(("hooked", "views"), [(False, False), (False, True), (True, False)])
def test_what_ddp_did_not_reduce_is_reduced(precision, slip, hooked, views):
    options = {"bucket_cap_mb": 1e-6, "gradient_as_bucket_view": views}
    model, stepper = cast_and_wrap(Point(a=0, b=0), precision, hooked=hooked, options=options, accumulate=2)
    for left_out, kept in ("ab", "ba"):
        for _ in range(4):  # DDP splits its buckets after the first
            step(stepper, model, a=0, b=0)
        before = value(stepper, kept), value(stepper, left_out)
        step(stepper, model, a=mine(2, 6), b=mine(2, 6))
        gradients = {kept: mine(1, 3), **({left_out: 0} if slip != "early" else {})}
        with stepper.forward(), model.no_sync() if slip == "no_sync" else torch.enable_grad():
            loss = (model.module if slip == "module" else model)(**gradients)
        stepper.step(loss, **({"inputs": [getattr(model.module, kept)]} if slip == "inputs" else {}))
        assert (value(stepper, kept), value(stepper, left_out)) == (before[0] - 3, before[1] - 2)


@on(2)
def test_an_incomplete_reduction_that_cannot_be_mended_raises():
    model = replicate(Point(a=0, b=0), hooked=True, gradient_as_bucket_view=True)
    stepper = descend(model)
    with pytest.raises(RuntimeError, match="left out parameters"):
        step(stepper, model, a=1)
    assert step(stepper, model, a=1, b=1).applied


@on(2)
def test_a_parameter_that_was_thawed_after_wrapping_is_averaged():
    plain = Point(a=0, b=0)
    plain.b.requires_grad_(False)
    model = wrap(plain)
    stepper = descend(model)
    plain.b.requires_grad_(True)
    step(stepper, model, a=1, b=mine(1, 3))
    assert weights(stepper).tolist() == [-1, -2]


@on(2)
@pytest.mark.parametrize("precision", ["fp32", "bf16-true"])
@pytest.mark.parametrize("accumulate", [1, 2, 3])
def test_sparse_gradients_are_averaged(precision, accumulate):
    table = nn.Embedding.from_pretrained(torch.zeros(3, 1), freeze=False, sparse=True)
    model, stepper = cast_and_wrap(table, precision, accumulate=accumulate, reduction="sum")
    for row, weight in mine([(0, 1), (1, 0)], [(2, 2), (0, 1)]):
        with stepper.forward():
            loss = model(torch.tensor([row])).float().sum() * (1 if weight else NAN)
        stepper.step(loss, weight)
    stepper.flush()
    assert value(stepper, "weight") == [-2, 0, -2]


@on(2)
def test_the_networks_of_a_gan_take_a_stepper_each():
    def train(wrapper, shares):
        torch.manual_seed(1)
        generator, critic = wrapper(nn.Linear(2, 4)), wrapper(mlp())
        g, c = descend(generator, accumulate=2, clip_norm=0.1), descend(critic, accumulate=2, clip_norm=0.1)
        for noise in shares:
            with c.forward():
                loss = critic(generator(noise).detach()).square().mean()
            c.step(loss)
            with g.forward():
                loss = -critic(generator(noise)).mean()
            g.step(loss, inputs=list(generator.parameters()))
        return torch.cat([weights(g), weights(c)])

    noise = torch.randn(6, 8, 2)
    found, expected = train(wrap, mine(*noise.chunk(2, dim=1))), train(lambda model: model, noise)
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)


@on(2)
def test_ranks_may_cut_a_window_differently():
    model = wrap(Point())
    stepper = descend(model, accumulate=mine(1, 3))
    for _ in range(3):
        for gradient in mine([8], [0, 4, 4]):
            step(stepper, model, w=gradient)
    assert value(stepper) == -12


@on(2)
def test_large_weights_do_not_overflow_fp16():
    model, stepper = cast_and_wrap(Point(), "fp16-true", accumulate=2, loss_scale=1024)
    reports = stepper.run([1] * 6, lambda gradient: (model(gradient), mine(2**20, 3 * 2**20)))
    assert [report.applied for report in reports] == [True] * 3
    assert value(stepper) == -3


@on(2)
def test_replicas_that_differ_are_found_out():
    model = wrap(Point(a=0, b=0))
    stepper = descend(model)
    with torch.no_grad():
        model.module.b.add_(mine(0, 1e-3))
    with pytest.raises(RuntimeError, match="drifted apart, in the values of b"):
        list(stepper.run([1] * 3, lambda gradient: model(a=gradient, b=gradient)))


@on(2)
def test_a_hook_that_does_not_reduce_is_found_out():
    from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook

    model = wrap(Point())
    model.register_comm_hook(None, noop_hook)
    with pytest.raises(RuntimeError, match="drifted apart, in the last gradient norm"):
        list(descend(model).run(mine([1] * 3, [2] * 3), model))


@on(2)
def test_the_wrapper_stays_the_users():
    model, stepper = cast_and_wrap(Point(), "bf16-true")
    step(stepper, model, w=1)
    for each in (model, copy.deepcopy(model)):
        each(mine(1, 3)).backward()
        assert each.module.w.grad == 2
    step(descend(model), model, w=mine(256, 1))
    assert model.module.w.item() == -130  # -129.5, rounded to even


@on(2)
def test_a_skip_puts_the_running_statistics_back_on_every_rank():
    model = wrap(nn.Sequential(nn.Linear(4, 2), nn.BatchNorm1d(2)))
    stepper = descend(model, accumulate=2)
    before = weights(stepper)
    batches = [(torch.randn(3, 4) * factor, torch.randn(3, 2)) for factor in (1, mine(1, NAN))]
    assert [report.reason for report in stepper.run(batches, lambda batch: mse(model, batch))] == ["loss"]
    assert torch.equal(weights(stepper), before)


@on(2)
def test_what_cannot_work_is_refused():
    plain = Point(a=0, b=0)
    nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(plain, ["b"])
    with pytest.raises(ValueError, match=r"b: .*told to ignore"):
        descend(wrap(plain))
    with pytest.raises(ValueError, match="cannot mix"):
        descend(nn.ModuleList([wrap(Point()), wrap(Point(), "fsdp2")]))
    with pytest.raises(ValueError, match="needs a model that is wrapped"):
        surestep.Stepper(plain, zero(plain.parameters()))
    with pytest.raises(ValueError, match="whole on every rank"):
        surestep.cast(plain, zero(plain.parameters(), torch.optim.AdamW), "bf16-true")
    with pytest.raises(ValueError, match="parameters_as_bucket_view"):
        surestep.cast(plain, zero(plain.parameters(), parameters_as_bucket_view=True), "bf16-true")


def zero(params, kind=surestep.AdamW, **options):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    return ZeroRedundancyOptimizer(params, kind, **{"lr": 0.01, **options})


@on(2)
@pytest.mark.parametrize("kind", [surestep.SGD, torch.optim.SGD], ids=["ours", "foreign"])
@pytest.mark.parametrize("views", [False, True])
def test_zero_equals_the_big_batch(kind, views):
    options = {"lr": 0.3, "momentum": 0.9, "weight_decay": 0.01, "parameters_as_bucket_view": views}
    train_and_compare(wrap, optimizer=lambda params: zero(params, kind, **options))


@on(3)
@pytest.mark.parametrize("precision", ["fp32", "bf16-weights"])
def test_zero_around_our_adamw_gives_the_same_bits_and_keeps_each_state_on_one_rank(precision):
    original, batches, results = mlp(), mine(*uneven_batches(8)), []
    batches[3] = (batches[3][0] * mine(1, INF, 1), batches[3][1])
    for build in (lambda groups: surestep.AdamW(groups, lr=0.01), zero):
        plain = copy.deepcopy(original)
        optimizer = surestep.cast(plain, build(surestep.groups.no_decay(plain, 0.1)), precision)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        model = wrap(plain)
        stepper = surestep.Stepper(
            model, optimizer, precision=precision, accumulate=2, clip_norm=0.5, scheduler=scheduler
        )
        reports = stepper.run(batches, lambda batch, model=model: mse(model, batch))
        assert [report.applied for report in reports] == [True, False, True, True]
        results.append(weights(stepper))
    assert torch.equal(*results)
    assert_agreed(results[1])
    states = [state for state in optimizer.optim.state.values() if state]
    moments = everyones(sum(state["exp_avg"].numel() for state in states))
    masters = everyones(sum(state["master"].numel() for state in states if "master" in state))
    assert sum(moments) == sum(param.numel() for param in plain.parameters()) > 2 * max(moments)
    assert sum(masters) == sum(param.numel() for param in plain.parameters() if param.dtype != torch.float32)


@on(2)
def test_zero_works_where_a_rank_owns_nothing():
    model = wrap(Point())
    stepper = surestep.Stepper(model, zero(model.parameters(), surestep.SGD, lr=1.0))
    step(stepper, model, w=mine(1, 3))
    assert value(stepper) == -2


@on(2)
def test_zero_starts_split_masters_from_the_values_before_the_cast():
    tie = 1 + 2**-8  # halfway between two bf16 values
    model = Point(a=tie, b=tie)
    optimizer = surestep.cast(model, zero(model.parameters(), master="split"), "bf16-true")
    stepper = surestep.Stepper(wrap(model), optimizer)
    assert (value(stepper, "a"), value(stepper, "b")) == (tie, tie)
