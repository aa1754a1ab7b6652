"""Running compiled code on torch's own OpenMP threads.

Threads of our own would compete for the cores with those, which spin between torch's operations.
"""

import ctypes
import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from numba import types

from tabular.jit import inlined

wait_for_all: Any = types.ExternalFunction("GOMP_barrier", types.void())
member: Any = types.ExternalFunction("omp_get_thread_num", types.int32())
size: Any = types.ExternalFunction("omp_get_num_threads", types.int32())


@cache
def launcher() -> Any:
    """`launch(function, argument, threads, 0)`, or None where this has not been run."""
    if sys.platform != "linux" or "AVX" not in torch.backends.cpu.get_cpu_capability():
        return None
    launch = getattr(ctypes.CDLL(None), "GOMP_parallel", None)  # torch has loaded it, or none has
    if launch is not None:
        launch.argtypes = ctypes.c_void_p, ctypes.c_char_p, ctypes.c_uint, ctypes.c_uint
        launch.restype = None
    return launch


def on_every_thread(kernel: Any) -> Callable[[bytes, int], None]:
    """`run(data, threads)`, in which each thread calls the kernel with the data's address."""
    signature, launch = (types.voidptr,), launcher()
    kernel.compile(signature)
    address = types.CompileResultWAP(kernel.overloads[signature]).address  # type: ignore[attr-defined]
    return lambda data, threads: launch(address, data, threads, 0)


@inlined
def own_share(total: int, unit: int) -> tuple[int, int]:
    """Where this thread's part of 0:total starts and ends, cut at multiples of `unit`."""
    units = -(-total // unit)
    start, end = units * member() // size(), units * (member() + 1) // size()
    return min(start * unit, total), min(end * unit, total)
