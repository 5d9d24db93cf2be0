"""The `cpu` back end gives the bits that a release gave. Its kernels fuse and reorder nothing, on any CPU.

An x86 CPU without F16C leaves fp16 to the reference back end, whose bits differ.
"""

import json

import pytest
from released_runs import LAYOUTS, bits, stored


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("path", stored("bits.json"))
def test_updates_keep_their_bits(path, layout, monkeypatch):
    monkeypatch.setenv("SURESTEP_BACKEND", "cpu")
    expected = {key: each for key, each in json.loads(path.read_text()).items() if key.split()[1] == layout}
    assert {key: bits(*key.split()) for key in expected} == expected
