"""`save` and `load` on several ranks."""

import errno
import itertools
import os
import signal

import pytest
import torch
import torch.distributed as dist
from torch import nn
from typer.testing import CliRunner

import surestep
from surestep import CheckpointError
from surestep.checkpoint import folder
from surestep.cli import app
from tests.support import ranks
from tests.support.ranks import assert_agreed, call, mine, on, step, uneven_batches, value, weights, wrap
from tests.support.steppers import INF, Point, descend, mlp, mse

pytestmark = pytest.mark.slow


def adamw(model, kind="ours", **options):
    groups = surestep.groups.no_decay(model, 0.1)
    if kind == "zero":
        from torch.distributed.optim import ZeroRedundancyOptimizer

        return ZeroRedundancyOptimizer(groups, surestep.AdamW, lr=0.02, **options)
    return (surestep.AdamW if kind == "ours" else torch.optim.AdamW)(groups, lr=0.02, **options)


def build(model, engine, kind="ours", precision=None, storage=None, **arguments):
    model = wrap(model, engine) if engine != "ddp" else model
    optimizer = surestep.cast(model, adamw(model, kind, **storage or {}), precision)
    model = wrap(model) if engine == "ddp" else model
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
    return model, surestep.Stepper(
        model, optimizer, precision=precision, clip_norm=0.5, scheduler=scheduler, **arguments
    )


def train(model, stepper, batches):
    reports = []
    for batch in batches:
        with stepper.forward():
            loss = mse(model, batch)
        reports.append(stepper.step(loss, len(batch[0])))
    return [report and report.as_dict() for report in reports]


@on(2)
@pytest.mark.parametrize(
    "setup",
    [
        ("ddp",),
        ("ddp", "ours", "fp16-weights"),
        ("ddp", "foreign", "bf16-weights"),
        ("ddp", "zero", "bf16-weights"),
        ("ddp", "ours", "bf16-weights", {"master": "split", "moments": "int8"}),
        ("fsdp2",),
        ("fsdp2", "foreign"),
        ("fsdp2", "ours", None, {"moments": "int8"}),
    ],
    ids=str,
)
def test_resume_is_exact_after_any_micro_batch(setup, tmp_path):
    def fresh(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Dropout(0.2), nn.Linear(5, 2))
        scale = surestep.DynamicLossScale(init_scale=64, growth_interval=2)
        return build(model, *setup, accumulate=3, loss_scale=scale)

    batches = [
        (x.repeat(2, 1) + torch.randn(2 * len(x), 4), y.repeat(2, 1)) for x, y in mine(*uneven_batches(12))
    ]
    batches[7] = (batches[7][0] * mine(1, INF), batches[7][1])
    (model, stepper), reports, stops = fresh(dist.get_rank()), [], [0, 1, 3, 5, 8]
    for start, stop in itertools.pairwise([*stops, 12]):
        surestep.save(tmp_path / str(start), stepper, extra={"next": start, "rank": dist.get_rank()})
        reports += train(model, stepper, batches[start:stop])
    for start in stops:
        resumed_model, resumed = fresh(9)
        assert surestep.load(tmp_path / str(start), resumed) == {"next": start, "rank": dist.get_rank()}
        assert train(resumed_model, resumed, batches[start:]) == reports[start:]
        assert torch.equal(weights(resumed), weights(stepper))


@on(2)
@pytest.mark.parametrize("precision", ["fp32", "bf16-true"])
def test_a_resumed_window_remembers_what_only_one_rank_has_used(precision, tmp_path):
    def fresh():
        plain = Point(always=0, early=0)
        optimizer = surestep.cast(plain, surestep.SGD(plain.parameters(), lr=1.0), precision)
        model = wrap(plain, find_unused_parameters=True, gradient_as_bucket_view=True)
        return model, surestep.Stepper(model, optimizer, accumulate=2)

    model, stepper = fresh()
    step(stepper, model, always=1, **mine({"early": 4}, {}))
    surestep.save(tmp_path, stepper)
    model, stepper = fresh()
    surestep.load(tmp_path, stepper)
    step(stepper, model, always=1)
    assert weights(stepper).tolist() == [-1, -1]


def leg(path, engine, kind="ours", precision=None, storage=None, windows=2, save=True):
    """Go on from `path`, if it is there, with data that does not depend on the number of ranks."""
    torch.manual_seed(0)
    model, stepper = build(mlp(), engine, kind, precision, storage)
    if path.exists():
        surestep.load(path, stepper)
    rank, size = (0, 1) if engine == "none" else (dist.get_rank(), dist.get_world_size())
    for _ in range(windows):
        data = torch.randn(12, 6, generator=torch.Generator().manual_seed(stepper.updates))
        train(model, stepper, [data.chunk(size)[rank].split([4, 2], dim=1)])
    if save:
        surestep.save(path, stepper)
    return weights(stepper).tolist()


def go(size, **arguments):
    return leg(**arguments) if size == 1 else call(size, leg, **arguments)[-1]


@pytest.mark.parametrize(
    "legs",
    [
        [(2, "ddp"), (1, "none"), (3, "ddp")],
        [(2, "fsdp2"), (3, "fsdp2"), (1, "none")],
        [(2, "ddp"), (2, "fsdp2"), (3, "ddp")],
        [(2, "ddp", "zero"), (3, "ddp", "zero"), (4, "hsdp"), (2, "ddp", "zero")],
        [(2, "fsdp2", "foreign"), (3, "fsdp2"), (2, "fsdp2", "foreign")],
    ],
    ids=str,
)
def test_between_windows_a_run_moves_to_other_ranks_and_engines(legs, tmp_path):
    for size, *setup in legs:
        found = go(size, path=tmp_path / "run", **dict(zip(["engine", "kind"], setup, strict=False)))
    assert found == pytest.approx(leg(tmp_path / "alone", "none", windows=2 * len(legs)), abs=1e-5)
    assert len(list((tmp_path / "run").iterdir())) == 2


@pytest.mark.parametrize("storage", [None, {"moments": "int8"}], ids=str)
@pytest.mark.parametrize(("size", "engine"), [(1, "none"), (2, "ddp")])
def test_half_weights_and_one_process_files_move_into_shards(size, engine, storage, tmp_path):
    saved = go(size, path=tmp_path / "run", engine=engine, precision="bf16-weights", storage=storage)
    onward = {"path": tmp_path / "run", "save": False}
    assert go(3, engine="fsdp2", windows=0, **onward) == saved
    assert go(3, engine="fsdp2", **onward) == pytest.approx(leg(engine="none", **onward), abs=1e-5)


def open_window(path, engine, load):
    model = wrap(Point(), engine)
    stepper = descend(model, accumulate=2)
    if load:
        with pytest.raises(CheckpointError, match="open window"):
            surestep.load(path, stepper)
    else:
        step(stepper, model, w=1)
        surestep.save(path, stepper)


def test_an_open_window_needs_the_same_ranks_and_engine(tmp_path):
    call(2, open_window, path=tmp_path, engine="ddp", load=False)
    call(3, open_window, path=tmp_path, engine="ddp", load=True)
    call(2, open_window, path=tmp_path, engine="fsdp2", load=True)
    open_window(tmp_path, "none", load=True)


@on(2)
@pytest.mark.parametrize(("engine", "kind"), [("ddp", "ours"), ("ddp", "zero"), ("fsdp2", "ours")])
def test_a_state_dict_is_its_own_ranks(engine, kind):
    (model, stepper), batches = build(mlp(), engine, kind, accumulate=2), mine(*uneven_batches(4))
    train(model, stepper, batches[:3])
    other_model, other = build(mlp(), engine, kind, accumulate=2)
    other_model.load_state_dict(model.state_dict())
    if engine == "ddp":
        with pytest.raises(CheckpointError, match="give each rank its own"):
            other.load_state_dict(ranks.everyones(stepper.state_dict())[0])
    other.load_state_dict(stepper.state_dict())
    assert train(model, stepper, batches[3:]) == train(other_model, other, batches[3:])
    assert torch.equal(weights(other), weights(stepper))


@on(2)
def test_frozen_parameters_may_be_left_out_and_steppers_share_a_folder(tmp_path):
    def fresh(frozen):
        plain = Point(w=0, frozen=frozen)
        plain.frozen.requires_grad_(False)
        models = wrap(plain), wrap(Point(w=[0, 0]), "fsdp2")
        return models, list(map(descend, models))

    models, steppers = fresh(5)
    for model, stepper in zip(models, steppers, strict=True):
        step(stepper, model, w=mine(1, 3))
    surestep.save(tmp_path, steppers, frozen=False)
    _, steppers = fresh(7)
    surestep.load(tmp_path, steppers)
    assert [weights(stepper).tolist() for stepper in steppers] == [[-2, 7], [-2, -2]]


@on(2)
def test_a_failure_on_one_rank_is_raised_on_all_and_leaves_the_last_checkpoint(tmp_path):
    from torch.distributed.checkpoint import FileSystemWriter

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    model = wrap(Point())
    stepper, path = descend(model), tmp_path / "run"
    surestep.save(path, stepper, "first")
    step(stepper, model, w=1)
    with pytest.raises(CheckpointError, match="extra"):
        surestep.save(path, stepper, mine(None, tmp_path))
    with pytest.MonkeyPatch.context() as patch, pytest.raises(OSError, match="No space"):
        if dist.get_rank():
            patch.setattr(FileSystemWriter, "write_data", full)
        surestep.save(path, stepper)
    with pytest.raises(CheckpointError, match="the same path"):
        surestep.save(mine(path, tmp_path / "elsewhere"), stepper)
    with pytest.raises(ValueError, match="not a folder"):
        surestep.save(path / ".metadata", stepper)
    with pytest.raises(FileNotFoundError):
        surestep.load(tmp_path / "missing", stepper)
    with pytest.raises(CheckpointError, match="does not match"):
        surestep.load(path, descend(wrap(Point(other=0))))
    assert (value(stepper), surestep.load(path, stepper), value(stepper)) == (-1, "first", 0)


@on(2)
def test_damage_to_any_file_is_noticed_on_every_rank(tmp_path):
    model = wrap(Point())
    stepper = descend(model)
    surestep.save(tmp_path, stepper)
    step(stepper, model, w=1)
    (inner,) = tmp_path.glob("surestep-*")
    for file in (tmp_path / ".metadata", inner / "checksums.json", *sorted(inner.glob("*.distcp"))):
        good = file.read_bytes()
        dist.barrier()
        if not dist.get_rank():
            file.write_bytes(good[:-1] + bytes([good[-1] ^ 1]))
        dist.barrier()
        with pytest.raises(CheckpointError, match="damaged"):
            surestep.load(tmp_path, stepper)
        if not dist.get_rank():
            file.write_bytes(good)
    assert value(stepper) == -1
    assert_agreed(weights(stepper))


def killed_in_a_save(path, victim, moment):
    from torch.distributed.checkpoint import FileSystemWriter

    model = wrap(Point(w=[0, 0]), "fsdp2")
    stepper = descend(model)
    step(stepper, model, w=1)
    surestep.save(path, stepper)
    step(stepper, model, w=1)
    owner, name = {"writing": (FileSystemWriter, "write_data"), "committing": (os, "replace")}[moment]
    original = getattr(owner, name)

    def die(*arguments):
        if moment == "committing" and arguments[1] != path / ".metadata":
            return original(*arguments)
        return os.kill(os.getpid(), signal.SIGKILL)

    if dist.get_rank() == victim:
        setattr(owner, name, die)
    surestep.save(path, stepper)


@pytest.mark.parametrize(("victim", "moment"), [(1, "writing"), (0, "committing")])
def test_a_rank_killed_during_a_save_leaves_the_previous_checkpoint_whole(victim, moment, tmp_path):
    with pytest.raises((EOFError, pytest.fail.Exception)):
        call(2, killed_in_a_save, path=tmp_path, victim=victim, moment=moment)
    assert len(list(tmp_path.glob("surestep-*"))) == 2
    stepper = descend(Point(w=[0, 0]))
    surestep.load(tmp_path, stepper)
    assert (value(stepper), stepper.updates) == ([-1, -1], 1)
    surestep.save(tmp_path, stepper)
    assert len(list(tmp_path.glob("surestep-*"))) == 1


def test_a_folder_is_open_to_inspect_and_to_torchs_own_tools(tmp_path):
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    found = go(2, path=tmp_path / "run", engine="fsdp2")
    result = CliRunner().invoke(app, ["inspect", str(tmp_path / "run")])
    assert result.exit_code == 0 and "ranks        2" in result.stdout and "updates      2" in result.stdout
    dcp_to_torch_save(tmp_path / "run", tmp_path / "flat.pt")
    assert torch.load(tmp_path / "flat.pt")["0.model.0.weight"].flatten().tolist() == found[:24]
    assert folder.is_ours(tmp_path / "run")
    with pytest.raises(CheckpointError, match="a folder, but not one"):
        surestep.load(tmp_path, descend(Point()))
