"""The CPU kernels for statistics over actions and over groups, in float64.

Each measures from one of the numbers themselves, so that equal numbers centre to exactly 0.
"""

import numpy as np
from numba.extending import register_jitable

from lmcredit.backends.lane_memory import load, store
from lmcredit.backends.lanes import backwards, count, leading, repeat, total, where
from lmcredit.backends.numba_binding import Kernel, allocating_kernel
from lmcredit.backends.numba_records import Array, Layout, extent
from lmcredit.backends.protocol import Divisor


@register_jitable
def _deviations(
    x: Array, mask: Array, start: int, end: int, centre: float
) -> tuple[int, float, float]:
    """The number of actions in start:end, and Σ(x − centre) and Σ(x − centre)² over them."""
    actions, sums, squares = 0, repeat(0.0), repeat(0.0)
    for at in backwards(start, end):
        inside = leading(end - at)
        action = load(mask, at, inside) != 0.0
        deviation = where(action, load(x, at, inside) - centre, 0.0)
        actions += count(action)
        sums, squares = sums + deviation, squares + deviation * deviation
    return actions, total(sums), total(squares)


@Kernel
def moments(first: int, last: int, layout: Layout, mask: Array, x: Array, result: Array) -> bool:
    """[count, mean, Σ(x − mean)²] over the actions of each part of flat `x`, if it has any."""
    for part in range(last - 1, first - 1, -1):
        start, end = extent(layout, part)
        while start < end and mask[start] == 0:
            start += 1
        if start < end:
            actions, excess, _ = _deviations(x, mask, start, end, float(x[start]))
            mean = x[start] + excess / actions
            result[3 * part], result[3 * part + 1] = actions, mean
            result[3 * part + 2] = _deviations(x, mask, start, end, mean)[2]
    return False


@Kernel
def rescale(
    first: int,
    last: int,
    layout: Layout,
    mask: Array,
    x: Array,
    centre: float,
    scale: float,
    result: Array,
) -> bool:
    """(x − centre)·scale at the actions of parts first:last, 0 elsewhere."""
    start, end = extent(layout, first)[0], extent(layout, last - 1)[1]
    for at in backwards(start, end):
        inside = leading(end - at)
        action = load(mask, at, inside) != 0.0
        store(result, at, inside, where(action, (load(x, at, inside) - centre) * scale, 0.0))
    return False


@register_jitable
def _number_groups(groups: Array) -> tuple[Array, int]:
    """Number the groups from 0 through a hash table.

    With `torch.unique`, `grpo` takes about 4 times as long (`make bench ONLY=plumbing`).
    """
    numbers, found = np.empty(len(groups), np.uint32), 0
    if len(groups) == 0:
        return numbers, found
    least = most = groups[0]
    for row in range(len(groups)):
        least, most = min(least, groups[row]), max(most, groups[row])
    if 0 <= most - least < len(groups):  # ids in one narrow range number themselves
        for row in range(len(groups)):
            numbers[row] = groups[row] - least
        return numbers, most - least + 1
    slots = 1 << int(np.log2(len(groups)) + 2)
    table, ids = np.full(slots, -1, np.int32), np.empty_like(groups)
    for row, group in enumerate(groups):
        slot = ((group ^ (group >> 32)) * -0x61C8864680B583EB >> 32) & (slots - 1)
        while table[slot] >= 0 and ids[table[slot]] != group:
            slot = (slot + 1) & (slots - 1)
        if table[slot] < 0:
            table[slot], ids[found] = found, group
            found += 1
        numbers[row] = table[slot]
    return numbers, found


@allocating_kernel
def centre_groups(x: Array, groups: Array, divisor: Divisor, result: Array) -> bool:
    """(x − its group's mean)/divisor, with each NaN left out. True if an x is infinite."""
    numbers, found = _number_groups(groups)
    origin, size = np.zeros(found, x.dtype), np.zeros(found, np.uint32)
    for row, group in enumerate(numbers):
        if x[row] == x[row]:
            origin[group] = x[row]
            size[group] += 1
    sums = np.zeros((found, 2))  # Σd and Σd², for d measured from the origin
    for row, group in enumerate(numbers):
        if x[row] == x[row]:
            d = np.float64(x[row]) - origin[group]
            sums[group, 0] += d
            sums[group, 1] += d * d
    mean, scale, finite = np.empty(found), np.empty(found), True
    for group in range(found):
        n, excess, squares = max(np.float64(size[group]), 1.0), sums[group, 0], sums[group, 1]
        spread = np.sqrt(max(squares - excess * (excess / n), 0.0) / max(n - 1, 1.0))
        by = divisor.constant + divisor.times_s * spread + divisor.over_n / n
        mean[group], scale[group] = origin[group] + excess / n, 1 / by if by else 0.0
        finite &= squares < np.inf
    for row, group in enumerate(numbers):
        result[row] = (x[row] - mean[group]) * scale[group] if x[row] == x[row] else 0.0
    return not finite
