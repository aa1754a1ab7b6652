"""A live Gymnasium environment with discrete spaces."""

import math
from typing import Any

import gymnasium

from .agent import NOTHING, Agent, Step
from .loops import GOING, RESTARTED, TERMINATED, TRUNCATED, Kernels, Limits
from .mdp.spaces import Numbering

MAX_PAIRS = 100_000_000


class LiveEnvironment:
    """An environment that speaks in state and action numbers."""

    def __init__(self, env: Any, seed: int) -> None:
        if not isinstance(env, gymnasium.Env):
            raise TypeError(
                f"expected an MDP, a Gymnasium environment or a shape (S, A), not {env!r}"
            )
        self.env, self.seed = env, seed
        self.seeded = False
        self.state = NOTHING  # where the environment is known to be
        self.states, self.actions = Numbering(env.observation_space), Numbering(env.action_space)
        self.shape = self.states.size, self.actions.size
        if math.prod(self.shape) > MAX_PAIRS:
            raise ValueError(
                f"a table for {env.observation_space} and {env.action_space} would have about "
                f"10^{math.log10(math.prod(self.shape)):.0f} entries; the limit is {MAX_PAIRS:,}"
            )

    def play(self, agent: Agent, kernels: Kernels, limits: Limits) -> None:
        """`loops.play`, with this environment as the world."""
        now, act, observe = agent.now, kernels.act, kernels.observe
        while now["steps"] < limits.steps and now["episodes"] < limits.episodes:
            state = self.reset() if now["state"] == NOTHING else self.state
            action = act(agent, state) if now["action"] == NOTHING else int(now["action"])
            reward, next_state, terminated, truncated = self.step(action)
            ending = GOING
            if terminated and agent.settings.continuing:
                next_state, ending = self.reset(), RESTARTED
            elif terminated or truncated or now["episode_steps"] + 1 >= limits.episode_steps:
                ending, self.state = TERMINATED if terminated else TRUNCATED, NOTHING
            step = Step(state, action, reward, next_state, NOTHING, ending == TERMINATED, 0.0)
            if not observe(agent, step, ending):
                return

    def reset(self) -> int:
        self.state = NOTHING
        observation, _ = self.env.reset(seed=None if self.seeded else self.seed)
        self.seeded, self.state = True, self.states.number(observation)
        return self.state

    def step(self, action: int) -> tuple[float, int, bool, bool]:
        """(reward, next state, terminated, truncated)."""
        self.state = NOTHING
        observation, reward, terminated, truncated, _ = self.env.step(self.actions.element(action))
        if not math.isfinite(reward):
            raise ValueError(f"the environment paid a reward of {reward}; it must be finite")
        next_state = self.states.number(observation)
        self.state = NOTHING if terminated or truncated else next_state
        return float(reward), next_state, bool(terminated), bool(truncated)
