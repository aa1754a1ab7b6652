"""Guesses at each token's effect that cost no sampling: the reward of the text, cut or edited.

They are poor values and fair features. The forks say how far to trust each, if at all.
"""

from collections.abc import Iterable

import numpy as np

from lmcredit.credit.forks import Branch, Forker
from lmcredit.credit.smoothing import Array
from lmcredit.model.forking import Fork

_USUAL_WEIGHT, _WEIGHT_SPREAD = 0.15, 0.25


def are_worth_it(other: Array, budget: int) -> bool:
    """Forks alone do well where the model was sure. And the 2 reward calls a token must not dwarf
    those for the forks, of which there are about budget / (tokens / 2)."""
    return other.mean() > 0.5 and 4 <= len(other) <= 2 * budget**0.5


def edited_scores(forker: Forker, row: int) -> Array:
    """`[2, T]`: the score of the text up to each token, and of all of it without that token."""
    context, ids = forker.turns[row][0]
    texts = [ids[: t + 1] for t in range(len(ids))] + [
        ids[:t] + ids[t + 1 :] for t in range(len(ids))
    ]
    edits = [Branch(row, 0, Fork(context, text, 0), None, truncated=True) for text in texts]
    return forker.outcomes(edits).numpy().reshape(2, -1)


def features(edited: Array, seen: Array) -> Array:
    """`[3, T]`: how a token moves the prefix's score, how the next does, and how it is missed.

    Scores count by rank among the sorted ones `seen`, so that a saturated reward still speaks.
    """
    ranks = np.searchsorted(seen, edited, "left") + np.searchsorted(seen, edited, "right")
    upto, without = ranks / (2 * len(seen))
    moves = np.diff(upto, prepend=0.5)
    found = np.stack([moves, np.append(moves[1:], 0), upto[-1] - without])
    return found * ~np.isnan(edited).any()


def weights(equations: Iterable[tuple[Array, Array]]) -> Array:
    """The features' weights, from each row's normal equations and a weak prior."""
    matrix, vector = np.eye(3) / _WEIGHT_SPREAD**2, np.full(3, _USUAL_WEIGHT / _WEIGHT_SPREAD**2)
    for own_matrix, own_vector in equations:
        matrix, vector = matrix + own_matrix, vector + own_vector
    return np.linalg.solve(matrix, vector)
