"""A load gets one whole checkpoint, whenever another process's save lands."""

import pytest
import torch
from torch import nn

import surestep
from surestep.checkpoint import archive, folder


def build():
    model = nn.Linear(8, 8)
    return model, surestep.Stepper(model, surestep.AdamW(model.parameters()))


def save(path, number):
    model, stepper = build()
    nn.init.constant_(model.weight, number)
    surestep.save(path, stepper, extra=[number] * number)  # of another length each time


def save_during(monkeypatch, path, owner, name, calls):
    """Let a save land before some of the calls of a function."""
    function, seen, saving = getattr(owner, name), [], []

    def late(*arguments, **options):
        if not saving:
            seen.append(name)
            if len(seen) in calls:
                saving.append(True)
                save(path, 2)
                saving.clear()
        return function(*arguments, **options)

    monkeypatch.setattr(owner, name, late)


@pytest.mark.parametrize(
    ("owner", "name", "call"),
    [
        (archive, "loads", 1),
        (torch.UntypedStorage, "from_file", 1),
        (folder, "_manifests", 1),
        (folder, "_checksum", 1),
        (folder, "fill", 1),
        (folder, "fill", 2),
    ],
)
def test_a_load_that_a_save_overtakes_gets_the_new_checkpoint(owner, name, call, tmp_path, monkeypatch):
    path = tmp_path / "latest"
    if owner is folder:
        (path / f"surestep-{'0' * 16}").mkdir(parents=True)  # one process keeps to a folder that it finds
    save(path, 1)
    save_during(monkeypatch, path, owner, name, {call})
    model, stepper = build()
    assert surestep.load(path, stepper) == [2, 2]
    assert model.weight.eq(2).all()


def test_a_load_that_is_always_overtaken_gives_up_and_changes_nothing(tmp_path, monkeypatch):
    save(path := tmp_path / "latest", 1)
    save_during(monkeypatch, path, archive, "loads", range(99))
    model, stepper = build()
    with pytest.raises(surestep.CheckpointError, match="replaced during each"):
        surestep.load(path, stepper)
    assert model.weight.abs().max() < 1
