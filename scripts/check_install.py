"""Install surestep alone in a new environment outside the checkout, and use it from there.

python scripts/check_install.py                 builds the wheel into dist/, and installs that
python scripts/check_install.py git+file://...  installs whatever pip is given instead
"""

import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

# Nothing but the declared dependencies is there, so each of these has to say which extra it needs.
HOSTS_ARE_NAMED = """
import importlib
for host in "lightning", "mmcv", "mmengine", "modelscope", "transformers":
    try:
        importlib.import_module(f"surestep.integrations.{host}")
    except ImportError as error:
        assert f"[{host}]" in str(error), error
    else:
        raise AssertionError(f"{host} was found")
import surestep.integrations.apex, surestep.integrations.fairseq
"""


def main():
    with tempfile.TemporaryDirectory() as folder:
        venv.create(folder, with_pip=True)

        def run(program, *arguments):
            subprocess.run([Path(folder, "bin", program), *arguments], cwd=folder, check=True)

        if not (sources := sys.argv[1:]):
            run("pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", ROOT / "dist", ROOT)
            sources = [max((ROOT / "dist").glob("surestep-*.whl"), key=lambda path: path.stat().st_mtime)]
        run("pip", "install", "--quiet", "--no-compile", *sources)
        run("surestep", "demo", "--steps", "100", "--checkpoint", "run.pt", "--record", "run.jsonl")
        run("surestep", "inspect", "run.pt")
        run("python", "-c", HOSTS_ARE_NAMED)
        run("pip", "install", "--quiet", "--no-compile", "plotly")
        run("surestep", "report", "run.jsonl")


if __name__ == "__main__":
    main()
