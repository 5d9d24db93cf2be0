"""Stand-ins for a rule's numbers and tensors, which record what is done to them.

They take only what also runs on Python's floats and on real tensors, as it will on the reference back end.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from numbers import Real
from typing import Any, NoReturn

from surestep.kernels.tracing.graph import SIZE, Node, literal, node


class Unsupported(Exception):
    """The rule does something that a kernel cannot."""


def _node_of(value: object) -> Node:
    if isinstance(value, Symbol):
        return value.node
    if isinstance(value, Real):
        return literal(float(value))
    raise Unsupported(
        f"a {type(value).__name__} cannot be an operand; use Python numbers, and the rule's own arguments"
    )


def as_float(value: object) -> Node:
    found = _node_of(value)
    return node("float", found) if found.is_flag else found


def _as_flag(value: object) -> Node:
    if not (isinstance(value, bool) or _node_of(value).is_flag):
        raise Unsupported("&, |, ~ and the condition of torch.where take comparisons, such as x != 0")
    return _node_of(value) if isinstance(value, Symbol) else node("ne", _node_of(value), literal(0))


def _for_each_element(number: Node) -> Node:
    if number.is_flag:
        return node("ne", node("broadcast", node("float", number)), node("broadcast", literal(0)))
    return node("broadcast", number)


def _record(op: str, *operands: Node) -> Any:
    if any(operand.per_element for operand in operands):
        return Elements(node(op, *(x if x.per_element else _for_each_element(x) for x in operands)))
    result = node(op, *operands)
    return Elements(result) if result.is_tensor else Number(result)


def _arithmetic(op: str, *operands: object) -> Any:
    masks = [isinstance(x, Elements) and x.node.is_flag for x in operands]
    if (op == "add" and all(masks)) or (op in ("sub", "neg") and any(masks)):
        raise Unsupported("torch does not count with bool tensors; call .float() on the comparison first")
    return _record(op, *map(as_float, operands))


def _logic(op: str, *operands: object) -> Any:
    return _record(op, *map(_as_flag, operands))


def _operators(op: str, apply: Callable[..., Any] = _arithmetic) -> tuple[Any, Any]:
    """An operator's method, and the one for swapped operands."""
    return (lambda self, other: apply(op, self, other)), (lambda self, other: apply(op, other, self))


def _in_place(method: Callable[..., Any]) -> Any:
    def mutate(self: Elements, other: object) -> Elements:
        result = method(self, other).node
        if result.per_element and not self.node.per_element:
            raise Unsupported(
                "a single number has no room for a tensor's elements; write x = x + y, not x += y"
            )
        self.node = result  # every name for this tensor sees it, as in torch
        return self

    return mutate


class Symbol:
    """The operators that numbers and tensors share."""

    __array_ufunc__ = None  # NumPy's scalars leave their operators to ours

    def __init__(self, value: Node) -> None:
        self.node = value

    __add__, __radd__ = _operators("add")
    __sub__, __rsub__ = _operators("sub")
    __mul__, __rmul__ = _operators("mul")
    __truediv__, __rtruediv__ = _operators("div")
    __lt__, __gt__ = _operators("lt")
    __le__, __ge__ = _operators("le")
    __and__, __rand__ = _operators("and", _logic)
    __or__, __ror__ = _operators("or", _logic)

    def __eq__(self, other: object) -> Any:
        return False if other is None or isinstance(other, str) else _arithmetic("eq", self, other)

    def __ne__(self, other: object) -> Any:
        return True if other is None or isinstance(other, str) else _arithmetic("ne", self, other)

    def __pos__(self) -> Any:
        return self

    def __neg__(self) -> Any:
        return _arithmetic("neg", self)

    def __abs__(self) -> Any:
        return _arithmetic("abs", self)

    def __pow__(self, exponent: object) -> Any:
        """A general power is slow, so the usual ones are spelled out, as torch does."""
        if isinstance(exponent, Real) and (size := abs(float(exponent))) in (0.5, 1, 2, 3):
            power = _arithmetic("sqrt", self) if size == 0.5 else _record("mul", as_float(self), literal(1))
            if size > 1:
                power = self * self if size == 2 else self * self * self
            return power if float(exponent) > 0 else 1 / power
        return _arithmetic("pow", self, exponent)

    def __rpow__(self, base: object) -> Any:
        return _arithmetic("pow", base, self)

    def __float__(self) -> NoReturn:
        raise Unsupported(
            "this value is not known until the update, so Python cannot convert it; "
            "of math's functions, only sqrt, exp and log work, on options and step"
        )

    __index__ = __int__ = __float__

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", str(function)), dict(kwargs or {})
        if not args:
            args = (kwargs.pop("condition" if name == "where" else "input", None),)
        if not isinstance(args[0], Elements):
            raise Unsupported(
                f"torch's {name} needs one of the rule's tensors first; options and step are Python numbers, "
                "which take operators and math's sqrt, exp and log"
            )
        return (_where if name == "where" else getattr(type(args[0]), _known(name)))(*args, **kwargs)


class Number(Symbol):
    """An option, the step, or what is computed from those."""

    def __bool__(self) -> bool:
        return _tracing.branch(self.node)


def _where(condition: object, input: object, other: object) -> Any:
    return _record("where", _as_flag(condition), as_float(input), as_float(other))


def _larger(a: Any, b: Any) -> Any:
    return _where(a != a, a, _where(a > b, a, b))  # a NaN in either one is kept


def _smaller(a: Any, b: Any) -> Any:
    return _where(a != a, a, _where(a < b, a, b))


def _tensor(value: object, name: str, advice: str) -> Any:
    if not isinstance(value, Elements):
        raise Unsupported(f"{name} takes two of the rule's tensors; for a number, use {advice}")
    return value


def _check_whole(name: str, arguments: tuple[object, ...], keywords: dict[str, object]) -> None:
    if any(x is not None and x is not False for x in (*arguments, *keywords.values())):
        raise Unsupported(f"{name} works only on the whole tensor, so it takes no dim, keepdim or dtype")


def _check_floats(name: str, tensor: Elements) -> None:
    if tensor.node.is_flag:
        raise Unsupported(f"torch takes no {name} of a bool tensor; call .float() on the comparison first")


class Elements(Symbol):
    """The weight, the gradient, a moment, or what is computed from those. Methods are torch's.

    A sum and a scalar moment are such tensors too, of no dimensions.
    """

    __iadd__, __isub__ = _in_place(Symbol.__add__), _in_place(Symbol.__sub__)
    __imul__, __itruediv__ = _in_place(Symbol.__mul__), _in_place(Symbol.__truediv__)
    __iand__, __ior__ = _in_place(Symbol.__and__), _in_place(Symbol.__or__)
    __ipow__ = _in_place(Symbol.__pow__)

    add, sub, mul, div = Symbol.__add__, Symbol.__sub__, Symbol.__mul__, Symbol.__truediv__
    lt, le, gt, ge = Symbol.__lt__, Symbol.__le__, Symbol.__gt__, Symbol.__ge__
    eq, ne, neg, abs, pow = Symbol.__eq__, Symbol.__ne__, Symbol.__neg__, Symbol.__abs__, Symbol.__pow__

    def __invert__(self) -> Any:
        return _logic("not", self)

    def __bool__(self) -> NoReturn:
        raise Unsupported("Python cannot branch on a tensor; use torch.where(condition, a, b)")

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name if name.startswith("_") else _unknown(name))

    def sqrt(self) -> Any:
        return _arithmetic("sqrt", self)

    def rsqrt(self) -> Any:
        return 1 / self.sqrt()

    def square(self) -> Any:
        return self * self

    def sign(self) -> Any:
        return _where(self > 0, 1, _where(self < 0, -1, 0))

    def lerp(self, end: object, weight: Any) -> Any:
        """As in torch, it starts from the nearer end, so that both ends are exact."""
        distance, far = _tensor(end, "lerp", "arithmetic") - self, abs(weight) >= 0.5
        return _where(far, end, self) + distance * (weight - 1.0 * far)

    def maximum(self, other: object) -> Any:
        return _larger(self, _tensor(other, "maximum", "clamp(min=...)"))

    def minimum(self, other: object) -> Any:
        return _smaller(self, _tensor(other, "minimum", "clamp(max=...)"))

    def clamp(self, min: object = None, max: object = None) -> Any:
        if min is None and max is None:
            raise Unsupported("clamp needs min or max")
        raised = self if min is None else _larger(self, min)
        return raised if max is None else _smaller(raised, max)

    def where(self, condition: object, other: object) -> Any:
        if not isinstance(condition, Elements):
            raise Unsupported("the condition of where must be a tensor; multiply by a comparison of numbers")
        return _where(condition, self, other)

    def sum(self, *arguments: object, **keywords: object) -> Any:
        _check_whole("sum", arguments, keywords)
        return Elements(node("sum", as_float(self)) if self.node.per_element else as_float(self))

    def mean(self, *arguments: object, **keywords: object) -> Any:
        _check_whole("mean", arguments, keywords)
        _check_floats("mean", self)
        return self.sum() / Elements(SIZE) if self.node.per_element else self.sum()

    def norm(self, p: object = 2, *arguments: object, **keywords: object) -> Any:
        _check_whole("norm", arguments, keywords)
        _check_floats("norm", self)
        if isinstance(p, Symbol) or p not in (2, "fro", None):
            raise Unsupported("norm is only the 2-norm; write another with sum, as in x.abs().sum()")
        return Elements(node("squares", self.node)).sqrt() if self.node.per_element else abs(self)

    def float(self) -> Any:
        return Elements(as_float(self)) if self.node.is_flag else self


METHODS = sorted(name for name in vars(Elements) if not name.startswith("_"))


def _unknown(name: str) -> str:
    return f"{name} is not available in a kernel; use operators, or {', '.join(METHODS)}"


def _known(name: str) -> str:
    if name not in METHODS:
        raise Unsupported(_unknown(name))
    return name


class _Tracing:
    """The trace in progress. There is one at a time, since it stands in for math's functions."""

    lock = threading.RLock()
    branch: Callable[[Node], bool]


_tracing = _Tracing()


@contextmanager
def tracing(namespace: dict[str, Any], branch: Callable[[Node], bool]) -> Iterator[None]:
    """While this is open, `branch` decides each `if` on a Number, and math's sqrt, exp and log take one.

    Those functions have no hook for other types. So, as in torch.fx, they are wrapped for the time of the
    trace, in `math` and in the rule's `namespace`. The wrappers pass ordinary numbers through.
    """

    def wrapped(function: Any) -> Callable[..., Any]:
        def call(x: Any, *rest: Any) -> Any:
            traced = isinstance(x, Number) and not rest
            return _arithmetic(function.__name__, x) if traced else function(x, *rest)

        return call

    with _tracing.lock:
        functions = {id(math.sqrt), id(math.exp), id(math.log)}
        names = ((space, *item) for space in (vars(math), namespace) for item in list(space.items()))
        replaced = [(space, name, value) for space, name, value in names if id(value) in functions]
        _tracing.branch = branch
        try:
            for space, name, function in replaced:
                space[name] = wrapped(function)
            yield
        finally:
            for space, name, function in replaced:
                space[name] = function
            del _tracing.branch
