"""Tensor parallelism: alone, under FSDP2, and with `replicas=`."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor
from torch.distributed.tensor.parallel import loss_parallel, parallelize_module

import surestep
from tests.support import fake_gpu
from tests.support.ranks import (
    assert_agreed,
    assert_equals_big_batch,
    call,
    everyones,
    mesh,
    momentum_sgd,
    on,
    weights,
    whole,
)
from tests.support.steppers import INF, NAN, Point, assert_identical, descend, flat
from tests.support.tensor_parallel import Language, Run, big_batch, loss_of, plan, shares, windows

layouts = pytest.mark.parametrize("layout", ["tensor", "fsdp2+tensor", "replicas+tensor"])
styles = pytest.mark.parametrize("style", ["layers", "sequence"])


def on_its_ranks(function):
    """As `on`: two ranks for the layout "tensor", and four for the others."""

    @functools.wraps(function)
    def test(**arguments):
        call(2 if arguments["layout"] == "tensor" else 4, function, **arguments)

    return pytest.mark.slow(test)


def is_last():
    return dist.get_rank() == dist.get_world_size() - 1


def adamw(params, kind=surestep.AdamW, **options):
    return kind(params, lr=0.02, eps=1e-3, **options)


def without_compiling(test):
    """On the reference back end, or every rank would compile kernels that no other test needs."""

    @functools.wraps(test)
    def wrapped(**arguments):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("SURESTEP_BACKEND", "reference")
            test(**arguments)

    return wrapped


def distance(found, wanted):
    return ((found - wanted).norm() / wanted.norm()).item()


def alone(plain, data, accumulate, optimizer, **options):
    """A stepper in one process, after each window of all the replicas as one batch."""
    model = copy.deepcopy(plain)
    stepper = surestep.Stepper(model, optimizer(model.parameters()), replicas=False, **options)
    list(stepper.run(windows(data, accumulate), functools.partial(loss_of, model)))
    return stepper


@on_its_ranks
@layouts
@styles
def test_a_window_equals_the_big_batch(layout, style):
    plain = Language()
    run = Run(plain, layout, style, accumulate=2, clip_norm=0.5, loss_scale=64)
    data = shares(run.replicas, 5)
    data[-1] = data[-1][: 5 if run.replicas == 1 else 3]  # one replica runs out
    reports = run.run(data[run.replica])
    assert_equals_big_batch(run.stepper, reports, big_batch(plain, data, 2, clip_norm=0.5))
    assert [report.weight for report in reports] == [targets.numel() for _, targets in windows(data, 2)]


@on_its_ranks
@pytest.mark.parametrize("layout", ["tensor", "fsdp2+tensor"])
def test_a_sum_counts_each_batch_once_with_a_foreign_optimizer_and_a_hook(layout):
    plain, seen = Language(), {}
    run = Run(plain, layout, optimizer=lambda params: torch.optim.SGD(params, lr=1), reduction="sum")
    run.stepper.register_gradient_hook(
        lambda found: seen.update({k: whole(v).clone() for k, v in found.items()})
    )
    data = shares(run.replicas, 1)
    run.run(data[run.replica])
    loss, tokens = loss_of(plain, next(windows(data, 1)))
    (loss * tokens).backward()
    assert distance(flat(seen.values()), flat(param.grad for param in plain.parameters())) < 1e-5
    assert distance(weights(run.stepper), flat(param - param.grad for param in plain.parameters())) < 1e-5


@on_its_ranks
@layouts
@pytest.mark.parametrize("name", ["blocks.0.up.weight", "norm.weight"], ids=["split", "whole"])
def test_a_nan_in_one_ranks_gradient_is_one_skip(layout, name):
    run = Run(Language(), layout, "layers", loss_scale=surestep.DynamicLossScale(8), accumulate=2)
    before, (first, second) = weights(run.stepper), shares(run.replicas, 2)[run.replica]
    run.step(first)
    if is_last():
        gradient = run.model.get_parameter(name).grad
        getattr(gradient, "_local_tensor", gradient).data.view(-1)[0] = NAN
    report = run.step(second)
    assert (report.reason, report.culprits, run.stepper.loss_scale) == ("gradient", [name], 4)
    assert torch.equal(weights(run.stepper), before)
    assert run.run([first, second])[0].applied


@on(2)
def test_so_it_is_if_no_parameter_that_is_trained_is_split():
    plain = Language()
    plain.blocks.requires_grad_(False)
    run = Run(plain, "tensor", "layers", lambda params: surestep.SGD([p for p in params if p.requires_grad]))
    if dist.get_rank():
        run.model.head.bias.register_hook(lambda gradient: gradient * INF)
    assert run.step(shares(1, 1)[0][0]).reason == "gradient"


@on_its_ranks
@pytest.mark.parametrize(
    ("layout", "on_device"), [("tensor", False), ("fsdp2+tensor", True), ("replicas+tensor", True)]
)
def test_weight_0_drops_a_nan_and_a_nan_loss_is_a_skip(layout, on_device):
    with fake_gpu.deferring() if on_device else torch.enable_grad():
        plain = Language()
        run = Run(plain, layout, accumulate=2, clip_norm=0.5)
        data, number = shares(run.replicas, 1), torch.tensor if on_device else int
        (batch,) = data[run.replica]
        run.step(batch)
        assert run.step(batch, factor=NAN if is_last() else 1.0).reason == "loss"
        run.step(batch, number(batch[1].numel()))
        report = run.step(batch, number(0), factor=NAN)
        assert_equals_big_batch(run.stepper, [report], big_batch(plain, data, 1, clip_norm=0.5))


@on(2)
@pytest.mark.parametrize(
    ("kind", "options"),
    [(surestep.AdamW, {}), (surestep.AdamW, {"master": "split"}), (torch.optim.AdamW, {})],
    ids=["ours", "split", "foreign"],
)
def test_masters_follow_torch_in_fp32_on_the_same_gradients(kind, options):
    plain = Language()
    optimizer = functools.partial(adamw, kind=kind, **options)
    run = Run(plain, "tensor", "sequence", optimizer, precision="bf16-true", accumulate=2, ema=0.5)
    assert torch.equal(weights(run.stepper), flat(plain.parameters()))
    stock, average, seen = adamw(plain.parameters(), torch.optim.AdamW), flat(plain.parameters()), []

    def follow(gradients):
        for name, param in plain.named_parameters():
            param.grad = whole(gradients[name]).clone()
        stock.step()
        seen.append(flat(plain.parameters()))

    run.stepper.register_gradient_hook(follow)
    run.run(shares(1, 3)[0])
    assert distance(weights(run.stepper), seen[-1]) < 1e-6
    for each in seen:
        average = (average + each) / 2
    assert distance(flat(map(whole, run.stepper.fp32_weights(ema=True).values())), average) < 1e-6
    up = run.model.blocks[0].up.weight
    assert (up.dtype, up.to_local().dtype, up.to_local().shape) == (torch.bfloat16, torch.bfloat16, (8, 8))
    assert distance(flat(map(whole, run.model.parameters())), seen[-1]) < 2**-8


@on_its_ranks
@pytest.mark.parametrize(
    ("layout", "options", "storage"),
    [
        ("tensor", {"precision": "bf16-true", "sums": "bf16"}, {"master": "none", "moments": "bf16"}),
        ("replicas+tensor", {"precision": "bf16-true"}, {"master": "split", "moments": "int8"}),
        ("fsdp2+tensor", {}, {"moments": "int8"}),
    ],
)
@without_compiling
def test_lean_layouts_train_the_shards_and_resume_exactly_inside_a_window(layout, options, storage, tmp_path):
    def build():
        optimizer = functools.partial(adamw, **storage)
        return Run(plain, layout, optimizer=optimizer, accumulate=2, ema=0.5, **options)

    plain = Language()
    run, resumed = build(), build()
    data = shares(run.replicas, 4)
    for at, batch in enumerate(data[run.replica]):
        run.step(batch)
        if at == 2:
            surestep.save(tmp_path / "run", run.stepper)
    surestep.load(tmp_path / "run", resumed.stepper)
    for batch in data[run.replica][3:]:
        resumed.step(batch)
    for ema in False, True:
        ours, theirs = (
            flat(map(whole, each.stepper.fp32_weights(ema=ema).values())) for each in (run, resumed)
        )
        assert torch.equal(ours, theirs)
    assert_agreed(weights(run.stepper))
    start, exact = flat(plain.parameters()), weights(alone(plain, data, 2, adamw))
    assert distance(weights(run.stepper) - start, exact - start) < 0.2
    up = run.model.blocks[0].up.weight
    moment = run.stepper.optimizers[0].state[up]["exp_avg"]
    dtype = {"bf16": torch.bfloat16, "int8": torch.int8}.get(storage.get("moments"), torch.float32)
    assert (moment.dtype, moment.shape) == (dtype, up.to_local().shape)


@on_its_ranks
@pytest.mark.parametrize(
    ("layout", "kind"), [("tensor", "Muon"), ("fsdp2+tensor", "Muon"), ("fsdp2+tensor", "LAMB")]
)
@without_compiling
def test_rules_that_look_at_whole_tensors_get_them(layout, kind):
    def optimizer(params):
        if kind == "LAMB":
            return surestep.LAMB(params, lr=0.02, eps=1e-3)
        params = list(params)
        groups = [{"params": [p for p in params if p.ndim == dims], "use_muon": dims == 2} for dims in (1, 2)]
        return surestep.Muon(groups, lr=0.02, ns_dtype="fp32", adam_eps=1e-3)

    plain = Language()
    run = Run(plain, layout, "layers", optimizer, accumulate=2)
    data, start = shares(run.replicas, 4), flat(plain.parameters())
    run.run(data[run.replica])
    assert distance(weights(run.stepper) - start, weights(alone(plain, data, 2, optimizer)) - start) < 1e-3


@on_its_ranks
@pytest.mark.parametrize("layout", ["tensor", "fsdp2+tensor"])
@without_compiling
def test_metrics_the_recorder_the_average_and_export_see_the_whole_model(layout, tmp_path):
    def loss_fn(batch):
        run.stepper.log(rows=len(batch[0]))
        return run.loss(batch)

    plain = Language()
    run = Run(plain, layout, accumulate=2, ema=0.5)
    data = shares(run.replicas, 4)
    with surestep.Recorder(run.stepper, tmp_path / "run.jsonl"):
        reports = run.run(data[run.replica], loss_fn)
    rows = torch.tensor([len(batch[0]) for own in data for batch in own[2:]])
    assert reports[-1].metrics == {"rows": pytest.approx((rows.square().sum() / rows.sum()).item())}
    expected = alone(plain, data, 2, momentum_sgd, ema=0.5).fp32_weights(ema=True)
    surestep.export(tmp_path / "model.safetensors", run.stepper, ema=True)
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), expected)
    plain.load_state_dict(expected)
    before, tokens = weights(run.stepper), data[0][0][0]
    with run.stepper.use_ema(), torch.no_grad():
        torch.testing.assert_close(whole(run.model(tokens)), plain(tokens))
    assert torch.equal(weights(run.stepper), before)


@on(4)
@pytest.mark.parametrize(
    ("first", "second"), [("fsdp2+tensor", "tensor"), ("fsdp2", "replicas+tensor"), ("fsdp2+tensor", None)]
)
@without_compiling
def test_a_checkpoint_loads_on_another_mesh(first, second, tmp_path):
    plain, options = Language(), {"optimizer": adamw, "ema": 0.5}
    run, data = Run(plain, first, **options), shares(1, 4)
    run.run(data[0][:2])
    torch.manual_seed(run.replica)
    surestep.save(tmp_path / "run", run.stepper, extra=run.replica)
    torch.manual_seed(7)
    if second is None:
        model = Language()
        stepper = surestep.Stepper(model, adamw(model.parameters()), ema=0.5, replicas=False)
        assert surestep.load(tmp_path / "run", stepper) == 0
        list(stepper.run(data[0][2:], functools.partial(loss_of, model)))
    else:
        resumed = Run(Language(), second, "layers", **options)
        stepper, generator = resumed.stepper, torch.get_rng_state()
        assert surestep.load(tmp_path / "run", stepper) == 0
        assert torch.equal(torch.get_rng_state(), generator)  # partners must go on drawing alike
        resumed.run(data[0][2:])
    expected = alone(plain, data, 1, adamw, ema=0.5)
    for ema in False, True:
        found = {name: whole(each) for name, each in stepper.fp32_weights(ema=ema).items()}
        torch.testing.assert_close(found, expected.fp32_weights(ema=ema))


@on_its_ranks
@pytest.mark.parametrize("layout", ["tensor", "fsdp2+tensor"])
def test_a_spike_is_skipped_and_quarantine_drops_its_batch_once(layout):
    def loss_fn(batch):
        loss, tokens = run.loss(batch)
        return loss * (1000 if torch.equal(batch[0], bad[0]) else 1), tokens

    plain, guard = Language(), surestep.SpikeGuard(warmup=2, history=4, ratio=10)
    run, dropped = Run(plain, layout, accumulate=2, clip_norm=0.5, spikes=guard), []
    data = shares(run.replicas, 6)
    own, bad = data[run.replica], data[-1][-1]
    reports = run.run(own[:4])
    assert [report.reason for report in run.run(own[4:], loss_fn)] == ["spike"]
    reports += run.run(own[4:], loss_fn, quarantine=dropped.append)
    assert (reports[-1].dropped, sum(everyones(len(dropped)))) == (1, 1)
    data[-1].pop()
    assert_equals_big_batch(run.stepper, reports, big_batch(plain, data, 2, clip_norm=0.5))


@on(4)
def test_an_open_window_does_not_load_on_another_mesh(tmp_path):
    run = Run(Language(), "fsdp2+tensor", accumulate=2)
    run.step(shares(1, 1)[0][0])
    surestep.save(tmp_path / "run", run.stepper)
    with pytest.raises(surestep.CheckpointError, match="open window on another mesh"):
        surestep.load(tmp_path / "run", Run(Language(), "fsdp2").stepper)


@on(4)
def test_fsdp2_may_compute_in_half_and_leave_a_split_layer_out():
    plain, grid = Language(), mesh(2, 2)
    run = Run(
        plain, "fsdp2+tensor", sharding={"mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32)}
    )
    data, start = shares(2, 2), flat(plain.parameters())
    run.run(data[run.replica])
    assert distance(weights(run.stepper) - start, big_batch(plain, data, 1, INF)[0] - start) < 0.05

    model = parallelize_module(copy.deepcopy(plain), grid["inner"], plan("sequence"))
    fully_shard(model.blocks, mesh=grid["outer"])
    stepper = surestep.Stepper(model, momentum_sgd(model.parameters()), accumulate=2, clip_norm=0.5)
    with loss_parallel():
        reports = list(stepper.run(data[run.replica], functools.partial(loss_of, model)))
    assert_equals_big_batch(stepper, reports, big_batch(plain, data, 2, clip_norm=0.5))


@on(2)
def test_a_diagnosis_finds_the_layer_and_changes_nothing():
    plain = Language()
    plain.blocks[0].down.register_forward_hook(lambda module, inputs, output: output.neg().abs().neg().sqrt())
    run = Run(plain, "tensor", "layers", max_skips=2)
    with pytest.raises(surestep.DivergenceError, match=r"NaN starts in the forward pass of blocks\.0"):
        run.run(shares(1, 3)[0])
    assert torch.equal(weights(run.stepper), flat(plain.parameters()))


@on_its_ranks
@pytest.mark.parametrize(("layout", "style"), [("tensor", "sequence"), ("fsdp2+tensor", "layers")])
def test_a_guarded_step_equals_the_big_batch(layout, style):
    plain = Language()
    run = Run(plain, layout, style)
    optimizer, data = momentum_sgd(run.model.parameters()), shares(run.replicas, 3)
    expected, seen = big_batch(plain, data, 1, clip_norm=0.5)
    for batch, window, (_, norm) in zip(data[run.replica], windows(data, 1), seen, strict=True):
        optimizer.zero_grad()
        with run.context():
            loss, tokens = run.loss(batch)
            (loss * (tokens * run.replicas / window[1].numel())).backward()
        assert surestep.guarded_step(optimizer, clip_norm=0.5).grad_norm == pytest.approx(norm, rel=1e-5)
    if is_last():
        gradient = run.model.norm.weight.grad
        getattr(gradient, "_local_tensor", gradient).fill_(NAN)
    assert not surestep.guarded_step(optimizer).applied
    assert distance(weights(run.stepper), expected) < 1e-5


@pytest.mark.skipif(torch.__version__ < "2.14", reason="an older torch adds them up itself, during backward")
@on(2)
def test_partial_half_gradients_are_added_up_in_fp32():
    model = nn.ParameterList([distribute_tensor(torch.zeros(1), mesh(2))])
    stepper = descend(model, precision="bf16-true")
    own = model[0].to_local(grad_placements=[Partial()]).float().sum() * (1 if dist.get_rank() else 256)
    stepper.step(own)
    assert weights(stepper).tolist() == [-257]  # which bf16 cannot hold


@on(2)
def test_partners_that_do_not_share_a_batch_or_a_model_are_told_so():
    data, run = shares(2, 1), Run(Language(), "tensor", "layers")
    before, (inputs, targets) = weights(run.stepper), data[0][0]
    with pytest.raises(RuntimeError, match="different losses"):
        run.step((inputs, targets * dist.get_rank()))
    with pytest.raises(RuntimeError, match="different sample weights"):
        run.step((inputs, targets), weight=1 + dist.get_rank())
    assert_identical(weights(run.stepper), before)
    assert run.step((inputs, targets)).applied

    plain = Language()
    plain.blocks[0].gain = nn.Parameter(torch.ones(()))  # as a norm over each rank's own heads
    plain.blocks[0].down.register_forward_pre_hook(lambda _, inputs: inputs[0] * run.model.blocks[0].gain)
    run = Run(plain, "tensor", "layers")
    with pytest.raises(RuntimeError, match=r"^blocks\.0\.gain: .* gradients differ"):
        run.step((inputs, targets))

    torch.manual_seed(dist.get_rank())
    with pytest.raises(RuntimeError, match=r"^embed\.weight, head\.bias, head\.weight: .* one seed"):
        Run(Language(), "tensor", "layers").step((inputs, targets))


@on(4)
def test_what_cannot_work_is_refused():
    from torch.distributed._composable import replicate

    def split(where):
        return parallelize_module(Language(), where, plan("layers"))

    grid = mesh(2, 2)
    with pytest.warns(UserWarning, match="replicas=group"):
        descend(split(grid["inner"]))
    with pytest.raises(ValueError, match="already spread over its ranks"):
        descend(split(grid["inner"]), replicas=dist.group.WORLD)
    with pytest.raises(ValueError, match=r"tensor parallelism, replicate .* replicas="):
        descend(replicate(split(grid["inner"]), device_mesh=grid["outer"]))
    with pytest.raises(ValueError, match="MixedPrecisionPolicy"):
        Run(Language(), "fsdp2+tensor", precision="bf16-true")

    model = split(grid["inner"])  # experts take their ranks from those that average the other layers
    fully_shard(model.blocks, mesh=grid["outer"])
    with pytest.raises(ValueError, match="expert parallelism"):
        descend(fully_shard(model, mesh=mesh(4)))

    model = fully_shard(Point(), mesh=mesh(4))
    with pytest.raises(ValueError, match="each rank's own mean loss"):
        descend(model).step(DTensor.from_local(model(1), mesh(4), [Partial("avg")]))
    model = nn.ParameterList(
        distribute_tensor(torch.ones(2), grid[name], [Shard(0)]) for name in ("outer", "inner")
    )
    with pytest.raises(ValueError, match="cross each other"):
        descend(model)
