"""Classic tasks, each an `MDP`. SB is Sutton and Barto's textbook, second edition.

On a grid, the state is row·width + column and the actions are up, right, down and left.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

import numpy as np

from .. import checks
from .grids import grid_world, on_grid
from .process import MDP

__all__ = [
    "access_control",
    "blackjack",
    "blackjack_state",
    "cliff",
    "corner_grid",
    "goal_grid",
    "jump_grid",
    "maximisation_bias",
    "puterman_multichain",
    "puterman_two_states",
    "random_mdp",
    "random_walk",
    "ring",
    "two_cycles",
    "two_loops",
    "windy_grid",
]

Row = tuple[int, int, int, float, float]  # state, action, next state, probability, reward


def random_walk(n_states: int = 5, left_reward: float = 0.0) -> MDP:
    """SB 6.2. States 1 … n step left or right at random; 0 and n + 1 end it, and n + 1 pays 1.

    There is one action. `random_walk(19, -1)` is SB 7.1.
    """
    right = checks.integer("n_states", n_states, 1) + 1
    pay = {0: left_reward, right: 1.0}
    rows = [(s, 0, to, 0.5, pay.get(to, 0)) for s in range(1, right) for to in (s - 1, s + 1)]
    return _from_rows(rows, start=right // 2, terminal=[0, right])


def cliff() -> MDP:
    """SB 6.6. Each step costs 1; the cliff costs 100 and leads back to the start, state 36."""
    rows = ["." * 12] * 3 + ["S" + "C" * 10 + "G"]
    return grid_world(rows, step_reward=-1, rewards={"G": -1})


def windy_grid() -> MDP:
    """SB 6.5. Each step costs 1, and the middle columns blow upwards. From state 30 to 37."""
    wind = (0, 0, 0, 1, 1, 1, 2, 2, 1, 0)
    rows = ["." * 10] * 3 + ["S......G.."] + ["." * 10] * 3
    return on_grid(rows, lambda _, to: [(to, 1, -1)], wind=wind)


def jump_grid() -> MDP:
    """SB 3.5. On 5×5, two cells jump and pay 10 and 5; hitting the edge costs 1. It never ends."""
    jumps = {1: (21, 1, 10), 3: (13, 1, 5)}
    return on_grid(["." * 5] * 5, lambda at, to: [jumps.get(at, (to, 1, -float(to == at)))])


def corner_grid() -> MDP:
    """SB 4.1. On 4×4, each step costs 1 until one of two opposite corners."""
    return grid_world(["G...", "....", "....", "...G"], step_reward=-1, rewards={"G": -1})


def goal_grid(size: int = 8) -> MDP:
    """Crossing from one corner to the other pays 1 and starts again: gain 1 / (2·size − 2)."""
    goal = checks.integer("size", size, 2) ** 2 - 1
    rows = ["S".ljust(size, ".")] + ["." * size] * (size - 1)
    return on_grid(rows, lambda _, to: [(0, 1, 1) if to == goal else (to, 1, 0)])


def ring(n_states: int = 25) -> MDP:
    """Action 0 steps on and action 1 steps back, but not past 0. A whole lap pays 1: gain 1/n."""
    last = checks.integer("n_states", n_states, 2) - 1
    on = [(s, 0, (s + 1) % n_states, 1.0, float(s == last)) for s in range(n_states)]
    back = [(s, 1, max(s - 1, 0), 1.0, 0.0) for s in range(n_states)]
    return _from_rows(on + back, start=0)


def maximisation_bias(n_actions: int = 10) -> MDP:
    """SB 6.7. In state 0, right (1) ends with 0; left (0) leads to noisy actions of mean −0.1."""
    checks.integer("n_actions", n_actions, 2)
    rows = [(0, 0, 1, 1.0, 0.0), (0, 1, 2, 1.0, 0.0)]
    rows += [(1, action, 2, 1.0, -0.1) for action in range(n_actions)]
    return _from_rows(rows, start=0, terminal=[2], reward_std=[0, 0] + [1] * n_actions)


def blackjack_state(total: int, dealer: int, usable_ace: bool) -> int:
    """The state of `blackjack` with a hand of 12 to 21, against a card of 1 (an ace) to 10."""
    hand = checks.integer("total", total, 12, 21) - 12
    return 100 * bool(usable_ace) + 10 * hand + checks.integer("dealer", dealer, 1, 10) - 1


def blackjack() -> MDP:
    """SB 5.1, with an infinite deck: stick (0) or hit (1). A natural counts as any other 21."""
    cards, over = {card: (4 if card == 10 else 1) / 13 for card in range(1, 11)}, 200

    def draw(total: int, ace: bool, card: int) -> tuple[int, bool]:
        if card == 1 and total <= 10:
            return total + 11, True
        return (total + card - 10, False) if ace and total + card > 21 else (total + card, ace)

    @cache
    def draw_until(enough: int, total: int, ace: bool) -> dict[tuple[int, bool], float]:
        if total >= enough:
            return {(total, ace): 1.0}
        hands: Any = Counter()
        for card, p in cards.items():
            hands.update({h: p * q for h, q in draw_until(enough, *draw(total, ace, card)).items()})
        return hands

    rows: list[Row] = []
    start = np.zeros(over + 1)
    for dealer, p_dealer in cards.items():
        for total, ace in ((total, ace) for total in range(12, 22) for ace in (False, True)):
            state = blackjack_state(total, dealer, ace)
            start[state] = p_dealer * draw_until(12, 0, False).get((total, ace), 0)
            for (house, _), p in draw_until(17, *draw(0, False, dealer)).items():
                rows.append((state, 0, over, p, 1 if house > 21 else np.sign(total - house)))
            for card, p in cards.items():
                new, soft = draw(total, ace, card)
                to, reward = (over, -1) if new > 21 else (blackjack_state(new, dealer, soft), 0)
                rows.append((state, 1, to, p, reward))
    return _from_rows(rows, start=start, terminal=[over])


def access_control(servers: int = 10, p_free: float = 0.06) -> MDP:
    """SB 10.2. Reject (0) or accept (1) a customer who pays 1, 2, 4 or 8; state 4·free + priority.

    After the choice each busy server, even one just assigned, frees with probability `p_free`.
    Accepting with no server free is rejecting.
    """
    checks.integer("servers", servers, 1)
    checks.number("p_free", p_free, 0, 1)

    def rows() -> Iterator[Row]:
        for free, priority, action in np.ndindex(servers + 1, 4, 2):
            served = int(action == 1 and free > 0)
            busy = servers - free + served
            for freed, customer in np.ndindex(busy + 1, 4):
                p = math.comb(busy, freed) * p_free**freed * (1 - p_free) ** (busy - freed)
                to = 4 * (free - served + freed) + customer
                yield 4 * free + priority, action, to, p / 4, served * 2**priority

    return _from_rows(rows(), start=np.r_[np.zeros(4 * servers), np.full(4, 0.25)])


def two_cycles() -> MDP:
    """From state 0, a 5-step loop that ends by paying 5 (action 0), or a 10-step one paying 20.

    The gains are 1 and 2, yet every γ below 3^(−1/5) ≈ 0.803 prefers the first.
    """
    return _loops([0, 0, 0, 0, 5], [0] * 9 + [20])


def two_loops() -> MDP:
    """From state 0, a 5-step loop that pays 1 at once (action 0), or one that pays 2 at its end."""
    return _loops([1, 0, 0, 0, 0], [0, 0, 0, 0, 2])


def puterman_two_states() -> MDP:
    """Both policies end up paying −1 a step, so only the bias tells them apart."""
    return _from_rows([(0, 0, 0, 0.5, 5), (0, 0, 1, 0.5, 5), (0, 1, 1, 1, 10), (1, 0, 1, 1, -1)])


def puterman_multichain() -> MDP:
    """Three states that stay (0) or move on (1). The optimal gain is (3, 2, 2)."""
    stay = [(0, 0, 0, 1, 3), (1, 0, 1, 1, 0), (2, 0, 2, 1, 2)]
    return _from_rows([*stay, (0, 1, 1, 1, 1), (1, 1, 2, 1, 1)])


def random_mdp(
    n_states: int,
    n_actions: int,
    branching: int = 3,
    termination: float = 0.0,
    seed: int | None = None,
) -> MDP:
    """Each action has `branching` random successors, and a reward drawn once from N(0, 1).

    One successor is always the next state round a ring, so every policy visits every state.
    Each step also ends the episode with probability `termination`.
    """
    n_pairs = checks.integer("n_states", n_states, 1) * checks.integer("n_actions", n_actions, 1)
    size = n_pairs, checks.integer("branching", branching, 1) + 1  # the last column terminates
    checks.number("termination", termination, 0, 1)
    rng = np.random.default_rng(seed)
    state, action = np.divmod(np.arange(n_pairs).repeat(size[1]), n_actions)
    next_state = rng.integers(n_states, size=size)
    next_state[:, 0] = (state[:: size[1]] + 1) % n_states
    probability = np.full(size, float(termination))
    probability[:, :-1] = (1 - termination) * rng.dirichlet(np.full(branching, 2.0), n_pairs)
    reward = rng.normal(size=n_pairs).repeat(size[1])
    terminated = np.tile(np.arange(size[1]) == branching, n_pairs)
    return MDP.from_transitions(
        state, action, next_state.ravel(), probability.ravel(), reward, terminated
    )


def _from_rows(rows: Iterable[Row], **options: Any) -> MDP:
    """An MDP in which a state offers the actions that it lists."""
    state, action, next_state, probability, reward = zip(*rows, strict=True)
    allowed = np.zeros((max(state + next_state) + 1, max(action) + 1), bool)
    allowed[state, action] = True
    return MDP.from_transitions(
        state, action, next_state, probability, reward, allowed=allowed, **options
    )


def _loops(*payments: list[int]) -> MDP:
    """Action i of state 0 enters loop i, whose steps pay `payments[i]`. Elsewhere only action 0."""
    rows: list[Row] = []
    first = 1
    for choice, rewards in enumerate(payments):
        path = [0, *range(first, first + len(rewards) - 1), 0]
        rows += [
            (path[k], 0 if k else choice, path[k + 1], 1.0, reward)
            for k, reward in enumerate(rewards)
        ]
        first += len(rewards) - 1
    return _from_rows(rows, start=0)
