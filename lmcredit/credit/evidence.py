"""What one episode's forks have shown so far, what follows from it, and where to fork next.

Scores are measured from 0 to 1 across the range of all that were seen. One whose mean is m varies
by a share of m·(1 − m), and the row's forks say what share: so a few that agree are not taken for
exact, and a text that is as good as decided gets few.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lmcredit.credit.smoothing import Array, Normal, Posterior, refit, smooth

# Most tokens matter little and a few matter much: the prior's parts, and their relative variances.
_WEIGHTS, _SIZES = np.array([0.45, 0.43, 0.12]), np.array([0.25, 1.8, 9.0])
_UPSETS, _UPSET_SIZE = 0.15, 0.3  # tokens in a row that overturn a decided score, and by how much
_USUAL_NOISE = 0.6  # the share of m·(1 − m), until forks have shown it
_POOLING = 6.0  # a position's own forks outweigh the row's noise from this many on
_PASSES = 8


class Scale(NamedTuple):
    low: float
    width: float


class Hint(NamedTuple):
    """A critic's word on one row."""

    start: float
    advantages: Array
    missed: float  # 1 − its advantage R²


class Estimate(NamedTuple):
    """In units of the `Scale`."""

    posterior: Posterior
    errors: Array  # of the advantages
    noise: Array  # the variance that one more fork would have


@dataclass
class Evidence:
    """One entry for each action of a row. Sums are of scores less the row's own."""

    other: Array  # the chance of any token but the one taken
    score: float
    hint: Hint | None = None
    chance: float = 0.0  # the variance between scores of one text
    repeats: int = 1  # how many of them `score` is the mean of

    def __post_init__(self) -> None:
        table = np.zeros((7, len(self.other)))
        self.tried, self.tokens, self.count, self.total, self.squares = table[:5]
        self.scatter, self.freedom = table[5:]  # their ratio is a fork's variance, as drawn

    def add(self, step: int, texts: Sequence[list[int]], scores: Array, stratified: bool) -> None:
        """Forks that were drawn together at one action. A score of NaN was left out."""
        self.tried[step] += len(texts)
        self.tokens[step] += sum(map(len, texts))
        order = sorted(np.flatnonzero(~np.isnan(scores)), key=texts.__getitem__)
        if not order:
            return
        found = scores[order] - self.score
        self.count[step] += len(found)
        self.total[step] += found.sum()
        self.squares[step] += found @ found
        self.freedom[step] += len(found) - 1
        if not stratified:
            self.scatter[step] += found.var() * len(found)
            return
        # Strata err only where they meet. Two texts that were each drawn once differ as any two
        # forks do, by twice the variance; between two long runs, only the border's place is random.
        same = np.array([texts[a] == texts[b] for a, b in itertools.pairwise(order)], dtype=bool)
        single = ~(np.append(same, False) | np.append(False, same))
        weights = np.where(same, 1 / 2, (1.0 + single[1:] + single[:-1]) / 6)
        self.scatter[step] += weights @ np.diff(found) ** 2

    def rescore(self, scores: Array, chance: float) -> None:
        """Take several scores of the row itself, from a reward that may be random."""
        shift = self.score - scores.mean()
        self.squares += shift * (2 * self.total + shift * self.count)
        self.total += shift * self.count
        self.score, self.chance, self.repeats = float(scores.mean()), chance, len(scores)

    def estimate(self, scale: Scale) -> Estimate:
        """The posterior, refined in turn with the forks' noise and the size of each gap."""
        count, unit = self.count, scale.width**2
        score, divisor = (self.score - scale.low) / scale.width, np.maximum(count, 1)
        seen = score + self.total / divisor / scale.width
        spread = np.maximum(self.squares - self.total**2 / divisor, 0) / unit
        other, doubt = self._among_those_kept()
        ends = Normal(np.array([0, score]), np.array([np.inf, self.chance / self.repeats / unit]))
        centre, missed = np.zeros(len(other)), 1.0
        if self.hint:
            centre = np.clip(self.hint.advantages / np.maximum(other, 1e-6) / scale.width, -1, 1)
            ends.mean[0], ends.variance[0] = (self.hint.start - scale.low) / scale.width, 0.02
            missed = self.hint.missed

        # The advantages' variances add up to the score's, so each takes a share of what is left.
        left = np.cumsum(other[::-1] ** 2)[::-1] + 0.5
        sharers = np.sqrt(left * left[0])
        weights = np.column_stack(
            [np.tile(_WEIGHTS, (len(other), 1)), np.minimum(_UPSETS / sharers, 0.3)]
        )
        support = count + min(3 + count.mean(), 30)
        level = (count @ seen + score + 0.5) / (count.sum() + 2)
        values, rivals, site = level, Normal(np.full(len(other), level), 0 * count), None
        for _ in range(_PASSES):
            most = _most_variance((count * seen + 3 * rivals.mean) / (count + 3), support)
            misfit = spread + count * ((seen - rivals.mean) ** 2 + rivals.variance)
            share = (misfit.sum() + 0.6 * _USUAL_NOISE) / (count @ most + 0.6)
            drawn = (self.scatter.sum() / unit + share) / (self.freedom @ most + 1)
            noise = (self.scatter / unit + _POOLING * drawn * most) / (self.freedom + _POOLING)
            noise = np.maximum(noise, self.chance / unit)
            earned = max(
                1 - self.chance / unit / (share * np.mean(most)), 0.1
            )  # by tokens, not chance
            usual = share * _most_variance(values, support) / sharers
            sizes = (
                earned
                * missed
                * np.column_stack([usual[:, None] * _SIZES, np.full(len(other), _UPSET_SIZE)])
            )
            site = site or Normal(centre, (sizes * weights).sum(1) / weights.sum(1))
            of_means = noise / divisor + doubt * (seen - values) ** 2
            posterior = smooth(
                other, Normal(seen, np.where(count > 0, of_means, np.inf)), site, ends
            )
            site, gaps = refit(site, posterior.gaps, centre, sizes, weights)
            values, rivals = posterior.values.mean[:-1], posterior.others
        variances = other**2 * np.maximum(gaps.variance, posterior.gaps.variance)
        return Estimate(posterior, np.sqrt(variances), noise)

    def _among_those_kept(self) -> tuple[Array, Array]:
        """Where forks are left out, values are means over the rest. Gives the chance of another
        token among those, and that chance's relative variance."""
        if (self.count == self.tried).all():
            return self.other, 0 * self.other
        kept = (self.count + (self.count.sum() + 1) / (self.tried.sum() + 2)) / (self.tried + 1)
        exact = Normal(kept, 0 * kept)
        ends = Normal(np.array([0.0, 1.0]), np.array([np.inf, 0.0]))
        chance = smooth(self.other, exact, Normal(0 * kept, 1 + 0 * kept), ends).values.mean[:-1]
        other = np.minimum(self.other * kept / chance, 1)
        return other, (1 - other) ** 2 * (1 - kept) / (self.count + 1)

    def costs(self, most: Array) -> Array:
        """The tokens that a fork at each action should need, if it may take `most`."""
        guess = np.arange(len(most), 0, -1) + 2.0
        guess = np.minimum(
            guess * (self.tokens.sum() + 30) / (self.tried @ np.minimum(guess, most) + 30), most
        )
        return np.maximum((self.tokens + 2 * guess) / (self.tried + 2), 1)

    def plan(self, now: Estimate, costs: Array, tokens: int, offset: float) -> Array:
        """The forks to add at each action, for at most `tokens`. `offset` is uniform in [0, 1).

        The error is least with n ∝ q·σ/√cost in all. What is known already counts as forks.
        """
        worth = self.other * np.sqrt(now.noise / costs)
        known = now.noise / now.posterior.others.variance * self.count.any()
        order = np.flatnonzero(worth)
        if not len(order):
            return np.zeros(len(costs), int)
        order = order[np.argsort(known[order] / worth[order])]
        levels = (tokens + np.cumsum((known * costs)[order])) / np.cumsum((worth * costs)[order])
        wanted = np.maximum(levels.min() * worth - known, 0)
        # Rounding the running sum spreads fractions of a fork evenly along the text.
        counts = np.diff(np.floor(np.cumsum(wanted) + offset), prepend=0).astype(int)
        while counts @ costs > tokens:
            counts[np.where(counts > 0, counts - wanted, -np.inf).argmax()] -= 1
        return counts


def _most_variance(mean: Array | float, support: Array) -> Array:
    """m·(1 − m), with a mean that rests on `support` forks drawn a little towards ½."""
    shrunk = (np.clip(mean, 0, 1) * support + 0.75) / (support + 1.5)
    return shrunk * (1 - shrunk)
