"""The Python in the docs."""

import re

from tests.support.processes import ROOT

DOCS = ROOT / "docs"


def examples(page):
    """The page with all but its Python blanked, so that a traceback has the page's lines."""
    text, code = page.read_text(encoding="utf-8"), ""
    for block in re.finditer(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        code += "\n" * (text.count("\n", 0, block.start(1)) - code.count("\n")) + block[1]
    return code
