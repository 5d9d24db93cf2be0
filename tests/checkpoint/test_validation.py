"""The check of a loaded record, which needs no package but torch's."""

import math
from typing import Annotated

import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from typing_extensions import NotRequired, TypedDict

from surestep.checkpoint import schema
from surestep.checkpoint.validation import faults
from tests.support.processes import python


class Ours(TypedDict):
    a: schema.Natural
    b: NotRequired[schema.Positive | None]
    c: NotRequired[dict[str, list[bool]]]


class Theirs(TypedDict):
    a: Annotated[int, pydantic.Field(ge=1)]
    b: NotRequired[Annotated[float, pydantic.Field(gt=0, allow_inf_nan=False)] | None]
    c: NotRequired[dict[str, list[bool]]]


THEIRS = pydantic.TypeAdapter(Theirs)
scalars = st.sampled_from([None, True, 0, 1, -1, 0.5, 1.0, math.inf, math.nan, "1", (), []])
tables = st.dictionaries(st.sampled_from(["k", 1]), scalars | st.lists(scalars, max_size=1))
records = st.fixed_dictionaries(
    {}, optional={"a": st.just(1) | scalars, "b": scalars, "c": tables, "d": scalars}
)


@settings(max_examples=300)
@given(records | scalars)
def test_it_accepts_what_pydantic_does_in_strict_mode(record):
    try:
        THEIRS.validate_python(record, strict=True)
    except pydantic.ValidationError:
        assert list(faults(record, Ours))
    else:
        assert not list(faults(record, Ours))


def test_a_fault_is_named_with_its_place():
    assert list(faults({"b": 0, "c": {"k": [1]}}, Ours)) == [
        (("a",), "missing"),
        (("b",), "must be above 0 and below inf"),
        (("c", "k", 0), "must be of type bool, not int"),
    ]


@pytest.mark.slow
def test_a_run_is_recorded_saved_and_resumed_without_the_packages_of_configs_and_commands(tmp_path):
    program = """
import sys
sys.modules.update(dict.fromkeys(["pydantic", "ruamel", "chardet", "typer", "rich"]))
import surestep, torch
model = torch.nn.Linear(1, 1)
stepper = surestep.Stepper(model, surestep.AdamW(model.parameters()), accumulate=2, ema=0.9)
with surestep.Recorder(stepper, "run.jsonl"):
    for _ in range(3):
        stepper.step(model.bias.sum())
surestep.save("run.pt", stepper)
surestep.load("run.pt", stepper)
stepper.load_state_dict(stepper.state_dict())
print(stepper.flush().updates)
surestep.export("weights.safetensors", stepper)
"""
    assert python("-c", program, cwd=tmp_path, SURESTEP_BACKEND="reference") == "2\n"
