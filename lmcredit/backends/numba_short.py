"""The scan for many short episodes: the same source as `numba_kernels.scan`, with one lane.

An episode that fills no block of lanes spends its time on masked loads and stores. Here a `Lanes`
is a float and a `Flags` a bool, and the names below take the place of the kernel's own.
"""

import math
from types import FunctionType
from typing import Any

from lmcredit.backends import lane_memory, numba_kernels
from lmcredit.backends.lanes import lane, leading, repeat
from lmcredit.backends.numba_binding import Kernel
from tabular.jit import inlined


def _load(source: Any, place: Any, inside: bool) -> float:
    return lane(lane_memory.load(source, place, leading(1)), 0)


def _store(target: Any, place: int, inside: bool, value: float) -> None:
    lane_memory.store(target, place, leading(1), repeat(value))


_ONE_LANE: dict[str, Any] = {
    "load": _load,
    "store": _store,
    "backwards": lambda start, end: range(end - 1, start - 1, -1),
    "leading": lambda number: True,
    "repeat": lambda number: number,
    "lane": lambda value, place: value,
    "shift": lambda value, distance, fill: fill,
    "count": lambda flag: 1 if flag else 0,
    "where": lambda flag, chosen, other: chosen if flag else other,
    "exp": lambda x: math.exp(x),
    "_compose_backward": lambda offset, slope: (offset, slope),
}
_names = vars(numba_kernels) | {name: inlined(own) for name, own in _ONE_LANE.items()}
_scan = FunctionType(numba_kernels.scan.source.__code__, _names | {"WIDTH": 1})
_scan.__qualname__ = "short_scan"
scan = Kernel(_scan)
