"""Policies as tables: one action a state, [S], or probabilities, [S, A]."""

import numpy as np
from numpy.typing import ArrayLike

from . import checks
from .checks import Bools, Floats


def epsilon_greedy(q: ArrayLike, epsilon: float = 0.0) -> Floats:
    """π [..., S, A] from q [..., S, A]: ε shared by all actions, 1 − ε by the tied best.

    An action whose value is -inf is not allowed, and gets nothing.
    """
    q = np.asarray(q, dtype=np.float64)
    epsilon = checks.number("epsilon", epsilon, 0, 1)
    best = checks.finite("the maximum of q", q.max(-1))
    return epsilon * uniform(q > -np.inf) + (1 - epsilon) * uniform(q == best[..., None])


def softmax(q: ArrayLike, temperature: float = 1.0) -> Floats:
    """π [..., S, A] ∝ exp(q / temperature), from q [..., S, A]. At temperature 0 it is greedy."""
    if checks.number("temperature", temperature, 0) == 0:
        return epsilon_greedy(q)
    q = np.asarray(q, dtype=np.float64)
    best = checks.finite("the maximum of q", q.max(-1))
    weights = np.exp((q - best[..., None]) / temperature)
    return weights / weights.sum(-1, keepdims=True)


def uniform(chosen: Bools) -> Floats:
    """Equal probabilities for the chosen actions of each state."""
    return chosen / chosen.sum(-1, keepdims=True)


def as_probabilities(name: str, policy: ArrayLike, allowed: Bools, many: bool = False) -> Floats:
    """A checked [S, A] table from either form; with `many`, also a stack [..., S, A]."""
    policy = np.asarray(policy)
    n_states, n_actions = allowed.shape
    if policy.shape == (n_states,):
        policy = checks.indices(name, policy, n_actions)[:, None] == np.arange(n_actions)
    if (policy.shape[-2:] if many else policy.shape) != allowed.shape:
        raise ValueError(
            f"{name} must be actions, shape ({n_states},), or probabilities, shape "
            f"{allowed.shape}, not {policy.shape}"
        )
    table = checks.distributions(name, policy, policy.shape)
    if (bad := (table > 0) & ~allowed).any():
        raise ValueError(f"{checks.first(name, bad)} chooses an action that is not allowed")
    return table
