"""The CPU kernels for segments: runs of actions, such as turns."""

import numpy as np
from numba.extending import register_jitable

from lmcredit.backends.lane_memory import load, store
from lmcredit.backends.lanes import WIDTH, first_flagged, leading, repeat, total, where
from lmcredit.backends.numba_binding import Kernel, allocating_kernel
from lmcredit.backends.numba_records import Array, Layout, extent


@allocating_kernel
def find(episodes: int, layout: Layout, mask: Array, ids: Array | None) -> tuple[Array, ...]:
    """Each segment's first and last action, and where each episode's segments begin."""
    firsts, lasts = [0], [0]  # dropped at the end; they tell Numba the lists' type
    bounds = np.zeros(episodes + 1, np.int64)
    for episode in range(episodes):
        at, end = extent(layout, episode)
        while at < end:
            start, at = at, _run_end(mask, ids, at, end)
            if mask[start] == 0:
                continue
            if len(lasts) - 1 > bounds[episode] and _same_id(ids, lasts[-1], start):
                lasts[-1] = at - 1  # the same segment, after a gap
            else:
                firsts.append(start)
                lasts.append(at - 1)
        bounds[episode + 1] = len(lasts) - 1
    return np.array(firsts)[1:], np.array(lasts)[1:], bounds


@register_jitable
def _same_id(ids: Array | None, one: int, other: int) -> bool:
    if ids is None:
        return False
    return ids[one] == ids[other]


@register_jitable
def _run_end(mask: Array, ids: Array | None, start: int, end: int) -> int:
    """The end of the run of actions with one id, or of masked positions, that begins at `start`."""
    at, actions = start, mask[start] != 0
    while ids is None and at + WIDTH <= end:
        flags = load(mask, at, leading(WIDTH))
        alike = first_flagged(flags == 0.0 if actions else flags != 0.0)
        if alike < WIDTH:
            return at + alike
        at += WIDTH
    while at < end and (mask[at] != 0) == actions and (ids is None or _same_id(ids, at, start)):
        at += 1
    return at


@Kernel
def sums(
    first: int, last: int, layout: Layout, mask: Array, x: Array, lasts: Array, result: Array
) -> bool:
    """Sum x over the actions of segments first:last, each up to its entry in `lasts`."""
    for segment in range(first, last):
        partial, end = repeat(0.0), lasts[segment] + 1
        for at in range(layout.bounds[segment], end, WIDTH):
            inside = leading(end - at)
            partial = partial + where(load(mask, at, inside) != 0.0, load(x, at, inside), 0.0)
        result[segment] = total(partial)
    return False


@Kernel
def fill(first: int, last: int, layout: Layout, mask: Array, x: Array, result: Array) -> bool:
    """Write x[s] at the actions from segment s up to the next, and 0 at masked positions."""
    for segment in range(first, last):
        start = layout.bounds[segment] if segment else 0
        end = layout.bounds[segment + 1] if segment + 1 < len(x) else layout.size
        for at in range(start, end, WIDTH):
            inside = leading(end - at)
            store(result, at, inside, where(load(mask, at, inside) != 0.0, x[segment], 0.0))
    return False
