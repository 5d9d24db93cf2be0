"""What recording costs the demo, and how a page copes with a million updates."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

from surestep import Recorder
from surestep.cli.demo.data import Corpus
from surestep.cli.demo.hardware import fast_precision
from surestep.cli.demo.model import ByteTransformer
from surestep.cli.demo.text import python_manual
from surestep.cli.demo.training import make_stepper, train

UPDATES, PARAMETERS, EVERY = 1_000_000, 300, 50


def cost(path, steps=500):
    """The recorder's own time is added up, since two whole runs differ by more than it takes."""
    spent = []

    class Timed(Recorder):
        def _watch(self, update):
            start = time.perf_counter()
            super()._watch(update)
            spent.append(time.perf_counter() - start)

    precision, model = fast_precision(torch.device("cpu")), ByteTransformer()
    stepper = make_stepper(model, steps=steps, precision=precision, accumulate=2)
    with Timed(stepper, path):
        reports = train(model, stepper, Corpus(python_manual().lines), steps)
        next(reports)  # compiles
        start = time.perf_counter()
        list(reports)
        total = time.perf_counter() - start
    own, samples = sum(spent[1:]), spent[EVERY - 1 :: EVERY]
    print(f"the demo in {precision}: {total:.1f} s, of which the recorder took {own / total:.2%}")
    print(f"an update: {np.median(spent) * 1e3:.2f} ms; with a sample: {np.median(samples) * 1e3:.1f} ms")


def invent(path):
    """A recording of noise, in which one window in a hundred overflows."""
    random = np.random.default_rng(0)
    names = [f"model.layers.{n // 10}.block.part_{n % 10}.weight" for n in range(PARAMETERS)]
    levels = random.lognormal(-4, 1, PARAMETERS)
    columns = [[float(f"{v:.4g}") for v in levels * random.lognormal(0, 0.3, PARAMETERS)] for _ in range(97)]
    usual = {"kind": "update", "applied": True, "culprits": [], "reason": None, "weight": 4096.0}
    usual |= {"micro_batches": 8, "loss_scale": 65536.0, "replays": 0, "clip_norm": 1.0}
    skip = {"applied": False, "grad_norm": None, "culprits": names[:3], "reason": "gradient"}

    def lines():
        yield {"kind": "surestep.Recorder", "format": 1}
        yield {"kind": "parameters", "names": names, "fp16": True}
        for n, noise in enumerate(random.lognormal(0, 0.1, UPDATES).tolist(), 1):
            rates = [3e-4 * (1 - n / UPDATES)] * 2
            line = usual | {"updates": n, "loss": noise * 9 * n**-0.1, "grad_norm": noise / 2, "lr": rates}
            if n % 100 == 0:
                yield line | skip | {"updates": n - 1}
            yield line
            if n % EVERY == 0:
                keys = "grad_norm", "weight_norm", "zero", "tiny", "huge"
                yield {"kind": "sample", "updates": n} | {
                    k: columns[(n + i) % 97] for i, k in enumerate(keys)
                }

    with path.open("w") as file:
        file.writelines(json.dumps(line, separators=(",", ":")) + "\n" for line in lines())


def page(path):
    invent(path)
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "surestep", "report", path], check=True, stdout=subprocess.DEVNULL)
    seconds = time.perf_counter() - start
    read, written = (each.stat().st_size / 1e6 for each in (path, path.with_suffix(".html")))
    print(
        f"{UPDATES:,} updates, {PARAMETERS} parameters: {read:.0f} MB to {written:.1f} MB in {seconds:.1f} s"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        cost(Path(folder, "demo.jsonl"))
        page(Path(folder, "long.jsonl"))
