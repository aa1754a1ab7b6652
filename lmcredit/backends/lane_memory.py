"""Moving `Lanes` to and from arrays, in compiled code.

    load(source, place, flags)          flagged lane i gets source[place + i], and the others 0
    store(target, place, flags, lanes)  the reverse
    expand, compress                    the same with no gaps: the j-th flagged lane is place + j

Arrays are touched only where flagged. `place` is a flat index, or (row, flat index) for an array
that may be a slice of wider rows. A source can also be one number, for every lane. Numba has no
bfloat16, so uint16 stands for it.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from lmcredit.backends.lanes import WIDTH, Lanes, call_llvm, intrinsic, lanewise

_INT32 = ir.IntType(32)
_ALIGNMENT = {"load": [_INT32(1)], "store": [_INT32(1)], "expandload": [], "compressstore": []}
_AHEAD = 512  # elements


def from_bfloat16(builder: Any, halves: Any) -> Any:
    """The float32 vector whose upper halves these are."""
    words = ir.VectorType(_INT32, width := halves.type.count)
    bits = builder.shl(builder.zext(halves, words), words([16] * width))
    return builder.bitcast(bits, ir.VectorType(ir.FloatType(), width))


def _masked(operation: str, vector: Any) -> str:
    pointer = ".p0" * len(_ALIGNMENT[operation])
    return f"llvm.masked.{operation}.v{WIDTH}{vector.element.intrinsic_name}{pointer}"


def _locate(context: Any, builder: Any, kind: Any, value: Any, place: Any) -> tuple[Any, Any]:
    """The address of a place in an array, and the type of a vector of its elements."""
    array = context.make_array(kind)(context, builder, value)
    if not isinstance(place.type, ir.IntType):
        row, place = cgutils.unpack_tuple(builder, place)
        if kind.layout != "C":
            size = array.itemsize.type(context.get_abi_sizeof(array.data.type.pointee))
            pitch = builder.sdiv(builder.extract_value(array.strides, 0), size)
            spare = builder.sub(pitch, builder.extract_value(array.shape, 1))
            place = builder.add(place, builder.mul(row, spare))
    address = builder.gep(array.data, [place])
    # Most kernels walk backwards, which the CPU predicts poorly. A prefetch may name any address.
    later = builder.bitcast(builder.gep(address, [_INT32(-_AHEAD)]), cgutils.voidptr_t)
    call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), [later, *map(_INT32, (0, 3, 1))])
    return address, ir.VectorType(context.get_data_type(kind.dtype), WIDTH)


def _if_all(builder: Any, flags: Any) -> Any:
    bits = builder.bitcast(flags, ir.IntType(WIDTH))
    return builder.if_else(builder.icmp_signed("==", bits, bits.type(-1)), likely=True)


def _widen(builder: Any, raw: Any, dtype: types.Type) -> Any:
    if dtype == types.boolean:
        return builder.uitofp(builder.icmp_unsigned("!=", raw, raw.type(None)), Lanes.llvm)
    if dtype == types.uint16:
        raw = from_bfloat16(builder, raw)
    widen = builder.sitofp if isinstance(raw.type.element, ir.IntType) else builder.fpext
    return widen(raw, Lanes.llvm)


def _reader(operation: str) -> Any:
    @intrinsic
    def read(_: Any, source: Any, place: Any, flags: Any) -> Any:
        def repeated(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return lanewise(lambda _, lanes: lanes)(context, builder, Lanes(source), values[:1])

        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            array, place, flags = values
            address, vector = _locate(context, builder, source, array, place)
            slot = cgutils.alloca_once(builder, vector)
            with _if_all(builder, flags) as (whole, partial):
                with whole:
                    pointer = builder.bitcast(address, vector.as_pointer())
                    builder.store(builder.load(pointer, align=1), slot)
                with partial:
                    arguments = [address, *_ALIGNMENT[operation], flags, vector(None)]
                    raw = call_llvm(builder, _masked(operation, vector), vector, arguments)
                    builder.store(raw, slot)
            return _widen(builder, builder.load(slot), source.dtype)

        signature = Lanes(source, types.unliteral(place), flags)
        return signature, generate if isinstance(source, types.Array) else repeated

    return read


def _writer(operation: str) -> Any:
    @intrinsic
    def write(_: Any, target: Any, place: Any, flags: Any, lanes: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
            array, place, flags, lanes = values
            address, vector = _locate(context, builder, target, array, place)
            raw = builder.fptrunc(lanes, vector)
            with _if_all(builder, flags) as (whole, partial):
                with whole:
                    builder.store(raw, builder.bitcast(address, vector.as_pointer()), align=1)
                with partial:
                    arguments = [raw, address, *_ALIGNMENT[operation], flags]
                    call_llvm(builder, _masked(operation, vector), ir.VoidType(), arguments)

        return types.void(target, types.int64, flags, lanes), generate

    return write


load, store = _reader("load"), _writer("store")
expand, compress = _reader("expandload"), _writer("compressstore")
