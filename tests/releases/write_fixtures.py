"""Writes `data/VERSION/`, which every later release is tested against.

    python tests/releases/write_fixtures.py VERSION [PART ...]

Run it once, with that release on the path. Never remake what a release wrote: a test that fails on it has
found something that breaks for users.
"""

import json
import os
import sys
from pathlib import Path

import released_checkpoints as checkpoints
import released_signatures as signatures
import torch
from released_pickles import CASES, fairseq_goes_on, fairseq_trained, fit, lightning_plugin
from released_runs import DATA, LAYOUTS, RULES, assert_kept, bits, plain

import surestep


def dump(path, value):
    path.write_text(json.dumps(value, separators=(",", ":")) + "\n")


def dump_lines(path, entries):
    """One entry on each line."""
    lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
    path.write_text(f"{{\n{lines}\n}}\n")


def pin(path, saved, go_on):
    """Store an object, and beside it what the original goes on to give."""
    path.parent.mkdir(exist_ok=True)
    torch.save(saved, path)
    dump(path.with_suffix(".json"), plain(go_on()))


def write_pickles(folder):
    for name, case in CASES.items():
        value = case.make()
        pin(folder / "pickles" / f"{name}.pt", value, lambda case=case, value=value: case.use(value))


def write_states(folder):
    for name in checkpoints.STEPPERS:
        saved, *run = checkpoints.save_stepper(name)
        pin(folder / "steppers" / f"{name}.pt", saved, lambda run=run: checkpoints.feed(*run, range(3, 8)))
    for name in "adam", "sgd", "nag":
        optimizer = fairseq_trained(name)
        saved = {"weights": optimizer.params, "optimizer": optimizer.state_dict()}
        pin(folder / "fairseq" / f"{name}.pt", saved, lambda optimizer=optimizer: fairseq_goes_on(optimizer))


def write_lightning(folder):
    fit(lightning_plugin(), 1).save_checkpoint(folder / "lightning.ckpt", weights_only=False)
    expected = checkpoints.lightning_run()
    assert_kept(checkpoints.lightning_run(folder / "lightning.ckpt"), expected)
    dump(folder / "lightning.json", expected)


def write_folders(folder):
    sys.path.append(str(Path(__file__).parents[2]))
    from tests.support import ranks

    (parent := folder / "ranks").mkdir(exist_ok=True)
    for name in checkpoints.FOLDERS:
        dump(parent / f"{name}.json", ranks.call(2, checkpoints.save_folder, parent=parent, name=name))


def write_signatures(folder):
    entries = {
        f"{module}:{name}": value
        for module in signatures.MODULES
        for name, value in signatures.exports(module).items()
    }
    dump_lines(folder / "signatures.json", entries | {"commands": signatures.commands()})


def write_bits(folder):
    dump_lines(folder / "bits.json", {f"{r} {each}": bits(r, each) for each in LAYOUTS for r in RULES})


PARTS = {name.removeprefix("write_"): part for name, part in globals().items() if name.startswith("write_")}

if __name__ == "__main__":
    os.environ["SURESTEP_BACKEND"] = "cpu"
    version, *parts = sys.argv[1:]
    print(f"writing {version} with {surestep.__file__}")
    (DATA / version).mkdir(parents=True, exist_ok=True)
    for part in parts or PARTS:
        PARTS[part]((DATA / version).resolve())
