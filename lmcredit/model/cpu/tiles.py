"""The innermost loop of a matrix product, with its sums held in vector registers.

A tile has `height` ≤ HEIGHT rows, and its weights have `size` bytes an entry.
"""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils

from lmcredit.backends.lane_memory import from_bfloat16
from lmcredit.backends.lanes import intrinsic
from lmcredit.model.cpu.memory import FLOAT, LINE, write_prefetch

LANES = 16 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 8
HEIGHT, SPAN = 3, 4  # twelve sums and four operands fill AVX2's sixteen registers
_INT32, _INT64 = ir.IntType(32), ir.IntType(64)
_VECTOR = ir.VectorType(ir.FloatType(), LANES)


class _Tile:
    """Writes the loop for one height and size."""

    def __init__(self, builder: Any, height: int, size: int) -> None:
        self.builder, self.height, self.size = builder, height, size
        self.sums = [
            [cgutils.alloca_once_value(builder, _VECTOR(None)) for _ in range(SPAN)]
            for _ in range(height)
        ]

    def dot(self, out: Any, x: Any, w: Any, depth: Any, gap: Any, ahead: Any) -> None:
        with cgutils.for_range(self.builder, self.builder.udiv(depth, _INT64(LANES))) as loop:
            along_x, along_w = (self.times(loop.index, LANES * n) for n in (FLOAT, self.size))
            self.multiply(
                [self.load(self.at(x, i, along_x)) for i in range(self.height)],
                lambda j: self.weights(self.at(w, j, along_w)),
            )
            for line in range(0, SPAN * LANES * self.size, LINE):
                write_prefetch(self.builder, self.at(ahead, loop.index, line))
        for i, row in enumerate(self.sums):
            totals = self.totals([self.builder.load(sum_) for sum_ in row])
            for j in range(SPAN):
                self.add_to(self.at(out, i, self.times(gap, j)), self.pick(totals, totals, [j]))

    def weighted(self, out: Any, x: Any, w: Any, depth: Any) -> None:
        with cgutils.for_range(self.builder, depth) as loop:
            places = (self.at(x, i, self.times(loop.index, FLOAT)) for i in range(self.height))
            numbers = [self.load(place, ir.VectorType(ir.FloatType(), 1)) for place in places]
            self.multiply(
                [self.pick(number, number, [0] * LANES) for number in numbers],
                lambda j: self.weights(self.at(w, loop.index, j * LANES * self.size)),
            )
        for i, row in enumerate(self.sums):
            for j, sum_ in enumerate(row):
                self.add_to(self.at(out, i, j * LANES * FLOAT), self.builder.load(sum_))

    def multiply(self, xs: list[Any], weights: Callable[[int], Any]) -> None:
        builder = self.builder
        for j in range(SPAN):
            w = weights(j)
            for x, row in zip(xs, self.sums, strict=True):
                term = builder.fmul(x, w, flags=["contract"])
                builder.store(builder.fadd(builder.load(row[j]), term, flags=["contract"]), row[j])

    def totals(self, vectors: list[Any]) -> Any:
        """One vector of each vector's total."""

        def folded(a: Any, b: Any, first: range, second: range) -> Any:
            return self.builder.fadd(self.pick(a, b, [*first]), self.pick(a, b, [*second]))

        while (width := vectors[0].type.count) > SPAN:
            vectors = [folded(v, v, range(width // 2), range(width // 2, width)) for v in vectors]
        while len(vectors) > 1:
            pairs = zip(vectors[::2], vectors[1::2], strict=True)
            vectors = [folded(*two, range(0, 2 * SPAN, 2), range(1, 2 * SPAN, 2)) for two in pairs]
        return vectors[0]

    def weights(self, address: Any) -> Any:
        if self.size == FLOAT:
            return self.load(address)
        return from_bfloat16(self.builder, self.load(address, ir.VectorType(ir.IntType(16), LANES)))

    def at(self, matrix: Any, row: Any, offset: Any) -> Any:
        address, pitch = cgutils.unpack_tuple(self.builder, matrix, 2)
        return self.builder.add(self.builder.add(address, self.times(pitch, row)), _integer(offset))

    def times(self, a: Any, b: Any) -> Any:
        return self.builder.mul(a, _integer(b))

    def pick(self, a: Any, b: Any, lanes: list[int]) -> Any:
        return self.builder.shuffle_vector(a, b, ir.VectorType(_INT32, len(lanes))(lanes))

    def load(self, address: Any, kind: Any = _VECTOR) -> Any:
        return self.builder.load(self.builder.inttoptr(address, kind.as_pointer()), align=1)

    def add_to(self, address: Any, vector: Any) -> None:
        total = self.builder.fadd(self.load(address, vector.type), vector)
        self.builder.store(total, self.builder.inttoptr(address, total.type.as_pointer()), align=1)


def _integer(value: Any) -> Any:
    return _INT64(value) if isinstance(value, int) else value


def _each_case(write: Callable[..., None]) -> Callable[..., None]:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        for case in itertools.product(range(HEIGHT, 0, -1), (FLOAT, 2)):
            tests = map(builder.icmp_signed, ["=="] * 2, values[:2], map(_INT64, case))
            with builder.if_then(builder.and_(*tests)):
                write(_Tile(builder, *case), *values[2:])

    return generate


@intrinsic
def dot_tile(
    _: Any, height: Any, size: Any, out: Any, x: Any, w: Any, depth: Any, gap: Any, ahead: Any
) -> Any:
    """out[i, j] += Σₖ x[i, k]·w[j, k] for j < SPAN, out's columns being `gap` bytes apart.

    `depth` is a multiple of LANES. Each turn of the loop prefetches a row of `ahead`.
    """
    return types.void(height, size, out, x, w, depth, gap, ahead), _each_case(_Tile.dot)


@intrinsic
def weighted_tile(_: Any, height: Any, size: Any, out: Any, x: Any, w: Any, depth: Any) -> Any:
    """out[i, j] += Σₖ x[i, k]·w[k, j] for j < SPAN·LANES."""
    return types.void(height, size, out, x, w, depth), _each_case(_Tile.weighted)
