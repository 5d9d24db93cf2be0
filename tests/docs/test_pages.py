import inspect
import re
import subprocess
import sys
import warnings
from operator import attrgetter

import pytest
import torch

import surestep
from tests.support.pages import DOCS, examples
from tests.support.processes import ROOT

PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md")), *sorted(DOCS.glob("reference/*.md"))]
TRAINERS = sorted((DOCS / "trainers").glob("*.md"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        warnings.filterwarnings("ignore", module="torchdata")  # it calls a function that torch has deprecated
        exec(compile(examples(page), str(page), "exec"), {"__name__": "example"})


@pytest.mark.slow
@pytest.mark.parametrize("page", TRAINERS, ids=lambda page: page.name)
def test_the_trainers_examples_run(page, tmp_path):
    """Each in a process of its own, since an integration registers itself with its trainer."""
    script = tmp_path / "example.py"
    script.write_text(examples(page), encoding="utf-8")
    done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES + TRAINERS, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for path, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if heading:
            titles = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


def test_the_reference_has_every_public_name_with_its_real_arguments():
    def arguments(function):
        return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]

    page = (DOCS / "api.md").read_text(encoding="utf-8").partition("## Commands")[0]
    rows = dict(re.findall(r"^\| \[`([\w.]+)`\]\S+ \| (?:`\((.*)\)`)?", page, re.MULTILINE))
    public = {*surestep.__all__, *(f"groups.{name}" for name in surestep.groups.__all__)}
    assert rows.keys() == public - {"groups"}
    for name, listed in rows.items():
        if listed:
            assert arguments(eval(f"lambda {listed}: None", {"torch": torch})) == arguments(
                attrgetter(name)(surestep)
            ), name
