"""What each instruction does, in compiled code. `each` is the instruction."""

from typing import Any

import numpy as np

from lmcredit.backends.lane_memory import load, store
from lmcredit.backends.lanes import WIDTH, exp, leading, repeat, square_root, total, where
from lmcredit.model.cpu.instructions import Code
from lmcredit.model.cpu.memory import FLOAT, Rows, flags, floats, moved, set_entry, subroutine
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
def append(each: Any, cache: Rows, new: Rows, width: int) -> None:
    """For one row, whose heads are the rows of `cache` and `new`."""
    for head in range(each.outer):
        for k, value in enumerate(floats(new, head, each.inner)):
            set_entry(cache, head, (width - 1) * each.inner + k, each.out.step, value)


@subroutine
def attend(
    each: Any, out: int, queries: int, keys: int, values: int, mask: Rows, width: int, room: int
) -> None:
    """out += softmax(queries·keys)·values for one head of the cache, which queries may share.

    `room` is memory for their scores.
    """
    depth, size, shown, start = each.inner, each.b.step, flags(mask, 0, width), 0
    while start < width - 1 and not shown[start]:  # padding costs nothing
        start += 1
    group, count, pitch = each.a.stride // (depth * FLOAT), width - start, depth * size
    scores = Rows(room, count * FLOAT)
    floats(scores, 0, group * count)[:] = 0
    seen_keys, seen_values = (
        moved(Rows(keys, pitch), start, 0),
        moved(Rows(values, pitch), start, 0),
    )
    add_dots(scores, Rows(queries, depth * FLOAT), seen_keys, Sizes(group, depth, count), size)
    for query in range(group):
        _softmax(floats(scores, query, count), shown[start:])
    add_weighted(Rows(out, depth * FLOAT), scores, seen_values, Sizes(group, count, depth), size)


@subroutine
def _softmax(scores: Any, shown: Any) -> None:
    peak, sums = np.float32(-np.inf), repeat(0.0)
    for k in range(len(scores)):
        scores[k] = scores[k] if shown[k] else -np.inf
        peak = max(peak, scores[k])
    for k in range(0, len(scores), WIDTH):
        inside = leading(len(scores) - k)
        shifted = load(scores, k, inside) - peak
        # A denormal weight would add nothing, and slow the product many times over.
        weights = where(shifted < -60.0, 0.0, exp(shifted))
        sums = sums + where(inside, weights, 0.0)
        store(scores, k, inside, weights)
    scale = np.float32(1 / total(sums))
    for k in range(len(scores)):
        scores[k] *= scale
