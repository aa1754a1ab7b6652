"""The CPU kernels for the recurrence. They compute in float64.

Each works on episodes first:last, and returns whether the input looked wrong, so that checking
costs no pass of its own.
"""

from typing import Any

import numpy as np
from numba.extending import register_jitable

from lmcredit.backends.lane_memory import compress, expand, load, store
from lmcredit.backends.lanes import (
    WIDTH,
    backwards,
    count,
    exp,
    lane,
    leading,
    repeat,
    shift,
    where,
)
from lmcredit.backends.numba_binding import Kernel, allocating_kernel
from lmcredit.backends.numba_records import Array, Ends, Layout, Steps, ends_of, extent
from tabular.rules import affine_step, backup, compose, td_error

_inlined = register_jitable(forceinline=True)


@_inlined
def _compose_backward(offset: Any, slope: Any) -> Any:
    """Give each lane its own step composed with those of all later lanes."""
    offset, slope = compose(offset, slope, shift(offset, 1, 0.0), shift(slope, 1, 1.0))
    offset, slope = compose(offset, slope, shift(offset, 2, 0.0), shift(slope, 2, 1.0))
    offset, slope = compose(offset, slope, shift(offset, 4, 0.0), shift(slope, 4, 1.0))
    return compose(offset, slope, shift(offset, 8, 0.0), shift(slope, 8, 1.0))


@_inlined
def _compose_forward(offset: Any, slope: Any) -> Any:
    """The same with all earlier lanes, for a recurrence that runs left to right."""
    offset, slope = compose(offset, slope, shift(offset, -1, 0.0), shift(slope, -1, 1.0))
    offset, slope = compose(offset, slope, shift(offset, -2, 0.0), shift(slope, -2, 1.0))
    offset, slope = compose(offset, slope, shift(offset, -4, 0.0), shift(slope, -4, 1.0))
    return compose(offset, slope, shift(offset, -8, 0.0), shift(slope, -8, 1.0))


@_inlined
def _lost(mask: Any, reward: Any) -> Any:
    """A reward on a masked position. NaN and inf there are filler."""
    return (mask == 0.0) & (reward != 0.0) & (reward - reward == 0.0)


@_inlined
def _invalid(mask: Any, gamma: Any) -> Any:
    """A mask that is not 0 or 1, or a discount outside [0, 1].

    NaN and inf at an action need no test here: they reach the first step of their episode.
    """
    return (mask != 0.0) & ((mask != 1.0) | (gamma * gamma > gamma))


@Kernel
def scan(
    first: int,
    last: int,
    layout: Layout,
    steps: Steps,
    ends: Ends,
    cap: float | None,
    returns: Array,
    advantages: Array,  # empty if not wanted
) -> bool:
    """Solve the recurrence. A test for None is decided when compiling."""
    mask, rewards, gamma, gain, expected, taken, trace = steps
    wrong, overflow = 0, 0.0
    for episode in range(last - 1, first - 1, -1):  # so that memory is one descending stream
        start, end = extent(layout, episode)
        decay, boundary = ends_of(ends, episode)
        carry = repeat(boundary)
        for at in backwards(start, end):
            here, inside = (episode, at), leading(end - at)
            m, r = load(mask, here, inside), load(rewards, here, inside)
            action = m != 0.0
            if count(action) == 0:
                wrong |= count(_lost(m, r))
                store(returns, at, inside, repeat(0.0))
                if len(advantages):
                    store(advantages, at, inside, repeat(0.0))
                continue

            g, b = load(gamma, here, inside), load(expected, here, inside)
            q = b if taken is None else load(taken, here, inside)
            c = repeat(1.0) if trace is None else load(trace, here, inside)
            wrong |= count(_invalid(m, g))
            if cap is not None:
                wrong |= count(action & (c == np.inf))
                c = exp(c)
                c = where(c > cap, cap, c)
            offset, slope = affine_step(r, g, b, decay * c, q, gain)
            if count(action) == WIDTH:  # constant slopes are then composed once, outside the loop
                offset, slope = _compose_backward(offset, slope)
            else:
                wrong |= count(_lost(m, r))
                offset, slope = _compose_backward(
                    where(action, offset, 0.0), where(action, slope, 1.0)
                )
            y = offset + slope * carry
            result, carry = backup(r, g, shift(y, 1, carry), gain), repeat(lane(y, 0))

            advantage = result - q
            if cap is not None:
                advantage = c * advantage
                result = q + advantage
            store(returns, at, inside, where(action, result, 0.0))
            if len(advantages):
                store(advantages, at, inside, where(action, advantage, 0.0))
        overflow += 0.0 * lane(carry, 0)
    return wrong != 0 or overflow != 0.0


@Kernel
def fold(first: int, last: int, layout: Layout, mask: Array, rewards: Array, result: Array) -> bool:
    """Add each finite reward on a masked position to the action before it."""
    wrong = leading(0)
    for episode in range(last - 1, first - 1, -1):
        (start, end), carry = extent(layout, episode), 0.0
        for at in backwards(start, end):
            here, inside = (episode, at), leading(end - at)
            m, r = load(mask, here, inside), load(rewards, here, inside)
            action, stray = m != 0.0, _lost(m, r)
            wrong = wrong | (action & ((m != 1.0) | (r - r != 0.0)))
            if carry != 0.0 or count(stray):
                offset, slope = _compose_backward(where(stray, r, 0.0), where(action, 0.0, 1.0))
                owed = offset + slope * carry
                r, carry = r + shift(owed, 1, carry), lane(owed, 0)
            store(result, at, inside, where(action, r, 0.0))
    return count(wrong) > 0


@allocating_kernel
def window(
    first: int, last: int, layout: Layout, given: Steps, ends: Ends, n: int, returns: Array
) -> bool:
    """Q plus its first n discounted TD errors.

    A long episode is taken a stretch of actions at a time, with the n that follow, so that the
    working arrays stay in the cache.
    """
    mask, rewards, gamma, gain, expected, taken, trace = given
    stretch = max(2048, 8 * n)
    room = min(layout.width, stretch + n) + 4 * WIDTH
    r_at, g_at, b_at, head_at, spare, c_at = np.empty((6, room))
    q_at = b_at if taken is None else spare
    opens = np.zeros(room, np.bool_)
    opens[::n] = True
    wrong, overflow, every = leading(0), repeat(0.0), leading(WIDTH)
    for episode in range(first, last):
        start, end = extent(layout, episode)
        decay, boundary = ends_of(ends, episode)
        while start < end:
            stop, owned, steps = start, 0, 0
            for at in range(start, end, WIDTH):  # close the gaps
                here, inside = (episode, at), leading(end - at)
                m, r = load(mask, here, inside), load(rewards, here, inside)
                action, g = m != 0.0, load(gamma, here, inside)
                wrong = wrong | _lost(m, r) | _invalid(m, g)
                compress(r_at, steps, action, r)
                compress(g_at, steps, action, g)
                compress(b_at, steps, action, load(expected, here, inside))
                if taken is not None:
                    compress(q_at, steps, action, load(taken, here, inside))
                if trace is not None:
                    compress(c_at, steps, action, load(trace, here, inside))
                steps += count(action)
                if owned < stretch:
                    stop, owned = at + WIDTH, steps
                elif steps >= owned + n:
                    break
            b_at[steps], c_at[steps] = boundary, 0.0
            overflow = overflow + 0.0 * b_at[0]  # the one estimate that no TD error reads

            for k in range(0, steps, WIDTH):  # r becomes δ, and γ the decay from one δ to the next
                inside, g = leading(steps - k), load(g_at, k, every)
                q, next_b = load(q_at, k, every), load(b_at, k + 1, every)
                delta = where(inside, td_error(load(r_at, k, every), g, next_b, q, gain), 0.0)
                slope = g * decay if trace is None else g * decay * load(c_at, k + 1, every)
                overflow = overflow + 0.0 * delta
                store(r_at, k, every, delta)
                store(g_at, k, every, where(inside, slope, 0.0))
            _add_windows(q_at, r_at, g_at, steps, n, opens, head_at)

            steps = 0
            for at in range(start, stop, WIDTH):  # open the gaps again
                inside = leading(end - at)
                action = load(mask, (episode, at), inside) != 0.0
                store(returns, at, inside, expand(q_at, steps, action))
                steps += count(action)
            start = stop
    return count(wrong | (overflow != 0.0)) > 0


@register_jitable(forceinline=True, _nrt=False)
def _add_windows(
    totals: Array, deltas: Array, slopes: Array, steps: int, n: int, opens: Array, heads: Array
) -> None:
    """Add to totals[k] the discounted sum of deltas[k : k + n]. `opens` flags every n-th step.

    Cut the steps into blocks of n. A window is the tail of one block and the head of the next, so
    two scans give every window, whatever n is, and nothing is ever subtracted out again.
    """
    every = leading(WIDTH)
    # heads[k] sums from the start of k's block up to k.
    head, weight, last_slope = repeat(0.0), repeat(0.0), 0.0
    for k in range(0, steps, WIDTH):
        opening, slope = load(opens, k, every) != 0.0, load(slopes, k, every)
        since = where(opening, 0.0, shift(slope, -1, last_slope))
        offset, since = _compose_forward(where(opening, 1.0, 0.0), since)
        weight = offset + since * lane(weight, WIDTH - 1)
        offset, since = _compose_forward(weight * load(deltas, k, every), where(opening, 0.0, 1.0))
        head = offset + since * lane(head, WIDTH - 1)
        last_slope = lane(slope, WIDTH - 1)
        store(heads, k, every, head)

    # tail sums from k to the end of its block; reach discounts what comes next.
    tail, reach = repeat(0.0), repeat(0.0)
    last_block = (steps - 1) // n * n
    for k in backwards(0, steps):
        closing, slope = load(opens, k + 1, every) != 0.0, load(slopes, k, every)
        within = where(closing, 0.0, slope)
        offset, through = _compose_backward(load(deltas, k, every), within)
        tail = offset + through * lane(tail, 0)
        offset, through = _compose_backward(where(closing, slope, 0.0), within)
        reach = offset + through * lane(reach, 0)

        rest = load(heads, min(k + n - 1, steps), every)
        rest = where(leading(steps - (k + n - 1)), rest, heads[steps - 1])
        spills = leading(last_block - k) & (load(opens, k, every) == 0.0)
        store(totals, k, every, load(totals, k, every) + (tail + where(spills, reach * rest, 0.0)))
