"""`python -m surestep.integrations.apex train.py ARGS` runs a script after `install()`."""

from __future__ import annotations

import runpy
import sys
from itertools import takewhile
from pathlib import Path

from surestep.integrations.apex import install

_USAGE = "usage: python -m surestep.integrations.apex SCRIPT [ARGS ...]"


def main(arguments: list[str]) -> None:
    # torch.distributed.launch puts this option before all the others. It is the script's.
    rank = list(takewhile(lambda each: each.startswith(("--local-rank=", "--local_rank=")), arguments))
    script, *rest = arguments[len(rank) :] or [""]
    if script in ("-h", "--help"):
        print(f"{_USAGE}\n\nRuns SCRIPT as Python would, but `import apex` finds surestep's.")
        return
    if not Path(script).is_file():
        sys.exit(f"{script}: no such file\n{_USAGE}" if script else _USAGE)
    sys.argv = [script, *rank, *rest]
    if not getattr(sys.flags, "safe_path", False):  # `-m` put the working folder where the script's belongs
        sys.path[0] = str(Path(script).resolve().parent)
    install()
    runpy.run_path(script, run_name="__main__")


if __name__ == "__main__":
    main(sys.argv[1:])
