"""The loop around any learner: one step of learning, and many on a simulated MDP."""

import math
from typing import Any, NamedTuple

import numpy as np

from ..checks import Floats
from ..jit import Struct, inlined
from ..learners.agent import NOTHING, Agent, Step, index
from ..learners.memory import Records
from ..mdp.process import MDP

# How a step left its episode. A continuing task goes on from the start, so it has RESTARTED.
GOING, TERMINATED, TRUNCATED, RESTARTED = range(4)


class Limits(NamedTuple):
    steps: int  # of the run so far
    episodes: int
    episode_steps: int


class World(Struct):
    """An MDP, ready to sample: pair i has the transitions from `first[i]` to `first[i + 1]`."""

    def __init__(self, mdp: MDP) -> None:
        self.transitions, self.n_actions = mdp.transitions, mdp.n_actions
        self.first = np.append(0, np.bincount(mdp.pairs, minlength=mdp.allowed.size).cumsum())
        # Each pair sums to 1. Taking that off as the pair ends keeps the running sum small.
        closes = np.append(mdp.pairs[1:] != mdp.pairs[:-1], True)
        self.cumulative = (mdp.transitions["probability"] - closes).cumsum() + closes
        self.starts = np.flatnonzero(mdp.start)
        self.start_cumulative = mdp.start[self.starts].cumsum()

    def reset(self, agent: Agent) -> int:
        return self.starts[draw(agent, self.start_cumulative, 0, len(self.starts))]

    def step(self, agent: Agent, state: int, action: int) -> tuple[float, int, bool]:
        """(reward, next state, terminated)."""
        pair = index(state * self.n_actions + action)
        drawn = draw(agent, self.cumulative, self.first[pair], self.first[index(pair + 1)])
        outcome = self.transitions[drawn]
        reward = outcome["reward"]
        if outcome["reward_std"] > 0:  # Box–Muller
            radius = math.sqrt(-2 * math.log(1 - agent.random()))
            reward += outcome["reward_std"] * radius * math.cos(math.tau * agent.random())
        return reward, outcome["next_state"], outcome["terminated"]


@inlined
def draw(agent: Agent, cumulative: Floats, low: int, high: int) -> int:
    """An index in [low, high), by bisection."""
    if high - low > 1:
        drawn = agent.random()
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (low, middle) if drawn < cumulative[index(middle - 1)] else (middle, high)
    return index(low)


class Loop(Struct):
    """Where a run stands. In each method, `learner` is a `Learner` or its compiled form."""

    def __init__(self, agent: Agent, learner: Any, horizon: float) -> None:
        self.agent = agent
        self.continuing = bool(learner.continuing)
        self.takes_next_action = bool(learner.takes_next_action)
        self.state = NOTHING  # between episodes
        self.action = NOTHING  # unless it is already chosen for that state
        self.episode_steps, self.episode_reward, self.total_reward = 0, 0.0, 0.0
        self.log = Records(reward=float, steps=int)  # of the finished episodes
        self.horizon = horizon  # no sane value is far beyond this many rewards; -1 if unbounded
        self.largest_input = float(max(abs(agent.q[agent.q > -np.inf]).max(), abs(agent.gain)))

    def simulate(self, learner: Any, world: World, limits: Limits) -> None:
        """Learn until a limit, or until the run needs attention."""
        agent, going = self.agent, True
        while going and agent.steps < limits.steps and agent.episodes < limits.episodes:
            state = index(world.reset(agent) if self.state == NOTHING else self.state)
            action = index(agent.act(state) if self.action == NOTHING else self.action)
            reward, next_state, terminated = world.step(agent, state, action)
            ending = TRUNCATED if self.episode_steps + 1 >= limits.episode_steps else GOING
            if terminated and self.continuing:
                next_state, ending = world.reset(agent), RESTARTED
            elif terminated:
                ending = TERMINATED
            step = Step(state, action, reward, next_state, NOTHING, ending == TERMINATED, 0.0)
            going = self.observe(learner, step, ending)

    def observe(self, learner: Any, step: Step, ending: int) -> bool:
        """What every step goes through: simulated, live or fed by hand. True if another may."""
        agent = self.agent
        state, action, reward, next_state, next_action, terminated, chance = step
        if self.takes_next_action and next_action == NOTHING and not terminated:
            next_action = agent.act(next_state)
        step = Step(state, action, reward, next_state, next_action, terminated, chance)
        learner.update(agent, step)

        agent.visits[state, action] += 1
        agent.steps += 1
        self.state, self.action = next_state, next_action
        self.episode_steps += 1
        self.episode_reward += reward
        self.total_reward += reward
        self.largest_input = max(self.largest_input, abs(reward))
        if ending != GOING:
            self.end_episode(learner, ending)
        return not (agent.needs_room or self.diverged())

    def end_episode(self, learner: Any, ending: int) -> None:
        if ending != RESTARTED:
            learner.finish(self.agent)
            self.state = self.action = NOTHING
        if self.episode_steps:  # none, at a cut just after a continuing task has restarted
            episode = self.log.new(self.agent)
            episode.reward, episode.steps = self.episode_reward, self.episode_steps
            self.episode_reward, self.episode_steps = 0.0, 0
            self.agent.episodes += 1

    def diverged(self) -> bool:
        """Whether a value is a thousand times what the rewards so far could add up to."""
        largest = self.agent.largest_value
        if largest * 1e-3 <= self.largest_input:  # nearly always, and quick to see
            return False
        if self.horizon < 0:  # only overflow counts
            return largest > 1e300
        return largest / 1e3 > min(self.horizon, self.agent.steps + 1.0) * self.largest_input
