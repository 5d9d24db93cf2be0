"""Reads a YAML, TOML or JSON file into plain data of a bounded size."""

from __future__ import annotations

import itertools
import json
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, events, nodes
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from surestep.errors import printable

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

MAX_BYTES = 1_000_000
MAX_VALUES = 10_000
MAX_DEPTH = 20

COMMA_ADVICE = "write decimals with a point, and thousands with no separator"
_TOO_DEEP = f"is nested more than {MAX_DEPTH} levels deep, which no config needs"

_TOML_LONG_KEY = re.compile(rf"""(?:\.[ \t]*(?:[\w-]+|"(?:[^"\\\n]|\\.)*"|'[^'\n]*')[ \t]*){{{MAX_DEPTH}}}""")


def read(path: Path) -> object:
    """Parse the file. The parsers make data only: nothing is imported or run."""
    parse = _PARSERS.get(path.suffix.lower())
    if parse is None:
        raise ValueError(f"the name must end in {', '.join(_PARSERS)}, which tells the format")
    with path.open("rb") as file:
        raw = file.read(MAX_BYTES + 1)
    if len(raw) > MAX_BYTES:
        raise ValueError("is over 1 MB, which no config needs; check the path")
    # UTF-8, -16 or -32, with or without a BOM. Every valid key and number is ASCII, so a byte of some
    # legacy code page is harmless in a comment, and is refused later in a key or a glob.
    text = raw.decode(json.detect_encoding(raw), errors="replace")
    # Text copied from a web page comes with no-break spaces.
    text = re.sub(r"\r\n?", "\n", text).replace("\N{NO-BREAK SPACE}", " ")
    if not text.strip():
        raise ValueError("is empty; a config needs at least an optimizer")
    try:
        return parse(text)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None


def plain(content: object) -> Any:
    """A copy of `content` in dicts and lists, so that nothing of the caller's is changed or kept."""
    counter = itertools.count(1)

    def copy(value: object, key: str, depth: int) -> object:
        _check_size(next(counter), depth)
        if isinstance(value, Mapping):
            pairs = value.pairs if isinstance(value, _JsonObject) else value.items()
            copied = {}
            for name, item in pairs:
                if str(name) in copied:
                    raise ValueError(f"{join(key, name)}: is given twice; keep one")
                copied[str(name)] = copy(item, join(key, name), depth + 1)
            return copied
        if isinstance(value, Sequence) and not isinstance(value, str | bytes):
            return [copy(item, join(key, index), depth + 1) for index, item in enumerate(value)]
        return value

    return copy(content, "", 0)


def join(key: str, part: object) -> str:
    """The key of an entry inside `key`, as messages spell it: `groups[0].match`."""
    if isinstance(part, int):
        return f"{key}[{part}]"
    return printable(f"{key}.{part}" if key else str(part))


def _check_size(values: int, depth: int) -> None:
    if depth > MAX_DEPTH:
        raise ValueError(_TOO_DEEP)
    if values > MAX_VALUES:
        raise ValueError(f"holds more than {MAX_VALUES:,} values, aliases included, which no config needs")


def _syntax_error(text: str, line: int, problem: str) -> ValueError:
    """Quotes the line, since a parser's own message seldom names the key."""
    quoted = "".join(text.split("\n")[line - 1 : line]).strip()[:120]
    if quoted.startswith("```"):
        problem = "this is Markdown's fence around the config; remove it"
    advice = f"; if that is a comma inside a number, {COMMA_ADVICE}" if re.search(r"\d,\d", quoted) else ""
    return ValueError(f"line {line}, {quoted!r}: {problem}{advice}")


class _JsonObject(dict[str, Any]):
    """Records duplicate keys, of which the parser would silently keep the last."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.pairs = pairs


def _json(text: str) -> object:
    try:
        return json.loads(text, object_pairs_hook=_JsonObject)
    except json.JSONDecodeError as error:
        problem = error.msg
        if text.startswith(("//", "/*", "#"), error.pos):
            problem = "JSON has no comments; remove this one, or use YAML or TOML"
        elif (
            re.match(r",?\s*[]}]", text[error.pos :])
            and "," in text[: error.pos].rstrip()[-1:] + text[error.pos]
        ):
            problem = "JSON allows no comma before a closing bracket; remove it"
        raise _syntax_error(text, error.lineno, problem) from None


def _toml(text: str) -> object:
    if _TOML_LONG_KEY.search(text):  # the parser's time and memory grow with the square of a dotted key
        raise ValueError(_TOO_DEEP)
    try:
        return tomllib.loads(text + "\n")  # so that an error on the last line has a line number
    except tomllib.TOMLDecodeError as error:
        place = re.fullmatch(r"(.*) \(at line (\d+), column \d+\)", str(error))
        if place is None:
            raise
        problem = "this key is given twice; keep one" if "Cannot overwrite" in place[1] else place[1]
        raise _syntax_error(text, int(place[2]), problem) from None


def _yaml(text: str) -> object:
    try:
        # Check the size on the event stream first, which can stop early. Building the tree cannot.
        depth = 0
        for number, event in enumerate(YAML(typ="safe", pure=True).parse(text)):
            depth += isinstance(event, events.CollectionStartEvent)
            depth -= isinstance(event, events.CollectionEndEvent)
            _check_size(number, depth)
        yaml = YAML(typ="safe", pure=True)
        root = yaml.compose(text)
        if root is None:
            return {}
        _check_yaml(root, "", 0, itertools.count(1))
        return yaml.constructor.construct_document(root)
    except MarkedYAMLError as error:
        problem = ", ".join(filter(None, [error.context, error.problem]))
        if "alias" in problem:
            problem += "; if it is a glob that starts with *, put it in quotes"
        raise _syntax_error(text, (error.problem_mark or error.context_mark).line + 1, problem) from None
    except (YAMLError, AssertionError, LookupError, TypeError) as error:  # the last three from misused tags
        raise ValueError(f"is not valid YAML: {error}") from None


def _check_yaml(node: nodes.Node, key: str, depth: int, counter: Iterator[int]) -> None:
    """Check the node tree, with aliases expanded, for mistakes that converting it to dicts would hide."""
    _check_size(next(counter), depth)
    if isinstance(node, nodes.SequenceNode):
        for index, item in enumerate(node.value):
            _check_yaml(item, join(key, index), depth + 1, counter)
    elif isinstance(node, nodes.MappingNode):
        seen: dict[str, nodes.Node] = {}
        for name, value in node.value:
            line = f"line {name.start_mark.line + 1}"
            if not isinstance(name, nodes.ScalarNode):
                raise ValueError(f"{line}: a key must be a name, not a list or a mapping")
            # In braces, `lr: 0,01` is a learning rate of 0 followed by a key `01` with no value.
            if seen and name.value[:1].isdigit() and value.value == "":
                cut, start = seen.popitem()
                raise ValueError(
                    f"{line}, {join(key, cut)}: got '{start.value},{name.value}'; {COMMA_ADVICE}"
                )
            if name.value in seen:
                raise ValueError(f"{line}, {join(key, name.value)}: is given twice; keep one")
            _check_yaml(value, join(key, name.value), depth + 1, counter)
            seen[name.value] = value


_PARSERS: dict[str, Callable[[str], object]] = {".yaml": _yaml, ".yml": _yaml, ".toml": _toml, ".json": _json}
