"""Run every check that needs a GPU, go on past failures, and print one table. It installs nothing.

It needs torch, Triton, NumPy and pytest. With `--device cpu` it rehearses, on the stand-in for a GPU.

A check is a pytest test. Each file gets a process, which is replaced if a check hangs, crashes or breaks the
CUDA context. The timings come last, and run alone.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TIMINGS = ROOT / "scripts" / "gpu_timings.py"
SHARDS = {"test_gpu.py": 4}  # processes for a file that compiles many kernels
CHECKS_SHARE = 0.6  # of the time; the timings get the rest
RESERVE = 10  # seconds, for stopping and for the table

interrupted = threading.Event()  # Ctrl-C ends the jobs, and the table is still printed


def usual_files():
    kernels = [path for path in ROOT.glob("tests/*/test_gpu*.py") if path.name != "test_gpu_compiled.py"]
    return [*sorted(ROOT.glob("tests/card/test_*.py")), *sorted(kernels), TIMINGS]


class Log:
    """What has become of each check of one job. It is a file, so that it outlasts a crash."""

    def __init__(self, path):
        self.path = Path(path)
        self.path.touch()

    def note(self, check, outcome, why=""):
        with self.path.open("a") as file:
            print(json.dumps([check, outcome, why, time.time()]), file=file)

    def read(self):
        """For each check: its latest outcome, the reason, and the seconds that it has taken."""
        found, starts = {}, {}
        for line in self.path.read_text().split("\n")[:-1]:
            check, outcome, why, when = json.loads(line)
            if outcome == "running":
                starts[check], when = when, time.time()
            found[check] = outcome, why, when - starts.get(check, when)
        return found


class Worker:
    """The pytest plugin of a job's process. It takes up the job where the last process left it."""

    def __init__(self, log, shard, shards):
        self.log, self.own, self.result = log, slice(shard, None, shards), None

    def pytest_collectreport(self, report):
        if not report.passed:
            self.log.note("import", report.outcome, self._why(report))

    def pytest_collection_finish(self, session):
        known = self.log.read()
        session.items[:] = [
            i for i in session.items[self.own] if known.get(i.name, ["not run"])[0] == "not run"
        ]
        for item in session.items:
            self.log.note(item.name, "not run", "out of time")

    def pytest_runtest_logstart(self, location):
        self.result = "passed", ""
        self.log.note(location[2], "running")

    def pytest_runtest_logreport(self, report):
        if not report.passed and self.result[0] != "failed":
            self.result = report.outcome, self._why(report)

    def pytest_runtest_logfinish(self, location):
        self.log.note(location[2], *self.result)
        torch = sys.modules.get("torch")
        if self.result[0] == "failed" and torch and torch.cuda.is_initialized():
            torch.cuda.synchronize()  # after an illegal access this raises, and a new process goes on

    @staticmethod
    def _why(report):
        return report.longrepr[2].removeprefix("Skipped: ") if report.skipped else report.longreprtext


def work(file, log, shard, shards):
    import pytest

    options = ["-s", "--tb=short", "-p", "no:cacheprovider", "--no-header", "--no-summary", "-qq"]
    pytest.main([file, *options], plugins=[Worker(Log(log), int(shard), int(shards))])


def run_job(job, folder, limit, deadline):
    """Returns the outcomes of a file's checks, or of a shard of them, and what they printed."""
    file, shard, shards = job
    log = Log(Path(tempfile.mkdtemp(dir=folder), "log"))
    output = log.path.with_name("output")
    output.touch()
    command = [sys.executable, "-u", __file__, "--work", *map(str, (file, log.path, shard, shards))]

    def those(outcome):
        return {check: seconds for check, (found, _, seconds) in log.read().items() if found == outcome}

    def in_time():
        return time.monotonic() < deadline and not interrupted.is_set()

    left = None
    while in_time():
        with output.open("a") as sink:
            process = subprocess.Popen(command, cwd=ROOT, stdout=sink, stderr=sink, start_new_session=True)
        try:
            while (status := process.poll()) is None and in_time():
                if max(those("running").values(), default=0) > limit:
                    break
                time.sleep(0.1)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with any ranks that it has started
            process.wait()
        last_words = output.read_text(errors="replace")[-1500:]
        cause = "stopped at its time limit" if status is None else f"its process ended with status {status}"
        for check in those("running") if log.read() else ["import"]:
            log.note(check, "failed", f"{last_words}\n{cause}")
        before, left = left, len(those("not run"))
        if left in (0, before):
            break
    return log.read() or {"import": ("not run", "out of time", 0)}, output.read_text(errors="replace")


def row_of(file, check):
    """The kernels' many tests have one row for each file."""
    area = file.stem.removeprefix("test_").removeprefix("gpu_")
    if file.name.startswith("test_gpu"):
        return f"{file.parent.name}: {file.name}"
    return f"{area}: {check.partition('[')[0].removeprefix('test_').replace('_', ' ')}"


def show(rows):
    """Prints the first failure of each row, then the table. Returns whether all that could run passed."""
    lines, good = [f"{'check':58}{'result':9}{'cases':>7}{'s':>5}  note"], True
    for name, cases in rows.items():
        counts = Counter(outcome for _, outcome, _, _ in cases)
        result = next(each for each in ("failed", "not run", "passed", "skipped") if counts[each])
        good &= result in ("passed", "skipped")
        check, why = next((check, why) for check, outcome, why, _ in cases if outcome == result)
        if result == "failed":
            print(f"\n--- {name}, in {check}", *why.splitlines()[-25:], sep="\n")
        errors = [line[1:] for line in why.splitlines() if line.startswith("E ")]
        note = next(iter(errors or why.strip().splitlines()[-1:]), "").strip()[:70]
        note = note or (f"{counts['skipped']} skipped" if counts["skipped"] else "")
        share, seconds = f"{counts['passed']}/{len(cases)}", sum(case[-1] for case in cases)
        lines.append(f"{name:58}{result:9}{share:>7}{seconds:5.0f}  {note}".rstrip())
    print("", *lines, sep="\n")
    return good


def prepare(device):
    """Sets the jobs' environment. Returns why they cannot run, or None."""
    paths = [str(ROOT / "src"), str(ROOT), os.environ.get("PYTHONPATH")]
    os.environ.update(
        PYTHONPATH=os.pathsep.join(filter(None, paths)),
        PYTEST_DISABLE_PLUGIN_AUTOLOAD="1",
        SURESTEP_TEST_DEVICE=device,
        HF_HUB_OFFLINE="1",
    )
    if device == "cpu":
        return None
    os.environ["SURESTEP_BACKEND"] = "gpu"  # a fallback must not pass for the real thing
    look = "import torch; print(torch.cuda.get_device_name(), 'with torch', torch.__version__)"
    if subprocess.run([sys.executable, "-c", look], stderr=subprocess.DEVNULL, timeout=120).returncode:
        return "this Python has no torch that sees a GPU; `--device cpu` rehearses the checks without one"
    return None


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("files", nargs="*", type=Path, help="only the checks in these")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--minutes", type=float, default=8, help="for everything (default: 8)")
    parser.add_argument("--limit", type=float, default=120, help="seconds for one check (default: 120)")
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count(), 12), help="processes at a time")
    options, start = parser.parse_args(), time.monotonic()
    if obstacle := prepare(options.device):
        return obstacle
    files, seconds = (
        [file.resolve() for file in options.files] or usual_files(),
        60 * options.minutes - RESERVE,
    )
    shards = {file: min(SHARDS.get(file.name, 1), options.jobs) for file in files}
    jobs = [(file, shard, count) for file, count in shards.items() for shard in range(count)]
    checks, timings = ([job for job in jobs if (job[0] == TIMINGS) == timed] for timed in (False, True))
    rows = defaultdict(list)
    signal.signal(signal.SIGINT, lambda *_: interrupted.set())
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(options.jobs) as pool:
        for phase, share in (checks, CHECKS_SHARE if timings else 1), (timings, 1):
            runs = [
                pool.submit(run_job, job, folder, options.limit, start + share * seconds) for job in phase
            ]
            for (file, *_), run in zip(phase, runs, strict=True):
                outcomes, printed = run.result()
                print(printed if file == TIMINGS else f"{file.name} has ended", flush=True)
                for check, outcome in outcomes.items():
                    rows[row_of(file, check)].append((check, *outcome))
    good = show(rows)
    verdict = "no check failed" if good else "FAILED"
    print(f"\n{verdict} on {options.device}, in {time.monotonic() - start:.0f} s")
    return int(not good)


if __name__ == "__main__":
    sys.exit(work(*sys.argv[2:]) if sys.argv[1:2] == ["--work"] else main())
