"""What each instruction does, in compiled code. `each` is the instruction."""

from typing import Any, NamedTuple

import numpy as np

from lmcredit.backends.lane_memory import load, store
from lmcredit.backends.lanes import WIDTH, exp, lane, leading, repeat, square_root, total, where
from lmcredit.model.cpu.instructions import Code
from lmcredit.model.cpu.memory import FLOAT, Rows, floats, moved, set_entry, subroutine
from lmcredit.model.cpu.products import Sizes, add_dots, add_weighted
from tabular.jit import inlined


@subroutine
def pointwise(each: Any, out: Rows, a: Rows, b: Rows) -> None:
    """For one row, whose runs are the rows of `out`, `a` and `b`."""
    code, count, a_moves, b_moves = each.code, each.inner, each.a.step > 0, each.b.step > 0
    for run in range(each.outer):
        target, xs, ys = floats(out, run, count), floats(a, run, count), floats(b, run, count)
        x, y = xs[0], ys[0]
        if code == Code.MUL:  # these two are nearly all, and the compiler vectorises them
            for k in range(count):
                target[k] = (xs[k] if a_moves else x) * (ys[k] if b_moves else y)
        elif code == Code.ADD:
            for k in range(count):
                target[k] = (xs[k] if a_moves else x) + (ys[k] if b_moves else y)
        elif code == Code.MEAN:
            sums = repeat(0.0)
            for k in range(0, count, WIDTH):
                sums = sums + load(xs, k, leading(count - k))
            target[0] = total(sums) / count
        else:
            for k in range(0, count, WIDTH):
                inside = leading(count - k)
                left = load(xs, k, inside) if a_moves else repeat(x)
                right = load(ys, k, inside) if b_moves else repeat(y)
                store(target, k, inside, _apply(code, left, right))


@inlined
def _apply(code: int, x: Any, y: Any) -> Any:
    if code == Code.SUB:
        return x - y
    if code == Code.DIV:
        return x / y
    if code == Code.RSQRT:
        return 1.0 / square_root(x)
    if code == Code.RELU:
        return where(x < 0.0, 0.0, x)
    if code == Code.GELU:  # Φ by Abramowitz and Stegun's 26.2.17, to 7.5e-8
        t, series = 1.0 / (1.0 + 0.2316419 * where(x < 0.0, 0.0 - x, x)), repeat(0.0)
        for coefficient in (1.330274429, -1.821255978, 1.781477937, -0.356563782, 0.319381530):
            series = (series + coefficient) * t
        tail = exp(-0.5 * x * x) * series * (2 * np.pi) ** -0.5
        return x * where(x < 0.0, tail, 1.0 - tail)
    # (1 + tanh u)/2 is the sigmoid of 2u.
    logit = x * (1.0 + 0.044715 * x * x) * (8 / np.pi) ** 0.5 if code == Code.GELU_TANH else x
    return (repeat(1.0) if code == Code.SIGMOID else x) / (1.0 + exp(0.0 - logit))


@subroutine
def multiply(each: Any, out: Rows, x: Rows, b: Rows, rows: int, first: int, last: int) -> None:
    """For the outputs first:last."""
    size, w = each.b.step, Rows(b.address, each.b.stride)
    target, sizes = moved(out, 0, first * FLOAT), Sizes(rows, each.inner, last - first)
    if each.code == Code.DOTS:
        add_dots(target, x, moved(w, first, 0), sizes, size)
    else:
        add_weighted(target, x, moved(w, 0, first * size), sizes, size)


@subroutine
def append(each: Any, cache: Rows, new: Rows, width: int) -> None:
    """For one row, whose heads are the rows of `cache` and `new`."""
    for head in range(each.outer):
        for k, value in enumerate(floats(new, head, each.inner)):
            set_entry(cache, head, (width - 1) * each.inner + k, each.out.step, value)


class Head(NamedTuple):
    """One head of one row of the cache. Columns first:split are read from the row's stem."""

    keys: int  # the addresses of column 0
    values: int
    stem_keys: int  # and of column `first`
    stem_values: int
    first: int
    split: int


@subroutine
def attend(each: Any, out: int, queries: int, head: Head, shown: Any, room: int) -> None:
    """out += softmax(queries·keys)·values for the queries that share a head.

    `shown` is the mask, and `room` is memory for the scores.
    """
    depth, size, start, width = each.inner, each.b.step, head.first, len(shown)
    while start < width - 1 and not shown[start]:  # what a window hides costs nothing
        start += 1
    group, pitch, split = each.a.stride // (depth * FLOAT), depth * size, max(head.split, start)
    padded = -(-(width - start) // WIDTH) * WIDTH
    scores, asking = Rows(room, padded * FLOAT), Rows(queries, depth * FLOAT)
    skipped, own = (start - head.first) * pitch, split * pitch
    parts = (
        (0, split - start, head.stem_keys + skipped, head.stem_values + skipped),
        ((split - start) * FLOAT, width - split, head.keys + own, head.values + own),
    )
    floats(scores, 0, group * padded)[:] = 0
    for at, count, keys, _ in parts:
        add_dots(moved(scores, 0, at), asking, Rows(keys, pitch), Sizes(group, depth, count), size)
    for query in range(group):
        _softmax(floats(scores, query, padded), shown[start:])
    for at, count, _, values in parts:
        target, sizes = Rows(out, depth * FLOAT), Sizes(group, count, depth)
        add_weighted(target, moved(scores, 0, at), Rows(values, pitch), sizes, size)


@subroutine
def _softmax(scores: Any, shown: Any) -> None:
    """`scores` is padded to whole blocks of lanes."""
    for k in range(len(shown)):
        scores[k] = scores[k] if shown[k] else -np.inf
    for k in range(len(shown), len(scores)):
        scores[k] = -np.inf
    every, peaks, sums, peak = leading(WIDTH), repeat(-np.inf), repeat(0.0), -np.inf
    for k in range(0, len(scores), WIDTH):
        x = load(scores, k, every)
        peaks = where(x > peaks, x, peaks)
    for k in range(WIDTH):
        peak = max(peak, lane(peaks, k))
    for k in range(0, len(scores), WIDTH):
        x = load(scores, k, every) - peak
        # A denormal weight would add nothing, and slow the product many times over.
        weights = where(x < -60.0, 0.0, exp(x))
        sums = sums + weights
        store(scores, k, every, weights)
    scale = np.float32(1 / total(sums))
    for k in range(len(scores)):
        scores[k] *= scale
