"""The CPU kernel that reads a narrow table of action values."""

from typing import NamedTuple

import numpy as np

from lmcredit.backends.numba_binding import Kernel, variant
from lmcredit.backends.numba_records import Array, Layout, extent


class Table(NamedTuple):
    q: Array  # [tokens, width]
    width: int
    actions: Array
    greedy: bool

    @property
    def dtype(self) -> tuple[object, ...]:
        return variant(self)


@Kernel
def read(
    first: int,
    last: int,
    layout: Layout,
    mask: Array,
    table: Table,
    probs: Array | None,
    results: tuple[Array, Array, Array],  # of q's dtype
) -> bool:
    """Fill in `TableEntries`. True if an action is out of range, or `probs` is no distribution."""
    (q, _, actions, greedy), (taken, expected, chance) = table, results
    start, end = extent(layout, first)[0], extent(layout, last - 1)[1]
    wrong, width = False, np.uint64(table.width)
    for at in range(np.uint64(start), np.uint64(end)):  # unsigned, so that no index wraps
        action, row = np.uint64(actions[at]), at * width
        fine, action = action < width, min(action, width - np.uint64(1))
        taken[at] = own = q[row + action]
        if probs is None:
            picked = own
            for other in range(width if greedy else np.uint64(0)):
                picked = np.maximum(picked, q[row + other])
            expected[at], chance[at] = picked, own == picked
        else:
            mean = mass = 0.0
            for other in range(width):
                share = np.float64(probs[row + other])
                mean, mass, fine = mean + share * q[row + other], mass + share, fine & (share >= 0)
            expected[at], chance[at] = mean, probs[row + action]
            fine &= abs(mass - 1) < 1e-4
        wrong |= (mask[at] != 0) & ~fine
    return wrong
