"""Arithmetic on one row of a batch, as a list of instructions that compiled code runs on every row.

An instruction gives `outer` runs of `inner` float32 numbers. An operand lies at an offset from one
of the call's places, each of which has an address for row 0 and a pitch between rows.
"""

import struct
from collections.abc import Sequence
from enum import IntEnum
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numba import carray
from numba.extending import register_jitable
from torch import Tensor, nn
from torch.overrides import has_torch_function

from lmcredit.backends import lanes
from lmcredit.backends.lane_memory import load, store
from lmcredit.backends.lanes import WIDTH, exp, leading, repeat, square_root, total, where
from lmcredit.model.cpu.memory import (
    FLOAT,
    Rows,
    flags,
    floats,
    moved,
    row_reader,
    set_entry,
    subroutine,
)
from lmcredit.model.cpu.products import STRIP, Sizes, add_dots, add_weighted
from lmcredit.model.cpu.team import launcher, on_every_thread, own_share, wait_for_all
from tabular.jit import compiled, inlined


class Code(IntEnum):
    # out = f(a, b)
    ADD, SUB, MUL, DIV, RSQRT, RELU, SIGMOID, SILU, GELU_TANH, GELU, MEAN = range(11)
    # The threads share the work otherwise than by rows. b holds weights, or keys.
    DOTS, WEIGHTED, ATTEND, APPEND = range(11, 15)


# The places of a call. The first holds what no row has to itself: its address and pitch are 0.
FIXED, SCRATCH, RESULT, KEYS, VALUES, MASK, INPUTS = range(7)


class Operand(NamedTuple):
    place: int = FIXED
    offset: int = 0
    stride: int = 0  # from one run to the next
    step: int = 0  # within a run: 0 repeats one number


class Instruction(NamedTuple):
    code: int
    outer: int
    inner: int
    out: Operand
    a: Operand
    b: Operand


_OPERAND = np.dtype([(name, np.int64) for name in Operand._fields])
_INSTRUCTION = np.dtype(
    [(name, np.int64 if at < 3 else _OPERAND) for at, name in enumerate(Instruction._fields)]
)
_instructions = row_reader(_INSTRUCTION)
_HEADER = 4  # the instructions' address and number, the rows, and the cache's width
_WEIGHTS_A_THREAD = 2**15
_TENSOR = torch.empty(0, device="cpu")
DTYPES = torch.float32, torch.bfloat16  # of weights and the cache


def available() -> bool:
    """Whether programs can run here, and nobody has asked to see or change torch's operations."""
    watched = torch.is_autocast_enabled("cpu") or has_torch_function((_TENSOR,))
    return not watched and launcher() is not None


def matrix_operand(weight: Tensor, place: int = FIXED) -> tuple[Code, Operand] | None:
    """How to add x @ weight.T to a result, or None if no kernel can read these weights."""
    plain = type(weight) in (Tensor, nn.Parameter) and weight.layout == torch.strided
    if not plain or not weight.is_cpu or weight.dtype not in DTYPES or weight.ndim != 2:
        return None
    (across, down), size = weight.stride(), weight.element_size()
    if 1 not in (across, down) or not weight.data_ptr():
        return None
    code, pitch = (Code.DOTS, across) if down == 1 else (Code.WEIGHTED, down)
    return code, Operand(place, weight.data_ptr() if place == FIXED else 0, pitch * size, size)


class Program:
    def __init__(self, instructions: Sequence[Instruction]) -> None:
        self._array = np.array(instructions, _INSTRUCTION)
        self._header = self._array.ctypes.data, len(instructions)
        products = (each for each in instructions if each.code in (Code.DOTS, Code.WEIGHTED))
        self._weights = sum(each.outer * each.inner for each in products)

    def run(self, rows: int, width: int, places: Sequence[int]) -> None:
        """`places` holds the address and pitch of each one after FIXED."""
        call = struct.pack(
            f"{_HEADER + 2 + len(places)}q", *self._header, rows, width, 0, 0, *places
        )
        _runner()(call, min(torch.get_num_threads(), 1 + rows * self._weights // _WEIGHTS_A_THREAD))


@cache
def _runner() -> Any:
    return on_every_thread(compiled(_execute, lanes, error_model="numpy", no_cfunc_wrapper=False))


def _execute(data: Any) -> None:
    call = carray(data, _HEADER, np.int64)
    instructions, rows, width = _instructions(Rows(call[0], 0), 0, call[1]), call[2], call[3]
    by_rows = True
    for each in instructions:
        # A thread keeps its own rows, so it need not wait between two instructions on rows.
        if not by_rows or each.code >= Code.DOTS:
            wait_for_all()
        by_rows = each.code < Code.DOTS
        out, a, b = _locate(call, each.out), _locate(call, each.a), _locate(call, each.b)
        if by_rows:
            first, last = own_share(rows, 1)
            for row in range(first, last):
                _map(each, moved(out, row, 0), moved(a, row, 0), moved(b, row, 0))
        elif each.code == Code.APPEND:
            _append(each, out, a, rows, width)
        elif each.code == Code.ATTEND:
            _attend(each, out, a, b, _place(call, VALUES), _place(call, MASK), rows, width)
        else:
            _multiply(each, out, a, Rows(b.address, each.b.stride), rows)


@inlined
def _place(call: Any, place: int) -> Rows:
    return Rows(call[_HEADER + 2 * place], call[_HEADER + 2 * place + 1])


@inlined
def _locate(call: Any, operand: Any) -> Rows:
    return moved(_place(call, operand.place), 0, operand.offset)


@subroutine
def _multiply(each: Any, out: Rows, x: Rows, w: Rows, rows: int) -> None:
    """out += x·w, with `inner` inputs and `outer` outputs."""
    size, (first, last) = each.b.step, own_share(each.outer, STRIP)
    target, sizes = moved(out, 0, first * FLOAT), Sizes(rows, each.inner, last - first)
    if each.code == Code.DOTS:
        add_dots(target, x, moved(w, first, 0), sizes, size)
    else:
        add_weighted(target, x, moved(w, 0, first * size), sizes, size)


@subroutine
def _append(each: Any, cache: Rows, new: Rows, rows: int, width: int) -> None:
    """Each of `outer` heads gets `inner` numbers in the cache's last column."""
    size, (first, last) = each.out.step, own_share(rows, 1)
    for row in range(first, last):
        heads = Rows(
            moved(cache, row, (width - 1) * each.inner * size).address, cache.pitch // each.outer
        )
        for head in range(each.outer):
            source = floats(moved(new, row, head * each.a.stride), 0, each.inner)
            for k in range(each.inner):
                set_entry(heads, head, k, size, source[k])


@register_jitable(error_model="numpy")
def _attend(
    each: Any, out: Rows, queries: Rows, keys: Rows, values: Rows, mask: Rows, rows: int, width: int
) -> None:
    """out += softmax(queries·keys)·values for each of `outer` heads, which queries may share."""
    heads, depth, size = each.outer, each.inner, each.b.step
    group, column = each.a.stride // (depth * FLOAT), depth * size
    room = np.empty(group * width, np.float32)
    scores = Rows(np.int64(room.ctypes.data), width * FLOAT)
    first, last = own_share(rows * heads, 1)
    for task in range(first, last):
        row, head = divmod(task, heads)
        shown, start = flags(mask, row, width), 0
        while start < width - 1 and not shown[start]:  # padding costs nothing
            start += 1
        cached, count = head * (keys.pitch // heads) + start * column, width - start
        own_keys = Rows(moved(keys, row, cached).address, column)
        own_values = Rows(moved(values, row, cached).address, column)
        asking = Rows(moved(queries, row, head * each.a.stride).address, depth * FLOAT)
        target = Rows(moved(out, row, head * each.a.stride).address, depth * FLOAT)
        room[:] = 0
        add_dots(scores, asking, own_keys, Sizes(group, depth, count), size)
        for query in range(group):
            _softmax(floats(scores, query, count), shown[start:])
        add_weighted(target, scores, own_values, Sizes(group, count, depth), size)
    room[0] = 0  # alive until here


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


@subroutine
def _map(each: Any, out: Rows, a: Rows, b: Rows) -> None:
    """One row's share of an instruction that reads no other row."""
    code, count = each.code, each.inner
    for run in range(each.outer):
        target = floats(Rows(out.address, each.out.stride), run, count)
        xs = floats(Rows(a.address, each.a.stride), run, count)
        ys = floats(Rows(b.address, each.b.stride), run, count)
        sums = repeat(0.0)
        for k in range(0, count, WIDTH):
            inside = leading(count - k)
            x = load(xs, k, inside) if each.a.step else repeat(xs[0])
            if code == Code.MEAN:
                sums = sums + x
            else:
                y = load(ys, k, inside) if each.b.step else repeat(ys[0])
                store(target, k, inside, _apply(code, x, y))
        if code == Code.MEAN:
            target[0] = total(sums) / count


@inlined
def _apply(code: int, x: Any, y: Any) -> Any:
    if code == Code.MUL:
        return x * y
    if code == Code.ADD:
        return x + y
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
