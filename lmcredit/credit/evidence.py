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
_WEIGHTS, _SIZES = np.array([0.45, 0.43, 0.12]), np.array([0.3, 1.4, 5.0])
_UPSETS, _UPSET_SIZE = 0.3, 0.3  # a last part: tokens in a row that overturn a decided score
_SLIP = 0.15  # rare alternatives need not be like the rest: they may ruin a text, or save it
_USUAL_SHARE = 0.6  # of m·(1 − m), until forks have shown it
_CRITIC_ERROR = 0.02  # the variance of a critic's first value
_POOLING = 12.0  # a position's own forks outweigh the row's noise from this many on
_CAUTION = 1.3  # a few forks have a lopsided error, which a normal one must be wider to cover
_PASSES = 6


class Scale(NamedTuple):
    low: float
    width: float


class Hint(NamedTuple):
    """A critic's word on one row."""

    start: float
    advantages: Array


class Estimate(NamedTuple):
    """In units of the `Scale`."""

    posterior: Posterior
    errors: Array  # of the advantages
    noise: Array  # the variance that one more fork would have
    problem: tuple[Array, Normal, Normal, Normal]  # for `smooth`, with a normal prior


@dataclass
class Evidence:
    """One entry for each action of a row. Sums are of scores less the row's own."""

    other: Array  # the chance of any token but the one taken
    score: float
    hint: Hint | None = None
    chance: float = 0.0  # the variance between scores of one text
    repeats: int = 1  # how many of them `score` is the mean of

    def __post_init__(self) -> None:
        self.clued = np.zeros(len(self.other))  # a guess at the gaps, in units of the scale
        table = np.zeros((7, len(self.other)))
        self.tried, self.tokens, self.count, self.total, self.squares = table[:5]
        self.scatter, self.freedom = table[5:]  # their ratio is a fork's variance, as drawn

    def add(self, step: int, texts: Sequence[list[int]], scores: Array, stratified: bool) -> None:
        """Forks that were drawn together at one action. A score of NaN was left out."""
        self.tried[step] += len(texts)
        self.tokens[step] += sum(map(len, texts))
        order = sorted(np.flatnonzero(~np.isnan(scores)).tolist(), key=texts.__getitem__)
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
        scatter, chance = self.scatter / unit, self.chance / unit
        other, doubt = self._among_those_kept()
        ends = Normal(np.array([0, score]), np.array([np.inf, chance / self.repeats]))
        centre = self.clued
        if self.hint:
            ends.mean[0], ends.variance[0] = (
                (self.hint.start - scale.low) / scale.width,
                _CRITIC_ERROR,
            )
            centre = centre + np.clip(self.hint.advantages / scale.width / (other + 1e-6), -1, 1)
        foreseen = chance + np.sum((other * centre) ** 2)

        portions, weights = _portions(other)
        # The forks that a mean rests on. Neighbours say little of what a rare token would lead to.
        borrowed = min(3 + count.mean(), 30)
        values = np.full(len(other), (count @ seen + score + 0.5) / (count.sum() + 2))
        rivals, site = Normal(values, 0 * values), None
        for _ in range(_PASSES):
            most = _most_variance(
                (count * seen + 5 * rivals.mean) / (count + 5), count + borrowed * other**2
            )
            misfit = spread + count * ((seen - rivals.mean) ** 2 + rivals.variance)
            share = (misfit.sum() + 0.6 * _USUAL_SHARE) / (count @ most + 0.6)
            # Strata lower the noise only where several forks were drawn together.
            stratified = (scatter.sum() + share) / (self.freedom @ most + 1)
            excess = max(_CAUTION * share - stratified, 0)
            pooled = most * (stratified + excess / np.sqrt(1 + self.freedom))
            noise = np.maximum((scatter + _POOLING * pooled) / (self.freedom + _POOLING), chance)
            of_means = noise / divisor + doubt * (seen - values) ** 2
            measured = Normal(seen, np.where(count > 0, of_means, np.inf))

            # The gaps explain the score's variance, less what is chance or was guessed already.
            unexplained = max(1 - foreseen / (share * most.mean()), 0.1 if chance else 0.4)
            usual = share * (
                _most_variance(values, count + borrowed) * portions + _SLIP * (1 - other) ** 2
            )
            sizes = unexplained * np.column_stack(
                [np.outer(usual, _SIZES), 0 * usual + _UPSET_SIZE]
            )
            prior = Normal(centre, (sizes * weights).sum(1))
            posterior = smooth(other, measured, site or prior, ends)
            site, gaps = refit(site or prior, posterior.gaps, centre, sizes, weights)
            values, rivals = posterior.values.mean[:-1], posterior.others
        errors = other * np.sqrt(np.maximum(gaps.variance, posterior.gaps.variance))
        return Estimate(posterior, errors, noise, (other, measured, prior, ends))

    def equations(self, scale: Scale, features: Array) -> tuple[Array, Array]:
        """The normal equations for the weights of `features` `[F, T]` in `clued`."""
        other, measured, prior, ends = self.estimate(scale).problem

        def pull(shift: Array) -> Array:
            """The gradient of the forks' log-likelihood in the gaps' prior mean."""
            moved = Normal(prior.mean - self.clued + shift, prior.variance)
            return (smooth(other, measured, moved, ends).gaps.mean - moved.mean) / moved.variance

        base = pull(0 * other)
        return features @ np.column_stack([base - pull(x) for x in features]), features @ base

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

    def costs(self, most: np.ndarray) -> Array:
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
        reach = (
            1 + np.append(0, self.other[:-1]) ** 2
        )  # a value bears on the advantage before it too
        worth = self.other * np.sqrt(reach * now.noise / costs)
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


def _portions(other: Array) -> tuple[Array, Array]:
    """Each gap's portion of the score's variance `[T]`, and its weights for the prior's parts.

    The advantages' variances add up to the score's. A gap tends to be wide where the token, or any
    other in its place, was a surprise.
    """
    surprise = -np.log(np.clip(np.minimum(other, 1 - other), np.exp(-6), 1))
    claims = (1 + 2 * surprise) / 7
    left = np.cumsum((claims * other**2)[::-1])[::-1] + 0.3
    rivals = np.sqrt(left * left[0])
    weights = np.column_stack(
        [np.tile(_WEIGHTS, (len(other), 1)), np.minimum(_UPSETS / rivals, 0.3)]
    )
    return claims / rivals, weights / weights.sum(1, keepdims=True)


def _most_variance(mean: Array, support: Array) -> Array:
    """m·(1 − m), with a mean that rests on `support` forks drawn a little towards ½."""
    shrunk = (np.clip(mean, 0, 1) * support + 0.75) / (support + 1.5)
    return shrunk * (1 - shrunk)
