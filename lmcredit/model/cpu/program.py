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
from lmcredit.model.cpu import team
from lmcredit.model.cpu.instructions import INSTRUCTION, Code, Instruction, Place
from lmcredit.model.cpu.memory import FLOAT, LINE, Rows, flags, integers, moved, row_reader
from lmcredit.model.cpu.operations import Head, append, attend, multiply, pointwise
from lmcredit.model.cpu.products import STRIP
from lmcredit.model.private import has_dispatch_mode
from tabular.jit import compiled, inlined

# Our kernels widen bfloat16. Where the CPU can multiply it as it is, many rows are left to torch.
MOST_BFLOAT16_ROWS = 32 if get_host_cpu_features().get("avx512bf16") else math.inf
_HEADER = 4  # the instructions' address and number, the rows, and the cache's width
_WORTH_SHARING = 2**16  # multiplications
_ROWS_A_THREAD = 32  # enough that reading all the weights takes less time than using them
_ANY_TENSOR = torch.empty(0, device="cpu")
_instructions = row_reader(INSTRUCTION)


def available() -> bool:
    """Whether programs can run here, and nobody has asked to see or change torch's operations."""
    watched = torch.is_autocast_enabled("cpu") or has_torch_function((_ANY_TENSOR,))
    return not watched and not has_dispatch_mode() and team.launcher() is not None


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
        # One thread or all: OpenMP ends the threads that a smaller team leaves out.
        threads = torch.get_num_threads() if rows * self._weights >= _WORTH_SHARING else 1
        pitch = self._group * (width + lanes.WIDTH) * FLOAT + LINE
        scores = array("b", bytes(threads * pitch))
        call = *self._header, rows, width, 0, 0, scores.buffer_info()[0], pitch, *places
        _runner()(struct.pack(f"{len(call)}q", *call), threads)


@cache
def _runner() -> Any:
    return team.on_every_thread(compiled(_execute, lanes, error_model="numpy"))


def _execute(data: Any) -> None:
    """With many rows each thread keeps to its own. With few, they share out weights and heads."""
    call = carray(data, _HEADER, np.int64)
    rows, width = call[2], call[3]
    top, bottom = team.own_share(rows, 1)
    apart, was_shared = rows >= _ROWS_A_THREAD * team.size(), False
    for each in _instructions(Rows(call[0], 0), 0, call[1]):
        shared = not apart and each.code in (Code.DOTS, Code.WEIGHTED, Code.ATTEND)
        if was_shared or shared:
            team.wait_for_all()
        was_shared = shared
        out, a, b = _locate(call, each.out), _locate(call, each.a), _locate(call, each.b)
        if each.code <= Code.MEAN:
            for row in range(top, bottom):
                x, y = _runs(a, row, each.a.stride), _runs(b, row, each.b.stride)
                pointwise(each, _runs(out, row, each.out.stride), x, y)
        elif each.code == Code.APPEND:
            for row in range(top, bottom):
                heads = _runs(out, row, out.pitch // each.outer)
                append(each, heads, _runs(a, row, each.a.stride), width)
        elif each.code == Code.ATTEND:
            room = moved(_place(call, Place.SCORES), team.member(), 0).address
            first, last = team.own_share(rows * each.outer, each.outer if apart else 1)
            for task in range(first, last):
                row, number = divmod(task, each.outer)
                own, head = number * each.a.stride, _head(call, row, number, each.outer)
                shown = flags(_place(call, Place.MASK), row, width)
                attend(each, moved(out, row, own)[0], moved(a, row, own)[0], head, shown, room)
        elif apart:
            multiply(each, moved(out, top, 0), moved(a, top, 0), b, bottom - top, 0, each.outer)
        else:
            unit = LINE // FLOAT if each.code == Code.DOTS else STRIP
            multiply(each, out, a, b, rows, *team.own_share(each.outer, unit))


@inlined
def _place(call: Any, place: int) -> Rows:
    return Rows(call[_HEADER + 2 * place], call[_HEADER + 2 * place + 1])


@inlined
def _locate(call: Any, operand: Any) -> Rows:
    return moved(_place(call, operand.place), 0, operand.offset)


@inlined
def _runs(matrix: Rows, row: int, stride: int) -> Rows:
    """One row, cut into runs."""
    return Rows(moved(matrix, row, 0).address, stride)


@inlined
def _head(call: Any, row: int, number: int, heads: int) -> Head:
    keys, values = _place(call, Place.KEYS), _place(call, Place.VALUES)
    stem = integers(_place(call, Place.STEMS), row, 5)  # as `Step.stem_table` has it
    own, lent = row * keys.pitch + number * (keys.pitch // heads), number * stem[2]
    addresses = keys.address + own, values.address + own, stem[0] + lent, stem[1] + lent
    return Head(*addresses, stem[4], stem[4] + stem[3])
