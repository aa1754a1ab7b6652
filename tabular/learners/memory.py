"""What a learner can keep between steps: traces, a window of steps, an episode, or a model."""

import math
from typing import Any

import numpy as np

from .. import checks
from ..jit import Struct
from ..rules import backup, blend
from ..schedules import Rate
from .agent import Agent, Step

SPARE_RECORDS = 32  # a step may add this many
MAX_EPISODE_STEPS = 2**24  # 1 GiB


class Records(Struct):
    """The first `size` of `records`. Compiled code cannot allocate, so they grow between steps."""

    def __init__(self, **fields: type) -> None:
        self.records = np.zeros(256, np.dtype((np.record, list(fields.items())), align=True))
        self.size = 0

    def new(self, agent: Agent) -> Any:
        """One more record, to be filled in."""
        self.size += 1
        if self.is_crowded():
            agent.needs_room = True
        return self.records[self.size - 1]

    def clear(self) -> None:
        self.size = 0

    def is_crowded(self) -> bool:
        return self.size + SPARE_RECORDS > len(self.records)

    def grow(self) -> None:
        old = self.records
        larger = np.zeros(4 * len(old), old.dtype)  # pages cost nothing until they are used
        larger.view(np.uint8)[: old.nbytes] = old.view(np.uint8)  # records copy field by field
        self.records = larger


class Traces(Records):
    """Eligibility traces z, the backward view. Only those above `cutoff` are kept, in a list."""

    def __init__(self, replacing: bool = True, cutoff: float = 1e-3) -> None:
        super().__init__(state=int, action=int, z=float, alpha=float)
        self.replacing, self.cutoff = bool(replacing), float(cutoff)

    def carry(self, agent: Agent, state: int, action: int, error: float, fade: float) -> float:
        """z ← fade·z, then Q += α·error·z, each entry with the α of its last visit. Returns Σz.

        (s, a) is the pair now visited. If traces are replacing, its own is dropped first.
        """
        live, cutoff, replacing, kept, total = self.records, self.cutoff, self.replacing, 0, 0.0
        for k in range(self.size):
            s, a, z, alpha = live[k].state, live[k].action, fade * live[k].z, live[k].alpha
            if z > cutoff and not (s == state and a == action and replacing):
                agent.add(s, a, alpha * error * z, agent.q[s, a] + error)
                new = live[kept]
                new.state, new.action, new.z, new.alpha = s, a, z, alpha
                kept, total = kept + 1, total + z
        self.size = kept
        return total

    def visit(
        self, agent: Agent, state: int, action: int, error: float, alpha: Rate, w: float = 1.0
    ) -> None:
        """Q(s, a) += α·w·error and z(s, a) += w."""
        live, k = self.records, self.size if self.replacing else 0
        while k < self.size and not (live[k].state == state and live[k].action == action):
            k += 1
        if k == self.size:
            new = self.new(agent)
            new.state, new.action, new.z = state, action, 0.0
        live[k].z += w
        live[k].alpha = agent.step_size(state, action, alpha)
        agent.add(state, action, live[k].alpha * (w * error), agent.q[state, action] + error)


class Steps(Records):
    """Steps that follow on from each other, oldest first, each with its trace c and weight w."""

    def __init__(self, **more: type) -> None:
        fields = {name: Step.__annotations__[name] for name in Step._fields[:-1]}
        super().__init__(**fields, c=float, w=float, **more)

    def append(self, agent: Agent, step: Step, c: float = 1.0, w: float = 1.0) -> None:
        new = self.new(agent)
        new.state, new.action, new.reward, new.next_state, new.next_action, new.terminated, _ = step
        new.c, new.w = c, w

    def bootstrap(self, agent: Agent, from_taken: bool) -> float:
        """What follows the newest step: Q of the action then taken, or else max Q, which is V."""
        last = self.records[self.size - 1]
        if last.terminated:
            return 0.0
        if from_taken:
            return agent.q[last.next_state, last.next_action]
        return agent.best(last.next_state)


class Window(Steps):
    """The last `length` steps: the forward view."""

    def __init__(self, length: int) -> None:
        super().__init__()
        self.length = checks.integer("length", length, 1, 2**62)

    def is_full(self) -> bool:
        return self.size == self.length

    def lambda_return(self, agent: Agent, gamma: float, from_taken: bool = False) -> float:
        """G of the oldest step: G ← r − ρ + γ·(B + c·(G − B)), with B as in `bootstrap`."""
        steps, last = self.records, self.size - 1
        sampled = backup(steps[last].reward, gamma, self.bootstrap(agent, from_taken), agent.gain)
        for k in range(last, 0, -1):
            state, action = steps[k].state, steps[k].action
            worth = agent.q[state, action] if from_taken else agent.best(state)
            following = blend(worth, steps[k].c, sampled, worth)
            sampled = backup(steps[k - 1].reward, gamma, following, agent.gain)
        return sampled

    def pop_oldest(self) -> tuple[int, int, float]:
        """Its (state, action, w)."""
        steps = self.records
        oldest = steps[0].state, steps[0].action, steps[0].w
        self.size -= 1
        for k in range(self.size):
            steps[k] = steps[k + 1]
        return oldest


def window_length(n: int | None, lam: float) -> int:
    """n or, by default, long enough for λⁿ to fall to 0.05."""
    if n is None and lam == 1:
        raise ValueError("lam=1 needs a window length n")
    if n is not None:
        n = checks.integer("n", n, 1, 2**62)
    if lam == 0:  # a longer window would only delay the same update
        return 1
    return n or math.ceil(math.log(0.05) / math.log(lam))


class Episode(Steps):
    """Every step of an episode, to be read back from its end."""

    def __init__(self, agent: Agent) -> None:
        super().__init__(first=bool)
        self.visited = np.zeros(agent.q.shape, bool)

    def add(self, agent: Agent, step: Step, column: int, w: float = 1.0) -> None:
        """`column` is where the step is learned: its action, or 0 for state values."""
        self.append(agent, step, 1.0, w)
        new = self.records[self.size - 1]
        new.action, new.first = column, not self.visited[step.state, column]
        self.visited[step.state, column] = True

    def pop_newest(self) -> Any:
        """The step. Its `first` says whether it was the episode's first visit to its entry."""
        self.size -= 1
        step = self.records[self.size]
        self.visited[step.state, step.action] = False
        return step

    def grow(self) -> None:
        if len(self.records) >= MAX_EPISODE_STEPS:
            raise RuntimeError(
                f"an episode has lasted {self.size:,} steps, and Monte Carlo learns only when it "
                "ends; set time_limit"
            )
        super().grow()


class Model(Records):
    """Counts of what each pair led to. Its outcomes are a linked list; record 0 ends each."""

    def __init__(self, agent: Agent) -> None:
        super().__init__(next_state=int, times=int, rewards=float, link=int)
        self.heads, self.size = np.zeros(agent.q.shape, np.int64), 1

    def add(self, agent: Agent, step: Step) -> None:
        outcomes, link = self.records, self.heads[step.state, step.action]
        while link and outcomes[link].next_state != step.next_state:
            link = outcomes[link].link
        if not link:
            link, new = self.size, self.new(agent)
            new.next_state, new.link = step.next_state, self.heads[step.state, step.action]
            self.heads[step.state, step.action] = link
        outcomes[link].times += 1
        outcomes[link].rewards += step.reward

    def predict(self, agent: Agent, state: int, action: int) -> tuple[float, float]:
        """(r̂, Σ p̂·h) of a pair; both 0 if it is untried."""
        times, rewards, following, link = 0, 0.0, 0.0, self.heads[state, action]
        while link:
            outcome = self.records[link]
            times, rewards, link = times + outcome.times, rewards + outcome.rewards, outcome.link
            following += outcome.times * agent.best(outcome.next_state)
        return rewards / max(times, 1), following / max(times, 1)
