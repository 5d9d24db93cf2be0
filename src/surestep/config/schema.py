"""Checks a section of a config against the signature of whatever it configures.

Reading the keys and types from signatures means that every optimizer and scheduler of the installed torch
is covered, and that a default is stated in one place only.
"""

from __future__ import annotations

import difflib
import inspect
import math
import re
import reprlib
from collections import abc
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from types import NoneType, UnionType
from typing import Annotated, Any, TypeVar, Union, get_args, get_origin, get_type_hints

import pydantic
from pydantic import AfterValidator, BeforeValidator
from torch import Tensor

from surestep.config.files import COMMA_ADVICE, join

Choice = TypeVar("Choice")

# For each key, its type and its default, which is `...` if the key is required.
Fields = dict[str, tuple[Any, Any]]


def _numeric(value: object) -> object:
    """Reads `1e-3`, a string to many YAML parsers, and keeps pydantic from reading `true` as 1."""
    if isinstance(value, bool):
        raise ValueError("should be a number")
    if isinstance(value, str):
        with suppress(ValueError):
            return float(value)
    return value


def _not_numeric(value: object) -> object:
    if isinstance(value, int | float) and not isinstance(value, bool):
        raise ValueError("should be true or false")
    return value


def _not_nan(value: float) -> float:
    if math.isnan(value):
        raise ValueError("should be a number")
    return value


def _spelled_none(value: object) -> object:
    """TOML has no null, and Python's `None` is a string in YAML."""
    return None if isinstance(value, str) and value.lower() in ("none", "null") else value


Number = Annotated[pydantic.FiniteFloat, BeforeValidator(_numeric)]
NumberOrInfinity = Annotated[float, BeforeValidator(_numeric), AfterValidator(_not_nan)]
Whole = Annotated[pydantic.NonNegativeInt, BeforeValidator(_numeric)]
Count = Annotated[pydantic.PositiveInt, BeforeValidator(_numeric)]
Flag = Annotated[bool, BeforeValidator(_not_numeric)]


def as_written(annotation: Any) -> Any:
    """Adapt `annotation` to accept values as a config file spells them."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (Union, UnionType):
        choices = tuple(as_written(choice) for choice in arguments if choice is not Tensor)
        union: Any = Union[choices]  # noqa: UP007
        return Annotated[union, BeforeValidator(_spelled_none)] if NoneType in choices else union
    if origin in (tuple, list, abc.Sequence, abc.Iterable):
        container: Any = tuple if origin is tuple else list
        return container[tuple(map(as_written, arguments))]
    return {float: Number, int: Whole, bool: Flag}.get(annotation, annotation)


def fields_of(function: Callable[..., Any], without: Collection[str] = ()) -> Fields:
    """The arguments of a function or class, less those that the config does not supply."""
    target = function.__init__ if isinstance(function, type) else function  # type: ignore[misc]
    # torch imports the abstract containers for type checkers only.
    hints = get_type_hints(target, localns=vars(abc))
    return {
        name: (
            as_written(
                hints.get(name, Any if argument.annotation is argument.empty else argument.annotation)
            ),
            ... if argument.default is argument.empty else argument.default,
        )
        for name, argument in inspect.signature(function).parameters.items()
        if name not in without and argument.kind not in (argument.VAR_POSITIONAL, argument.VAR_KEYWORD)
    }


def checked(key: str, section: object, fields: Fields, elsewhere: Mapping[str, str] = {}) -> dict[str, Any]:
    """The keys that `section` sets, with their values converted. `elsewhere` redirects misplaced keys."""
    definitions: dict[str, Any] = fields
    settings = pydantic.ConfigDict(extra="forbid", arbitrary_types_allowed=True)
    schema = pydantic.create_model("Section", __config__=settings, **definitions)
    try:
        valid = schema.model_validate(mapping(key, section))
    except pydantic.ValidationError as error:
        raise ValueError(_explain(key, mapping(key, section), error, fields, elsewhere)) from None
    return {name: value for name, value in valid if name in valid.model_fields_set}


def mapping(key: str, section: object) -> dict[str, Any]:
    if not isinstance(section, dict):
        raise ValueError(f"{key or 'the top level'}: got {reprlib.repr(section)}; should be keys with values")
    return section


def chosen(key: str, section: object, choices: Mapping[str, Choice]) -> tuple[Choice, dict[str, Any]]:
    """What a section's `type` names, in any letter case, and its other keys. A bare name will do."""
    rest = {"type": section} if isinstance(section, str) else dict(mapping(key, section))
    if "type" not in rest:
        for misspelled in rest:
            if difflib.get_close_matches(misspelled.lower(), ["type"]):
                raise ValueError(f"{join(key, misspelled)}: unknown key; did you mean 'type'?")
        raise ValueError(f"{key}.type: is missing; the choices are {', '.join(choices)}")
    name = rest.pop("type")
    for spelling, choice in choices.items():
        if isinstance(name, str) and name.lower() == spelling.lower():
            return choice, rest
    raise ValueError(f"{key}.type: got {reprlib.repr(name)}; {_nearest(name, choices)}")


@contextmanager
def errors_named(key: str) -> Iterator[None]:
    """Turn a constructor's error into a ValueError that names the section. torch raises several types."""
    try:
        yield
    except (ValueError, TypeError, ArithmeticError, RuntimeError) as error:
        raise ValueError(f"{key}: {error}") from error


def _nearest(word: object, valid: Iterable[str]) -> str:
    spellings = {spelling.lower(): spelling for spelling in valid}
    listed = f"the choices are {', '.join(spellings.values())}" if spellings else "this type has no options"
    close = difflib.get_close_matches(str(word)[:100].lower(), spellings, n=1)
    return f"did you mean {spellings[close[0]]!r}? If not, {listed}" if close else listed


def _explain(
    key: str,
    section: dict[str, Any],
    error: pydantic.ValidationError,
    fields: Fields,
    elsewhere: Mapping[str, str],
) -> str:
    """Describe one error in one line. An unknown key comes first: it is often a missing key misspelled."""
    faults = sorted(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
    name = str(faults[0]["loc"][0])
    key = join(key, name)
    if name not in fields:
        return f"{key}: unknown key; {elsewhere.get(name) or _nearest(name, fields)}"
    if name not in section:
        return f"{key}: is missing, and has no default"

    given = f"{key}: got {reprlib.repr(section[name])}"
    faults = [fault for fault in faults if fault["loc"][0] == name]  # one for each side of a union
    wanted: dict[str, None] = {}
    for fault in faults:
        value, kind = fault["input"], fault["type"]
        if isinstance(value, str) and re.fullmatch(r"[-+\d.]*,\d[-+\d.,eE]*", value):
            return f"{given}; {COMMA_ADVICE}"
        if kind == "too_long":
            return f"{given}; should have {fault['ctx']['max_length']} items; {COMMA_ADVICE}"
        if kind == "string_type" and type(value) in (int, float):
            return f"{given}; put {value} in quotes if it is a name"
        if kind == "callable_type":
            return f"{given}; should be a function, which a file cannot hold: pass a mapping to build"
        if kind == "literal_error" and len(faults) == 1:
            return f"{given}; " + _nearest(value, re.findall("'(.*?)'", fault["ctx"]["expected"]))
        message = "should have more items" if kind == "missing" else fault["msg"]
        wanted[re.sub("^(Input |Value error, )|, unable to .*", "", message).replace("tuple", "list")] = None
    return f"{given}; {', or '.join(wanted)}"
