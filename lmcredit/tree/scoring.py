"""How far an estimator's advantages, and the gradient that they imply, lie from the truth."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy import sparse

from lmcredit.estimators import checks
from lmcredit.tree.batches import Sampler, TreeBatch, Walks
from lmcredit.tree.token_tree import TokenTree

Estimator = Callable[[TreeBatch], Any]
FEWEST_GROUPS = 30  # for a standard error to mean something


class Measured(NamedTuple):
    mean: float
    se: float  # its standard error

    def __str__(self) -> str:
        return f"{self.mean:.3g} ± {self.se:.1g}"


class Errors(NamedTuple):
    """error = squared_bias + variance. Each is unbiased, so a bias of 0 may come out below 0."""

    squared_bias: Measured
    variance: Measured
    error: Measured


class EstimatorScore(NamedTuple):
    advantages: Errors  # for one token, given its prefix; in squared reward
    gradient: Errors  # for one episode, over the true gradient's squared length
    gradient_scale: Measured  # the mean gradient's length along the true one; 1 if unbiased

    def __str__(self) -> str:
        rows = [
            ("", "bias²", "variance", "error"),
            ("advantages", *self.advantages),
            ("gradient", *self.gradient),
            ("its scale", self.gradient_scale),
        ]
        return "\n".join("".join(f"{cell!s:20}" for cell in row).rstrip() for row in rows)


def score_estimator(
    tree: TokenTree,
    estimator: Estimator,
    critic: ArrayLike | None = None,
    *,
    episodes: int = 50_000,
    cut: int | None = None,
    tool_gaps: float = 0.0,
    behaviour: ArrayLike | None = None,
    group_size: int = 8,
    seed: int | None = 0,
) -> EstimatorScore:
    """Bias, variance and mean squared error, each with its standard error.

    `estimator` maps a batch of `tree.sample`, whose options these are, to advantages Â: `[B, T]`,
    `[B]` for one a row, or what `gae` returns. An episode's gradient is Σ Â·∇log π, taken by the
    logits of every prefix. With a `cut`, the true one leaves out the prefixes that lie beyond it.
    """
    checks.check_count("episodes", episodes)
    sampler = Sampler(
        tree,
        critic,
        cut=cut,
        tool_gaps=tool_gaps,
        behaviour=behaviour,
        group_size=group_size,
        seed=seed,
    )
    groups = -(-episodes // group_size)
    if groups < (fewest := max(FEWEST_GROUPS, group_size)):
        raise ValueError(
            f"{episodes} episodes are too few; groups of {group_size} need {fewest * group_size}"
        )
    truth = tree.gradient
    truth[tree.prefixes.shorter_than(sampler.steps) :] = 0
    if abs(truth).max() <= 1e-12 * abs(tree.values).max():
        raise ValueError("no token here changes the expected reward, so there is no credit to find")

    uniforms = sampler.uniforms(groups * group_size)
    walks = sampler.walk(uniforms)
    estimates = _run(estimator, sampler, walks)
    advantages = _advantage_errors(estimator, sampler, uniforms, walks, estimates)
    return EstimatorScore(advantages, *_gradient_errors(sampler, walks, estimates, truth))


def _run(estimator: Estimator, sampler: Sampler, walks: Walks) -> np.ndarray:
    """The estimator's advantages, one column for each action as in `walks`."""
    batch = sampler.batch(walks)
    mask = batch.mask.clone()  # the estimator may write to its input
    output = estimator(batch)
    output = output[0] if isinstance(output, tuple) else output
    if not isinstance(output, torch.Tensor | np.ndarray):
        raise TypeError(f"the estimator returned {type(output).__name__}; it must return a tensor")
    given = torch.as_tensor(output).detach().cpu().double()
    if given.shape not in (mask.shape, mask.shape[:1]):
        raise ValueError(
            f"the estimator returned shape {list(given.shape)}; it must be {list(mask.shape)},"
            f" or [{len(mask)}] for one advantage a row"
        )
    given = given.reshape(len(mask), -1).expand(mask.shape)
    checks.require_finite(mask, advantages=given)
    estimates = np.zeros(walks.taken.shape)
    estimates[walks.taken] = given[mask].numpy()
    return estimates


def _advantage_errors(
    estimator: Estimator,
    sampler: Sampler,
    uniforms: np.ndarray,
    walks: Walks,
    estimates: np.ndarray,
) -> Errors:
    """Most prefixes are seen once or never, so their mean error cannot be read off a sample.

    Instead each episode gets a twin, which shares its tokens up to one drawn at random and then
    goes its own way. With errors e and e′ at that token, E[e·e′] is the squared bias and
    E[(e − e′)²]/2 the variance.
    """
    size, rows, lengths = sampler.group_size, np.arange(len(uniforms)), walks.taken.sum(1)
    step = sampler.random.integers(lengths)
    shared = np.arange(sampler.steps) <= step[:, None]
    # No two rows are in one group twice, or a group's baseline would tie e to e′.
    seat = (rows + rows % size * size) % len(rows)
    redrawn = np.empty_like(uniforms)
    redrawn[seat] = np.where(shared, uniforms, sampler.uniforms(len(rows)))
    twins = _run(estimator, sampler, sampler.walk(redrawn))

    true = sampler.tree.advantages[walks.states[rows, step], walks.actions[rows, step]]
    own, twin = estimates[rows, step] - true, twins[seat, step] - true
    tokens = lengths.reshape(-1, size).sum(1)

    def per_token(at_step: np.ndarray) -> Measured:
        totals = (lengths * at_step).reshape(-1, size).sum(1)
        ratio = totals.sum() / tokens.sum()
        return _mean(ratio + (totals - ratio * tokens) / tokens.mean())

    return Errors(
        per_token(own * twin), per_token((own - twin) ** 2 / 2), per_token((own**2 + twin**2) / 2)
    )


def _gradient_errors(
    sampler: Sampler, walks: Walks, estimates: np.ndarray, truth: np.ndarray
) -> tuple[Errors, Measured]:
    """From g_i, the mean gradient of group i: groups are independent, their rows need not be.

    A token adds Â·(its one-hot − π) to its prefix's logits. The two parts are kept apart, so that
    the vocabulary's size costs nothing:  g_i[s, a] = chosen[i, (s, a)] − total[i, s]·π[s, a].
    """
    size, policy, length = sampler.group_size, sampler.target, np.linalg.norm(truth)
    count, truth = len(estimates) // size, truth / length
    group = walks.taken.nonzero()[0] // size
    states, actions = walks.states[walks.taken], walks.actions[walks.taken]
    weights = estimates[walks.taken] / (size * length)
    pairs = states * policy.shape[1] + actions
    chosen = sparse.csr_array((weights, (group, pairs)), shape=(count, policy.size))
    total, overlap = (
        sparse.csr_array((x, (group, states)), shape=(count, len(policy)))
        for x in (weights, weights * policy[states, actions])
    )

    def dotted(table: np.ndarray) -> np.ndarray:
        return chosen @ table.ravel() - total @ (policy * table).sum(1)

    along = dotted(truth)
    offset = chosen.mean(0).reshape(policy.shape) - total.mean(0)[:, None] * policy - truth
    norms = (chosen**2).sum(1) - 2 * (total * overlap).sum(1) + total**2 @ (policy**2).sum(1)
    squared = norms - 2 * along + 1  # |g_i − truth|²
    # (g_i − truth)·(the mean of the other groups − truth), in which noise has no expectation
    with_all = dotted(offset) - (truth * offset).sum()
    with_others = (count * with_all - squared) / (count - 1)
    # Each group enters that mean from both sides of the product, which doubles its influence.
    squared_bias = 2 * with_others - with_others.mean()
    variance = size * (squared - squared_bias)
    return Errors(*map(_mean, (squared_bias, variance, squared_bias + variance))), _mean(along)


def _mean(samples: np.ndarray) -> Measured:
    return Measured(float(samples.mean()), float(samples.std(ddof=1) / len(samples) ** 0.5))
