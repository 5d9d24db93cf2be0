"""The same small cases in torch's recipe, Accelerate, Lightning, mmengine, Transformers and surestep.

`python benchmarks/peers.py` prints the table. Each case trains one weight with plain SGD at rate 1, so its
right answer is worked out by hand. `peer_loops.py` has the loops.
"""

import argparse
import logging
import math
import tempfile
import warnings
from contextlib import redirect_stdout
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

from peer_loops import LOOPS


class Case(NamedTuple):
    batches: list[list[float]]  # the gradient of each token of each micro-batch
    right: float
    window: int = 1
    precision: str = "fp32"
    start: float = 0.0
    decay: float = 1.0  # of the rate, at each step of the scheduler
    save_after: int = 0  # micro-batches; a second run then resumes from there


OVERFLOW = 1e36  # finite until it is scaled
SMALL = [[2**-10]] * 64

CASES = {
    "equal micro-batches": Case([[1], [3]], -2, window=2),
    "unequal tokens": Case([[4], [0, 0, 0]], -1, window=2),
    "last short window": Case([[1]] * 5, -3, window=2),
    "resume between windows": Case([[1], [1], [2], [4]], -4, window=2, save_after=2),
    "resume inside a window": Case([[1], [1], [2], [4]], -4, window=2, save_after=3),
    "a NaN batch, fp16": Case([[1], [math.nan], [1]], -2, precision="fp16-mixed"),
    "a NaN batch, fp32": Case([[1], [math.nan], [1]], -2),
    "the scheduler after a skip": Case([[1], [OVERFLOW], [1]], -1.5, precision="fp16-mixed", decay=0.5),
    "small updates, bf16 autocast": Case(SMALL, 0.9375, precision="bf16-mixed", start=1.0),
    "small updates, bf16 weights": Case(SMALL, 0.9375, precision="bf16-true", start=1.0),
}


def answer(loop, case):
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(None):
        found = loop(case, Path(folder), resume=False)
        return loop(case, Path(folder), resume=True) if case.save_after else found


def cell(found, case):
    return "right" if math.isclose(found, case.right, rel_tol=1e-6) else f"{found:g}".replace("nan", "NaN")


def table(peers):
    lines = [f"| case | answer | {' | '.join(peers)} |", "|---" * (2 + len(peers)) + "|"]
    for name, case in CASES.items():
        cells = [cell(answer(LOOPS[peer], case), case) for peer in peers]
        lines.append(f"| {name} | {case.right:g} | {' | '.join(cells)} |")
    return "\n".join(lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", action="append", choices=LOOPS, help="only this one; may be repeated")
    peers = parser.parse_args().peer
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    print(table(peers or list(LOOPS)))
    if not peers:
        packages = "torch", "accelerate", "lightning", "mmengine", "transformers"
        print("\n" + ", ".join(f"{name} {version(name)}" for name in packages))


if __name__ == "__main__":
    main()
