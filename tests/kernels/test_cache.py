"""The CPU kernels' disk cache, seen from new processes that run a copy of the package."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import surestep
from tests.support.processes import python

pytestmark = pytest.mark.slow

SCRIPT = """
import torch
from numba.core import event
from surestep.optim.fused import Fused

class Mine(Fused):
    @staticmethod
    def update(weight, gradient, state, group, step):
        return weight - {factor} * group["lr"] * gradient

param = torch.nn.Parameter(torch.zeros(3))
param.grad = torch.ones(3)
with event.install_recorder("numba:run_pass") as passes:
    Mine([param], dict(lr=1.0, master="fp32", moments="fp32")).step()
print(param[0].item(), "compiled" if passes.buffer else "cached")
"""


@pytest.fixture
def kernels(tmp_path):
    ignore = shutil.ignore_patterns("__pycache__")
    return shutil.copytree(Path(surestep.__file__).parent, tmp_path / "surestep", ignore=ignore) / "kernels"


@pytest.fixture
def step(kernels, tmp_path):
    """Steps a rule that has no source file. Returns the new weight, and whether anything was compiled."""
    home = str(tmp_path / "home")
    environment = {"SURESTEP_BACKEND": "cpu", "NUMBA_CACHE_DIR": "", "HOME": home, "XDG_CACHE_HOME": home}
    return lambda factor=1: python("-c", SCRIPT.format(factor=factor), cwd=tmp_path, **environment).strip()


def test_a_new_process_compiles_nothing_until_the_rule_or_a_kernels_source_is_edited(kernels, step):
    assert [step(), step(factor=2), step()] == ["-1.0 compiled", "-2.0 compiled", "-1.0 cached"]
    lanes = kernels / "cpu" / "lanes.py"  # Numba itself watches only programs.py
    lanes.write_text(lanes.read_text().replace("(operator.sub, _B.fsub)", "(operator.sub, _B.fadd)"))
    assert step() == "1.0 compiled"


def test_the_cache_key_covers_every_file_of_the_kernels(kernels, monkeypatch):
    from surestep.kernels.cpu import compiler

    monkeypatch.setattr(compiler, "__file__", str(kernels / "cpu" / "compiler.py"))
    (kernels / "new" / "deeper").mkdir(parents=True)
    (kernels / "new" / "deeper" / "module.py").touch()
    sources, keys = list(kernels.rglob("*.py")), set()
    for source in sources:
        source.write_bytes(source.read_bytes() + b"\n")
        keys.add(compiler._fingerprint.__wrapped__())
    assert len(keys) == len(sources)


def test_ranks_may_fill_the_cache_at_once(step):
    with ThreadPoolExecutor(3) as pool:
        assert [line.split()[0] for line in pool.map(step, [1, 1, 2])] == ["-1.0", "-1.0", "-2.0"]
    assert [step(1), step(2)] == ["-1.0 cached", "-2.0 cached"]


def test_a_read_only_install_caches_in_the_users_folder(kernels, step, tmp_path):
    for package in list(kernels.parent.rglob("__init__.py")):
        (package.parent / "__pycache__").touch()  # a file in the folder's place stops even root
    before = set(kernels.parent.rglob("*"))
    assert [step(), step()] == ["-1.0 compiled", "-1.0 cached"]
    assert set(kernels.parent.rglob("*")) == before
    assert list((tmp_path / "home").rglob("*.nbc"))
