"""Arithmetic on one row of a batch, written down for compiled code to do on every row.

An instruction works on `outer` runs of `inner` float32 numbers. An operand lies at an offset from
one of the call's places, each of which has an address for row 0 and a pitch between rows.
"""

from enum import IntEnum
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

DTYPES = torch.float32, torch.bfloat16  # of weights and the cache


class Place(IntEnum):
    FIXED = 0  # at address 0, for what all rows share
    SCORES = 1  # a row for each thread
    SCRATCH, RESULT, KEYS, VALUES, STEMS, MASK = range(2, 8)
    INPUTS = 8  # the first of any number


class Code(IntEnum):
    # out = f(a, b), number by number, or the mean of each run of a
    ADD, MUL, SUB, DIV, RSQRT, RELU, SIGMOID, SILU, GELU_TANH, GELU, MEAN = range(11)
    # out += a @ b.T, and out += a @ b, with `inner` inputs and `outer` outputs
    DOTS, WEIGHTED = 11, 12
    # For each of `outer` heads: a becomes the last column of the cache `out`; out += attention(a)
    APPEND, ATTEND = 13, 14


class Operand(NamedTuple):
    """All but `place` are in bytes."""

    place: int = Place.FIXED
    offset: int = 0
    stride: int = 0  # from one run to the next
    step: int = 0  # within a run: 0 repeats one number, and 2 means bfloat16


class Instruction(NamedTuple):
    code: int
    outer: int
    inner: int
    out: Operand
    a: Operand
    b: Operand = Operand()


_OPERAND = np.dtype([(name, np.int64) for name in Operand._fields])
INSTRUCTION = np.dtype([*zip(Instruction._fields, [np.int64] * 3 + [_OPERAND] * 3, strict=True)])


def is_plain(weight: Tensor) -> bool:
    """An ordinary CPU tensor, of a dtype that the kernels read."""
    return type(weight) in (Tensor, nn.Parameter) and weight.dtype in DTYPES and weight.is_cpu


def matrix_operand(weight: Tensor, place: int = Place.FIXED) -> tuple[Code, Operand] | None:
    """How to add x @ weight.T to a result, or None if no kernel can read these weights."""
    if not is_plain(weight) or weight.layout != torch.strided or weight.ndim != 2:
        return None
    (across, down), size = weight.stride(), weight.element_size()
    if 1 not in (across, down) or not weight.data_ptr():
        return None
    code, pitch = (Code.DOTS, across) if down == 1 else (Code.WEIGHTED, down)
    return code, Operand(
        place, weight.data_ptr() if place == Place.FIXED else 0, pitch * size, size
    )
