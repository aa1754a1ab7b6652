"""What a learner works on: one run's table, gain, policies and random numbers.

The table is [S, A], or [S, 1] for state values. An action that is not allowed has the value -inf.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..checks import Floats
from ..jit import Struct, inlined, out_of_line
from ..schedules import Rate, Schedule, is_constant, rate_at, scheduled

NOTHING = 2**31 - 1  # no state or action; unlike -1, it is an error to index with it
ANY_ALLOWED = -float(np.finfo(np.float64).max)  # the floor that excludes only -inf


class Step(NamedTuple):
    """One transition. After a termination, `next_state` is worth nothing."""

    state: int
    action: int
    reward: float
    next_state: int
    next_action: int  # only if the learner `takes_next_action`, and the step did not terminate
    terminated: bool
    probability: float  # μ(action | state) if it was given by hand, else 0


@dataclass
class Policy(Struct):
    """ε-greedy if the table is empty; else softmax, worked out in its one row, or fixed [S, A]."""

    table: Floats
    exploration: Schedule  # ε, or the temperature
    softmax: bool = False

    def is_fixed(self) -> bool:
        return len(self.table) > 0 and not self.softmax


class Agent(Struct):
    """`q`, or `v`, is read-only: `move` and `add` change it, so that a run sees every change."""

    def __init__(
        self,
        table: Floats,
        n_actions: int,
        behaviour: Policy,
        target: Policy | None,
        frozen: bool,
        seed: np.uint64,
    ) -> None:
        self.table, self.frozen = table, frozen
        self.written = np.zeros(table.shape) if frozen else table
        self.behaviour, self.target = behaviour, target or behaviour
        self.on_policy = target is None
        self.gain = 0.0  # ρ, the estimate of the reward a step
        self.steps, self.episodes = 0, 0
        self.visits = np.zeros((len(table), n_actions), np.int64)  # before the present step
        self.entry_updates, self.gain_updates = np.zeros(table.shape), 0.0  # schedules' clocks
        self.largest_value = 0.0  # that was ever written, in magnitude
        self.needs_room = False  # some list of records must grow before the next step
        self.random_state, self.next_random = np.array([seed]), 0.0
        with np.errstate(over="ignore"):
            self.random()

    @cached_property
    def q(self) -> Floats:
        view = self.table.view()
        view.flags.writeable = False
        return view

    @cached_property
    def v(self) -> Floats:
        """[S] for a learner of state values, whose table has the one column 0; else empty."""
        return self.q.ravel()[: len(self.q) if self.q.shape[1] == 1 else 0]

    def __getstate__(self) -> dict[str, object]:
        """Without the views, which a copy must take of its own table."""
        return {name: value for name, value in vars(self).items() if name not in ("q", "v")}

    # Reading

    def best(self, state: int) -> float:
        """h(s) = max Q(s, ·)."""
        return row_max(self.q, state)

    def is_greedy(self, state: int, action: int) -> bool:
        """True for a best action, even one that was drawn by exploration."""
        return self.q[index(state), index(action)] == self.best(state)

    def mean(self, state: int) -> float:
        """Σ π(b|s)·Q(s, b), under the target policy."""
        q, policy, total = self.q, self.target, 0.0
        if len(policy.table):
            shares = policy.table[self.row_of(policy, state)]
            for action in range(q.shape[1]):
                total += q[state, action] * shares[action] if shares[action] > 0 else 0.0
            return total
        for action in range(q.shape[1]):
            total += q[state, action] if q[state, action] > -math.inf else 0.0
        epsilon, count = self.exploration(policy, state), count_from(q, state, ANY_ALLOWED)
        return epsilon * total / count + (1 - epsilon) * self.best(state)

    def probability(self, policy: Policy, state: int, action: int) -> float:
        """Of an action, under `agent.behaviour` or `agent.target`."""
        if len(policy.table):
            return policy.table[self.row_of(policy, state), action]
        q, epsilon, highest = self.q, self.exploration(policy, state), self.best(state)
        greedy_share = (q[state, action] == highest) / count_from(q, state, highest)
        return epsilon / count_from(q, state, ANY_ALLOWED) + (1 - epsilon) * greedy_share

    def ratio(self, step: Step) -> float:
        """w = π(a|s)/μ(a|s), the importance weight of a step; 1 for a learner with no target."""
        if self.on_policy:
            return 1.0
        chance = step.probability or self.probability(self.behaviour, step.state, step.action)
        return self.probability(self.target, step.state, step.action) / chance

    # Learning

    def move(self, state: int, action: int, target: float, alpha: Rate, w: float = 1.0) -> float:
        """Q(s, a) += α·w·(target − Q(s, a)). Returns the change."""
        state, action = index(state), index(action)
        change = self.step_size(state, action, alpha) * (w * (target - self.q[state, action]))
        self.add(state, action, change, target)
        return change

    def add(self, state: int, action: int, change: float, target: float) -> None:
        """Q(s, a) += change, the one place where the table learns. `target` is for the record."""
        state, action = index(state), index(action)
        value = self.written[state, action] = self.written[state, action] + change
        if not abs(value) <= self.largest_value:
            self.largest_value = abs(value) if math.isfinite(value) else math.inf

    def step_size(self, state: int, action: int, alpha: Rate) -> float:
        """α for one more update of this entry."""
        schedule = scheduled(alpha)
        if is_constant(schedule):
            return schedule.start
        earlier = self.entry_updates[state, action]
        self.entry_updates[state, action] = earlier + 1
        return rate_at(schedule, earlier, self.steps, self.episodes)

    def move_gain(self, error: float, beta: Rate) -> None:
        """ρ += β·error."""
        if not self.frozen:
            step_size = rate_at(scheduled(beta), self.gain_updates, self.steps, self.episodes)
            self.gain += step_size * error
            self.gain_updates += 1

    # Acting

    def random(self) -> float:
        """Uniform on [0, 1), by SplitMix64, whose state is one integer that copies with the run.

        Each number is made one call early, so that no decision waits for it.
        """
        drawn = self.next_random
        x = self.random_state[0] = self.random_state[0] + np.uint64(0x9E3779B97F4A7C15)
        x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        self.next_random = float(np.int64((x ^ (x >> np.uint64(31))) >> np.uint64(11))) * 2.0**-53
        return drawn

    def act(self, state: int) -> int:
        """Draw from the behaviour policy."""
        policy, drawn = self.behaviour, self.random()
        if len(policy.table):
            shares, chosen = policy.table[self.row_of(policy, state)], 0
            for action in range(len(shares)):
                if shares[action] > 0 and drawn >= 0:
                    chosen, drawn = action, drawn - shares[action]
            return chosen
        if drawn < self.exploration(policy, state):
            return self.pick_from(self.q, state, ANY_ALLOWED)
        return self.pick_best(self.q, state)

    def pick_best(self, q: Floats, state: int) -> int:
        """A greedy action of any table, with ties split equally."""
        highest, runner_up = q[state, 0], -math.inf
        for action in range(1, q.shape[1]):
            value = q[state, action]
            highest, runner_up = max(highest, value), max(runner_up, min(highest, value))
        if runner_up < highest:
            for action in range(q.shape[1]):  # a settled policy lets the processor guess this one
                if q[state, action] >= highest:
                    return action
        return self.pick_from(q, state, highest)

    def pick_from(self, q: Floats, state: int, floor: float) -> int:
        """One of the actions worth at least `floor`, each as likely as the others."""
        count = count_from(q, state, floor)
        skip = int(self.random() * count) if count > 1 else 0
        if count == q.shape[1]:
            return skip
        chosen = 0
        for action in range(q.shape[1]):  # no branch on the values, which would be mispredicted
            skip -= q[state, action] >= floor
            chosen += skip >= 0
        return chosen

    def exploration(self, policy: Policy, state: int) -> float:
        """ε or the temperature, now and in this state."""
        if is_constant(policy.exploration):
            return policy.exploration.start
        visits = 0
        for action in range(self.visits.shape[1]):
            visits += self.visits[state, action]
        return rate_at(policy.exploration, float(visits), self.steps, self.episodes)

    def row_of(self, policy: Policy, state: int) -> int:
        """Where the probabilities of a state lie in `policy.table`, which softmax first fills."""
        if policy.softmax:
            self.fill_softmax(policy, state)
        return 0 if policy.softmax else state

    @out_of_line
    def fill_softmax(self, policy: Policy, state: int) -> None:
        row, highest, total = policy.table[0], self.best(state), 0.0
        temperature = self.exploration(policy, state)
        for action in range(len(row)):
            behind = highest - self.q[state, action]
            row[action] = math.exp(-behind / temperature) if temperature else 1.0 * (behind == 0)
            total += row[action]
        for action in range(len(row)):
            row[action] /= total


@inlined
def index(number: int) -> int:
    """The same number, visibly not negative: indexing by it then skips the count from the end."""
    return number & (2**63 - 1)


@inlined
def row_max(q: Floats, state: int) -> float:
    """The first four are read without a loop, which takes longer to set up than they do."""
    row, last = q[index(state)], index(q.shape[1] - 1)
    highest = max(max(row[0], row[min(1, last)]), max(row[min(2, last)], row[last]))
    for action in range(3, last):
        highest = max(highest, row[action])
    return highest


@inlined
def count_from(q: Floats, state: int, floor: float) -> int:
    """The number of actions worth at least `floor`."""
    count = 0
    for action in range(q.shape[1]):
        count += q[state, action] >= floor
    return count
