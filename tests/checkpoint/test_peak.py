"""A load holds neither the file nor two states in memory."""

import sys
import weakref
from pathlib import Path

import pytest
import torch

import surestep
from surestep.optim import storage
from tests.support.steppers import Point, assert_identical, descend, snapshot


def trained(size):
    model = Point(w=[0] * size, b=[0] * size)
    stepper = descend(model, surestep.AdamW)
    stepper.step(model(1, b=2))
    return model, stepper


def test_the_old_state_is_freed_before_the_new_one_is_whole(tmp_path, monkeypatch):
    model, stepper = trained(4)
    surestep.save(tmp_path / "run.pt", stepper)
    before = snapshot(stepper)
    stepper.step(model(3, b=4))
    moments = [weakref.ref(state["exp_avg"]) for state in stepper.optimizers[0].state.values()]
    converted, alive = storage.converted, []

    def counting(*arguments, **options):
        entries = converted(*arguments, **options)
        if "exp_avg" in entries:
            moments.append(weakref.ref(entries["exp_avg"]))
            alive.append(sum(each() is not None for each in moments))
        return entries

    monkeypatch.setattr(storage, "converted", counting)
    surestep.load(tmp_path / "run.pt", stepper)
    assert alive == [3, 3, 1, 2]  # each is tried out beside the two old ones, and copied when they are gone
    assert_identical(snapshot(stepper), before)


def test_a_model_that_refuses_its_weights_leaves_the_old_state(tmp_path):
    model, stepper = trained(4)
    surestep.save(tmp_path / "run.pt", stepper)
    stepper.step(model(3, b=4))
    before = snapshot(stepper)
    model.register_load_state_dict_pre_hook(lambda *_: [][0])
    with pytest.raises(surestep.CheckpointError):
        surestep.load(tmp_path / "run.pt", stepper)
    assert_identical(snapshot(stepper), before)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_what_has_been_copied_from_the_file_is_no_longer_resident(tmp_path):
    path, (model, stepper), kilobytes = tmp_path / "run.pt", trained(1 << 19), []
    mounts = (line.split()[1:3] for line in Path("/proc/mounts").read_text().splitlines())
    if max((at, kind) for at, kind in mounts if path.is_relative_to(at))[1] == "tmpfs":
        pytest.skip("a file in memory has nowhere to be paged out to")

    def note(*_):
        mapping = Path("/proc/self/smaps").read_text().partition(str(path))[2]
        kilobytes.append(int(mapping.partition("Rss:")[2].split()[0]))

    surestep.save(path, stepper)
    saved = model.b.detach().clone()
    model.b.data.zero_()
    model.register_load_state_dict_post_hook(note)
    surestep.load(path, stepper)
    assert kilobytes[0] * 1024 < path.stat().st_size / 2
    assert torch.equal(model.b, saved)


def test_running_out_of_memory_at_the_end_tears_every_stepper_until_a_load_succeeds(tmp_path, monkeypatch):
    steppers = [trained(4)[1], trained(4)[1]]
    surestep.save(tmp_path / "run.pt", steppers)
    before, converted = list(map(snapshot, steppers)), storage.converted

    def failing(*arguments, **options):
        if not any(steppers[1].optimizers[0].state.values()):  # the old state is gone
            raise MemoryError
        return converted(*arguments, **options)

    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(storage, "converted", failing)
        surestep.load(tmp_path / "run.pt", steppers)
    for stepper in steppers:
        with pytest.raises(RuntimeError, match=r"a load was stopped half-way by MemoryError.* torn"):
            surestep.save(tmp_path / "run.pt", stepper)
    surestep.load(tmp_path / "run.pt", steppers)
    assert_identical(list(map(snapshot, steppers)), before)
    surestep.save(tmp_path / "run.pt", steppers)
