"""Every call that a release accepted is still accepted, and means the same."""

import json

import pytest
from released_runs import stored
from released_signatures import HOSTS, MODULES, breaks, commands, exports


def host_of(module):
    return last if (last := module.rpartition(".")[2]) in HOSTS else None


@pytest.mark.parametrize(
    "module", [pytest.param(name, marks=[pytest.mark.slow] if host_of(name) else []) for name in MODULES]
)
@pytest.mark.parametrize("path", stored("signatures.json"))
def test_public_names_keep_their_signatures(path, module):
    if host := host_of(module):
        pytest.importorskip(host)
    entries = json.loads(path.read_text()).items()
    old = {key.partition(":")[2]: value for key, value in entries if key.partition(":")[0] == module}
    assert list(breaks(old, exports(module, inherited=True), module)) == []


@pytest.mark.parametrize("path", stored("signatures.json"))
def test_commands_keep_their_flags(path):
    assert list(breaks(json.loads(path.read_text())["commands"], commands())) == []


A, B, C = "POSITIONAL_OR_KEYWORD a", "POSITIONAL_OR_KEYWORD b=1", "KEYWORD_ONLY c=2"


@pytest.mark.parametrize(
    ("new", "allowed"),
    [
        ([A, B, "**"], True),
        ([A, B, C, "**"], True),
        ([f"{A}=0", B, "**"], True),
        ([A, B, "KEYWORD_ONLY c", "**"], False),
        ([A, B], False),
        ([A, "**"], False),
        ([B, A, "**"], False),
        ([A, "KEYWORD_ONLY b=1", "**"], False),
        ([A, "POSITIONAL_OR_KEYWORD b=2", "**"], False),
        ([A, "POSITIONAL_OR_KEYWORD renamed=1", "**"], False),
    ],
)
def test_only_additions_are_allowed(new, allowed):
    found = breaks({"f": {"parameters": [A, B, "**"]}}, {"f": {"parameters": new}, "added": {}})
    assert any(found) != allowed
