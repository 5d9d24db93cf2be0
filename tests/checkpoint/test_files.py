"""A file is whole or refused. Run as a script, this file forks the saves that get killed."""

import copy
import errno
import os
import random
import signal
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.serialization import config

import surestep
from surestep import CheckpointError
from surestep.checkpoint.atomic import replacing
from tests.support import fake_gpu
from tests.support.processes import python
from tests.support.tensors import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:a Stepper was dropped")
posix = pytest.mark.skipif(os.name != "posix", reason="needs fork, flock or resource limits")


def build(seed=0, micro_batches=0, width=4):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width), nn.Linear(width, 1))
    stepper = surestep.Stepper(model, surestep.AdamW(model.parameters()), precision="bf16-true", accumulate=3)
    for _ in range(micro_batches):
        with stepper.forward():
            loss = model(torch.randn(3, 4, dtype=torch.bfloat16)).square().mean()
        stepper.step(loss)
    return model, stepper


def everything(model, stepper):
    generators = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state()
    return copy.deepcopy([model.state_dict(), stepper.state_dict(), generators])


@pytest.fixture
def path(tmp_path):
    """A good checkpoint with an open window."""
    surestep.save(tmp_path / "run.pt", build(micro_batches=5)[1], extra="good")
    return tmp_path / "run.pt"


def assert_refused(path, message):
    run = build(seed=1, micro_batches=4)
    before = everything(*run)
    with pytest.raises(CheckpointError, match=message) as error:
        surestep.load(path, run[1])
    assert str(error.value).startswith(f"{path}: ")
    assert_same(everything(*run), before)


def assert_still_good(path):
    assert surestep.load(path, build()[1]) == "good"
    assert list(path.parent.iterdir()) == [path]


def kill_saves(path):
    """Kill a save at 25 of its calls to the system, and at 25 bytes of its file."""
    import resource

    torch.set_num_threads(1)
    (model, stepper), reader = build(micro_batches=5, width=512), build(width=512)
    # torch calls `nbytes` before each record. Python 3.10's profiler does not see `write_record` itself.
    names = {"open", "nbytes", "write_end_of_file", "flush", "fsync", "replace", "unlink"}
    calls = []

    def save(number, fatal_call=None):
        def watch(frame, event, function):
            # Counted from the pickling, since the sweep before it depends on what the last kill left.
            if event == "c_call" and function.__name__ in (names if calls else {"dump"}):
                if len(calls) == fatal_call:
                    os.kill(os.getpid(), signal.SIGKILL)
                calls.append(function.__name__)

        calls.clear()
        nn.init.constant_(model[0].weight, number)
        sys.setprofile(watch)
        surestep.save(path, stepper, number)
        sys.setprofile(None)

    save(0), save(0)
    total, size = len(calls), path.stat().st_size
    assert total >= 25, calls
    moments = [(call, None) for call in [*np.linspace(0, total - 9, 17, dtype=int), *range(total - 8, total)]]
    moments += [(None, int(byte)) for byte in np.linspace(1, size - 200, 25)]
    last, outcomes = 0, set()
    for number, (call, byte) in enumerate(moments, 1):
        if not (child := os.fork()):
            try:
                if byte:
                    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
                    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
                    resource.setrlimit(resource.RLIMIT_FSIZE, (byte, byte))
                save(number, call)
            finally:
                os._exit(0)
        assert os.WIFSIGNALED(os.waitpid(child, 0)[1]), (call, byte)
        found = surestep.load(path, reader[1])
        assert found in (last, number) and reader[0][0].weight.eq(found).all()
        assert len(list(path.parent.iterdir())) <= 2
        last = found
        outcomes.add(found == number)
    assert number == 50 and outcomes == {True, False}
    save(0)


@posix
@pytest.mark.slow
def test_a_save_that_is_killed_at_any_of_50_moments_leaves_a_whole_checkpoint(tmp_path):
    python("-m", __name__, tmp_path / "run.pt", SURESTEP_BACKEND="reference")
    assert [each.name for each in tmp_path.iterdir()] == ["run.pt"]


@posix
@pytest.mark.parametrize("room", [0, 0.1, 0.5, 0.999])
def test_a_write_that_finds_no_room_leaves_the_last_checkpoint(room, path):
    import resource

    _, stepper = build(micro_batches=5)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError, match="too large"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (int(room * path.stat().st_size), limits[1]))
        try:
            surestep.save(path, stepper, "lost")
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert_still_good(path)


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
@pytest.mark.parametrize("call", ["fsync", "replace"])
def test_a_failure_at_the_last_moment_leaves_the_last_checkpoint(call, error, path, monkeypatch):
    def fail(*_):
        raise error

    with monkeypatch.context() as patch, pytest.raises(type(error)):
        patch.setattr(os, call, fail)
        surestep.save(path, build()[1])
    assert_still_good(path)


@posix
def test_only_abandoned_drafts_are_swept(path):
    old, recent, users = (
        path.with_name(name)
        for name in (".surestep-00000000-00000000.tmp", ".surestep-00000000-00000001.tmp", "a.tmp")
    )
    for each in (old, recent, users):
        each.touch()
    os.utime(old, (0, 0)), os.utime(users, (0, 0))
    with replacing(path) as living:
        surestep.save(path, build()[1])
        assert set(path.parent.iterdir()) == {path, recent, users, Path(living.name).absolute()}


@pytest.mark.parametrize("share", [0, 0.001, 0.5, 0.999])
def test_a_truncated_file_is_refused(share, path):
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    assert_refused(path, "cut short")


@pytest.mark.parametrize("torch_sums", [True, False])
def test_a_flipped_bit_in_a_tensor_is_refused(torch_sums, path):
    _, stepper = build(micro_batches=3)
    with config.patch({"save.compute_crc32": torch_sums}):
        surestep.save(path, stepper, "good")
    assert_still_good(path)
    content = bytearray(path.read_bytes())
    content[content.index(stepper.fp32_weights()["0.weight"].numpy().tobytes()) + 5] ^= 1
    path.write_bytes(content)
    assert_refused(path, "CRC")


def test_a_flipped_bit_anywhere_is_refused_or_changes_nothing_that_is_loaded(path):
    run, good, choice = build(), path.read_bytes(), random.Random(0)
    surestep.load(path, run[1])
    expected = everything(*run)
    directory = good.index(b"PK\x01\x02")  # where the archive says what lies where
    for at in choice.sample(range(directory), 40) + choice.sample(range(directory, len(good)), 40):
        damaged = path.with_name(f"{at}.pt")
        damaged.write_bytes(good[:at] + bytes([good[at] ^ 1 << choice.randrange(8)]) + good[at + 1 :])
        try:
            assert surestep.load(damaged, run[1]) == "good"
        except CheckpointError:
            continue
        assert_same(everything(*run), expected)


def other_zip(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("notes.txt", "hello")


@pytest.mark.parametrize(
    "write",
    [
        lambda path: path.write_text("hello"),
        other_zip,
        lambda path: torch.save(torch.zeros(3), path),
        lambda path: torch.save({"format": 1, "kind": torch.zeros(3)}, path),
        lambda path: torch.save(build()[0].state_dict(), path),
        lambda path: torch.save(build()[1].state_dict(), path),
    ],
    ids=["text", "zip", "tensor", "lookalike", "weights", "stepper-state"],
)
def test_a_foreign_file_is_refused(write, path):
    write(path)
    assert_refused(path, r"not made by surestep\.save")


def test_a_newer_format_is_refused(path):
    torch.save({"kind": "surestep.save", "format": 2}, path)
    assert_refused(path, "format 2.*upgrade")


def test_a_file_of_another_model_is_refused(path):
    surestep.save(path, build(width=5)[1])
    assert_refused(path, r"(?s)the model.*reshaped: 0\.weight \(\(5, 4\) saved, \(4, 4\) here\)")


def test_a_random_state_that_is_refused_last_undoes_all_before_it(path):
    content = torch.load(path, weights_only=True)
    content["random"][0]["torch"] = torch.zeros(3, dtype=torch.uint8)
    torch.save(content, path)
    random.random()
    assert_refused(path, "refused while loading")


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_loading_runs_no_code_from_the_file(path, monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    torch.save({**torch.load(path, weights_only=True), "extra": MakesFolder(path.parent / "ran")}, path)
    assert_refused(path, "mkdir.*without running code")
    assert not (path.parent / "ran").exists()


@pytest.mark.parametrize("extra", [np.zeros(2), {"at": Path("data")}, [lambda: 0], (x for x in ())], ids=type)
def test_an_extra_that_could_not_be_loaded_is_refused_by_save(extra, path):
    with pytest.raises(CheckpointError, match="extra"):
        surestep.save(path, build()[1], extra)
    assert_still_good(path)


def test_extra_comes_back_and_outlives_the_file(path):
    extra = {"epoch": 3, "loader": torch.Generator().get_state(), "best": (0.5, None), "seen": {1, 2}}
    surestep.save(path, build()[1], extra)
    loaded = surestep.load(path, build()[1])
    path.write_bytes(b"")
    assert_same(loaded, extra)


def test_a_missing_file_is_not_a_damaged_one(tmp_path):
    with pytest.raises(FileNotFoundError):
        surestep.load(tmp_path / "none.pt", build()[1])


@posix
def test_folders_are_made_and_links_and_permissions_kept(tmp_path):
    target, link = tmp_path / "runs" / "één" / "run.pt", tmp_path / "latest.pt"
    surestep.save(str(target), build()[1])
    target.chmod(0o600), link.symlink_to(target)
    surestep.save(link, build()[1], "good")
    assert link.is_symlink() and target.stat().st_mode & 0o777 == 0o600
    assert_still_good(target)


def test_bad_arguments_are_named(path):
    model, stepper = build()
    for arguments, message in [
        ((stepper, path), "path: got a Stepper"),
        ((path, model), "stepper: got a Sequential"),
        ((path, []), "stepper: got a list"),
        ((path, [stepper, stepper]), "listed twice"),
        ((path.parent, stepper), "not a file"),
    ]:
        with pytest.raises(ValueError, match=message):
            surestep.save(*arguments)


def test_several_steppers_load_together_or_not_at_all(path):
    old = [build(0, 5), build(1, 4, width=2)]
    surestep.save(path, [stepper for _, stepper in old])
    expected = [everything(*run) for run in old]
    assert_refused(path, "holds 2 steppers, but 1")

    new = [build(2), build(3, width=2)]
    misfit, before = build(width=3)[1], everything(*new[0])
    with pytest.raises(CheckpointError, match="reshaped"):
        surestep.load(path, [new[0][1], misfit])
    assert_same(everything(*new[0]), before)
    surestep.load(path, [stepper for _, stepper in new])
    assert_same([everything(*run) for run in new], expected)


def test_frozen_parameters_can_be_left_out_unless_they_were_trained(path):
    def lora(value):
        model = nn.ParameterDict({name: torch.full((2,), value) for name in ("base", "adapter", "done")})
        model["base"].requires_grad_(False)
        return model, surestep.Stepper(model, surestep.SGD(model.parameters(), lr=1, momentum=0.5))

    model, stepper = lora(5.0)
    stepper.step((model["adapter"] + model["done"]).sum())
    model["done"].requires_grad_(False)
    surestep.save(path, stepper, frozen=False)
    assert torch.load(path, weights_only=True)["trained"][0]["model"]["state"].keys() == {"adapter", "done"}
    model, stepper = lora(9.0)
    surestep.load(path, stepper)
    assert {name: value[0].item() for name, value in model.items()} == {"base": 9, "adapter": 4, "done": 4}


def test_a_modules_extra_state_is_saved(path):
    class Counting(nn.Linear):
        def get_extra_state(self):
            return self.seen

        def set_extra_state(self, state):
            self.seen = state

    old, new = Counting(1, 1), Counting(1, 1)
    old.seen, new.seen = torch.arange(3), torch.arange(0)
    surestep.save(path, surestep.Stepper(old, surestep.SGD(old.parameters())))
    surestep.load(path, surestep.Stepper(new, surestep.SGD(new.parameters())))
    path.write_bytes(b"")
    assert new.seen.tolist() == [0, 1, 2]


def test_saving_copies_no_large_tensor(path):
    model, stepper = build(micro_batches=5, width=2**14)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as run:
        surestep.save(path, stepper, extra={"average": model[0].weight})
    made = [e.self_cpu_memory_usage for e in run.events() if e.name.startswith("aten::")]
    assert max(made) <= model[1].running_mean.nbytes < model[0].weight.nbytes


@pytest.mark.parametrize("started", [True, False])
def test_the_accelerators_generators_are_saved_once_it_has_started(started, path):
    _, stepper = build()
    with fake_gpu.generators(started) as generators:
        surestep.save(path, stepper, "good")
        first = [torch.rand(1, generator=each) for each in generators]
        surestep.load(path, stepper)
    assert ([torch.rand(1, generator=each) for each in generators] == first) == started
    assert_still_good(path)  # also on a machine without it


if __name__ == "__main__":
    kill_saves(Path(sys.argv[1]))
