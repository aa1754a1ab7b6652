"""The portable back end: tensor operations only, on any device, never waiting for it.

Batches are flattened, so padded and packed input take the same path.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from lmcredit.backends.layout import episode_count, episode_ids, result_dtype, widest_float
from lmcredit.backends.protocol import (
    Coefficient,
    Divisor,
    Policy,
    Recurrence,
    Segments,
    Solution,
    TableEntries,
)
from tabular.rules import affine_step, backup, compose, td_error


class TorchBackend:
    def scan(self, problem: Recurrence, advantages: bool, check: bool) -> Solution:
        mask = problem.mask
        result, taken, trace = _flat_returns(problem)
        advantage = result - taken
        if problem.cap:
            advantage = trace * advantage
            result = taken + advantage
        returns = _at_actions(result, mask, problem.dtype)
        return Solution(
            returns, _at_actions(advantage, mask, problem.dtype) if advantages else returns, False
        )

    def window(self, problem: Recurrence, n: int) -> Solution:
        """Cut the actions into blocks of n: a window is the tail of one and the next's head."""
        action = problem.mask.flatten() != 0
        episode = episode_ids(problem.mask, problem.cu_seqlens)
        rewards, gamma, gain, expected, taken, trace = (_wide(x, action) for x in problem[3:9])
        place = action.cumsum(0) - 1
        blocks = len(action) // n + 2

        def close_gaps(x: Tensor) -> Tensor:
            # Masked positions all land in one spare slot, so the size is known without waiting.
            slots = x.new_zeros(blocks * n + 1)
            return slots.scatter_(0, place.where(action, blocks * n), x.expand_as(place))[:-1]

        owner, q, g = close_gaps(episode + 1), close_gaps(taken), close_gaps(gamma)
        goes_on = (owner == owner.roll(-1)) & (owner > 0)
        next_b = close_gaps(expected).roll(-1).where(goes_on, close_gaps(_ends(problem, episode)))
        delta = td_error(close_gaps(rewards), g, next_b, q, gain).view(blocks, n)
        slope = g * close_gaps(_spread(problem.lam, episode) * trace).roll(-1)
        slope = slope.where(goes_on, 0).view(blocks, n)

        tail = _solve(delta.flatten(), pad(slope[:, :-1], (0, 1)).flatten()).view(blocks, n)
        reach = slope.flip(1).cumprod(1).flip(1)
        weight = pad(slope[:, :-1].cumprod(1), (1, 0), value=1.0)
        head = _times(weight, delta).cumsum(1)
        result = q + (tail + _times(reach, pad(head[:, :-1], (1, 0)).roll(-1, 0))).flatten()
        returns = _at_actions(result[place], problem.mask, problem.dtype)
        return Solution(returns, returns, False)

    def fold(self, x: Tensor, mask: Tensor, cu_seqlens: Tensor | None) -> tuple[Tensor, bool]:
        # A return in which every position is a step, and the trace is cut at each action.
        masked, finite = mask == 0, x.detach().nan_to_num(0.0, 0.0, 0.0)
        problem = Recurrence(
            torch.ones_like(masked), cu_seqlens, result_dtype(x), finite, trace=masked
        )
        return self.scan(problem, False, False).returns.masked_fill(masked, 0), False

    def read_table(
        self, q: Tensor, actions: Tensor, mask: Tensor, policy: Policy, dtype: torch.dtype
    ) -> TableEntries:
        index = actions.long().clamp(0, q.shape[-1] - 1)[..., None]  # padding may hold anything
        taken = q.detach().gather(-1, index)[..., 0].to(dtype)
        if isinstance(policy, Tensor):
            probs = policy.detach().to(dtype)
            mean = torch.linalg.vecdot(probs, q.detach().to(dtype))
            return TableEntries(taken, mean, probs.gather(-1, index)[..., 0], False)
        picked = q.detach().amax(-1).to(dtype) if policy == "greedy" else taken
        return TableEntries(taken, picked, taken == picked, False)

    def moments(self, x: Tensor, mask: Tensor) -> Tensor:
        action, wide = pad(mask.flatten() != 0, (0, 1)), pad(_wide(x, x), (0, 1))
        count = action.sum().to(wide.dtype)
        # Measured from one of the numbers, equal numbers centre to exactly 0.
        origin = wide.where(action, -torch.inf).amax().where(count > 0, 0)
        mean = origin + (wide - origin).where(action, 0).sum() / count.clamp(min=1)
        return torch.stack([count, mean, (wide - mean).where(action, 0).square().sum()])[None]

    def rescale(self, x: Tensor, mask: Tensor, centre: Coefficient, scale: Coefficient) -> Tensor:
        return _at_actions((_wide(x, x) - centre) * scale, mask, x.dtype)

    def centre_groups(self, x: Tensor, groups: Tensor, divisor: Divisor) -> tuple[Tensor, bool]:
        wide, counts = _wide(x, x), ~x.isnan()
        ids, order = groups.sort()
        number = torch.empty_like(order).scatter_(
            0, order, (ids != ids.roll(1)).cumsum(0) % max(len(ids), 1)
        )

        def over_group(each: Tensor, reduction: str, absent: float) -> Tensor:
            each = each.where(counts, absent)
            return each.scatter_reduce(0, number, each, reduction, include_self=False)[number]

        size = over_group(torch.ones_like(wide), "sum", 0)
        shifted = wide - over_group(wide, "amax", -torch.inf)
        deviation = shifted - over_group(shifted, "sum", 0) / size
        spread = (over_group(deviation.square(), "sum", 0) / (size - 1).clamp(min=1)).sqrt()
        by = divisor.constant + divisor.times_s * spread + divisor.over_n / size
        return (deviation / by).where(counts & (by != 0), 0).to(x.dtype), False

    def find_segments(
        self, ids: Tensor | None, mask: Tensor, cu_seqlens: Tensor | None
    ) -> Segments:
        action, episode = mask.flatten() != 0, episode_ids(mask, cu_seqlens)
        size, labels = len(action), (~action).cumsum(0) if ids is None else ids.flatten()
        places = torch.arange(size, device=mask.device)
        rank = action.cumsum(0) - 1
        by_rank = places.new_zeros(size + 1).scatter_(0, rank.where(action, size), places)
        before = by_rank[(rank - 1).clamp(min=0)]
        opens = action & ((rank == 0) | (episode[before] != episode) | (labels[before] != labels))
        slot = (opens.cumsum(0) - 1).where(action, size)
        first, last = (
            places.new_zeros(size + 1).scatter_reduce(0, slot, places, end, include_self=False)[:-1]
            for end in ("amin", "amax")
        )
        counts = places.new_zeros(episode_count(mask, cu_seqlens) + 1)
        bounds = counts.index_add(0, episode + 1, opens.long()).cumsum(0)
        return Segments(first, last, bounds, places < bounds[-1])

    def segment_sums(self, x: Tensor, mask: Tensor, segments: Segments) -> Tensor:
        wide = _wide(x, x).where(mask.flatten() != 0, 0)
        return torch.zeros_like(wide).index_add(0, _segment_numbers(segments), wide)

    def fill_segments(self, x: Tensor, mask: Tensor, segments: Segments) -> Tensor:
        return _at_actions(x[_segment_numbers(segments)], mask, x.dtype)


def _segment_numbers(segments: Segments) -> Tensor:
    opens = torch.zeros_like(segments.first).index_add(0, segments.first, segments.used.long())
    return (opens.cumsum(0) - 1).clamp(min=0)


def _flat_returns(problem: Recurrence) -> tuple[Tensor, Tensor, Tensor]:
    action = problem.mask.flatten() != 0
    episode = episode_ids(problem.mask, problem.cu_seqlens)
    rewards, gamma, gain, expected, taken, trace = (_wide(x, action) for x in problem[3:9])
    trace = trace.exp().clamp(max=problem.cap) if problem.cap else trace
    ends = episode != pad(episode, (0, 1), value=-1)[1:]
    boundary = _ends(problem, episode)

    decay = _spread(problem.lam, episode) * trace
    offset, slope = affine_step(rewards, gamma, expected, decay, taken, gain)
    offset, slope = offset.where(action, 0), slope.where(action, 1)
    y = _solve(torch.where(ends, offset + slope * boundary, offset), slope.where(~ends, 0))
    return backup(rewards, gamma, boundary.where(ends, y.roll(-1)), gain), taken, trace


def _solve(offset: Tensor, slope: Tensor) -> Tensor:
    """y[k] = offset[k] + slope[k]·y[k+1] with y[N] = 0, in O(N) work and O(log N) depth."""
    size = len(offset)
    if size <= 1:
        return offset
    if size % 2:
        offset, slope = pad(offset, (0, 1)), pad(slope, (0, 1))
    later = offset[1::2].where(slope[::2] != 0, 0)
    even = _solve(*compose(offset[::2], slope[::2], later, slope[1::2]))
    odd = offset[1::2] + _times(slope[1::2], pad(even[1:], (0, 1)))
    return torch.stack([even, odd], dim=1).flatten()[:size]


def _times(weight: Tensor, x: Tensor) -> Tensor:
    """A product in which 0 wins over NaN, so that nothing crosses the end of an episode."""
    return (weight * x).where(weight != 0, 0)


def _wide(value: Coefficient, like: Tensor) -> Tensor:
    """Flat, or 0-dimensional for a number, in the device's widest float."""
    dtype = widest_float(like.device)
    if not isinstance(value, Tensor):
        return like.new_full((), value, dtype=dtype)
    return value.detach().to(dtype).flatten() if value.ndim else value.detach().to(dtype)


def _spread(per_episode: Coefficient, episode: Tensor) -> Tensor:
    wide = _wide(per_episode, episode)
    return wide[episode] if wide.ndim else wide


def _ends(problem: Recurrence, episode: Tensor) -> Tensor:
    """y[end] of each token's episode."""
    boundary = _wide(problem.boundary, episode)
    return _spread(boundary if problem.cut is None else boundary.where(problem.cut, 0), episode)


def _at_actions(flat: Tensor, mask: Tensor, dtype: torch.dtype) -> Tensor:
    return flat.to(dtype).view(mask.shape).where(mask != 0, 0).contiguous()
