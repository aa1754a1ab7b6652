"""Where Monte Carlo and TD(0) settle when a fixed batch of episodes is replayed for ever."""

from collections.abc import Iterable, Sequence

import numpy as np

from .. import checks
from ..checks import Floats, Ints
from ..targets import discounted_returns
from .process import MDP
from .solvers import evaluate_policy

# (states, rewards). With as many states as rewards it terminated; with one more, it was cut there.
Episode = tuple[Sequence[int], Sequence[float]]


def batch_td(episodes: Iterable[Episode], n_states: int, gamma: float) -> Floats:
    """V [S] of the Markov chain that best fits the data. A state that was never left gets 0."""
    steps = [
        (states[: len(rewards)], np.append(states, n_states)[1 : len(rewards) + 1], rewards)
        for states, rewards in _checked(episodes, n_states)
    ]
    state, next_state, reward = map(np.concatenate, zip(*steps, strict=True))
    return _fixed_point(state, next_state, np.ones(len(state)), reward, n_states, gamma)


def batch_mc(
    episodes: Iterable[Episode], n_states: int, gamma: float, first_visit: bool = False
) -> Floats:
    """V [S], the mean return from each state. A cut episode bootstraps from V itself."""
    visits = []
    for states, rewards in _checked(episodes, n_states):
        length = len(rewards)
        times = (
            np.unique(states[:length], return_index=True)[1] if first_visit else np.arange(length)
        )
        last = np.full(len(times), np.append(states, n_states)[length])
        returns = discounted_returns(rewards, gamma)[times]
        visits.append((states[times], last, float(gamma) ** (length - times), returns))
    state, last, discount, returns = map(np.concatenate, zip(*visits, strict=True))
    return _fixed_point(state, last, discount, returns, n_states, 1.0)


def _fixed_point(
    state: Ints, next_state: Ints, discount: Floats, reward: Floats, n_states: int, gamma: float
) -> Floats:
    """Solve V(s) = mean of reward + γ·discount·V(next) over the samples from s; S is the end."""
    counts = np.bincount(state, minlength=n_states + 1)
    chain = MDP.from_transitions(
        np.tile(state, 2),
        0,
        np.append(next_state, np.full_like(state, n_states)),
        np.append(discount, 1 - discount) / np.tile(counts[state], 2),
        np.tile(reward, 2),
        shape=(n_states + 1, 1),
        terminal=counts == 0,
    )
    return evaluate_policy(chain, np.zeros(n_states + 1, int), gamma).values[:-1]


def _checked(episodes: Iterable[Episode], n_states: int) -> list[tuple[Ints, Floats]]:
    checked = []
    for k, (states, rewards) in enumerate(episodes):
        if len(states) - len(rewards) not in (0, 1):
            raise ValueError(
                f"episode {k} has {len(states)} states and {len(rewards)} rewards; give one state "
                "for each reward, and one more if the episode was cut"
            )
        visited = checks.indices(f"episode {k}: states", states, n_states)
        checked.append((visited, checks.finite(f"episode {k}: rewards", rewards)))
    if not any(len(rewards) for _, rewards in checked):
        raise ValueError("the batch holds no steps")
    return checked
