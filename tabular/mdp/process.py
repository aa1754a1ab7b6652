"""A finite Markov decision process, stored as a list of its transitions."""

from collections.abc import Set
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from .. import checks
from ..checks import Bools, Floats, Ints

MAX_RESTART_TRANSITIONS = 50_000_000

TRANSITION = np.dtype(
    [
        ("state", np.int64),
        ("action", np.int64),
        ("next_state", np.int64),
        ("probability", np.float64),
        ("reward", np.float64),
        ("reward_std", np.float64),
        ("terminated", np.bool_),
    ],
    align=True,
)


Seed: TypeAlias = int | np.random.Generator | None


class Outcome(NamedTuple):
    probability: float
    next_state: int
    reward: float  # the mean, where there is noise
    terminated: bool


@dataclass(frozen=True, eq=False, repr=False)
class MDP:
    """S states and A actions. Build one with `from_transitions`, `from_dense` or `from_gymnasium`.

    transitions   [N] records, sorted by (state, action), with the fields of `from_transitions`
    start         [S] where an episode begins
    allowed       [S, A] true for the actions that a state offers
    grid          the rows of its map, if it is a grid world
    """

    transitions: np.ndarray
    start: Floats
    allowed: Bools
    grid: tuple[str, ...] | None = None

    def __post_init__(self) -> None:
        # Compiled loops index with these arrays unchecked, so they must stay as validated.
        for array in (self.transitions, self.start, self.allowed):
            _read_only(array)

    def __deepcopy__(self, _: Any) -> "MDP":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Through the constructor, so that an unpickled MDP is read-only too."""
        return type(self), (self.transitions, self.start, self.allowed, self.grid)

    @classmethod
    def from_transitions(
        cls,
        state: ArrayLike,
        action: ArrayLike,
        next_state: ArrayLike,
        probability: ArrayLike,
        reward: ArrayLike,
        terminated: ArrayLike = False,
        *,
        reward_std: ArrayLike = 0.0,
        shape: tuple[int, int] | None = None,
        start: ArrayLike | None = None,
        terminal: ArrayLike = (),
        allowed: ArrayLike | None = None,
    ) -> "MDP":
        """An MDP from columns [N] of transitions, in any order; a scalar stands for a column.

        Taking `action` in `state` leads, with `probability`, to `next_state` and pays `reward`,
        plus Gaussian noise of `reward_std`. Nothing follows a `terminated` transition.

        shape      (S, A); by default just enough for the indices
        start      a state or a distribution [S]; by default uniform over the non-terminal states
        terminal   states, as indices or a bool mask [S], that end the episode when entered. What
                   is listed for them is ignored. A state that lists nothing, and that only
                   terminated transitions enter, is terminal without being named.
        allowed    bool [S, A], if some states lack some actions; what those list is ignored
        """
        columns = (state, action, next_state, probability, reward, reward_std, terminated)
        table, (n_states, n_actions) = _tabulate(columns, shape)
        offered = _offered(allowed, (n_states, n_actions))
        ends = _state_mask("terminal", terminal, n_states)
        table = table[(table["probability"] > 0) & offered[table["state"], table["action"]]]
        idle = np.ones(n_states, bool)
        idle[table["state"]] = idle[table["next_state"][~table["terminated"]]] = False
        idle &= np.bincount(table["next_state"], minlength=n_states) > 0
        ends |= idle
        offered[ends] = True
        if not offered.any(1).all():
            raise ValueError(f"{checks.first('allowed', ~offered.any(1))} allows no action")

        table["terminated"] |= ends[table["next_state"]]
        table = np.concatenate([table[~ends[table["state"]]], _absorbing(ends, n_actions)])
        return cls(_normalised(table, offered), _start(start, ends), offered)

    @classmethod
    def from_dense(
        cls,
        p: ArrayLike,
        r: ArrayLike,
        start: ArrayLike | None = None,
        terminal: ArrayLike | None = None,
        allowed: ArrayLike | None = None,
    ) -> "MDP":
        """An MDP from p [S, A, S] and r [S, A] or [S, A, S]; the rest as in `from_transitions`."""
        p, r = checks.floats("p", p), checks.floats("r", r)
        if p.ndim != 3 or p.shape[0] != p.shape[2]:
            raise ValueError(f"p must have shape [S, A, S], not {p.shape}")
        if r.shape not in (p.shape, p.shape[:2]):
            raise ValueError(f"r must have shape {p.shape[:2]} or {p.shape}, not {r.shape}")
        ends = _state_mask("terminal", () if terminal is None else terminal, len(p))
        ignored = ends[:, None] | ~_offered(allowed, p.shape[:2])
        p[ignored], r[ignored] = np.arange(len(p)) == 0, 0  # any valid row: it will be dropped
        p, r = checks.finite("p", p), checks.finite("r", r)
        if (p < 0).any():
            raise ValueError(f"{checks.first('p', p < 0)} is a negative probability")
        where = state, action, next_state = np.nonzero(p)
        return cls.from_transitions(
            state,
            action,
            next_state,
            p[where],
            r[where[: r.ndim]],
            shape=(p.shape[0], p.shape[1]),
            start=start,
            terminal=ends,
            allowed=allowed,
        )

    @classmethod
    def from_gymnasium(cls, env: Any, **options: Any) -> "MDP":
        """The MDP in an environment's `P` table, with its state numbers and start distribution.

        `start`, `terminal` and `allowed`, as in `from_transitions`, add what it does not say.
        A time limit is no part of an MDP: give `learn` a `time_limit` to keep it.
        """
        from .gym_tables import read_model, read_start

        columns, shape = read_model(env)
        if "start" not in options:
            options["start"] = read_start(env)
        return cls.from_transitions(*columns, shape=shape, **options)

    def reset(self, seed: Seed = None) -> int:
        """Draw the first state of an episode."""
        return int(np.random.default_rng(seed).choice(self.n_states, p=self.start))

    def step(self, state: int, action: int, seed: Seed = None) -> tuple[int, float, bool]:
        """Draw (next state, reward, terminated). In a loop, pass one `Generator` as the seed."""
        rng, choices = np.random.default_rng(seed), self._transitions_of(state, action)
        drawn = choices[rng.choice(len(choices), p=choices["probability"])]
        reward = rng.normal(drawn["reward"], drawn["reward_std"])
        return int(drawn["next_state"]), float(reward), bool(drawn["terminated"])

    def outcomes(self, state: int, action: int) -> list[Outcome]:
        """Everything that `step` can give."""
        rows = self._transitions_of(state, action)[list(Outcome._fields)]
        return [Outcome(*row) for row in rows.tolist()]

    def _transitions_of(self, state: int, action: int) -> np.ndarray:
        state = checks.integer("state", state, 0, self.n_states - 1)
        pair = state * self.n_actions + checks.action("action", action, self.allowed, state)
        return self.transitions[slice(*self.pairs.searchsorted([pair, pair + 1]))]

    @property
    def n_states(self) -> int:
        return self.allowed.shape[0]

    @property
    def n_actions(self) -> int:
        return self.allowed.shape[1]

    @cached_property
    def pairs(self) -> Ints:
        """[N] the flat index, state·A + action, of each transition."""
        return _read_only(self.transitions["state"] * self.n_actions + self.transitions["action"])

    @cached_property
    def rewards(self) -> Floats:
        """[S, A] the expected reward of each action."""
        paid = self.transitions["probability"] * self.transitions["reward"]
        totals = np.bincount(self.pairs, paid, self.allowed.size).astype(np.float64)
        return _read_only(totals.reshape(self.allowed.shape))

    @cached_property
    def terminal(self) -> Bools:
        """[S] true where every action stays put, pays nothing and terminates."""
        steps = self.transitions
        idle = (
            steps["terminated"] & (steps["next_state"] == steps["state"]) & (steps["reward"] == 0)
        )
        return _read_only(np.bincount(steps["state"][~idle], minlength=self.n_states) == 0)

    @cached_property
    def continuing(self) -> "MDP":
        """The task that never ends: each termination leads to a start state instead.

        Average-reward learners and solvers see an episodic task this way.
        """
        ended = self.transitions["terminated"]
        if not ended.any():
            return self
        starts = np.flatnonzero(self.start)
        if (size := ended.sum() * len(starts)) > MAX_RESTART_TRANSITIONS:
            raise ValueError(
                f"restarting would add {size:,} transitions, past the limit of "
                f"{MAX_RESTART_TRANSITIONS:,}; give the MDP fewer start states"
            )
        restarts = self.transitions[ended].repeat(len(starts))
        restarts["next_state"] = np.tile(starts, ended.sum())
        restarts["probability"] *= self.start[restarts["next_state"]]
        restarts["terminated"] = False
        table = np.concatenate([self.transitions[~ended], restarts])
        return replace(self, transitions=_normalised(table, self.allowed))

    def __repr__(self) -> str:
        sizes = f"{self.n_states} states, {self.n_actions} actions"
        return f"<MDP: {sizes}, {len(self.transitions)} transitions>"


def _read_only(array: np.ndarray) -> np.ndarray:
    array.flags.writeable = False
    return array


def _tabulate(
    columns: tuple[ArrayLike, ...], shape: tuple[int, int] | None
) -> tuple[np.ndarray, tuple[int, int]]:
    """Checked columns as records, and the (S, A) that they fit in."""
    given = dict(zip(TRANSITION.names or (), map(np.asarray, columns), strict=True))
    shapes = {name: column.shape for name, column in given.items() if column.ndim}
    if len(set(shapes.values())) != 1 or any(len(each) != 1 for each in shapes.values()):
        raise ValueError(f"the columns must be scalars or share one shape [N], not {shapes}")
    table = np.zeros(shapes.popitem()[1], TRANSITION)
    if not len(table):
        raise ValueError("an MDP needs at least one transition, with a probability above 0")
    if shape is None:
        last_state = max(given["state"].max(), given["next_state"].max())
        shape = int(last_state) + 1, int(given["action"].max()) + 1
    for name, size in (("state", shape[0]), ("action", shape[1]), ("next_state", shape[0])):
        table[name] = checks.indices(name, given[name], size)
    for name in ("probability", "reward", "reward_std"):
        table[name] = checks.finite(name, given[name])
        if name != "reward" and (table[name] < 0).any():
            raise ValueError(f"{checks.first(name, table[name] < 0)} is negative")
    table["terminated"] = checks.flags("terminated", given["terminated"])
    return table, shape


def _offered(allowed: ArrayLike | None, shape: tuple[int, ...]) -> Bools:
    return np.ones(shape, bool) if allowed is None else checks.flags("allowed", allowed, shape)


def _state_mask(name: str, states: ArrayLike, n_states: int) -> Bools:
    states = np.asarray(list(states) if isinstance(states, Set) else states)
    if states.dtype == bool:
        return checks.flags(name, states, (n_states,))
    chosen = checks.indices(name, states, n_states)
    if len(np.unique(chosen)) < chosen.size:  # most likely a mask of zeros and ones
        raise ValueError(f"{name} repeats a state; give distinct states, or a mask of dtype bool")
    return np.isin(np.arange(n_states), chosen)


def _absorbing(ends: Bools, n_actions: int) -> np.ndarray:
    """Transitions that make each terminal state worth 0."""
    loops = np.zeros((ends.sum(), n_actions), TRANSITION)
    loops["state"] = loops["next_state"] = np.flatnonzero(ends)[:, None]
    loops["action"], loops["probability"], loops["terminated"] = np.arange(n_actions), 1, True
    return loops.ravel()


def _normalised(table: np.ndarray, allowed: Bools) -> np.ndarray:
    """Sorted by pair, with each allowed pair's probabilities summing to 1."""
    pairs = table["state"] * allowed.shape[1] + table["action"]
    totals = np.bincount(pairs, table["probability"], allowed.size).reshape(allowed.shape)
    if (bad := allowed & (abs(totals - 1) > checks.SUM_TOLERANCE)).any():
        state, action = np.argwhere(bad)[0]
        hint = "" if totals[state, action] else "; if that is meant, use terminal= or allowed="
        raise ValueError(
            f"the probabilities of state {state}, action {action} sum to "
            f"{totals[state, action]:.9g}, not 1{hint}"
        )
    table["probability"] /= totals.ravel()[pairs]
    return table.take(np.argsort(pairs, kind="stable"))


def _start(start: ArrayLike | None, ends: Bools) -> Floats:
    if start is None:
        if ends.all():
            raise ValueError("every state is terminal")
        return ~ends / (~ends).sum()
    if np.ndim(start) == 0:
        start = np.arange(len(ends)) == checks.integer("start", start, 0, len(ends) - 1)
    distribution = checks.distributions("start", start, ends.shape)
    if (bad := ends & (distribution > 0)).any():
        raise ValueError(
            f"start includes state {bad.argmax()}, which is terminal; an episode needs a first "
            "step, so move that probability to other states"
        )
    return distribution
