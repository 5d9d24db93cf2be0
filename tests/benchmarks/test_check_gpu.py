"""The script behind `make gpu` goes on past whatever a check does."""

import subprocess
import sys

import pytest

from tests.support.processes import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform == "win32", reason="needs process groups")]

CHECKS = """
import os, time, pytest
def test_fails(): assert 1 + 1 == 3, "arithmetic"
def test_crashes(): os._exit(9)
def test_hangs(): time.sleep(600)
def test_lacks_a_package(): pytest.importorskip("not_installed")
@pytest.mark.parametrize("n", [1, 2])
def test_passes(n): pass
"""


def table(*files):
    command = [sys.executable, ROOT / "scripts" / "check_gpu.py", "--device", "cpu", "--limit", "5", *files]
    done = subprocess.run(command, capture_output=True, text=True)
    rows = done.stdout.rpartition("  note\n")[2].splitlines()[:-2]
    return done.returncode, {
        row[:58].strip(): (row[58:67].strip(), row[67:74].strip(), row[81:]) for row in rows
    }


def test_every_outcome_has_its_row(tmp_path):
    (tmp_path / "test_a.py").write_text(CHECKS)
    (tmp_path / "test_b.py").write_text("raise OSError('no driver')")
    status, rows = table(tmp_path / "test_a.py", tmp_path / "test_b.py")
    assert rows.pop("a: lacks a package")[:2] == ("skipped", "0/1")
    assert status == 1
    assert rows == {
        "a: fails": ("failed", "0/1", "AssertionError: arithmetic"),
        "a: crashes": ("failed", "0/1", "its process ended with status 9"),
        "a: hangs": ("failed", "0/1", "stopped at its time limit"),
        "a: passes": ("passed", "2/2", ""),
        "b: import": ("failed", "0/1", "OSError: no driver"),
    }


def test_a_skip_is_no_failure_but_running_out_of_time_is(tmp_path):
    (tmp_path / "test_a.py").write_text("import pytest; pytest.importorskip('not_installed')")
    assert table(tmp_path / "test_a.py")[0] == 0
    assert table(tmp_path / "test_a.py", "--minutes", "0") == (
        1,
        {"a: import": ("not run", "0/1", "out of time")},
    )
