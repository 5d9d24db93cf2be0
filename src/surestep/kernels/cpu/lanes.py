"""SIMD vectors for Numba: sixteen lanes, with Python's operators.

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

LANES = 16
_AHEAD = 384  # bytes; from 1024 up, prefetching costs more than it gains

I1, I8, I16, I32, I64, F16, F32 = *map(ir.IntType, (1, 8, 16, 32, 64)), ir.HalfType(), ir.FloatType()

# Marks a function that kernels call. It stays a plain function, which Numba's disk cache can name.
inline = register_jitable(forceinline=True, error_model="numpy")


def _vector(element: Any) -> Any:
    return ir.VectorType(element, LANES)


class Lanes(types.Type):  # type: ignore[misc]
    def __init__(self, name: str, element: Any, scalar: Any) -> None:
        super().__init__(name)
        self.element, self.scalar = element, scalar


@register_model(Lanes)
class _Model(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: Lanes) -> None:
        super().__init__(manager, kind, _vector(kind.element))


Floats = Lanes("Floats", F32, types.float32)
Bits = Lanes("Bits", I32, types.uint32)
Flags = Lanes("Flags", I1, types.boolean)


def _splat(builder: Any, scalar: Any) -> Any:
    first = builder.insert_element(_vector(scalar.type)(ir.Undefined), scalar, I32(0))
    return builder.shuffle_vector(first, first, _vector(I32)(None))


def _call(builder: Any, name: str, returns: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(returns, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def _spread(context: Any, builder: Any, value: Any, given: Any, kind: Lanes) -> Any:
    """`value` as a vector: a scalar is converted to the lanes' type, and repeated."""
    return value if given == kind else _splat(builder, context.cast(builder, value, given, kind.scalar))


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
_binary(operator.eq, Floats, Flags, lambda builder, a, b: builder.fcmp_ordered("==", a, b))
_binary(operator.gt, Floats, Flags, lambda builder, a, b: builder.fcmp_ordered(">", a, b))
_binary(operator.gt, Bits, Flags, lambda builder, a, b: builder.icmp_unsigned(">", a, b))


def _function(signature: Any) -> Callable[[Callable[..., Any]], Any]:
    """Make a function for kernels out of one that emits its LLVM code, given a builder and the arguments."""

    def define(emit: Callable[..., Any]) -> Any:
        def lower(context: Any, builder: Any, _: Any, values: Any) -> Any:
            result = emit(builder, *values)
            return context.get_dummy_value() if signature.return_type == types.void else result

        template = type(emit.__name__, (ConcreteTemplate,), {"key": emit, "cases": [signature]})
        infer_global(emit, types.Function(template))
        lower_builtin(emit, *signature.args)(lower)
        return emit

    return define


@intrinsic
def where(_: Any, flags: Any, a: Any, b: Any) -> Any:
    kind = a if isinstance(a, Lanes) else b

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        choices = zip(values[1:], signature.args[1:], strict=True)
        return builder.select(values[0], *(_spread(context, builder, *choice, kind) for choice in choices))

    return kind(flags, a, b), lower


@_function(Floats())
def zeros(builder: Any) -> Any:
    return _vector(F32)(None)


@_function(Bits(types.int64))
def spread(builder: Any, x: Any) -> Any:
    """The low 32 bits of a number, in every lane."""
    return _splat(builder, builder.trunc(x, I32))


@_function(Bits())
def lane_numbers(builder: Any) -> Any:
    return _vector(I32)(list(range(LANES)))


@_function(Bits(Bits, Bits))
def smaller(builder: Any, a: Any, b: Any) -> Any:
    return _call(builder, f"llvm.umin.v{LANES}i32", a.type, a, b)


@_function(Bits(Bits, Bits))
def larger(builder: Any, a: Any, b: Any) -> Any:
    return _call(builder, f"llvm.umax.v{LANES}i32", a.type, a, b)


@_function(types.int64(Bits))
def largest16(builder: Any, bits: Any) -> Any:
    """The largest of lanes that fit in 16 bits, for which x86 has an instruction."""
    return builder.zext(
        _call(builder, f"llvm.vector.reduce.umax.v{LANES}i16", I16, builder.trunc(bits, _vector(I16))), I64
    )


@_function(Floats(Floats))
def sqrt(builder: Any, x: Any) -> Any:
    return _call(builder, f"llvm.sqrt.v{LANES}f32", x.type, x)


@_function(Bits(Floats))
def as_bits(builder: Any, x: Any) -> Any:
    return builder.bitcast(x, _vector(I32))


@_function(Floats(Bits))
def as_floats(builder: Any, bits: Any) -> Any:
    return builder.bitcast(bits, _vector(F32))


@_function(Floats(Bits))
def from_fp16(builder: Any, bits: Any) -> Any:
    return builder.fpext(builder.bitcast(builder.trunc(bits, _vector(I16)), _vector(F16)), _vector(F32))


@_function(Bits(Floats))
def to_fp16(builder: Any, x: Any) -> Any:
    return builder.zext(builder.bitcast(builder.fptrunc(x, _vector(F16)), _vector(I16)), _vector(I32))


@_function(types.float64(Floats))
def total(builder: Any, x: Any) -> Any:
    """The sum of the lanes, from the first to the last, in float64."""
    double = ir.DoubleType()
    wide = builder.fpext(x, _vector(double))
    return _call(builder, f"llvm.vector.reduce.fadd.v{LANES}f64", double, double(0), wide)


@_function(types.float32(Bits))
def largest(builder: Any, bits: Any) -> Any:
    """The lane with the largest bits, as a float."""
    return builder.bitcast(_call(builder, f"llvm.vector.reduce.umax.v{LANES}i32", I32, bits), F32)


def _access(builder: Any, element: Any, address: Any, index: Any, left: Any) -> tuple[Any, Any, Any]:
    """The pointer, alignment and mask for the `left` elements from `index` on.

    Where `left` is the constant LANES, LLVM drops the mask.
    """
    at = builder.gep(builder.inttoptr(address, element.as_pointer()), [index])
    mask = builder.icmp_signed(
        "<", _vector(I32)(list(range(LANES))), _splat(builder, builder.trunc(left, I32))
    )
    return builder.bitcast(at, _vector(element).as_pointer()), I32(1), mask


def _prefetch(builder: Any, element: Any, address: Any, index: Any) -> None:
    """Ask early for what a later load will want. The hardware's own prefetcher stops at every page."""
    offset = builder.add(builder.mul(index, I64(element.width // 8)), I64(_AHEAD))
    pointer = builder.inttoptr(builder.add(address, offset), I8.as_pointer())
    _call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(3), I32(1))  # read, keep, data


def _memory(element: Any) -> tuple[Any, Any]:
    """`load(address, index, left)` and `store(bits, address, index, left)`. Lanes past `left` load as 0."""
    stored, place = _vector(element), (types.int64,) * 3

    def load(builder: Any, *at: Any) -> Any:
        _prefetch(builder, element, *at[:2])
        name = f"llvm.masked.load.v{LANES}i{element.width}.p0"
        return builder.zext(
            _call(builder, name, stored, *_access(builder, element, *at), stored(None)), _vector(I32)
        )

    def store(builder: Any, bits: Any, *at: Any) -> None:
        name = f"llvm.masked.store.v{LANES}i{element.width}.p0"
        _call(builder, name, ir.VoidType(), builder.trunc(bits, stored), *_access(builder, element, *at))

    return _function(Bits(*place))(load), _function(types.void(Bits, *place))(store)


load8, store8 = _memory(I8)
load16, store16 = _memory(I16)
load32, store32 = _memory(I32)


@_function(types.CPointer(types.uint8)(types.int64))
def byte_at(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, I8.as_pointer())


@_function(types.CPointer(types.int32)(types.int64))
def int_at(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, I32.as_pointer())


@_function(types.CPointer(types.float32)(types.int64))
def float_at(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, F32.as_pointer())
