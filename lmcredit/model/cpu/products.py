"""Matrix products of few rows, which read each weight once, where it lies.

A BLAS first copies the weights into a layout of its own, and with few rows that takes longest.
Both functions add to `out`. `w` has `size` bytes an entry.
"""

from typing import Any, NamedTuple

import numpy as np
from numba.extending import register_jitable

from lmcredit.model.cpu import memory
from lmcredit.model.cpu.memory import FLOAT, LINE, Rows, entry, floats, moved, subroutine
from lmcredit.model.cpu.tiles import HEIGHT, LANES, SPAN, dot_tile, weighted_tile
from tabular.jit import BARE

STRIP = SPAN * LANES  # columns
_LONGEST_DOT = 1024  # so that a tile's weights stay in the first cache
_HELD = 2**18  # bytes of rows that stay in the second cache while the weights go by
_FEW_ROWS, _SHORT_SUM, _LONG_SUM = 24, 16, 64
_PANEL = _LONG_SUM * STRIP * FLOAT


class Sizes(NamedTuple):
    rows: int
    depth: int
    columns: int


@subroutine
def add_dots(out: Rows, x: Rows, w: Rows, sizes: Sizes, size: int) -> None:
    """out += x @ w.T"""
    rows, depth, columns = sizes
    deep, wide = depth // LANES * LANES, columns // SPAN * SPAN
    length = _even_share(deep, _LONGEST_DOT, LANES)
    held = _even_share(rows, max(_HELD // (FLOAT * depth), 8 * HEIGHT), HEIGHT)
    # With few rows all the time goes to memory, which gives several long streams faster than one.
    apart = rows <= 2 * HEIGHT
    gap, step = (wide // SPAN, 1) if apart else (1, SPAN)
    for top in range(0, rows, held):
        bottom = min(top + held, rows)
        # Otherwise the next tile's weights arrive at an even pace while this one's are used.
        pace = 0 if apart else -(-STRIP * size // -(-(bottom - top) // HEIGHT))
        for j in range(0, wide // SPAN * step, step):
            ahead = Rows(x.address if apart else moved(w, j + SPAN, 0).address, pace)
            for k in range(0, deep, length):
                part, tile = min(length, deep - k), Rows(moved(w, j, k * size)[0], gap * w.pitch)
                i = top
                while i < bottom:
                    target, source = moved(out, i, j * FLOAT), moved(x, i, k * FLOAT)
                    height = 2 if bottom - i == 4 else min(HEIGHT, bottom - i)  # 1 would be slow
                    dot_tile(height, size, target, source, tile, part, gap * FLOAT, ahead)
                    i, ahead = i + height, moved(ahead, part // LANES, 0)
    for j in range(0 if deep < depth else wide, columns):  # what whole tiles leave
        k = deep if j < wide else 0
        for i in range(rows):
            rest = floats(moved(x, i, k * FLOAT), 0, depth - k)
            floats(out, i, columns)[j] += _plain_dot(rest, moved(w, j, k * size), size)


@subroutine
def add_weighted(out: Rows, x: Rows, w: Rows, sizes: Sizes, size: int) -> None:
    """out += x @ w"""
    rows, depth, columns = sizes
    wide = columns // STRIP * STRIP
    # For many rows a tile's weights are copied together: far apart, they would share cache sets.
    copies, panel = rows > _FEW_ROWS, Rows(memory.on_stack(_PANEL), STRIP * size)
    length = _LONG_SUM if copies else _SHORT_SUM
    lines = -(-length * STRIP * size // (LINE * -(-rows // HEIGHT)))
    for k in range(0, depth, length):
        part, ahead, offset = min(length, depth - k), moved(w, k + length, 0), 0
        for j in range(0, wide, STRIP):
            tile = moved(w, k, j * size)
            tile = _copied(panel, tile, part) if copies else tile
            for i in range(0, rows, HEIGHT):
                # The next rows of weights arrive in order, at an even pace.
                ahead, offset = _prefetch(ahead, offset, wide * size, lines)
                target, source = moved(out, i, j * FLOAT), moved(x, i, k * FLOAT)
                weighted_tile(min(HEIGHT, rows - i), size, target, source, tile, part)
    for i in range(rows if wide < columns else 0):  # what whole tiles leave
        rest = floats(moved(out, i, wide * FLOAT), 0, columns - wide)
        _add_plain_weighted(rest, floats(x, i, depth), moved(w, 0, wide * size), size)


@subroutine
def _copied(target: Rows, source: Rows, rows: int) -> Rows:
    for row in range(rows):
        for at in range(0, target.pitch, LINE):
            memory.copy_line(moved(target, row, at).address, moved(source, row, at).address)
    return target


@subroutine
def _prefetch(matrix: Rows, offset: int, width: int, lines: int) -> tuple[Rows, int]:
    """Ask for the next lines of rows that have `width` bytes. Gives the row and offset reached."""
    for _ in range(lines):
        memory.prefetch(matrix.address + offset)
        offset += LINE
        if offset == width:
            matrix, offset = moved(matrix, 1, 0), 0
    return matrix, offset


@subroutine
def _even_share(total: int, most: int, unit: int) -> int:
    """The size, in whole units, of the fewest equal parts that are about `most` at the most."""
    parts = max(-(-total // most), 1)
    return max(-(-total // (parts * unit)), 1) * unit


@register_jitable(fastmath={"reassoc", "contract"}, **BARE)  # so that the sum is vectorised
def _plain_dot(x: Any, w: Rows, size: int) -> Any:
    total = np.float32(0)
    for k in range(len(x)):
        total += x[k] * entry(w, 0, k, size)
    return total


@subroutine
def _add_plain_weighted(out: Any, x: Any, w: Rows, size: int) -> None:
    for k in range(len(x)):
        for j in range(len(out)):
            out[j] += x[k] * entry(w, k, j, size)
