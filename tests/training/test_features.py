"""The stepper as it is used: loops, penalties, hooks, reports, schedulers, and the models it may be given."""

import copy
import gc
import json
import pickle
import weakref

import pytest
import torch
import torch.distributed as dist
from pytest import approx
from torch import nn
from torch.optim import lr_scheduler

import surestep
from surestep import DynamicLossScale, Stepper
from tests.support.steppers import (
    INF,
    NAN,
    Point,
    assert_identical,
    batches,
    descend,
    flat,
    mlp,
    mse,
    point,
    value,
)

KINDS = [surestep.SGD, torch.optim.SGD]


def torch_update(model, optimizers, window, clip_norm=INF):
    """One update on the window as a single batch, with stock torch alone."""
    model.zero_grad()
    mse(model, [torch.cat(column) for column in zip(*window, strict=True)]).backward()
    nn.utils.clip_grad_norm_(model.parameters(), clip_norm)
    for optimizer in optimizers:
        optimizer.step()


# run


def test_run_takes_weights_and_reads_no_further_than_it_must(backend):
    model, stepper = point(accumulate=2)
    data = iter([(4, 1), (0, 3), (2, 5)])
    reports = stepper.run(data, lambda batch: (model(batch[0]), batch[1]))
    assert (next(reports).weight, value(stepper)) == (4, -1)
    assert next(data) == (2, 5)
    assert list(reports) == []


def test_run_autocasts_the_loss_but_not_the_callers_code():
    model, matrix = mlp(), torch.ones(1, 1)

    def loss_fn(batch):
        assert (matrix @ matrix).dtype == torch.bfloat16
        return mse(model, batch)

    reports = descend(model, precision="bf16-mixed").run(batches(2), loss_fn)
    assert [(matrix @ matrix).dtype for _ in reports] == [torch.float32] * 2


def test_a_loss_function_that_raises_discards_the_window(backend):
    model, stepper = point(accumulate=2)
    with pytest.raises(ZeroDivisionError):
        list(stepper.run([1, 1, 0.01, 0], lambda batch: model(1 / batch)))
    assert stepper.flush() is None
    list(stepper.run([1], model))
    assert value(stepper) == -2


# grad


@pytest.mark.parametrize("loss_scale", [None, 1000])
def test_a_gradient_penalty_trains_as_with_torchs_grad(backend, loss_scale):
    def loss(model, grad, inputs):
        inputs = inputs.clone().requires_grad_()
        outputs = model(inputs)
        (slope,) = grad(outputs, inputs, grad_outputs=torch.ones_like(outputs), create_graph=True)
        return outputs.mean() + (slope.norm(dim=1) - 1).square().mean()

    model, inputs = mlp(), torch.randn(4, 4)
    twin, stepper = copy.deepcopy(model), descend(model, accumulate=2, loss_scale=loss_scale)
    list(stepper.run(inputs.split([1, 3]), lambda part: (loss(model, stepper.grad, part), len(part))))
    loss(twin, torch.autograd.grad, inputs).backward()
    torch.optim.SGD(twin.parameters(), lr=1).step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_grad_keeps_what_fp16_would_lose_and_passes_on_unused_inputs():
    model = Point(w=0, idle=0)
    stepper, loss = descend(model, precision="fp16-true"), model(2**-30)
    with torch.no_grad():
        slope, unused = stepper.grad(loss, [model.w, model.idle], allow_unused=True)
    assert (slope.item(), unused, model.w.grad) == (2**-30, None, None)


def test_an_overflow_in_grad_lowers_the_scale_until_the_penalty_fits(backend):
    model, stepper = point(start=3, precision="fp16-true", accumulate=2)

    def penalty():
        x = torch.ones(1, dtype=torch.float16, requires_grad=True)
        (slope,) = stepper.grad((model.w * x).float().sum(), x, create_graph=True)
        return (slope - 2.5) ** 2

    reports = [stepper.step(penalty()) for _ in range(6)][1::2]
    assert [report.reason for report in reports] == ["gradient", "gradient", None]
    assert (value(stepper), stepper.loss_scale) == (2, 2**14)


def test_grad_of_a_nan_output_is_a_bad_loss_and_keeps_the_scale(backend):
    model, stepper = point(loss_scale=DynamicLossScale())
    (slope,) = stepper.grad(model(NAN, loss=NAN), model.w)
    assert (stepper.step(model(1) + slope).reason, stepper.loss_scale) == ("loss", 2**16)


# Gradient hooks


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("precision", ["fp32", "fp16-true"])
@pytest.mark.parametrize("weights", [[2], [1, 3]], ids=str)
def test_hooks_see_the_true_gradient_and_their_edits_are_clipped(backend, kind, precision, weights):
    model, seen = Point(a=0, b=0, idle=0), []
    stepper = descend(model, kind, precision=precision, keep_fp32=["b"], loss_scale=64, clip_norm=1)
    stepper.register_gradient_hook(lambda found: seen.append(copy.deepcopy(found)))
    stepper.register_gradient_hook(lambda found: found["a"].mul_(3))
    stepper.register_gradient_hook(lambda found: found.update(b=found["b"] + found["a"] - 7))
    for weight in weights:
        stepper.backward(model(a=1, b=8), weight)
    stepper.flush()
    assert_identical(seen, [{"a": torch.tensor([1.0]), "b": torch.tensor([8.0])}])
    assert (value(stepper, "a"), value(stepper, "b")) == approx((-0.6, -0.8))


def test_a_hook_runs_only_on_finite_gradients_and_until_it_is_removed(backend):
    (model, stepper), seen = point(), []
    handle = stepper.register_gradient_hook(lambda found: seen.append(found["w"].item()))
    list(stepper.run([1, INF, 2], model))
    handle.remove()
    stepper.step(model(3))
    assert seen == [1, 2]


def test_a_hook_cannot_get_a_nan_past_the_check(backend):
    model, stepper = point()
    stepper.register_gradient_hook(lambda found: found["w"].fill_(NAN))
    assert (stepper.step(model(1)).culprits, value(stepper)) == (["w"], 0)


# Reports


def test_a_report_has_what_its_update_used(backend):
    model = Point(a=0, b=0)
    optimizer = surestep.SGD([{"params": [model.a]}, {"params": [model.b], "lr": torch.tensor(0.5)}], lr=1)
    scheduler = lr_scheduler.ExponentialLR(optimizer, 0.5)
    stepper = Stepper(model, optimizer, accumulate=2, clip_norm=1, loss_scale=8, scheduler=scheduler)
    first, second = stepper.run([1, 3, 1], lambda weight: (model(a=3, b=4, loss=weight), weight))
    assert isinstance(first, surestep.Report)
    assert first.as_dict() == {
        "updates": 1,
        "applied": True,
        "grad_norm": 5,
        "culprits": [],
        "reason": None,
        "loss": 2.5,
        "weight": 4,
        "micro_batches": 2,
        "loss_scale": 8,
        "lr": [1, 0.5],
        "replays": 0,
        "dropped": 0,
        "metrics": {},
    }
    assert (second.updates, second.micro_batches, second.lr) == (2, 1, [0.5, 0.25])
    assert "\n" not in str(first) and "update 1" in str(first) and "loss 2.5" in str(first)
    assert "lr 1 (lowest group 0.5)" in str(first)


def test_the_report_of_a_skip_is_true_strict_json_and_picklable(backend):
    model, stepper = point()
    report = pickle.loads(pickle.dumps(stepper.step(model(INF, loss=NAN))))
    fields = json.loads(json.dumps(report.as_dict(), allow_nan=False))
    assert report and not report.applied
    assert (fields["loss"], fields["grad_norm"], fields["updates"]) == (None, None, 0)


def test_a_kept_report_keeps_no_model_alive(backend):
    model, stepper = point(precision="bf16-true")
    report, param = stepper.step(model(1)), weakref.ref(model.w)
    del model, stepper
    gc.collect()
    assert param() is None and report.applied


# Clipping, schedulers and optimizers


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("norm_type", [1, 2, INF])
def test_clipping_is_torchs_by_value_and_then_by_norm(backend, kind, norm_type):
    gradient, clip = [5, -4, 0.5], {"clip_value": 2, "clip_norm": 1, "norm_type": norm_type}
    model, stepper = point(kind, [0] * 3, precision="fp16-true", accumulate=2, loss_scale=32, **clip)
    (report,) = stepper.run([3, 700], lambda weight: (model(gradient), weight))
    twin = Point(w=[0] * 3)
    twin(gradient).backward()
    assert report.grad_norm == approx(twin.w.grad.norm(norm_type).item())
    nn.utils.clip_grad_value_(twin.w, 2)
    nn.utils.clip_grad_norm_(twin.w, 1, norm_type)
    assert value(stepper) == approx((-twin.w.grad).tolist())


SCHEDULES = {
    "one cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 1, total_steps=6),
    "lambda": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step)),
    "warm-up": lambda optimizer: lr_scheduler.SequentialLR(
        optimizer,
        [lr_scheduler.LinearLR(optimizer, 0.5, total_iters=2), lr_scheduler.CosineAnnealingLR(optimizer, 4)],
        milestones=[2],
    ),
}


@pytest.mark.filterwarnings("error:.*lr_scheduler.step")
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("make", SCHEDULES.values(), ids=SCHEDULES)
def test_update_k_uses_the_rate_for_k_whatever_was_skipped(backend, kind, make):
    twin, model = Point(), Point()
    plain, rates = torch.optim.SGD(twin.parameters(), lr=1, momentum=0.9), []
    schedule = make(plain)
    twin(1).backward()
    for _ in range(5):
        rates.append(schedule.get_last_lr())
        plain.step()
        schedule.step()

    optimizer = kind(model.parameters(), lr=1, momentum=0.9)
    stepper = Stepper(model, optimizer, precision="bf16-true", scheduler=make(optimizer))
    reports = list(stepper.run([INF, 1, INF, INF, 1, INF, 1, 1, 1, INF], model))
    assert [report.lr for report in reports if report.applied] == rates
    assert (value(stepper), stepper.schedulers[0].last_epoch) == (approx(twin.w.item()), 5)


@pytest.mark.filterwarnings("error:.*lr_scheduler.step")
@pytest.mark.parametrize("kind", KINDS)
def test_a_per_epoch_scheduler_stays_with_the_user(backend, kind):
    model = Point()
    optimizer = kind(model.parameters(), lr=1)
    scheduler = lr_scheduler.ExponentialLR(optimizer, 0.5)
    stepper = Stepper(model, optimizer, precision="bf16-true")
    for epoch in [INF], [1, 1], [1]:
        list(stepper.run(epoch, model))
        scheduler.step()
    assert (value(stepper), stepper.schedulers) == (-1.25, [])


@pytest.mark.parametrize("foreign", ["Muon", "RMSprop", "Adagrad", "Adafactor", "NAdam"])
def test_a_foreign_optimizer_beside_ours_trains_as_in_torch(backend, foreign):
    def optimizers(model, adamw):
        matrices, rest = ([p for p in model.parameters() if p.ndim == ndim] for ndim in (2, 1))
        return [getattr(torch.optim, foreign)(matrices, lr=0.01), adamw(rest, lr=0.01)]

    model = mlp()
    twin = copy.deepcopy(model)
    plain = optimizers(twin, torch.optim.AdamW)
    stepper = Stepper(model, optimizers(model, surestep.AdamW), accumulate=2, clip_norm=0.5, loss_scale=8)
    for window in batches(2), batches(2):
        list(stepper.run(window, lambda batch: mse(model, batch)))
        torch_update(twin, plain, window, clip_norm=0.5)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize("kind", KINDS)
def test_a_layer_may_be_thawed_and_added_in_the_middle_of_a_run(backend, kind):
    model = Point(w=0, late=1)
    model.late.requires_grad_(False)
    optimizer = kind([model.w], lr=1)
    stepper = Stepper(model, optimizer, precision="bf16-true")
    stepper.step(model(1))
    optimizer.add_param_group({"params": [model.late.requires_grad_()], "lr": 2**-12})
    assert stepper.step(model(1, late=1)).lr == [1, 2**-12]
    assert (value(stepper), value(stepper, "late")) == (-2, 1 - 2**-12)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("precision", ["fp32", "bf16-true"])
@pytest.mark.parametrize("weight_as", [float, torch.tensor])
@pytest.mark.parametrize("hooked", [False, True])
def test_sparse_gradients_are_weighted_and_clipped_like_dense_ones(
    backend, kind, precision, weight_as, hooked
):
    table = nn.Embedding.from_pretrained(torch.zeros(3, 2), freeze=False, sparse=True)
    stepper = descend(table, kind, precision=precision, accumulate=2, loss_scale=8, clip_value=1)
    if hooked:
        stepper.register_gradient_hook(lambda _: None)
    for rows, weight in ([0, 0, 1], 1), ([1, 1], 63):
        stepper.step(table(torch.tensor(rows)).float().sum(), weight_as(weight))
    assert flat([stepper.fp32_weights()["weight"]]).tolist() == approx([-2 / 64] * 2 + [-1] * 2 + [0] * 2)


# Models


@pytest.mark.parametrize("container", [list, dict])
def test_a_container_of_modules_is_a_model(container):
    first, second = Point(), Point()
    model = [first, second] if container is list else {"0": first, "1": second}
    stepper = Stepper(model, surestep.SGD([first.w, second.w], lr=1), precision="bf16-true")
    stepper.step(first(1) + second(2))
    assert (value(stepper, "0.w"), value(stepper, "1.w")) == (-1, -2)


def test_the_two_networks_of_a_gan_take_a_stepper_each(backend):
    networks, noise = [nn.Linear(3, 4), mlp()], torch.randn(4, 3)
    twins = copy.deepcopy(networks)
    steppers = [descend(networks[0], accumulate=2, loss_scale=8), descend(networks[1], accumulate=2)]

    def losses(generator, discriminator, noise):
        score = discriminator(generator(noise))
        return (score - 1).square().mean(), score.square().mean()

    for part in noise.split([1, 3]):
        for stepper, network, loss in zip(steppers, networks, losses(*networks, part), strict=True):
            stepper.backward(loss, len(part), inputs=network.parameters(), retain_graph=True)
    for twin, loss in zip(twins, losses(*twins, noise), strict=True):
        loss.backward(inputs=list(twin.parameters()), retain_graph=True)
    for stepper, twin in zip(steppers, twins, strict=True):
        stepper.flush()
        torch.optim.SGD(twin.parameters(), lr=1).step()
        torch.testing.assert_close(stepper.fp32_weights(), twin.state_dict())


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_model_with_a_torchscript_part_is_guarded():
    model = nn.Sequential(nn.Linear(2, 2), torch.jit.script(nn.BatchNorm1d(2)))
    before = copy.deepcopy(model.state_dict())
    assert descend(model).step(model(torch.full((2, 2), NAN)).sum()).reason == "loss"
    assert_identical(model.state_dict(), before)


def test_a_model_may_be_moved_and_then_evaluated_before_it_trains():
    model = nn.BatchNorm1d(2)
    stepper, inputs = descend(model), torch.randn(4, 2, dtype=torch.float64)
    model.double()
    with torch.inference_mode(), stepper.forward():
        model.eval()(inputs)
    assert next(stepper.run([inputs], lambda inputs: model.train()(inputs).sum())).applied


def train_wrapped(wrap, precision, compile_loop=False):
    """The weights after a few windows, one of them skipped, and the names in that skip's report."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Linear(3, 2))
    optimizer = surestep.cast(model, surestep.SGD(model.parameters(), lr=0.1), precision)
    model = wrap(model)
    stepper = Stepper(model, optimizer, precision=precision, accumulate=2)

    def iteration(batch, factor, weight):
        with stepper.forward():
            loss = mse(model, batch) * factor
        return stepper.step(loss, weight)

    iteration = torch.compile(iteration, backend="aot_eager") if compile_loop else iteration
    factors, weights = torch.tensor([1, 1, 1, NAN, 1, 1, 1]), [1, 3, 1, 1, 0, 2, 1]
    reports = list(map(iteration, batches(7), factors, weights))
    assert stepper.flush().updates == 3
    return stepper.fp32_weights(), reports[3].culprits


@pytest.mark.slow
@pytest.mark.parametrize("compile_loop", [False, True])
def test_a_compiled_model_or_loop_trains_the_same_under_the_same_names(compile_loop):
    torch.compiler.reset()
    expected, names = train_wrapped(lambda model: model, "fp32")
    found = train_wrapped(lambda model: torch.compile(model, backend="aot_eager"), "fp32", compile_loop)
    torch.testing.assert_close(found[0], expected)
    assert found[1] == names


@pytest.fixture
def one_rank(tmp_path):
    dist.init_process_group("gloo", store=dist.FileStore(str(tmp_path / "store"), 1), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "bf16-weights"])
@pytest.mark.parametrize("option", [None, "gradient_as_bucket_view", "find_unused_parameters"])
def test_ddp_of_one_rank_trains_the_same_under_the_same_names(one_rank, precision, option):
    expected, names = train_wrapped(lambda model: model, precision)
    options = {option: True} if option else {}
    found = train_wrapped(lambda model: nn.parallel.DistributedDataParallel(model, **options), precision)
    assert_identical(found[0], expected)
    assert found[1] == names


@pytest.mark.slow
def test_a_cast_that_was_missed_before_ddp_is_pointed_out(one_rank):
    with pytest.raises(ValueError, match=r"surestep\.cast.*before wrapping"):
        descend(nn.parallel.DistributedDataParallel(mlp()), precision="bf16-true")


@pytest.mark.slow
def test_ddp_of_one_rank_stays_usable_after_a_backward_that_raises(one_rank):
    model = nn.parallel.DistributedDataParallel(mlp())
    stepper = descend(model)
    with model.module[0].weight.register_hook(lambda _: 1 / 0), pytest.raises(ZeroDivisionError):
        stepper.step(mse(model, *batches(1)))
    assert all(report.applied for report in stepper.run(batches(2), lambda batch: mse(model, batch)))


# Memory


@pytest.mark.parametrize(
    ("precision", "accumulate", "expected"),
    [("fp32", 3, 16), ("bf16-true", 1, 16), ("bf16-true", 3, 20)],
)
def test_adamw_takes_16_bytes_per_parameter_and_4_more_to_sum_half_gradients(precision, accumulate, expected):
    size, taken = 10_007, []
    model, stepper = point(surestep.AdamW, [0] * size, precision=precision, accumulate=accumulate)

    def count(*_):
        tensors = [item for item in gc.get_objects() if type(item) in (torch.Tensor, nn.Parameter)]
        large = [t for t in [*tensors, model.w.grad] if t is not None and t.shape == (size,)]
        taken.append(sum({t.data_ptr(): t.untyped_storage().nbytes() for t in large}.values()))

    list(stepper.run([1] * accumulate, model))
    for _ in range(accumulate):
        stepper.backward(model(1))
    count()
    stepper.optimizers[0].register_step_post_hook(count)
    stepper.flush()
    assert max(taken) == expected * size
