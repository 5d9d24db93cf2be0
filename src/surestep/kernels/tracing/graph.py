"""The graph that tracing records: one node for each operation.

| operations | operands |
|---|---|
| `literal`, `option` | Python source: of a float, and of where a group has the option |
| `step`, `case`, `weight`, `gradient` | none |
| `moment`, `scalar` | the key of a moment: one with a value for each element, or one for the tensor |
| `size` | none. The number of elements in the whole tensor |
| `sum`, `squares` | elements, which it adds up over the whole tensor: as they are, or squared |
| `add`, `sub`, `mul`, `div`, `pow`, `neg`, `abs`, `sqrt` | nodes |
| `lt`, `le`, `eq`, `ne`, `and`, `or`, `float` (a flag as 0 or 1) | nodes |
| `exp`, `log` | only numbers |
| `not`, `where` | only what torch would hold in tensors |
| `broadcast` | a number, which it gives to every element |

But for `broadcast`, the operands of a node are all numbers or all elements.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache

_ELEMENT_SOURCES = frozenset({"weight", "gradient", "moment", "broadcast"})
SUMS = frozenset({"sum", "squares"})
WHOLES = SUMS | {"scalar", "size"}  # the numbers that a kernel is told about a whole tensor
_FLAGS = frozenset({"lt", "le", "eq", "ne", "and", "or", "not"})

# How Python spells the operations that it has an operator for. Each back end adds its own to these.
OPERATORS = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "{} / {}",
    "pow": "{} ** {}",
    "neg": "-{}",
    "lt": "{} < {}",
    "le": "{} <= {}",
    "eq": "{} == {}",
    "ne": "{} != {}",
    "and": "{} & {}",
    "or": "{} | {}",
    "not": "~{}",
}
PYTHON = OPERATORS | {
    "literal": "{}",
    "abs": "abs({})",
    "float": "1.0 * {}",
    "where": "{1} if {0} else {2}",
    "sqrt": "math.sqrt({})",
    "exp": "math.exp({})",
    "log": "math.log({})",
}


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """A value: an fp32 for each element, or one float64 number for the whole tensor."""

    op: str
    operands: tuple[Node | str, ...]
    per_element: bool
    is_tensor: bool  # to the rule: it has elements, or it is a number that comes from a whole tensor
    passes: int  # how many passes over the elements must end before it is known

    @property
    def inputs(self) -> list[Node]:
        return [operand for operand in self.operands if isinstance(operand, Node)]

    @property
    def is_flag(self) -> bool:
        return self.op in _FLAGS


@cache
def node(op: str, *operands: Node | str) -> Node:
    """Equal expressions are the same object, so nothing is computed or compiled twice."""
    inputs = [x for x in operands if isinstance(x, Node)]
    per_element = op in _ELEMENT_SOURCES or (op not in SUMS and any(x.per_element for x in inputs))
    is_tensor = per_element or op in WHOLES or any(x.is_tensor for x in inputs)
    return Node(
        op, operands, per_element, is_tensor, max((x.passes for x in inputs), default=0) + (op in SUMS)
    )


def literal(value: float) -> Node:
    text = repr(float(value))
    return node("literal", f"float({text!r})" if text.endswith(("inf", "nan")) else text)


def value_of(constant: Node) -> float:
    """The float that `literal` was given."""
    return float(str(constant.operands[0]).removeprefix("float('").removesuffix("')"))


STEP, CASE, SIZE, WEIGHT, GRADIENT = map(node, ("step", "case", "size", "weight", "gradient"))


def needed(outputs: Iterable[Node], known: Callable[[Node], bool] = lambda _: False) -> list[Node]:
    """The nodes that it takes to compute `outputs` from the known ones, each after its inputs."""
    order: dict[Node, None] = {}
    stack = [(output, False) for output in outputs][::-1]
    while stack:
        current, expanded = stack.pop()
        if expanded:
            order[current] = None
        elif current not in order and not known(current):
            stack += [(current, True), *((each, False) for each in reversed(current.inputs))]
    return list(order)


class Printer:
    """Prints nodes as assignments, each once. `names` has the source of those that are already known."""

    def __init__(self, templates: Mapping[str, str], names: Mapping[Node, str], prefix: str = "x") -> None:
        self.names, self.lines = dict(names), list[str]()
        self._templates, self._prefix = templates, prefix

    def assign(self, target: Node, source: str) -> None:
        self.names[target] = f"{self._prefix}{len(self.lines)}"
        self.lines.append(f"{self.names[target]} = {source}")

    def compute(self, *outputs: Node) -> list[str]:
        """Print what the outputs still need, and return their names."""
        for each in needed(outputs, self.names.__contains__):
            operands = (self.names[x] if isinstance(x, Node) else x for x in each.operands)
            self.assign(each, self._templates[each.op].format(*operands))
        return [self.names[output] for output in outputs]
