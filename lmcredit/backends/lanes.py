"""Sixteen float64 numbers as one Numba value, so that a kernel takes sixteen tokens at a time.

The compiler cannot vectorise a recurrence by itself, and a plain loop takes 3 to 4 times as long
(`make bench ONLY=plumbing`). `Lanes` has ordinary arithmetic, so the rules in `tabular` run on it
unchanged; comparing gives `Flags`. LLVM maps both to whatever vector registers the machine has.
Everything here is called from compiled code only.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import models, overload, register_jitable, register_model

WIDTH = 16
intrinsic: Any = extending.intrinsic  # its stubs keep the first argument, which callers do not pass


class Vector(types.Type):
    def __init__(self, name: str, element: ir.Type) -> None:
        super().__init__(name)
        self.llvm = ir.VectorType(element, WIDTH)


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, vector.llvm)


Lanes = Vector("Lanes", ir.DoubleType())
Flags = Vector("Flags", ir.IntType(1))


def call_llvm(builder: Any, name: str, result: Any, arguments: list[Any]) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def _shuffle(builder: Any, left: Any, right: Any, picks: list[int]) -> Any:
    return builder.shuffle_vector(left, right, ir.VectorType(ir.IntType(32), WIDTH)(picks))


def _vector(context: Any, builder: Any, value: Any, kind: types.Type) -> Any:
    """A vector as it is; a number in every lane."""
    if isinstance(kind, Vector):
        return value
    if kind == types.none:  # in a branch that tests for None, and so never runs
        return Lanes.llvm(None)
    number = context.cast(builder, value, kind, types.float64)
    single = builder.insert_element(Lanes.llvm(None), number, ir.IntType(32)(0))
    return _shuffle(builder, single, single, [0] * WIDTH)


def lanewise(emit: Callable[..., Any]) -> Callable[..., Any]:
    """Code generation for `emit(builder, *vectors)`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pairs = zip(values, signature.args, strict=True)
        return emit(builder, *(_vector(context, builder, *pair) for pair in pairs))

    return generate


def _define(symbol: Callable[..., Any], result: Vector, emit: Callable[..., Any]) -> None:
    @intrinsic
    def apply(_: Any, left: Any, right: Any) -> Any:
        return result(left, right), lanewise(emit)

    @overload(symbol)
    def _(left, right):  # type: ignore[no-untyped-def]
        if isinstance(left, Vector) or isinstance(right, Vector):
            return lambda left, right: apply(left, right)


_FUSE = ["contract"]  # a·b + c may be one instruction; NaN and inf keep their meaning
_define(operator.add, Lanes, lambda builder, x, y: builder.fadd(x, y, flags=_FUSE))
_define(operator.sub, Lanes, lambda builder, x, y: builder.fsub(x, y, flags=_FUSE))
_define(operator.mul, Lanes, lambda builder, x, y: builder.fmul(x, y, flags=_FUSE))
_define(operator.truediv, Lanes, lambda builder, x, y: builder.fdiv(x, y))
_define(operator.gt, Flags, lambda builder, x, y: builder.fcmp_ordered(">", x, y))
_define(operator.lt, Flags, lambda builder, x, y: builder.fcmp_ordered("<", x, y))
_define(operator.eq, Flags, lambda builder, x, y: builder.fcmp_ordered("==", x, y))
_define(operator.ne, Flags, lambda builder, x, y: builder.fcmp_unordered("!=", x, y))
_define(operator.and_, Flags, lambda builder, x, y: builder.and_(x, y))
_define(operator.or_, Flags, lambda builder, x, y: builder.or_(x, y))


@intrinsic
def repeat(_: Any, number: Any) -> Any:
    return Lanes(number), lanewise(lambda builder, lanes: lanes)


@intrinsic
def where(_: Any, flags: Any, chosen: Any, other: Any) -> Any:
    return Lanes(flags, chosen, other), lanewise(lambda builder, *parts: builder.select(*parts))


@intrinsic
def square_root(_: Any, lanes: Any) -> Any:
    def emit(builder: Any, lanes: Any) -> Any:
        return call_llvm(builder, f"llvm.sqrt.v{WIDTH}f64", Lanes.llvm, [lanes])

    return Lanes(lanes), lanewise(emit)


@intrinsic
def _from_bits(_: Any, bits: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.bitcast(builder.trunc(values[0], ir.IntType(WIDTH)), Flags.llvm)

    return Flags(types.int64), generate


@register_jitable(forceinline=True)
def leading(number: int) -> Any:
    """Flags for the first `number` lanes."""
    return _from_bits(-1 if number >= WIDTH else (1 << max(number, 0)) - 1)


@register_jitable(forceinline=True)
def backwards(start: int, end: int) -> range:
    """Where each block of lanes in start:end begins, the last one first."""
    return range(start + (end - start - 1) // WIDTH * WIDTH, start - 1, -WIDTH)


@intrinsic
def count(_: Any, flags: Any) -> Any:
    def emit(builder: Any, flags: Any) -> Any:
        bits = builder.bitcast(flags, ir.IntType(WIDTH))
        return builder.ctpop(builder.zext(bits, ir.IntType(64)))

    return types.int64(flags), lanewise(emit)


@intrinsic
def first_flagged(_: Any, flags: Any) -> Any:
    """The place of the first flagged lane, or WIDTH if there is none."""

    def emit(builder: Any, flags: Any) -> Any:
        zeros = builder.cttz(builder.bitcast(flags, ir.IntType(WIDTH)), ir.IntType(1)(0))
        return builder.zext(zeros, ir.IntType(64))

    return types.int64(flags), lanewise(emit)


@intrinsic
def lane(_: Any, lanes: Any, place: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.extract_element(*values)

    return types.float64(lanes, types.int64), generate


@register_jitable
def total(lanes: Any) -> float:
    result = 0.0
    for place in range(WIDTH):
        result += lane(lanes, place)
    return result


@intrinsic(prefer_literal=True)
def shift(_: Any, lanes: Any, distance: Any, fill: Any) -> Any:
    """Lane i gets lane i + distance, or `fill` where there is none. `distance` is a literal."""
    if not isinstance(distance, types.IntegerLiteral):
        return None
    sources = [place + distance.literal_value for place in range(WIDTH)]
    picks = [at if 0 <= at < WIDTH else WIDTH + place for place, at in enumerate(sources)]
    generate = lanewise(lambda builder, lanes, _, fill: _shuffle(builder, lanes, fill, picks))
    return Lanes(lanes, distance, fill), generate


@intrinsic
def _power_of_two(_: Any, shifted: Any) -> Any:
    """2^k, from a float whose lowest bits hold k + 1023."""

    def emit(builder: Any, lanes: Any) -> Any:
        integers = ir.VectorType(ir.IntType(64), WIDTH)
        exponent = builder.shl(builder.bitcast(lanes, integers), integers([52] * WIDTH))
        return builder.bitcast(exponent, Lanes.llvm)

    return Lanes(shifted), lanewise(emit)


_ROUNDER = 1.5 * 2**52 + 1023  # adding it leaves no bits for a fraction
_LN2 = math.log(2)
_TAYLOR = tuple(1 / math.factorial(power) for power in range(11, -1, -1))


@register_jitable(forceinline=True)
def exp(x: Any) -> Any:
    """e^x = 2^k·e^(x − k·ln 2), to a relative 1e-13. It is 0 below −708, and e^709 above 709."""
    bounded = where(x > 709.0, 709.0, x)
    shifted = bounded * (1 / _LN2) + _ROUNDER
    rest, series = bounded - (shifted - _ROUNDER) * _LN2, repeat(0.0)
    for coefficient in _TAYLOR:
        series = series * rest + coefficient
    return where(x < -708.0, 0.0, series * _power_of_two(shifted))
