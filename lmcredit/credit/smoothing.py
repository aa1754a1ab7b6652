"""The values along one episode, from noisy measurements of what the other tokens were worth.

With q[t] the chance of any token but the one taken, and W[t] the value after such a token,

    V[t] = (1 − q[t])·V[t+1] + q[t]·W[t]        V[T] = the score

which is tree backup. So the advantage V[t+1] − V[t] is q[t] times the gap D[t] = V[t+1] − W[t].
Forks measure W. A prior on the gaps lets neighbours share their measurements, and its weight
vanishes as they grow exact.
"""

from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tabular import rules
from tabular.jit import compiled

Array: TypeAlias = NDArray[np.float64]
TINY = 1e-30


class Normal(NamedTuple):
    mean: Array
    variance: Array  # inf where nothing is known


class Posterior(NamedTuple):
    values: Normal  # [T + 1]
    gaps: Normal  # [T]
    others: Normal  # [T], W
    links: Array  # [T], the slope of V[t+1] on V[t]: Cov(V[i], V[j]) = Var V[i]·Π links[i:j]


def smooth(other: Array, measured: Normal, gaps: Normal, ends: Normal) -> Posterior:
    """Kalman smoothing. `measured` is W, `gaps` the prior, and `ends` measures V[0] and V[T]."""
    table = np.zeros((7, len(other) + 1))
    _two_passes(other, *measured, *gaps, *ends, table)
    steps = table[2:, :-1]
    return Posterior(Normal(*table[:2]), Normal(*steps[:2]), Normal(*steps[2:4]), steps[4])


@compiled
def _two_passes(
    other: Array,
    seen: Array,
    noise: Array,
    prior: Array,
    spread: Array,
    ends: Array,
    end_noise: Array,
    table: Array,
) -> None:
    value, variance, gap, gap_variance = table[0], table[1], table[2], table[3]
    rival, rival_variance, links = table[4], table[5], table[6]
    steps = len(other)
    after, after_variance, joint = np.empty(steps), np.empty(steps), np.empty(steps)

    # From the score backwards: each value, given the forks from there on.
    value[steps], variance[steps] = ends[1], end_noise[1]
    for t in range(steps - 1, -1, -1):
        q, known, room = other[t], variance[t + 1], spread[t]
        weight = 1 / (known + room + noise[t])
        surprise = weight * (seen[t] - (value[t + 1] - prior[t]))
        after[t], gap[t] = value[t + 1] + known * surprise, prior[t] - room * surprise
        after_variance[t], gap_variance[t] = (
            known * (1 - known * weight),
            room * (1 - room * weight),
        )
        joint[t] = known * room * weight
        value[t] = rules.blend(q * (after[t] - gap[t]), 1 - q, after[t], 0.0)
        variance[t] = max(after_variance[t] - 2 * q * joint[t] + q * q * gap_variance[t], TINY)

    # Then forwards, handing on what the earlier forks add.
    weight = variance[0] / (variance[0] + end_noise[0])
    shift, shrink = weight * (ends[0] - value[0]), weight * variance[0]
    for t in range(steps + 1):
        filtered = variance[t]
        value[t], variance[t] = value[t] + shift, max(filtered - shrink, TINY)
        if t < steps:
            links[t] = (after_variance[t] - other[t] * joint[t]) / filtered
            slope = (joint[t] - other[t] * gap_variance[t]) / filtered
            gap[t] += slope * shift
            rival[t] = after[t] + links[t] * shift - gap[t]
            unexplained = after_variance[t] + gap_variance[t] - 2 * joint[t]
            rival_variance[t] = max(unexplained - (links[t] - slope) ** 2 * shrink, TINY)
            gap_variance[t] = max(gap_variance[t] - slope**2 * shrink, TINY)
            following = after_variance[t] - links[t] ** 2 * shrink
            shift = after[t] + links[t] * shift - value[t + 1]
            shrink = variance[t + 1] - following


def refit(
    site: Normal, posterior: Normal, centre: Array, variances: Array, weights: Array
) -> tuple[Normal, Normal]:
    """One step of expectation propagation, for a prior that mixes normals around `centre`.

    `variances` and `weights` are `[T, parts]`. Gives the normal prior that stands in for the
    mixture next time, and each gap's moments under the mixture itself.
    """
    # What the forks and the other gaps say of each gap, without its own prior.
    precision = np.maximum(1 / posterior.variance - 1 / site.variance, 0)
    pull = (posterior.mean - centre) / posterior.variance - (site.mean - centre) / site.variance
    narrowed = variances / (1 + variances * precision[:, None])
    means = narrowed * pull[:, None]
    fits = np.log(weights) + (np.log(narrowed / variances) + means * pull[:, None]) / 2
    shares = np.exp(fits - fits.max(1, keepdims=True))
    shares /= shares.sum(1, keepdims=True)
    mean = (shares * means).sum(1)
    variance = (shares * (narrowed + (means - mean[:, None]) ** 2)).sum(1)

    own = np.maximum(1 / variance - precision, 1 / variances.max(1))
    own_pull = mean * (own + precision) - pull
    # Half a step, since neighbours that could each explain one jump would otherwise take turns.
    own, own_pull = own + 1 / site.variance, own_pull + (site.mean - centre) / site.variance
    return Normal(centre + own_pull / own, 2 / own), Normal(centre + mean, variance)
