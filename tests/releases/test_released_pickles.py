"""What a release pickled opens, and goes on as the original did in that release."""

import json

import pytest
import torch
from released_pickles import CASES
from released_runs import assert_kept, plain, stored

import surestep
from surestep.integrations import apex, fairseq

PUBLIC = {
    name: getattr(module, name)
    for module in (surestep, surestep.groups, apex.optimizers, apex.parallel, fairseq)
    for name in module.__all__
}


def marked(param):
    marks = [pytest.mark.slow] if CASES[param.values[0].stem].host else []
    return pytest.param(*param.values, id=param.id, marks=marks)


@pytest.mark.parametrize("path", [marked(param) for param in stored("pickles/*.pt")])
def test_a_pickle_goes_on(path, monkeypatch):
    monkeypatch.setenv("SURESTEP_BACKEND", "cpu")
    case = CASES[path.stem]
    if case.host:
        pytest.importorskip(case.host)
    value = torch.load(path, weights_only=False)
    for each in value if isinstance(value, tuple) else [value]:
        assert type(each) is PUBLIC.get(type(each).__name__, type(each)), "it is not of the public class"
    assert_kept(plain(case.use(value)), json.loads(path.with_suffix(".json").read_text()))
