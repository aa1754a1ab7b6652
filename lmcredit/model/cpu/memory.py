"""Reaching memory by its address, in compiled code. Addresses and pitches are in bytes."""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import from_dtype, types
from numba.core import cgutils
from numba.extending import register_jitable

from lmcredit.backends.lanes import call_llvm, intrinsic
from tabular.jit import BARE, inlined

FLOAT = 4  # bytes. Weights and the cache may also have 2, and are then bfloat16
LINE = 64  # of the CPU's cache
subroutine = register_jitable(**BARE)


class Rows(NamedTuple):
    """A matrix whose rows are each contiguous."""

    address: int
    pitch: int  # from one row to the next


@inlined
def moved(matrix: Rows, rows: int, offset: int) -> Rows:
    return Rows(matrix.address + rows * matrix.pitch + offset, matrix.pitch)


def row_reader(element: Any) -> Any:
    @intrinsic
    def read(_: Any, matrix: Any, row: Any, count: Any) -> Any:
        """The start of a row, as an array."""
        kind = types.Array(from_dtype(np.dtype(element)), 1, "C")

        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            matrix, row, count = values
            address, pitch = cgutils.unpack_tuple(builder, matrix)
            array = context.make_array(kind)(context, builder)
            step = cgutils.intp_t(np.dtype(element).itemsize)
            data = builder.inttoptr(builder.add(address, builder.mul(row, pitch)), array.data.type)
            context.populate_array(
                array, data=data, shape=[count], strides=[step], itemsize=step, meminfo=None
            )
            return array._getvalue()

        return kind(matrix, types.int64, types.int64), generate

    return read


floats, flags, integers, _halves = map(row_reader, (np.float32, np.bool_, np.int64, np.uint16))


@inlined
def entry(matrix: Rows, row: int, column: int, size: int) -> Any:
    """One number of a float32 or bfloat16 matrix."""
    if size == FLOAT:
        return floats(matrix, row, column + 1)[column]
    upper = _halves(matrix, row, column + 1)[column]
    return np.uint32(upper << 16).view(np.float32)


@inlined
def set_entry(matrix: Rows, row: int, column: int, size: int, value: Any) -> None:
    """The reverse, rounding to the nearest and ties to even."""
    if size == FLOAT:
        floats(matrix, row, column + 1)[column] = value
    else:
        bits = np.int64(np.float32(value).view(np.uint32))
        upper = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16 if value == value else 0x7FC0
        _halves(matrix, row, column + 1)[column] = upper


def write_prefetch(builder: Any, address: Any) -> None:
    options = [cgutils.int32_t(n) for n in (0, 2, 1)]  # to read, into the second cache, as data
    line = builder.inttoptr(address, cgutils.voidptr_t)
    call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), [line, *options])


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    """Ask for a line from main memory, without waiting. Any address will do."""
    return types.void(address), lambda _, builder, __, values: write_prefetch(builder, *values)


@intrinsic
def copy_line(_: Any, target: Any, source: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        line = ir.VectorType(cgutils.int8_t, LINE).as_pointer()
        target, source = (builder.inttoptr(address, line) for address in values)
        builder.store(builder.load(source, align=1), target, align=1)

    return types.void(target, source), generate


@intrinsic(prefer_literal=True)
def on_stack(_: Any, size: Any) -> Any:
    """The address of `size` bytes, a constant, that last until the calling function returns."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        room = cgutils.alloca_once(builder, cgutils.int8_t, size.literal_value)
        room.align = LINE
        return builder.ptrtoint(room, cgutils.intp_t)

    return types.int64(size), generate
