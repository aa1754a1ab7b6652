"""What each hand-written part of the CPU back end buys over a library call, on one thread."""

import time
from collections.abc import Callable, Iterator
from unittest.mock import patch

import numba
import numpy as np
import torch
from torch import Tensor

import lmcredit as lc
from benchmarks.timing import duration, print_table, race
from lmcredit.backends import numba_backend
from tabular.rules import backup, blend

GAMMA, LAM = 0.99, 0.95


@numba.njit
def plain_loop(rewards: np.ndarray, values: np.ndarray, mask: np.ndarray, out: np.ndarray) -> None:
    """GAE a token at a time, with no checks, into memory that is ready."""
    for row in range(mask.shape[0]):
        y = 0.0
        for at in range(mask.shape[1] - 1, -1, -1):
            if mask[row, at]:
                result = backup(rewards[row, at], GAMMA, y)
                y = blend(values[row, at], LAM, result, values[row, at])
                out[0, row, at], out[1, row, at] = result, result - values[row, at]
            else:
                out[0, row, at] = out[1, row, at] = 0


def gae_call(*shape: int) -> tuple[Callable[[], object], list[Tensor]]:
    given = [*torch.randn(2, *shape), torch.ones(shape, dtype=torch.bool)]
    return lambda: lc.gae(*given, LAM, gamma=GAMMA, truncated=False), given


def rows() -> Iterator[list[str]]:
    (small, few), (large, many) = gae_call(8, 64), gae_call(250, 2000)
    huge = gae_call(1000, 10_000)[0]
    arrays = [*map(np.from_dlpack, many), np.zeros((2, 250, 2000), np.float32)]
    scores, groups = torch.randn(65_536), torch.randint(2**62, (8192,)).repeat(8)

    def fresh_memory() -> object:
        with patch.object(numba_backend, "empty_like", lambda x, t: torch.empty_like(x, dtype=t)):
            return huge()

    cases = {
        ("vector lanes", "`gae`, 250×2000", "a plain Numba loop"): (
            large,
            lambda: plain_loop(*arrays),
        ),
        ("reused memory", "`gae`, 1000×10,000", "`torch.empty`"): (huge, fresh_memory),
        ("tensors by address", "`gae`, 8×64", "DLPack for its inputs"): (
            small,
            lambda: ([*map(np.from_dlpack, few)], small()),
        ),
        ("hash table", "`grpo`, 65,536 rows", "`torch.unique` first"): (
            lambda: lc.grpo(scores, groups),
            lambda: lc.grpo(scores, groups.unique(sorted=False, return_inverse=True)[1]),
        ),
    }
    for (part, call, instead), (ours, library) in cases.items():
        own, other = race({"ours": ours, "library": library}, clock=time.thread_time).values()
        yield [part, call, duration(own), instead, f"{other / own:.1f}×"]


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_num_threads(1)
    print_table("Hand-written plumbing", ["Part", "Call", "Time", "Instead", "That takes"], rows())
