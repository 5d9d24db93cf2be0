"""The demo under torchrun."""

import json
import os
import socket
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from surestep.cli import app
from tests.support.ranks import LOOPBACK


def torchrun(*options):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    done = subprocess.run(
        [sys.executable, *launcher.split(), "-m", "surestep", "demo", "--steps", "4", *options],
        env={**os.environ, "GLOO_SOCKET_IFNAME": LOOPBACK, "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def reports(output):
    return [json.loads(line) for line in output.splitlines()]


@pytest.mark.slow
def test_two_ranks_train_as_one_process_with_twice_the_window_and_only_one_prints(tmp_path):
    options = "--precision", "fp32", "--checkpoint", str(tmp_path / "run")
    alone = CliRunner().invoke(app, ["demo", "--steps", "4", "--accumulate", "4", "--json", *options[:2]])
    for found, expected in zip(reports(torchrun("--json", *options)), reports(alone.stdout), strict=True):
        assert found["weight"] == expected["weight"]
        assert found["loss"] == pytest.approx(expected["loss"], rel=1e-4)
    shown = torchrun("--engine", "fsdp2", *options, "--steps", "6")
    for part in ("2 under fsdp2", "at update 4", "6 applied", "What it writes now"):
        assert shown.count(part) == 1


@pytest.mark.parametrize(("engine", "advice"), [("ddp", "torchrun"), ("zero", "ddp or fsdp2")])
def test_an_engine_that_cannot_run_is_refused(engine, advice):
    result = CliRunner().invoke(app, ["demo", "--engine", engine])
    assert result.exit_code == 2 and advice in result.stderr
