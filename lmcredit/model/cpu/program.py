"""Running a list of instructions on every row of a batch, with no Python between them."""

import math
import struct
from array import array
from collections.abc import Sequence
from functools import cache
from itertools import chain
from typing import Any

import numpy as np
import torch
from llvmlite.binding import get_host_cpu_features
from numba import carray
from torch.overrides import has_torch_function

from lmcredit.backends import lanes
from lmcredit.model.cpu.instructions import INSTRUCTION, MASK, SCORES, VALUES, Code, Instruction
from lmcredit.model.cpu.memory import FLOAT, LINE, Rows, moved, row_reader, subroutine
from lmcredit.model.cpu.operations import append, attend, pointwise
from lmcredit.model.cpu.products import STRIP, Sizes, add_dots, add_weighted
from lmcredit.model.cpu.team import (
    launcher,
    member,
    on_every_thread,
    own_share,
    team_size,
    wait_for_all,
)
from lmcredit.model.private import has_dispatch_mode
from tabular.jit import compiled, inlined

# Our kernels widen bfloat16. Where the CPU can multiply it as it is, many rows are left to torch.
MOST_BFLOAT16_ROWS = 32 if get_host_cpu_features().get("avx512bf16") else math.inf
_HEADER = 4  # the instructions' address and number, the rows, and the cache's width
_PRODUCTS_A_THREAD = 2**15
_ROWS_A_THREAD = 32  # enough that reading all the weights takes less time than using them
_ANY_TENSOR = torch.empty(0, device="cpu")
_instructions = row_reader(INSTRUCTION)


def available() -> bool:
    """Whether programs can run here, and nobody has asked to see or change torch's operations."""
    watched = torch.is_autocast_enabled("cpu") or has_torch_function((_ANY_TENSOR,))
    return not watched and not has_dispatch_mode() and launcher() is not None


class Program:
    def __init__(self, instructions: Sequence[Instruction]) -> None:
        self._array = np.array([(*each[:3], *chain(*each[3:])) for each in instructions], np.int64)
        self._header = self._array.ctypes.data, len(instructions)
        products = (each for each in instructions if each.code in (Code.DOTS, Code.WEIGHTED))
        self._weights = sum(each.outer * each.inner for each in products)
        attending = (each for each in instructions if each.code == Code.ATTEND)
        self._group = max((each.a.stride // (each.inner * FLOAT) for each in attending), default=0)

    def run(self, rows: int, width: int, places: Sequence[int]) -> None:
        """`places` holds the address and the pitch of each one from SCRATCH on."""
        threads = min(torch.get_num_threads(), 1 + rows * self._weights // _PRODUCTS_A_THREAD)
        scores = array("f", bytes(threads * (pitch := self._group * width * FLOAT + LINE)))
        call = *self._header, rows, width, 0, 0, scores.buffer_info()[0], pitch, *places
        _runner()(struct.pack(f"{len(call)}q", *call), threads)


@cache
def _runner() -> Any:
    return on_every_thread(compiled(_execute, lanes, error_model="numpy", no_cfunc_wrapper=False))


def _execute(data: Any) -> None:
    """With many rows each thread keeps to its own. With few, they share out weights and heads."""
    call = carray(data, _HEADER, np.int64)
    rows, width = call[2], call[3]
    apart, (top, bottom) = rows >= _ROWS_A_THREAD * team_size(), own_share(rows, 1)
    shared = False
    for each in _instructions(Rows(call[0], 0), 0, call[1]):
        was_shared, shared = (
            shared,
            not apart and each.code > Code.MEAN and each.code != Code.APPEND,
        )
        if was_shared or shared:
            wait_for_all()
        out, a, b = _locate(call, each.out), _locate(call, each.a), _locate(call, each.b)
        if each.code <= Code.MEAN:
            for row in range(top, bottom):
                target = _within(out, row, each.out.stride)
                pointwise(
                    each, target, _within(a, row, each.a.stride), _within(b, row, each.b.stride)
                )
        elif each.code == Code.APPEND:
            for row in range(top, bottom):
                heads = _within(out, row, out.pitch // each.outer)
                append(each, heads, _within(a, row, each.a.stride), width)
        elif each.code == Code.ATTEND:
            values, mask = _place(call, VALUES), _place(call, MASK)
            first, last = own_share(rows * each.outer, each.outer if apart else 1)
            room = moved(_place(call, SCORES), member(), 0).address
            for task in range(first, last):
                row, head = divmod(task, each.outer)
                own, cached = head * each.a.stride, head * (b.pitch // each.outer)
                target, queries = moved(out, row, own).address, moved(a, row, own).address
                keys, held = moved(b, row, cached).address, moved(values, row, cached).address
                attend(each, target, queries, keys, held, moved(mask, row, 0), width, room)
        elif apart:
            _multiply(each, moved(out, top, 0), moved(a, top, 0), b, bottom - top, 0, each.outer)
        else:
            _multiply(each, out, a, b, rows, *own_share(each.outer, STRIP))


@subroutine
def _multiply(each: Any, out: Rows, x: Rows, b: Rows, rows: int, first: int, last: int) -> None:
    """The outputs first:last."""
    size, w = each.b.step, Rows(b.address, each.b.stride)
    target, sizes = moved(out, 0, first * FLOAT), Sizes(rows, each.inner, last - first)
    if each.code == Code.DOTS:
        add_dots(target, x, moved(w, first, 0), sizes, size)
    else:
        add_weighted(target, x, moved(w, 0, first * size), sizes, size)


@inlined
def _place(call: Any, place: int) -> Rows:
    return Rows(call[_HEADER + 2 * place], call[_HEADER + 2 * place + 1])


@inlined
def _locate(call: Any, operand: Any) -> Rows:
    return moved(_place(call, operand.place), 0, operand.offset)


@inlined
def _within(matrix: Rows, row: int, stride: int) -> Rows:
    """One row, cut into runs."""
    return Rows(moved(matrix, row, 0).address, stride)
