"""`sums=`. The plain stepper is the reference, and test_window.py holds that to stock torch."""

import copy
import logging
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import surestep
from surestep.training.intake import arrivals
from tests.support import ranks, stand_in
from tests.support.steppers import NAN, Point, assert_identical, descend, flat, mlp, mse, point, value
from tests.training.intake.models import STYLES, build, data, outcome, train, watch_gradients

HALF = {"precision": "bf16-weights", "accumulate": 3, "clip_norm": 0.5}
both = pytest.mark.parametrize("sums", ["fp32", "bf16"])


@pytest.mark.parametrize("style", STYLES)
def test_fp32_sums_give_the_plain_updates_bit_for_bit(style):
    expected = outcome(*build(style, **HALF), data(6))
    model, stepper = build(style, **HALF, sums="fp32")
    assert_identical(outcome(model, stepper, data(6)), expected)
    assert not stepper.optimizers[0].state[model.unused.weight].get("step")


def test_fp32_sums_serve_muon_and_the_average():
    def run(**options):
        model, stepper = build(
            optimizer=lambda m: surestep.Muon(surestep.groups.muon(m, 0.1)), ema=0.5, **options
        )
        return outcome(model, stepper, data(6)), stepper.fp32_weights(ema=True)

    assert_identical(run(**HALF, sums="fp32"), run(**HALF))


@both
def test_each_gradient_is_freed_before_backward_goes_on(sums):
    model, stepper = build(precision="bf16-true", keep_fp32=(), accumulate=2, sums=sums)
    made, alive = [], []
    last = model.blocks[1][0].weight
    last.register_post_accumulate_grad_hook(lambda p: made.append(weakref.ref(p.grad.untyped_storage())))
    model.embed.weight.register_hook(lambda _: alive.append(made[-1]() is not None))
    counts = watch_gradients(model)
    train(model, stepper, data(3))
    assert alive == [False] * 3
    assert max(counts) == 4  # the batch norms' parameters, which are fp32
    assert {each.dtype for each in stepper.state_dict()["window"]["sums"].values()} == {
        torch.bfloat16 if sums == "bf16" else torch.float32
    }
    stepper.discard()


@both
def test_a_gradient_that_arrives_in_parts_is_added_up(sums, monkeypatch):
    monkeypatch.setattr(arrivals, "LEAST", 1 << 18)
    model = Point(w=[1] * 50)
    stepper = descend(model, precision="bf16-true", accumulate=2, sums=sums)
    for _ in range(2):
        x = torch.ones((), requires_grad=True)
        stepper.step(sum(checkpoint(lambda x, g=g: x * model(g), x, use_reentrant=True) for g in (1, 2)))
    assert value(stepper) == [-2] * 50


@both
@pytest.mark.parametrize("precision", ["bf16-true", "fp16-true"])
@pytest.mark.parametrize(
    ("kind", "options"),
    [(surestep.SGD, {}), (torch.optim.SGD, {}), (torch.optim.SGD, {"foreign_masters": False})],
    ids=["ours", "foreign", "no masters"],
)
@pytest.mark.parametrize("hook", [False, True])
def test_a_window_is_the_weighted_mean(backend, sums, precision, kind, options, hook):
    model, stepper = point(kind, precision=precision, accumulate=3, loss_scale=4, sums=sums, **options)
    seen = []
    if hook:
        stepper.register_gradient_hook(lambda gradients: seen.append(gradients["w"].dtype))
    for _ in range(2):
        for gradient, weight in (2, 1), (NAN, 0), (6, 3):
            stepper.step(model(gradient), weight)
    assert value(stepper) == -10
    assert seen == [torch.float32] * 2 * hook


@both
@pytest.mark.parametrize("weights", [[2], [0, 2], [2, 0]])
def test_weights_that_only_the_device_knows(sums, weights):
    with stand_in.accelerator():
        model = Point(w=0, b=0)
        stepper = descend(model, precision="bf16-true", keep_fp32=["b"], accumulate=4, sums=sums)
        for weight in weights:
            stepper.step(model(3, b=5) if weight else model(NAN, NAN, b=NAN), torch.tensor(weight))
        assert stepper.flush().applied
        assert (value(stepper), value(stepper, "b")) == (-3, -5)


def test_bf16_sums_keep_what_adding_in_bf16_loses():
    model = Point(w=[0] * 2048)
    stepper = descend(model, precision="bf16-true", accumulate=33, reduction="sum", sums="bf16")
    for gradient in [256, *[0.5] * 32]:
        stepper.step(model(gradient))
    assert stepper.fp32_weights()["w"].mean().item() == pytest.approx(-272, abs=0.5)  # 5 standard errors


@both
@pytest.mark.parametrize("way", ["file", "copy"])
def test_resume_inside_a_window_is_exact(tmp_path, sums, way):
    batches, (model, stepper) = data(9), build(**HALF, sums=sums)
    train(model, stepper, batches[:5])
    surestep.save(tmp_path / "run.pt", stepper)
    copied, random = copy.deepcopy((model, stepper)), torch.get_rng_state()
    expected = outcome(model, stepper, batches[5:])
    if way == "file":
        copied[1].discard()
        surestep.load(tmp_path / "run.pt", (copied := build(**HALF, sums=sums))[1])
    torch.set_rng_state(random)
    assert_identical(outcome(*copied, batches[5:]), expected)


@pytest.mark.parametrize("saved", [None, "fp32", "bf16"])
@pytest.mark.parametrize("loaded", [None, "fp32", "bf16"])
def test_an_open_window_loads_with_any_sums(saved, loaded):
    (model, stepper), (other, resumed) = (
        point(precision="bf16-true", accumulate=2, sums=s) for s in (saved, loaded)
    )
    stepper.step(model(2))
    resumed.load_state_dict(stepper.state_dict())
    resumed.step(other(6), 3)
    assert value(resumed) == -5


@both
def test_sparse_gradients(sums):
    table = nn.Embedding(4, 1, sparse=True, _weight=torch.zeros(4, 1))
    stepper = descend(table, precision="bf16-true", accumulate=2, sums=sums)
    for rows in [0, 1], [1, 1]:
        stepper.step(table(torch.tensor(rows)).sum())
    assert value(stepper, "weight") == [-0.5, -1.5, 0, 0]


@both
def test_quarantine_and_replay_leave_the_window_without_the_guilty(sums):
    model, stepper = point(precision="fp16-true", accumulate=3, sums=sums)
    guilty = []
    (report,) = stepper.run([8, NAN, 16], model, quarantine=guilty.append)
    assert (value(stepper), report.dropped, len(guilty)) == (-12, 1, 1)
    assert report.replays


def test_a_pass_that_raises_leaves_no_hook_and_no_sum():
    model, stepper = build(**HALF, sums="bf16")
    with model.embed.weight.register_hook(lambda _: 1 / 0), pytest.raises(ZeroDivisionError):
        train(model, stepper, data(1))
    assert stepper.state_dict()["window"] is None
    with torch.autocast("cpu"):
        model(data(1)[0]).backward()
    assert model.blocks[0][0].weight.grad is not None


def test_without_half_parameters_it_says_that_it_saves_nothing(caplog):
    with caplog.at_level(logging.WARNING, "surestep"):
        point(sums="bf16")
    assert "saves nothing" in caplog.text


@pytest.mark.parametrize("options", [{"sums": "fp16"}, {"sums": True}, {"sums": "fp32", "release": "fast"}])
def test_a_bad_value_is_refused(options):
    with pytest.raises(ValueError, match=r"^sums="):
        point(**options)


def test_a_gpu_is_never_waited_for(gpu, no_waiting):
    model = nn.Linear(3, 2).to(gpu)
    stepper, x = descend(model, precision="bf16-true", accumulate=2, sums="bf16"), torch.ones(3, device=gpu)
    for _ in range(4):
        with no_waiting():
            stepper.step(model(x.bfloat16()).sum(), x.sum())
    assert stepper.updates == 2


@both
@pytest.mark.parametrize(
    "options", [{}, {"gradient_as_bucket_view": True}, {"find_unused_parameters": True}], ids=str
)
@ranks.on(2)
def test_under_ddp_the_update_is_that_of_the_plain_stepper(sums, options):
    def run(sums):
        torch.manual_seed(0)
        plain, shares = mlp(), ranks.uneven_batches(8)
        optimizer = surestep.cast(plain, ranks.momentum_sgd(plain.parameters()), "bf16-true")
        model, start, kept = ranks.wrap(plain, **options), flat(plain.parameters()), []
        stepper = surestep.Stepper(model, optimizer, accumulate=3, sums=sums)
        for at, batch in enumerate(ranks.mine(*shares)):
            dropped = at == ranks.mine(1, 2)
            with stepper.forward():
                loss = mse(model, batch, "bf16-true") * (NAN if dropped else 1)
            stepper.step(loss, 0 if dropped else len(batch[0]))
            kept.append(any(param.grad is not None for param in plain.parameters()))
        assert stepper.flush().updates == 3  # a short window, which DDP has not synced
        return ranks.weights(stepper) - start, any(kept)

    (found, kept), (expected, _) = run(sums), run(None)
    ranks.assert_agreed(found)
    assert not kept
    assert (found - expected).norm() <= (2**-6 if sums == "bf16" else 0) * expected.norm()


@ranks.on(2)
def test_under_ddp_bf16_sums_stay_narrow_and_resume_exactly():
    def start():
        model = Point(w=[0] * 99)
        optimizer = surestep.cast(model, surestep.SGD(model.parameters(), lr=1), "bf16-true")
        wrapped = ranks.wrap(model)
        return wrapped, surestep.Stepper(wrapped, optimizer, accumulate=3, sums="bf16")

    (model, stepper), (other, resumed) = start(), start()
    for at in range(5):
        ranks.step(stepper, model, w=ranks.mine(1.37, 0.011) * (at + 1))
    assert stepper.state_dict()["window"]["sums"]["w"].dtype == torch.bfloat16
    other.load_state_dict(model.state_dict())
    resumed.load_state_dict(stepper.state_dict())
    stepper.flush(), resumed.flush()
    assert_identical(resumed.fp32_weights(), stepper.fp32_weights())
    assert stepper.fp32_weights()["w"].mean().item() == pytest.approx(-1.381 / 2 * 6.5, rel=0.005)


@both
@pytest.mark.parametrize("engine", ["replicas", "tensor parallelism"])
@ranks.on(2)
def test_so_it_is_on_other_engines(sums, engine):
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    def run(sums):
        torch.manual_seed(0)
        model, shares = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2)), ranks.uneven_batches(3)
        group, start = torch.distributed.group.WORLD, flat(model.parameters())
        if engine != "replicas":
            parallelize_module(model, ranks.mesh(2), {"0": ColwiseParallel(), "2": RowwiseParallel()})
            group, shares = None, [shares[0]] * 2
        stepper = descend(model, precision="bf16-true", accumulate=3, replicas=group, sums=sums)
        for batch in ranks.mine(*shares):
            stepper.step(mse(model, batch, "bf16-true"), len(batch[0]))
            assert not sums or all(param.grad is None for param in model.parameters())
        return ranks.weights(stepper) - start

    found, expected = run(sums), run(None)
    ranks.assert_agreed(found)
    assert (found - expected).norm() <= (2**-6 if sums == "bf16" else 0) * expected.norm()


def test_a_hook_gets_fp32_also_for_a_gradient_that_was_not_in_the_bf16_sums():
    model, plain = point(precision="bf16-true", accumulate=2, loss_scale=3)
    plain.backward(model(1))
    stepper, seen = point(precision="bf16-true", accumulate=2, loss_scale=3, sums="bf16")[1], []
    stepper.load_state_dict(plain.state_dict())
    plain.discard()
    stepper.register_gradient_hook(lambda found: seen.append((found["w"].dtype, found["w"].item())))
    stepper.flush()
    assert seen == [(torch.float32, pytest.approx(1))]
