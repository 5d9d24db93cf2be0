"""SIMD vectors for Numba: 32 lanes, with Python's operators.

Spelling the vectors out, rather than hoping that LLVM finds them, keeps every kernel vectorized whatever
formats it combines, and fixes the order of each sum, so that the bits do not depend on the CPU. LLVM
splits a vector to fit the registers that the machine has. Nothing is reordered or fused.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import ConcreteTemplate, infer_global
from numba.extending import intrinsic, lower_builtin, models, register_jitable, register_model, type_callable

LANES = 32

I1, I8, I16, I32, I64, F16, F32 = *map(ir.IntType, (1, 8, 16, 32, 64)), ir.HalfType(), ir.FloatType()

# Marks a function that kernels call. It stays a plain function, which Numba's disk cache can name.
inline = register_jitable(forceinline=True, error_model="numpy")


def vector(element: Any) -> Any:
    return ir.VectorType(element, LANES)


class Lanes(types.Type):  # type: ignore[misc]
    def __init__(self, name: str, element: Any, scalar: Any) -> None:
        super().__init__(name)
        self.element, self.scalar = element, scalar


@register_model(Lanes)
class _Model(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: Lanes) -> None:
        super().__init__(manager, kind, vector(kind.element))


Floats = Lanes("Floats", F32, types.float32)
Bits = Lanes("Bits", I32, types.uint32)
Words = Lanes("Words", I16, types.uint16)
Flags = Lanes("Flags", I1, types.boolean)


def splat(builder: Any, scalar: Any) -> Any:
    first = builder.insert_element(vector(scalar.type)(ir.Undefined), scalar, I32(0))
    return builder.shuffle_vector(first, first, vector(I32)(None))


def pick(builder: Any, a: Any, b: Any, lanes: range) -> Any:
    """Some lanes of two vectors that are laid end to end."""
    return builder.shuffle_vector(a, b, ir.VectorType(I32, len(lanes))(list(lanes)))


def halves(builder: Any, x: Any) -> list[Any]:
    return [pick(builder, x, x, range(first, first + LANES // 2)) for first in (0, LANES // 2)]


def call(builder: Any, name: str, returns: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(returns, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def _spread(context: Any, builder: Any, value: Any, given: Any, kind: Lanes) -> Any:
    """`value` as a vector: a scalar is converted to the lanes' type, and repeated."""
    return value if given == kind else splat(builder, context.cast(builder, value, given, kind.scalar))


def _binary(op: Any, kind: Lanes, returns: Lanes, emit: Callable[..., Any]) -> None:
    """Define an operator between two vectors, or a vector and a scalar."""

    @type_callable(op)
    def _(_: Any) -> Any:
        def typer(a: Any, b: Any) -> Any:
            fits = kind in (a, b) and all(x == kind or isinstance(x, types.Number) for x in (a, b))
            return returns if fits else None

        return typer

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        operands = zip(values, signature.args, strict=True)
        return emit(builder, *(_spread(context, builder, value, given, kind) for value, given in operands))

    for pair in (kind, kind), (kind, types.Number), (types.Number, kind):
        lower_builtin(op, *pair)(lower)


_B = ir.IRBuilder
for _op, _emit in (
    (operator.add, _B.fadd),
    (operator.sub, _B.fsub),
    (operator.mul, _B.fmul),
    (operator.truediv, _B.fdiv),
    (operator.pow, lambda builder, a, b: call(builder, f"llvm.pow.v{LANES}f32", a.type, a, b)),
):
    _binary(_op, Floats, Floats, _emit)
for _op, _emit in (
    (operator.add, _B.add),
    (operator.sub, _B.sub),
    (operator.mul, _B.mul),
    (operator.and_, _B.and_),
    (operator.or_, _B.or_),
    (operator.xor, _B.xor),
    (operator.lshift, _B.shl),
    (operator.rshift, _B.lshr),
):
    _binary(_op, Bits, Bits, _emit)
    _binary(_op, Words, Words, _emit)
_binary(operator.and_, Flags, Flags, _B.and_)
_binary(operator.or_, Flags, Flags, _B.or_)
_binary(operator.eq, Floats, Flags, lambda builder, a, b: builder.fcmp_ordered("==", a, b))
_binary(operator.ne, Floats, Flags, lambda builder, a, b: builder.fcmp_unordered("!=", a, b))
_binary(operator.lt, Floats, Flags, lambda builder, a, b: builder.fcmp_ordered("<", a, b))
_binary(operator.le, Floats, Flags, lambda builder, a, b: builder.fcmp_ordered("<=", a, b))
_binary(operator.gt, Floats, Flags, lambda builder, a, b: builder.fcmp_ordered(">", a, b))
_binary(operator.gt, Words, Flags, lambda builder, a, b: builder.icmp_unsigned(">", a, b))


def function(*signatures: Any) -> Callable[[Callable[..., Any]], Any]:
    """Make a function for kernels out of one that emits its LLVM code, given a builder and the arguments."""

    def define(emit: Callable[..., Any]) -> Any:
        def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            result = emit(builder, *values)
            return context.get_dummy_value() if signature.return_type == types.void else result

        template = type(emit.__name__, (ConcreteTemplate,), {"key": emit, "cases": signatures})
        infer_global(emit, types.Function(template))
        for signature in signatures:
            lower_builtin(emit, *signature.args)(lower)
        return emit

    return define


@intrinsic
def where(_: Any, flags: Any, a: Any, b: Any) -> Any:
    kind = a if isinstance(a, Lanes) else b if isinstance(b, Lanes) else Bits

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        choices = zip(values[1:], signature.args[1:], strict=True)
        return builder.select(values[0], *(_spread(context, builder, *choice, kind) for choice in choices))

    return kind(flags, a, b), lower


@function(Floats())
def zeros(builder: Any) -> Any:
    return vector(F32)(None)


@function(Floats(types.float64))
def repeated(builder: Any, x: Any) -> Any:
    """A number rounded to fp32, in every lane."""
    return splat(builder, builder.fptrunc(x, F32))


@function(Flags(Flags))
def inverted(builder: Any, flags: Any) -> Any:
    return builder.not_(flags)


@function(Words(types.int64))
def spread(builder: Any, x: Any) -> Any:
    """The low 16 bits of a number, in every lane."""
    return splat(builder, builder.trunc(x, I16))


def _unsigned(builder: Any, name: str, returns: Any, *vectors: Any) -> Any:
    return call(builder, f"llvm.{name}.v{LANES}i{vectors[0].type.element.width}", returns, *vectors)


@function(Words(Words, Words))
def smaller(builder: Any, a: Any, b: Any) -> Any:
    return _unsigned(builder, "umin", a.type, a, b)


@function(Bits(Bits, Bits), Words(Words, Words))
def larger(builder: Any, a: Any, b: Any) -> Any:
    return _unsigned(builder, "umax", a.type, a, b)


@function(types.int64(Words))
def largest16(builder: Any, words: Any) -> Any:
    return builder.zext(_unsigned(builder, "vector.reduce.umax", I16, words), I64)


@function(types.boolean(Floats))
def has_nan(builder: Any, x: Any) -> Any:
    """For a branch that is rarely taken. One comparison tests both halves."""
    unordered = builder.fcmp_unordered("uno", *halves(builder, x))
    found = call(builder, f"llvm.vector.reduce.or.v{LANES // 2}i1", I1, unordered)
    return call(builder, "llvm.expect.i1", I1, found, I1(0))


@function(Floats(Floats))
def sqrt(builder: Any, x: Any) -> Any:
    return call(builder, f"llvm.sqrt.v{LANES}f32", x.type, x)


@function(Floats(Floats))
def magnitude(builder: Any, x: Any) -> Any:
    return call(builder, f"llvm.fabs.v{LANES}f32", x.type, x)


@function(Bits(Floats))
def as_bits(builder: Any, x: Any) -> Any:
    return builder.bitcast(x, vector(I32))


@function(Floats(Bits))
def as_floats(builder: Any, bits: Any) -> Any:
    return builder.bitcast(bits, vector(F32))


@function(types.float64(Floats))
def total(builder: Any, x: Any) -> Any:
    """The sum of the lanes, from the first to the last, in float64."""
    double = ir.DoubleType()
    wide = builder.fpext(x, vector(double))
    return call(builder, f"llvm.vector.reduce.fadd.v{LANES}f64", double, double(0), wide)


@function(types.float32(Bits))
def largest(builder: Any, bits: Any) -> Any:
    """The lane with the largest bits, as a float."""
    return builder.bitcast(_unsigned(builder, "vector.reduce.umax", I32, bits), F32)
